"""Runs the manual's examples. `bash` and `python` blocks run in order; other kinds of block do not."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.ladders import MARIN

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def with_domains(table):
    tilt = 1 + 0.002 * np.sin(np.arange(len(table)))
    return table.assign(loss_web=table["loss"] * 1.1, loss_code=table["loss"] * 0.6 * tilt).drop(columns="loss")


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, marin_folder):
    """The files that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    ladder, live = pd.read_csv(MARIN / "ladder.csv"), pd.read_csv(MARIN / "as_logged.csv")
    tables = {
        "ladder": ladder,
        "plan": pd.read_csv(MARIN / "hero.csv").drop(columns="loss"),
        "live": live,
        "events": pd.read_csv(MARIN / "events.csv"),
        "new_recipe": ladder.assign(loss=ladder["loss"] * 0.99),
        "domains": with_domains(ladder),
        "domains_live": with_domains(live),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    return lambda: shutil.copytree(marin_folder, "hero")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, readers_folder, cli):
    blocks, names = BLOCK.findall(page.read_text()), {}
    if not any(re.search(r'--out hero\b|"hero/?"\)', code) for _, code in blocks):
        readers_folder()
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for words in filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())):
            assert words[0] == "bayes-forecast"
            status, _, err = cli(*words[1:])
            assert status in ((0, 3) if "--fail-on-alarm" in words else (0,)), f"{shlex.join(words)}: {err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
