"""Commands share a folder, in any order, and none replaces another's files."""

import itertools
import json
import shutil

import pytest

import bayes_forecast as bf
from bayes_forecast.cli.commands import COMMANDS
from bayes_forecast.files import sha256
from bayes_forecast.report.folder import MARKS, SHARED_NAMES, claim
from bayes_forecast.report.outputs import presenter
from tests.ladders import MARIN

PRESENTERS = [command.presenter for command in COMMANDS.values() if command.presenter]
ALL_FILES = [presenter(name).FILES for name in [*PRESENTERS, "calibration"]]
FILES = {files.command: files for files in ALL_FILES}
SHARERS = [command for command in MARKS if command in FILES]


def write(command, folder, overwrite=False):
    names = list(claim(FILES[command], folder, overwrite).values())
    for name in names:
        (folder / name).write_text(command)
    return names


def test_every_name_that_commands_share_is_declared():
    users = {}
    for files in FILES.values():
        for name in files.names:
            users.setdefault(name, set()).add(files.command)
    shared = {name: commands for name, commands in users.items() if len(commands) > 1}
    assert shared == {name: set(commands) & set(FILES) for name, commands in SHARED_NAMES.items()}
    assert all(users[MARKS[command]] == {command} for command in SHARERS)


def test_no_order_of_commands_loses_a_file(tmp_path):
    for number, order in enumerate(itertools.permutations(SHARERS, 3)):
        folder = tmp_path / str(number)
        folder.mkdir()
        first = {command: write(command, folder) for command in order}
        again = {command: write(command, folder, overwrite=True) for command in order}
        assert again == first
        assert first[order[0]] == FILES[order[0]].names
        for command, names in first.items():
            assert {(folder / name).read_text() for name in names} == {command}


def test_track_spares_the_issued_forecast_after_its_own_files_were_tidied(tmp_path):
    write("forecast", tmp_path)
    write("track", tmp_path)
    (tmp_path / "track_forecast.csv").unlink()
    (tmp_path / "track_report.html").unlink()
    write("track", tmp_path)
    assert {(tmp_path / name).read_text() for name in FILES["forecast"].names} == {"forecast"}


def test_a_command_still_asks_before_replacing_its_own_result(tmp_path):
    write("forecast", tmp_path)
    write("accuracy", tmp_path)
    with pytest.raises(bf.InputError) as refusal:
        write("accuracy", tmp_path)
    assert refusal.value.code == "output_exists"


def test_tracking_goes_beside_its_forecast(cli, marin_folder, tmp_path):
    folder = shutil.copytree(marin_folder, tmp_path / "hero")
    status, out, _ = cli("track", folder, MARIN / "as_logged.csv", "--out", folder, "--json")
    assert status == 0
    assert any(name.endswith("track_report.html") for name in json.loads(out)["files"])
    assert all(sha256(folder / path.name) == sha256(path) for path in marin_folder.iterdir())
