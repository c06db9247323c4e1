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
from bayes_forecast.readers.names import NothingLoggedError, Wanted
from bayes_forecast.readers.sources import (
    console,
    delimited,
    folders,
    frames,
    json_document,
    json_lines,
    mlflow_store,
    tensorboard_events,
    wandb_api,
)
from bayes_forecast.readers.sources.extras import without_credentials
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table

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
}


def locate(source: str | os.PathLike[str], folder: Path | None = None) -> Path | str:
    """A path for something on disk, or the address of something that a client fetches."""
    text = _SCHEME.sub(r"\1://", os.fspath(source))  # Path() turns // into /
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path. Name a file, a folder or a run.")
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
            f"There is not enough memory to read {origin}. Save only the columns needed, as CSV or Parquet."
        ) from None
    except (OSError, pa.ArrowException, csv.Error) as problem:
        cause = getattr(problem, "strerror", None) or str(problem).partition("\n")[0]
        place = getattr(problem, "filename", None) or origin
        raise InputError(f"Cannot read {place}: {cause.rstrip('.')}. Check the path and the file.") from problem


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
        "If it is a file, download it first."
    )


def _open_folder(folder: Path, wanted: Wanted) -> list[Table]:
    if any(folder.glob("*/*/meta.yaml")) and any(folder.glob("*/meta.yaml")):
        return mlflow_store.open_store(folder.resolve().as_uri(), str(folder), wanted)
    tables = []
    for run, path in folders.find_logs(folder):
        if path.stat().st_size:  # a launch can die before it writes
            tables += [replace(table, run=table.run or run) for table in _open_file(path, wanted)]
    return tables


def _open_file(path: Path, wanted: Wanted) -> list[Table]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
    with path.open("rb") as file:
        head = file.read(64)
    for mark, cause in _UNREAD_FORMATS.items():
        if head.startswith(mark):
            raise InputError(f"{path} {cause}.")
    if head.startswith(b"SQLite format 3\0"):
        return mlflow_store.open_database(path, wanted)
    if head.startswith(b"PAR1"):
        return [frames.open_parquet(path)]
    if head.startswith(b"PK\x03\x04"):
        return [frames.open_workbook(path, wanted)]
    if tensorboard_events.is_event_file(path, head):
        return [tensorboard_events.open_events(path, wanted)]
    return [_open_text(TextFile(path), wanted)]


def _open_text(file: TextFile, wanted: Wanted) -> Table:
    if _JSON_START.match(file.start):
        if file.start.lstrip()[0] == "{" and json_lines.has_records(file.first_lines(5)):
            return json_lines.open_json_lines(file, wanted)
        return json_document.open_json(file, wanted)
    if _WRAPPED_JSON.match(file.start) and not json_lines.has_records(file.start):
        raise InputError(f"{file.origin} has a comment or a code fence around its JSON. Remove it.")
    header, is_empty = None, True
    for line, text in file.blocks():  # a console log can print a great deal before its first step
        is_empty = is_empty and not text.strip()
        if trainer := console.find_trainer(text):
            return console.open_console(file, trainer, wanted)
        if json_lines.has_records(text):
            return json_lines.open_json_lines(file, wanted)
        header = delimited.find_header(text, wanted) if line == 1 else header
        if header and header.score[0] > 1:
            break
    if header:
        return delimited.open_delimited(file, header, wanted)
    if is_empty:
        raise NothingLoggedError(f"{file.origin} is empty. Export or save it again.")
    raise NothingLoggedError(
        f"{file.origin} has neither a header with columns such as run, step, tokens and loss, nor the lines "
        f"of a known trainer. It starts with {file.start.strip().partition(chr(10))[0][:80]!r}. Add a header."
    )
