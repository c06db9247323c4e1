"""`init` and `import`."""

import json
import re
import tomllib

import pandas as pd
import pytest

from bayes_forecast.cli import main
from bayes_forecast.formatting import printable
from bayes_forecast.readers import read_ladder, read_ladders
from tests.readers import writers
from tests.readers.checks import codes, counted, note
from tests.readers.marin import RUNS, TABLE, assert_is_marin, write_ladder_file


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill_in(path):
    """Answer a draft as its user would."""
    top, *sections = path.read_text().split("[[runs]]")
    for index, section in enumerate(sections):
        plan = RUNS[re.search(r"d\d+", section)[0]].iloc[0]
        sections[index] = re.sub(
            r'(\w+) = "FILL IN"', lambda key, p=plan: f"{key[1]} = {p[key[1]]}", section
        )
    path.write_text("[[runs]]".join([top, *sections]))


@pytest.mark.parametrize(
    ("writer", "pattern"),
    [
        (writers.csv_per_run, "*.csv"),
        (writers.wandb_panel, "*.csv"),
        (writers.tensorboard_events, "tb"),
        (writers.hugging_face, "*/checkpoint-10000/trainer_state.json"),
        (writers.lightning, "*/lightning_logs"),
        (writers.levanter_evaluations, "*/eval_metrics.jsonl"),
        (writers.megatron, "*.out"),
    ],
)
def test_a_filled_in_draft_reads_the_ladder(tmp_path, capsys, writer, pattern):
    metric, _ = writer(tmp_path)
    paths = [str(path.relative_to(tmp_path)) for path in tmp_path.glob(pattern)]
    assert main(["init", *paths, "--metric", metric, "--out", "drafts/ladder.toml"]) == 0
    assert "params of d768" in capsys.readouterr().out
    assert main(["import", "drafts/ladder.toml", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "unfilled_draft"
    fill_in(tmp_path / "drafts" / "ladder.toml")
    found, expected = (
        read_ladder("drafts/ladder.toml").to_table(),
        TABLE.sort_values(["run", "tokens"]),
    )
    assert found.run.tolist() == expected.run.tolist()
    assert found.tokens.tolist() == expected.tokens.tolist()
    assert found.loss.tolist() == pytest.approx(expected.loss.tolist(), rel=1e-6)


def test_a_draft_lists_the_metrics_to_choose_from(tmp_path, capsys):
    writers.hugging_face(tmp_path)
    assert main(["init", *RUNS, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["to_fill"][0] == "metric"
    assert '#   "eval_loss"' in (tmp_path / "ladder.toml").read_text()


def test_a_draft_takes_plans_from_a_runs_table(tmp_path, saved):
    saved("Step,a - loss,b - loss\n1,4,3.9\n2,3.8,3.7\n", "panel.csv")
    saved("Name,State,n_params,max_steps\na,crashed,61M,10\nb,finished,162M,2\n", "table.csv")
    assert main(["init", "panel.csv", "table.csv"]) == 0
    runs = tomllib.loads((tmp_path / "ladder.toml").read_text())["runs"]
    assert [(run["select"], run["params"], run["total_steps"]) for run in runs] == [
        ("a", 61e6, 10),
        ("b", 162e6, 2),
    ]


def test_import_reports_and_writes_a_table_that_reads_back(tmp_path, capsys):
    write_ladder_file(tmp_path, *writers.csv_per_run(tmp_path))
    assert main(["import", "ladder.toml"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"d2048 +16 +16,064 +741B +80% +2\.\d{4}", printed)
    assert note(read_ladder("ladder.toml"), "rolled_back") in printed
    ladder = read_ladder("ladder.csv")
    assert_is_marin(ladder)
    assert (ladder.metric, ladder.notes) == ("val_loss", ())


def test_import_takes_a_pattern(saved):
    path = saved(TABLE.rename(columns={"loss": "loss_a"}).assign(loss_b=2 * TABLE.loss).to_csv())
    assert main(["import", str(path), "--metric", "loss_*"]) == 0
    ladders = read_ladders("ladder.csv", metric="loss_*")
    assert_is_marin(ladders["loss_a"])
    assert (
        ladders["loss_b"].checkpoints.loss.tolist()
        == (2 * ladders["loss_a"].checkpoints.loss).tolist()
    )


def test_import_reads_a_log_that_is_not_yet_a_ladder(saved, capsys):
    assert main(["import", str(saved("step,loss\n10,4\n20,3\n")), "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["metrics"]
    assert summary["runs"][0]["last_step"] == 20
    assert summary["note_codes"] == ["not_a_ladder"]
    assert pd.read_csv("ladder.csv").loss.tolist() == [4, 3]


@pytest.mark.parametrize("command", ["init", "import"])
def test_nothing_is_overwritten_unasked_or_written_on_failure(tmp_path, saved, command):
    source, earlier = saved(TABLE.to_csv()), saved("mine", "earlier")
    assert main([command, str(source), "--out", "earlier"]) == 2
    assert (
        main(
            [command, str(saved("step,loss\n1,x\n", "bad.csv")), "--out", "earlier", "--overwrite"]
        )
        == 2
    )
    assert earlier.read_text() == "mine"
    assert main([command, str(source), "--out", "earlier", "--overwrite"]) == 0
    assert_is_marin(read_ladder(earlier))


def test_run_names_stay_text(tmp_path, saved, capsys):
    names = ["=cmd()", "+1", "-x", "@a", "[bold]\x07b", 'q"\\', "007"]
    table = pd.DataFrame(
        {"run": names, "total_flops": [10.0**n for n in range(18, 25)], "loss": 3.0}
    )
    source = str(saved(table.to_csv(index=False)))
    assert main(["import", source]) == main(["init", source]) == 0
    assert "[bold]\\x07b" in capsys.readouterr().out
    assert not re.search(r"^[=+\-@]", (tmp_path / "ladder.csv").read_text(), re.M)
    for written in ("ladder.csv", "ladder.toml"):
        assert list(read_ladder(written).plans.index) == sorted(names)


def test_printable_spells_out_control_characters():
    assert printable("a\x1b[2J\n\u202eé") == "a\\x1b[2J\\n\\u202eé"


def test_a_draft_guesses_sizes_and_lengths_and_says_so_until_they_are_checked(
    tmp_path, saved, capsys
):
    sizes = {"pythia-160m": 160e6, "gpt_1p4B_20Btok": 1.4e9, "moe-30B-A3B": 3e9}
    logs = [str(saved("step,tokens,loss\n100,1e8,4\n200,2e8,3\n", f"{name}.csv")) for name in sizes]
    assert main(["init", *logs, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["to_fill"], len(summary["guessed"])) == ([], 6)
    ladder = read_ladder("ladder.toml")
    assert ladder.plans.params.to_dict() == sizes
    assert set(ladder.plans.total_tokens) == {2e8}
    assert counted(ladder, "unchecked_guesses") == 6
    saved(re.sub("  # GUESS.*", "", (tmp_path / "ladder.toml").read_text()), "ladder.toml")
    assert "unchecked_guesses" not in codes(read_ladder("ladder.toml"))


def test_a_draft_takes_a_table_of_sizes_that_names_the_files(saved):
    logs = [str(saved("step,loss\n100,4\n200,3\n", f"logs/{name}.csv")) for name in "ab"]
    saved("run,params,total_steps,batch_tokens\na,61M,200,1M\nb,162M,400,1M\n", "sizes.csv")
    assert main(["init", *logs, "sizes.csv"]) == 0
    ladder = read_ladder("ladder.toml")
    assert ladder.plans[["params", "total_tokens"]].values.tolist() == [[61e6, 2e8], [162e6, 4e8]]
    assert "unchecked_guesses" not in codes(ladder)


def test_a_column_is_named_on_the_command_line(saved, capsys):
    source = str(saved("how_big,tokens,loss\n61M,1B,3.5\n162M,3B,3.1\n"))
    assert main(["import", source]) == 0
    assert re.search("how_big.*--column params=", capsys.readouterr().out)
    for command, out in (("import", "named.csv"), ("init", "named.toml")):
        assert main([command, source, "--column", "params=how_big", "--out", out]) == 0
        assert read_ladder(out).plans.params.tolist() == [162e6, 61e6]


@pytest.mark.parametrize(
    "words", [["import"], ["import", "--out", "ladder.csv"], ["init", "--out", "ladder.csv"]]
)
def test_a_source_is_never_the_output(saved, words):
    source = saved(TABLE.to_csv(), "ladder.csv")
    before = source.read_bytes()
    assert main([*words, str(source), "--overwrite"]) == 2
    assert source.read_bytes() == before
