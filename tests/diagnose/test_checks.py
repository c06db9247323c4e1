"""The checks that go with every forecast: each passes a sound ladder, and fails on one made wrong in its way."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.checks import hero_warnings, ladder_assumptions, quick_findings
from bayes_forecast.checks.predictive import predictive_checks
from bayes_forecast.checks.refits import held_out
from bayes_forecast.forecasting import resolve_hero
from bayes_forecast.inference.laplace import fit_laplace
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.features import points_of
from bayes_forecast.model.predictive import Predictive
from tests.diagnose.faults import (
    HERO,
    LADDER,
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

FIRST_ROWS, LAST_ROWS = LADDER.groupby("run").head(1).index, LADDER.groupby("run").tail(1).index
MANY = np.geomspace(5e7, 1e9, 16)


def at_levels(levels):
    """Marin's curves, moved to end at these losses."""
    ends = LADDER.groupby("run", sort=False)["loss"].last()
    return LADDER.assign(loss=LADDER["loss"] * LADDER["run"].map(levels(ends.to_numpy()) / ends))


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


@pytest.mark.parametrize(
    ("table", "code"),
    [
        (finals(2.6 * (SIZES / 1e9) ** 0.02), "loss_rises"),
        (at_levels(lambda ends: ends[::-1]), "loss_rises"),
        (at_levels(lambda ends: np.full(4, 2.7)), "loss_flat"),
    ],
)
def test_a_ladder_that_does_not_gain_from_scale_has_that_one_problem(table, code):
    assert problems(found(table)) == [code]


def test_the_largest_scale_is_forecast_without_a_look_at_it():
    honest, moved = (
        quick_fit(scaled(LADDER, LADDER["run"] == "d2048", factor)) for factor in (1, 0.9)
    )
    before, after = (held_out(fit.ladder, fit.main)[1] for fit in (honest, moved))
    pd.testing.assert_series_equal(before["median"], after["median"])
    assert (before["sigmas"].abs().iloc[-1] < 2, after["sigmas"].iloc[-1] < -5) == (True, True)


def test_the_held_out_forecast_is_that_of_a_sampled_fit():
    table, fit = finals(), quick_fit(finals())
    quick = held_out(fit.ladder, fit.main)[1].iloc[0]
    sampled = bf.forecast(bf.fit(table[:-1]), params=1e9, total_tokens=2e10).final.iloc[0]
    for name in ("median", "lower_90", "upper_90"):
        assert quick[name] == pytest.approx(
            sampled[name], abs=0.15 * (sampled["upper_90"] - sampled["lower_90"])
        )


def test_a_largest_rung_that_is_3_percent_off_is_a_miss_with_the_forecast_without_it():
    findings = found(scaled(finals(), SIZES == 1e9, 1.03), SMALL_HERO)
    finding = findings[problems(findings)[0]]
    assert "r4" in finding.text
    assert finding.values["median"] == pytest.approx(usual_law(1e10), rel=0.01)


def test_a_largest_scale_that_misses_together_is_a_problem_and_a_slight_miss_a_note():
    sizes = np.repeat(SIZES, [1, 1, 1, 1, 4]) * [1, 1, 1, 1, 1, 1.03, 1.06, 1.09]
    findings = found(scaled(finals(sizes=sizes), sizes >= 1e9, 1.035))
    assert problems(findings) == ["held_out_miss"]
    assert findings["held_out_miss"].values["miss_percent"] == pytest.approx(3.5, abs=0.5)
    assert found(scaled(finals(), SIZES == 1e9, 1.016))["held_out_near_miss"].level == "note"


def test_two_rungs_are_neither_declared_on_trend_nor_tested():
    assert {"too_few_rungs", "too_few_scales"} <= found(finals()[:2]).keys()


@pytest.mark.parametrize(
    ("run", "factor", "cause"),
    [
        ("d768", 1.12, "too_small"),
        ("d1536", 1.05, "training"),
        ("d1024", 0.94, "counts"),
        ("d1024", 8, "other_scale"),
    ],
)
def test_an_off_trend_rung_is_named_and_its_neighbours_are_not(run, factor, cause):
    table = scaled(LADDER, LADDER["run"] == run, factor)
    findings = found(table)
    assert problems(findings) == ["off_trend"]
    assert findings["off_trend"].values == {
        "rung": run,
        "cause": cause,
        "factor": pytest.approx(factor, rel=0.02),
    }
    assert f"exclude=['{run}']" in findings["off_trend"].remedy


def test_a_halved_rung_leads_with_the_forecast_without_it():
    with pytest.warns(bf.ForecastWarning):
        forecast = bf.forecast(quick_fit(scaled(finals(), SIZES == 1e9, 0.5)), **SMALL_HERO)
    first = forecast.findings[0]
    assert (first.level, first.values["rung"], first.values["cause"]) == (
        "problem",
        "r4",
        "other_scale",
    )
    assert (
        first.values["lower_90"]
        < usual_law(1e10)
        < first.values["upper_90"]
        < 1.1 * usual_law(1e10)
    )
    assert first.text in repr(forecast).splitlines()[0]


def test_a_rung_whose_tokens_alone_are_odd_is_told_so():
    table = finals(total_tokens=20 * SIZES * np.where(SIZES == 2e8, 64, 1))
    finding = found(scaled(table, SIZES == 2e8, 1.05))["off_trend"]
    assert (finding.values["rung"], finding.values["cause"]) == ("r2", "counts")


def test_a_failed_small_rung_among_many_is_named_though_it_has_little_weight():
    finding = found(scaled(finals(sizes=MANY), MANY[5] == MANY, 1.25))["off_trend"]
    assert (finding.level, finding.values["rung"]) == ("note", "r5")


def test_the_worst_rungs_come_first_and_a_cut_list_says_so():
    sizes, factors = np.geomspace(5e7, 1e9, 60), np.ones(60)
    factors[[10, 15, 20, 25, 30, 35, 40]] = 1.5, 1.8, 1.6, 3, 1.55, 1.7, 2
    finding = found(finals(usual_law(sizes) * factors, sizes))["off_trend"]
    assert re.findall(r"r\d+|\d+ more", finding.text) == [
        "r25",
        "r40",
        "r15",
        "r35",
        "r20",
        "2 more",
    ]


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
        model = screened_model(bf.load_model(), bf.read_ladder(table))
        end = points_of(model.data.scaling, marin_forecast.hero)[[-1]]
        return np.exp(
            Predictive(model, model.prior.values(fit_laplace(model).mode[None]), end).mean.item()
        )

    rows = LADDER.index.drop([*FIRST_ROWS, *LAST_ROWS])[::4]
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
    member = quick_fit(table, priors=priors).main
    assert predictive_checks(member).set_index("check")["sigmas"][check] > 3
    assert check in found(table, priors=priors)["predictive_misfit"].values


def test_a_zigzag_cannot_hide_in_the_fitted_scatter():
    findings = found(finals(usual_law(MANY) * (1 + 0.04 * (-1) ** np.arange(16)), MANY))
    assert problems(findings)
    assert findings["prior_conflict"].values["run_scale"] > 3


def test_shuffled_levels_are_a_problem():
    table = simulated_ladder(ratios=(10, 20, 40, 80), checkpoints=6)
    ends = table.groupby("run")["loss"].last()
    moved = np.random.default_rng(0).permutation(ends) / ends
    assert problems(found(table.assign(loss=table["loss"] * table["run"].map(moved))))


def test_a_prior_that_the_ladder_contradicts_is_named():
    findings = found(finals(sizes=MANY), priors={"amplitude": (1.5, 2.0), "law_scale": 0.3})
    assert findings["prior_conflict"].values["amplitude"] < -3


@pytest.mark.parametrize(("floor", "exponent"), [(1.82, 0.355), (2.35, 0.61), (0.0, 0.3)])
def test_where_the_priors_overrule_the_ladder_its_own_answer_is_given(floor, exponent):
    forecast = bf.forecast(quick_fit(finals(usual_law(SIZES, floor, exponent))), **SMALL_HERO)
    (finding,) = (each for each in forecast.findings if each.code == "priors_overrule")
    truth = usual_law(1e10, floor, exponent)
    assert abs(finding.values["median"] - truth) < 0.35 * abs(
        forecast.final["median"].item() - truth
    )
    assert finding.text in repr(forecast)


def test_flops_of_another_convention_name_their_rungs():
    findings = found(finals(total_flops=120 * SIZES**2 / np.where(SIZES >= 5e8, 3, 1)))
    assert problems(findings) == ["flops_mismatch"]
    assert findings["flops_mismatch"].values == pytest.approx({"r3": 1 / 3, "r4": 1 / 3})
    assert problems(found(finals(total_flops=120 * SIZES**2 * (1 + 8e7 / SIZES)))) == []


def test_flops_per_sequence_blame_the_column_and_not_the_hero():
    forecast = bf.forecast(quick_fit(finals(total_flops=1024 * SIZES)), **SMALL_HERO)
    assert [each.code for each in forecast.findings if each.level == "problem"] == [
        "flops_not_total"
    ]
    assert forecast.warnings == ()


@pytest.mark.parametrize(
    ("columns", "hero", "code"),
    [
        ({"total_tokens": 20 * SIZES / 2048}, SMALL_HERO, "tokens_implausible"),
        ({}, {"params": "10B", "total_tokens": "200M"}, "hero_units_mismatch"),
        (
            {"total_flops": 40 * SIZES**2},
            SMALL_HERO | {"total_flops": 1.2e22},
            "hero_flops_mismatch",
        ),
        ({}, {"total_flops": 1e26}, "out_of_reach"),
    ],
)
def test_counts_in_another_unit_are_a_problem(columns, hero, code):
    assert problems(found(finals(**columns), hero))[0] == code


def test_steps_and_tokens_that_contradict_the_batch_name_the_run_but_a_ramp_does_not():
    steps = LADDER["tokens"] / LADDER["batch_tokens"]
    findings = found(LADDER.assign(step=(steps * np.where(LADDER["run"] == "d1024", 4, 1)).round()))
    assert findings["batch_mismatch"].values == pytest.approx({"d1024": 0.25}, rel=0.01)
    assert (
        problems(
            found(
                LADDER.assign(
                    step=(steps + 3 * steps.groupby(LADDER["run"]).transform("min")).round()
                )
            )
        )
        == []
    )


def test_a_column_that_splits_the_rungs_is_named_and_a_problem_if_the_groups_differ():
    new = np.arange(16) % 2 == 1
    table = finals(sizes=MANY, dataset=np.where(new, "web", "books"), layers=np.arange(16))
    alike, apart = found(table), found(scaled(table, new, 0.97))
    assert (alike["splits_rungs"].level, alike["splits_rungs"].values["column"]) == (
        "note",
        "dataset",
    )
    assert problems(apart) == ["splits_rungs"]
    assert abs(apart["splits_rungs"].values["gap_percent"]) == pytest.approx(3, abs=0.3)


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
        ({"params": 23, "total_tokens": 18_000}, ["hero_too_small"]),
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


@pytest.mark.parametrize(
    ("metric", "codes"), [("eval/mmlu/bpb", ["task_loss"]), ("eval/c4/loss", [])]
)
def test_a_tasks_own_loss_is_warned_of(metric, codes):
    ladder = bf.read_ladder(finals().rename(columns={"loss": metric}), metric=metric)
    assert [
        note.code for note in hero_warnings(ladder, resolve_hero(ladder, None, None, SMALL_HERO)[0])
    ] == codes


def test_a_forecast_leaves_the_trivia_to_a_diagnosis(marin_fit):
    assert [note.code for note in ladder_assumptions(marin_fit)] == ["unfinished"]
    assert "checkpoints_thinned" in [
        note.code for note in ladder_assumptions(marin_fit, everything=True)
    ]


def test_a_bad_sampler_is_a_problem():
    assert quick_findings(bf.fit(LADDER, draws=20))[0].code == "sampler_failed"


def test_the_checks_need_no_heavy_library(marin_folder):
    script = "import sys, bayes_forecast as bf; bf.forecast(bf.load(sys.argv[1])).findings; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, marin_folder], capture_output=True, text=True, check=True
    )
    assert "bayes_forecast.checks.refits" in loaded.stdout
    assert not {"arviz", "arviz_stats", "pymc", "scipy.stats"} & set(loaded.stdout.split())
