"""Which run to add to a ladder: rank candidates by how much a refit with them would narrow the hero's interval."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from bayes_forecast.decisions.decision import Decision, caveats, one_hero, positive, run_text
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import HeroSource, forecast
from bayes_forecast.inference.laplace import fit_laplace, laplace_forecast
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import Points
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.training_data import TrainingData, select_training_data
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.progress import progress
from bayes_forecast.readers import read_plan
from bayes_forecast.results import warns
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

OUTCOMES = (
    40  # simulated for each candidate: the fewest that leave two beyond each end of a 90% interval
)
DRAWS_AN_OUTCOME = 10
WORTHWHILE = 0.01  # a smaller narrowing is lost in the rounding of the interval itself
BUDGET_SHARES = (1, 1 / 3, 1 / 10, 1 / 30)
OTHER_RATIO = (
    4.0  # times fewer and more tokens a parameter than the ladder's: half and twice the size
)
MOST_CANDIDATES = 100
# No ladder informs the scale of what is unseen, and the interval's tails hang on it, so its whole prior is used.
SURPRISE_QUANTILES = ndtri((np.arange(32) + 0.5) / 32)


@dataclass(frozen=True, eq=False, repr=False)
class NextRung(Decision):
    """Candidate runs, the best for their compute first.

    Attributes
    ----------
    table : pandas.DataFrame
        `narrowing` is the share by which a run is expected to narrow the 90% interval of the hero's final loss, and
        the usual interval columns are over how that run may turn out.
    final : pandas.DataFrame
        Today's forecast.
    budget : float or None

    Examples
    --------
    >>> advice = bf.next_rung(bf.load("hero/fit.nc"), budget=3e18)
    >>> bool(advice.table["narrowing"].max() < 0.1)
    True
    """

    _presenter = "next_rung"
    budget: float | None
    candidates: RunSet
    final: pd.DataFrame
    table: pd.DataFrame

    def _headline(self) -> list[str]:
        rows = [row for row in records(self.table) if row["narrowing"] >= WORTHWHILE]
        interval = f"the 90% interval of {self._who()}"
        if not rows:
            return [f"No candidate is expected to narrow {interval} by even {WORTHWHILE:.0%}."]
        thrifty, strongest = rows[0], max(rows, key=lambda row: row["narrowing"])
        said = [
            f"The best per FLOP is {run_text(thrifty)}: it should narrow {interval} by {thrifty['narrowing']:.0%}."
        ]
        if strongest is not thrifty:
            said.append(
                f"The most narrowing, {strongest['narrowing']:.0%}, comes from {run_text(strongest)}."
            )
        if thrifty["run"] != self.table["run"].iloc[0]:
            said.append(f"Candidates that narrow it by under {WORTHWHILE:.0%} are passed over.")
        return said

    def _answer(self) -> dict[str, object]:
        tables = {"final": records(self.final), "candidates": records(self.table)}
        return super()._answer() | {"budget": self.budget} | tables


@warns
def next_rung(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    budget: float | str | None = None,
    candidates: HeroSource | None = None,
    **plan: float | str | None,
) -> NextRung:
    """Rank runs by how much each would narrow the hero's interval, per FLOP.

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        As for `forecast`.
    budget : float or str, optional
        The most FLOPs that the next run may cost.
    candidates : path or pandas.DataFrame, optional
        A plan of the runs to rank; by default, a spread of runs within the budget.
    **plan
        As for `forecast`.

    Returns
    -------
    NextRung

    Examples
    --------
    >>> import pandas as pd
    >>> runs = pd.DataFrame({"run": ["small", "large"], "params": [3e8, 4e9]})
    >>> table = bf.next_rung(bf.load("hero/fit.nc"), candidates=runs).table
    >>> table.sort_values("narrowing")["run"].tolist()
    ['small', 'large']
    """
    fit, budget = (
        require_fit(fit, "next_rung"),
        None if budget is None else positive(budget, "budget"),
    )
    run, assumed = one_hero(fit.ladder, fit.issued, hero, plan)
    runs, about_candidates = plan_candidates(fit.ladder, run, candidates, budget)
    final = forecast(fit, run).final
    family = ScaledRun(fit.ladder, run, sizing_of(fit.ladder))
    with (
        single_threaded(),
        progress(f"Trying {counted(len(runs.plans), 'candidate')}", len(runs.plans)) as advance,
    ):
        today, widths = _width(fit, [member.model for member in fit.components], family), []
        for name in runs.plans.index:
            widths.append(_widths_after(fit, runs.select([name]), family))
            advance(1)
        learnt, warnings = caveats(fit, run)
    narrowing = 1 - np.transpose(widths) / today
    expected = narrowing.mean(axis=0)
    table = runs.plans[["params", "total_tokens"]].assign(
        total_flops=runs.flops,
        narrowing=expected,
        **summarise(narrowing),
        narrowing_per_flop=expected / runs.flops,
        width_90=(1 - expected) * (final["upper_90"] - final["lower_90"]).item(),
    )
    notes = [
        *assumed,
        *about_candidates,
        Note("Each candidate is judged as the only run added.", "one_at_a_time"),
    ]
    if len(fit.components) > 1:
        notes.append(
            Note("The weights of the combination are taken to stay as they are.", "weights_kept")
        )
    if runs.flops.max() >= run.flops.item():
        text = "A candidate costs as much as the hero. Is the budget meant for one more small run?"
        warnings.append(Note(text, "candidate_too_large"))
    return NextRung(
        fit,
        assumptions=(*notes, *learnt),
        warnings=tuple(warnings),
        hero=run,
        budget=budget,
        candidates=runs,
        final=final,
        table=table.sort_values("narrowing_per_flop", ascending=False, kind="stable").reset_index(),
    )


def _widths_after(fit: Fit, candidate: RunSet, hero: ScaledRun) -> np.ndarray:
    """The hero's width after each of the candidate's likely outcomes.

    A rung also moves what is scaled to the ladder, such as the floor's prior and the distance to the nearest
    rung. Reweighting the present draws would miss that, so the larger ladder is set up as a refit would do it.
    """
    name = max(fit.ladder.plans.index, key=len) + "+"  # which no rung can have
    rate = candidate.rate(candidate.plans.index[0])
    rows = candidate.checkpoints.iloc[np.argsort(candidate.progress, kind="stable")].assign(
        run=name
    )
    run = RunSet(
        *complete_columns(candidate.plans.set_axis([name]), rows), given_rates={name: rate}
    )
    parts, rng = (
        list(fit.predict(run, OUTCOMES * DRAWS_AN_OUTCOME)),
        np.random.default_rng(fit.seed),
    )
    data = _training_data_with(
        fit, run, np.exp(np.median(np.concatenate([part.mean for part in parts]), axis=0))
    )
    old, new = np.split(data.rows, [np.searchsorted(data.rows, len(fit.ladder.checkpoints))])
    used = new - len(fit.ladder.checkpoints)
    drawn = np.concatenate(
        [rung_outcomes(replace(part, points=part.points[used]), rng) for part in parts]
    )
    # Evenly spaced in the final loss, so that a few outcomes stand for all of them.
    outcomes = drawn[np.argsort(drawn[:, -1])[DRAWS_AN_OUTCOME // 2 :: DRAWS_AN_OUTCOME]]
    designs = [LadderModel(member.model.variant, data) for member in fit.components]
    ladders = (np.r_[data.log_loss[: len(old)], outcome] for outcome in outcomes)
    return np.array(
        [_width(fit, [design.with_losses(rows) for design in designs], hero) for rows in ladders]
    )


def _training_data_with(fit: Fit, run: RunSet, loss: np.ndarray) -> TrainingData:
    ladder, before = fit.ladder, fit.main.model.data
    rows = pd.concat(
        [
            ladder.checkpoints.astype({"run": str}),
            run.checkpoints.astype({"run": str}).assign(loss=loss),
        ]
    )
    larger = RunSet(
        *complete_columns(pd.concat([ladder.plans, run.plans]), rows), given_rates=run.given_rates
    )
    after = select_training_data(larger, list(before.spikes))
    return replace(
        after, scaling=replace(after.scaling, noise=before.scaling.noise)
    )  # a median curve has no noise


def _width(fit: Fit, models: list[LadderModel], hero: ScaledRun) -> float:
    point = hero.ends(models[0].data.scaling, *hero.scaled(np.ones(1)))
    return mixture_width([approximate_forecast(model, point) for model in models], fit.weights)


def plan_candidates(
    ladder: Ladder, hero: RunSet, given: HeroSource | None, budget: float | None
) -> tuple[RunSet, list[str]]:
    """Fully planned runs that the budget pays for, logged as the ladder is, and what was assumed."""
    if given is None and budget is None:
        raise InputError(
            f"Say what can be trained: give {option('budget')}, {option('candidates')}, or both.",
            "no_candidates",
        )
    if given is None:
        assert budget is not None
        runs, _ = plan_hero(ladder, _spread(ladder, hero, budget), {})
        return runs, [
            Note(
                "The candidates follow the largest rung's schedule and warm-up.",
                "candidates_assumed",
            )
        ]
    base = given if isinstance(given, RunSet) else read_plan(given)
    if len(base.plans) > MOST_CANDIDATES:
        raise InputError(
            f"There are {len(base.plans):,} candidates. Give at most {MOST_CANDIDATES}.",
            "too_many_candidates",
        )
    if (
        ladder.has_curves and not base.has_curves
    ):  # a lone row at the end is how a plan file names a run
        base = RunSet.from_table(base.plans.reset_index())
    runs, assumed = plan_hero(ladder, base, {})
    text = "What a candidate's plan leaves out, such as its length or schedule, follows the ladder."
    notes: list[str] = [Note(text, "candidates_assumed")] if assumed else []
    costs = runs.flops
    if budget is not None and len(dear := costs.index[costs > budget * (1 + 1e-9)]):
        if len(dear) == len(costs):
            raise InputError(
                f"The cheapest candidate costs {format_count(costs.min())} FLOPs, which is over the budget. Raise "
                f"{option('budget')}, or leave out {option('candidates')}.",
                "over_budget",
            )
        runs, notes = (
            runs.without(dear),
            [
                Note(f"Left out for costing more than the budget: {listed(dear)}.", "over_budget"),
                *notes,
            ],
        )
    return runs, notes


def _spread(ladder: Ladder, hero: RunSet, budget: float) -> RunSet:
    """A few shares of the budget, each at the ladder's tokens a parameter, fewer, more, and the hero's."""
    sizing = sizing_of(ladder)
    usual = ScaledRun(ladder, plan_hero(ladder, None, {"total_flops": budget})[0], sizing)
    planned = ScaledRun(ladder, hero, sizing)
    ratios = [1.0] if sizing == "compute" else [1.0, 1 / OTHER_RATIO, OTHER_RATIO]
    hero_ratio = planned.length / planned.size / (usual.length / usual.size)
    if np.abs(np.log(hero_ratio / np.array(ratios))).min() > np.log(OTHER_RATIO) / 2:
        ratios.append(hero_ratio)
    # Below the smallest rung nothing shows that the law holds.
    shares = [
        share for share in BUDGET_SHARES if share == 1 or share * budget >= ladder.flops.min()
    ]
    sizes, lengths = usual.scaled(np.repeat(shares, len(ratios)))
    tilt = np.sqrt(np.tile(ratios, len(shares)))
    plans = usual.plans(sizes / tilt, lengths * tilt)
    if sizing == "compute":
        names = plans["total_flops"].map(format_count)
    else:
        names = plans["params"].map(format_count) + "-" + plans["total_tokens"].map(format_count)
    plans = plans.drop(columns="total_flops") if sizing == "params" else plans
    return RunSet(*complete_columns(plans.set_axis(names), pd.DataFrame({"run": names})))


def rung_outcomes(part: Predictive, rng: np.random.Generator) -> np.ndarray:
    """Log losses that a new rung may measure, by draw and point.

    Unlike a hero, a rung far above the best loss shares its neighbours' departure from the law. Drawn without
    it, a small rung would contradict them, and seem to widen the forecast.
    """
    model, data, draws = part.model, part.model.data, part.draws
    excess = np.maximum(np.median(part.mean, axis=0) - np.log(data.scaling.lowest_loss), 0)
    points = Points.join([data.points, part.points])
    errors = replace(
        model.errors, data=replace(data, points=points, excess=np.r_[data.excess, excess])
    )
    (old, new), variances = (
        np.split(errors.basis.rotation, [len(data.points)]),
        errors.variances(draws),
    )
    # Conditioning through the precision: this solves for the mean and for a draw around it at once.
    pull = (
        rng.standard_normal(variances.shape) / np.sqrt(variances)
        - model.residuals(draws) @ old / variances
    )
    residuals = np.linalg.solve((new / variances[:, None]) @ new.T, (pull @ new.T)[..., None])[
        ..., 0
    ]
    surprise = part.scales.surprise * gaussian_draws(
        part.covariances.get("surprise", np.zeros((len(part.points),) * 2)), len(variances), rng
    )
    return model.log_law(draws, part.points) + residuals + surprise


def approximate_forecast(model: LadderModel, point: Points) -> tuple[float, np.ndarray]:
    """The point's measured log loss, as a mean and the standard deviations of equally likely Gaussians.

    The posterior is taken as Gaussian around its mode, and the forecast as linear there.
    """
    forecast = laplace_forecast(model, fit_laplace(model), point)
    return forecast.mean[0], forecast.spreads[:, 0]


def mixture_width(forecasts: list[tuple[float, np.ndarray]], weights: tuple[float, ...]) -> float:
    """Of the 90% interval of a weighted combination of `approximate_forecast`s."""
    means, spreads = map(np.array, zip(*forecasts, strict=True))
    grid = np.linspace(means.min() - 3 * spreads.max(), means.max() + 3 * spreads.max(), 1000)
    below = np.average(
        ndtr((grid[:, None, None] - means[:, None]) / spreads).mean(axis=2), axis=1, weights=weights
    )
    return float(np.ptp(np.interp([0.05, 0.95], below, grid)))
