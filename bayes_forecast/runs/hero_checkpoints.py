"""Where along a hero run to forecast."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import RunSet

MOST_CHECKPOINTS = 5000  # joint draws need a covariance matrix of this size
USUAL_CHECKPOINTS = 20
OVERSHOOT = 1.001  # a last step rounds up to a whole batch


@dataclass(frozen=True)
class Spacing:
    tokens: float | None = None
    steps: float | None = None


def place_checkpoints(
    name: str,
    rows: pd.DataFrame,
    before: Mapping[str, Any],
    plan: Mapping[str, Any],
    spacing: Spacing,
    ladder: RunSet,
    said: list[str],
) -> pd.DataFrame:
    """One run's checkpoints, with tokens wherever its length is known. `before` is its plan as first given."""
    total, batch = plan["total_tokens"], plan["batch_tokens"]
    if batch != before["batch_tokens"]:
        rows = rows.assign(step=rows["step"].where(rows["tokens"].isna()))
    rows = rows.assign(tokens=rows["tokens"].fillna(rows["step"] * batch))
    if (rows["step"].notna() & rows["tokens"].isna()).any():
        raise InputError(f"The plan gives steps for {name!r} but no batch_tokens. Add it, or give tokens.")
    if np.isnan(total) and (rows["tokens"].notna().any() or spacing != Spacing()):
        raise InputError(f"Checkpoints along {name!r} need its length. Give --total-tokens.")
    if total != before["total_tokens"] and rows["tokens"].notna().any() and before["total_tokens"] > 0:
        rows = rows.assign(tokens=rows["tokens"] * total / before["total_tokens"], step=np.nan)
        said.append("The checkpoints stay at the same shares of the run.")

    every = _every(spacing, plan)
    if every is None and rows["tokens"].isna().all() and total > 0 and ladder.has_curves:
        every = total / USUAL_CHECKPOINTS
        said.append("No checkpoints are given, so there is one at every 5% of the run.")
    if every is not None:
        tokens = np.r_[every * np.arange(1, np.ceil(total / every - 1e-6)), total]
        columns = {"run": name, "tokens": tokens, "step": np.nan}
        rows = pd.DataFrame(columns, index=np.full(len(tokens), rows.index[0]))

    rows = rows.assign(tokens=rows["tokens"].fillna(total), loss=np.nan, lr=np.nan)
    if len(outside := rows["tokens"][(rows["tokens"] <= 0) | (rows["tokens"] > OVERSHOOT * total)]):
        raise InputError(
            f"{name!r} has a checkpoint at {format_count(outside.iloc[0])} tokens, outside its run of "
            f"{format_count(total)}. Remove it, or correct total_tokens."
        )
    return rows.assign(step=rows["step"].fillna((rows["tokens"] / batch).round()))


def require_few_enough(count: float) -> None:
    if count > MOST_CHECKPOINTS:
        raise InputError(
            f"That is {count:,.0f} checkpoints, and the limit is {MOST_CHECKPOINTS:,}. "
            "Space them more widely with --every-tokens or --every-steps."
        )


def _every(spacing: Spacing, plan: Mapping[str, Any]) -> float | None:
    if spacing.tokens is not None and spacing.steps is not None:
        raise InputError("Give --every-tokens or --every-steps, not both.")
    if spacing.steps is not None and np.isnan(plan["batch_tokens"]):
        raise InputError("--every-steps needs the tokens in a step. Give --batch-tokens.")
    every = spacing.tokens if spacing.steps is None else spacing.steps * plan["batch_tokens"]
    if every is not None:
        if not 0 < every < np.inf:
            raise InputError("The spacing of checkpoints must be a positive, finite number.")
        require_few_enough(plan["total_tokens"] / every)
    return every
