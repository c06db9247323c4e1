"""One simulated run, with whatever can befall its log, comes back exactly from each format."""

import json
import sqlite3
import struct
from contextlib import closing
from dataclasses import dataclass

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_live, read_runs
from tests.readers.writers import json_lines

seeded = settings(derandomize=True, max_examples=12, deadline=None, database=None)
STRIDE, EVERY = 50, 200
METRIC = "val_loss"


@dataclass
class Simulated:
    records: list  # in the order of writing; `writer` says which process wrote each
    evaluations: dict  # the run that stands, by step

    @property
    def written(self):
        return sum(METRIC in record for record in self.records)


def loss_at(step, attempt):
    return round(2 + 20 / step**0.5 + attempt / 50, 4)


@st.composite
def runs(draw, *, second_writer=True):
    """Attempts that each go back to a checkpoint; the last one gets furthest."""
    records = []
    evaluations = {}
    start = 0
    attempts = draw(st.integers(1, 3))
    for attempt in range(attempts):
        end = max([start, *evaluations]) + EVERY * draw(st.integers(3, 5))
        for step in range(start + STRIDE, end + 1, STRIDE):
            record = {"step": step, "train_loss": loss_at(step + 7, attempt), "writer": attempt}
            records.append(record)
            if step % EVERY == 0:
                evaluations[step] = loss_at(step, attempt)
                records.append({"step": step, METRIC: evaluations[step], "writer": attempt})
        if attempt < attempts - 1:
            start = end - EVERY * draw(st.integers(0, 2))
    last = [record for record in records if record["writer"] == attempts - 1 and METRIC in record]
    mishap = draw(st.sampled_from(["none", "late", "second writer", "held"]))
    if mishap == "held":
        records = held(records)
    elif mishap != "none":
        moved = last if mishap == "second writer" else [draw(st.sampled_from(last[:-1]))]
        records = [record for record in records if record not in moved]
        writer = attempts if second_writer else attempts - 1
        records += [record | {"writer": writer} for record in moved]
    if draw(st.booleans()):
        for index, record in enumerate(records):
            record |= {"cache_size": 100 + index % 7, "percentage": index}
    return Simulated(records, evaluations)


def held(records):
    """As a progress bar prints them: the attempt's last evaluation on every line."""
    lines = {}
    latest = {}
    for record in records:
        writer = record["writer"]
        if METRIC in record:
            latest[writer] = {METRIC: record[METRIC]}
        key = (writer, record["step"])
        lines[key] = lines.get(key, {}) | record | latest.get(writer, {})
    return list(lines.values())


def fields(record):
    return {name: value for name, value in record.items() if name != "writer"}


def as_csv(records):
    return pd.DataFrame(map(fields, records)).to_csv(index=False, float_format="%.4f").encode()


def as_json_lines(records):
    return json_lines(map(fields, records)).encode()


def as_console(records):
    lines = []
    for record in map(fields, records):
        pairs = [
            f"{name}={value:{'.4f' if 'loss' in name else ''}}" for name, value in record.items()
        ]
        lines.append(f"2026-03-01 10:00:00 INFO {' '.join(pairs)}\n")
    return "".join(lines).encode()


def as_trainer_state(records):
    return json.dumps({"log_history": list(map(fields, records))}).encode()


def as_parquet(records):
    return pd.DataFrame(map(fields, records)).to_parquet()


def as_events(records):
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def summed(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    events = [Event(file_version="brain.Event:2")]
    for record in map(fields, records):
        events.append(Event(step=record.pop("step")))
        for tag, value in record.items():
            events[-1].summary.value.add(tag=tag, simple_value=value)
    contents = [event.SerializeToString() for event in events]
    return b"".join(summed(struct.pack("<Q", len(data))) + summed(data) for data in contents)


def in_one_file(encode):
    def write(folder, records):
        (folder / "log").write_bytes(encode(records))
        return folder / "log"

    return write


def in_event_files(folder, records):
    for writer in {record["writer"] for record in records}:
        own = [record for record in records if record["writer"] == writer]
        (folder / f"events.out.tfevents.{1772000000 + writer}.host").write_bytes(as_events(own))
    return folder


def in_mlflow(folder, records):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database, database:
        database.executescript("""
            PRAGMA synchronous = OFF;
            CREATE TABLE experiments AS SELECT 1 experiment_id, 'e' name, 'active' lifecycle_stage;
            CREATE TABLE runs AS SELECT 'a' run_uuid, 'hero' name, 1 experiment_id, 0 start_time,
                'active' lifecycle_stage;
            CREATE TABLE metrics (key, value, timestamp, run_uuid, step, is_nan);
            CREATE TABLE params (key, value, run_uuid);
            CREATE TABLE tags (key, value, run_uuid);
        """)
        for time, record in enumerate(map(fields, records)):
            step = record.pop("step")
            rows = [(key, value, time, step) for key, value in record.items()]
            database.executemany("INSERT INTO metrics VALUES (?, ?, ?, 'a', ?, 0)", rows)
    return folder / "mlflow.db"


STREAMS = {"csv": as_csv, "json lines": as_json_lines, "console": as_console, "events": as_events}
FORMATS = {name: in_one_file(encode) for name, encode in STREAMS.items()} | {
    "trainer state": in_one_file(as_trainer_state),
    "parquet": in_one_file(as_parquet),
    "event files": in_event_files,
    "mlflow": in_mlflow,
}


@pytest.mark.parametrize("kind", FORMATS)
@seeded
@given(run=runs())
def test_the_run_comes_back_and_the_books_balance(tmp_path_factory, kind, run):
    source = FORMATS[kind](tmp_path_factory.mktemp("run"), run.records)
    found = read_runs(source, metric=METRIC)[METRIC]
    assert len(found.plans) == 1
    assert found.checkpoints.step.tolist() == list(run.evaluations)
    assert found.checkpoints.loss.tolist() == pytest.approx(list(run.evaluations.values()), 1e-6)
    assert found.account["kept"] == len(run.evaluations)
    assert sum(found.account.values()) == run.written


@pytest.mark.parametrize("kind", STREAMS)
@seeded
@given(run=runs(second_writer=False), data=st.data())
def test_a_cut_at_any_byte_costs_the_last_record_at_most(tmp_path_factory, kind, run, data):
    path = tmp_path_factory.mktemp("cut") / "events.out.tfevents.1.host"

    def points(content):
        path.write_bytes(content)
        try:
            log = read_live(path, metric=METRIC)
        except InputError as problem:
            return problem.code
        assert log.unread_lines == 0
        return log.rows[log.rows.logged][["step", "loss"]].values.tolist()

    evaluations = [index for index, record in enumerate(run.records) if METRIC in record]
    index = data.draw(st.sampled_from(evaluations[1:]))
    before = STREAMS[kind](run.records[:index])
    whole = STREAMS[kind](run.records[: index + 1])
    allowed = [points(before), points(whole)]
    assert whole.startswith(before)
    assert all(isinstance(found, list) for found in allowed)
    # Most harm is done near the end of a record, where what is left still parses.
    for missing in {1, 2, 4, data.draw(st.integers(0, len(whole) - len(before)))}:
        assert points(whole[: len(whole) - missing]) in allowed
