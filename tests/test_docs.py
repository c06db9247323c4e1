"""Runs the manual's examples. `bash` and `python` blocks run in order; other kinds of block do not."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, example_files, cli, request):
    blocks, names = BLOCK.findall(page.read_text()), {}
    if not any(re.search(r'--out hero\b|"hero/?"\)', code) for _, code in blocks):
        request.getfixturevalue("saved_hero")
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for words in filter(
            None,
            (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()),
        ):
            assert words[0] == "bayes-forecast"
            status, _, err = cli(*words[1:])
            assert status in ((0, 3) if "--fail-on-alarm" in words else (0,)), (
                f"{shlex.join(words)}: {err}"
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
