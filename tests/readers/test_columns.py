"""Columns that are not understood, and which rows are one run."""

import pandas as pd
import pytest

from bayes_forecast.readers import read_ladder, read_plan, read_runs, read_scores, read_text_table
from tests.readers.checks import codes, note, refused
from tests.readers.marin import TABLE

RESULTS = """\
flops_budget,depth,params_total,num_iterations,tokens_trained,val_bpb
5.66e+17,8,90000000,2000,1048576000,1.126228
1.76e+18,12,280000000,2000,1048576000,1.048360
3.33e+18,16,530000000,2000,1048576000,1.016112
1.13e+18,8,90000000,4000,2097152000,1.060800
3.52e+18,12,280000000,4000,2097152000,0.982932
6.67e+18,16,530000000,4000,2097152000,0.950684
"""


def test_a_table_of_results_is_six_runs(saved):
    assert len(read_ladder(saved(RESULTS)).plans) == 6
    plans = read_ladder(saved(RESULTS), columns={"params": "params_total"}).plans
    assert plans.groupby("depth").params.apply(list).to_dict() == {
        8: [9e7] * 2,
        12: [28e7] * 2,
        16: [53e7] * 2,
    }


@pytest.mark.parametrize("column", ["n_layers", "weights", "model size (non-emb)"])
def test_rows_of_different_sizes_are_never_one_run(saved, column):
    path = saved(f"{column},tokens,loss\n8,1B,3.5\n12,1B,3.3\n8,2B,3.4\n12,2B,3.2\n")
    assert read_runs(path)["loss"].checkpoints.groupby("run").loss.apply(list).tolist() == [
        [3.3, 3.2],
        [3.5, 3.4],
    ]
    with refused("missing_column", column, "columns="):
        read_ladder(path)


def test_training_and_validation_rows_are_not_two_runs(saved):
    path = saved("step,split,loss\n1,train,4\n1,val,4.1\n2,train,3\n2,val,3.1\n")
    with refused("several_metrics", "train, val"):
        read_runs(path)
    assert read_runs(path, metric="val", columns={"metric": "split"})[
        "val"
    ].checkpoints.loss.tolist() == [4.1, 3.1]


def test_a_value_logged_once_does_not_split_a_run(saved):
    assert "split_runs" not in codes(read_runs(saved("step,hp,loss\n1,-1,\n1,,4\n2,,3\n"))["loss"])


def test_a_restart_is_not_a_run_of_its_own(saved):
    path = saved("attempt,step,loss,grad_norm\n1,1,9,0.1\n1,2,8,0.2\n2,1,4,0.3\n2,2,3,0.4\n")
    assert read_runs(path)["loss"].checkpoints.loss.tolist() == [4, 3]


@pytest.mark.parametrize(
    ("header", "first", "second", "names"),
    [
        ("model", "gpt", "gpt", ["162M-3B", "61M-1B"]),
        ("name,run_id", "gpt,a", "gpt,b", ["a", "b"]),
    ],
)
def test_a_constant_column_is_not_the_runs_name(saved, header, first, second, names):
    ladder = read_ladder(
        saved(f"{header},params,tokens,loss\n{first},61M,1B,3.5\n{second},162M,3B,3.1\n")
    )
    assert list(ladder.plans.index) == names


def test_a_model_column_may_name_families(saved):
    ladder = read_ladder(
        saved("model,params,tokens,loss\ngpt,1B,9B,3\ngpt,2B,9B,2.9\nrwkv,1B,9B,3.1\n")
    )
    assert list(ladder.plans.index) == ["gpt 1B-9B", "gpt 2B-9B", "rwkv 1B-9B"]


def test_training_flop_is_total_flops(saved):
    ladder = read_ladder(
        saved("Model Size,Training FLOP,loss\n60M,4.32e17,3.79\n125M,1.88e18,3.37\n")
    )
    assert sorted(ladder.plans.total_flops) == [4.32e17, 1.88e18]


@pytest.mark.parametrize(
    "names", ["N,Na", "params,active_params", "n_params,N_active", "total_params,params"]
)
def test_total_and_active_counts_are_read_the_right_way_round(saved, names):
    ladder = read_ladder(saved(f"{names},D,loss\n8B,1B,20B,2.6\n16B,2B,40B,2.4\n"))
    assert ladder.plans[["params", "total_params"]].values.tolist() == [[1e9, 8e9], [2e9, 16e9]]


def test_a_named_column_keeps_its_unit_and_mistakes_are_refused(saved):
    path = saved("weights (M),seen,quality\n61,1B,3.5\n162,3B,3.1\n")
    ladder = read_ladder(
        path, columns={"params": "weights (M)", "tokens": "Seen", "loss": "quality"}
    )
    assert (ladder.metric, sorted(ladder.plans.params)) == ("quality", [61e6, 162e6])
    with refused("missing_column", "wieghts"):
        read_ladder(path, columns={"params": "wieghts"})
    with refused("unknown_column", "{'tokens': 'seen'}"):
        read_ladder(path, columns={"seen": "tokens"})


@pytest.mark.parametrize("kind", ["frame", "csv", "json lines"])
def test_other_columns_are_kept_or_named(saved, kind):
    table = TABLE.assign(
        dataset="c4", width=TABLE.run.str[1:].astype(int), mfu=TABLE.loss / 10, notes="fine"
    )
    table = table.assign(acc_piqa=0.5, val_loss=3.0)
    text = table.to_csv() if kind == "csv" else table.to_json(orient="records", lines=True)
    ladder = read_ladder(table if kind == "frame" else saved(text), metric="loss")
    assert sorted(ladder.extra_columns) == ["dataset", "width"]
    assert ladder.plans.loc["d768", ["dataset", "width"]].tolist() == ["c4", 768]
    assert note(ladder, "unused_columns").endswith(": mfu, notes.")


def test_a_plan_keeps_its_own_columns_but_no_outcome(saved):
    plan = read_plan(saved("params;dropout;recipe;loss;acc_piqa\n7B;0,1;muon;2,1;0,8\n"))
    assert plan.plans[plan.extra_columns].to_dict("records") == [{"dropout": 0.1, "recipe": "muon"}]


@pytest.mark.parametrize("column", ["recipe", "optimizer"])
def test_names_that_repeat_across_recipes_are_not_merged(column):
    ladder = read_ladder(
        pd.concat([TABLE.assign(**{column: "adamw"}), TABLE.assign(**{column: "muon"})])
    )
    assert len(ladder.checkpoints) == 2 * len(TABLE)
    assert ladder.plans[column]["d768 (muon)"] == "muon"
    assert codes(ladder) == ["split_runs"]


def test_a_recipe_typed_in_another_case_is_the_same():
    ladder = read_ladder(TABLE.assign(Recipe=["AdamW"] * (len(TABLE) - 1) + ["adamw"]))
    assert ladder.plans.recipe.tolist() == ["AdamW"] * 4


def test_a_rate_that_never_changes_is_the_peak():
    ladder = read_ladder(TABLE.assign(learning_rate=3e-4))
    assert (set(ladder.plans.peak_lr), ladder.checkpoints.lr.isna().all()) == ({3e-4}, True)


@pytest.mark.parametrize(
    "name", ["acc", "hellaswag/acc_norm", "exact_match", "pass@1", "top1_error", "1-acc"]
)
def test_an_accuracy_is_refused_as_a_loss(name):
    table = TABLE.assign(**{name: TABLE.loss / 10})
    with refused("accuracy_metric", "forecast_accuracy"):
        read_ladder(table, metric=name)
    last = read_runs(table, metric=name)[name].notes[-1]
    assert (last.code, last.about) == ("not_a_ladder", "accuracy_metric")


@pytest.mark.parametrize("name", ["loss_acc_x", "accum_bpb"])
def test_a_loss_is_not_taken_for_an_accuracy(name):
    assert read_ladder(TABLE.rename(columns={"loss": name})).metric == name


def test_scores_keep_zeros_and_rises_but_not_abandoned_points(saved):
    path = saved("step,batch_tokens,acc_a,em_b,loss\n1,10,0,,4\n2,10,90%,0.1,\n2,10,45.2%,0.2,3\n")
    scores, _ = read_scores(path, ["acc_*", "em_b", "missing"])
    assert scores[["metric", "tokens"]].values.tolist() == [
        ["acc_a", 10],
        ["acc_a", 20],
        ["em_b", 20],
    ]
    assert scores.value.tolist() == pytest.approx([0, 0.452, 0.2])
    assert read_scores(path, ["missing"])[0].empty


def test_a_side_table_comes_as_plain_text(saved):
    table = read_text_table(
        saved("Our tasks\ntask;chance\npiqa;0,5\narc;25%\nlambada;\n"), ["task", "chance"]
    )
    assert table.to_dict("list") == {
        "task": ["piqa", "arc", "lambada"],
        "chance": ["0.5", "0.25", ""],
    }
    assert read_text_table(saved("task\npiqa\n"), ["task"]).task.tolist() == ["piqa"]


def two_curves(column, names, steps):
    rows = [
        (step, name, 3 + at - step / 1e4) for at, name in enumerate(names) for step in steps[at]
    ]
    return (
        pd.DataFrame(rows, columns=["step", column, "loss"])
        .sort_values("step", kind="stable")
        .assign(run="a")
    )


def test_training_and_validation_rows_are_never_one_curve():
    with refused("several_metrics", "split"):
        read_runs(two_curves("split", ["train", "val"], [range(10, 1000, 10), [505]]))


@pytest.mark.parametrize(
    ("later", "runs"), [(range(200, 1001, 200), 2), (range(900, 1300, 100), 1)]
)
def test_curves_over_the_same_checkpoints_stay_apart_wherever_they_begin(later, runs):
    table = two_curves("dataset", ["c4", "code"], [range(100, 1001, 100), later])
    assert len(read_runs(table)["loss"].plans) == runs


def test_a_sweep_of_learning_rates_under_one_name_keeps_every_run():
    runs = read_runs(two_curves("lr", [1e-3, 3e-3], [[100, 200, 300]] * 2))["loss"]
    assert runs.checkpoints.groupby("run").loss.first().to_dict() == {
        "a lr 0.001": 2.99,
        "a lr 0.003": 3.99,
    }
