"""Finds the logs in a trainer's folder, and tells from their subfolders which run each is of."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.names import is_loss, is_model_size, natural_order
from bayes_forecast.readers.sources import tensorboard_events, trainer_states
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table, check_run_count, is_selected
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted

type FileOpener = Callable[[Path, str, Wanted], list[Table]]

_TRAINER_STATE = "trainer_state.json"
_EVENTS = "*tfevents*"
# A trainer often writes several of these at once; the first kind found is read.
_LOG_FILES = (_TRAINER_STATE, "eval_metrics.jsonl", "metrics.csv", _EVENTS, "run-*.wandb")
_PUBLISHED = ".bayes-forecast"  # ends the name of an event file that holds a forecast
# Folders that a trainer makes for each launch, checkpoint or split, rather than for each run.
_VERSION = re.compile(
    r"version_\d+|\d{8}-\d{4,6}|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*|(offline-)?run-\d{8}_\d{6}-\w+"
)
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+")
_SPLIT = re.compile(
    r"(?:(?P<stem>.+)[-_])?(?P<split>train(ing)?|val|valid|validation|eval|evaluation|test|dev)",
    re.I,
)
_NAMED_EVALUATION = re.compile(r"(?:val|valid|validation|eval|evaluation)[-_].+", re.I)
_RANK = re.compile(r"(?:global_|local_)?rank[-_]?(\d+)", re.I)


@dataclass(frozen=True)
class _LogFile:
    path: Path
    origin: str
    subfolder: str
    run: str  # its subfolder without launches and checkpoints, or "" for the folder's own
    version: str
    rank: int | None = None


def open_folder(folder: Path, origin: str, wanted: Wanted, open_file: FileOpener) -> list[Table]:
    notes: list[Note] = []
    kinds = {kind: _find(folder, origin, kind, notes) for kind in _LOG_FILES}
    kinds = {kind: files for kind, files in kinds.items() if files}
    if not kinds:
        raise _nothing_found(folder, origin, has_empty_logs=bool(notes))
    kind = next(iter(kinds))
    files = kinds.pop(kind)
    if kind != _TRAINER_STATE:
        files = _with_ranks(files, wanted)
    runs = list(dict.fromkeys(file.run for file in files))
    check_run_count(origin, len(runs))
    splits = _splits(origin, runs, wanted) if kind == _EVENTS else []
    tables = []
    if kind == _TRAINER_STATE:
        for run in runs:
            own = [file for file in files if file.run == run]
            texts = {file.subfolder: TextFile(file.path, file.origin) for file in own}
            tables += trainer_states.open_furthest(run, texts, notes)
    else:
        for file in files:
            tables += _open(file, wanted, open_file, is_split=file.run in splits)
    unread = _unread_runs(runs, kinds)
    if unread:
        text = f"Read each {kind} in {origin}. These have other logs, so name them by themselves"
        notes.append(Note(f"{text}: {listed(unread, 12)}.", "unread_runs"))
    tables[0].notes += notes
    return tables


def _open(file: _LogFile, wanted: Wanted, open_file: FileOpener, *, is_split: bool) -> list[Table]:
    run = file.run
    if is_split:
        run, split = run_and_split(run)
        tables = [tensorboard_events.open_events(file.path, file.origin, wanted, split)]
    else:
        tables = open_file(file.path, file.origin, wanted)
    for table in tables:
        table.run = table.run or run
        table.version = file.version
        table.rank = file.rank
        table.architecture = _architecture(file.path.with_name("hparams.yaml"))
    return tables


def _find(folder: Path, origin: str, kind: str, notes: list[Note]) -> list[_LogFile]:
    """The logs of one kind, oldest first."""
    paths = sorted(filter(Path.is_file, folder.rglob(kind)), key=natural_order)
    files = []
    for path in sorted(paths, key=_time_in_name):
        relative = path.relative_to(folder)
        shown = f"{origin}/{relative.as_posix()}"
        folders = relative.parent.parts
        versions = list(filter(_VERSION.fullmatch, folders))
        parts = [
            part for part in folders if part not in versions and not _CHECKPOINT.fullmatch(part)
        ]
        if kind == _TRAINER_STATE and parts and trainer_states.COPY.fullmatch(parts[-1]):
            parts.pop()
        if not path.stat().st_size:  # a launch can die before it writes
            notes.append(Note(f"Skipped {shown}, which is empty.", "skipped_source"))
        elif not path.name.endswith(_PUBLISHED):
            subfolder = relative.parent.as_posix()
            files.append(_LogFile(path, shown, subfolder, "/".join(parts), "/".join(versions)))
    return files


def _with_ranks(files: list[_LogFile], wanted: Wanted) -> list[_LogFile]:
    """Folders rank_0, rank_1 and so on are one run's processes, unless one was chosen as a run."""
    parted = {file: _without_rank(file) for file in files}
    ranks: dict[str, set[int | None]] = {}
    for file, own in parted.items():
        if own.rank is not None:
            # Ranks count from 0 without a gap, unlike those in a sweep over adapters.
            is_chosen = _is_named(file.run, own.run, wanted)
            ranks.setdefault(own.run, set()).add(None if is_chosen else own.rank)
    runs = {run for run, found in ranks.items() if found == set(range(len(found)))}
    return [own if own.run in runs else file for file, own in parted.items()]


def _without_rank(file: _LogFile) -> _LogFile:
    parts = file.run.split("/")
    found = next(filter(None, map(_RANK.fullmatch, parts)), None)
    if not found:
        return file
    parts.remove(found[0])
    return replace(file, run="/".join(parts), rank=int(found[1]))


def _time_in_name(path: Path) -> list[str | int]:
    return natural_order(path.name.partition("tfevents")[2].split(".")[:2])


def run_and_split(subfolder: str) -> tuple[str, str]:
    """As in `gpt/validation`, `gpt_val`, `gpt/eval_c4`, or the `gpt/loss_val` of `add_scalars`."""
    parent, _, last = subfolder.rpartition("/")
    match = _SPLIT.fullmatch(last)
    if not match:
        return (parent, last) if _NAMED_EVALUATION.fullmatch(last) else (subfolder, "")
    if match["stem"] and not is_loss(match["stem"]):
        return f"{parent}/{match['stem']}".lstrip("/"), match["split"]
    return parent, match["split"]


def _splits(origin: str, subfolders: list[str], wanted: Wanted) -> list[str]:
    """The subfolders that hold one split of a run, unless the user chose one as the run."""
    by_run: dict[str, list[str]] = {}
    for subfolder in subfolders:
        run, split = run_and_split(subfolder)
        if split:
            by_run.setdefault(run, []).append(subfolder)
    splits = []
    for run, own in by_run.items():
        # With no training beside them, `eval_60m` and `eval_120m` may well be runs.
        last_parts = [subfolder.rpartition("/")[2] for subfolder in own]
        if run not in subfolders and all(map(_NAMED_EVALUATION.fullmatch, last_parts)):
            continue
        named = [subfolder for subfolder in own if _is_named(subfolder, run, wanted)]
        if len(named) > 1:
            raise InputError(
                f"In {origin}, {listed(named)} are splits of one run, not runs. Select {run!r}, "
                f"and choose a metric such as {option('metric', 'validation/loss')}.",
                code="several_metrics",
            )
        is_inside_a_run = run in subfolders and not own[0].startswith((f"{run}_", f"{run}-"))
        if not named and (len(own) > 1 or is_inside_a_run):
            splits += own
    return splits


def _is_named(subfolder: str, run: str, wanted: Wanted) -> bool:
    patterns = [pattern for pattern in wanted.runs if not is_selected(pattern, run)]
    return any(is_selected(pattern, subfolder) for pattern in patterns)


def _unread_runs(runs: list[str], other_kinds: dict[str, list[_LogFile]]) -> list[str]:
    unread = []
    for files in other_kinds.values():
        for file in files:
            owner = re.sub(r"/?(runs|logs|wandb)$", "", file.run)  # as Hugging Face keeps them
            if file.run not in runs and owner not in runs:
                unread.append(file.run or ".")
    return list(dict.fromkeys(unread))


def _architecture(path: Path) -> frozenset[tuple[str, str]]:
    """The sizes in Lightning's hparams.yaml, which is no plain YAML: it may hold Python objects."""
    if not path.is_file():
        return frozenset()
    settings = dict(re.findall(r"^ *(\w+): (\d+)$", path.read_text(errors="replace"), re.M))
    return frozenset((name, value) for name, value in settings.items() if is_model_size(name))


def _nothing_found(folder: Path, origin: str, *, has_empty_logs: bool) -> InputError:
    if has_empty_logs:
        return NothingLoggedError(f"{origin} has only empty logs.", code="no_rows")
    inside = listed(sorted(path.name for path in folder.iterdir()), 12) or "nothing"
    return InputError(
        f"The folder {origin} has no TensorBoard events, W&B run files, trainer_state.json, "
        f"eval_metrics.jsonl or metrics.csv. Name a file in it; it holds {inside}.",
        code="unknown_format",
    )
