import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation.calibration import emulate
from bayes_forecast.evaluation.cases import read_cases
from bayes_forecast.evaluation.hyperpriors import (
    SIZES,
    Emulator,
    constants_of,
    learn,
    moved,
    quick_forecast,
)
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.model.variants import FOLDER
from tests.ladders import simulated_ladder

START = bf.load_model()


def write_case(folder, factor=1.0, seed=0):
    """The hero ends at `factor` times its law."""
    folder.mkdir()
    simulated_ladder(ratios=(10, 40), checkpoints=1, seed=seed).to_csv(
        folder / "ladder.csv", index=False
    )
    hero = simulated_ladder([2e10], checkpoints=1, seed=seed)
    hero.assign(loss=hero["loss"] * factor).to_csv(folder / "hero.csv", index=False)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    write_case(folder := tmp_path_factory.mktemp("cases") / "one")
    return Emulator.of(START, read_cases(folder)[0])


def like(emulator, misses, names=None):
    """Cases whose heroes end this far, in log loss, from the start's median."""
    return [
        replace(
            emulator,
            case=replace(emulator.case, name=name, outcomes=np.exp(emulator.at_start[0] + miss)),
        )
        for name, miss in zip(names or map(str, range(len(misses))), misses, strict=True)
    ]


def change(emulator, steps):
    """Of the median log loss, and of the log of its spread, by a real fit."""
    data = select_training_data(emulator.case.ladder)
    forecast = quick_forecast(
        LadderModel(moved(START, steps), data), points_of(data.scaling, emulator.case.hero)
    )
    return (forecast - emulator.at_start)[[0, 2], -1]


def test_many_families_move_the_forecast_to_their_heroes_and_one_only_a_little(emulator):
    spread = np.linspace(-0.03, 0, 30)
    one, many = (
        change(emulator, learn(like(emulator, misses)))[0] for misses in ([-0.015], spread)
    )
    assert -0.005 < one < 0
    assert many == pytest.approx(-0.015, abs=0.004)


def test_even_a_wild_case_moves_no_constant_far(emulator):
    assert np.abs(learn(like(emulator, [0.5]))).max() < 1.5


@pytest.mark.parametrize(("half_widths", "least", "most"), [(2, 0.4, 2), (0.05, -2, -0.3)])
def test_the_spread_follows_the_misses(emulator, half_widths, least, most):
    miss = half_widths * np.exp(emulator.at_start[2, -1])  # of the start's 90% interval
    assert least < change(emulator, learn(like(emulator, [miss, -miss] * 15)))[1] < most


def test_a_family_counts_once_however_many_cases_it_has(emulator):
    one, many = (
        like(emulator, [0.02], ["a"]),
        like(emulator, [0.02] * 5, [f"a-{n}" for n in range(5)]),
    )
    np.testing.assert_allclose(learn(one), learn(many), atol=1e-4)


def test_a_left_out_familys_outcome_plays_no_part(emulator):
    first, second = (like(emulator, [0.02, miss], "ab") for miss in (0.03, -0.03))
    np.testing.assert_array_equal(learn(first, "b"), learn(second, "b"))
    assert np.abs(learn(first) - learn(second)).max() > 0.1


def test_every_cut_of_a_ladder_teaches(emulator):
    whole, _, next_size = cuts = emulate(START, [emulator.case])
    assert [each.cut for each in cuts] == ["all", "far", "next"]
    assert len(next_size.case.ladder.plans) == len(whole.case.ladder.plans) - 2
    missed = replace(
        next_size, case=replace(next_size.case, outcomes=next_size.case.outcomes * 1.02)
    )
    assert np.abs(learn([whole, missed]) - learn([whole, next_size])).max() > 0.05


def test_what_the_user_pinned_stays():
    pinned = START.with_priors({"coupling": 1.0}, floor=1.5)
    names = {name for constant in constants_of(pinned) for name in constant.names}
    assert names == {"alpha", "beta", "surprise", *SIZES}


def test_the_default_differs_from_its_starting_point_only_in_what_is_learnt():
    start = bf.load_model(FOLDER / "start" / "default.toml")
    learnt = {name for constant in constants_of(start) for name in constant.names}
    differing = {name for name, prior in START.priors.items() if prior != start.priors[name]}
    differing |= {name for name, value in START.errors if value != getattr(start.errors, name)}
    assert differing
    assert differing <= learnt


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "cases").mkdir()
    for seed, name in enumerate(["a-1", "a-2", "b"]):
        write_case(tmp_path / "cases" / name, 0.98, seed)
    return tmp_path / "cases"


def test_the_command_writes_a_variant_file_and_keeps_an_earlier_one(cases, cli, tmp_path):
    status, out, _ = cli("calibrate", cases, "--out", tmp_path / "mine.toml", "--json")
    answer, mine = json.loads(out), bf.load_model(tmp_path / "mine.toml")
    assert status == 0
    assert json.loads(mine.model_dump_json(exclude_none=True)) == answer["variant"] | {
        "name": "mine"
    }
    assert mine.priors["floor_share"].range[0] < START.priors["floor_share"].range[0]
    assert [row["family"] for row in answer["left_out"]["families"]] == ["a", "b"]
    assert cli("calibrate", cases, "--out", tmp_path / "mine.toml")[0] == 2
    assert bf.load_model(tmp_path / "mine.toml") == mine


def test_one_case_is_scored_as_the_start_scores_it_and_saved(cases, tmp_path):
    result = bf.calibrate(cases / "b")
    assert "one_family" in [note.code for note in result.assumptions]
    assert (
        result.left_out.overall["score"].item() == bf.backtest(cases / "b").overall["score"].item()
    )
    bf.save(result, tmp_path / "out")
    assert bf.load_model(tmp_path / "out" / "variant.toml").priors == result.variant.priors
    with pytest.raises(bf.InputError) as raised:
        bf.save(result, tmp_path / "mine.toml")
    assert raised.value.code == "not_a_folder"


def test_heroes_that_stay_far_off_are_a_problem_and_a_warning(tmp_path):
    for n in range(5):
        write_case(tmp_path / f"c{n}", 1.15 if n else 0.7)
    with pytest.warns(bf.ForecastWarning) as caught:
        result = bf.calibrate(tmp_path)
    assert [each.message.code for each in caught] == ["low_coverage"]
    assert "far_from_start" in [note.code for note in result.warnings]


@pytest.mark.parametrize("code", ["unsuitable_model", "no_outcomes"])
def test_cases_that_teach_nothing_are_refused(cases, code):
    if code == "no_outcomes":
        hero = pd.read_csv(cases / "b" / "hero.csv")
        hero.assign(tokens=hero["tokens"] / 100).to_csv(cases / "b" / "hero.csv", index=False)
    with pytest.raises(bf.InputError) as raised:
        bf.calibrate(cases / "b", model="annealing" if code == "unsuitable_model" else "default")
    assert raised.value.code == code


@pytest.mark.parametrize("plan", [{}, {"epochs": 4}, {"total_params": "40B"}])
def test_the_quick_forecast_is_as_wide_as_a_drawn_one_with_terms_that_no_rung_informs(plan):
    table = simulated_ladder(ratios=(4, 20, 100), checkpoints=1)
    fit = laplace_fit(bf.load_model(), bf.read_ladder(table.assign(total_params=table["params"])))
    drawn, posterior = bf.forecast(fit, params="10B", total_tokens="200B", **plan), fit.main
    log_spread = quick_forecast(posterior.model, posterior.points(drawn.hero)[-1:])[2, 0]
    width = np.log(drawn.final["upper_90"] / drawn.final["lower_90"]).item()
    assert 2 * np.exp(log_spread) == pytest.approx(width, rel=0.25)
