"""Earlier results survive rivals, failures and kills, and no system failure shows a traceback."""

import errno
import io
import json
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest

from bayes_forecast.cli import logs, main
from bayes_forecast.errors import ForecastWarning, InputError
from bayes_forecast.files import refuse_existing, refuse_unwritable, staged_folder
from tests.readers.checks import refused

EARLIER = {"a": "old", "c": "old"}


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def write(folder, names, text):
    with staged_folder(folder) as stage:
        for name in names:
            (stage / name).write_text(text)


def test_of_two_writers_to_one_folder_one_is_refused(tmp_path):
    outcomes, both_checked = {}, threading.Barrier(2)

    def command(name):
        refuse_existing([tmp_path / "fit.nc"])
        both_checked.wait()
        try:
            with staged_folder(tmp_path) as stage:
                refuse_existing([tmp_path / "fit.nc"])
                threading.Event().wait(0.05)
                (stage / "fit.nc").write_text(name)
            outcomes["written"] = name
        except InputError as problem:
            outcomes[problem.code] = name

    threads = [threading.Thread(target=command, args=[name]) for name in "ab"]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert set(outcomes) == {"written", "output_exists"}
    assert contents(tmp_path) == {"fit.nc": outcomes["written"]}


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
def test_a_failed_rename_puts_everything_back(tmp_path, monkeypatch, failure):
    write(tmp_path, "ac", "old")
    replace = Path.replace

    def failing(path, target):
        if (path.parent.name, path.name) == ("new", "c"):
            raise failure
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with (
        refused("unwritable_output")
        if isinstance(failure, OSError)
        else pytest.raises(KeyboardInterrupt)
    ):
        write(tmp_path, "abc", "new")
    assert contents(tmp_path) == EARLIER


def test_a_folder_in_the_way_changes_nothing(tmp_path):
    write(tmp_path, "a", "old")
    (tmp_path / "b" / "mine").mkdir(parents=True)
    with refused("unwritable_output"):
        write(tmp_path, "ab", "new")
    assert contents(tmp_path) == {"a": "old", "b": False}


KILLED = """
import os, pathlib, sys
from bayes_forecast.files import staged_folder
replace = pathlib.Path.replace
def dying(path, target):
    return os._exit(9) if path.name == sys.argv[2] else replace(path, target)
pathlib.Path.replace = dying
with staged_folder(pathlib.Path(sys.argv[1])) as stage:
    for name in "abc":
        (stage / name).write_text("new")
"""


@pytest.mark.parametrize("at", "ac")
def test_the_next_command_clears_up_after_a_killed_one(tmp_path, at):
    write(tmp_path, "ac", "old")
    assert subprocess.call([sys.executable, "-c", KILLED, tmp_path, at]) == 9
    assert list(tmp_path.glob(".writing-*"))
    refuse_unwritable(tmp_path)
    assert contents(tmp_path) == EARLIER


def test_trying_a_folder_leaves_nothing_behind(tmp_path):
    refuse_unwritable(tmp_path / "new" / "folder")
    assert contents(tmp_path) == {}


@pytest.fixture
def command(saved, tmp_path):
    return ["import", str(saved("run,step,loss\n日本語,1,4\n")), "--out", str(tmp_path / "out.csv")]


@pytest.mark.parametrize(
    ("position", "path", "code"),
    [
        (1, "x" * 5000, "unreadable_source"),
        (3, "x" * 5000 + "/y", "unwritable_output"),
        (3, "runs.csv/y", "unwritable_output"),
    ],
    ids=["long source", "long output", "output under a file"],
)
def test_an_impossible_path_is_one_message_and_a_code(
    command, tmp_path, capsys, position, path, code
):
    command[position] = str(tmp_path / path)
    assert main([*command, "--json"]) == 2
    printed = capsys.readouterr()
    error = json.loads(printed.out)["error"]
    assert (error["code"], printed.err) == (code, f"error: {error['message']}\n")


@pytest.mark.parametrize(
    ("failure", "code"),
    [(MemoryError(), "out_of_memory"), (PermissionError(13, "Denied", "x"), "system_error")],
)
def test_a_failure_of_the_system_has_a_code(command, monkeypatch, capsys, failure, code):
    def fail(args):
        raise failure

    monkeypatch.setattr(logs, "run_import", fail)
    assert main([*command, "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"]["code"] == code


def test_the_summary_shows_problems_so_their_warnings_are_silent(command, monkeypatch):
    monkeypatch.setattr(
        logs, "run_import", lambda args: warnings.warn(ForecastWarning("a problem"), stacklevel=1)
    )
    with warnings.catch_warnings(action="error"):
        assert main(command) == 0


def test_a_latin_1_terminal(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert main(command) == 0
    assert b"???" in sys.stdout.buffer.getvalue()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("stdout", "status"),
    [(">/dev/full", 2), (">/dev/full 2>&1", 2), (">&-", 0), ("1</dev/null", 2)],
)
def test_a_full_or_closed_standard_output(stdout, status):
    shell = ["sh", "-c", f'"$0" -m bayes_forecast --version {stdout}', sys.executable]
    done = subprocess.run(shell, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines()) <= 1) == (status, True), done.stderr
