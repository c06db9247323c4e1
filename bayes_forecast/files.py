"""Write results so that a rival command, an interruption or a full disk leaves old ones whole."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bayes_forecast.errors import InputError, option

if TYPE_CHECKING:
    import pandas as pd

_SCRATCH = ".writing-"
# Apostrophes already in front count too, so that the reader can always take exactly one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def refuse_existing(paths: Sequence[Path]) -> None:
    """Stop before an earlier result is replaced. Only `staged_folder` keeps rivals out after it."""
    taken = [str(path) for path in paths if os.path.lexists(path)]
    if taken:
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(
            f"{', '.join(taken)} already {verb}, and an earlier result may be a preregistration. "
            f"Choose another place, or pass {option('overwrite', True)}.",
            code="output_exists",
        )


def refuse_unwritable(folder: Path) -> None:
    """Stop before slow work whose results could not be saved. Leaves nothing behind."""
    with staged_folder(folder) as stage:
        (stage / "trial").write_bytes(b"0")
        (stage / "trial").unlink()


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Give a scratch path that becomes `path` once it is written."""
    with staged_folder(path.parent) as stage:
        if not overwrite:
            refuse_existing([path])
        yield stage / path.name


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Give a scratch folder whose files move into `folder` once written: all of them, or none.

    Meanwhile, any other writer to `folder` waits.
    """
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder) as is_alone:
            if is_alone:
                _clear_after_killed_commands(folder)
            with _scratch_in(folder) as scratch:
                yield scratch / "new"
                _move_in(scratch)
    except OSError as problem:
        cause = (problem.strerror or str(problem)).partition("\n")[0]
        message = f"Cannot write to {str(folder)[:500]}: {cause}. Earlier results are unchanged."
        raise InputError(message, code="unwritable_output") from problem
    finally:
        for path in created:
            with suppress(OSError):  # it holds the results
                path.rmdir()


def write_csv(table: pd.DataFrame, path: Path | str) -> None:
    """Write a table without its index. Text that a spreadsheet would run gets an apostrophe."""
    safe = table.copy()
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            safe.isetitem(position, table.iloc[:, position].map(_defused))
    safe.columns = safe.columns.map(_defused)
    safe.to_csv(path, index=False, lineterminator="\n", encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold a lock that ends with this process, however that ends. False where there are none."""
    with ExitStack() as stack:
        is_locked = False
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A folder with the `new` files, and later the `old` ones and the names that are `added`."""
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
    try:
        (scratch / "new").mkdir()
        yield scratch
    finally:
        try:
            _clear(scratch)
        except OSError as problem:
            raise InputError(
                f"Cannot write to {folder}, nor put its earlier files back: {problem.strerror}. "
                f"Those that were replaced are in {scratch / 'old'}.",
                code="unwritable_output",
            ) from problem


def _move_in(scratch: Path) -> None:
    """Replace the files, having first recorded in `old` and `added` how to undo that."""
    folder = scratch.parent
    written = sorted((scratch / "new").iterdir())
    (scratch / "old").mkdir()
    (scratch / "added").mkdir()
    for path in written:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        if os.path.lexists(folder / path.name):
            _keep_copy(folder / path.name, scratch / "old" / path.name)
        else:
            (scratch / "added" / path.name).touch()
    for path in written:
        path.replace(folder / path.name)


def _keep_copy(path: Path, copy: Path) -> None:
    try:
        os.link(path, copy, follow_symlinks=False)
    except (OSError, NotImplementedError):  # this file system has no hard links
        shutil.copy2(path, copy, follow_symlinks=False)


def _clear_after_killed_commands(folder: Path) -> None:
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with suppress(OSError):
            _clear(scratch)


def _clear(scratch: Path) -> None:
    """Remove a scratch folder. If only some of its files had moved in, put the old ones back."""
    folder = scratch.parent
    waiting = {path.name for path in scratch.glob("new/*")}
    if waiting:
        for old in list(scratch.glob("old/*")):
            if old.name not in waiting:
                old.replace(folder / old.name)
        for added in scratch.glob("added/*"):
            if added.name not in waiting:
                (folder / added.name).unlink(missing_ok=True)
    # The record of how to undo goes first, should this be interrupted.
    for part in (scratch / "old", scratch / "added", scratch):
        shutil.rmtree(part, ignore_errors=True)
