import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation.comparison import usable_weights
from tests.compare.simulation import drawn_from
from tests.ladders import MARIN, simulated_ladder

LADDER, HERO = MARIN / "ladder.csv", MARIN / "hero.csv"
KEYS = "metric model seed verdict models held_out final skipped findings warnings assumptions files fit_sha256"


class Counting(ThreadPoolExecutor):
    jobs = 0

    def submit(self, *arguments):
        self.jobs += 1
        return super().submit(*arguments)


@pytest.fixture(scope="module")
def marin():
    return bf.compare(LADDER, HERO, models=["default", "compute"])


@pytest.mark.parametrize(
    ("truth", "wrong", "design"),
    [
        ("chinchilla", "compute", {}),
        ("default", "textbook", {"schedules": ("constant", "linear"), "ratios": (20,), "checkpoints": 4}),
    ],
)
def test_the_simulating_variant_beats_a_clearly_wrong_one(truth, wrong, design):
    comparison = bf.compare(drawn_from(truth, seed=0, **design), models=[wrong, truth], draws=200)
    assert list(comparison.table["model"]) == [truth, wrong]
    assert comparison.table["weight"][0] > 0.8
    assert list(comparison.table["clearly_worse"]) == [False, True]


def test_marin_is_too_short_to_choose(marin):
    assert "too short to tell the variants apart" in repr(marin)
    assert marin.table["weight"].between(0.3, 0.7).all()
    assert marin.held_out.groupby("fold")["run"].unique().map(list).tolist() == [["d1536", "d2048"], ["d2048"]]


def test_a_held_out_score_is_that_of_a_forecast_from_the_smaller_rungs():
    table = simulated_ladder(checkpoints=1, noise=0.01)
    scored = bf.compare(table, models="default", draws=300).held_out.iloc[-1]
    expected = bf.forecast(bf.fit(table[:-1]), table[-1:].drop(columns="loss")).final["median"].item()
    assert scored["error"] == pytest.approx(100 * abs(expected / table["loss"].iloc[-1] - 1), abs=0.15)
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
    assert diagnosis.final["median"].item() == pytest.approx(marin.final["median"].iloc[-1], rel=0.002)


def test_variants_that_cannot_use_the_ladder_are_listed_and_the_rest_compared():
    table = simulated_ladder(checkpoints=1)
    table = table.assign(total_flops=6 * table["params"] * table["tokens"])[["run", "total_flops", "loss"]]
    with Counting(2) as executor:
        comparison = bf.compare(table, models=["chinchilla", "default", "compute"], executor=executor)
    assert executor.jobs == 6
    assert set(comparison.table["model"]) == {"default", "compute"}
    assert "compute alone" in comparison.skipped["chinchilla"]
    assert comparison.fit.issued is None
    assert "No hero is planned" in comparison.assumptions[0]
    with pytest.raises(bf.InputError, match=r"No variant could be fitted.*compute alone"):
        bf.compare(table, models=["chinchilla"])


def test_two_rungs_give_forecasts_but_no_ranking(cli, tmp_path):
    words = ["--exclude", "d768", "--exclude", "d1024", "--model", "default", "--model", "compute"]
    status, out, _ = cli("compare", LADDER, *words, "--out", tmp_path)
    assert (status, "too short" in out, "50% default + 50% compute" in out) == (0, True, True)
    assert pd.read_csv(tmp_path / "comparison.csv")["log_score"].isna().all()


@pytest.mark.parametrize(("weight", "left"), [(0.3, 0.0), (0.9, 0.9)])
def test_a_failed_sampler_loses_its_weight_only_to_variants_that_earned_it(marin, weight, left):
    fit = marin.fits["compute"]
    failed = replace(fit.members[0], health=replace(fit.members[0].health, r_hat=1.5))
    fits = marin.fits | {"compute": replace(fit, members=(failed,))}
    weights, _ = usable_weights(pd.Series({"default": 1 - weight, "compute": weight}), fits)
    assert weights.to_dict() == pytest.approx({"default": 1 - left, "compute": left})


def test_a_combination_of_bad_samplers_is_a_problem():
    findings = bf.compare(LADDER, models=["default", "compute"], draws=20).findings
    assert [each.level for each in findings if each.topic == "sampler"] == ["note", "problem", "problem"]


@pytest.mark.parametrize(("models", "complaint"), [([], "no variant"), (["default"] * 2, "taken"), (["x"], "neither")])
def test_a_bad_list_of_models_is_refused(models, complaint):
    with pytest.raises(bf.InputError, match=complaint):
        bf.compare(LADDER, models=models)


def test_the_command_writes_a_report_in_which_names_stay_text(cli, tmp_path):
    name = "=$x_$<b>"
    (tmp_path / f"{name}.toml").write_text(cli("models", "compute")[1])
    words = ["--model", "default", "--model", tmp_path / f"{name}.toml", "--params", "23B", "--out", tmp_path / "out"]
    result = json.loads(cli("compare", LADDER, *words, "--json")[1])
    assert list(result) == KEYS.split()
    assert list(result["models"][0]) == [
        *("model", "weight", "log_score", "crps", "error", "in_50", "in_90", "clearly_worse")
    ]
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("<b>" in page, "=$x_$&lt;b&gt;" in page, result["fit_sha256"] in page) == (False, True, True)
    assert f"\n'{name}," in (tmp_path / "out" / "comparison.csv").read_text()
    assert "--overwrite" in cli("compare", LADDER, *words)[2]
