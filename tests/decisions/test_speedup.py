import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.decisions.joint_fit import joint_model, weighted_models
from bayes_forecast.decisions.recipes import merge, read_recipes, recipe_names
from bayes_forecast.model.joint import Similarity
from bayes_forecast.model.variants import joint_prior
from bayes_forecast.notes import problems
from tests.decisions.conftest import codes, refusal
from tests.decisions.pairs import many_recipes, trials
from tests.ladders import MARIN, simulated_ladder, true_loss


def recipe(speedup, seed=0, **design):
    """The true law, on that many times the compute."""
    table = simulated_ladder(**{"checkpoints": 1, **design})
    loss = true_loss(table["params"] * speedup**0.5, table["tokens"] * speedup**0.5)
    return table.assign(
        loss=loss * np.exp(0.001 * np.random.default_rng(seed).standard_normal(len(table)))
    )


def test_each_ladder_keeps_its_prior_and_they_are_tied_as_documented():
    ladders = {name: bf.read_ladder(recipe(1)) for name in "abc"}
    model = joint_model(bf.load_model(), ladders, merge(ladders))
    single, joint = joint_prior(model.variant, model.data.scaling.lowest_loss), model.prior
    covariance = pd.DataFrame(joint.factor @ joint.factor.T, list(joint.kinds), list(joint.kinds))
    own = [f"{name}[2]" if name in model.law.parameters else name for name in single.kinds]
    assert np.allclose(covariance.loc[own, own], single.factor @ single.factor.T)
    assert joint.tails["alpha[2]"] == single.tails["alpha"] > 0
    for name, expected in {
        "floor_share": 1,
        "alpha": Similarity().parameters,
        "amplitude": 0,
    }.items():
        across, within = covariance.loc[f"{name}[0]", [f"{name}[1]", f"{name}[0]"]]
        assert across / within == pytest.approx(expected, abs=1e-9)


def test_every_pair_of_three_recipes_gets_its_true_speedup():
    result = bf.speedup(
        {"old": recipe(1), "fast": recipe(1.5, 1), "slow": recipe(0.8, 2)}, total_flops="1e22"
    )
    truth = [1.5, 0.8, 0.8 / 1.5] * 2
    table = result.table
    assert list(table["scale"]) == ["ladder"] * 3 + ["hero"] * 3
    assert ((table["lower_90"] < truth) & (table["upper_90"] > truth)).all()
    assert np.allclose(table["median"][:3], truth[:3], rtol=0.04)
    assert list(table["probability_better"][:3].round(2)) == [1, 0, 0]
    width = (table["upper_90"] / table["lower_90"]).to_numpy()
    assert (width[3:] > width[:3]).all()
    assert np.allclose(result.draws["speedup"].median("draw"), table["median"])
    assert result.ranking[["rank", "recipe"]].to_numpy().tolist()[0] == [1, "fast"]
    assert f"{table['median'][0]:.2f}x" in repr(result).splitlines()[0]
    assert result.to_dict()["sampler_ok"] and not result.warnings


def test_a_ladder_that_the_joint_law_cannot_follow_is_a_problem():
    zigzag = recipe(1, 1, ratios=(10, 40))
    zigzag["loss"] *= 1 + 0.06 * np.array([1, -1, -1, 1, 1, -1, -1, 1])
    with pytest.warns(bf.ForecastWarning):
        result = bf.speedup({"old": recipe(1, ratios=(10, 40)), "new": zigzag})
    assert "joint_misfit" in [finding.code for finding in problems(result.findings)]


SIZES = np.array([3e7, 6e7, 1.2e8, 2.4e8, 4.8e8, 1e9])
BASELINE = [4.2923, 3.8029, 3.3946, 3.0703, 2.8118, 2.5915]
FADING = [4.0326, 3.6431, 3.3066, 3.0218, 2.7876, 2.5787]
FAR_HERO = {"params": "70B", "total_tokens": "1.4T"}


def test_two_recipes_show_a_gain_that_fades_and_never_reverses():
    rungs = pd.DataFrame({"run": list("abcdef"), "params": SIZES, "total_tokens": 20 * SIZES})
    result = bf.speedup([rungs.assign(loss=BASELINE), rungs.assign(loss=FADING)], **FAR_HERO)
    ladder, hero = result.table.itertuples()
    assert ladder.median == pytest.approx(1.33, abs=0.05)
    assert hero.median == pytest.approx(1, abs=0.12) and 0.4 < hero.probability_better < 0.75
    assert "gains_fade" in codes(result.assumptions)


@pytest.mark.parametrize(
    ("speedups", "lowest", "highest"), [(1.3, 1.12, 1.5), (np.linspace(1.1, 1.6, 6), 1.6, 3.5)]
)
def test_a_steady_or_growing_gain_is_not_taken_to_fade(unsampled, speedups, lowest, highest):
    result = bf.speedup([recipe(1, sizes=SIZES), recipe(speedups, 1, sizes=SIZES)], **FAR_HERO)
    assert lowest < result.table["median"].iloc[1] < highest
    assert "gains_fade" not in codes(result.assumptions)


def test_an_unfinished_ladder_is_compared_at_its_end():
    new = recipe(1.3, 1, checkpoints=10)
    result = bf.speedup(
        [recipe(1, checkpoints=10), new[new["tokens"] < 0.65 * new["total_tokens"]]], draws=300
    )
    (row,) = result.table.itertuples()
    assert row.lower_90 < 1.3 < row.upper_90 and row.probability_better > 0.95
    assert "no_hero" in codes(result.assumptions)


def test_a_recipe_pays_for_its_own_flops(unsampled):
    old = recipe(1).eval("total_flops = 6 * params * total_tokens")
    dear = old.assign(total_flops=1.25 * old["total_flops"])
    table = bf.speedup([old, dear], params="10B", total_tokens="200B", draws=300).table
    assert np.allclose(table["median"], 0.8, rtol=0.04)
    assert table["total_flops"].iloc[1] == pytest.approx(1.25 * 6 * 1e10 * 2e11)
    assert "flops_differ" in codes(bf.speedup([recipe(1), dear], draws=20).warnings)


def test_intervals_hold_the_truth_and_beat_two_separate_fits():
    found = trials(1.2, 6, separately=1, draws=100)
    # Of six trials at 90%, fewer than two hold it about once in 20,000.
    assert (found.groupby("scale")["covered"].sum() >= 2).all()
    assert (found["width"] < 0.7 * found["separate_width"])[:2].all()


def test_one_table_of_many_recipes_is_ranked_and_twins_are_tied(cli, tmp_path):
    table = many_recipes([1, 2, 2, 1.4, 0.7], noise=0).rename(columns={"recipe": "optimizer"})
    table.to_csv(tmp_path / "runs.csv", index=False)
    words = [
        "--by",
        "optimizer",
        "--baseline",
        "r04",
        "--total-flops",
        "1e21",
        "--out",
        tmp_path,
        "--json",
    ]
    answer = json.loads(cli("speedup", tmp_path / "runs.csv", *words)[1])
    ranking = pd.read_csv(tmp_path / "speedup_ranking.csv").set_index("recipe")
    assert ranking["rank"].to_dict() == {"r01": 1, "r02": 1, "r03": 3, "r00": 4, "r04": 5}
    assert ranking["probability_best"].tolist() == pytest.approx([0.5, 0.5, 0, 0, 0], abs=0.08)
    size = (1e21 / 6 / 30) ** 0.5
    assert (
        ranking.at["r00", "lower_90"] < true_loss(size, 30 * size) < ranking.at["r00", "upper_90"]
    )
    assert (answer["speedups"][0]["baseline"], len(answer["speedups"]), answer["sampler_ok"]) == (
        "r04",
        20,
        True,
    )


@pytest.mark.parametrize("fade", [0.0, 0.8])
def test_many_recipes_show_whether_their_gains_fade(fade):
    table = many_recipes([1] * 8, noise=3e-4)
    gain = np.repeat(np.linspace(-0.01, 0.01, 8), 9) * (table["tokens"] / 9e9) ** -fade
    ladders = read_recipes(table.assign(loss=table["loss"] * np.exp(gain)))
    (model, _), *_ = weighted_models(joint_model(bf.load_model(), ladders, merge(ladders)))
    assert model.similarity.fade == pytest.approx(fade, abs=0.25)


def test_recipes_are_compared_on_a_hero_of_any_plan(unsampled):
    plan = {"params": "3B", "total_tokens": "60B", "draws": 100}
    phases = "stable until=80%; decay lr=0 mix=maths mix_effect=-1%..0%"
    plain, planned = (
        bf.speedup([recipe(1), recipe(1.5, 1)], **plan, **more).ranking.set_index("recipe")
        for more in ({}, {"unique_tokens": "2B", "total_params": "6B", "phases": phases})
    )
    assert (planned["median"] > 1.03 * plain["median"]).all()
    # No rung shows how a recipe takes to repeats, so the better one is less sure to stay ahead.
    assert (
        0.55 < planned.at["recipe 2", "probability_best"] < plain.at["recipe 2", "probability_best"]
    )


def test_a_rung_that_is_off_trend_is_named_and_left_out(unsampled):
    new = recipe(1.2, 1)
    new.loc[2, "loss"] *= 1.08
    ladders = {"old": recipe(1), "new": new}
    with pytest.warns(bf.ForecastWarning, match="new/450M-20x"):
        assert bf.speedup(ladders).table["median"].item() == pytest.approx(1.2, abs=0.04)
    result = bf.speedup(ladders, exclude=["new/450M-20x"])
    assert [len(ladder.plans) for ladder in result.ladders.values()] == [4, 3] and not problems(
        result.findings
    )


def test_losses_in_another_unit_are_not_taken_for_a_speedup(unsampled):
    old = recipe(1)
    assert "search_limit" in codes(
        bf.speedup([old, old.assign(loss=old["loss"] * 0.3)], draws=100).warnings
    )


def test_recipes_are_named_by_what_tells_them_apart():
    assert recipe_names(["x/old.csv", "x/new.csv"]) == ["old", "new"]
    assert recipe_names(["old/fit.nc", "new/fit.nc", recipe(1)]) == ["old", "new", "recipe 3"]


@pytest.mark.parametrize(
    ("ladders", "settings", "code"),
    [
        ([MARIN / "ladder.csv"], {}, "too_few_recipes"),
        (MARIN / "ladder.csv", {}, "too_few_recipes"),
        ([MARIN / "ladder.csv"] * 2, {}, "name_taken"),
        ([recipe(1), recipe(2)], {"exclude": ["nobody"]}, "unknown_run"),
        ([MARIN / "ladder.csv", recipe(2)], {"model": "annealing"}, "unsuitable_model"),
        ([recipe(1), recipe(2)], {"seed": -1}, "bad_seed"),
        ([recipe(1), recipe(2)], {"baseline": "adam"}, "unknown_recipe"),
        ([recipe(1), recipe(2)], {"by": "recipe"}, "conflicting_options"),
        (recipe(1).assign(recipe=["a", "a", "b", ""]), {}, "missing_recipe"),
        (recipe(1).assign(recipe=["a", "a", "a", "b"]), {}, "too_few_rungs"),
    ],
)
def test_bad_requests_are_refused(ladders, settings, code):
    assert refusal(bf.speedup, ladders, **settings) == code


def test_the_rungs_of_large_ladders_are_not_averaged_across_recipes():
    table = simulated_ladder(
        np.geomspace(5e7, 2e9, 25), np.geomspace(10, 300, 10), checkpoints=1, noise=0
    )
    ladders = {
        "old": bf.read_ladder(table),
        "new": bf.read_ladder(table.assign(loss=0.97 * table["loss"])),
    }
    merged = merge(ladders)
    data = joint_model(bf.load_model(), ladders, merged).data
    assert len(data.rows) < len(merged.plans)
    np.testing.assert_allclose(
        np.exp(data.log_loss), merged.checkpoints["loss"].to_numpy()[data.rows], rtol=0.002
    )
