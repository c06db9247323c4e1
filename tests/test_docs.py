"""Runs the examples of today's manual, and those of the last release's, unchanged.

A page's `bash` and `python` blocks run in order; other kinds of block do not.
"""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted((ROOT / "tests" / "fixtures" / "manual").glob("*/*.md"))
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WRITES_THE_HERO = re.compile(r'--out hero\b|"hero/?"\)')


def examples(page):
    """Its steps: each command as a list of words, and each block of Python as text."""
    steps = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            steps.append(code)
            continue
        commands = [
            shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
        ]
        steps += [words for words in commands if words]
    return steps


def is_run_today(page):
    """Whether some page of today's manual has all of this one's steps, in the same order."""
    for todays in PAGES:
        remaining = iter(examples(todays))
        if all(step in remaining for step in examples(page)):
            return True
    return False


TO_RUN = [page for page in PAGES if examples(page)]
TO_RUN += [page for page in RELEASED if not is_run_today(page)]


@pytest.mark.parametrize(
    "page",
    TO_RUN,
    ids=lambda page: page.name if page in PAGES else f"{page.parent.name}-{page.name}",
)
def test_the_examples_run(page, example_files, remembered_fits, cli, request):
    if not any(WRITES_THE_HERO.search(code) for _, code in BLOCK.findall(page.read_text())):
        request.getfixturevalue("saved_hero")
    names = {}
    for step in examples(page):
        if isinstance(step, str):
            exec(compile(step, page.name, "exec"), names)
            continue
        program, *words = step
        assert program == "bayes-forecast"
        status, _, err = cli(*words)
        allowed = (0, 3) if "--fail-on-alarm" in words else (0,)
        assert status in allowed, f"{shlex.join(step)}: {err}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), f"{name}#{anchor}"
