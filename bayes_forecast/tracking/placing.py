"""Match a live log to the saved plan: which run each row belongs to, and where along it the row lies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.runs.hero import OVERSHOOT
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.tracking.route import REPLANNABLE, Route, same_setting


@dataclass(frozen=True, eq=False)
class Clock:
    """Steps and tokens that are known to coincide. Beyond the last pair, the last rate goes on."""

    steps: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, logged: pd.DataFrame, planned: pd.DataFrame, batch_tokens: float) -> "Clock":
        """From the log's own columns if it has both, else from the batch size, else from the plan's columns."""
        one_step = pd.DataFrame({"step": [1.0], "tokens": [batch_tokens]})
        for rows in (logged, one_step, planned):
            pairs = rows.loc[(rows["step"] > 0) & (rows["tokens"] > 0)].drop_duplicates("step").sort_values("step")
            if len(pairs):
                return cls(np.r_[0.0, pairs["step"]], np.r_[0.0, pairs["tokens"]])
        return cls(np.empty(0), np.empty(0))

    def tokens_at(self, steps: Any, what: str) -> np.ndarray:
        if not len(self.steps):
            raise InputError(
                f"{what} counts in steps, and neither the log nor the saved plan says how many tokens a step has. "
                "Give --batch-tokens."
            )
        return _carried(np.asarray(steps, dtype=float), self.steps, self.tokens)

    def steps_at(self, tokens: Any) -> np.ndarray:
        """NaN where nothing says."""
        tokens = np.asarray(tokens, dtype=float)
        return np.round(_carried(tokens, self.tokens, self.steps)) if len(self.steps) else tokens * np.nan


def rows_by_run(log: LiveLog, names: list[str]) -> dict[str, pd.DataFrame]:
    """The log's rows under the plan's run names, indexed by their place in the log."""
    found = {str(name): rows for name, rows in log.rows.groupby("run", sort=False, observed=True)}
    if len(found) == 1 == len(names):
        return {names[0]: log.rows}
    if unknown := [name for name in found if name not in names]:
        cause = f"has a run {unknown[0]!r} that the saved plan lacks" if unknown[0] else "names no run"
        raise InputError(f"The live log {cause}. Give it a `run` column with names from: {listed(names, 12)}.")
    return {name: found.get(name, log.rows[:0]) for name in names}


def stated_plan(log: LiveLog, rows: pd.DataFrame) -> dict[str, Any]:
    """What the log itself says of the plan of the run that these rows belong to."""
    if log.plans is None or rows.empty or rows["run"].iloc[0] not in log.plans.index:
        return {}
    return {name: value for name, value in log.plans.loc[rows["run"].iloc[0]].dropna().items() if value != ""}


def require_same_plan(route: Route, stated: dict[str, Any]) -> None:
    for name in ("params", *REPLANNABLE):
        allowed = [plan[name] for plan in (route.plan, route.current_plan) if pd.notna(plan[name]) and plan[name] != ""]
        if name in stated and allowed and stated[name] != "other" and not _among(stated[name], allowed):
            given, saved = (value if name == "schedule" else f"{value:.4g}" for value in (stated[name], allowed[-1]))
            remedy = f"If the plan has changed, give --replan-from STEP and --{name.replace('_', '-')} {given}."
            raise InputError(
                f"The live log gives {route.name!r} {name} {given}, and the saved plan {saved}. "
                + ("Check that this is the run that was forecast." if name == "params" else remedy)
            )


def placed(rows: pd.DataFrame, route: Route, clock: Clock) -> pd.DataFrame:
    """The rows with `tokens` throughout, and `step` wherever it can be known."""
    tokens = rows["tokens"].to_numpy(float, copy=True)
    if (by_step := np.isnan(tokens) & rows["step"].notna().to_numpy()).any():
        tokens[by_step] = clock.tokens_at(rows["step"][by_step], "The live log")
    tokens[np.isnan(tokens)] = route.total
    if (tokens > OVERSHOOT * route.total).any():
        raise InputError(
            f"The live log has {route.name!r} at {format_count(tokens.max())} tokens, past its planned "
            f"{format_count(route.total)}. Check the tokens in a step; if the run was extended, give --replan-from "
            "STEP and --total-tokens."
        )
    if (tokens <= 0).any():
        raise InputError(f"The live log has a row for {route.name!r} at 0 tokens, where there is no loss. Remove it.")
    steps = np.where(rows["step"].isna(), clock.steps_at(tokens), rows["step"])
    return rows.assign(run=route.name, tokens=tokens, step=steps)


def _among(value: Any, allowed: list[Any]) -> bool:
    # A log's own count of a size or a length often differs from the plan's rounded one.
    return any(
        same_setting(value, other) or (not isinstance(value, str) and abs(value - other) < 0.01 * other)
        for other in allowed
    )


def _carried(at: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    rate = (values[-1] - values[-2]) / (known[-1] - known[-2] or 1.0)
    return np.interp(at, known, values) + rate * np.maximum(at - known[-1], 0)
