"""Which rungs to train: a whole ladder before there are any losses, or additions to one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.checks import quick_findings
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.decisions.candidates import (
    budget_in_flops,
    grid_of_runs,
    planned_like,
    read_candidates,
)
from bayes_forecast.decisions.decision import about_fit, end_warnings, hero_text, one_hero
from bayes_forecast.decisions.expected_width import ExpectedLadder
from bayes_forecast.decisions.ladder_search import (
    FEWEST_SCALES,
    SCALES_APART,
    WIDEST_SPAN,
    best_ladders,
    cheapest_ladder,
)
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource
from bayes_forecast.fitting import fit as fit_ladder
from bayes_forecast.forecasting import forecast
from bayes_forecast.formatting import format_count
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.laplace import laplace_posterior
from bayes_forecast.intervals import records
from bayes_forecast.model.variants import ModelSource, Priors, Variant, load_model
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.columns import PLAN_COLUMNS, PlanView
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import USUAL_TOKENS_PER_PARAM, sizing_of
from bayes_forecast.sentences import design as say
from bayes_forecast.threads import single_threaded

MOST_CANDIDATES = 400  # derived: a fit averages neighbours in a ladder of more runs
BUDGETS_PLOTTED = 10.0 ** np.arange(-1.5, 1.1, 0.5)  # times the budget
# Judgements: the backtests have few rungs below these, and forecasts from the smallest miss most.
FEWEST_PARAMS = 1e7
FEWEST_TOKENS = 1e8
SHARE_OF_SMALL_HERO = 1 / 30  # a judgement: a small hero lowers those limits to this share of it
# Judgements: the grid of runs to choose from. Its steps make several lengths share a size.
COST_STEP = 10 ** (1 / 4)
RATIO_STEP = 10 ** (1 / 2)
TOP_SHARE = 0.8  # of the budget for the largest rung, which leaves enough for the others
MOST_OF_HERO = 1 / 3  # a larger run is no longer a rung
RATIOS = (5.0, 320.0)  # tokens per parameter, unless the hero has fewer or more
USUAL_PARAMS = (1e7, 1e11)  # a hero far outside these is taken for a slip of the unit


@dataclass(frozen=True, eq=False, repr=False)
class Design(Result):
    """The rungs to train for a hero within a budget, and how wide its interval should then be.

    Attributes
    ----------
    table : pandas.DataFrame
        The plan of the rungs, which becomes a ladder once it has a `loss`: `design.csv`.
    budget, total_flops : float
        What the rungs may cost, and what they do.
    width_percent : float
        The expected width of the 90% interval of the hero's final loss, in percent of that loss.
    width_percent_today : float or None
        The same without these rungs, if there is a ladder.
    by_budget : pandas.DataFrame
        The `rungs`, `total_flops` and `width_percent` of the best design at each `budget`.

    Examples
    --------
    >>> plan = bf.design(params="7B", total_tokens="4T", budget="1%")
    >>> bool(plan.total_flops <= 0.01 * 6 * 7e9 * 4e12)
    True
    """

    _presenter = "design"
    hero: RunSet
    table: pd.DataFrame
    budget: float
    width_percent: float
    width_percent_today: float | None
    by_budget: pd.DataFrame
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    _variant: Variant
    _fit: Fit | None

    @property
    def total_flops(self) -> float:
        return float(self.table["total_flops"].sum())

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust the ladder that it adds to."""
        return quick_findings(self._fit, self.hero) if self._fit else []

    def _who(self) -> str:
        return hero_text(self.hero)

    def _headline(self) -> list[str]:
        hero = self._who()
        if self.table.empty:
            return [say.nothing_to_add(hero, self.budget)]
        share = self.total_flops / self.hero.flops.item()
        return [
            say.rungs_to_train(records(self.table), self.total_flops, share, self._fit is not None),
            say.expected_width(hero, self.width_percent, self.width_percent_today),
        ]

    def _answer(self) -> dict[str, object]:
        unfitted = {"metric": None, "model": self._variant.name, "seed": None, "sampler_ok": True}
        return (about_fit(self._fit) if self._fit else unfitted) | {
            "hero": records(self.hero.plans.reset_index()),
            "budget": self.budget,
            "total_flops": self.total_flops,
            "width_percent": self.width_percent,
            "width_percent_today": self.width_percent_today,
            "rungs": records(self.table),
            "by_budget": records(self.by_budget),
        }


@warns
def design(
    ladder: LadderSource | Fit | None = None,
    hero: HeroSource | None = None,
    *,
    budget: float | str,
    candidates: HeroSource | None = None,
    model: ModelSource | None = None,
    priors: Priors | None = None,
    **plan: float | str | None,
) -> Design:
    """Choose the rungs that give the narrowest forecast of a hero, within a budget.

    Parameters
    ----------
    ladder : Fit, path, pandas.DataFrame or Ladder, optional
        The rungs that exist. The design is then of additions to them.
    hero : path or pandas.DataFrame, optional
        As for `forecast`.
    budget : float or str
        What the new rungs may cost together: FLOPs, or a share of the hero's such as "1%".
    candidates : path or pandas.DataFrame, optional
        A plan of the runs that can be trained; by default, a grid of sizes and lengths.
    model, priors
        As for `fit`. A fit has its own.
    **plan
        As for `forecast`.

    Returns
    -------
    Design

    Examples
    --------
    >>> more = bf.design(bf.load("hero/fit.nc"), budget="3%")
    >>> bool(more.width_percent < more.width_percent_today)
    True
    """
    given = None if candidates is None else read_candidates(candidates, MOST_CANDIDATES)
    fit, variant = _fit_and_variant(ladder, model, priors)
    run, assumptions = _plan_hero(fit, given, hero, plan)
    pattern = fit.ladder if fit else run
    flops = budget_in_flops(budget, run.flops.item())
    runs, left_out = _trusted(planned_like(pattern, given or _grid(pattern, run, flops)), run, fit)
    if given:
        assumptions += left_out

    with single_threaded():
        if fit:
            expected = ExpectedLadder.from_fit(fit, runs, run)
        else:
            expected = ExpectedLadder.from_priors(variant, runs, run)
        budgets = flops * BUDGETS_PLOTTED
        ladders = best_ladders(expected, budgets[budgets <= max(flops, run.flops.item())].tolist())
        if flops not in ladders:
            raise _too_little(expected, flops)
        today = _width_today(fit, run) if fit else None
        # With a fit, the approximation gives only the share that is left of the sampled width.
        percent = today / expected.width([]) if today else 100
        widths = {each: percent * expected.width(chosen) for each, chosen in ladders.items()}
        warnings = _warnings(expected, ladders[flops], run)

    by_budget = {
        "budget": list(ladders),
        "rungs": [len(chosen) for chosen in ladders.values()],
        "total_flops": [expected.costs[chosen].sum() for chosen in ladders.values()],
        "width_percent": list(widths.values()),
    }
    return Design(
        hero=run,
        table=_plan_table(runs, ladders[flops]),
        budget=flops,
        width_percent=widths[flops],
        width_percent_today=today,
        by_budget=pd.DataFrame(by_budget),
        assumptions=(*assumptions, say.like_the_ladder() if fit else say.like_the_hero()),
        warnings=tuple(warnings),
        _variant=variant,
        _fit=fit,
    )


def _fit_and_variant(
    ladder: LadderSource | Fit | None, model: ModelSource | None, priors: Priors | None
) -> tuple[Fit | None, Variant]:
    if isinstance(ladder, Fit):
        if model is not None or priors:
            raise InputError(
                "A fit has its own model and priors. Give its ladder instead.", "needs_ladder"
            )
        return ladder, ladder.main.model.variant
    variant = load_model(model or "default").with_priors(priors)
    if ladder is not None:
        return fit_ladder(ladder, model=variant), variant
    # A floor is in the unit of the loss, which is not known yet.
    return None, variant.model_copy(update={"floor": None})


def _plan_hero(
    fit: Fit | None, candidates: RunSet | None, hero: HeroSource | None, plan: PlanView
) -> tuple[RunSet, list[Note]]:
    """Without a ladder, the hero's plan is completed from the candidates or from usual runs."""
    if fit:
        return one_hero(fit.ladder, fit.issued, hero, plan)
    if candidates is None or candidates.flops.isna().any():
        params = np.array(USUAL_PARAMS)
        usual = {"params": params, "total_tokens": USUAL_TOKENS_PER_PARAM * params}
        candidates = RunSet.from_table(pd.DataFrame({"run": ["small", "large"], **usual}))
    stand_in = Ladder(candidates.plans, candidates.checkpoints, given_rates=candidates.given_rates)
    run, assumed = one_hero(stand_in, None, hero, plan)
    # The others speak of a ladder.
    return run, [note for note in assumed if note.code in ("largest_hero", "scale_assumed")]


def _grid(pattern: RunSet, hero: RunSet, budget: float) -> RunSet:
    """Runs for every budget of the figure, at the hero's tokens per parameter and at others."""
    planned = ScaledRun(pattern, hero, sizing_of(pattern))
    top = min(TOP_SHARE * budget, MOST_OF_HERO * planned.flops)
    costs = top * COST_STEP ** np.arange(-24, 5)
    is_wanted = costs * WIDEST_SPAN >= top * BUDGETS_PLOTTED[0]
    costs = costs[is_wanted & (costs <= MOST_OF_HERO * planned.flops)]

    own = planned.length / planned.size
    ratios = own * RATIO_STEP ** np.arange(-12, 13)
    ratios = ratios[(ratios >= min(own, RATIOS[0])) & (ratios <= max(own, RATIOS[1]))]
    return grid_of_runs(planned, costs, ratios, _two_digits)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _trusted(runs: RunSet, hero: RunSet, fit: Fit | None) -> tuple[RunSet, list[Note]]:
    """The candidates that are large enough and not trained yet, and notes that name the others."""
    plan = hero.plans.iloc[0]
    fewest_params = np.fmin(FEWEST_PARAMS, SHARE_OF_SMALL_HERO * plan["params"])
    fewest_tokens = np.fmin(FEWEST_TOKENS, SHARE_OF_SMALL_HERO * plan["total_tokens"])
    is_small = (
        (runs.plans["params"] < fewest_params)
        | (runs.plans["total_tokens"] < fewest_tokens)
        | (runs.flops < 6 * fewest_params * fewest_tokens)
    )
    small = runs.plans.index[is_small]
    trained = runs.plans.index.intersection(fit.ladder.plans.index if fit else [])
    unwanted = small.union(trained)
    if len(unwanted) == len(runs.plans):
        raise InputError(
            f"Every run to choose from is in the ladder already, or has under "
            f"{format_count(fewest_params)} parameters or {format_count(fewest_tokens)} tokens, "
            f"which is too small to trust. Raise {option('budget')}, or give other "
            f"{option('candidates')}.",
            "no_candidates",
        )
    notes = []
    if len(small):
        notes.append(say.too_small(small, fewest_params, fewest_tokens))
    if len(trained):
        notes.append(say.trained_already(trained))
    return runs.without(unwanted), notes


def _too_little(expected: ExpectedLadder, budget: float) -> InputError:
    need = (
        f"A ladder needs {FEWEST_SCALES} scales to test itself, each with {SCALES_APART:g} times "
        "the compute of the one before"
    )
    cheapest = cheapest_ladder(expected, range(len(expected.costs)))
    if cheapest is None:
        return InputError(
            f"{need}, and the runs to choose from have fewer. Raise {option('budget')}, or give "
            f"more {option('candidates')}.",
            "too_few_scales",
        )
    return InputError(
        f"{need}. The cheapest costs {format_count(expected.costs[cheapest].sum())} FLOPs, and the "
        f"budget is {format_count(budget)}. Raise {option('budget')}.",
        "over_budget",
    )


def _width_today(fit: Fit, hero: RunSet) -> float:
    (final,) = records(forecast(fit, hero).final)
    return 100 * (final["upper_90"] - final["lower_90"]) / final["median"]


def _warnings(expected: ExpectedLadder, chosen: list[int], hero: RunSet) -> list[Note]:
    """Those that a forecast from the designed ladder would have."""
    ladder = expected.ladder(chosen)
    posterior = laplace_posterior(expected.models(chosen)[0], DEFAULT_SEED)
    _, from_priors = plan_notes(posterior, ladder, hero)
    return [*end_warnings(ladder, hero), *from_priors]


def _plan_table(runs: RunSet, chosen: list[int]) -> pd.DataFrame:
    """The chosen runs by rising cost: their scale, and whatever else their plans state."""
    plans = runs.plans.assign(total_flops=runs.flops).iloc[chosen].sort_values("total_flops")
    scale = ["params", "total_tokens", "total_flops"]
    others = plans[[name for name in PLAN_COLUMNS if name not in scale]]
    stated = others.mask(others == "").dropna(axis=1, how="all")
    return plans[scale].join(stated).reset_index()
