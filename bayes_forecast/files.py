"""Writing results so that an interruption or a full disk leaves earlier ones whole."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bayes_forecast.errors import InputError


def refuse_existing(paths: Sequence[Path]) -> None:
    """Stop before an earlier result is replaced."""
    if taken := [str(path) for path in paths if path.exists()]:
        raise InputError(
            f"{', '.join(taken)} already {'exists' if len(taken) == 1 else 'exist'}, and an earlier result "
            "may be a preregistration. Choose another place, or pass --overwrite (overwrite=True in Python)."
        )


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Give a scratch folder whose files move into `folder` only once all of them are written."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    stage = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".writing-", dir=folder))
        yield stage
        written = sorted(stage.iterdir())
        for path in written:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in written:
            path.replace(folder / path.name)
    except OSError as problem:
        cause = (problem.strerror or str(problem)).splitlines()[0]
        raise InputError(f"Cannot write to {folder}: {cause}. Earlier results are unchanged.") from problem
    finally:
        if stage:
            shutil.rmtree(stage, ignore_errors=True)
        for path in missing:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Give a scratch path that replaces `path` once it is written."""
    with staged_folder(path.parent) as stage:
        yield stage / path.name


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
