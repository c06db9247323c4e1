import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation.comparison import usable_weights
from bayes_forecast.fitting import laplace_fit
from tests.compare.simulation import drawn_from
from tests.ladders import MARIN, simulated_ladder

LADDER, HERO = MARIN / "ladder.csv", MARIN / "hero.csv"
KEYS = (
    "metric model seed verdict models held_out final skipped "
    "findings warnings assumptions notes files fit_sha256"
)


class Quick(ThreadPoolExecutor):
    """Laplace fits in place of sampling, so that no further law is compiled."""

    jobs = 0

    def submit(self, _, call, *__):
        self.jobs += 1
        job = call.args[0]
        return super().submit(laplace_fit, job.variant, job.ladder, job.seed)


def codes(notes):
    return [getattr(note, "code", None) for note in notes]


@pytest.fixture(scope="module")
def marin():
    return bf.compare(LADDER, HERO, models=["default", "compute"])


@pytest.mark.parametrize(
    ("truth", "wrong", "design"),
    [
        ("chinchilla", "compute", {}),
        (
            "default",
            "textbook",
            {"schedules": ("constant", "linear"), "ratios": (20,), "checkpoints": 4},
        ),
    ],
)
def test_the_simulating_variant_beats_a_clearly_wrong_one(truth, wrong, design):
    comparison = bf.compare(
        drawn_from(truth, seed=0, **design), models=[wrong, truth], executor=Quick()
    )
    assert list(comparison.table["model"]) == [truth, wrong]
    assert comparison.table["weight"][0] > 0.8
    assert list(comparison.table["clearly_worse"]) == [False, True]


def test_marin_is_too_short_to_choose(marin):
    assert "ranking_open" in codes(marin.findings) and marin.verdict in repr(marin)
    assert marin.table["weight"].between(0.2, 0.8).all()
    assert marin.held_out.groupby("fold")["run"].unique().map(list).tolist() == [
        ["d1536", "d2048"],
        ["d2048"],
    ]


def test_a_held_out_score_is_that_of_a_forecast_from_the_smaller_rungs():
    table = simulated_ladder(checkpoints=1, noise=0.01)
    scored = bf.compare(table, models="default", draws=300).held_out.iloc[-1]
    expected = (
        bf.forecast(bf.fit(table[:-1]), table[-1:].drop(columns="loss")).final["median"].item()
    )
    assert scored["error"] == pytest.approx(
        100 * abs(expected / table["loss"].iloc[-1] - 1), abs=0.15
    )
    assert scored["times_largest_rung"] == pytest.approx(9)


def test_each_variants_hero_is_what_forecast_gives(marin, marin_forecast):
    final = marin.final.set_index("model")
    assert list(final.index) == [*marin.table["model"], "combination"]
    assert final.at["default", "median"] == pytest.approx(marin_forecast.final["median"].item())


def test_the_combination_is_saved_and_used_like_any_fit(marin, tmp_path):
    bf.save(marin, tmp_path)
    fit = bf.load(tmp_path)
    assert fit.weights == pytest.approx(sorted(marin.table["weight"], reverse=True))
    assert bf.forecast(fit).final["median"].item() == pytest.approx(marin.final["median"].iloc[-1])
    diagnosis = bf.diagnose(fit)
    assert diagnosis.ok
    assert set(diagnosis.parameters["model"]) == {"default", "compute"}
    assert "gamma" in diagnosis.to_datatree("compute")["posterior"]
    assert diagnosis.final["median"].item() == pytest.approx(
        marin.final["median"].iloc[-1], rel=0.002
    )


def test_variants_that_cannot_use_the_ladder_are_listed_and_the_rest_compared():
    table = simulated_ladder(checkpoints=1)
    table = table.assign(total_flops=6 * table["params"] * table["tokens"])[
        ["run", "total_flops", "loss"]
    ]
    with Quick(2) as executor:
        comparison = bf.compare(
            table, models=["chinchilla", "default", "compute"], executor=executor
        )
    assert executor.jobs == 6
    assert set(comparison.table["model"]) == {"default", "compute"}
    assert comparison.skipped["chinchilla"].code == "unsuitable_model"
    assert comparison.fit.issued is None
    assert comparison.final["times_largest_rung"].tolist() == pytest.approx([100] * 3)
    with pytest.raises(bf.InputError) as caught:
        bf.compare(table, models=["chinchilla"])
    assert caught.value.code == "nothing_fitted"


def test_a_fold_that_is_no_ladder_and_a_wrong_rung_are_not_scored():
    table = simulated_ladder(sizes=5e7 * 2.0 ** np.arange(7), checkpoints=1)
    table.loc[1, "loss"] = table.at[0, "loss"]
    table.loc[6, "loss"] /= 8
    comparison = bf.compare(table, models=["default", "compute"], executor=Quick())
    assert not comparison.skipped
    assert table.at[6, "run"] not in set(comparison.held_out["run"])
    assert comparison.held_out["fold"].min() == 2


def test_a_prior_goes_to_the_variants_that_have_it():
    comparison = bf.compare(
        LADDER, models=["default", "compute"], priors={"gamma": 0.2}, executor=Quick()
    )
    assert comparison.fits["compute"].posterior["gamma"].values == pytest.approx(0.2)
    assert "prior_unused" in codes(comparison.assumptions)


def test_held_out_forecasts_are_drawn_and_a_wild_variant_does_not_squash_them():
    wild = bf.load_model("textbook").with_priors(
        {"alpha": 0.9, "beta": 0.9, "amplitude": 2.0}, floor=2.4
    )
    comparison = bf.compare(LADDER, HERO, models=["default", wild], executor=Quick())
    curve, _, score, _ = bf.plot(comparison).axes
    rung = pd.read_csv(LADDER).query("run == 'd2048'")
    assert set(curve.lines[-1].get_ydata()) <= set(rung["loss"]) and len(curve.lines) == 3
    crps = comparison.held_out.groupby(["model", "scale"])["crps"].mean().groupby("model").max()
    assert crps["default"] < score.get_ylim()[1] < 5 * crps["default"] < crps["textbook"]


def test_variants_are_compared_on_rungs_and_heroes_with_terms():
    table = simulated_ladder(ratios=(10, 40), checkpoints=1)
    table = table.assign(
        total_params=table["params"] * ([1, 8] * 4),
        unique_tokens=table["tokens"] / ([1, 1, 6, 6] * 2),
    )
    plan = {
        "params": "5B",
        "total_tokens": "100B",
        "epochs": 4,
        "phases": "stable until=80%; decay lr=0",
    }
    comparison = bf.compare(table, models=["default", "chinchilla"], executor=Quick(), **plan)
    assert comparison.table["log_score"].notna().sum() == 2
    assert set(comparison.fit.main.model.variant.terms) == {"repeats", "sparsity"}


def test_two_rungs_give_forecasts_but_no_ranking(cli, tmp_path):
    words = ["--exclude", "d768", "--exclude", "d1024", "--model", "default", "--model", "compute"]
    status, out, err = cli("compare", LADDER, *words, "--out", tmp_path)
    assert (status, "50% default + 50% compute" in out, len(err.splitlines())) == (0, True, 1)
    assert pd.read_csv(tmp_path / "comparison.csv")["log_score"].isna().all()


@pytest.mark.parametrize(("weight", "left"), [(0.3, 0.0), (0.9, 0.9)])
def test_a_failed_sampler_loses_its_weight_only_to_variants_that_earned_it(marin, weight, left):
    fit = marin.fits["compute"]
    failed = replace(fit.main, health=replace(fit.main.health, r_hat=1.5))
    fits = marin.fits | {"compute": replace(fit, components=(failed,))}
    weights, _ = usable_weights(pd.Series({"default": 1 - weight, "compute": weight}), fits)
    assert weights.to_dict() == pytest.approx({"default": 1 - left, "compute": left})


def test_a_combination_of_bad_samplers_is_a_problem_and_their_folds_are_noted():
    with pytest.warns(bf.ForecastWarning):
        findings = bf.compare(LADDER, models=["default", "compute"], draws=20).findings
    assert "fold_sampler" in codes(findings)
    assert [each.level for each in findings if each.topic == "sampler"] == [
        "note",
        "problem",
        "problem",
    ]


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"models": []}, "no_models"),
        ({"models": ["default"] * 2}, "name_taken"),
        ({"models": ["x"]}, "unknown_model"),
        ({"priors": {"nothing": 1}}, "unknown_prior"),
    ],
)
def test_bad_models_and_priors_are_refused(settings, code):
    with pytest.raises(bf.InputError) as caught:
        bf.compare(LADDER, **settings)
    assert caught.value.code == code


def test_the_command_writes_a_report_in_which_names_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_forecast.parallel.ThreadPoolExecutor", Quick)
    name = "=$x_$<b>"
    (tmp_path / f"{name}.toml").write_text(cli("models", "compute")[1])
    words = [
        "--model",
        "default",
        "--model",
        tmp_path / f"{name}.toml",
        "--params",
        "23B",
        "--out",
        tmp_path / "out",
    ]
    result = json.loads(cli("compare", LADDER, *words, "--json")[1])
    assert list(result) == KEYS.split()
    assert list(result["models"][0]) == [
        *("model", "weight", "log_score", "crps", "error", "in_50", "in_90", "clearly_worse"),
        *("log_score_se", "log_score_diff", "log_score_diff_se", "crps_se"),
    ]
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("<b>" in page, "=$x_$&lt;b&gt;" in page, result["fit_sha256"] in page) == (
        False,
        True,
        True,
    )
    assert f"\n'{name}," in (tmp_path / "out" / "comparison.csv").read_text()
    assert "--overwrite" in cli("compare", LADDER, *words)[2]
