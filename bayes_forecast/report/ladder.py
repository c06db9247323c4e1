"""A ladder as a chart, with the fitted law through it; and a fit in a notebook."""

from itertools import cycle

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import loss_text, records, summarise
from bayes_forecast.model.features import run_points
from bayes_forecast.report.blocks import Answer, Block, Code, Paragraph, Table
from bayes_forecast.report.charts import INK, PALETTE, Chart, Dots, Layer, Line, Tip
from bayes_forecast.report.common import problem_alerts, span
from bayes_forecast.report.figures import Sheet
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.threads import single_threaded

EARLIEST_SHOWN = 0.045  # the steep start of a run would flatten the rest
MOST_POINTS, MOST_CURVES, MOST_NAMED = 100, 60, 6
SHADES = (
    "#f2b134",
    "#e8743b",
    "#c4417a",
    "#8a2a9e",
    "#3b1f8f",
)  # from the smallest rungs to the largest
FINISHED = 0.95
LAW_POINTS, LAW_DRAWS = 40, 200


def summary(fit: Fit) -> list[Block]:
    law = fit.law
    rows = [
        [row["parameter"], loss_text(row["median"]), span(row)]
        for row in records(law.table.reset_index())
    ]
    table = Table(["", "median", "90% interval"], rows, 1)
    return [
        *problem_alerts(fit.problems),
        Answer(_title(fit)),
        Code(law.formula),
        table,
        Paragraph(law.legend),
    ]


def figure(source: Ladder | Fit) -> Sheet:
    if isinstance(source, Ladder):
        return Sheet(
            [ladder_chart(source, "Each rung's loss")], f"A ladder of {len(source.plans):,} rungs"
        )
    chart = ladder_chart(source.ladder, "The rungs and the law", [law_line(source)])
    return Sheet([chart], _title(source), source.law.formula, findings=source.problems)


def flops_text(value: float) -> str:
    return f"{value:.3g}".replace("e+", "e")


def past_the_start(run: pd.DataFrame) -> pd.DataFrame:
    return run[run["progress"] >= EARLIEST_SHOWN * run["progress"].max()]


def ladder_chart(
    ladder: Ladder, title: str, more: list[Layer] | None = None, tips: list[Tip] | None = None
) -> Chart:
    """Loss against compute. Its height goes to where runs end, and their steep starts leave it at the top."""
    layers, rung_tips = rung_layers(ladder)
    ends = _ends(ladder)["loss"]
    shown = [np.ravel(getattr(layer, "low", getattr(layer, "y", []))) for layer in more or ()]
    low = min(ends.min(), *(values.min(initial=np.inf) for values in shown), np.inf)
    high = max(
        [
            ends.quantile(0.95) if len(ends) > MOST_CURVES else ends.max(),
            *(v.min() for v in shown if v.size),
        ]
    )
    height = (high - low) or 0.1 * high
    return Chart(
        title,
        "compute spent (FLOPs)",
        ladder.metric,
        [*layers, *(more or ())],
        [*rung_tips, *(tips or ())],
        log_x=True,
        x_text=flops_text,
        y_range=(low - 0.06 * height, high + (0.3 if ladder.has_curves else 0.06) * height),
    )


def rung_layers(ladder: Ladder) -> tuple[list[Layer], list[Tip]]:
    """Each rung's loss against the compute spent, with a dot where it ends. A few have names, and many go by size."""
    ends, flops = _ends(ladder), ladder.flops
    ends = ends.assign(**_colours(ladder))
    layers: list[Layer] = []
    tips = [
        Tip(end.flops, end.loss, f"{end.Index} at {end.progress:.0%}\n{loss_text(end.loss)}")
        for end in ends.itertuples()
    ]
    drawn = ends.index[:: len(ends) // MOST_CURVES + 1] if ladder.has_curves else []
    rows = ladder.checkpoints[["run", "loss"]].assign(progress=ladder.progress)
    for name, run in rows[rows["run"].isin(drawn)].groupby("run", observed=True):
        run = past_the_start(run)
        run = run.iloc[np.unique(np.linspace(len(run) - 1, 0, MOST_POINTS).astype(int))]
        progress, loss = run["progress"].to_numpy(), run["loss"].to_numpy()
        x = flops[name] * progress
        layers.append(
            Line(x, loss, ends.at[name, "colour"], 1.2 if len(ends) <= MOST_NAMED else 0.7)
        )
        tips += [
            Tip(x[i], loss[i], f"{name} at {progress[i]:.0%}\n{loss_text(loss[i])}")
            for i in range(len(x) - 2, -1, -max(1, len(x) // 10))
        ]
    for (label, colour), alike in ends.sort_values("order").groupby(
        ["label", "colour"], sort=False
    ):
        layers.append(
            Dots(
                alike["flops"], alike["loss"], colour, 6 if len(ends) <= MOST_CURVES else 3.5, label
            )
        )
    return layers, tips


def law_line(fit: Fit, hero: RunSet | None = None) -> Line:
    """Where finished runs end: along the rungs that are best for their compute, and on to the hero."""
    ladder, sizing = fit.ladder, sizing_of(fit.ladder)
    ends, scales = _ends(ladder), np.log(size_and_length(ladder, sizing))
    order = np.lexsort([ends["loss"], scales.sum(axis=0).round(1)])
    best = order[ends["loss"].iloc[order].cummin().diff().fillna(-1).to_numpy() < 0]
    log_compute = scales.sum(axis=0)
    knots = np.array([log_compute.min(), log_compute.max()])
    # Size follows compute in a straight line through those rungs, so that their zigzag does not show.
    spread = np.ptp(log_compute[best]) > 1
    sizes = np.polyval(np.polyfit(log_compute[best], scales[0, best], 1), knots) if spread else None
    sizes = scales[0, best[-1]] + (knots - log_compute[best[-1]]) / 2 if sizes is None else sizes
    rate = ladder.rate(ladder.plans.index[best[-1]])
    if hero is not None:
        heroes = np.log(size_and_length(hero, sizing))
        size, length = heroes[:, heroes.sum(axis=0).argmax()]
        if size + length > knots[-1]:
            knots, sizes = np.r_[knots, size + length], np.r_[sizes, size]
    x = np.linspace(knots[0], knots[-1], LAW_POINTS)
    size, parts = np.exp(np.interp(x, knots, sizes)), []
    with single_threaded():
        for member, weight in fit.weighted:
            # Columns that a user's law reads are those of the largest of these rungs.
            plan = {
                key: ladder.plans.iloc[best[-1]][key]
                for key in member.model.law.reads
                if key in ladder.plans
            }
            scaling = member.model.data.scaling
            points = run_points(
                scaling, "", size, np.exp(x) / size, rate, np.ones(LAW_POINTS), plan or None
            )
            parts.append(member.predict(points, max(round(weight * LAW_DRAWS), 1)).mean)
    median = np.exp(summarise(np.concatenate(parts))["median"])
    return Line(
        6 * np.exp(x), median, INK, 1.1, dashed=True, label="fitted law, for a finished run"
    )


def _title(fit: Fit) -> str:
    return f"Fit of {fit.model} to {fit.metric} on {len(fit.ladder.plans):,} rungs"


def _ends(ladder: Ladder) -> pd.DataFrame:
    last = np.r_[np.diff(ladder.run_index) != 0, True]
    ends = pd.DataFrame(
        {"loss": ladder.checkpoints["loss"].to_numpy()[last], "progress": ladder.progress[last]}
    )
    ends.index = ladder.plans.index[ladder.run_index[last]]
    return ends.assign(flops=ladder.flops * ends["progress"]).reindex(ladder.plans.index)


def _colours(ladder: Ladder) -> dict[str, pd.Series]:
    plans, flops = ladder.plans, ladder.flops
    if len(plans) <= MOST_NAMED:
        colours = dict(zip(flops.sort_values().index, cycle(PALETTE[1:])))
        ends = _ends(ladder)["progress"].items()
        labels = pd.Series(
            {name: name if at >= FINISHED else f"{name}, to {at:.0%}" for name, at in ends}
        )
        return {"label": labels, "colour": pd.Series(colours), "order": flops}
    size, unit = (
        (plans["params"], "parameters") if plans["params"].notna().all() else (flops, "FLOPs")
    )
    rank = size.rank(method="dense") - 1
    shade = (rank * min(len(SHADES) / (rank.max() + 1), 1)).astype(int)
    low, high = (size.groupby(shade).transform(end).map(format_count) for end in ("min", "max"))
    labels = low.where(low == high, low + " to " + high) + f" {unit}"
    shades = {
        each: SHADES[round((len(SHADES) - 1) * each / max(shade.max(), 1))]
        for each in shade.unique()
    }
    return {"label": labels, "colour": shade.map(shades), "order": shade}
