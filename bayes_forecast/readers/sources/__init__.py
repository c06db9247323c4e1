"""Recognises a source from its content and opens it as tables. One module here reads each format."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.names import NothingLoggedError, Wanted, is_model_size, natural_order
from bayes_forecast.readers.sources import (
    console,
    delimited,
    frames,
    json_records,
    mlflow_store,
    tensorboard_events,
    trainer_states,
    wandb_api,
)
from bayes_forecast.readers.sources.clients import without_credentials
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table, check_run_count

type Source = str | os.PathLike[str] | pd.DataFrame

_SCHEME = re.compile(r"^([a-z][a-z\d+]+):/(?!/)")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]]|$))')
_WRAPPED_JSON = re.compile(r"\s*(```|//).*\n\s*[\[{]\s*[\"{]")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,7}$")
_UNREAD_FORMATS = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it first",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as plain .xlsx or CSV",
    b"\x89HDF": "is a saved fit or another netCDF file, not a log. Give the log or table here",
    b":W&B": "is W&B's private run file. Sync it with `wandb sync`, and give the run's link",
    b"\x80\x04": "is a pickle, which is never loaded. Save the table as CSV",
    b"\x80\x05": "is a pickle, which is never loaded. Save the table as CSV",
}
# A trainer often writes several of these at once; the first kind found is read.
_LOG_FILES = ("trainer_state.json", "eval_metrics.jsonl", "metrics.csv", "*tfevents*")
# Folders that a trainer makes for each launch or checkpoint, rather than for each run.
_VERSION = re.compile(r"version_\d+|\d{8}-\d{4,6}|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*")
_LAUNCH = re.compile(rf"{_VERSION.pattern}|(tmp-)?checkpoint-\d+")


def locate(source: str | os.PathLike[str], folder: Path | None = None) -> Path | str:
    """A path for something on disk, or the address of something that a client fetches."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A {type(source).__name__} is not a source. Give one path or DataFrame.",
            code="bad_path",
        )
    text = _SCHEME.sub(r"\1://", os.fspath(source))  # Path() turns // into /
    text = re.sub(r"^mlflow\+sqlite(\+\w+)?://", "sqlite://", text)
    if not text or "\0" in text:
        raise InputError(
            f"{text!r} is not a path. Name a file, a folder or a run.", code="bad_path"
        )
    if text.startswith("sqlite://"):
        text = text.removeprefix("sqlite://").removeprefix("/")
    elif "://" in text:
        return text
    folder = folder or Path()
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    is_run_path = wandb_api.run_path(text) and not _FILE_SUFFIX.search(text)
    return text if is_run_path and not os.path.exists(folder / text.partition("/")[0]) else path  # noqa: PTH110


def split_selection(source: Source, folder: Path | None = None) -> tuple[Source, str]:
    """Separate `mlflow.db#hero` into a source and the run to take from it."""
    if isinstance(source, pd.DataFrame):
        return source, ""
    place = locate(source, folder)
    if isinstance(place, Path) and os.path.exists(place):  # noqa: PTH110 (Path.exists can raise)
        return source, ""
    if isinstance(place, str) and (link := mlflow_store.RUN_LINK.fullmatch(place)):
        return f"mlflow+{link[1]}", link[2]
    if isinstance(place, str) and not place.startswith("mlflow+"):
        return source, ""
    text, _, selection = os.fspath(source).partition("#")
    return text, selection


def describe(source: Source, folder: Path | None = None) -> str:
    if isinstance(source, pd.DataFrame):
        return "the DataFrame"
    place = locate(source, folder)
    return str(place) if isinstance(place, Path) else without_credentials(place)


@contextmanager
def read_failures(origin: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"There is not enough memory to read {origin}. Save only the columns needed, as CSV or Parquet.",
            code="out_of_memory",
        ) from None
    except (OSError, pa.ArrowException, csv.Error) as problem:
        cause = getattr(problem, "strerror", None) or str(problem).partition("\n")[0]
        place = getattr(problem, "filename", None) or origin
        code = "missing_file" if isinstance(problem, FileNotFoundError) else "unreadable_source"
        message = (
            f"Cannot read {str(place)[:500]}: {cause.rstrip('.')}. Check the path and the file."
        )
        raise InputError(message, code=code) from problem


def open_tables(source: Source, wanted: Wanted, folder: Path | None = None) -> list[Table]:
    origin = describe(source, folder)
    if isinstance(source, pd.DataFrame):
        return [frames.open_frame(source, origin)]
    place = locate(source, folder)
    if isinstance(place, Path):
        return _open_folder(place, wanted) if place.is_dir() else _open_file(place, wanted)
    if place.startswith("mlflow+"):
        return mlflow_store.open_store(place.removeprefix("mlflow+"), origin, wanted)
    if wandb_api.run_path(place):
        return [wandb_api.open_run(place, wanted)]
    raise InputError(
        f"{origin} is neither a W&B run (ENTITY/PROJECT/runs/ID) nor an MLflow server (mlflow+https://HOST). "
        "If it is a file, download it first.",
        code="unknown_format",
    )


def _open_folder(folder: Path, wanted: Wanted) -> list[Table]:
    if any(folder.glob("*/*/meta.yaml")) and any(folder.glob("*/meta.yaml")):
        return mlflow_store.open_folder(folder, wanted)
    kinds, notes = _find_logs(folder)
    if not kinds:
        inside = listed(sorted(path.name for path in folder.iterdir()), 12) or "nothing"
        raise InputError(
            f"The folder {folder} has no TensorBoard events, trainer_state.json, eval_metrics.jsonl or "
            f"metrics.csv. Name a file in it; it holds {inside}.",
            code="unknown_format",
        )
    (kind, runs), *others = kinds.items()
    check_run_count(str(folder), len(runs))
    tables = []
    for run, paths in runs.items():
        if kind == "trainer_state.json":
            tables += trainer_states.open_furthest(folder, run, paths, wanted, notes)
            continue
        for path in paths:
            versions = [part for part in path.relative_to(folder).parts if _VERSION.fullmatch(part)]
            for table in _open_file(path, wanted):
                table.run, table.version = table.run or run, "/".join(versions)
                table.architecture = _architecture(path.with_name("hparams.yaml"))
                tables.append(table)
    # Hugging Face keeps a run's events in its `runs` subfolder.
    unread = [
        run
        for _, names in others
        for run in names
        if run not in runs and re.sub(r"/?(runs|logs)$", "", run) not in runs
    ]
    if unread:
        text = f"Read each {kind} in {folder}. These have other logs, so name them by themselves: "
        notes.append(
            Note(
                f"{text}{listed((folder / run for run in dict.fromkeys(unread)), 12)}.",
                "unread_runs",
            )
        )
    tables[0].notes += notes
    return tables


def _find_logs(folder: Path) -> tuple[dict[str, dict[str, list[Path]]], list[Note]]:
    """The logs, oldest first, by kind and by run: its subfolder, or "" for the folder's own."""
    kinds: dict[str, dict[str, list[Path]]] = {}
    notes = []
    for kind in _LOG_FILES:
        paths = sorted((path for path in folder.rglob(kind) if path.is_file()), key=natural_order)
        paths.sort(
            key=lambda path: natural_order(path.name.partition("tfevents")[2].split(".")[:2])
        )
        for path in paths:
            parts = [
                part
                for part in path.parent.relative_to(folder).parts
                if not _LAUNCH.fullmatch(part)
            ]
            is_copy = (
                kind == "trainer_state.json" and parts and trainer_states.COPY.fullmatch(parts[-1])
            )
            run = "/".join(parts[:-1] if is_copy else parts)
            if path.stat().st_size:
                kinds.setdefault(kind, {}).setdefault(run, []).append(path)
            else:  # a launch can die before it writes
                notes.append(Note(f"Skipped {path}, which is empty.", "skipped_source"))
    if notes and not kinds:
        raise NothingLoggedError(f"{folder} has only empty logs.", code="no_rows")
    return kinds, notes


def _architecture(path: Path) -> frozenset[tuple[str, str]]:
    """The sizes in Lightning's hparams.yaml, which is not parsed as YAML since it may hold Python objects."""
    settings = (
        re.findall(r"^ *(\w+): (\d+)$", path.read_text(errors="replace"), re.M)
        if path.is_file()
        else []
    )
    return frozenset((name, value) for name, value in dict(settings).items() if is_model_size(name))


def _open_file(path: Path, wanted: Wanted) -> list[Table]:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device. Save its contents to a file first.",
            code="unknown_format",
        )
    with path.open("rb") as file:
        head = file.read(64)
    for mark, cause in _UNREAD_FORMATS.items():
        if head.startswith(mark):
            raise InputError(f"{path} {cause}.", code="unknown_format")
    if head.startswith(b"SQLite format 3\0"):
        return mlflow_store.open_database(path, wanted)
    if head.startswith(b"PAR1"):
        return [frames.open_parquet(path)]
    if head.startswith(b"PK\x03\x04"):
        return [frames.open_workbook(path, wanted)]
    if tensorboard_events.is_event_file(path, head):
        return [tensorboard_events.open_events(path, wanted)]
    return _open_text(TextFile(path), wanted)


def _open_text(file: TextFile, wanted: Wanted) -> list[Table]:
    if _JSON_START.match(file.start):
        if file.start.lstrip()[0] == "{" and json_records.has_records(file.first_lines(5)):
            return [json_records.open_json_lines(file, wanted)]
        return [json_records.open_json(file, json_records.load_document(file), wanted)]
    if _WRAPPED_JSON.match(file.start) and not json_records.has_records(file.start):
        raise InputError(
            f"{file.origin} has a comment or a code fence around its JSON. Remove it.",
            code="bad_json",
        )
    header, is_empty = None, True
    for line, text in file.blocks():  # a console log can print a great deal before its first step
        is_empty = is_empty and not text.strip()
        if json_records.has_records(text):
            return [json_records.open_json_lines(file, wanted)]
        if line == 1:
            header = delimited.find_header(text, wanted)
            is_printed = header and all(
                map(console.prints_a_loss, filter(None, (header.text, header.following)))
            )
            header = None if is_printed else header
        if header and header.score[0] > 1 and header.heads_numbers:
            break
        trainer = console.find_trainer(text, wanted) if wanted.losses else None
        if trainer is not None:
            return console.open_console(file, trainer, wanted)
    if header and (header.score[0] > 1 or header.fits):
        return [delimited.open_delimited(file, header, wanted)]
    if is_empty:
        raise NothingLoggedError(
            f"{file.origin} is empty. Export or save it again.", code="no_rows"
        )
    console.refuse_without_steps(file)
    raise NothingLoggedError(
        f"{file.origin} is neither a table with a header such as run,step,tokens,loss nor a known log. It starts with "
        f"{file.start.strip().partition(chr(10))[0][:80]!r}. Give a table its header. Convert a log to a CSV with "
        "step and loss columns, or to lines such as `step: 100 loss: 3.21`.",
        code="unknown_format",
    )
