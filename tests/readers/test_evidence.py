"""Nothing is dropped, merged or overruled on a guess, and what cannot be read is counted."""

import struct

import numpy as np
import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_ladders, read_live, read_runs
from tests.readers.checks import codes, counted, note, refused
from tests.readers.marin import TABLE, assert_is_marin
from tests.readers.writers import json_lines, write_events


def printed(points):
    return "".join(f"step {step} val_loss {loss:.4f}\n" for step, loss in points)


def losses(source, **options):
    return read_live(source, **options).rows.loss.tolist()


FALLING = [(100, 4.0), (200, 3.5), (300, 3.25), (400, 3.125)]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([(150, 3.75), (350, 3.2)], [4, 3.75, 3.5, 3.25, 3.2, 3.125]),
        ([(200, 3.51)], [4, 3.51, 3.25, 3.125]),
        ([(200, 3.51), (500, 3)], [4, 3.51, 3.25, 3.125, 3]),
        ([(200, 3.51), (300, 3.26)], [4, 3.51, 3.26]),
        ([(100, 4.01), (200, 3.51), (500, 3)], [4.01, 3.51, 3.25, 3.125, 3]),
        ([(100, 4.01), (200, 3.51), (350, 3.2), (500, 3)], [4.01, 3.51, 3.2, 3]),
    ],
    ids=["late", "redone", "redone on the way", "replayed", "two redone", "replayed anew"],
)
def test_only_a_replay_voids_later_points(saved, later, expected):
    assert losses(saved(printed(FALLING + later))) == expected


def test_an_old_checkpoint_evaluated_again_does_not_hide_a_failure(saved):
    log = read_live(saved(printed([*FALLING, (500, np.nan), (200, 3.5)])))
    assert log.rows.loss.isna().tolist() == [False] * 4 + [True]


def test_evaluations_that_are_redone_cost_nothing_while_training_goes_on(saved):
    records = [{"step": step, "train_loss": 3} for step in range(50, 401, 50)]
    records += [{"step": step, "val_loss": loss} for step, loss in FALLING + FALLING[:2]]
    assert losses(saved(json_lines(records)), metric="val_loss") == [4, 3.5, 3.25, 3.125]


def test_a_short_trial_in_the_same_folder_does_not_replace_a_run(tmp_path):
    write_events(tmp_path, [(step, {"loss": loss}) for step, loss in FALLING], started=1)
    write_events(tmp_path, [(100, {"loss": 4}), (200, {"loss": 3.5})], started=2)
    assert read_live(tmp_path).rows.groupby("run").step.max().tolist() == [400, 200]


def test_a_count_that_begins_again_while_the_loss_goes_on(saved):
    stages = pd.DataFrame([*FALLING, (100, 3.1), (200, 3.05)], columns=["step", "loss"])
    with refused("count_begins_again", "{'repeats': 'last'}"):
        read_live(stages)
    assert losses(stages, where={"repeats": "last"}) == [3.1, 3.05]
    assert losses(stages.assign(tokens=range(1, 7))) == stages.loss.tolist()


def test_tokens_that_fall_otherwise_than_by_a_restart_are_refused():
    table = pd.DataFrame(
        {"step": [1, 2, 3, 4], "tokens": [10, 20, 3, 40], "loss": [4, 3, 2.9, 2.8]}
    )
    with refused("stalled_tokens", "position 2"):
        read_live(table)


@pytest.mark.parametrize(
    ("choice", "expected"), [("first", [4, 3.5]), ("last", [5, 4.5]), ("mean", [4.5, 4])]
)
def test_two_unnamed_series_in_one_are_refused_until_one_is_chosen(saved, choice, expected):
    path = saved(printed([(100, 4), (100, 5), (200, 3.5), (200, 4.5)]))
    with refused("several_values", "line 2", "repeats"):
        read_live(path)
    assert losses(path, where={"repeats": choice}) == expected


def test_two_final_losses_in_a_table_are_refused():
    with refused("several_values", "3.125", "2.9"):
        read_runs(pd.DataFrame([*FALLING, (400, 2.9)], columns=["step", "loss"]))


def ranks(*lines):
    return "".join(f"[rank{rank}] step {step} loss {loss}\n" for rank, step, loss in lines)


def test_ranks_are_averaged_in_any_order_and_an_incomplete_step_waits(saved):
    text = ranks((0, 1, 4.0), (0, 2, 3.0), (1, 1, 5.0), (1, 2, 4.0), (0, 3, 2.0))
    log = read_live(saved(text))
    assert (log.rows.loss.tolist(), counted(log, "missing_ranks")) == ([4.5, 3.5], 1)


def test_one_ranks_failure_is_the_runs(saved):
    log = read_live(saved(ranks((0, 1, 4.0), (1, 1, 5.0), (0, 2, 3.0), (1, 2, "nan"))))
    assert str(log.rows.loss.tolist()) == "[4.5, nan]"


def test_a_curve_that_is_merely_rounded_is_not_held():
    steps = np.arange(1000, 1100)
    table = pd.DataFrame({"step": steps, "loss": (2 + 20 / steps**0.5).round(2)})
    assert len(read_live(table).rows) == 100


def test_planned_overfitting_is_no_divergence():
    table = pd.DataFrame({"tokens": [1e9, 2e9, 3e9, 4e9], "loss": [3.5, 3.0, 3.5, 4.0]})
    table = table.assign(params=1e8, total_tokens=4e9)
    assert read_runs(table)["loss"].account == {"kept": 3, "diverged_tail": 1}
    assert read_runs(table.assign(unique_tokens=1e8))["loss"].account == {"kept": 4}


@pytest.mark.parametrize(
    ("ending", "unread"),
    [
        ("step 500 val_loss: ???\nstep 600 val_loss: ???\n", 2),
        ("step=?? val_loss=9.1\n", 1),
        ("step 500 val_loss: 3,1\nsaved a checkpoint\n", 1),
        ("step 500 val_loss: ???\nstep 600 val_loss 3.0\n", 0),
        ("Saving the best model, whose val_loss: 3.125\n", 0),
        ("step 500 val_lo", 0),
    ],
)
def test_a_console_log_counts_its_latest_unread_lines(saved, ending, unread):
    assert read_live(saved(printed(FALLING) + ending)).unread_lines == unread


@pytest.mark.parametrize(
    ("text", "unread"),
    [
        ('{"step": 1, "loss": 4}\n{"step": 2, "loss": 3}\n{"step": 3, "loss": oops}\n', 1),
        ('{"step": 1, "loss": 4}\n{"step": 2, "loss": 3}\n{"it": 3, "loss": 9}\n', 1),
        ("step,loss\n1,4\n2,3\nTraceback (most recent call last)\n", 1),
        ("step,loss\n1,4\nresumed\n2,3\n", 0),
    ],
)
def test_a_table_counts_its_latest_unread_lines(saved, text, unread):
    log = read_live(saved(text))
    assert (log.rows.loss.tolist(), log.unread_lines) == ([4, 3], unread)


@pytest.mark.parametrize("mark", ["#", "# "])
def test_a_row_that_is_commented_out_is_counted_and_no_run(saved, mark):
    text = f"run,params,tokens,loss\na,1M,1B,4\n{mark}b,2M,2B,9\nc,3M,3B,3\n"
    ladder = read_runs(saved(text))["loss"]
    assert list(ladder.plans.index) == ["a", "c"]
    assert ladder.account == {"kept": 2, "commented_rows": 1}


def test_runs_that_are_all_numbered_with_a_hash_are_no_comments(saved):
    ladder = read_runs(saved("run,params,tokens,loss\n#1,1M,1B,4\n#2,2M,2B,3\n"))["loss"]
    assert list(ladder.plans.index) == ["#1", "#2"]


@pytest.mark.parametrize(
    ("ending", "later", "unread"),
    [
        ("50400,3.1\n500,3\n", [500], 0),
        ("5300,3.2\n", [], 1),
        ("1000,3\n", [1000], 0),
        ("5000,3\n", [5000], 0),
    ],
)
def test_a_line_glued_to_a_torn_one_gives_no_step(saved, ending, later, unread):
    text = "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in FALLING)
    log = read_live(saved(text + ending))
    assert (log.rows.step.tolist(), log.unread_lines) == ([100, 200, 300, 400, *later], unread)


@pytest.mark.parametrize(
    ("column", "gap", "runs"), [("dataset", 0.01, 2), ("which", 0.5, 2), ("shard", 0, 1)]
)
def test_curves_at_offset_steps_stay_apart(column, gap, runs):
    steps = np.arange(1000, 3000, 50)
    is_second = steps % 100 > 0
    table = pd.DataFrame({"step": steps, "loss": 2 + 20 / steps**0.5 + gap * is_second})
    table[column] = np.where(is_second, "pile", "c4")
    assert read_live(table).rows.groupby("run").size().tolist() == [40 // runs] * runs


@pytest.mark.parametrize("big", [1e9, 1e10, 9999])
def test_a_placeholder_is_no_loss_and_hides_no_failure(big):
    def read(*values):
        return losses(pd.DataFrame({"step": range(1, len(values) + 1), "loss": values}))

    assert read(big, big, 4, 3.5) == [4, 3.5]
    assert read(big, 4, big, 3.5, big) == [4, 3.5]
    assert read(4, 3.5, 3, big) == read(4, 3.5, 3, np.inf)


def test_folders_of_ranks_are_one_run(tmp_path):
    write_events(tmp_path / "rank_0", [(step, {"loss": loss}) for step, loss in FALLING], 0, 0)
    behind = [(step, {"loss": loss + 1}) for step, loss in FALLING[:3]]
    write_events(tmp_path / "rank_1", behind, 1, 0)
    assert losses(tmp_path) == [4.5, 4, 3.75]
    assert losses(f"{tmp_path}#rank_1") == [5, 4.5, 4.25]


@pytest.mark.parametrize("names", [("rank_4", "rank_8"), ("eval_60m", "eval_120m")])
def test_folders_that_only_look_like_ranks_or_splits_are_runs(tmp_path, names):
    for name in names:
        write_events(tmp_path / name, [(step, {"loss": loss}) for step, loss in FALLING], 0)
    assert set(read_live(tmp_path).rows.run) == set(names)


@pytest.mark.parametrize("tag", ["loss", "eval/loss"])
def test_folders_of_evaluation_sets_are_metrics(tmp_path, tag):
    for level, name in enumerate(["train", "eval_c4", "eval_pile"], 3):
        write_events(tmp_path / name, [(1, {tag if level > 3 else "loss": level})], 0)
    with refused("several_metrics"):
        read_live(tmp_path)
    assert losses(tmp_path, metric=f"eval_c4/{tag}") == [4]


def test_a_damaged_end_of_an_event_file_is_unread(tmp_path):
    path = write_events(tmp_path, [(step, {"loss": loss}) for step, loss in FALLING], 0)
    path.write_bytes(path.read_bytes() + bytes(100))
    assert read_live(tmp_path).unread_lines == 1


@pytest.mark.parametrize("field", ["half_val", "tensor_content"])
def test_bfloat16_scalars_are_read(tmp_path, field):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.types_pb2 import DT_BFLOAT16
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    bits = struct.pack("<f", 3.125)[2:]
    content = {"half_val": struct.unpack("<H", bits), "tensor_content": bits}[field]
    event = Event(step=10)
    event.summary.value.add(tag="loss", tensor={"dtype": DT_BFLOAT16, field: content})
    writer = EventFileWriter(str(tmp_path))
    writer.add_event(event)
    writer.close()
    assert losses(tmp_path) == [3.125]


def test_published_forecasts_are_not_read_back(tmp_path):
    write_events(tmp_path, [(100, {"loss": 4})], started=1)
    ours = write_events(tmp_path, [(100, {"loss": 9})], started=2)
    ours.rename(f"{ours}.bayes-forecast")
    assert losses(tmp_path) == [4]


def test_a_later_rollback_does_not_reach_back_past_until():
    steps = [100, 200, 300, 200, 300]
    table = pd.DataFrame({"step": steps, "loss": [4, 8, 9, 3.5, 3.25]})
    table["time"] = 1.7e9 + table.index
    log = read_live(table, until=1.7e9 + 2)
    assert (log.rows.loss.tolist(), log.reach.time.item()) == ([4, 8, 9], 1.7e9 + 2)


@pytest.mark.parametrize("unusable", [0.0, -0.5])
def test_one_metric_that_is_no_loss_does_not_stop_a_pattern(unusable):
    ladders = read_ladders(TABLE.assign(aux_loss=unusable), metric="*loss")
    assert list(ladders) == ["loss"]
    assert note(ladders["loss"], "unusable_metric").about == "aux_loss"


@pytest.mark.parametrize("name", ["val_perplexity", "eval/ppl", "PPL (wiki)"])
def test_a_column_named_as_a_perplexity_is_converted_once(name):
    table = TABLE.drop(columns="loss").assign(**{name: np.exp(TABLE.loss)})
    ladder = read_ladder(table)
    assert_is_marin(ladder)
    assert_is_marin(read_ladder(table, perplexity=True))
    assert_is_marin(read_ladder(ladder.to_table().assign(metric=name)))  # as `import` writes it


@pytest.mark.parametrize("name", ["log_ppl", "log perplexity", "ppl_suite/c4/loss"])
def test_a_logarithm_is_not_converted(name):
    ladder = read_ladder(TABLE.rename(columns={"loss": name}))
    assert "converted_perplexity" not in codes(ladder)
    assert_is_marin(ladder)


def test_a_count_that_begins_again_between_the_old_steps_is_not_sorted_in():
    table = pd.DataFrame([*FALLING, (90, 3.1)], columns=["tokens", "loss"])
    with refused("count_begins_again", "position 4"):
        read_live(table)


@pytest.mark.parametrize("folders", [("gpt_train", "gpt_val"), ("gpt/loss_train", "gpt/loss_val")])
def test_other_ways_of_keeping_splits_in_folders(tmp_path, folders):
    for folder, loss in zip(folders, (3, 4), strict=True):
        write_events(tmp_path / folder, [(100, {"loss": loss})], 0)
    rows = read_live(tmp_path, metric="val/loss").rows
    assert rows[["run", "loss"]].values.tolist() == [["gpt", 4]]


@pytest.mark.parametrize("count", ["1.5G", "1.5 B", "1500M", "1,500,000,000", "1.5e9"])
def test_printed_tokens_in_any_unit(saved, count):
    log = read_live(saved(f"step: 10 | consumed tokens: {count} | loss: 3.5\n"))
    assert log.rows.tokens.tolist() == [1.5e9]


@pytest.mark.parametrize(
    ("start", "params"),
    [
        ("num_params: 14,067,712\ntotal params: 14M", [14_067_712]),
        ("number of parameters: 14M", [14e6]),
        ("number of parameters: 0.01B", []),
    ],
)
def test_the_most_exact_printed_size_stands(saved, start, params):
    runs = read_runs(saved(f"{start}\n{printed(FALLING)}"))["val_loss"]
    assert runs.plans.params.dropna().tolist() == params


def test_a_broken_line_in_a_table_of_runs_is_refused(saved):
    with refused("bad_json", "line 2"):
        read_ladder(saved('{"params": 1e8, "D": 2e9, "loss": 3}\n{"params": 1e9, "loss": 2,}\n'))


@pytest.mark.parametrize("placeholder", ["0.0", "inf", "nan"])
def test_what_is_printed_before_the_first_evaluation_is_no_failure(saved, placeholder):
    shown = [placeholder] * 4 + [f"{loss:.4f}" for _, loss in FALLING for _ in range(4)]
    lines = [f"step {step} loss 3.{step} val_loss {loss}\n" for step, loss in enumerate(shown, 1)]
    assert losses(saved("".join(lines)), metric="val_loss") == [4, 3.5, 3.25, 3.125]


def test_close_values_at_every_step_are_not_taken_for_restarts(saved):
    with refused("several_values"):
        read_live(saved(printed([(100, 4), (100, 4.01), (200, 3.5), (200, 3.51)])))


@pytest.mark.parametrize("counter", ["it", "iter"])
def test_a_console_logs_step_may_be_named(saved, counter):
    text = "".join(f"step 7 | {counter} {step} | loss {loss}\n" for step, loss in FALLING)
    rows = read_live(saved(text), columns={"step": counter}).rows
    assert rows.step.tolist() == [100, 200, 300, 400]


def test_names_of_metrics_beside_values_are_not_runs(saved):
    path = saved("name,step,value\ntrain/loss,1,4\nval/loss,1,4.5\n")
    assert losses(path, metric="val/loss") == [4.5]


def test_checkpoints_that_only_their_names_place_are_not_finished_runs():
    table = pd.DataFrame({"model": ["a-step1", "a-step2"], "loss": [4, 3]})
    with refused("no_steps", "{'run': 'model'}"):
        read_runs(table.assign(params=1e8, total_tokens=2e9))
