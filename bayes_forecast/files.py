"""Writing results so that a rival command, an interruption or a full disk leaves earlier ones whole."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bayes_forecast.errors import InputError, option

_SCRATCH = ".writing-"


def refuse_existing(paths: Sequence[Path]) -> None:
    """Stop before an earlier result is replaced. Only inside `staged_folder` can no rival write one after this."""
    taken = [str(path) for path in paths if os.path.lexists(path)]
    if taken:
        raise InputError(
            f"{', '.join(taken)} already {'exists' if len(taken) == 1 else 'exist'}, and an earlier result "
            f"may be a preregistration. Choose another place, or pass {option('overwrite', True)}.",
            code="output_exists",
        )


def refuse_unwritable(folder: Path) -> None:
    """Stop before slow work whose results could not be saved. Leaves nothing behind."""
    with staged_folder(folder) as stage:
        (stage / "trial").write_bytes(b"0")
        (stage / "trial").unlink()


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Give a scratch folder whose files move into `folder` once all are written: all of them, or none.

    Meanwhile, any other writer to `folder` waits.
    """
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder) as is_alone:
            for left in (
                folder.glob(f"{_SCRATCH}*") if is_alone else ()
            ):  # by a command that was killed
                with suppress(OSError):
                    _clear(left)
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
            try:
                (scratch / "new").mkdir()
                yield scratch / "new"
                _move_in(scratch)
            finally:
                try:
                    _clear(scratch)
                except OSError as problem:
                    raise InputError(
                        f"Cannot write to {folder}, nor put its earlier files back: {problem.strerror}. "
                        f"Those that were replaced are in {scratch / 'old'}.",
                        code="unwritable_output",
                    ) from problem
    except OSError as problem:
        cause = (problem.strerror or str(problem)).partition("\n")[0]
        message = f"Cannot write to {str(folder)[:500]}: {cause}. Earlier results are unchanged."
        raise InputError(message, code="unwritable_output") from problem
    finally:
        for path in missing:
            with suppress(OSError):  # it holds the results
                path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Hold a lock that ends with this process, however that ends. False where the system has no such locks."""
    with ExitStack() as stack:
        is_locked = False
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked


def _move_in(scratch: Path) -> None:
    """Replace the files, having first recorded in `old` and `added` how to undo that."""
    folder, written = scratch.parent, sorted((scratch / "new").iterdir())
    (scratch / "old").mkdir()
    (scratch / "added").mkdir()
    for path in written:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        if not os.path.lexists(folder / path.name):
            (scratch / "added" / path.name).touch()
            continue
        try:
            os.link(folder / path.name, scratch / "old" / path.name, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(folder / path.name, scratch / "old" / path.name, follow_symlinks=False)
    for path in written:
        path.replace(folder / path.name)


def _clear(scratch: Path) -> None:
    """Remove a scratch folder. If only some of its files had moved in, put things back as they were."""
    waiting = {path.name for path in scratch.glob("new/*")}
    for path in [*scratch.glob("old/*"), *scratch.glob("added/*")] if waiting else ():
        if path.name not in waiting and path.parent.name == "old":
            path.replace(scratch.parent / path.name)
        elif path.name not in waiting:
            (scratch.parent / path.name).unlink(missing_ok=True)
    for part in (
        scratch / "old",
        scratch / "added",
        scratch,
    ):  # in this order, should it be interrupted
        shutil.rmtree(part, ignore_errors=True)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Give a scratch path that replaces `path` once it is written."""
    with staged_folder(path.parent) as stage:
        yield stage / path.name


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
