"""The checks of every forecast: each passes a sound ladder, and fails on one made wrong."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.checks import hero_warnings, ladder_assumptions, quick_findings
from bayes_forecast.checks.refits import Refit, held_out, largest_end
from bayes_forecast.planning import resolve_hero
from tests.diagnose.faults import (
    HERO,
    INPUTS,
    LADDER,
    MANY,
    PROGRESS,
    SIZES,
    SMALL_HERO,
    finals,
    found,
    problems,
    quick_fit,
    scaled,
    usual_law,
)
from tests.ladders import simulated_ladder

FIRST_ROWS = LADDER.groupby("run").head(1).index
LAST_ROWS = LADDER.groupby("run").tail(1).index


def test_sound_ladders_pass(marin_forecast):
    codes = {each.code: each.level for each in marin_forecast.findings}
    passed = dict.fromkeys(["on_trend", "predictive_ok", "held_out_hit", "sampler_ok"], "ok")
    assert codes == passed | {"exponents_confounded": "note"}
    assert found(finals(), SMALL_HERO).keys() == codes.keys()


def test_exponents_are_confounded_only_on_one_line_and_only_if_there_are_two():
    assert "exponents_separated" in found(simulated_ladder(ratios=(10, 80), checkpoints=5))
    assert (
        not {"exponents_separated", "exponents_confounded"} & found(LADDER, model="compute").keys()
    )


def test_the_largest_scale_is_forecast_without_a_look_at_it():
    honest = quick_fit(LADDER)
    moved = quick_fit(scaled(LADDER, LADDER["run"] == "d2048", 0.9).assign(trusted=1))
    before, after = (held_out(fit.ladder, fit.main)[1] for fit in (honest, moved))
    pd.testing.assert_series_equal(before["median"], after["median"])
    assert abs(before["sigmas"].iloc[-1]) < 2
    assert after["sigmas"].iloc[-1] < -2.5


def test_the_held_out_forecast_is_that_of_a_sampled_fit():
    table, fit = finals(), quick_fit(finals())
    quick = held_out(fit.ladder, fit.main)[1].iloc[0]
    sampled = bf.forecast(bf.fit(table[:-1]), params=1e9, total_tokens=2e10).final.iloc[0]
    for name in ("median", "lower_90", "upper_90"):
        assert quick[name] == pytest.approx(
            sampled[name], abs=0.15 * (sampled["upper_90"] - sampled["lower_90"])
        )


def test_a_largest_rung_that_is_3_percent_off_is_named_or_does_no_harm():
    forecast = bf.forecast(quick_fit(INPUTS / "top-rung-3pc.csv"), **SMALL_HERO)
    final = forecast.final.iloc[0]
    assert final["lower_90"] < 2.091 < final["upper_90"] or "n1000M-x20" in repr(forecast)


def test_a_largest_scale_that_clearly_misses_comes_with_the_forecast_without_it():
    sizes = np.repeat(SIZES, [1, 1, 1, 1, 4]) * [1, 1, 1, 1, 1, 1.03, 1.06, 1.09]
    findings = found(scaled(finals(sizes=sizes, trusted=1), sizes >= 1e9, 0.9), SMALL_HERO)
    assert problems(findings) == ["held_out_miss"]
    values = findings["held_out_miss"].values
    assert values["miss_percent"] == pytest.approx(-10, abs=0.5)
    smaller = bf.forecast(quick_fit(finals()[:-1]), **SMALL_HERO).final
    assert values["median"] == pytest.approx(smaller["median"].item(), rel=0.01)


def test_a_slight_miss_of_the_largest_scale_is_a_note():
    findings = found(scaled(finals(trusted=1), SIZES == 1e9, 1.03))
    assert findings["held_out_near_miss"].level == "note"


def test_two_rungs_are_neither_declared_on_trend_nor_tested():
    assert {"too_few_rungs", "too_few_scales"} <= found(finals()[:2]).keys()


def test_a_diverged_run_is_named_with_the_place():
    findings = found(scaled(LADDER, (LADDER["run"] == "d1024") & (PROGRESS > 0.52), 0.6 + PROGRESS))
    assert problems(findings) == ["diverged"]
    assert "d1024 at 55%" in findings["diverged"].text


@pytest.mark.parametrize("row", LAST_ROWS[1:])
def test_a_spike_on_a_last_row_is_a_problem(row):
    findings = found(scaled(LADDER, LADDER.index == row, 1.05))
    assert (problems(findings), findings["spike_at_end"].values["rung"]) == (
        ["spike_at_end"],
        LADDER["run"][row],
    )


def test_a_spike_that_passed_is_a_note():
    findings = found(
        scaled(LADDER, (LADDER["run"] == "d2048") & np.isclose(PROGRESS, 0.7, atol=0.01), 1.05)
    )
    assert (problems(findings), findings["spike_passed"].values["rung"]) == ([], "d2048")


def test_no_mid_run_spike_moves_the_hero_by_half_a_percent(marin_forecast):
    """At the posterior's mode, which leaves no sampling error."""

    def final_loss(table):
        model = quick_fit(table).main.model
        return Refit(model).final(largest_end(marin_forecast.hero))["median"]

    rows = LADDER.index.drop([*FIRST_ROWS, *LAST_ROWS])[::9]
    moved = [final_loss(scaled(LADDER, LADDER.index == row, 1.05)) for row in rows]
    assert moved == pytest.approx([final_loss(LADDER)] * len(rows), rel=0.005)


@pytest.mark.parametrize(
    ("check", "table", "priors"),
    [
        (
            "last_losses",
            finals(usual_law(MANY) * (1 + 0.03 * (-1) ** np.arange(16)), MANY),
            {"run_scale": 1},
        ),
        ("trend", finals(), {"alpha": 0.05, "beta": 0.05, "floor_share": 0.5, "law_scale": 0.3}),
        ("coverage", finals(sizes=MANY), {"amplitude": 1.5, "law_scale": 0.3, "run_scale": 1}),
        (
            "shape",
            scaled(LADDER, LADDER["run"] == "d1536", 1 + 0.3 * (1 - PROGRESS) ** 2),
            {"run_scale": 0.5},
        ),
    ],
)
def test_each_statistic_of_the_predictive_check_can_fail(check, table, priors):
    findings = found(table.assign(trusted=1), priors=priors)
    assert findings["predictive_misfit"].values[check] > 3


def test_a_zigzag_cannot_hide_in_the_fitted_scatter():
    findings = found(finals(usual_law(MANY) * (1 + 0.025 * (-1) ** np.arange(16)), MANY))
    assert findings["prior_conflict"].values["run_scale"] > 3


def test_a_prior_that_the_ladder_contradicts_is_named():
    findings = found(finals(sizes=MANY), priors={"amplitude": (1.5, 2.0), "law_scale": 0.3})
    assert findings["prior_conflict"].values["amplitude"] < -3


@pytest.mark.parametrize(
    ("name", "truth"), [("epoch-constants", 2.131), ("high-floor", 2.405), ("zero-floor", 1.303)]
)
def test_an_unusual_ladder_is_followed_or_its_own_answer_is_given(name, truth):
    forecast = bf.forecast(quick_fit(INPUTS / f"{name}.csv"), **SMALL_HERO)
    final = forecast.final.iloc[0]
    if not final["lower_90"] < truth < final["upper_90"]:
        (finding,) = (each for each in forecast.findings if each.code == "priors_overrule")
        assert abs(finding.values["median"] - truth) < 0.35 * abs(final["median"] - truth)
        assert finding.text in repr(forecast)


def test_priors_that_overrule_the_ladder_are_told_so():
    """The ladder's floor is 0.9 of its lowest loss, and classic's priors have no heavy tails."""
    forecast = bf.forecast(quick_fit(INPUTS / "high-floor.csv", "classic"), **SMALL_HERO)
    (finding,) = (each for each in forecast.findings if each.code == "priors_overrule")
    assert finding.values["median"] == pytest.approx(2.405, abs=0.08)


def test_unused_columns_of_ladder_and_plan_are_named_unless_the_law_reads_them():
    def law(p, x, xp):
        return p.level * xp.exp(-0.05 * (x.log_size + x.log_tokens)) * x.layers**0.001

    bf.register_law("by-layers", law, parameters={"level": "positive"})
    fit = quick_fit(
        finals(layers=np.arange(4, 9), heads=4),
        bf.load_model().with_law("by-layers", {"level": (0.8, 1.2)}),
    )
    plan = pd.DataFrame([{"run": "big", **SMALL_HERO, "layers": 20, "vocabulary": 128_000}])
    (finding,) = (each for each in bf.forecast(fit, plan).findings if each.code == "unused_columns")
    assert finding.values == {"heads": "ladder", "vocabulary": "plan"}


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ({"batch_tokens": "46M"}, []),
        ({"batch_tokens": "400M"}, ["unlike_batch"]),
        ({"params": "535B"}, ["beyond_backtests", "unlike_ratio"]),
        ({"schedule": "cosine"}, ["unlike_schedule"]),
        ({"peak_lr": 1e-3}, ["unused_columns"]),
    ],
)
def test_a_hero_unlike_the_ladder_is_warned_of(marin_fit, change, codes):
    hero, _ = resolve_hero(marin_fit.ladder, None, None, HERO | change)
    assert [note.code for note in hero_warnings(marin_fit.ladder, hero)] == codes


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ({"peak_lr": 2e-3, "total_flops": 2e22}, []),
        ({"peak_lr": 1e-4}, ["unlike_peak_lr"]),
        ({"total_flops": 6e22}, ["flops_unlike_6nd"]),
    ],
)
def test_a_heros_odd_learning_rate_or_flops_are_warned_of(change, codes):
    ladder = bf.read_ladder(finals(peak_lr=1e-3))
    hero, _ = resolve_hero(ladder, None, None, SMALL_HERO | change)
    assert [note.code for note in hero_warnings(ladder, hero)] == codes


def test_a_forecast_leaves_the_trivia_to_a_diagnosis(marin_fit):
    assert [note.code for note in ladder_assumptions(marin_fit)] == ["unfinished"]
    assert "checkpoints_thinned" in [
        note.code for note in ladder_assumptions(marin_fit, everything=True)
    ]


def test_a_bad_sampler_is_a_problem():
    assert quick_findings(bf.fit(LADDER, draws=20))[0].code == "sampler_failed"


def test_the_checks_need_no_heavy_library(marin_folder):
    what_if = "bf.forecast(bf.load(sys.argv[1]), total_tokens='20T').findings"
    script = f"import sys, bayes_forecast as bf; {what_if}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, marin_folder], capture_output=True, text=True, check=True
    )
    assert "bayes_forecast.checks.refits" in loaded.stdout
    assert not {"arviz", "arviz_stats", "pymc", "scipy.stats"} & set(loaded.stdout.split())
