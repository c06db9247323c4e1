"""Fits that a release saved go on giving the answers that they gave then."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import bayes_forecast as bf
from tests.golden import answers

GOLDEN = Path(__file__).parent / "fixtures" / "golden"
FITS = sorted(GOLDEN.glob("*/*.nc"))
# Of each release's SHA256SUMS. A golden file that has to be written again means that a promise was broken.
PINNED = {
    "510cf2b": "11d98f8a3e64d3c87bcd60b730f1123e5575be798d787fcd0a978ed5205d7254",
    "format-2": "7bc7baf50ed001bbb0d3c76c7d85722ccd7c07d59074d1de235931cc3f909709",
}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def departures(path):
    """By question, the largest move of a quantile, as a share of the 90% interval's width."""
    then, now = json.loads(path.with_suffix(".json").read_text()), answers(bf.load(path))
    return {
        name: np.max(np.abs(np.subtract(now[name], old)).T / np.ptp(old, axis=1))
        for name, old in then.items()
    }


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_the_golden_files_are_those_that_were_written(folder):
    assert digest(folder / "SHA256SUMS") == PINNED[folder.name]
    listed = dict(line.split()[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert {
        path.name: digest(path) for path in folder.iterdir() if path.name != "SHA256SUMS"
    } == listed


@pytest.mark.parametrize("path", FITS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_fit_gives_the_answers_that_it_gave(path):
    moved = departures(path)
    # A forecast repeats its draws, up to rounding. An update picks among 100 settings, which rounding can reorder:
    # a 5% quantile of 4,000 draws has a standard error of 1% of the width, and about twice that with the picks.
    assert moved.pop("track") < 0.12
    assert max(moved.values()) < 0.002


def test_the_guard_notices_a_changed_constant(monkeypatch):
    monkeypatch.setattr("bayes_forecast.runs.schedules.ASSUMED_DECAY", 0.25)
    assert departures(GOLDEN / "510cf2b" / "default.nc")["wsd"] > 0.002


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_a_released_variant_file_means_what_it_meant(folder):
    variant, saved = (
        bf.load_model(folder / "variant.toml"),
        bf.load(folder / "default.nc").main.model.variant,
    )
    assert (variant.law, variant.priors, variant.errors) == (saved.law, saved.priors, saved.errors)
