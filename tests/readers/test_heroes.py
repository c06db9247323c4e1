"""Plans, live logs and events."""

import re

import pandas as pd
import pytest

from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_events, read_live, read_lives, read_plan
from tests.readers.marin import DATA, TABLE


def test_a_plan_keeps_its_rows_and_never_its_losses(saved):
    rows = "b,2B,1T,1M,,2000,oops\na,1B,1T,,5B,,3\nb,2B,1T,1M,1B,,3\nb,2B,1T,1M,1B,,3\na,1B,1T,,,,3\n"
    plan = read_plan(saved(f"run,params,total_tokens,batch_tokens,tokens,step,loss\n{rows}"))
    assert plan.checkpoints.run.tolist() == list("babba")
    assert plan.checkpoints.tokens.fillna(0).tolist() == [2e9, 5e9, 1e9, 1e9, 0]
    assert plan.checkpoints.loss.isna().all()


def test_a_plans_last_row_needs_no_line_end(saved):
    assert read_plan(saved("run,params,schedule\na,1B,wsd\nb,2B")).plans.params.tolist() == [1e9, 2e9]


@pytest.mark.parametrize("text", ["params\n23B\n", "step\n1000\n", "total_flops,loss\n2.7e24,\n"])
def test_any_plan_column_may_be_missing(saved, text):
    assert read_plan(saved(text)).checkpoints.run.tolist() == ["hero"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("total_tokens,tokens\n1T,2T\n", "row 2, column 'tokens': run 'hero' is at 2,000,000,000,000 tokens"),
        ("total_tokens,tokens\n1T,0\n", "row 2, column 'tokens': there is no loss to forecast at 0"),
        ("params,schedule\n1B,cosign\n", "row 2, column 'schedule': 'cosign' is not a schedule"),
        ("params,final_lr_fraction\n1B,10\n", "row 2, column 'final_lr_fraction': 10 cannot be"),
        ("params,total_params\n535B,23B\n", "535B is more than the run's total_params of 23B"),
        ("params,total_steps\n1B,1000\n", "has total_steps but no batch_tokens"),
    ],
)
def test_bad_plans(saved, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_plan(saved(text))


def test_a_tidy_live_table_comes_back_whole_and_in_order(saved):
    table = TABLE.sort_values("step", kind="stable")
    seen = (table.tokens < 0.3 * table.total_tokens) & (table.run != "d2048")
    log = read_live(saved(table.assign(loss=table.loss.where(seen)).to_csv(index=False)))
    assert log.rows.run.tolist() == table.run.tolist()
    assert log.rows.tokens.tolist() == table.tokens.tolist()
    assert log.rows.logged.tolist() == seen.tolist()
    assert log.plans.params["d2048"] == 1.2e9
    assert log.notes == ()


def test_failures_are_logged_and_blanks_are_not(saved):
    log = read_live(saved("step,loss\n1,4\n2,\n3,nan\n4,inf\n5,0\n6,-1\n7,1.7976931348623157e308\n8,\n"))
    assert log.rows.step.tolist() == [1, 3, 4, 5, 7, 8]
    assert log.rows.logged.tolist() == [True] * 5 + [False]
    assert str(log.rows.loss.tolist()) == "[4.0, nan, inf, nan, inf, nan]"
    assert (len(log.notes), log.plans, set(log.rows.run)) == (3, None, {""})


def test_blanks_among_several_metrics_are_not_checkpoints(saved):
    logs = read_lives(saved("step,train_loss,val_loss\n1,4,4.1\n2,3.9,\n"), metric="*_loss")
    assert {name: log.rows.step.tolist() for name, log in logs.items()} == {"train_loss": [1, 2], "val_loss": [1]}


def test_the_fits_metric_picks_among_several_but_renames_nothing(saved):
    both = saved("step,train_loss,val_loss\n1,4,4.1\n")
    assert read_live(both, expected="val_loss").metric == "val_loss"
    assert read_live(both, expected="val_loss", metric="train_loss").metric == "train_loss"
    with pytest.raises(InputError, match="several metrics"):
        read_live(both, expected="eval/loss")
    assert read_live(saved("step,train_loss\n1,4\n"), expected="val_loss").metric == "train_loss"


def test_a_live_log_needs_steps_or_tokens(saved):
    with pytest.raises(InputError, match="no `step` or `tokens` column"):
        read_live(saved("hour,loss\n1,4\n2,3.9\n3,3.8\n"))


def test_one_run_of_a_source(saved):
    assert read_live(f"{saved(TABLE.to_csv())}#d768").rows.run.unique().tolist() == ["d768"]


def test_marins_log_and_events():
    log, expected = read_live(DATA / "as_logged.csv"), pd.read_csv(DATA / "as_logged.csv")
    pd.testing.assert_frame_equal(
        log.rows[["step", "tokens", "loss"]], expected[["step", "tokens", "loss"]].astype(float)
    )
    pd.testing.assert_frame_equal(
        read_events(DATA / "events.csv"), pd.read_csv(DATA / "events.csv", dtype={"step": float})
    )


def test_events_as_typed(saved):
    assert read_events(saved("Step;Event;Kind\n108k;'=new mix;Training\n")).values.tolist() == [
        [108e3, "=new mix", "training"]
    ]
    assert read_events(saved("step,event,kind\n")).empty


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,event\n1,x\n", "no `kind` column"),
        ("step,event,kind\n1,x,data\n", "row 2, column 'kind': 'data' is not a kind"),
        ("step,event,kind\n,x,note\n", "row 2, column 'step'"),
        ("step;event;kind\n58.014;x;note\n", "row 2, column 'step'"),
    ],
)
def test_bad_events(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_events(saved(text))
