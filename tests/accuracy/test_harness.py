"""The result files of lm-evaluation-harness and lighteval."""

import json

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.accuracy.scores import ladder_scores, live_scores
from bayes_forecast.accuracy.selection import Selection
from bayes_forecast.accuracy.tasks import Request
from bayes_forecast.planning import resolve_hero
from tests.accuracy.simulation import scored_ladder

SUBJECTS = ["mmlu_anatomy", "mmlu_law"]


@pytest.fixture(scope="module")
def rungs():
    table = scored_ladder(sizes=(5e7, 1.5e8, 4.5e8), ratios=(20,), checkpoints=2)
    return table.assign(batch_tokens=1e6, step=(table["tokens"] / 1e6).round().astype(int))


@pytest.fixture
def read(rungs, tmp_path):
    ladder = bf.read_ladder(rungs, metric="loss")

    def read(*patterns, sources=(tmp_path,), **keywords):
        requests = dict.fromkeys(patterns, Request()) | keywords.pop("requests", {})
        return ladder_scores(sources, ladder, requests, **keywords)

    return read


def write(folder, document, day=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"results_2026-03-{day:02}T10-00-00.123456.json").write_text(json.dumps(document))


def harness(model, piqa, shots=0, asked=1838):
    return {
        "results": {"piqa": {"alias": "piqa", "acc,none": piqa, "acc_stderr,none": 0.01}},
        "n-shot": {"piqa": shots},
        "n-samples": {"piqa": {"original": 1838, "effective": asked}},
        "config": {"model_args": model, "limit": None if asked == 1838 else asked},
    }


def plain(row, **settings):
    return harness(f"pretrained=lab/{row.run},revision=step{row.step}", row.acc_piqa, **settings)


def write_all(folder, rungs, document=plain):
    for row in rungs.itertuples():
        write(folder / str(row.Index), document(row))


def codes(scores):
    return {note.code for note in scores.notes}


def assert_are_the_rungs(scores, rungs, metric="piqa/acc"):
    found = scores.table[scores.table["metric"] == metric]
    expected = rungs.sort_values(["run", "tokens"])
    assert found["run"].tolist() == expected["run"].tolist()
    assert found["tokens"].tolist() == pytest.approx(expected["tokens"].tolist())
    assert found["value"].tolist() == expected["acc_piqa"].tolist()


def refusal(call, *patterns, **keywords):
    with pytest.raises(bf.InputError) as caught:
        call(*patterns, **keywords)
    return caught.value


@pytest.mark.parametrize(
    "model",
    [
        "pretrained=lab/{run},revision=step{step}",
        "pretrained=lab/{run},revision=stage1-step{step}-tokens4B",
        "pretrained=/out/{run}/checkpoint-{step}",
        "pretrained=/out/{run}/checkpoints/{step}",
        "pretrained=/out/{run}/stage1/global_step{step}/hf",
        "pretrained=C:\\out\\{run}_iter_{step}",
    ],
)
def test_the_run_and_step_come_from_the_model(read, rungs, tmp_path, model):
    write_all(tmp_path, rungs, lambda row: harness(model.format(**row._asdict()), row.acc_piqa))
    scores = read()
    assert_are_the_rungs(scores, rungs)
    (task,) = scores.tasks
    assert (task.questions, task.questions_from, task.shots) == (1838, "stated", 0)


def test_or_else_from_the_files_path(read, rungs, tmp_path):
    for row in rungs.itertuples():
        write(tmp_path / row.run / f"step_{row.step}", harness("", row.acc_piqa))
    assert_are_the_rungs(read(), rungs)


def test_a_checkpoint_named_final_is_the_end_of_its_run(read, rungs, tmp_path):
    def document(row):
        name = "final" if row.tokens == row.total_tokens else f"checkpoint-{row.step}"
        return harness({"pretrained": f"/out/{row.run}/{name}"}, row.acc_piqa)

    write_all(tmp_path, rungs, document)
    assert_are_the_rungs(read(), rungs)


@pytest.mark.parametrize(
    ("revision", "settings", "code"),
    [
        ("step500", {"asked": 20}, "trials_left_out"),
        ("step700", {"asked": 20}, "trials_left_out"),
        ("stage2-step700", {}, "later_stage"),
        ("anneal-step500", {}, "later_stage"),
        ("best", {}, "no_step"),
    ],
)
def test_what_is_not_a_full_score_of_the_run_is_left_out_and_said(
    read, rungs, tmp_path, revision, settings, code
):
    write_all(tmp_path, rungs)
    later = harness(f"pretrained=lab/50M-20x,revision={revision}", 0.95, **settings)
    write(tmp_path / "later", later, day=2)
    scores = read()
    assert_are_the_rungs(scores, rungs)
    assert [note.code for note in scores.notes if f"50M-20x {revision}" in note] == [code]


def test_the_same_limit_everywhere_is_the_number_of_questions(read, rungs, tmp_path):
    write_all(tmp_path, rungs, lambda row: plain(row, asked=500))
    assert read().tasks[0].questions == 500


def test_the_latest_full_score_of_a_checkpoint_stands(read, rungs, tmp_path):
    for row in rungs.itertuples():
        write(tmp_path / f"a{row.Index}", plain(row), day=2)
    write_all(tmp_path, rungs.assign(acc_piqa=0.1))
    scores = read()
    assert_are_the_rungs(scores, rungs)
    assert "duplicates" in codes(scores)


def test_checkpoints_that_cannot_be_told_apart_are_refused(read, rungs, tmp_path):
    write_all(tmp_path, rungs, lambda row: harness(f"pretrained=lab/{row.run}", row.acc_piqa))
    assert refusal(read).code == "no_steps"


def test_mixed_shots_are_refused_until_one_number_is_chosen(read, rungs, tmp_path):
    write_all(tmp_path / "five", rungs, lambda row: plain(row, shots=5))
    write_all(tmp_path / "ten", rungs[-2:].assign(acc_piqa=0.9), lambda row: plain(row, shots=10))
    for sources in ([tmp_path], [tmp_path / "five", tmp_path / "ten"]):
        error = refusal(read, sources=sources)
        assert (error.code, "5-shot" in str(error), "10-shot" in str(error)) == (
            "mixed_shots",
            True,
            True,
        )
    assert_are_the_rungs(read(selection=Selection({"shots": ["5"]})), rungs)
    assert_are_the_rungs(read(requests={"piqa/acc": Request(shots=5)}), rungs)


@pytest.mark.parametrize("settings", [{"shots": 5}, {"asked": 20}])
def test_a_live_score_must_be_measured_as_the_rungs_were(read, rungs, tmp_path, settings):
    write_all(tmp_path / "rungs", rungs)
    tasks = read().tasks
    plan = {"params": 1e9, "total_tokens": 2e10, "batch_tokens": 1e6}
    hero, _ = resolve_hero(bf.read_ladder(rungs, metric="loss"), None, plan=plan)
    write(tmp_path / "live" / "a", harness("pretrained=hero,revision=step1000", 0.7))
    write(tmp_path / "live" / "b", harness("pretrained=hero,revision=step2000", 0.9, **settings))
    live = live_scores(tmp_path / "live", hero, tasks, "loss", perplexity=False)
    assert live.table[["tokens", "value"]].to_numpy().tolist() == [[1e9, 0.7]]
    assert codes(live) & {"other_shots", "trials_left_out"}


def with_groups(row):
    document = plain(row)
    document["results"]["piqa"]["acc_norm,none"] = 0.6
    document["results"]["humaneval"] = {"pass@1,create_test": 0.1}
    for name in ["mmlu", "mmlu_other", *SUBJECTS]:
        document["results"][name] = {"acc,none": row.acc_mmlu}
    for name in SUBJECTS:
        document["n-shot"][name] = 5
        document["n-samples"][name] = {"original": 150, "effective": 150}
    return document | {"group_subtasks": {"mmlu": ["mmlu_other"], "mmlu_other": SUBJECTS}}


def test_a_task_has_one_metric_and_a_group_stands_for_its_subjects(read, rungs, tmp_path):
    write_all(tmp_path, rungs, with_groups)
    scores = read()
    assert [(task.name, task.questions, task.shots) for task in scores.tasks] == [
        ("piqa/acc_norm", 1838, 0),
        ("mmlu/acc", 300, 5),
    ]
    assert {"counted_once", "tasks_left_out"} <= codes(scores)
    assert [task.name for task in read("*/acc").tasks] == ["piqa/acc", "mmlu/acc"]
    assert len(read("mmlu/acc", "mmlu_law/acc", "piqa/acc", "piqa/acc_norm").tasks) == 4


def test_so_it_is_in_a_plain_table(read, rungs):
    names = ["piqa/acc", "piqa/acc_norm", "mmlu/acc", *(f"mmlu_{part}/acc" for part in "abcd")]
    names += ["hellaswag/acc", "hellaswag_zeroshot/acc"]
    table = pd.concat([rungs[["run", "tokens"]], pd.DataFrame(0.6, rungs.index, names)], axis=1)
    assert {task.name for task in read(sources=[table]).tasks} == {
        *("piqa/acc_norm", "mmlu/acc", "hellaswag/acc", "hellaswag_zeroshot/acc")
    }


@pytest.mark.parametrize("suite", ["leaderboard|", ""])
def test_lighteval_is_read_like_the_other_harness(read, rungs, tmp_path, suite):
    def document(row, limit=None):
        results = {f"{suite}piqa|0": {"acc": row.acc_piqa, "acc_stderr": 0.01}}
        for name in ("mmlu:anatomy", "mmlu:law", "mmlu:_average"):
            results[f"{suite}{name}|5"] = {"acc": row.acc_mmlu}
        general = {"max_samples": limit, "model_name": f"{row.run}/step{row.step}"}
        return {"config_general": general, "results": results | {"all": {"acc": 0.4}}}

    write_all(tmp_path, rungs, document)
    trial = next(rungs.assign(acc_piqa=0.9).itertuples())
    write(tmp_path / "trial", document(trial, limit=10), day=2)
    scores = read()
    assert {task.name: task.shots for task in scores.tasks} == {"piqa/acc": 0, "mmlu/acc": 5}
    assert_are_the_rungs(scores, rungs)


@pytest.mark.parametrize("text", ['{"results": {"piqa": {"acc,none": 0.', '{"results": {"a": 1}}'])
def test_a_damaged_file_is_refused_by_its_name_alone(read, rungs, tmp_path, text):
    write_all(tmp_path, rungs)
    (tmp_path / "cut.json").write_text(text)
    error = refusal(read)
    assert (error.code, "cut.json" in str(error)) == ("bad_json", True)
    assert str(tmp_path) not in str(error)


@pytest.mark.parametrize(
    "model",
    [
        "pretrained=/out/{run}/step-{thousands:g}k",
        "pretrained=/out/{run}/checkpoint-2-step-{step}",
        "pretrained=/out/{run}/checkpoint_1_{step}",
        "pretrained=/out/{run}/checkpoint_{step}_2.pt",
        "pretrained=/out/{run}/checkpoint_{step}_20260301",
        "pretrained=/out/{run}/epoch=0-step={step}.ckpt",
        "pretrained=/out/{run}/iteration_{step}/converted",
        "pretrained=/ckpt2/{run}/checkpoints/{step:010}/consolidated",
        "pretrained=/out/step{step}/{run}",
        "pretrained=lab/{run},subfolder=checkpoint-{step}",
        "pretrained=lab/base,peft=/out/{run}/checkpoint-{step}",
    ],
)
def test_other_layouts_of_checkpoints(read, rungs, tmp_path, model):
    def document(row):
        return harness(model.format(thousands=row.step / 1000, **row._asdict()), row.acc_piqa)

    write_all(tmp_path, rungs, document)
    assert_are_the_rungs(read(), rungs)


def test_a_folder_above_the_run_gives_no_step(read, rungs, tmp_path):
    ends = rungs[rungs["tokens"] == rungs["total_tokens"]]
    write_all(tmp_path, ends, lambda row: harness(f"pretrained=/iter3/{row.run}", row.acc_piqa))
    assert_are_the_rungs(read(), ends)


def test_a_namesake_in_another_folder_does_not_replace_a_score(read, rungs, tmp_path):
    write_all(tmp_path, rungs)
    other = harness("pretrained=other/50M-20x,revision=step500", 0.95)
    write(tmp_path / "other", other, day=2)
    assert refusal(read).code == "several_values"


def test_a_models_link_keeps_its_login_and_query_out_of_notes(read, rungs, tmp_path):
    write_all(tmp_path, rungs)
    write(tmp_path / "a", harness("pretrained=https://me:zqmarker@host", 0.9))
    write(tmp_path / "b", harness("pretrained=s3://out/50M-20x/step700?sig=zqmarker", 0.9, asked=5))
    assert "zqmarker" not in "".join(read().notes)


def test_lightevals_flag_after_the_shots_is_no_task(read, rungs, tmp_path):
    def document(row):
        general = {"model_name": f"{row.run}/step{row.step}"}
        return {"config_general": general, "results": {"custom|piqa|5|1": {"acc": row.acc_piqa}}}

    write_all(tmp_path, rungs, document)
    assert {task.name: task.shots for task in read().tasks} == {"piqa/acc": 5}


def test_results_are_found_whatever_their_name_and_order_of_keys(read, rungs, tmp_path):
    for row in rungs.itertuples():
        (tmp_path / f"{row.Index}.json").write_text(json.dumps(plain(row), sort_keys=True))
    (tmp_path / "other.json").write_text(json.dumps({"job": {"results": {"exit": 0}}}))
    assert_are_the_rungs(read(), rungs)


def test_a_task_named_by_a_path_loses_its_folders(read, rungs, tmp_path):
    def document(row):
        return plain(row) | {"results": {"/srv/zqmarker/tasks/piqa": {"acc,none": row.acc_piqa}}}

    write_all(tmp_path, rungs, document)
    scores = read("/srv/zqmarker/tasks/piqa/acc")
    (task,) = scores.tasks
    assert_are_the_rungs(scores, rungs, task.name)
    assert task.name.endswith("/piqa/acc")
    assert "zqmarker" not in task.name + "".join(scores.notes)
