"""`--where` and `--column`, which every command and function that reads takes."""

import inspect
import json

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.cli import main
from bayes_forecast.readers import read_ladder, read_runs
from tests.readers.checks import refused
from tests.readers.marin import TABLE, assert_is_marin
from tests.readers.writers import write_events

BOTH = pd.concat(
    [TABLE.assign(dataset="Web", lr=1e-3), TABLE.assign(dataset="code", lr=3e-3, loss=1.5)]
)


@pytest.mark.parametrize(
    "where", [{"dataset": "web"}, {"Data Set": "w*"}, {"lr": "1e-3"}, {"lr": [0.001, 0.5]}]
)
def test_rows_are_chosen_by_text_glob_or_number(saved, where):
    for source in (BOTH, saved(BOTH.to_csv(index=False))):
        ladder = read_ladder(source, where=where)
        assert_is_marin(ladder)
        assert ladder.account == {"kept": len(TABLE), "other_rows": len(TABLE)}


def test_a_mistaken_condition_lists_what_there_is():
    with refused("missing_column", "dataset"):
        read_ladder(BOTH, where={"corpus": "web"})
    with refused("no_rows", "Web, code"):
        read_ladder(BOTH, where={"dataset": "books"})


def test_runs_are_chosen_where_folders_name_them(tmp_path):
    for name in "abc":
        write_events(tmp_path / name, [(100, {"loss": 3})], 0)
    runs = read_runs(tmp_path, where={"run": ["a", "c"]})["loss"]
    assert (list(runs.plans.index), runs.account) == (["a", "c"], {"kept": 2, "other_runs": 1})


def test_a_ladder_file_is_chosen_from_by_its_own_values_and_its_sources(saved):
    saved("step,split,loss\n1,train,4\n1,val,4.5\n", "log.csv")
    runs = [f'[[runs]]\nname = "{name}"\nextra = {{recipe = "{name}"}}' for name in ("a", "b")]
    top = 'where = {split = "val"}\n[defaults]\nsource = "log.csv"'
    path = saved("\n".join([top, *runs]), "ladder.toml")
    found = read_runs(path, where={"recipe": "b"})["loss"].checkpoints
    assert found[["run", "loss"]].values.tolist() == [["b", 4.5]]
    assert read_runs(path, where={"split": "train"})["loss"].checkpoints.loss.tolist() == [4, 4]


def test_import_shows_the_account_and_a_draft_keeps_the_choice(saved, tmp_path, capsys):
    source = str(saved(BOTH.to_csv(index=False)))
    choice = ["--where", "dataset=web", "--where", "dataset=books"]
    assert main(["import", source, *choice, "--out", str(tmp_path / "out.csv"), "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["metrics"]
    assert summary["account"] == {"kept": len(TABLE), "other_rows": len(TABLE)}
    assert main(["init", source, *choice, "--out", str(tmp_path / "ladder.toml")]) == 0
    assert_is_marin(read_ladder(tmp_path / "ladder.toml"))


def test_every_function_that_reads_takes_both():
    functions = [getattr(bf, name) for name in bf.__all__]
    signatures = {f.__name__: inspect.signature(f) for f in functions if inspect.isfunction(f)}
    reading = {name for name, found in signatures.items() if "perplexity" in found.parameters}
    assert {"fit", "track", "backtest"} <= reading
    for name in reading:
        assert {"columns", "where"} <= set(signatures[name].parameters), name


def test_the_keywords_reach_the_reader():
    renamed = BOTH.rename(columns={"params": "weights"})
    model = bf.build_model(renamed, columns={"params": "weights"}, where={"dataset": "web"})
    assert model.coords["row"] == bf.build_model(TABLE).coords["row"]
