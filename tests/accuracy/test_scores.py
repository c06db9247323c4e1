"""From what users log and type to tasks and shares."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.accuracy.scores import ladder_scores, thinned
from bayes_forecast.accuracy.selection import Selection
from bayes_forecast.accuracy.tasks import Request, read_tasks
from bayes_forecast.readers.benchmarks import recognise
from tests.accuracy.simulation import TASKS, scored_ladder


@pytest.fixture
def read(loss_fit):
    def read(source, *patterns, tasks=None, ladder=loss_fit.ladder):
        requests, task_notes = ({}, []) if tasks is None else read_tasks(tasks)
        requests = dict.fromkeys(patterns, Request()) | requests
        found, scores, notes = ladder_scores([source], ladder, requests)
        notes += task_notes
        scores = scores.sort_values(["metric", "run", "tokens"], ignore_index=True)
        return {task.name: task for task in found}, scores, {note.code for note in notes}

    return read


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("eval/arc_challenge/acc_norm", (0.25, 1172)),
        ("ARC-e 5shot", (0.25, 2376)),
        ("acc_mmlu_pro", (0.1, 12032)),
        ("mmlu_anatomy/acc", (0.25, None)),
        ("acc_social_iqa", (1 / 3, 1954)),
        ("acc_trace", (None, None)),
    ],
)
def test_benchmarks_are_recognised_by_name(name, known):
    assert recognise(name) == known


def test_what_is_not_given_is_inferred_and_said(read, table):
    mine = table.assign(
        acc_mine=table["acc_piqa"], acc_rounded=table["acc_mmlu"].round(3), grad_accum=8
    )
    tasks, _, codes = read(mine.assign(acc_piqa=table["acc_piqa"].round(3), acc_mine_stderr=0.01))
    assert set(tasks) == {*TASKS, "acc_mine", "acc_rounded"}
    told = {
        name: (t.chance, t.chance_from, t.questions, t.questions_from) for name, t in tasks.items()
    }
    assert told["acc_mine"] == (0.5, "inferred", 1838, "inferred")
    assert told["acc_rounded"] == (0.25, "inferred", 1000, "assumed")
    assert told["acc_piqa"] == (0.5, "name", 1838, "name")
    assert {
        "chance_inferred",
        "chance_recognised",
        "questions_inferred",
        "questions_assumed",
    } <= codes


def test_a_table_of_tasks_is_read_as_typed(read, table, tmp_path):
    text = "Task;Chance;Questions;Loss;Weight\nacc_piqa;45%;2k;bits;0,5\nacc_mmlu;;;;\n"
    (tmp_path / "tasks.csv").write_text(text, encoding="utf-8-sig")
    tasks, scores, _ = read(table.assign(bits=table["loss"] / 3), tasks=tmp_path / "tasks.csv")
    piqa = tasks["acc_piqa"]
    assert (piqa.chance, piqa.questions, piqa.loss, piqa.weight) == (0.45, 2000, "bits", 0.5)
    assert tasks["acc_mmlu"].chance == 0.25
    assert set(scores["metric"]) == {"acc_piqa", "acc_mmlu", "bits"}


def test_remarks_on_tasks_are_passed_over_and_said(read, table):
    tasks = pd.DataFrame({"task": ["acc_piqa"], "chance": 0.4, "remarks": "0-shot, see the wiki"})
    found, _, codes = read(table, tasks=tasks)
    assert (found["acc_piqa"].chance, "unread_columns" in codes) == (0.4, True)


def test_runs_may_be_named_in_a_tables_index(read, table, tmp_path):
    table.set_index("run").rename_axis(None)[["tokens", "acc_piqa"]].to_parquet(
        tmp_path / "a.parquet"
    )
    pd.testing.assert_frame_equal(read(tmp_path / "a.parquet")[1], read(table, "acc_piqa")[1])


def test_steps_follow_a_batch_ramp(read, table):
    table = table.assign(step=np.sqrt(table["tokens"]).round())
    ladder = bf.read_ladder(table, metric="loss")
    scores = read(table[["run", "step", "acc_piqa"]], ladder=ladder)[1]
    pd.testing.assert_frame_equal(scores, read(table, "acc_piqa", ladder=ladder)[1])


def test_a_tasks_own_loss_is_found_beside_it(read, table):
    logged = table.assign(
        **{"eval/piqa/acc_norm": table["acc_piqa"], "eval/piqa/bpb": table["loss"] / 3}
    )
    tasks = read(logged, "eval/*/acc_norm")[0]
    assert {name: task.loss for name, task in tasks.items()} == {
        "eval/piqa/acc_norm": "eval/piqa/bpb"
    }


def test_an_own_loss_named_as_a_perplexity_is_its_log(read, table):
    tasks = pd.DataFrame({"task": ["acc_piqa"], "loss": "piqa_ppl"})
    scores = read(table.assign(piqa_ppl=np.exp(table["loss"])), tasks=tasks)[1]
    own = scores["value"][scores["metric"] == "piqa_ppl"]
    assert sorted(own) == pytest.approx(sorted(table["loss"]))


def test_percentages_give_what_shares_give(read, table):
    table = table.assign(acc_gsm8k=np.linspace(0, 0.008, len(table)))
    names, shares = [*TASKS, "acc_gsm8k"], read(table)[1]
    one_run = np.where(table["run"] == "50M-20x", 100, 1)
    variants = [
        (table.assign(**100 * table[names]), {"percentages", "unit_assumed"}),
        (table.assign(acc_piqa=table["acc_piqa"] * one_run), {"percentages"}),
        (table.assign(**table[names].map("{:.8%}".format)), set()),
    ]
    for variant, said in variants:
        _, scores, codes = read(variant)
        pd.testing.assert_frame_equal(scores, shares)
        assert said <= codes


def test_an_error_rate_is_turned_into_an_accuracy(read, table):
    tasks, scores, codes = read(table.assign(piqa_error=1 - table["acc_piqa"]), "piqa_error")
    assert tasks["1 minus piqa_error"].chance == 0.5
    assert scores["value"].to_numpy() == pytest.approx(
        read(table, "acc_piqa")[1]["value"].to_numpy()
    )
    assert "error_rate" in codes


@pytest.mark.parametrize(
    ("change", "patterns", "code"),
    [
        (lambda t: t.assign(acc_piqa=t["acc_piqa"] * 1000), [], "bad_score"),
        (lambda t: t, ["acc_nothing"], "unknown_metric"),
        (lambda t: t.assign(loss_web=t["loss"]), ["loss_web"], "loss_as_task"),
        (
            lambda t: t.assign(acc_piqa=t["acc_piqa"].where(t["run"] == "50M-20x")),
            [],
            "too_few_runs",
        ),
        (lambda t: t.assign(run="x" + t["run"]), [], "unknown_run"),
        (lambda t: t.assign(mean=0.5), ["mean"], "bad_tasks"),
        (lambda t: t.drop(columns=list(TASKS)), [], "unknown_metric"),
    ],
)
def test_bad_scores_are_refused(read, table, change, patterns, code):
    with pytest.raises(bf.InputError) as caught:
        read(change(table), *patterns)
    assert caught.value.code == code


@pytest.mark.parametrize(
    "columns",
    [
        {"chance": 1},
        {"chance": "half"},
        {"questions": 2.5},
        {"weight": -1},
        {"weight": 0},
        {"chanse": 0.5},
    ],
)
def test_bad_tasks_are_refused(read, table, columns):
    with pytest.raises(bf.InputError) as caught:
        read(table, tasks=pd.DataFrame({"task": ["acc_piqa"], **columns}))
    assert caught.value.code == "bad_tasks"


def test_scoring_more_often_adds_no_rows(read):
    counts = []
    for checkpoints in (20, 200):
        table = scored_ladder(checkpoints=checkpoints)
        ladder = bf.read_ladder(table, metric="loss")
        rows = thinned(read(table, "acc_piqa", ladder=ladder)[1], ladder)
        assert (
            rows.groupby("run")["tokens"].max().to_dict() == ladder.plans["total_tokens"].to_dict()
        )
        counts.append(len(rows))
    assert counts[0] == counts[1]


def test_a_trainers_logs_give_what_a_table_gives(read, table, tmp_path):
    """Scores are on lines of their own, a step after the loss, and the loss is a perplexity."""
    entries = ['metric = "eval/ppl"\nperplexity = true']
    for name, run in table.groupby("run"):
        lines = []
        for row in run.itertuples():
            step = round(row.tokens / 1e5)
            lines += [{"step": step - 1, "eval/ppl": np.exp(row.loss)}]
            lines += [
                {
                    "step": step,
                    "eval/piqa/acc_norm": 100 * row.acc_piqa,
                    "eval/piqa/acc_norm_stderr": 1.0,
                }
            ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)) + "\n")
        plan = f"params = {row.params}\ntotal_tokens = {row.total_tokens}\nbatch_tokens = 100000"
        entries.append(f'[[runs]]\nname = "{name}"\nsource = "{name}.jsonl"\n{plan}')
    (path := tmp_path / "ladder.toml").write_text("\n".join(entries))
    tasks, scores, codes = read(path, "eval/*/acc_norm*", ladder=bf.read_ladder(path))
    assert list(tasks) == ["eval/piqa/acc_norm"] and "scores_left_out" not in codes
    columns = ["run", "tokens", "value"]
    pd.testing.assert_frame_equal(scores[columns], read(table, "acc_piqa")[1][columns])


def by_task(table):
    names = {"acc_piqa": "piqa", "acc_mmlu": "mmlu"}
    rows = table.rename(columns=names).melt(["run", "tokens"], ["piqa", "mmlu"], "task", "acc")
    return rows.assign(shots=rows["task"].map({"piqa": 0, "mmlu": 5}), stderr=rows["acc"] / 50)


@pytest.mark.parametrize("has_metric_column", [False, True])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_row_for_each_task_reads_like_a_column_for_each(
    read, table, tmp_path, has_metric_column, is_saved
):
    rows = by_task(table)
    if has_metric_column:
        rows = rows.rename(columns={"acc": "value"}).assign(metric="acc")
    rows.to_csv(tmp_path / "scores.csv", index=False)
    tasks, scores, _ = read(tmp_path / "scores.csv" if is_saved else rows)
    _, expected, _ = read(table[["run", "tokens", "acc_mmlu", "acc_piqa"]])
    assert set(tasks) == {"piqa/acc", "mmlu/acc"}
    pd.testing.assert_frame_equal(scores.drop(columns="metric"), expected.drop(columns="metric"))


@pytest.mark.parametrize("is_long", [False, True])
def test_a_tables_mixed_shots_are_refused_until_one_number_is_chosen(loss_fit, table, is_long):
    rows = table[["run", "tokens", "acc_piqa"]].assign(shots=0)
    if is_long:
        rows = rows.rename(columns={"acc_piqa": "acc"}).assign(task="piqa")
    is_other = rows["run"] == rows["run"].iloc[0]
    rows.loc[is_other, "shots"] = 10
    with pytest.raises(bf.InputError) as caught:
        ladder_scores([rows], loss_fit.ladder, {})
    assert caught.value.code == "mixed_shots"
    chosen = ladder_scores([rows], loss_fit.ladder, {}, selection=Selection({"shots": 0}))
    assert set(chosen.table["run"]) == set(rows["run"][~is_other])


def test_a_scores_standard_error_is_no_task(read, table):
    tasks, _, _ = read(table.assign(acc_piqa_se=0.01, acc_mmlu_sem=0.01))
    assert set(tasks) == set(TASKS)


def test_a_task_column_leaves_metrics_that_name_their_tasks_alone(read, table):
    rows = table.melt(["run", "tokens"], list(TASKS), "metric", "value").assign(task="pretraining")
    assert set(read(rows)[0]) == set(TASKS)
