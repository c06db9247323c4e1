"""Ladders with one fault put in, and what a Laplace fit makes of them, which needs no sampling."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.checks import quick_findings
from bayes_forecast.fitting import as_ladder, laplace_fit
from bayes_forecast.planning import resolve_hero
from tests.ladders import MARIN

INPUTS = Path(__file__).parent / "inputs"  # all simulated
LADDER = pd.read_csv(MARIN / "ladder.csv")
PROGRESS = LADDER["tokens"] / LADDER["total_tokens"]
HERO = {"params": "23B", "total_tokens": "18T"}
SMALL_HERO = {"params": "10B", "total_tokens": "200B"}
SIZES = np.array([5e7, 1e8, 2e8, 5e8, 1e9])
MANY = np.geomspace(5e7, 1e9, 16)


def usual_law(params, floor=1.3, exponent=0.215):
    """At 20 tokens per parameter, 2.6 for 1B parameters."""
    return floor + (2.6 - floor) * (params / 1e9) ** -exponent


def finals(loss=None, sizes=SIZES, **columns):
    loss = usual_law(sizes) if loss is None else loss
    runs = [f"r{index}" for index in range(len(sizes))]
    table = {"run": runs, "params": sizes, "total_tokens": 20 * sizes, "loss": loss}
    return pd.DataFrame(table | columns)


def scaled(table, where, factor):
    return table.assign(loss=table["loss"] * np.where(where, factor, 1))


def quick_fit(table, model="default", **priors):
    return laplace_fit(bf.load_model(model).with_priors(**priors), as_ladder(table))


def found(table, hero=None, **keywords):
    """The findings by code; of two with one code, the graver."""
    fit = quick_fit(table, **keywords)
    runs = hero and resolve_hero(fit.ladder, None, None, hero)[0]
    return {each.code: each for each in reversed(quick_findings(fit, runs))}


def problems(findings):
    """Their codes, in the order in which they are shown."""
    return [code for code, each in reversed(findings.items()) if each.level == "problem"]


def refusal(table, hero=SMALL_HERO, **keywords):
    """The error with which a forecast is refused."""
    with pytest.raises(bf.InputError) as caught:
        bf.forecast(quick_fit(table, **keywords), **hero)
    return caught.value
