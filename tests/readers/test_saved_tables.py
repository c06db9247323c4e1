"""Tables as people really save them give the clean result, or a message that names the cause."""

import re

import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_ladders, read_live, read_runs
from bayes_forecast.readers.sources import text
from tests.readers.checks import codes, counted, note, refused

CLEAN = """\
run,params,total_tokens,tokens,loss
große,162000000,3200000000,1600000000,3.321
große,162000000,3200000000,3200000000,3.154
small,61000000,1200000000,600000000,3.702
small,61000000,1200000000,1200000000,3.521
"""
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def grouped(table, mark, quote=""):
    return re.sub(
        r"\d{7,}", lambda number: quote + f"{int(number[0]):,}".replace(",", mark) + quote, table
    )


SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes after spaces": re.sub(r"([^,\n]+)", r'"\1"', CLEAN).replace(",", ", "),
    "decimal commas": EUROPEAN,
    "thousands points": grouped(EUROPEAN, "."),
    "thousands spaces": grouped(EUROPEAN, "\u00a0"),
    "thousands commas": grouped(CLEAN, ",", '"'),
    "suffixes": CLEAN.replace("162000000", "162M")
    .replace("3200000000", "3.2 B")
    .replace("61000000", "6.1e7"),
    "units in the header": CLEAN.replace("params", "params (M)")
    .replace("162000000", "162")
    .replace("61000000", "61"),
    "header case": f" Run ,PARAMS,Total Tokens,Tokens,Loss\n{BODY}",
    "usual names": f"name,n_params,planned_tokens,D,val_loss\n{BODY}",
    "title": f"Loss of our runs\nName,Somebody\n\n{CLEAN}",
    "separator line": f"sep=;\n{EUROPEAN}",
    "blank rows": CLEAN.replace("\nsmall", "\n\n,,,,\n  \nsmall"),
    "comment": CLEAN.replace("\nsmall", "\n# retrained, twice\nsmall"),
    "files joined": CLEAN.replace("3.154\n", f"3.154\n{HEADER}\n"),
    "trailing commas": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "totals": f"{CLEAN}Total,446000000,8800000000,6600000000,13.698\n",
    "no last line end": CLEAN.rstrip(),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "note over two lines": f"{HEADER},note\n" + BODY.replace("\n", ',"one,\ntwo"\n'),
    "markdown": "".join(
        f"| {row.replace(',', ' | ')} |\n" for row in [HEADER, "-,-,-,-,-", *BODY.split()]
    ),
}


@pytest.mark.parametrize("block_length", [text.BLOCK_LENGTH, 120])
@pytest.mark.parametrize("variant", SAME)
def test_same_result(saved, monkeypatch, variant, block_length):
    expected = read_ladder(saved(CLEAN)).to_table()
    monkeypatch.setattr(text, "BLOCK_LENGTH", block_length)
    pd.testing.assert_frame_equal(
        read_ladder(saved(SAME[variant])).to_table().drop(columns="note", errors="ignore"), expected
    )


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings(tmp_path, encoding):
    (tmp_path / "runs.csv").write_text(CLEAN, encoding=encoding)
    ladder = read_ladder(tmp_path / "runs.csv")
    assert list(ladder.plans.index) == ["große", "small"]
    assert ladder.checkpoints.loss.tolist() == [3.321, 3.154, 3.702, 3.521]


@pytest.mark.parametrize(
    ("old", "new", "code", "place"),
    [
        ("3.702", "-3.7", "negative_loss", "row 4, column 'loss'"),
        ("3.702", "#DIV/0!", "not_a_number", "row 4, column 'loss'"),
        ("3.702", '"3,702"', "ambiguous_number", "row 4, column 'loss'"),
        ("3.702", "3,702", "ragged_row", "row 4"),
        ("61000000", "0", "bad_value", "row 4, column 'params'"),
        ("61000000", "inf", "bad_value", "row 4, column 'params'"),
        ("61000000", "10\u2078", "not_a_number", "row 4, column 'params'"),
        ("61000000", "", "missing_column", "row 4: run 'small'"),
        (",600000000", ",-6e8", "bad_value", "row 4, column 'tokens'"),
        (",600000000", ",", "blank_cell", "row 4, column 'tokens'"),
        (",600000000", ",1.3B", "past_the_end", "row 4, column 'tokens'"),
        ("61000000,1200000000,6", "62M,1200000000,6", "two_values", "row 5, column 'params'"),
        ("small,61000000,1200000000,6", ",61M,1200000000,6", "blank_cell", "row 4, column 'run'"),
        ("small,61000000,1200000000,6", '"small,61M,1200000000,6', "open_quote", "row 4"),
        ("loss", "accuracy", "no_metric", "accuracy"),
        ("total_tokens", "notes", "missing_column", "total_tokens"),
        ("total_tokens", "tokens", "duplicate_column", "'tokens'"),
        (",tokens", ",step", "step_axis", "columns={'tokens': 'step'}"),
        (BODY, BODY[: BODY.index("small")], "one_rung", "große"),
        (BODY, "", "no_rows", ""),
        (CLEAN, "", "no_rows", ""),
        (CLEAN, BODY, "unknown_format", "header"),
    ],
)
def test_bad_input_names_the_file_and_the_place(saved, old, new, code, place):
    path = saved(CLEAN.replace(old, new))
    with refused(code, path.name, place):
        read_ladder(path)


def test_a_late_windows_accent_is_read(tmp_path):
    rows = "".join(f"plain,{step},3.1234\n" for step in range(1, 5000))
    (tmp_path / "live.csv").write_text(f"run,step,loss\n{rows}café,1,3.1234\n", encoding="cp1252")
    assert read_live(tmp_path / "live.csv").rows.run.iloc[-1] == "café"


@pytest.mark.parametrize("name", ["日本語", "Ωμέγα", "é", "█▍ 👩", "a\u2013b"])
def test_utf_8_is_never_taken_for_another_encoding(saved, name):
    assert name in read_ladder(saved(CLEAN.replace("große", name))).plans.index


def test_a_missing_file(tmp_path):
    with refused("missing_file", "typo.csv"):
        read_ladder(tmp_path / "typo.csv")


def test_repeated_seeds_of_one_size_are_one_rung(saved):
    with refused("one_rung"):
        read_ladder(saved("run,params,tokens,loss\na,1B,20B,3\nb,1B,20B,3.01\n"))


@pytest.mark.parametrize("header", ["N,D,loss", "n,d,loss", "params,total_tokens,loss"])
def test_final_losses_without_names(saved, header):
    ladder = read_ladder(saved(f"{header}\n1B,20B,2.8\n1B,20B,2.81\n70B,15T,1.9\n"))
    assert list(ladder.plans.index) == ["1B-20B", "1B-20B (2)", "70B-15T"]
    assert ladder.progress.tolist() == [1, 1, 1]
    assert ladder.flops.iloc[-1] == pytest.approx(6.3e24)


def test_a_width_named_d_is_not_tokens(saved):
    ladder = read_ladder(
        saved("run,params,total_tokens,d,loss\na,1B,20B,768,3\nb,2B,40B,1024,2.8\n")
    )
    assert ladder.checkpoints.tokens.tolist() == [20e9, 40e9]


def test_compute_only_past_int64(saved):
    ladder = read_ladder(saved("run,total_flops,loss\na,120000000000000000000,3\nb,1e21,2.8\n"))
    assert ladder.flops.tolist() == [1.2e20, 1e21]
    assert ladder.plans.params.isna().all()


def test_seeds_that_share_a_name_stay_apart(saved):
    ladder = read_ladder(
        saved("run,seed,params,tokens,loss\na,1,1B,20B,3\na,2,1B,20B,3.1\nb,1,2B,40B,2.8\n")
    )
    assert list(ladder.plans.index) == ["a seed 1", "a seed 2", "b seed 1"]


def test_a_runs_table_loses_its_crashed_runs(saved):
    rows = [
        "x,crashed,9,124M,2B,3e-4,3.41",
        "x,finished,9,51M,1B,3e-4,3.52",
        "x,finished,9,251M,5B,1e-4,3.12",
    ]
    ladder = read_ladder(
        saved("\n".join(["Name,State,Runtime,n_params,tokens,lr,eval/loss,Created", *rows, ""]))
    )
    assert ladder.checkpoints.loss.tolist() == [3.12, 3.52]
    assert ladder.checkpoints.lr.isna().all()
    assert counted(ladder, "unfinished_runs") == 1


def test_a_rounded_planned_length_is_accepted_and_reported(saved):
    ladder = read_ladder(saved(CLEAN.replace("1200000000,3.521", "1203000000,3.521")))
    assert ladder.plans.total_tokens["small"] == 1.203e9
    assert "1,203,000,000" in note(ladder, "rounded_length")


def test_several_metrics_are_listed_or_read_by_pattern(saved):
    path = saved(f"{HEADER}_web,loss_code,loss_scale\n" + BODY.replace("\n", ",1.5,65536\n"))
    with refused("several_metrics", "loss_web, loss_code"):
        read_ladder(path)
    assert read_ladder(path, metric="Loss Code").metric == "loss_code"
    ladders = read_ladders(path, metric="loss_*")
    assert {name: ladder.checkpoints.loss[0] for name, ladder in ladders.items()} == {
        "loss_web": 3.321,
        "loss_code": 1.5,
    }


def test_one_row_per_metric(saved):
    path = saved("key,value,step\nval_loss,3.5,10\nacc,0.2,10\nval_loss,3.4,20\n")
    log = read_live(path)
    assert (log.metric, log.rows.loss.tolist()) == ("val_loss", [3.5, 3.4])


def test_a_column_of_remarks_is_not_a_run(saved):
    log = read_live(saved("step,a,b,remarks\n1,4,3.9,fine\n2,3.8,3.7,\n"))
    assert log.rows.run.tolist() == ["a", "a", "b", "b"]


def test_other_measures_are_not_runs(saved):
    with refused("no_metric"):
        read_live(saved("step,val_acc,mfu\n1,0.3,0.4\n"))


def test_averaged_and_sampled_exports_are_pointed_out(saved):
    panel = read_live(saved("Step,a - loss,a - loss__MIN,a - loss__MAX\n1,4,3.9,4.1\n2,3,3,3\n"))
    assert counted(panel, "averaged_export") == 1
    download = read_live(
        saved("Wall time,Step,Value\n" + "".join(f"0,{n + 1},3\n" for n in range(1000)))
    )
    assert "sampled_export" in codes(download)


def test_a_panel_against_tokens_ignores_its_step_columns(saved):
    log = read_live(
        saved("throughput/total_tokens,a - b - _step,a - b - loss\n1000,1,4\n2000,2,3\n")
    )
    assert log.rows[["run", "tokens", "loss"]].values.tolist() == [
        ["a - b", 1000, 4],
        ["a - b", 2000, 3],
    ]


def test_an_accent_in_the_very_last_byte_costs_no_row(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_bytes("step,loss,run\n1,4.0,crème\n1,3.0,café".encode("cp1252"))
    losses = read_runs(path)["loss"].checkpoints.set_index("run").loss
    assert losses.to_dict() == {"crème": 4, "café": 3}


FINALS = [("a", "60M", "1.2B", "3.79"), ("b", "125M", "2.5B", "3.37"), ("c", "1B", "20B", "2.58")]
ROWS = "".join(",".join(row) + "\n" for row in FINALS)
PAPERS = {
    "errors": "Model,Params,Tokens,Loss\n" + ROWS.replace("\n", " ± 0.01\n"),
    "bold and footnote": "**Model**,Params,Tokens,Loss\n"
    + ROWS.replace("2.58", "**2.58** ± 0.01").replace("3.37", "3.37*").replace("c,", "**c**,"),
    "second table": f"Model,Params,Tokens,Loss\n{ROWS}\nScores\nModel,PIQA,ARC\na,0.6,0.3\n",
    "groups above": f",Size,,Result\nModel,Params,Tokens,Loss\n{ROWS}",
    "split below": "Model,Params,Tokens,Loss,\n,,,val,train\n" + ROWS.replace("\n", ",2\n"),
    "split above": ",,,Val,Train\nModel,Params,Tokens,Loss,Loss\n" + ROWS.replace("\n", ",2\n"),
    "units below": "Model,Params,Tokens,Loss\n,(M),(B),\n"
    + ROWS.replace("M", "").replace("1B,", "1000,").replace("B", ""),
    "prose around": "Our runs:\n\n| Model | Params | Tokens | Loss |\n|---|--:|--:|--:|\n"
    + "".join(f"| {' | '.join(row)} |\n" for row in FINALS)
    + "\n3 runs, all of them on C4.\n\n| Model | PIQA |\n|---|---|\n| a | 0.6 |\n",
    "latex": "\\begin{tabular}{lrrr}\nModel & Params & Tokens & \\textbf{Loss} \\\\ \\hline\n"
    + "".join(f"{' & '.join(row[:3])} & ${row[3]} \\pm 0.01$ \\\\\n" for row in FINALS)
    + "\\end{tabular}\n",
}


@pytest.mark.parametrize("layout", PAPERS)
def test_tables_as_papers_lay_them_out(saved, layout):
    metric = "*val*" if layout.startswith("split") else None
    table = read_ladder(saved(PAPERS[layout]), metric=metric).to_table()
    assert table[["run", "params", "tokens", "loss"]].values.tolist() == [
        ["a", 60e6, 1.2e9, 3.79],
        ["b", 125e6, 2.5e9, 3.37],
        ["c", 1e9, 20e9, 2.58],
    ]


def test_a_log_goes_on_under_a_header_with_more_columns(saved):
    log = read_live(saved("step,loss\n1,4\nlr,step,loss\n0.1,2,3\n"))
    assert log.rows[["step", "loss"]].values.tolist() == [[1, 4], [2, 3]]


def finals(source, **keywords):
    table = read_ladder(source, **keywords).to_table().sort_values("params")
    return table[["params", "loss"]].to_numpy().tolist()


FINALS = [[2e7, 3.91], [6e7, 3.45]]
RUNS = pd.DataFrame({"run": ["a", "b"], "params": [2e7, 6e7], "tokens": 1e9, "loss": [3.91, 3.45]})


def tabular(row):
    rows = [row % (name, size, loss) for name, size, loss in (("a", 2, 3.91), ("b", 6, 3.45))]
    return "\n".join([r"\begin{tabular}{lrrr}", r"Model & $N$ & $D$ & Loss \\", *rows, ""])


@pytest.mark.parametrize(
    "table",
    [
        tabular(r"%s & %d0M & 1B & %s\tnote{5} \\"),
        tabular(r"%s & $%d \times 10^{7}$ & $1\cdot10^9$ & $%s_{\pm 0.01}$ \\"),
        tabular(r"%s & %d0\,M & 1B & \cellcolor{gray!20}%s \\[2pt]"),
        RUNS.to_string() + "\n",
        '"run" "params" "tokens" "loss"\n"1" "a" 2e7 1e9 3.91\n"2" "b" 6e7 1e9 3.45\n',
        RUNS.to_csv(index=False) + "Mean,4e7,1e9,3.68\n",
        RUNS.assign(Status="FINISHED").to_csv(index=False) + "c,9e7,1e9,5.5,FAILED\n",
        RUNS.assign(state="completed").to_csv(index=False) + "c,9e7,1e9,5.5,running\n",
    ],
)
def test_only_the_finished_runs_own_figures_are_read(saved, table):
    assert finals(saved(table)) == FINALS


def test_a_commands_argument_never_joins_a_number(saved):
    with refused("not_a_number"):
        finals(saved(tabular(r"%s & %d0M & 1B & %s\textsuperscript{5} \\")))


@pytest.mark.parametrize("symbol", "\u2248\u2193\u2713\u2212")
def test_symbols_in_utf_8_are_not_garbled(saved, symbol):
    names = [f"{symbol}a", f"{symbol}b"]
    ladder = read_ladder(saved(RUNS.assign(run=names).to_csv(index=False)))
    assert sorted(ladder.plans.index) == names


def test_a_visible_sheet_comes_before_a_hidden_one(tmp_path):
    with pd.ExcelWriter(tmp_path / "runs.xlsx") as book:
        RUNS.assign(loss=9).to_excel(book, sheet_name="old", index=False)
        RUNS.to_excel(book, sheet_name="new", index=False)
        book.sheets["old"].sheet_state = "hidden"
        book.book.active = 1
    assert finals(tmp_path / "runs.xlsx") == FINALS


def test_a_feather_file_is_not_read_as_text(tmp_path):
    RUNS.to_feather(tmp_path / "runs")
    with refused("unknown_format"):
        finals(tmp_path / "runs")


def curve(source, **keywords):
    rows = read_live(source, **keywords).rows.dropna(subset="loss")
    return rows[["step", "loss"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ("step,global_step,val_loss\n1600,200,3.5\n3200,400,3.1\n", "global_step"),
        ("step,loss,val_step,val_loss\n100,4,200,3.5\n200,3,400,3.1\n300,3,,\n", "val_step"),
        ("step,loss,step.1,val_loss\n100,4,200,3.5\n200,3,400,3.1\n300,3,,\n", "step.1"),
    ],
)
def test_two_counts_of_steps_are_refused_until_one_is_chosen(saved, table, name):
    with refused("several_steps", name):
        curve(saved(table), metric="val_loss")
    found = curve(saved(table), metric="val_loss", columns={"step": name})
    assert found == [[200, 3.5], [400, 3.1]]


def test_a_shorter_list_does_not_borrow_the_first_steps_of_a_longer(saved):
    source = saved(
        '{"steps": [100, 200, 300], "train_loss": [4, 3.6, 3.2],'
        ' "val_steps": [200, 400], "val_loss": [3.5, 3.1]}'
    )
    assert curve(source, metric="train_loss") == [[100, 4], [200, 3.6], [300, 3.2]]
    with refused("no_steps"):
        curve(source, metric="val_loss")
    found = curve(source, metric="val_loss", columns={"step": "val_steps"})
    assert found == [[200, 3.5], [400, 3.1]]


def test_a_nested_loss_does_not_replace_the_records_own(saved):
    source = saved('{"step": 1, "loss": 4, "metrics": {"loss": 5}}\n{"step": 2, "loss": 3}\n')
    assert curve(source, metric="loss") == [[1, 4], [2, 3]]


def test_two_spellings_of_loss_do_not_hide_each_other(saved):
    with refused("duplicate_column"):
        curve(saved('{"step": 1, "loss": 4}\n{"step": 2, "Loss": 3}\n'))


@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("1", "0")])
def test_a_flag_parts_evaluations_from_training(saved, yes, no):
    source = saved(f"step,loss,is_eval\n100,4,{no}\n101,4.2,{yes}\n200,3,{no}\n201,3.2,{yes}\n")
    with refused("several_metrics", "is_eval"):
        curve(source)
    assert curve(source, where={"is_eval": yes}) == [[101, 4.2], [201, 3.2]]


@pytest.mark.parametrize(("column", "name"), [("split", "c4_val"), ("state", "val")])
def test_splits_at_steps_of_their_own_are_not_one_series(saved, column, name):
    rows = f"100,4,train\n101,4.2,{name}\n200,3,train\n201,3.2,{name}\n"
    source = saved(f"step,loss,{column}\n{rows}")
    with refused("several_metrics", column):
        curve(source)
    assert curve(source, where={column: name}) == [[101, 4.2], [201, 3.2]]
