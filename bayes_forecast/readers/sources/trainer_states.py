"""Chooses among the trainer_state.json files in a Hugging Face output folder. Each holds its whole history so far."""

import re
from dataclasses import dataclass
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.names import Wanted
from bayes_forecast.readers.sources import json_records
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table

# Folders that hold a copy of one of a run's checkpoints.
COPY = re.compile(
    r"(final|best|last|latest)([-_]?(model|checkpoint|ckpt))?|checkpoint[-_](final|best|last|latest)"
)


@dataclass
class _State:
    file: TextFile
    document: json_records.Json
    history: list[tuple[float, str]]  # each logged step, and its losses

    @property
    def reach(self) -> float:
        return max((step for step, _ in self.history), default=0)


def open_furthest(
    folder: Path, run: str, paths: list[Path], wanted: Wanted, notes: list[Note]
) -> list[Table]:
    """Of the states that begin alike, the furthest. Those that begin differently are different runs."""
    kept: list[_State] = []
    for path in reversed(paths):
        try:
            state = _read(path)
        except InputError as problem:
            if problem.code != "bad_json" or len(paths) == 1:
                raise
            notes.append(Note(f"Skipped a trainer state: {problem}", "skipped_source"))
            continue
        relative = next((other for other in kept if _begin_alike(state, other)), None)
        if relative is None:
            kept.append(state)
            continue
        shorter, further = sorted((state, relative), key=lambda one: (one.reach, len(one.history)))
        kept[kept.index(relative)] = further
        if shorter.history != further.history[: len(shorter.history)]:
            text = (
                f"Left out {shorter.file.path}, which branches off the run in {further.file.path}"
            )
            notes.append(Note(f"{text} and ends no further.", "unread_runs"))
    if not kept:
        raise InputError(str(notes[-1]), code="bad_json")
    tables = []
    for state in reversed(kept):
        table = json_records.open_json(state.file, state.document, wanted)
        table.run = run if len(kept) == 1 else state.file.path.parent.relative_to(folder).as_posix()
        table.stands_alone = len(kept) > 1
        tables.append(table)
    if len(tables) > 1:
        names = listed(table.run for table in tables)
        notes.append(
            Note(
                f"Took {names} in {folder} as different runs: their histories differ.", "split_runs"
            )
        )
    return tables


def _read(path: Path) -> _State:
    document = json_records.load_document(file := TextFile(path))
    entries = document.get("log_history") if isinstance(document, dict) else None
    history = []
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("step"), int | float):
            # train_loss is the mean that a finished run adds.
            losses = [
                value
                for key, value in entry.items()
                if key.endswith("loss") and key != "train_loss"
            ]
            history += [(entry["step"], repr(losses))] if losses else []
    return _State(file, document, history)


def _begin_alike(one: _State, other: _State) -> bool:
    """Up to the first record past step 1: runs with one seed have the same loss before they have learnt anything."""
    for mine, theirs in zip(one.history, other.history, strict=False):
        if mine != theirs or mine[0] > 1:
            return mine == theirs
    return True
