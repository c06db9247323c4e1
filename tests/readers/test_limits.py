"""Limits, streaming, missing extras, and files that try to run code."""

import json
import pickle
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_ladder, read_live, table
from bayes_forecast.readers.sources import open_tables
from bayes_forecast.readers.wanted import Wanted
from tests.readers.checks import refused
from tests.readers.writers import json_lines, write_events

UNDER_A_CAP = """
import resource, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))
from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_live
for path in sys.argv[1:]:
    try:
        print(len(read_live(path).rows), "rows")
    except InputError as problem:
        print(problem.code)
optional = {"xarray", "openpyxl", "wandb", "mlflow", "tensorboard"}
print("imported:", *sorted(optional & set(sys.modules)))
"""


def test_limits_are_named_under_a_memory_cap(saved):
    def huge(start, name):
        with (path := saved(start, name)).open("r+b") as file:
            file.truncate(3 * 2**30)  # sparse, so it takes no disk
        return path

    deep = "[" * 300 + "]" * 300
    cases = {
        saved("step,loss\n1,3\n", "small.csv"): "1 rows",
        huge('{"log_history": [', "huge.json"): "file_too_large",
        huge('[\n {"step": 1,\n', "huge-list.json"): "file_too_large",
        huge("step,loss\n1,3\n", "huge.csv"): "line_too_long",
        huge('{"step": 1, "loss": 3}\n' * 2, "huge.jsonl"): "line_too_long",
        huge("step: 1  loss: 3.0\n", "huge.log"): "line_too_long",
        saved(
            "run,step,loss\n" + "".join(f"r{n},1,3\n" for n in range(5001)), "long.csv"
        ): "too_many_runs",
        saved("step," + ",".join(f"r{n}" for n in range(5001)) + "\n", "wide.csv"): "too_many_runs",
        saved(deep, "deep.json"): "nested_too_deep",
        saved("[" * 1_000_000, "deeper.json"): "nested_too_deep",
        saved(f'{{"step": 1}}\n{{"step": 2, "x": {deep}}}\n', "deep.jsonl"): "nested_too_deep",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", UNDER_A_CAP, *cases], text=True
    ).splitlines()
    assert output == [*cases.values(), "imported:"]


def test_brackets_in_text_and_100_levels_are_allowed(saved):
    record = {
        "step": 1,
        "loss": 3,
        "note": '\\"' + "[" * 200,
        "deep": json.loads("[" * 98 + "]" * 98),
    }
    assert len(read_live(saved(json.dumps([record]))).rows) == 1


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_DOCUMENT_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 20_000)
    with refused("file_too_large"):
        read_live(tmp_path / "bomb.xlsx")


@pytest.mark.parametrize("kind", ["csv", "json lines", "events"])
def test_series_that_were_not_asked_for_are_not_held(tmp_path, kind):
    others = {f"accuracy_{column}": 0.5 for column in range(40)}
    records = [{"step": step, "loss": 3.0, **others} for step in range(1, 4)]
    path = tmp_path / "log"
    if kind == "events":
        path = write_events(path, [(record["step"], record) for record in records], 0)
    elif kind == "csv":
        pd.DataFrame(records).to_csv(path)
    else:
        path.write_text(json_lines(records))
    (opened,) = open_tables(path, Wanted("loss"))
    assert opened.frame["loss"].astype(float).tolist() == [3, 3, 3]
    assert len(opened.frame.columns) < 12 < len(opened.names)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [0, 5])
def test_a_pickle_is_never_loaded(tmp_path, protocol):
    (tmp_path / "runs.pkl").write_bytes(pickle.dumps(Payload(tmp_path / "ran"), protocol))
    with pytest.raises(InputError):
        read_ladder(tmp_path / "runs.pkl")
    assert not (tmp_path / "ran").exists()


def test_a_cell_is_never_evaluated(saved):
    with refused("not_a_number"):
        read_live(saved("step,loss\n1,1+2\n"))


@pytest.mark.parametrize(
    ("module", "extra", "source"),
    [
        ("wandb", "wandb", "wandb://team/project/run"),
        ("mlflow", "mlflow", "mlflow+http://127.0.0.1:9"),
        ("tensorboard.compat.proto.event_pb2", "tensorboard", "events.out.tfevents.1.host"),
    ],
)
def test_a_missing_extra_gets_the_install_command(tmp_path, monkeypatch, module, extra, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.out.tfevents.1.host").write_bytes(bytes(40))
    monkeypatch.setitem(sys.modules, module, None)
    with refused("missing_extra", f"bayes-forecast[{extra}]"):
        read_live(source)
