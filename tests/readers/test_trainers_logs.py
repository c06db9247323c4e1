"""Simulated logs, in `logs/`, of what trainers and people really write."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_live, read_runs
from bayes_forecast.readers.drafting import draft_ladder
from tests.readers.checks import refused

LOGS = Path(__file__).parent / "logs"


def runs_in(name, **options):
    (runs,) = read_runs(LOGS / name, **options).values()
    return runs


@pytest.mark.parametrize(
    ("name", "metric", "points", "last_step", "last_loss", "left_out"),
    [
        ("late-evaluation", None, 10, 10_000, 3.2522, {}),
        ("two-writers", "train/loss", 100, 10_000, 3.2522, {}),
        ("two-writers", "eval/loss", 9, 9000, 3.2955, {}),
        ("maxtext/live_during_eval.log", "loss", 500, 500, 3.901, {}),
        ("maxtext/live_during_eval.log", "loss eval", 4, 400, 4.015, {}),
        ("maxtext/metrics_file.jsonl", "learning/loss", 500, 500, 3.8998, {"step_zero": 1}),
        ("maxtext/metrics_file.jsonl", "eval/avg_loss", 5, 500, 3.9198, {"evaluation_batches": 25}),
        ("test-as-validation/r60", None, 10, 10_000, 3.7969, {"second_value": 2}),
        ("evaluate-after", None, 5, 5000, 3.4190, {"second_value": 1}),
        ("held-value/hero.log", "val_loss", 11, 22_099, 2.231, {"held_value": 208}),
        ("per-rank-loss/hero.log", None, 20, 20_000, 2.2442, {"averaged_values": 60}),
        ("run-split-by-column/trainer_log.jsonl", None, 20, 2000, 3.0337, {}),
        ("run-split-by-column/wandb-history.jsonl", None, 20, 20_000, 2.2445, {}),
        ("metric-read-as-runs/hero.csv", "val_score", 12, 12_000, 1.1651, {}),
        ("neox-final.log", "lm_loss validation", 3, 2400, 3.1441, {}),
        ("step-words/deepspeed.log", None, 20, 2000, 3.0323, {}),
        ("offline-wandb", None, 12, 12_000, 2.3291, {}),
    ],
)
def test_one_run(name, metric, points, last_step, last_loss, left_out):
    runs = runs_in(name, metric=metric)
    last = runs.checkpoints.iloc[-1]
    assert (len(runs.plans), last.step) == (1, last_step)
    assert last.loss == pytest.approx(last_loss, abs=1e-4)
    assert runs.account == {"kept": points, **left_out}


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("paper-tables/bold.md", 5),
        ("paper-tables/table.tex", 5),
        ("spreadsheet-layout/merged.xlsx", 20),
        ("checkpoints-as-runs/ladder.csv", 40),
    ],
)
def test_five_runs(name, points):
    runs = runs_in(name)
    assert sorted(runs.plans.params) == [60e6, 125e6, 250e6, 500e6, 1e9]
    assert len(runs.checkpoints) == points
    assert runs.checkpoints.loss.min() == pytest.approx(2.58, abs=0.005)


def test_names_that_end_in_a_step_are_runs_if_the_user_says_so():
    assert len(runs_in("checkpoints-as-runs/ladder.csv", columns={"run": "model"}).plans) == 40


def test_a_token_count_that_begins_again_is_counted_on():
    rows = read_live(LOGS / "token-count-restarts/hero.csv").rows
    assert rows.tokens.tolist() == (4e6 * rows.step).tolist()
    assert rows.loss.iloc[-1] == 2.2829


def test_steps_in_scientific_notation_keep_their_failures():
    rows = read_live(LOGS / "scientific-steps/hero.log").rows
    assert rows.logged.all()
    assert rows.step[rows.loss.isna()].tolist() == [12_000, 13_000, 14_000, 15_000]


def test_a_held_value_gives_its_evaluations():
    rows = read_live(LOGS / "held-value/hero.log", metric="val_loss").rows
    assert rows.loss.tolist() == pd.read_csv(LOGS / "held-value/control.csv").val_loss.tolist()


def test_splits_in_one_series_have_to_be_chosen():
    path = LOGS / "splits-in-one-series/hero.jsonl"
    with refused("several_metrics", "training_step", "{'event': 'validation_step'}"):
        read_live(path)
    rows = read_live(path, where={"event": "validation_step"}).rows
    assert rows[["step", "loss"]].values.tolist()[-1] == [20_000, 2.2464]


def test_folders_of_splits_are_metrics_of_one_run(tmp_path):
    folder = LOGS / "splits-as-runs"
    found = read_runs(folder / "tb", metric="*")
    assert {name: len(runs.plans) for name, runs in found.items()} == {
        "train/loss": 5,
        "validation/loss": 5,
    }
    sources = [str(folder / "tb"), str(folder / "sizes.csv")]
    draft = draft_ladder(sources, tmp_path, metric="validation/loss")
    (tmp_path / "ladder.toml").write_text(draft.text)
    finals = read_ladder(tmp_path / "ladder.toml").checkpoints.groupby("run").loss.last()
    assert (len(finals), finals["gpt-60M"]) == (5, pytest.approx(3.7838, abs=1e-4))
    with refused("several_metrics", "splits of one run"):
        read_ladder(folder / "ladder.toml")


def test_one_split_may_still_be_selected_by_its_folder():
    rows = read_live(f"{LOGS}/splits-as-runs/tb#gpt-60M/validation", metric="loss").rows
    assert rows.loss.iloc[-1] == pytest.approx(3.7838, abs=1e-4)


def test_printed_tokens_with_a_unit():
    rows = read_live(LOGS / "printed-tokens/hero.log").rows
    expected = pd.read_csv(LOGS / "printed-tokens/control.csv")
    np.testing.assert_allclose(rows[["step", "tokens", "loss"]], expected, rtol=5e-3)


@pytest.mark.parametrize("name", ["run.log", "ladder.toml"])
def test_logged_tokens_outrank_steps_times_the_last_batch(name):
    runs = runs_in(f"batch-ramp-length/{name}")
    assert runs.plans.total_tokens.item() == runs.checkpoints.tokens.iloc[-1] == 7_168_720_896
    assert runs.checkpoints.tokens.iloc[0] == 65_536_000


def test_a_draft_does_not_overrule_logged_tokens(tmp_path):
    draft = draft_ladder([str(LOGS / "batch-ramp-length/run.log")], tmp_path)
    assert "\nbatch_tokens" not in draft.text


@pytest.mark.parametrize(("name", "params"), [("a.log", 14_067_712), ("b.log", 24_900_000)])
def test_an_exact_size_outranks_a_rounded_one(name, params):
    assert runs_in(f"rounded-size/{name}", metric="lm loss").plans.params.item() == params


def test_a_size_that_is_too_rounded_is_not_taken(saved):
    text = (LOGS / "rounded-size/a.log").read_text().replace("14067712", "3067712")
    assert read_runs(saved(text), metric="lm loss")["lm loss"].plans.params.isna().all()


@pytest.mark.parametrize("name", ["wandb_panel.toml", "step-axis/wandb_export.csv"])
def test_wandbs_count_of_log_calls_is_not_taken_for_the_step(name):
    with refused("step_axis", "{'step': 'Step'}"):
        runs_in(name)
    assert len(runs_in(name, columns={"step": "Step"}).checkpoints) == 10


def test_a_tag_against_tokens_is_placed_by_them():
    tag = "lm-loss-validation/lm loss validation"
    assert read_live(LOGS / "step-axis/tb").metric == tag
    rows = read_live(LOGS / "step-axis/tb", metric=f"{tag} vs tokens").rows
    assert rows.tokens.tolist() == [4e9 * number for number in range(1, 17)]


def test_measures_on_different_scales_are_not_runs():
    with refused("no_metric", "val_score"):
        read_live(LOGS / "metric-read-as-runs/hero.csv")
