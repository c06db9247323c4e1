"""Which hero a question is about: the one that is given, a saved one, or a stand-in."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.notes import Note
from bayes_forecast.readers import Source, read_plan
from bayes_forecast.record import Issued
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.counts import require_possible_hero
from bayes_forecast.runs.hero import SCALE, Spacing, plan_hero, require_few_enough, with_plan_of
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.sentences.forecast import stand_in_note
from bayes_forecast.tuning.cost import require_sweep_for, with_setting_cost, without_setting_cost

HeroSource = Source | RunSet

STAND_IN_REACH = 100  # a judgement: a usual hero's compute over the largest rung's
AT_THE_END = 1 - 1e-9  # the progress of a last checkpoint, allowing for rounding


def resolve_hero(
    ladder: Ladder,
    issued: Issued | None,
    hero: HeroSource | None = None,
    plan: PlanView | None = None,
    every_tokens: float | str | None = None,
    every_steps: float | str | None = None,
) -> tuple[RunSet, list[Note]]:
    """The hero, fully planned, and what was assumed.

    It is `hero`, or else the issued one, or else the ladder's, with the changes in `plan`. If
    nothing is changed, it is the very object `issued.hero`.
    """
    changes = {name: value for name, value in (plan or {}).items() if value is not None}
    spacing = Spacing(_number(every_tokens), _number(every_steps))
    if issued and hero is None and not changes and spacing == Spacing():
        return issued.hero, list(issued.assumptions)

    earlier = issued.hero if issued else ladder.hero
    base = earlier if hero is None else as_runs(hero)
    reading_notes = base.reading_notes if base else ()
    if base and earlier and len(earlier.plans) == 1 and not _states_a_scale(base):
        # A plan of checkpoints alone, or of a schedule alone, is for the run planned before.
        base = with_plan_of(base, earlier)
    require_sweep_for(ladder, changes)
    base = base and without_setting_cost(ladder, base)
    runs, assumed = plan_hero(ladder, base, changes, spacing)
    require_few_enough(len(runs.checkpoints))
    require_possible_hero(ladder, runs)
    runs, about_setting = with_setting_cost(ladder, runs)
    return runs, [*reading_notes, *assumed, *about_setting]


def as_runs(hero: HeroSource) -> RunSet:
    """Read a plan, unless it has been read."""
    return hero if isinstance(hero, RunSet) else read_plan(hero)


def _number(value: float | str | None) -> float | None:
    return parse_number(value) if isinstance(value, str) else value


def _states_a_scale(runs: RunSet) -> bool:
    return bool(runs.plans[list(SCALE)].notna().any(axis=None))


def has_hero(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> bool:
    """Whether anything describes a hero."""
    return any(part is not None for part in (hero, issued, ladder.hero, *plan.values()))


def hero_or_stand_in(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> tuple[RunSet, list[Note]]:
    """The hero as `forecast` would plan it, or else one far beyond the ladder; and assumptions."""
    if has_hero(ladder, issued, hero, plan):
        return resolve_hero(ladder, issued, hero, plan)
    runs, assumed = plan_hero(ladder, None, {"total_flops": STAND_IN_REACH * ladder.flops.max()})
    return runs, [stand_in_note(STAND_IN_REACH), *assumed]


def checkpoint_columns(runs: RunSet) -> pd.DataFrame:
    """How every table names a checkpoint: `run`, `progress`, and `tokens` and `step` if known."""
    rows = runs.checkpoints
    columns = {
        "run": rows["run"].astype(str),
        "tokens": rows["tokens"],
        "progress": runs.progress,
        "step": rows["step"].round().astype("Int64"),
    }
    return pd.DataFrame(columns).dropna(axis=1, how="all")


def run_ends(runs: RunSet) -> np.ndarray:
    """The position of each run's end among the checkpoints of `with_run_ends(runs)`."""
    ends = np.full(len(runs.plans), -1)
    at_the_end = np.flatnonzero(runs.progress >= AT_THE_END)
    ends[runs.run_index[at_the_end]] = at_the_end
    missing = ends < 0
    ends[missing] = len(runs.checkpoints) + np.arange(np.count_nonzero(missing))
    return ends


def with_run_ends(runs: RunSet) -> RunSet:
    """The checkpoints, followed by the end of each run that has none there."""
    plans = runs.plans[run_ends(runs) >= len(runs.checkpoints)]
    steps = (plans["total_tokens"] / plans["batch_tokens"]).round()
    added = pd.DataFrame({"tokens": plans["total_tokens"], "step": steps}).reset_index()
    _, checkpoints = complete_columns(runs.plans, pd.concat([runs.checkpoints, added]))
    return replace(runs, checkpoints=checkpoints)


def only_run_ends(runs: RunSet) -> RunSet:
    """The same runs with one checkpoint each, at their end."""
    ends = with_run_ends(runs).checkpoints.iloc[run_ends(runs)]
    return replace(runs, checkpoints=ends.reset_index(drop=True))
