import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation import backtesting
from bayes_forecast.evaluation.cases import Case, cuts_of, read_cases, split_ladder
from bayes_forecast.evaluation.scores import FIGURES, average, score_checkpoints
from bayes_forecast.fitting import laplace_fit
from tests.ladders import MARIN, simulated_ladder

QUANTILES = ["median", "lower_50", "upper_50", "lower_90", "upper_90"]
POOLED, PER_PROGRESS = "least squares, pooled", "least squares, per progress"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(
        backtesting,
        "fit_variant",
        lambda variant, ladder, seed, _: laplace_fit(variant, ladder, seed),
    )


def write_case(folder, times=1.0, hero_name="big", hero_size=5e9, **design):
    """A ladder and a hero on the true law, whose outcomes are then multiplied by `times`."""
    folder.mkdir(parents=True)
    design = {"checkpoints": 1} | design
    simulated_ladder(**design).to_csv(folder / "ladder.csv", index=False)
    hero = simulated_ladder(sizes=(hero_size,), checkpoints=design["checkpoints"], noise=0)
    hero.assign(run=hero_name, loss=times * hero["loss"]).to_csv(folder / "hero.csv", index=False)
    return folder


def codes(notes):
    return [note.code for note in notes]


def test_the_figures_are_those_worked_out_by_hand():
    bands = dict(
        zip(
            QUANTILES, np.array([[2.1], [2.05], [2.2], [1.9], [2.4]]).repeat(2, axis=1), strict=True
        )
    )
    late, early = score_checkpoints(bands, [2.0, 2.0], [0.1, 0.09]).to_dict("records")
    pinball = (0.05 * 0.1 + 0.75 * 0.05 + 0.5 * 0.1 + 0.25 * 0.2 + 0.05 * 0.4) / 5
    expected = [5, 5, 100 * pinball, 0, 100, 25, np.nan]
    assert [late[name] for name in FIGURES] == pytest.approx(expected, nan_ok=True)
    assert [early[name] for name in FIGURES] == pytest.approx([np.nan] * 6 + [100], nan_ok=True)
    assert score_checkpoints(bands, [2.0, 2.0], relative=False)["error"][0] == pytest.approx(10)


def test_each_run_case_and_family_counts_once():
    rows = [
        ("a", "a-1", "x", 0),
        ("a", "a-1", "x", 2),
        ("a", "a-1", "y", 5),
        ("a", "a-2", "x", 7),
        ("b", "b", "x", 1),
    ]
    scores = pd.DataFrame(rows, columns=["family", "case", "run", "error"])
    assert (
        average(scores, ["family", "case", "run"])["error"].item()
        == (((1 + 5) / 2 + 7) / 2 + 1) / 2
    )


def test_a_backtest_scores_what_forecast_gives(marin_forecast):
    result = bf.backtest(MARIN)
    assert np.allclose(result.checkpoints[QUANTILES], marin_forecast.table[QUANTILES], rtol=0.01)
    late = marin_forecast.table["progress"] >= 0.1
    error = (100 * (marin_forecast.table["median"] / pd.read_csv(MARIN / "hero.csv")["loss"] - 1))[
        late
    ]
    assert result.overall[["error", "signed_error"]].iloc[0].tolist() == pytest.approx(
        [error.abs().mean(), error.mean()], abs=0.01
    )
    assert result.table["sampler_ok"].item()
    assert result.calibration["coverage"].is_monotonic_increasing


@pytest.mark.parametrize("seen", [0.0, 0.3])
def test_a_heros_outcome_never_reaches_its_forecast(quick, seen):
    table = simulated_ladder(sizes=(5e7, 1.5e8, 4.5e8, 5e9), checkpoints=10)
    hidden = (table["params"] == 5e9) & (table["tokens"] > 1.01 * seen * table["total_tokens"])
    other = table.assign(loss=table["loss"].mask(hidden, 0.8 * table["loss"]))
    first, second = (
        bf.backtest(each, hero_flops="1e21", seen=seen).checkpoints for each in (table, other)
    )
    assert len(first) == hidden.sum()
    assert first[QUANTILES].equals(second[QUANTILES])
    assert np.allclose(second["outcome"], 0.8 * first["outcome"])


def test_nor_does_it_choose_among_the_heroes_of_a_sweep(quick):
    table = simulated_ladder(sizes=(5e7, 1.5e8, 4.5e8, 5e9), checkpoints=1).assign(peak_lr=1e-3)
    worse = table.assign(run=table["run"] + "-hot", peak_lr=4e-3, loss=1.05 * table["loss"])
    sweep = pd.concat([table, worse], ignore_index=True)
    scored = bf.backtest(sweep, hero_flops=1e21).checkpoints
    assert list(scored["run"]) == ["5000M-20x", "5000M-20x-hot"]
    # The rungs show what the higher rate costs, and the heroes' own losses change nothing.
    assert scored["median"][1] / scored["median"][0] == pytest.approx(1.05, abs=0.02)
    sweep.loc[sweep["run"] == "5000M-20x-hot", "loss"] *= 0.9
    assert bf.backtest(sweep, hero_flops=1e21).checkpoints[QUANTILES].equals(scored[QUANTILES])


def test_nor_does_it_from_a_folder(quick, tmp_path):
    write_case(tmp_path / "a"), write_case(tmp_path / "b", times=1.3)
    assert all(case.hero.checkpoints["loss"].isna().all() for case in read_cases(tmp_path))
    result = bf.backtest(tmp_path, baselines=True)
    assert (result.checkpoints.groupby("model")[QUANTILES].nunique() == 1).all(axis=None)
    assert result.table.query("case == 'b'")["signed_error"].between(-26, -20).all()


def test_what_is_seen_narrows_the_rest(quick, tmp_path):
    write_case(tmp_path / "curves", checkpoints=10), write_case(tmp_path / "finals")
    before, after = bf.backtest(tmp_path / "curves"), bf.backtest(tmp_path, seen=0.5)
    assert after.table["case"].tolist() == ["curves"] and "cases_left_out" in codes(
        after.assumptions
    )
    assert after.checkpoints["progress"].min() == pytest.approx(0.6)
    assert after.overall["width_90"].item() < 0.8 * before.overall["width_90"].item()


def test_a_fork_does_not_score_rows_that_its_parent_has_shown():
    rows = {
        "run": ["long", "long", "fork", "fork"],
        "tokens": [2e9, 9e9, 2e9, 3e9],
        "loss": [3.0, 2.5, 3.0, 2.8],
    }
    runs = bf.Ladder.from_table(
        pd.DataFrame(rows).assign(params=1e9, total_tokens=[9e9, 9e9, 3e9, 3e9])
    )
    assert Case.of("forks", runs, runs).unseen(0.3).tolist() == [False, True, False, True]


def test_least_squares_recovers_an_exact_law(quick, tmp_path):
    result = bf.backtest(write_case(tmp_path / "a", ratios=(5, 20, 80), noise=0), baselines=True)
    assert (result.overall.set_index("model").loc[[POOLED, PER_PROGRESS], "error"] < 0.01).all()


def test_intervals_that_keep_missing_are_a_problem(quick, tmp_path):
    for name in "abc":
        write_case(tmp_path / "bad" / name, times=1.3), write_case(tmp_path / "good" / name)
    with pytest.warns(bf.ForecastWarning) as caught:
        assert bf.backtest(tmp_path / "bad").overall["in_90"].item() == 0
    assert [each.message.code for each in caught] == ["low_coverage"]
    assert "low_coverage" not in codes(bf.backtest(tmp_path / "good").findings)


def test_coverage_is_given_by_distance_and_a_band_that_misses_is_a_problem(quick, tmp_path):
    largest = simulated_ladder()["params"].max()
    for index in range(14):
        write_case(tmp_path / f"near{index}", hero_size=2 * largest)
    for index in range(2):
        write_case(tmp_path / f"far{index}", times=1.5, hero_size=20 * largest)
    with pytest.warns(bf.ForecastWarning, match="100 and over"):
        result = bf.backtest(tmp_path)
    assert result.overall["in_90"].item() == 87.5
    assert result.distances[["distance", "families", "in_90"]].to_numpy().tolist() == [
        ["under 10", 14, 100],
        ["100 and over", 2, 0],
    ]
    assert [row["in_90"] for row in result.to_dict()["distances"]] == [100, 0]


def test_a_case_is_cut_to_its_smaller_rungs_and_to_its_next_size():
    sizes = (5e7, 1e8, 2e8, 4e8, 4.5e8, 5e9)
    runs = bf.read_ladder(simulated_ladder(sizes=sizes, checkpoints=3))
    case = split_ladder("lab-a", runs, 1e21)
    cuts = cuts_of(case)
    assert [cut.name for cut in cuts.values()] == ["lab-a-all", "lab-a-far", "lab-a-next"]
    assert list(cuts["far"].ladder.plans["params"].sort_values()) == [5e7, 1e8, 2e8]
    assert list(cuts["far"].outcomes) == list(case.outcomes)
    assert list(cuts["next"].hero.plans["params"].sort_values()) == [4e8, 4.5e8]
    assert cuts["next"].ladder.plans["params"].max() == 2e8
    assert cuts["next"].hero.checkpoints["loss"].isna().all()
    assert len(cuts["next"].outcomes) == 6
    assert list(cuts_of(cuts["far"])) == ["all"]


def test_accuracies_are_scored_in_points_and_apart_from_losses(quick, tmp_path, monkeypatch):
    (
        write_case(tmp_path / "losses"),
        (write_case(tmp_path / "tasks") / "tasks.csv").write_text("task\narc\n"),
    )
    row = dict(zip(QUANTILES, [0.5, 0.48, 0.52, 0.4, 0.6], strict=True)) | {
        "outcome": 0.45,
        "progress": 1.0,
        "times_largest_rung": 50.0,
    }
    rows = pd.DataFrame([row | {"task": "arc", "run": "big", "sampler_ok": True}])
    monkeypatch.setattr(backtesting, "score_accuracy_case", lambda folder, **_: rows)
    overall = bf.backtest(tmp_path).overall.set_index("measure")
    assert overall.loc["accuracy", ["error", "width_90", "cases"]].tolist() == pytest.approx(
        [5, 20, 1]
    )
    assert overall.at["loss", "cases"] == 1


def test_a_failed_sampler_is_a_problem(tmp_path):
    result = bf.backtest(write_case(tmp_path / "a"), draws=15)
    assert not result.table["sampler_ok"].item()
    assert [(each.code, each.level) for each in result.findings] == [("sampler_failed", "problem")]


def test_the_command_reports_every_case_and_what_a_variant_could_not_do(quick, cli, tmp_path):
    write_case(tmp_path / "cases" / "a-curves", checkpoints=5, hero_name="=<b>$x_$")
    write_case(tmp_path / "cases" / "a-finals")
    words = ["--model", "default", "--model", "annealing", "--out", tmp_path / "out", "--json"]
    status, out, err = cli("backtest", tmp_path / "cases", *words)
    answer = json.loads(out)
    assert (status, len(err.splitlines())) == (0, 1)
    assert [(row["model"], row["cases"], row["families"]) for row in answer["overall"]] == [
        ("default", 2, 1),
        ("annealing", 1, 1),
    ]
    assert [(row["model"], row["case"]) for row in answer["skipped"]] == [("annealing", "a-finals")]
    assert [note["code"] for note in answer["notes"] if note["kind"] == "warning"] == [
        "cases_skipped"
    ]
    assert list(pd.read_csv(tmp_path / "out" / "backtest.csv")) == [
        *("model", "measure", "family", "case", *FIGURES, "sampler_ok")
    ]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<b>$" not in page and ",=" not in (tmp_path / "out" / "checkpoints.csv").read_text()
    assert (tmp_path / "out" / "calibration.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("source", "settings", "code"),
    [
        ("a/ladder.csv", {}, "no_cases"),
        ("nowhere", {}, "no_cases"),
        ("empty", {}, "no_cases"),
        ("half", {}, "incomplete_case"),
        ("a", {"seen": 0.3}, "no_cases"),
        ("a", {"seen": 30}, "bad_value"),
        ("a", {"exclude": ["50M-20x"]}, "conflicting_options"),
        ("a", {"models": "annealing"}, "nothing_fitted"),
        ("a/ladder.csv", {"hero_flops": 1e30}, "bad_threshold"),
        ("a/ladder.csv", {"hero_flops": 1e18}, "bad_threshold"),
    ],
)
def test_bad_requests_are_refused(tmp_path, source, settings, code):
    write_case(tmp_path / "a"), (tmp_path / "empty").mkdir()
    (write_case(tmp_path / "half") / "hero.csv").unlink()
    with pytest.raises(bf.InputError) as caught:
        bf.backtest(tmp_path / source, **settings)
    assert caught.value.code == code
