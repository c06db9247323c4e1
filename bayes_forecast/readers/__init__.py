"""Reads ladders, plans, live logs and events."""

from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.runs.live import EVENT_KINDS, LiveLog
from bayes_forecast.runs.runset import PLAN_COLUMNS, Ladder, RunSet

__all__ = ["Source", "read_events", "read_ladder", "read_ladders", "read_live", "read_lives", "read_plan"]

type Source = str | Path | pd.DataFrame


def _table(source: Source) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source.reset_index(drop=True)
    try:
        return pd.read_csv(source, keep_default_na=False, na_values=[""], dtype={"run": str})
    except (OSError, ValueError) as problem:
        raise InputError(f"Cannot read {source}: {problem}") from problem


def _metric(table: pd.DataFrame, metric: str | None, expected: str | None = None) -> str:
    found = [name for name in table if (name == metric if metric else "loss" in name)]
    if expected in found:
        return str(expected)
    if len(found) != 1:
        raise InputError(f"Choose one of the columns {', '.join(found or table)} with --metric.")
    return found[0]


def read_ladder(source: Source, *, metric: str | None = None, perplexity: bool = False) -> Ladder:
    table = _table(source)
    metric = _metric(table, metric)
    table = table.assign(loss=table[metric].astype(float)).dropna(subset="loss")
    if perplexity:
        table["loss"] = np.log(table["loss"])
    if "tokens" not in table and "step" in table:
        table["tokens"] = table["step"] * table["batch_tokens"]
    if "tokens" in table and "total_tokens" not in table:
        table["total_tokens"] = table["tokens"]
    if "total_tokens" in table and "tokens" not in table:
        table["tokens"] = table["total_tokens"]
    runs = RunSet.from_table(table.sort_values([name for name in ("run", "tokens") if name in table]))
    if len(runs.plans) < 2:
        raise InputError("The ladder has one rung only. Add runs of another size.")
    return Ladder(runs.plans, runs.checkpoints, metric)


def read_ladders(source: Source, *, metric: str, perplexity: bool = False) -> dict[str, Ladder]:
    table = _table(source)
    names = [name for name in table if fnmatchcase(name, metric)]
    return {name: read_ladder(table, metric=name, perplexity=perplexity) for name in names}


def read_plan(source: Source) -> RunSet:
    table = _table(source).assign(loss=np.nan)
    return RunSet.from_table(table if "run" in table else table.assign(run="hero"))


def read_live(
    source: Source, *, metric: str | None = None, expected: str | None = None, perplexity: bool = False
) -> LiveLog:
    table = _table(source)
    metric = _metric(table, metric, expected)
    table = table if "run" in table else table.assign(run="")
    rows = table.reindex(columns=["run", "step", "tokens"]).astype({"step": float, "tokens": float})
    loss = table[metric].astype(float)
    rows = rows.assign(loss=np.log(loss) if perplexity else loss, logged=table[metric].notna())
    has_plans = any(name in table for name in PLAN_COLUMNS)
    return LiveLog(rows, metric, plans=read_plan(table).plans if has_plans else None)


def read_lives(source: Source, *, metric: str, perplexity: bool = False) -> dict[str, LiveLog]:
    table = _table(source)
    names = [name for name in table if fnmatchcase(name, metric)]
    return {name: read_live(table, metric=name, perplexity=perplexity) for name in names}


def read_events(source: Source) -> pd.DataFrame:
    table = _table(source)[["step", "event", "kind"]].astype({"step": float})
    if not table["kind"].isin(EVENT_KINDS).all():
        raise InputError(f"An event's kind is one of {', '.join(EVENT_KINDS)}.")
    return table
