"""With no option, a faulty ladder gives the right forecast or is refused."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.diagnose.faults import (
    HERO,
    INPUTS,
    LADDER,
    MANY,
    SIZES,
    SMALL_HERO,
    finals,
    found,
    problems,
    quick_fit,
    refusal,
    scaled,
    usual_law,
)
from tests.ladders import simulated_ladder

pytestmark = pytest.mark.filterwarnings("ignore::bayes_forecast.ForecastWarning")

HERO_7B = {"params": "7B", "total_tokens": "140B"}
TRUTH_7B = 2.193
HERO_A = {"params": "8B", "total_tokens": "160B"}
LADDER_A = pd.read_csv(INPUTS / "ladder_a.csv")
CLEAN = pd.read_csv(INPUTS / "clean.csv")
INTERVAL = ["lower_90", "median", "upper_90"]


def forecast_of(source, hero=HERO_7B, **keywords):
    source = INPUTS / f"{source}.csv" if isinstance(source, str) else source
    return bf.forecast(quick_fit(source, **keywords), **hero)


def interval(forecast):
    return forecast.final[INTERVAL].to_numpy()[0]


def by_code(items):
    return {item.code: item for item in items}


def fitted_runs(fit):
    return set(fit.to_datatree()["observed_data"]["run"].to_numpy())


def at_levels(levels):
    """Marin's curves, moved to end at these losses."""
    ends = LADDER.groupby("run", sort=False)["loss"].last()
    return LADDER.assign(loss=LADDER["loss"] * LADDER["run"].map(levels(ends.to_numpy()) / ends))


@pytest.mark.parametrize(
    ("name", "cause"), [("rung-an-eighth", "other_scale"), ("rung-10pc-low", "counts")]
)
def test_a_wrong_largest_rung_is_named_and_does_not_set_the_headline(name, cause):
    forecast = forecast_of(name)
    low, _, high = interval(forecast)
    assert low < TRUTH_7B < high
    without = forecast_of(pd.read_csv(INPUTS / f"{name}.csv")[:-1])
    assert interval(forecast) == pytest.approx(interval(without), rel=1e-6)
    first = forecast.findings[0]
    assert (first.code, first.level) == ("off_trend", "problem")
    assert (first.values["rung"], first.values["cause"]) == ("r1000", cause)
    assert first.values["median"] == pytest.approx(forecast.final["median"].item(), rel=0.01)
    assert "r1000" in repr(forecast).splitlines()[0]


def test_the_command_and_its_files_have_the_right_forecast(cli, tmp_path):
    words = ["--params", "7B", "--total-tokens", "140B", "--out", tmp_path, "--json"]
    printed = json.loads(cli("forecast", INPUTS / "rung-an-eighth.csv", *words)[1])
    assert printed["final"][0]["median"] == pytest.approx(2.16, abs=0.04)
    written = pd.read_csv(tmp_path / "forecast.csv")["median"].iloc[-1]
    assert written == pytest.approx(printed["final"][0]["median"], rel=1e-4)
    saved = bf.load(tmp_path / "fit.nc")
    assert not saved.needs_refit
    assert fitted_runs(saved) == set(CLEAN["run"]) - {"r1000"}
    what_if = bf.forecast(saved, total_tokens="141B")
    assert what_if.final["median"].item() == pytest.approx(written, rel=0.005)
    assert what_if.findings[0].values["rung"] == "r1000"
    # The distance is from the largest rung that was used.
    for times in (printed["final"][0], bf.forecast(saved).final.iloc[0]):
        assert times["times_largest_rung"] == pytest.approx((7e9 / 480e6) ** 2)


@pytest.mark.parametrize("model", ["default", "textbook"])
def test_the_pymc_model_of_any_variant_has_no_wrong_rung(model):
    built = bf.build_model(INPUTS / "rung-an-eighth.csv", model=model)
    observed = built.rvs_to_values[built["log_loss"]].eval()
    assert sorted(np.exp(observed)) == pytest.approx(sorted(CLEAN["loss"][:-1]), rel=0.005)


def test_a_whole_curve_on_another_scale_is_left_out_and_is_no_spike():
    forecast = forecast_of("rung-loss-halved", HERO_A)
    assert forecast.final["median"].item() == pytest.approx(2.13, abs=0.06)
    assert forecast.findings[0].values["cause"] == "other_scale"
    assert "spikes" not in {finding.topic for finding in forecast.findings}


@pytest.mark.parametrize(
    ("run", "factor", "cause"),
    [
        ("d768", 1.25, "too_small"),
        ("d1536", 1.05, "training"),
        ("d1024", 0.92, "counts"),
        ("d1024", 8, "other_scale"),
    ],
)
def test_a_wrong_rung_is_named_and_its_neighbours_are_not(run, factor, cause):
    findings = found(scaled(LADDER, LADDER["run"] == run, factor))
    assert problems(findings) == ["off_trend"]
    expected = {"rung": run, "cause": cause, "factor": pytest.approx(factor, rel=0.03)}
    assert findings["off_trend"].values == expected


@pytest.mark.parametrize(
    "factors", [[1, 1, 1, 1, 0.5, 0.5], [1, 1, 1, 1, 0.85, 0.85], [1, 8, 1, 1, 1, 0.9]]
)
def test_two_wrong_rungs_do_not_hide_each_other(factors):
    fit = quick_fit(CLEAN.assign(loss=CLEAN["loss"] * factors))
    assert fitted_runs(fit) == set(CLEAN["run"][np.equal(factors, 1)])


def test_small_wrong_rungs_among_many_are_a_note_with_the_worst_first():
    sizes = np.geomspace(5e7, 1e9, 60)
    factors = np.ones(60)
    factors[[10, 15, 20, 25, 30, 35, 40]] = 1.5, 1.8, 1.6, 3, 1.55, 1.7, 2
    table = finals(usual_law(sizes) * factors, sizes)
    assert fitted_runs(quick_fit(table)) == set(table["run"][factors == 1])
    forecast = forecast_of(table)
    finding = by_code(forecast.findings)["off_trend"]
    assert (finding.level, finding.values["rung"]) == ("note", "r25")
    assert finding.text in repr(forecast)


def test_a_rung_whose_tokens_alone_are_odd_is_told_so():
    table = finals(total_tokens=20 * SIZES * np.where(SIZES == 2e8, 64, 1))
    finding = found(scaled(table, SIZES == 2e8, 1.05))["off_trend"]
    assert (finding.values["rung"], finding.values["cause"]) == ("r2", "counts")


def test_a_trusted_rung_stays():
    table = pd.read_csv(INPUTS / "rung-10pc-low.csv").assign(trusted=[0, 0, 0, 0, 0, 1])
    assert "r1000" in fitted_runs(quick_fit(table))


@pytest.mark.parametrize("name", ["epoch-constants", "high-floor", "zero-floor"])
def test_a_ladder_that_only_the_priors_contradict_keeps_every_rung(name):
    assert len(fitted_runs(quick_fit(INPUTS / f"{name}.csv"))) == 5


def test_a_pinned_floor_that_is_wrong_costs_no_rung():
    assert len(fitted_runs(quick_fit(CLEAN, floor=2.5))) == 6


@pytest.mark.parametrize("name", ["four-identical-seeds", "five-close-seeds"])
def test_copies_of_a_run_count_once(name):
    forecast = forecast_of(name, HERO_A)
    assert interval(forecast) == pytest.approx(interval(forecast_of(LADDER_A, HERO_A)), abs=0.005)
    assert "copies_left_out" in by_code(forecast.assumptions)
    assert "on_trend" in by_code(forecast.findings)


@pytest.mark.parametrize(("offset", "noise"), [(0.003, 0), (0, 0.0015), (0, 0.003)])
def test_seeds_that_share_a_level_or_a_shape_break_nothing(offset, noise):
    rng = np.random.default_rng(0)
    seeds = []
    for seed in range(-2, 3):
        errors = offset * seed + noise * rng.standard_normal(len(LADDER_A))
        seeds.append(LADDER_A.assign(seed=seed, loss=LADDER_A["loss"] * np.exp(errors)))
    forecast = forecast_of(pd.concat(seeds), HERO_A)
    assert interval(forecast) == pytest.approx(interval(forecast_of(LADDER_A, HERO_A)), abs=0.04)
    assert not [finding for finding in forecast.findings if finding.level == "problem"]


def test_runs_that_log_other_rates_are_no_copies():
    first = simulated_ladder(checkpoints=10).drop(columns="schedule").assign(lr=1e-3)
    second = first.assign(run=first["run"] + "b", lr=np.tile(np.linspace(1e-3, 9e-4, 10), 4))
    assert len(fitted_runs(quick_fit(pd.concat([first, second])))) == 8


@pytest.mark.parametrize(("name", "winner"), [("sweep", "lr2"), ("sweep-of-two", "lr1")])
def test_a_sweep_is_forecast_from_its_best_runs(name, winner):
    table = pd.read_csv(INPUTS / f"{name}.csv")
    forecast = forecast_of(table)
    best = table[table["run"].str.endswith(winner)]
    assert interval(forecast) == pytest.approx(interval(forecast_of(best)), rel=1e-6)
    assert f"r1000-{winner}" in by_code(forecast.assumptions)["best_of_sweep"]
    assert len(forecast.fit.ladder.sweep.plans) == len(table)


def test_two_data_sets_are_refused_until_the_heros_is_named(cli, tmp_path):
    ladder = INPUTS / "two-datasets.csv"
    error = refusal(ladder)
    assert (error.code, "where={'dataset': 'code'}" in str(error)) == ("splits_rungs", True)
    web = bf.read_ladder(ladder, where={"dataset": "web"})
    assert interval(forecast_of(web))[1] == pytest.approx(TRUTH_7B, rel=0.03)
    plan = tmp_path / "plan.csv"
    pd.DataFrame([{"run": "big", **HERO_7B, "dataset": "code"}]).to_csv(plan, index=False)
    printed = json.loads(cli("forecast", ladder, "--hero", plan, "--json")[1])
    assert printed["final"][0]["lower_90"] < 1.316 < printed["final"][0]["upper_90"]
    assert "rungs_chosen" in {note["code"] for note in printed["notes"]}
    assert "unused_columns" not in {finding["code"] for finding in printed["findings"]}


def test_a_backtest_forecasts_a_hero_from_the_rungs_of_its_data_set(tmp_path):
    pd.read_csv(INPUTS / "two-datasets.csv").to_csv(tmp_path / "ladder.csv", index=False)
    hero = {"run": "big", "params": 7e9, "total_tokens": 14e10, "dataset": "web", "loss": TRUTH_7B}
    pd.DataFrame([hero]).to_csv(tmp_path / "hero.csv", index=False)
    assert bf.backtest(tmp_path).checkpoints["median"].item() == pytest.approx(TRUTH_7B, rel=0.03)


@pytest.mark.parametrize("values", [("old", "new"), (32_000, 50_000)])
def test_any_column_whose_groups_stand_apart_is_refused(values):
    second = np.arange(16) % 2 == 1
    table = finals(sizes=MANY, vocabulary=np.where(second, *values))
    assert not problems(found(table))
    assert refusal(scaled(table, second, 0.96)).code == "splits_rungs"


@pytest.mark.parametrize(
    ("table", "code"),
    [
        (INPUTS / "rising-ladder.csv", "loss_rises"),
        (at_levels(lambda ends: ends[::-1]), "loss_rises"),
        (at_levels(lambda ends: np.full(4, 2.7)), "loss_flat"),
        (pd.read_csv(INPUTS / "two-datasets.csv").drop(columns="dataset"), "no_trend"),
        (CLEAN.assign(loss=CLEAN["loss"] * [1, 1, 1, 0.5, 0.5, 0.5]), "no_trend"),
        (finals(usual_law(MANY) * (1 + 0.1 * (-1) ** np.arange(16)), MANY), "no_trend"),
    ],
)
def test_a_ladder_without_a_trend_is_refused(table, code):
    assert refusal(table).code == code


def test_flops_of_another_convention_are_refused_with_their_rungs():
    error = refusal(INPUTS / "flops-mixed-convention.csv")
    assert error.code == "flops_mismatch"
    assert [run for run in LADDER_A["run"].unique() if run in str(error)] == ["r500m", "r1b"]


def test_flops_that_near_6nd_as_the_embeddings_fade_are_one_convention():
    sizes = np.geomspace(1e6, 1e9, 6)
    assert quick_fit(finals(sizes=sizes, total_flops=120 * sizes**2 * (1 + 2e7 / sizes)))


@pytest.mark.parametrize(
    ("table", "hero", "code"),
    [
        (INPUTS / "flops-per-sequence.csv", HERO_A, "flops_not_total"),
        (finals(total_tokens=20 * SIZES / 2048), SMALL_HERO, "tokens_implausible"),
        (finals(params=np.where(SIZES == 1e9, 1000, SIZES)), SMALL_HERO, "tokens_implausible"),
        (finals(), {"params": "10B", "total_tokens": "200M"}, "hero_units_mismatch"),
        (finals(total_flops=40 * SIZES**2), HERO_A | {"total_flops": 8e21}, "hero_flops_mismatch"),
        (finals(), {"total_flops": 1e27}, "out_of_reach"),
        (finals(), {"params": 23, "total_tokens": 18_000}, "hero_too_small"),
        (LADDER_A, HERO_A | {"unique_tokens": "100M"}, "too_many_epochs"),
        (LADDER_A, HERO_A | {"epochs": 200}, "too_many_epochs"),
    ],
)
def test_impossible_counts_are_refused(table, hero, code):
    assert refusal(table, hero).code == code


def test_rungs_that_repeat_their_data_vouch_for_more_epochs():
    table = finals(epochs=[120, 1, 1, 1, 1])
    assert forecast_of(table, {"params": "50M", "total_tokens": "1.5B", "epochs": 200})


def test_steps_that_contradict_the_batch_are_refused_but_a_ramp_is_not():
    steps = LADDER["tokens"] / LADDER["batch_tokens"]
    miscounted = steps * np.where(LADDER["run"] == "d1024", 4, 1)
    error = refusal(LADDER.assign(step=miscounted.round()), HERO)
    assert (error.code, "d1024" in str(error)) == ("batch_mismatch", True)
    ramped = steps + 3 * steps.groupby(LADDER["run"]).transform("min")
    assert not problems(found(LADDER.assign(step=ramped.round())))


def test_a_short_hero_after_long_rungs_is_no_slip_of_units(marin_fit):
    short = bf.forecast(marin_fit, params="500B", total_tokens="1T")
    assert short.final["lower_90"].item() < short.final["upper_90"].item() < 2.8
    with pytest.raises(bf.InputError) as caught:
        bf.forecast(marin_fit, params="23B", total_tokens="18B")
    assert caught.value.code == "hero_units_mismatch"
