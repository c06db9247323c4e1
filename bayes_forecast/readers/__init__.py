"""Reads ladders, hero plans, live logs and events from whatever the training stack wrote.

A source is a path, a DataFrame, a W&B run, an MLflow store or a ladder.toml. It is opened as tables
(`sources`), split into runs (`loading`, `gathering`), cleaned in one shared step (`cleaning`), and validated
(`ladders`, `heroes`). Every problem with it is an `InputError`.
"""

from dataclasses import replace

from bayes_forecast.errors import InputError
from bayes_forecast.readers.events import read_events
from bayes_forecast.readers.gathering import Gathered, gather, gather_entries, open_ladder_file
from bayes_forecast.readers.heroes import build_live, plan_in_entry, plan_in_table
from bayes_forecast.readers.ladders import build_ladder
from bayes_forecast.readers.names import Wanted
from bayes_forecast.readers.sources import Source
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.runs.runset import Ladder, RunSet

__all__ = [
    "Source",
    "read_events",
    "read_ladder",
    "read_ladders",
    "read_live",
    "read_lives",
    "read_plan",
    "read_runs",
]
NOT_YET = "Not yet a ladder."


def read_ladder(source: Source, *, metric: str | None = None, perplexity: bool = False) -> Ladder:
    """Read small runs for fitting. `notes` says what was dropped, converted or assumed."""
    (found,) = _ladders(source, Wanted(metric), perplexity).values()
    return _fittable(*found)


def read_ladders(source: Source, *, metric: str, perplexity: bool = False) -> dict[str, Ladder]:
    """Read one ladder for each metric that matches a glob such as 'loss_*'."""
    found = _ladders(source, Wanted(metric, many=True), perplexity)
    return {name: _fittable(*pair) for name, pair in found.items()}


def read_runs(source: Source, *, metric: str | None = None, perplexity: bool = False) -> dict[str, Ladder]:
    """Read and clean runs, by metric, even if they cannot be fitted yet. Then the last note says why."""
    found = _ladders(source, Wanted(metric, many=metric is not None), perplexity)
    return {
        name: replace(ladder, notes=(*ladder.notes, f"{NOT_YET} {lack}")) if lack else ladder
        for name, (ladder, lack) in found.items()
    }


def read_plan(source: Source) -> RunSet:
    """Read the plan of one or several heroes. Rows keep their order, and losses are never read."""
    if not (opened := open_ladder_file(source)):
        return plan_in_table(source)
    path, file = opened
    if not file.hero or not (plan := plan_in_entry(path, file.hero)):
        raise InputError(f"{path} plans no hero. Add a [hero] section with its params and total_tokens.")
    return plan


def read_live(
    source: Source, *, metric: str | None = None, expected: str | None = None, perplexity: bool = False
) -> LiveLog:
    """Read a running hero's log. Without a `metric`, `expected` picks among several candidates."""
    (log,) = _lives(source, Wanted(metric, expected=expected), perplexity).values()
    return log


def read_lives(source: Source, *, metric: str, perplexity: bool = False) -> dict[str, LiveLog]:
    """Read a running hero's log for each metric that matches a glob."""
    return _lives(source, Wanted(metric, many=True), perplexity)


def _ladders(source: Source, wanted: Wanted, perplexity: bool) -> dict[str, tuple[Ladder, str | None]]:
    hero = None
    if opened := open_ladder_file(source):
        path, file = opened
        hero = plan_in_entry(path, file.hero) if file.hero else None
        gathered = gather_entries(path, file, [run.over(file.defaults) for run in file.runs], wanted)
    else:
        gathered = gather(source, wanted)
    built = {metric: build_ladder(_in_unit(gathered, perplexity), metric) for metric in gathered.metrics}
    return {metric: (replace(ladder, hero=hero), lack) for metric, (ladder, lack) in built.items()}


def _lives(source: Source, wanted: Wanted, perplexity: bool) -> dict[str, LiveLog]:
    if opened := open_ladder_file(source):
        path, file = opened
        if not file.hero or not file.hero.source:
            raise InputError(f"{path} names no live log. Give its [hero] section a `source`.")
        gathered = gather_entries(path, file, [file.hero], wanted)
    else:
        gathered = gather(source, wanted)
    return {metric: build_live(_in_unit(gathered, perplexity), metric) for metric in gathered.metrics}


def _in_unit(gathered: Gathered, perplexity: bool) -> Gathered:
    return replace(gathered, perplexity=perplexity or gathered.perplexity)


def _fittable(ladder: Ladder, lack: str | None) -> Ladder:
    if lack:
        raise InputError(lack)
    return ladder
