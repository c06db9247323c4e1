"""What is dropped or converted, and that each is counted."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_live, read_runs
from tests.readers.checks import codes, counted, note, refused
from tests.readers.marin import TABLE, assert_is_marin
from tests.readers.writers import json_lines, megatron_line, write_events


def cleaned(saved, losses, first_step=1):
    rows = "".join(f"{step},{loss}\n" for step, loss in enumerate(losses, first_step))
    runs = read_runs(saved(f"step,loss\n{rows}"))["loss"]
    return runs.checkpoints.loss.tolist(), runs


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        ("0", "zero_loss"),
        ("-1", "placeholder_loss"),
        ("1.7976931348623157e+308", "infinite_loss"),
        ("1.8e308", "infinite_loss"),
        ("NaN", "nan_loss"),
        ("", "blank_loss"),
    ],
)
def test_signals_are_not_data(saved, cell, code):
    losses, runs = cleaned(saved, [4, cell, 3])
    assert (losses, counted(runs, code)) == ([4, 3], 1)
    assert "row 3" in note(runs, code)


def test_an_evaluation_at_step_0(saved):
    losses, runs = cleaned(saved, [11, 4, 3], first_step=0)
    assert (losses, counted(runs, "step_zero")) == ([4, 3], 1)


def test_a_diverged_run_keeps_what_came_before(saved):
    losses, runs = cleaned(saved, [4, 3.5, 3.2, 6, 9, "nan", "nan"])
    assert (losses, counted(runs, "diverged_tail")) == ([4, 3.5, 3.2], 4)


def test_a_spike_that_recovers_is_left_to_the_model(saved):
    assert cleaned(saved, [4, 3.5, 9, 3.3, 3.2])[0] == [4, 3.5, 9, 3.3, 3.2]


def test_a_run_without_a_usable_loss_is_named():
    ladder = read_ladder(TABLE.assign(loss=TABLE.loss.mask(TABLE.run == "d768", math.inf)))
    assert "d768" not in ladder.plans.index
    assert "d768" in note(ladder, "silent_runs")


def test_a_rising_metric_is_not_taken_for_a_divergence():
    with refused("rising_metric"):
        read_ladder(TABLE.assign(reward=TABLE.tokens / TABLE.total_tokens), metric="reward")


def test_running_totals_in_a_history_are_not_a_plan(saved):
    log = read_live(saved("_step,total_tokens,total_flops,loss\n1,100,1e9,4\n2,200,2e9,3\n"))
    assert (log.rows.tokens.tolist(), log.plans) == ([100, 200], None)


def test_a_column_named_loss_is_converted_from_perplexity_only_on_request():
    table = TABLE.assign(loss=np.exp(TABLE.loss + 1))
    suspected = read_ladder(table)
    assert suspected.checkpoints.loss.min() == table.loss.min()
    assert codes(suspected) == ["suspected_perplexity"]
    converted = read_ladder(TABLE.assign(loss=np.exp(TABLE.loss)), perplexity=True)
    assert_is_marin(converted)
    assert counted(converted, "converted_perplexity") == 77
    with refused("not_a_perplexity"):
        read_ladder(TABLE.assign(loss=0.8), perplexity=True)


@pytest.mark.parametrize(
    "log",
    [
        "step,loss,lr\n1,3.5123,1\n2,3.4123,1\n3,3.3",
        "step,loss\n1,3.5123\n2,3.4123\n3,3.3",
        "step,loss\n1,3.5123\n2,3.4123\n3,3.",
        '"step","loss"\n"1","3.5123"\n"2","3.4123"\n"3","3.3',
        '{"step": 1, "loss": 3.5123}\n{"step": 2, "loss": 3.4123}\n{"step": 3, "loss": 3.3',
        "step:  1  loss:  3.5123\nstep:  2  loss:  3.4123\nstep:  3  loss:  3.3",
    ],
)
def test_a_half_written_last_line(saved, log):
    live = read_live(saved(log))
    assert live.rows.loss.tolist() == [3.5123, 3.4123]
    assert codes(live) == ["half_written"]


def test_a_broken_line_in_the_middle_is_counted(saved):
    live = read_live(saved('{"step": 1, "loss": 4}\n{"step": 2, "lo\n{"step": 3, "loss": 3}\n'))
    assert live.rows.step.tolist() == [1, 3]
    assert (counted(live, "unread_lines"), live.unread_lines) == (1, 0)


def test_half_a_json_document_says_where_it_stops(saved):
    with refused("bad_json", "line 2"):
        read_live(saved('{"log_history": [\n {"step": 1, "lo'))


@pytest.mark.parametrize(
    ("offset", "points", "code"),
    [(20, 9, "damaged_events"), (2, 7, "damaged_rest"), (None, 9, "half_written")],
)
def test_damaged_event_files_say_what_was_lost(tmp_path, offset, points, code):
    path = write_events(tmp_path, [(step, {"loss": 3}) for step in range(1, 11)], 0)
    content = bytearray(path.read_bytes())
    record_length = content.rfind(b"loss") - content.rfind(b"loss", 0, content.rfind(b"loss"))
    if offset is None:
        del content[-5:]
    else:
        content[-3 * record_length + offset] ^= 0xFF
    path.write_bytes(content)
    live = read_live(path)
    assert len(live.rows) == points
    assert codes(live) == [code]


def test_megatron_leaves_out_a_nan_loss(saved):
    rows = read_live(saved(megatron_line(1, 256) + megatron_line(2, 512, loss=""))).rows
    assert rows.logged.all()
    assert rows.loss.isna().tolist() == [False, True]


def test_tokens_and_learning_rate_come_from_neighbouring_records(saved):
    records = [
        {"step": step, "tokens": tokens, "lr": 1 / step} for step, tokens in ((10, 100), (20, 300))
    ]
    records.insert(1, {"step": 10, "loss": 4})
    records += [{"step": 25, "loss": 3}]
    runs = read_runs(saved(json_lines(records)))["loss"]
    assert runs.checkpoints[["tokens", "lr"]].values.tolist() == [[100, 0.1], [400, 0.05]]
    assert counted(runs, "interpolated_tokens") == 1


def test_a_planned_step_count_becomes_tokens_at_the_logged_rate(saved):
    log = "  seq_length .... 10\n" + megatron_line(100, 100) + megatron_line(200, 500)
    runs = read_runs(saved(log))["lm loss"]
    assert runs.checkpoints.tokens.tolist() == [1000, 5000]
    assert runs.plans.total_tokens.tolist() == [5000 + 40 * 19_800]


def test_hugging_faces_closing_mean_is_not_a_metric(saved):
    entries = [{"step": 5, "loss": 4, "num_input_tokens_seen": 0}, {"step": 5, "train_loss": 6}]
    live = read_live(saved(json.dumps({"log_history": entries})))
    assert live.rows.loss.tolist() == [4]
    assert live.rows.tokens.isna().all()


def test_parquet_keeps_nan_apart_from_null(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as parquet

    parquet.write_table(
        pa.table({"step": [1, 2, 3], "loss": [4.0, math.nan, None]}), tmp_path / "live"
    )
    assert read_live(tmp_path / "live").rows.logged.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("log", "metric", "expected"),
    [
        (
            "step 00249/02000 (12.50%) | loss: 4.01 | lrm: 1.00\n"
            "Step 00250 | Validation bpb: 1.23\n",
            "val/bpb",
            1.23,
        ),
        (
            "step 250: train loss 4.0123, val loss 4.0456\niter 250: loss 3.98, time 6ms\n",
            "val/loss",
            4.0456,
        ),
    ],
)
def test_nanochat_and_nanogpt(saved, log, metric, expected):
    rows = read_live(saved(log), metric=metric).rows
    pd.testing.assert_frame_equal(
        rows[["step", "loss"]], pd.DataFrame({"step": [250.0], "loss": [expected]})
    )
