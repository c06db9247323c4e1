"""A log that is being written can be caught at any byte."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.readers import read_ladder, read_live, read_runs
from tests.readers.checks import codes
from tests.readers.writers import megatron_line

COLUMNS = ["run", "step", "tokens", "loss", "lr", "date"]


@st.composite
def tables(draw):
    stride, decimals = draw(st.sampled_from([1, 250, 2000])), draw(st.integers(2, 6))
    steps = [stride * number for number in range(1, draw(st.integers(3, 6)))]
    losses = draw(st.lists(st.floats(1.5, 12), min_size=len(steps), max_size=len(steps)))
    columns = {
        "run": "große",
        "step": steps,
        "tokens": [step * 2_000_000 for step in steps],
        "loss": [f"{loss:.{decimals}f}" for loss in losses],
        "lr": "2.5e-04",
        "date": [f"2026-03-01T10:{minute:02}:00" for minute in range(len(steps))],
    }
    left_out = draw(st.sets(st.sampled_from(["run", "lr", "date"]))) | draw(
        st.sets(st.sampled_from(COLUMNS[1:3]), max_size=1)
    )
    return pd.DataFrame(columns), [
        name for name in draw(st.permutations(COLUMNS)) if name not in left_out
    ]


WRITERS = {
    "csv": lambda table, names: table[names].to_csv(index=False),
    "windows": lambda table, names: table[names].to_csv(index=False, lineterminator="\r\n"),
    "quoted": lambda table, names: table[names].to_csv(index=False, quoting=1),
    "json lines": lambda table, names: "".join(
        json.dumps(row, ensure_ascii=False) + "\n"
        for row in table[names].astype({"loss": float}).to_dict("records")
    ),
    "pairs": lambda table, names: "".join(
        " ".join(f"{name}={row[name]}" for name in dict.fromkeys(["step", *names])) + "\n"
        for row in table.to_dict("records")
    ),
    "megatron": lambda table, _: "".join(
        megatron_line(row.step, row.step, f"lm loss: {float(row.loss):E} | ")
        for row in table.itertuples()
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(drawn=tables(), data=st.data())
def test_a_log_cut_at_any_byte_gives_its_last_whole_line(tmp_path_factory, kind, drawn, data):
    path = tmp_path_factory.getbasetemp() / "live.log"

    def rows(content):
        path.write_bytes(content)
        return read_live(path).rows

    *earlier, last = WRITERS[kind](*drawn).encode().splitlines(keepends=True)
    before, line = b"".join(earlier), last.rstrip()
    without, whole = rows(before), rows(before + last)
    assert len(whole) == len(without) + 1
    # Most harm is done near the end of the line, where what is left still parses.
    for missing in {
        0,
        1,
        2,
        *data.draw(st.lists(st.integers(0, len(line)), min_size=2, max_size=2)),
    }:
        found = rows(before + line[: len(line) - missing])
        assert found.equals(without) or found.equals(whole), found
        assert missing or kind == "pairs" or found.equals(whole)


@pytest.mark.parametrize(
    "text",
    [
        "step,tokens,loss\n44000,88000000000,2.21\n46000,92000000000,2.21\n"
        "48000,96000000000,2.20\n50000,100000000000,2",
        "loss,tokens\n2.212,88000000000\n2.205,92000000000\n2.1983,96000000000\n2.1918,1000000000",
        "tokens,loss,params\n1B,3.1,61000000\n2B,3.0,61000000\n3B,2.9,61000000\n4B,2.8,6100",
        "tokens,loss,schedule\n1B,3.1,cosine\n2B,3.0,cosine\n3B,2.9,cosine\n4B,2.8,cosi",
    ],
)
def test_a_last_line_that_contradicts_the_rest_is_set_aside_whichever_cell_was_cut(saved, text):
    log, runs = read_live(saved(text)), read_runs(saved(text))["loss"]
    assert len(log.rows) == len(runs.checkpoints) == 3
    assert "half_written" in set(codes(log)) & set(codes(runs))


@pytest.mark.parametrize(
    "text",
    [
        "params,tokens,loss\n61M,1B,3.52\n162M,3B,3.15\n1B,20B,3",
        "loss,params,tokens\n3.52,61M,10B\n3.15,162M,30B\n3.1,1B,2B",
        "loss,tokens,params\n3.52,1B,100000000\n3.15,3B,100000000\n3.9,1B,10000000",
        "params,tokens,loss,run\n61M,1B,3.52,r10\n162M,3B,3.15,r11\n1B,20B,3,r1",
    ],
)
def test_a_typed_ladder_needs_no_last_line_break(saved, text):
    assert len(read_ladder(saved(text)).plans) == 3


def test_a_failure_on_the_last_line_is_not_mistaken_for_a_cut(saved):
    rows = read_live(saved("step,loss\n1,3.5123\n2,3.4123\n3,nan")).rows
    assert (rows.logged.all(), rows.loss.isna().tolist()) == (True, [False, False, True])
