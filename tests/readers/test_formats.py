"""The Marin ladder reads back to the same table from every format."""

import json

import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_live
from tests.readers import writers
from tests.readers.checks import counted, untouched
from tests.readers.marin import ABANDONED, RUNS, TABLE, assert_is_marin, history, write_ladder_file

EXACT, FLOAT32, PRINTED = 1e-12, 1e-7, 1e-6


@pytest.mark.parametrize(
    ("writer", "tolerance"),
    [
        (writers.csv_per_run, EXACT),
        (writers.wandb_panel, EXACT),
        (writers.wandb_history_dump, EXACT),
        (writers.tensorboard_events, FLOAT32),
        (writers.tensorboard_tensors, FLOAT32),
        (writers.tensorboard_download, EXACT),
        (writers.hugging_face, EXACT),
        (writers.levanter_evaluations, EXACT),
        (writers.levanter_logger, EXACT),
        (writers.lightning, EXACT),
        (writers.megatron, PRINTED),
        (writers.torchtitan, PRINTED),
    ],
)
def test_logs_with_a_rollback(tmp_path, writer, tolerance):
    metric, settings = writer(tmp_path)
    path = write_ladder_file(tmp_path, metric, settings)
    with untouched(tmp_path):
        ladder = read_ladder(path)
    assert_is_marin(ladder, tolerance=tolerance)
    assert ladder.metric == metric
    assert counted(ladder, "rolled_back") == ABANDONED


def test_one_column_per_run(tmp_path):
    assert_is_marin(read_ladder(write_ladder_file(tmp_path, *writers.column_per_run(tmp_path))))


def nested(table):
    plans = table.drop(columns=["tokens", "step", "loss"]).drop_duplicates().to_dict("records")
    return [
        p | {"history": table[table.run == p["run"]][["tokens", "loss"]].to_dict("records")}
        for p in plans
    ]


TABLE_WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "csv with index": lambda table, path: table.to_csv(path),
    "tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "parquet": lambda table, path: table.astype({"run": "category"}).to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(
        path, index=False, startrow=2, startcol=1, engine="openpyxl"
    ),
    "json lines": lambda table, path: path.write_text(writers.json_lines(table.to_dict("records"))),
    "json lists": lambda table, path: path.write_text(json.dumps(table.to_dict("list"), indent=1)),
    "json nested": lambda table, path: path.write_text(json.dumps({"runs": nested(table)})),
    **{
        f"json {orient}": lambda table, path, orient=orient: table.to_json(
            path, orient=orient, double_precision=15
        )
        for orient in ("records", "columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("kind", TABLE_WRITERS)
def test_tables_are_recognised_by_content_and_the_later_row_wins(tmp_path, kind):
    rows = [
        RUNS[run].iloc[0].to_dict()
        | {"step": step, "tokens": step * RUNS[run].batch_tokens.iloc[0], "loss": loss}
        for run in RUNS
        for step, loss in history(run)
    ]
    TABLE_WRITERS[kind](pd.DataFrame(rows), tmp_path / "saved.xlsx")
    ladder = read_ladder((tmp_path / "saved.xlsx").rename(tmp_path / "no-extension"))
    assert_is_marin(ladder)
    assert counted(ladder, "rolled_back") == ABANDONED


@pytest.mark.parametrize(
    "frame",
    [
        TABLE,
        TABLE.set_index("run"),
        TABLE.sample(frac=1, random_state=0),
        TABLE.astype(object),
        TABLE.astype(str),
    ],
)
def test_data_frames_are_read_and_left_unchanged(frame):
    before = frame.copy()
    ladder = read_ladder(frame)
    assert_is_marin(ladder)
    assert ladder.notes == ()
    pd.testing.assert_frame_equal(frame, before)


def test_steps_with_a_batch_size_give_tokens():
    assert_is_marin(read_ladder(TABLE.drop(columns="tokens")))


def test_every_kind_of_event_gives_what_tensorboard_decodes(tmp_path):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    steps, writer = (
        [1, 127, 128, 2**14, 2**21 + 5, 2**35, 2**40, 2**52],
        EventFileWriter(str(tmp_path)),
    )
    for index, step in enumerate(steps):
        event = Event(step=step, wall_time=1.7e9 + index)
        for tag in ["other", "loss"][index % 2 :]:
            tensor = make_tensor_proto(5 - index / 4, dtype=["float32", "float64"][index % 2])
            event.summary.value.add(
                tag=tag, **{"tensor": tensor} if index % 3 else {"simple_value": 5 - index / 4}
            )
        writer.add_event(event)
        writer.add_event(Event(step=step, graph_def=b"loss" * index))
    writer.close()
    rows = read_live(tmp_path).rows
    assert rows[["step", "loss", "time"]].values.tolist() == [
        [s, 5 - i / 4, 1.7e9 + i] for i, s in enumerate(steps)
    ]


@pytest.mark.parametrize("kind", ["parquet", "xlsx", "json split"])
def test_a_table_is_left_as_it_was(tmp_path, kind):
    TABLE_WRITERS[kind](TABLE, tmp_path / "saved.xlsx")
    with untouched(tmp_path):
        assert_is_marin(read_ladder(tmp_path / "saved.xlsx"))
