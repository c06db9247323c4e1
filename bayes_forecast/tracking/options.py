"""What could be done now, each against going on as planned, on paired draws."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, interval_levels, records, summarise
from bayes_forecast.prediction.cooldown import can_cool
from bayes_forecast.prediction.run_plan import ENDED, RunPlan
from bayes_forecast.tracking import tables
from bayes_forecast.tracking.alignment import LiveRun, Options
from bayes_forecast.tracking.anomalies import FAILURES
from bayes_forecast.tracking.forks import Fork, fork_ends
from bayes_forecast.tracking.standing import usable
from bayes_forecast.tracking.update import Updated

CONTINUE = "continue"
COOL_DOWN = "cool down now"
ROLL_BACK = "roll back"
EXTEND = "extend"
NEW_PLAN = "new plan"
USUAL = (CONTINUE, COOL_DOWN, ROLL_BACK, EXTEND, NEW_PLAN)
EXTENSION = 0.25  # a judgement: the share of its tokens by which `EXTEND` lengthens a run
# A judgement: the share of its own size by which the law may miss what another plan changes. When
# it was set, the model's errors alone held under 80% of real pairs in their 90% intervals.
PLAN_ERROR = 0.3
HARMS = (*FAILURES, "shift", "drift", "spike", "implausible")  # the alarms that a rollback undoes
DIFFERENCES = {f"difference_{edge}": edge for edge in ("lower_90", "upper_90")}


def options_table(
    fit: Fit,
    updates: Sequence[Updated],
    alarms: pd.DataFrame,
    metric: str,
    settings: Options,
) -> pd.DataFrame:
    """A row for each option of each run that has begun and not ended."""
    rows = []
    for updated in updates:
        live = updated.run.live
        if _is_under_way(live):
            lasting = alarms[(alarms["run"] == live.plan.name) & alarms["kind"].isin(HARMS)]
            lasting = lasting[lasting["status"].isin(["open", "acknowledged"])]
            rows += _run_options(fit, updates, updated, lasting, metric, settings)
    columns = ["run", "option", "from_step", "from_tokens", "rolled_back", "tokens"]
    columns += [*interval_levels(settings.intervals), "difference", *DIFFERENCES]
    columns += ["probability_better"]
    columns += ["tokens_to_go", "extra_tokens", "days_to_go", "extra_days"]
    return tables.frame(rows, columns)


def require_possible(runs: Sequence[LiveRun], own_plans: Mapping[str, str]) -> None:
    """Refuse a bad plan now, since the table is only worked out when it is asked for."""
    for live in filter(_is_under_way, runs):
        for name, phases in own_plans.items():
            _own_plan(live, name, phases, live.reached)


def _is_under_way(live: LiveRun) -> bool:
    return 0 < live.reached < ENDED * live.plan.total


def _own_plan(live: LiveRun, name: str, phases: str, start: float) -> RunPlan:
    """The run's plan with the user's phases from `start` on."""
    if name in USUAL or not name.strip():
        raise InputError(f"Give the option {name!r} a name of its own.", "bad_value")
    try:
        return live.plan.changed_from(start, {"phases": phases}, live.step_map.batch_tokens)
    except InputError as problem:
        where = f"{option('options').rstrip('=')} {name!r}"
        raise InputError(f"In {where}: {problem}", problem.code) from None


def _run_options(
    fit: Fit,
    updates: Sequence[Updated],
    updated: Updated,
    lasting: pd.DataFrame,
    metric: str,
    settings: Options,
) -> list[Row]:
    live = updated.run.live
    good = _last_good(updated, lasting)
    failures = lasting[lasting["kind"].isin(FAILURES) & (lasting["metric"] == metric)]
    # A failed run can only go on from before its failure.
    start = good if len(failures) else live.reached
    forks = _forks(fit, live, start, good, settings.own_plans)
    measured, alike = fork_ends(fit, updates, live.plan.name, [fork for fork, _ in forks.values()])
    ends = dict(zip(forks, measured.T, strict=True))
    compared = dict(zip(forks, alike.T, strict=True))
    for draws in (ends, compared):
        if len(failures):
            # The model knows no failure. Left alone, the loss is taken to stay where it is.
            latest = live.evaluations["loss"].iloc[-1]
            draws[CONTINUE] = np.full(len(measured), latest if np.isfinite(latest) else np.inf)
        elif good == live.reached:
            draws[ROLL_BACK] = draws[CONTINUE]

    pace = live.calendar.tokens_per_day if live.calendar else np.nan
    planned = forks[CONTINUE][0].plan.total - live.reached
    misfit = PLAN_ERROR * np.random.default_rng(fit.seed).standard_normal(len(measured))
    rows = []
    for name, (fork, begins) in forks.items():
        to_go = fork.plan.total - begins
        row = {
            "run": live.plan.name,
            "option": name,
            "from_step": live.step_map.steps_at(begins),
            "from_tokens": begins,
            "rolled_back": begins < live.reached,
            "tokens": fork.plan.total,
            "tokens_to_go": to_go,
            "extra_tokens": to_go - planned,
            "days_to_go": to_go / pace,
            "extra_days": (to_go - planned) / pace,
        }
        loss = ends[name]
        if loss is ends[CONTINUE] and fork.plan is live.plan and not len(failures):
            loss = updated.draws(np.array([live.plan.total]))[1][:, 0]  # to the digit as in `final`
        if np.isfinite(loss).all():
            row |= summarise(loss, settings.intervals)
        is_same_plan = len(failures) or fork.plan is forks[CONTINUE][0].plan
        own_misfit = 0.0 if is_same_plan else misfit
        rows.append(row | _against(compared[name], compared[CONTINUE], own_misfit))
    return rows


def _forks(
    fit: Fit, live: LiveRun, start: float, good: float, own_plans: Mapping[str, str]
) -> dict[str, tuple[Fork, float]]:
    """By option, its fork and the checkpoint from which it trains on."""
    plan = live.plan
    forks = {CONTINUE: (Fork(plan), live.reached)}
    if can_cool(fit) and start > 0:
        forks[COOL_DOWN] = (Fork(plan.cooled_from(start), start), start)
    forks[ROLL_BACK] = (Fork(plan, good), good)
    if start > 0:
        longer = {"total_tokens": (1 + EXTENSION) * plan.total}
        with suppress(InputError):  # a schedule that is not known cannot be drawn out
            extended = plan.changed_from(start, longer, live.step_map.batch_tokens)
            forks[EXTEND] = (Fork(extended, start), start)
    if plan.change and plan.change.tokens >= live.reached:
        # A change that has not begun is itself an option, against the plan that was issued.
        forks[CONTINUE] = (Fork(plan.as_issued), live.reached)
        forks[ROLL_BACK] = (Fork(plan.as_issued, good), good)
        forks[NEW_PLAN] = (Fork(plan, start), start)
    for name, phases in own_plans.items():
        plan = _own_plan(live, name, phases, start or live.reached)
        forks[name] = (Fork(plan, start), start)
    return forks


def _last_good(updated: Updated, lasting: pd.DataFrame) -> float:
    """The tokens of the last usable evaluation before the harm that is open, or else that lasts.

    That is the latest one where there is no harm, and 0 where none came before it.
    """
    harms = [alarm for alarm in records(lasting) if alarm["size"] is None or alarm["size"] > 0]
    pressing = [alarm for alarm in harms if alarm["status"] == "open" or alarm["kind"] in FAILURES]
    if not harms:
        return updated.run.live.reached
    began = min(alarm["tokens"] for alarm in pressing or harms)
    tokens = updated.run.live.evaluations["tokens"].to_numpy()
    is_good = usable(updated) & (tokens < began)
    for term in updated.run.terms:
        # In a log that is averaged in groups, a drift sets out some evaluations before it shows.
        if not term.declared and tokens[updated.run.episodes[term.source].start] >= began:
            is_good &= tokens <= term.tokens
    return float(tokens[is_good].max(initial=0))


def _against(loss: np.ndarray, continued: np.ndarray, misfit: np.ndarray | float) -> Row:
    """The difference from continuing, d + misfit × median(d), and the probability that it is < 0.

    d is `loss - continued`, draw by draw. All are `(draws,)`.
    """
    if loss is continued:
        return {"difference": 0.0} | dict.fromkeys(DIFFERENCES, 0.0)
    if not np.isfinite(continued).all():
        return {"probability_better": 1.0}
    difference = loss - continued
    difference += misfit * np.median(difference)
    summary = summarise(difference)
    row = {name: summary[edge] for name, edge in DIFFERENCES.items()}
    return row | {"difference": summary["median"], "probability_better": np.mean(difference < 0)}
