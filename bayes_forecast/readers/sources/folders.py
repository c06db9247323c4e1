"""Finds the logs in a trainer's output folder, and which run each belongs to."""

import re
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.names import listing

# A trainer often writes several of these at once; the first kind found is read.
_LOG_FILES = ("trainer_state.json", "eval_metrics.jsonl", "metrics.csv", "*tfevents*")
# Folders that a trainer makes for each launch or checkpoint, rather than for each run.
_LAUNCH = re.compile(r"version_\d+|checkpoint-\d+|\d{8}-\d{4,6}|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*")


def natural_order(text: object) -> list[str | int]:
    """A sort key that puts 9 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(text)))]


def find_logs(folder: Path) -> list[tuple[str, Path]]:
    """Each log, oldest first, with the name of its run: its subfolder, or "" for the folder's own run."""
    for pattern in _LOG_FILES:
        if paths := sorted((path for path in folder.rglob(pattern) if path.is_file()), key=natural_order):
            break
    else:
        inside = listing(sorted(path.name for path in folder.iterdir())) or "nothing"
        raise InputError(
            f"The folder {folder} has no TensorBoard events, trainer_state.json, eval_metrics.jsonl or "
            f"metrics.csv. Name a file in it; it holds {inside}."
        )
    if "tfevents" in pattern:
        paths.sort(key=lambda path: natural_order(path.name.partition("tfevents")[2].split(".")[:2]))
    logs = [
        (
            "/".join(part for part in path.parent.relative_to(folder).parts if not _LAUNCH.fullmatch(part)),
            path,
        )
        for path in paths
    ]
    check_run_count(str(folder), len(dict(logs)))
    # Every checkpoint holds the whole history so far, so the last is enough.
    return list(dict(logs).items()) if pattern == "trainer_state.json" else logs
