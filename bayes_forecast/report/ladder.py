"""A ladder as a chart, with the fitted law through it; and a fit in a notebook."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.formatting import flops_text, format_count, loss_text
from bayes_forecast.model.features import run_points
from bayes_forecast.notes import listed
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Code, Paragraph, Report
from bayes_forecast.report.charts import (
    GREY,
    INK,
    PALETTE,
    Chart,
    Dots,
    Layer,
    Line,
    Sheet,
    Tip,
    heights,
)
from bayes_forecast.report.common import COMPUTE_SPENT, past_the_start, problem_alerts, thinned
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.sentences import captions
from bayes_forecast.threads import single_threaded

MOST_CURVES = 60
MOST_POINTS = 100  # of a curve
MOST_TIPS = 10  # of a curve
MOST_NAMED = 6  # more rungs than this are coloured by size
SHADES = ("#f2b134", "#e8743b", "#c4417a", "#8a2a9e", "#3b1f8f")  # from small rungs to large
FINISHED = 0.95  # a rung that got this far is not labelled as cut short
LAW_POINTS = 40
LAW_DRAWS = 200


def summary(fit: Ladder | Fit) -> list[Block]:
    if isinstance(fit, Ladder):
        return []
    law = fit.law
    parameters = law.table.reset_index()
    return [
        *problem_alerts(fit.problems),
        Answer(_title(fit)),
        Code(law.formula),
        tables.interval_table(parameters, [tables.text("parameter", "")], widths=["90"]),
        Paragraph(law.legend),
    ]


def report(source: Ladder | Fit) -> Report:
    if isinstance(source, Ladder):
        chart = _ladder_chart(source, "Each rung's loss")
        sheet = Sheet([chart], captions.ladder_title(len(source.plans)))
    else:
        chart = fit_chart(source, "The rungs and the law")
        sheet = Sheet([chart], _title(source), source.law.formula, findings=source.problems)
    return Report(sheet.title, [chart], sheet)


def fit_chart(
    fit: Fit,
    title: str,
    hero: RunSet | None = None,
    more: Sequence[Layer] = (),
    tips: Sequence[Tip] = (),
) -> Chart:
    """The rungs with the fitted law through them. Those that the fit left out are grey dots."""
    if not fit.has_model:  # a line is not worth a refit
        return _ladder_chart(fit.ladder, title, more, tips)
    left_out = fit.main.model.data.runs_left_out(fit.ladder)
    used = fit.ladder.without(left_out) if left_out else fit.ladder
    layers = [_law_line(fit, used, hero), *more]
    if left_out:
        ends = _ends(fit.ladder).loc[left_out]
        label = f"left out of the fit: {listed(left_out, 2)}"
        layers.append(Dots(ends["flops"], ends["loss"], GREY, label=label))
    return _ladder_chart(used, title, layers, tips)


def _ladder_chart(
    ladder: Ladder, title: str, more: Sequence[Layer] = (), tips: Sequence[Tip] = ()
) -> Chart:
    """Each rung's loss against the compute spent, with a dot where it ends, under `more` layers."""
    ends = _ends(ladder)
    ends = ends.join(_by_name(ladder, ends) if len(ends) <= MOST_NAMED else _by_size(ladder))
    curves, curve_tips = _curves(ladder, ends) if ladder.has_curves else ([], [])
    end_tips = [_tip(end.Index, end.flops, end.progress, end.loss) for end in ends.itertuples()]
    return Chart(
        title,
        COMPUTE_SPENT,
        ladder.metric,
        [*curves, *_end_dots(ends), *more],
        [*end_tips, *curve_tips, *tips],
        log_x=True,
        x_text=flops_text,
        y_range=_loss_range(ends["loss"], more, ladder.has_curves),
    )


def _law_line(fit: Fit, ladder: Ladder, hero: RunSet | None) -> Line:
    """Where finished runs end: along the rungs that are best for their compute, and to the hero."""
    sizing = sizing_of(ladder)
    log_size, log_length = np.log(size_and_length(ladder, sizing))
    log_scale = log_size + log_length
    best = _frontier(log_scale, _ends(ladder)["loss"].to_numpy())
    knots = np.array([log_scale.min(), log_scale.max()])
    log_sizes = _size_trend(log_scale[best], log_size[best], knots)
    if hero is not None:
        hero_size, hero_length = np.log(size_and_length(hero, sizing))
        hero_scale = hero_size + hero_length
        if hero_scale.max() > knots[-1]:
            knots = np.append(knots, hero_scale.max())
            log_sizes = np.append(log_sizes, hero_size[hero_scale.argmax()])

    grid = np.linspace(knots[0], knots[-1], LAW_POINTS)
    size = np.exp(np.interp(grid, knots, log_sizes))
    loss = _final_loss(fit, size, np.exp(grid) / size, like=ladder.plans.index[best[-1]])
    label = "fitted law, for a finished run"
    return Line(6 * np.exp(grid), loss, INK, 1.1, dashed=True, label=label)


def _title(fit: Fit) -> str:
    return captions.fit_title(fit.model, fit.metric, len(fit.ladder.plans))


def _frontier(log_scale: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """The positions of the rungs that beat every smaller one, from small to large."""
    order = np.lexsort([loss, log_scale.round(1)])
    lowest_so_far = np.minimum.accumulate(loss[order])
    return order[np.diff(lowest_so_far, prepend=np.inf) < 0]


def _size_trend(log_scale: np.ndarray, log_size: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Log size as a straight line in log compute, so that the rungs' zigzag does not show."""
    if np.ptp(log_scale) > 1:
        return np.polyval(np.polyfit(log_scale, log_size, 1), at)
    return log_size[-1] + (at - log_scale[-1]) / 2


def _final_loss(fit: Fit, size: np.ndarray, length: np.ndarray, like: str) -> np.ndarray:
    """The median final loss of runs of these sizes and lengths, otherwise like the named rung."""
    rate = fit.ladder.rate(like)
    rung = fit.ladder.plans.loc[like]
    log_losses = []
    with single_threaded():
        for component, weight in fit.weighted:
            model = component.model
            plan = {name: rung[name] for name in model.law.reads if name in rung}
            progress = np.ones(len(size))
            points = run_points(model.data.scaling, "", size, length, rate, progress, plan or None)
            draws = max(round(weight * LAW_DRAWS), 1)
            log_losses.append(component.predict(points, draws).mean)
    return np.exp(np.median(np.concatenate(log_losses), axis=0))


def _ends(ladder: Ladder) -> pd.DataFrame:
    """Each rung's last `loss`, and the `progress` and `flops` at which it was measured."""
    is_last = np.diff(ladder.run_index, append=-1) != 0
    ends = pd.DataFrame(
        {
            "loss": ladder.checkpoints["loss"].to_numpy()[is_last],
            "progress": ladder.progress[is_last],
        },
        index=ladder.plans.index[ladder.run_index[is_last]],
    )
    return ends.assign(flops=ladder.flops * ends["progress"]).reindex(ladder.plans.index)


def _by_name(ladder: Ladder, ends: pd.DataFrame) -> pd.DataFrame:
    """Each rung's `label` and `colour`, and its `order` in the legend."""
    labels = {
        name: name if progress >= FINISHED else f"{name}, to {progress:.0%}"
        for name, progress in ends["progress"].items()
    }
    colours = dict(zip(ladder.flops.sort_values().index, cycle(PALETTE[1:])))
    return pd.DataFrame({"label": labels, "colour": colours, "order": ladder.flops})


def _by_size(ladder: Ladder) -> pd.DataFrame:
    """The same for many rungs, in a few classes of size."""
    has_params = ladder.plans["params"].notna().all()
    size = ladder.plans["params"] if has_params else ladder.flops
    rank = size.rank(method="dense") - 1
    classes_per_size = min(len(SHADES) / (rank.max() + 1), 1)
    size_class = (rank * classes_per_size).astype(int)
    low = size.groupby(size_class).transform("min").map(format_count)
    high = size.groupby(size_class).transform("max").map(format_count)
    labels = low.where(low == high, low + " to " + high)
    labels += " parameters" if has_params else " FLOPs"
    shade = ((len(SHADES) - 1) * size_class / max(size_class.max(), 1)).round().astype(int)
    colours = shade.map(dict(enumerate(SHADES)))
    return pd.DataFrame({"label": labels, "colour": colours, "order": size_class})


def _curves(ladder: Ladder, ends: pd.DataFrame) -> tuple[list[Layer], list[Tip]]:
    rows = ladder.checkpoints[["run", "loss"]].assign(progress=ladder.progress)
    rows = rows[rows["run"].isin(thinned(ends, MOST_CURVES).index)]
    flops = ladder.flops
    width = 1.2 if len(ends) <= MOST_NAMED else 0.7
    layers: list[Layer] = []
    tips = []
    for name, run in rows.groupby("run", observed=True):
        run = thinned(past_the_start(run), MOST_POINTS)
        layers.append(Line(flops[name] * run["progress"], run["loss"], ends["colour"][name], width))
        for point in thinned(run.iloc[:-1], MOST_TIPS).itertuples():
            tips.append(_tip(name, flops[name] * point.progress, point.progress, point.loss))
    return layers, tips


def _end_dots(ends: pd.DataFrame) -> list[Layer]:
    size = 6 if len(ends) <= MOST_CURVES else 3.5
    groups = ends.sort_values("order").groupby(["label", "colour"], sort=False)
    return [
        Dots(rungs["flops"], rungs["loss"], colour, size, label)
        for (label, colour), rungs in groups
    ]


def _tip(run: str, flops: float, progress: float, loss: float) -> Tip:
    return Tip(flops, loss, f"{run} at {progress:.0%}\n{loss_text(loss)}")


def _loss_range(ends: pd.Series, more: Sequence[Layer], has_curves: bool) -> tuple[float, float]:
    """It goes to where runs end, and their steep starts leave the chart at the top."""
    bottoms = [heights(layer).min() for layer in more if heights(layer).size]
    highest_end = ends.quantile(0.95) if len(ends) > MOST_CURVES else ends.max()
    low = min([ends.min(), *bottoms])
    high = max([highest_end, *bottoms])
    height = (high - low) or 0.1 * high
    headroom = 0.3 if has_curves else 0.06
    return low - 0.06 * height, high + headroom * height
