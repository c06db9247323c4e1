"""A marker in an unused cell, a link, a password or a path appears in no output."""

import json
import traceback

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.cli import main
from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_ladder, read_live, read_runs
from tests.readers.checks import refused
from tests.readers.marin import TABLE

MARKER = "zqmarker"
seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)
PRIVATE_COLUMNS = {
    "hub_token": MARKER,
    "HF_API_KEY": TABLE.run.str[-1] + MARKER,
    "data_url": f"https://bucket.example/d.bin?signature={MARKER}" + TABLE.run.str[-1],
    "output_dir": f"/srv/{MARKER}/" + TABLE.run,
    "command": f"python train.py --data C:\\{MARKER}\\data",
    "cluster": MARKER,
    "notes": [f"{MARKER} {row}" for row in range(len(TABLE))],
}
WRITERS = {
    "csv": lambda table: table.to_csv(index=False),
    "json lines": lambda table: table.to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("command", ["import", "init"])
def test_unused_cells_and_folders_reach_no_output(saved, tmp_path, capsys, kind, command):
    table = TABLE.assign(**PRIVATE_COLUMNS)
    table.loc[3, "loss"] = 0  # so that a note names the file
    source = saved(WRITERS[kind](table), f"{MARKER}/runs")
    out = source.with_name("out")
    assert main([command, str(source), "--out", str(out)]) == 0
    shown = "".join(capsys.readouterr()) + out.read_text()
    assert MARKER not in shown
    assert str(tmp_path) not in shown


def test_secrets_links_and_paths_do_not_enter_a_ladder():
    ladder = read_ladder(TABLE.assign(**PRIVATE_COLUMNS).drop(columns="cluster"))
    assert MARKER not in ladder.to_table().to_csv() + "".join(ladder.notes)
    assert ladder.plans.data_url.nunique() == TABLE.run.str[-1].nunique()


@pytest.mark.parametrize("column", ["hub_token", "data_url"])
def test_a_private_column_that_tells_runs_apart_stays_out_of_their_names(saved, column):
    prefix = "https://host/" if column == "data_url" else ""
    rows = [f"a,{step},3,{prefix}{MARKER}{run}\n" for run in (1, 2) for step in (10, 20)]
    runs = read_runs(saved(f"run,step,loss,{column}\n{''.join(rows)}"))["loss"]
    assert list(runs.plans.index) == ["a", "a (2)"]


def test_runs_named_by_their_paths_keep_what_tells_them_apart():
    ladder = read_ladder(TABLE.assign(run=f"/srv/{MARKER}/" + TABLE.run + "/final"))
    assert set(ladder.plans.index) == set(TABLE.run + "/final")


@pytest.mark.parametrize(
    "content",
    [None, "", f"export KEY={MARKER}\n", "step,loss\n1,x\n", '{"a": [', '[[runs]]\nname = "a"\n'],
)
def test_a_refusal_names_the_file_but_not_its_folder(saved, tmp_path, capsys, content):
    path = tmp_path / MARKER / "log" if content is None else saved(content, f"{MARKER}/log")
    assert main(["import", str(path), "--out", str(tmp_path / "out"), "--json"]) == 2
    message = json.loads(capsys.readouterr().out)["error"]["message"]
    assert "log" in message
    assert MARKER not in message


@pytest.mark.parametrize(
    "address",
    [
        "nosuchscheme://someone:{}@127.0.0.1/store",
        "mlflow+postgresql+nosuchdriver://someone:{}@127.0.0.1/store#hero",
        "mlflow+postgresql+nosuchdriver://127.0.0.1/store?user=someone&password={}",
        "someone:{}@127.0.0.1/store.db",
    ],
)
@seeded
@given(signs=st.lists(st.text("/?#@:&=;% []'", min_size=1, max_size=2), max_size=3))
def test_no_part_of_a_password_is_in_a_message(address, signs):
    password = MARKER + "".join(sign + MARKER for sign in signs)
    with pytest.raises(InputError) as failure:
        read_live(address.format(password))
    assert MARKER not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("command", "train --hf-token {}"),
        ("environment", "WANDB_API_KEY={} DEBUG=1"),
        ("dataset", "[/srv/{}/c4]"),
        ("dataset", "someone:{}@host:5432/store"),
        ("dataset", "bucket.example/d.bin?sig={}"),
        ("sessionToken", "{}"),
        ("privateKey", "{}"),
        ("db_pass", "{}"),
    ],
)
def test_a_secret_that_forms_groups_does_not_enter_a_ladder(column, cell):
    cells = (MARKER + TABLE.run.str[-1]).map(cell.format)
    ladder = read_ladder(TABLE.assign(**{column: cells}))
    assert MARKER not in ladder.to_table().to_csv() + "".join(ladder.notes)


@pytest.mark.parametrize(
    ("name", "shown"),
    [(f"someone:{MARKER}@host/{{}}", "{}"), (f"{{}} on /srv/{MARKER}/c4", "{} on c4")],
)
def test_a_login_or_a_path_inside_a_runs_name_is_cut(name, shown):
    ladder = read_ladder(TABLE.assign(run=TABLE.run.map(name.format)))
    assert set(ladder.plans.index) == set(TABLE.run.map(shown.format))


def test_a_refused_schedule_is_not_quoted_if_it_is_a_path():
    with pytest.raises(InputError) as failure:
        read_ladder(TABLE.assign(schedule=f"/srv/{MARKER}/schedule.yaml"))
    assert MARKER not in str(failure.value)


def test_a_refusal_does_not_repeat_a_typed_path(saved, capsys):
    path = str(saved(TABLE.to_csv(), f"{MARKER}/runs.csv"))
    assert main(["import", path, "--out", path]) == 2
    with pytest.raises(SystemExit):
        main(["import", path, path])
    shown = capsys.readouterr().err
    assert shown.count("runs.csv") == 2
    assert MARKER not in shown


SETS = [f"eval//srv/{MARKER}/{place}/c4/loss" for place in ("old", "new")]
HISTORY = pd.DataFrame({"step": [1, 2], SETS[0]: [4.0, 3.5], SETS[1]: [5.0, 4.5]})
HISTORIES = {
    "columns": HISTORY.assign(**{f"C:\\Users\\{MARKER}\\x": [1, 2]}),
    "rows": HISTORY.melt("step", var_name="metric"),
    "panel": HISTORY.rename(columns={name: f"/srv/{MARKER}/a - {name}" for name in SETS}),
}


@pytest.mark.parametrize("layout", HISTORIES)
def test_metrics_named_by_paths_lose_their_folders_and_stay_apart(saved, layout):
    path = saved(HISTORIES[layout].to_csv(index=False))
    with refused("several_metrics") as failure:
        read_live(path)
    assert MARKER not in str(failure.value)
    for typed, shown in zip(SETS, failure.value.candidates, strict=True):
        assert shown.endswith("/c4/loss")
        for name in (typed, shown):
            log = read_live(path, metric=name)
            assert (log.metric, log.rows.loss.tolist()) == (shown, HISTORY[typed].tolist())
    for ladder in read_runs(path, metric="*c4*").values():
        assert MARKER not in ladder.metric + ladder.to_table().to_csv() + "".join(ladder.notes)


@pytest.mark.parametrize("key", ["params", "schedule", "phases", "mix_effect", "select"])
def test_a_refused_value_of_a_ladder_file_is_not_quoted_if_it_is_a_path(saved, key):
    saved(TABLE.to_csv())
    text = f'[[runs]]\nname = "a"\nsource = "runs.csv"\n{key} = "/srv/{MARKER}/x"\n'
    with pytest.raises(InputError) as failure:
        read_ladder(saved(text, "ladder.toml"))
    assert MARKER not in str(failure.value)


@pytest.mark.parametrize(
    "text",
    [
        f"export HF_TOKEN={MARKER}, loss=x\na,1\na,2\n",
        f"wandb login {MARKER}\nepoch 1 done\nepoch 2 done\n",
        f"Logged in with {MARKER}, loss scaling is on\nStarting, please wait\n",
    ],
)
def test_a_logs_first_line_is_not_quoted_as_a_header(saved, text):
    with refused("unknown_format") as failure:
        read_live(saved(text))
    assert MARKER not in str(failure.value)
