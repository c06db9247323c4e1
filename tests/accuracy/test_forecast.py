import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_forecast as bf
from bayes_forecast.accuracy import forecasting, sampling
from bayes_forecast.accuracy.forecasting import score_accuracy_case
from bayes_forecast.fitting import laplace_fit
from tests.accuracy.simulation import HERO, TASKS, scored_ladder, true_score, with_scores
from tests.ladders import simulated_ladder, true_loss

GOLDEN = Path(__file__).parent / "format_1"
QUANTILES = ["lower_90", "lower_50", "median", "upper_50", "upper_90"]
END = {**HERO, "every_tokens": HERO["total_tokens"]}


def widths(result):
    final = result.final.set_index("task")
    return final["upper_90"] - final["lower_90"]


def problems(result):
    return {finding.code for finding in result.findings if finding.level == "problem"}


def test_the_intervals_hold_the_truth_and_are_ordered_shares(result):
    final = result.final.set_index("task")
    for task in ("acc_hellaswag", "acc_piqa"):
        truth = true_score(task, true_loss(*HERO.values()))
        assert (
            final.at[task, "lower_90"]
            < truth
            < final.at[task, "upper_90"]
            < final.at[task, "lower_90"] + 0.2
        )
    assert result.table.groupby("task").size().to_dict() == dict.fromkeys([*TASKS, "mean"], 5)
    assert (np.diff(result.table[QUANTILES].assign(top=1.0), prepend=0.0) >= 0).all()
    assert not problems(result)


def test_a_task_at_chance_may_stay_there_or_emerge(result):
    mmlu = result.final.set_index("task").loc["acc_mmlu"]
    assert mmlu["lower_90"] < 0.26 and mmlu["lower_50"] < 0.28 and mmlu["upper_90"] > 0.5
    assert list(result.tasks.query("at_chance")["task"]) == ["acc_mmlu"]
    assert [note.about for note in result.warnings if note.code == "at_chance"] == ["acc_mmlu"]


def test_a_nearer_hero_has_narrower_intervals(result):
    near = bf.forecast_accuracy(result, params=1.5e9, total_tokens=1.2e11, every_tokens=1.2e11)
    assert (widths(near) < 0.6 * widths(result)).all()


def test_the_mean_is_weighted_and_keeps_the_tasks_correlation(loss_fit, table):
    tasks = pd.DataFrame({"task": ["acc_hellaswag", "acc_piqa"], "weight": [1, 3]})
    draws = bf.forecast_accuracy(loss_fit, scores=table, tasks=tasks, **END).draws.isel(
        checkpoint=-1
    )
    parts = draws["accuracy"].values * [0.25, 0.75]
    assert draws["mean"].values == pytest.approx(parts.sum(axis=1), abs=1e-6)
    assert draws["mean"].var() > 1.15 * parts.var(axis=0).sum()


def test_few_questions_widen_the_interval(loss_fit, table):
    few = np.random.default_rng(0).binomial(100, true_score("acc_hellaswag", table["loss"])) / 100
    tasks = pd.DataFrame(
        {"task": ["acc_hellaswag", "acc_few"], "chance": 0.25, "questions": [10042, 100]}
    )
    found = widths(
        bf.forecast_accuracy(loss_fit, scores=table.assign(acc_few=few), tasks=tasks, **END)
    )
    assert found["acc_few"] > 1.3 * found["acc_hellaswag"]


def test_a_route_is_weighed_by_its_backtest(loss_fit, table):
    # A sound ladder of losses, but one that follows the size alone, as the scores do not.
    misleading = 0.3 + 20 * table["params"] ** -0.2
    weights = []
    for own in (table["loss"] / 3, misleading):
        scores = table.assign(loss_hellaswag=own)
        routes = bf.forecast_accuracy(loss_fit, scores=scores, task="acc_hellaswag", **END).routes
        assert routes["weight"].sum() == pytest.approx(1)
        weights.append(routes.set_index("route").at["task_loss", "weight"])
    assert weights[0] > 0.15 and weights[1] < 0.05


def test_an_own_loss_that_makes_no_ladder_is_left_out_and_said(loss_fit, table):
    scores = table.assign(loss_piqa=10 - table["loss"])
    found = bf.forecast_accuracy(loss_fit, scores=scores, task="acc_piqa", **END)
    assert set(found.routes["route"]) == {"loss", "direct"}
    assert "route_left_out" in {note.code for note in found.assumptions}


def test_probabilities_are_those_of_the_intervals(result):
    piqa = result.final.set_index("task").loc["acc_piqa"]
    assert result.probability(piqa["upper_90"], "piqa") == pytest.approx(0.05, abs=0.001)
    asked = bf.forecast_accuracy(result, at_least={"piqa": f"{piqa['median']:.6%}", "mean": 0})
    assert list(asked.probabilities["probability"]) == pytest.approx([0.5, 1], abs=0.001)


@pytest.mark.parametrize(
    ("keywords", "code"),
    [
        ({"at_least": {"acc": 0.5}}, "unknown_task"),
        ({"at_least": 150}, "bad_score"),
        ({"where": {"split": "test"}}, "missing_column"),
        ({"floor": 1.5}, "needs_new_fit"),
        ({"task": "acc_piqa"}, "needs_new_fit"),
        (
            {"live": pd.DataFrame({"run": ["a", "b"], "tokens": 1e11, "acc_piqa": 0.8})},
            "unknown_run",
        ),
        ({"live": pd.DataFrame({"tokens": [9e11], "acc_piqa": [0.8]})}, "past_the_end"),
        ({"live": pd.DataFrame({"tokens": [1e11], "loss": [2.1]})}, "unknown_metric"),
    ],
)
def test_bad_requests_are_refused(result, keywords, code):
    with pytest.raises(bf.InputError) as caught:
        bf.forecast_accuracy(result, **keywords)
    assert caught.value.code == code


def test_too_many_checkpoints_are_refused_before_any_work(result, monkeypatch):
    monkeypatch.setattr(forecasting, "MOST_VALUES", 10 * forecasting.FEWEST_DRAWS)
    with pytest.raises(bf.InputError) as caught:
        bf.forecast_accuracy(result, every_tokens="50B")
    assert caught.value.code == "too_many_checkpoints"


@pytest.fixture(scope="module")
def live():
    """A hero at 60%, two points above the ladder's curve on PIQA, and with MMLU emerged."""
    log = with_scores(simulated_ladder([HERO["params"]], [50], checkpoints=10))[:6]
    return log.assign(acc_piqa=log["acc_piqa"] + 0.02, acc_mmlu=np.linspace(0.3, 0.45, 6))[
        ["tokens", "loss", *TASKS]
    ]


@pytest.mark.parametrize("without", [[], ["loss"]])
def test_live_scores_move_and_narrow_the_forecast(result, live, without):
    updated = bf.forecast_accuracy(result, live=live.drop(columns=without))
    before, after = (each.final.set_index("task")["median"] for each in (result, updated))
    assert after["acc_piqa"] > before["acc_piqa"] + 0.005 and after["acc_mmlu"] > 0.44
    assert (widths(updated) < 0.7 * widths(result)).all()
    assert not updated.tasks["at_chance"].any()
    measured = updated.table.query("task == 'acc_piqa' and tokens == 3e11")[QUANTILES].to_numpy()
    assert measured == pytest.approx(live["acc_piqa"].iloc[-1])
    assert ("no_live_loss" in {note["code"] for note in updated.to_dict()["notes"]}) == bool(
        without
    )
    assert "live_loss_off" not in problems(updated)


def test_a_live_loss_in_another_unit_is_left_out_and_a_problem(result, live):
    with pytest.warns(bf.ForecastWarning):
        updated = bf.forecast_accuracy(result, live=live.assign(loss=np.exp(live["loss"])))
    assert "live_loss_off" in problems(updated)
    without = bf.forecast_accuracy(result, live=live.drop(columns="loss"))
    assert list(updated.final["median"]) == pytest.approx(list(without.final["median"]), abs=0.005)


def test_a_loss_logged_after_the_last_score_moves_the_scores(result, live):
    is_scored = live["tokens"] <= 1e11
    log = live[["tokens", "loss"]].assign(acc_hellaswag=live["acc_hellaswag"].where(is_scored))
    medians = []
    for factor in (0.99, 1.01):
        moved = log.assign(loss=log["loss"].where(is_scored, factor * log["loss"]))
        routes = bf.forecast_accuracy(result, live=moved).routes.set_index(["task", "route"])
        medians.append(routes.at[("acc_hellaswag", "loss"), "median"])
    assert medians[0] > medians[1] + 0.003


def test_a_score_that_falls_in_the_larger_rungs_is_followed():
    ladder = Path(__file__).parent / "late-fall.csv"
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(ladder, metric="loss"))
    tasks = pd.DataFrame({"task": ["acc_task"], "chance": 0.25, "questions": 5000})
    found = bf.forecast_accuracy(fit, scores=ladder, tasks=tasks, params="8B", total_tokens="160B")
    (row,) = found.final.itertuples()
    assert row.lower_90 < 0.498 < row.upper_90 < row.lower_90 + 0.25
    assert row.median < 0.53


def test_a_score_that_only_falls_is_followed_and_noted(loss_fit, table):
    falling = table.assign(acc_mine=1 - table["acc_hellaswag"])
    found = bf.forecast_accuracy(loss_fit, scores=falling, task="acc_mine", **END)
    (row,) = found.final.itertuples()
    assert row.lower_90 < 1 - true_score("acc_hellaswag", true_loss(*HERO.values())) < row.upper_90
    assert "score_falls" in {finding.code for finding in found.findings}


@pytest.mark.parametrize(
    ("plan", "has_direct"),
    [
        ({"phases": "stable until=80%; decay lr=0"}, True),
        ({"phases": "stable until=80%; decay lr=0 mix=maths"}, False),
        ({"total_params": 8 * HERO["params"]}, False),
        ({"epochs": 8}, False),
    ],
)
def test_the_direct_law_is_only_for_what_size_and_tokens_tell(loss_fit, table, plan, has_direct):
    found = bf.forecast_accuracy(loss_fit, scores=table, task="acc_piqa", **END, **plan)
    assert ("direct" in set(found.routes["route"])) == has_direct


def test_a_rung_whose_loss_is_on_another_scale_places_no_score(table):
    is_wrong = table["run"] == "450M-80x"
    wrong = table.assign(loss=table["loss"].mask(is_wrong, table["loss"] / 8))
    finals = []
    for ladder in (wrong, table[~is_wrong]):
        fit = laplace_fit(bf.load_model("default"), bf.read_ladder(ladder, metric="loss"))
        finals.append(bf.forecast_accuracy(fit, scores=ladder, task="acc_hellaswag", **END).final)
    assert finals[0][QUANTILES].values == pytest.approx(finals[1][QUANTILES].values, abs=0.015)


def test_each_source_takes_the_conditions_that_it_has_columns_for(table, loss_fit, monkeypatch):
    monkeypatch.setattr(
        forecasting, "fit", lambda rungs: laplace_fit(bf.load_model("default"), rungs)
    )
    losses = table.drop(columns=list(TASKS)).assign(dataset="web")
    other = losses.assign(run=table["run"] + "-code", loss=table["loss"] / 2, dataset="code")
    scores = table[["run", "tokens", "acc_piqa"]].assign(prompt="cloze")
    found = bf.forecast_accuracy(
        pd.concat([losses, other]),
        scores=pd.concat([scores, scores.assign(prompt="letters", acc_piqa=0.5)]),
        where={"dataset": "web", "prompt": "cloze"},
        **END,
    )
    expected = bf.forecast_accuracy(loss_fit, scores=table, task="acc_piqa", **END)
    assert found.final["median"].item() == pytest.approx(expected.final["median"].item(), abs=1e-3)


def test_a_failed_backtest_is_a_problem(loss_fit, table):
    leaked = table.assign(acc_piqa=table["acc_piqa"] + 0.1 * (table["run"] == "1350M-80x"))
    assert "score_backtest" in problems(
        bf.forecast_accuracy(loss_fit, scores=leaked, task="acc_piqa", **END)
    )


def test_too_few_effective_draws_are_a_problem(loss_fit, table, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_BATCHES", 1)
    assert "link_sampler" in problems(
        bf.forecast_accuracy(loss_fit, scores=table, task="acc_hellaswag", **END)
    )


def test_three_rungs_of_compute_alone_are_enough():
    table = scored_ladder(sizes=(1e8, 3e8, 9e8), ratios=(20,), checkpoints=1)
    table = table.assign(total_flops=6 * table["params"] * table["tokens"])[
        ["run", "total_flops", "loss", "acc_piqa"]
    ]
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(table, metric="loss"))
    found = bf.forecast_accuracy(fit, scores=table, total_flops=6 * 20 * 3e9**2)
    (row,) = found.final.itertuples()
    assert row.lower_90 < true_score("acc_piqa", true_loss(3e9, 6e10)) < row.upper_90
    assert "no_score_backtest" in {finding.code for finding in found.findings}
    assert len(bf.plot(found).axes) == 1


def test_the_pymc_model_holds_the_scores(result, table):
    model = result.to_pymc("direct")
    observed = model.rvs_to_values[model[f"accuracy_{model.coords['task'].index('acc_piqa')}"]].data
    assert sorted(observed) == pytest.approx(sorted(table["acc_piqa"]))


def test_the_command_saves_what_it_prints_and_goes_on_from_it(cli, table, tmp_path):
    table.rename(columns={"acc_piqa": "=acc <b>piqa</b>", "params": "weights"}).to_csv(
        tmp_path / "ladder.csv", index=False
    )
    plan = pd.DataFrame({"run": ["b", "a", "b"], **HERO, "tokens": [5e11, 1e11, 2e11]})
    plan.to_csv(tmp_path / "plan.csv", index=False)
    words = ["--column", "params=weights", "--task", "*piqa*"]
    words += ["--at-least", "70", "--hero", tmp_path / "plan.csv", "--interval", 99]
    status, out, _ = cli(
        "accuracy", tmp_path / "ladder.csv", *words, "--out", tmp_path / "out", "--json"
    )
    assert status == 0
    printed, written = json.loads(out), pd.read_csv(tmp_path / "out" / "accuracy.csv")
    assert list(written["run"]) == ["b", "a", "b"] and set(written["task"]) == {"'=acc <b>piqa</b>"}
    assert list(written["upper_99"]) == pytest.approx(
        [row["upper_99"] for row in printed["checkpoints"]]
    )
    assert "<b>piqa" not in (tmp_path / "out" / "report.html").read_text()
    again = json.loads(cli("accuracy", tmp_path / "out", "--json")[1])
    assert again["files"] == [] and all(
        again[key] == printed[key] for key in again if key != "files"
    )


def test_no_output_holds_an_unused_column_or_a_path(table, tmp_path):
    table.assign(owner="MARKER-" + table["run"].str[-3:]).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "tasks.csv").write_text("task,remarks\nacc_piqa,MARKER\n")
    (tmp_path / "live.csv").write_text("tokens,acc_piqa,host\n1e11,0.8,MARKER\n1e11,0.81,MARKER\n")
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(tmp_path / "a.csv", metric="loss"))
    plan = pd.DataFrame({**HERO, "tokens": [5e11], "link": "MARKER"})
    files = {"scores": "a.csv", "tasks": "tasks.csv", "live": "live.csv"}
    result = bf.forecast_accuracy(
        fit, plan, **{key: tmp_path / file for key, file in files.items()}
    )
    bf.save(result, tmp_path / "out")
    with xr.open_datatree(tmp_path / "out" / "accuracy.nc") as tree:
        stored = str([node.to_dataset().to_dict() for node in tree.subtree])
    for text in (stored, str(result.to_dict()), (tmp_path / "out" / "report.html").read_text()):
        assert "acc_piqa" in text
        assert "MARKER" not in text
        assert str(tmp_path) not in text


def test_a_case_is_scored_without_its_outcomes(table, tmp_path):
    hero = with_scores(simulated_ladder([HERO["params"]], [50], checkpoints=2), seed=1)
    table.to_csv(tmp_path / "ladder.csv", index=False)
    (tmp_path / "tasks.csv").write_text("task\nacc_piqa\n")
    scored = []
    for outcomes in (hero, hero.assign(acc_piqa=0.6, loss=3.0)):
        outcomes.to_csv(tmp_path / "hero.csv", index=False)
        scored.append(score_accuracy_case(tmp_path, draws=100))
        assert list(scored[-1]["outcome"]) == pytest.approx(list(outcomes["acc_piqa"]))
    pd.testing.assert_frame_equal(scored[0][QUANTILES], scored[1][QUANTILES])


def test_a_file_of_format_1_gives_what_it_gave():
    saved = bf.load(GOLDEN / "accuracy.nc")
    pd.testing.assert_frame_equal(
        saved.table, pd.read_csv(GOLDEN / "accuracy.csv"), check_dtype=False
    )
    longer = bf.forecast_accuracy(saved, total_tokens="2T", every_tokens="2T")
    assert (longer.final["median"] > saved.final["median"]).all()
