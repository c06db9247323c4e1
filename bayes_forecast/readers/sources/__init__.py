"""Recognises a source from its content and opens it as tables. One module reads each format."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pyarrow as pa

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import is_loss, without_colour
from bayes_forecast.readers.privacy import shown_address, shown_path, without_folders
from bayes_forecast.readers.sources import (
    console,
    delimited,
    folders,
    frames,
    json_records,
    latex,
    lm_eval,
    mlflow_store,
    tensorboard_events,
    wandb_api,
    wandb_file,
)
from bayes_forecast.readers.sources.console_lines import prints_a_loss
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted

type Source = str | os.PathLike[str] | pd.DataFrame

_SCHEME = re.compile(r"^([a-z][a-z\d+]+):/(?!/)")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]]|$))')
_WRAPPED_JSON = re.compile(r"\s*(```|//).*\n\s*[\[{]\s*[\"{]")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,7}$")
_UNREAD_FORMATS = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it first",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as .xlsx or CSV",
    b"\x89HDF": "is a saved fit or another netCDF file, not a log. Give the log or table here",
    b"ARROW1": "is a Feather file. Save the table as Parquet or CSV",
    b"\x93NUMPY": "is a NumPy array, which names no columns. Save the table as CSV",
    b"\x80\x04": "is a pickle, which is never loaded. Save the table as CSV",
    b"\x80\x05": "is a pickle, which is never loaded. Save the table as CSV",
}


def locate(source: str | os.PathLike[str], folder: Path | None = None) -> Path | str:
    """A path for something on disk, or the address of something that a client fetches."""
    if not isinstance(source, str | os.PathLike):
        message = f"A {type(source).__name__} is not a source. Give one path or DataFrame."
        raise InputError(message, code="bad_path")
    text = _SCHEME.sub(r"\1://", os.fspath(source))  # Path() turns // into /
    text = re.sub(r"^mlflow\+sqlite(\+\w+)?://", "sqlite://", text)
    if not text or "\0" in text:
        raise InputError("That is not a path. Name a file, a folder or a run.", code="bad_path")
    if text.startswith("mlflow+file:"):
        text = unquote(urlsplit(text).path)
    elif text.startswith("sqlite://"):
        text = text.removeprefix("sqlite://").removeprefix("/")
    elif "://" in text:
        return text
    folder = folder or Path()
    is_run_path = wandb_api.run_path(text) and not _FILE_SUFFIX.search(text)
    # Unlike these, Path's methods raise for an unknown user or too long a name.
    if is_run_path and not os.path.exists(folder / text.partition("/")[0]):  # noqa: PTH110
        return text
    return folder / os.path.expanduser(text)  # noqa: PTH111


def split_selection(source: Source, folder: Path | None = None) -> tuple[Source, str]:
    """Separate `mlflow.db#hero` into a source and the run to take from it."""
    if isinstance(source, pd.DataFrame):
        return source, ""
    place = locate(source, folder)
    if isinstance(place, Path):
        if os.path.exists(place):  # noqa: PTH110
            return source, ""
        path, _, selection = os.fspath(source).partition("#")
        is_found = os.path.exists(locate(path or ".", folder))  # noqa: PTH110
        return (path, selection) if is_found else (source, "")
    link = mlflow_store.RUN_LINK.fullmatch(place)
    if link:
        return f"mlflow+{link[1]}", link[2]
    if not place.startswith("mlflow+"):
        return source, ""
    login, at, rest = place.rpartition("@")  # a password may hold a #
    rest, _, selection = rest.partition("#")
    return login + at + rest, selection


def describe(source: Source, folder: Path | None = None) -> str:
    """What messages call a source: never an absolute path, a login or a query."""
    if isinstance(source, pd.DataFrame):
        return "the DataFrame"
    place = locate(source, folder)
    if isinstance(place, Path):
        return shown_path(locate(source) if isinstance(locate(source), Path) else source)
    return place if place.startswith("wandb://") and ":" not in place[8:] else shown_address(place)


@contextmanager
def read_failures(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as problem:  # it may quote a column by the name that the source gives it
        problem.args = (without_folders(str(problem)),)
        raise
    except MemoryError:
        raise InputError(
            f"There is not enough memory to read {origin}. Save only the columns needed, as CSV "
            "or Parquet.",
            code="out_of_memory",
        ) from None
    except (OSError, pa.ArrowException, csv.Error) as problem:
        cause = "it is damaged"
        if isinstance(problem, OSError) and problem.errno:
            cause = os.strerror(problem.errno)
        code = "missing_file" if isinstance(problem, FileNotFoundError) else "unreadable_source"
        message = f"Cannot read {origin}: {cause}. Check the path and the file."
        raise InputError(message, code=code) from None


def open_tables(source: Source, wanted: Wanted, folder: Path | None = None) -> list[Table]:
    origin = describe(source, folder)
    if isinstance(source, pd.DataFrame):
        return [frames.open_frame(source, origin)]
    place = locate(source, folder)
    if isinstance(place, Path):
        return (
            _open_folder(place, origin, wanted)
            if place.is_dir()
            else _open_file(place, origin, wanted)
        )
    if place.startswith("mlflow+"):
        return mlflow_store.open_store(place.removeprefix("mlflow+"), origin, wanted)
    if wandb_api.run_path(place):
        return [wandb_api.open_run(place, wanted)]
    raise InputError(
        f"{origin} is neither a W&B run (ENTITY/PROJECT/runs/ID) nor an MLflow store "
        "(mlflow+https://HOST). If it is a file, download it first.",
        code="unknown_format",
    )


def _open_folder(folder: Path, origin: str, wanted: Wanted) -> list[Table]:
    if mlflow_store.is_folder_store(folder):
        return mlflow_store.open_folder(folder, origin, wanted)
    try:
        return folders.open_folder(folder, origin, wanted, _open_file)
    except InputError as problem:
        results = lm_eval.find_results(folder) if problem.code == "unknown_format" else []
        if not results:
            raise
    return _open_results(results, folder, origin, wanted)


def _open_results(paths: list[Path], root: Path, origin: str, wanted: Wanted) -> list[Table]:
    """An evaluation harness's results, a table for each run."""
    scores, notes = lm_eval.read_results(paths, root, wanted.asks_for if wanted.asked else is_loss)
    tables = []
    for run, rows in scores.groupby("run", sort=False):
        frame = rows[["step", "metric", "value"]].dropna(axis=1, how="all")
        table = Table(origin, frame, unit="result", run=str(run), stands_alone=True)
        tables.append(table)
    if not tables:
        message = f"{origin} has no such metric. Name one as in hellaswag/acc_norm."
        raise NothingLoggedError(message, code="no_metric")
    tables[0].notes += notes
    return tables


def _open_file(path: Path, origin: str, wanted: Wanted) -> list[Table]:
    if path.exists() and not path.is_file():
        message = f"{origin} is a pipe or a device. Save its contents to a file first."
        raise InputError(message, code="unknown_format")
    with path.open("rb") as file:
        head = file.read(64)
    for mark, cause in _UNREAD_FORMATS.items():
        if head.startswith(mark):
            raise InputError(f"{origin} {cause}.", code="unknown_format")
    if head.startswith(b"SQLite format 3\0"):
        return mlflow_store.open_database(path, origin, wanted)
    if head.startswith(b"PAR1"):
        return [frames.open_parquet(path, origin, wanted)]
    if head.startswith(b"PK\x03\x04"):
        return [frames.open_workbook(path, origin, wanted)]
    if head.startswith(wandb_file.MARK):
        return [wandb_file.open_run_file(path, origin, wanted)]
    if tensorboard_events.is_event_file(path, head):
        return [tensorboard_events.open_events(path, origin, wanted)]
    if lm_eval.is_results(path):
        return _open_results([path], path, origin, wanted)
    return _open_text(TextFile(path, origin), wanted)


def _open_text(file: TextFile, wanted: Wanted) -> list[Table]:
    start = file.start()
    if not start.strip():
        raise NothingLoggedError(f"{file.origin} is empty. Save it again.", code="no_rows")
    if json_records.has_records(start) and not _starts_a_list(start):
        return [json_records.open_json_lines(file, wanted)]
    if _JSON_START.match(start):
        return [json_records.open_json(file.origin, json_records.load_document(file))]
    if _WRAPPED_JSON.match(start):
        message = f"{file.origin} has a comment or a code fence around its JSON. Remove it."
        raise InputError(message, code="bad_json")
    blocks = file.blocks()
    if "\\begin{tabular" in start:
        start = latex.tex_as_text(file.whole())
        blocks = iter([(1, start)])
    header = _header_of_table(start, wanted)
    if not (header and header.known > 1 and header.heads_numbers):
        printed = _open_printed(file, wanted)
        if printed:
            return printed
    if header and (header.known > 1 or header.fits):
        table = delimited.open_delimited(file.origin, blocks, header, wanted)
        if file.path.name == "metrics.csv" and {"epoch", "step"} <= set(table.names):
            table.stated["first_step"] = 0  # Lightning
        return [table]
    console.refuse_without_steps(file.origin, start)
    raise NothingLoggedError(
        f"{file.origin} is neither a table with a header such as run,step,tokens,loss nor a known "
        "log. Give a table its header. Convert a log to a CSV with step and loss columns, or to "
        "lines such as `step: 100 loss: 3.21`.",
        code="unknown_format",
    )


def _starts_a_list(start: str) -> bool:
    return bool(_JSON_START.match(start)) and start.lstrip().startswith("[")


def _header_of_table(start: str, wanted: Wanted) -> delimited.Header | None:
    header = delimited.find_header(start, wanted)
    if header and all(prints_a_loss(without_colour(line)) for line in filter(None, header.lines)):
        return None
    least_known = 2 if wanted.reads_metrics else 1  # a side table may have no numbers
    # Messages quote a table's names, and a log's first line may hold a key.
    if header and header.known < least_known and not delimited.heads_rows(header, start):
        return None
    return header


def _open_printed(file: TextFile, wanted: Wanted) -> list[Table]:
    """A program's output, which can go on for long before its first step."""
    for _, text in file.blocks() if wanted.reads_metrics else ():
        if json_records.has_records(text):
            return [json_records.open_json_lines(file, wanted)]
        trainer = console.find_trainer(text, wanted)
        if trainer is not None:
            return console.open_console(file, trainer, wanted)
    return []
