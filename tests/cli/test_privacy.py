"""No output holds an absolute path, or any part of a password or a secret link."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bayes_forecast.cli.privacy import quoted_command
from bayes_forecast.model.variants import model_path
from tests.ladders import MARIN

MARKER = "zq9private"
LINKS = [
    f"postgresql://me:{MARKER}@db.invalid/runs",
    f"postgresql://me:{MARKER}/a?b#c@{MARKER}@db.invalid/runs",
    f"https://logs.invalid/{MARKER}/ladder.csv",
    f"https://logs.invalid/ladder.csv?signature={MARKER}",
    f"sqlite:////home/{MARKER}/mlflow.db",
]


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A folder with the marker in its path, and inputs that the readers have remarks on."""
    folder = tmp_path / MARKER / "inputs"
    folder.mkdir(parents=True)
    for name in ("ladder.csv", "as_logged.csv"):
        table = pd.read_csv(MARIN / name)
        table.loc[3, "loss"] = None
        pd.concat([table, table.tail(1)]).to_csv(folder / name, index=False)
    shutil.copy(MARIN / "hero.csv", folder)
    shutil.copy(MARIN / "events.csv", folder)
    shutil.copy(model_path("default"), folder / "mine.toml")
    (tmp_path / MARKER / "work").mkdir()
    monkeypatch.chdir(tmp_path / MARKER / "work")
    return folder


def test_no_output_holds_the_path_of_an_input(cli, private):
    out = private.parent / "results"
    hero = [f"--hero={private / 'hero.csv'}", "--model", private / "mine.toml", "--draws", 100]
    commands = [
        ["forecast", private / "ladder.csv", *hero],
        ["track", out, private / "as_logged.csv", "--events", private / "events.csv"],
    ]
    for words in commands:
        for flags in (["--out", out], ["--json"]):
            status, printed, progress = cli(*words, *flags)
            assert status == 0
            assert MARKER not in printed + progress
    assert [path.name for path in out.iterdir() if MARKER.encode() in path.read_bytes()] == []
    assert "ladder.csv" in (out / "report.html").read_text()


def test_the_files_in_the_json_open_from_the_working_folder(cli, private):
    out = private / "tidy.csv"
    (name,) = json.loads(cli("import", private / "ladder.csv", "--out", out, "--json")[1])["files"]
    assert MARKER not in name
    assert Path(name).samefile(out)


@pytest.mark.parametrize("link", LINKS)
def test_a_report_quotes_only_the_scheme_of_a_link(link):
    scheme = link.partition(":")[0]
    quoted = quoted_command(["accuracy", link, f"--scores={link}"])
    assert quoted == f"accuracy {scheme}://... --scores={scheme}://..."


def test_a_report_quotes_no_secret_flag_and_keeps_the_rest():
    words = ["track", "hero/fit.nc", "--key", MARKER, f"--key={MARKER}", "--prior", "alpha=0.1..1"]
    expected = "track hero/fit.nc --key ... --key=... --prior alpha=0.1..1"
    assert quoted_command(words, ["--key"]) == expected


@pytest.mark.parametrize("link", LINKS)
def test_a_misplaced_link_is_not_echoed(cli, link):
    for words in (["models", "default", link], ["forecast", "ladder.csv", "--seed", link]):
        status, out, err = cli(*words)
        assert status == 2
        assert MARKER not in out + err
