"""Which names a command's files get in a folder, so that all commands can share one.

A few names are used by several commands. The first of them to write in a folder keeps the plain
name, and a later one puts its own in front: `report.html`, then `accuracy_report.html`.
"""

import os
from pathlib import Path

from bayes_forecast.errors import InputError, option
from bayes_forecast.files import refuse_existing
from bayes_forecast.report.blocks import Files

# The commands that use each shared name. Where a folder leaves it open whose a file is, it counts
# as the first one's, so that a forecast as issued is never taken for something else.
SHARED_NAMES = {
    "report.html": ("forecast", "compare", "accuracy", "backtest", "calibrate", "track"),
    "fit.nc": ("forecast", "signoff", "compare"),
    "forecast.csv": ("forecast", "track"),
    "backtest.csv": ("backtest", "calibrate"),
    "calibration.csv": ("backtest", "calibrate"),
    "calibration.png": ("backtest", "calibrate"),
}
# For each of those commands, a file that no other writes: it shows that the command has been there.
MARKS = {
    "forecast": "forecast.png",
    "signoff": "signoff.html",
    "compare": "comparison.png",
    "accuracy": "accuracy.png",
    "backtest": "checkpoints.csv",
    "calibrate": "variant.toml",
    "track": "track.png",
}


def claim(files: Files, folder: Path, overwrite: bool) -> dict[str, str]:
    """The name that each of a command's files gets in a folder, or a refusal to replace one."""
    if os.path.isfile(folder):  # noqa: PTH113 (pathlib raises on an overlong path)
        raise InputError(f"{folder} is a file. Give {option('out')} a folder.", "not_a_folder")
    names = {name: _name_in(folder, name, files.command) for name in files.names}
    is_rerun = files.routine and os.path.lexists(folder / MARKS[files.command])
    if not overwrite and not is_rerun:
        refuse_existing([folder / name for name in names.values()])
    return names


def _name_in(folder: Path, name: str, command: str) -> str:
    prefixed = f"{command}_{name}"
    if name not in SHARED_NAMES:
        return name
    if os.path.lexists(folder / prefixed) or _writer_of(folder, name) not in (None, command):
        return prefixed
    return name


def _writer_of(folder: Path, name: str) -> str | None:
    """The command whose file has this shared name in the folder, if any has."""
    if not os.path.lexists(folder / name):
        return None
    for command in SHARED_NAMES[name]:
        has_been_here = os.path.lexists(folder / MARKS[command])
        if has_been_here and not os.path.lexists(folder / f"{command}_{name}"):
            return command
    return None
