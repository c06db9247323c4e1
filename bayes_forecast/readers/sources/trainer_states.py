"""Chooses among the trainer_state.json files of a Hugging Face run. Each has its whole history."""

import re
from dataclasses import dataclass

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.sources import json_records
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table

# Folders that hold a copy of one of a run's checkpoints.
COPY = re.compile(
    r"(final|best|last|latest)([-_]?(model|checkpoint|ckpt))?"
    r"|checkpoint[-_](final|best|last|latest)"
)


@dataclass(eq=False)
class _State:
    origin: str
    subfolder: str
    document: json_records.Json
    history: list[tuple[float, str]]  # each logged step, and its losses

    @property
    def extent(self) -> tuple[float, int]:
        return max((step for step, _ in self.history), default=0), len(self.history)


def open_furthest(run: str, files: dict[str, TextFile], notes: list[Note]) -> list[Table]:
    """Of the states that begin alike, the furthest. Those that begin otherwise are other runs.

    `files` are by subfolder, oldest first.
    """
    kept: list[_State] = []
    for subfolder, file in reversed(files.items()):
        try:
            state = _read(subfolder, file)
        except InputError as problem:
            if problem.code != "bad_json" or len(files) == 1:
                raise
            notes.append(Note(f"Skipped a trainer state: {problem}", "skipped_source"))
            continue
        _keep_if_further(state, kept, notes)
    if not kept:
        raise InputError(str(notes[-1]), code="bad_json")
    tables = []
    for state in reversed(kept):
        table = json_records.open_json(state.origin, state.document)
        table.stands_alone = len(kept) > 1
        table.run = state.subfolder if table.stands_alone else run
        tables.append(table)
    if len(tables) > 1:
        names = listed(table.run for table in tables)
        notes.append(Note(f"Took {names} as different runs: their histories differ.", "split_runs"))
    return tables


def _keep_if_further(state: _State, kept: list[_State], notes: list[Note]) -> None:
    relative = next((other for other in kept if _begin_alike(state, other)), None)
    if relative is None:
        kept.append(state)
        return
    shorter, further = (state, relative) if state.extent <= relative.extent else (relative, state)
    kept[kept.index(relative)] = further
    if shorter.history != further.history[: len(shorter.history)]:
        text = (
            f"Left out {shorter.origin}, which branches off the run in {further.origin} "
            "and ends no further."
        )
        notes.append(Note(text, "unread_runs"))


def _read(subfolder: str, file: TextFile) -> _State:
    document = json_records.load_document(file)
    entries = document.get("log_history") if isinstance(document, dict) else None
    history = []
    for entry in entries if isinstance(entries, list) else ():
        if not isinstance(entry, dict) or not isinstance(entry.get("step"), int | float):
            continue
        # train_loss is the mean that a finished run adds.
        losses = [entry[key] for key in entry if key.endswith("loss") and key != "train_loss"]
        if losses:
            history.append((entry["step"], repr(losses)))
    return _State(file.origin, subfolder, document, history)


def _begin_alike(one: _State, other: _State) -> bool:
    """Up to the first record past step 1, before which runs of one seed have the same loss."""
    for mine, theirs in zip(one.history, other.history, strict=False):
        if mine != theirs or mine[0] > 1:
            return mine == theirs
    return True
