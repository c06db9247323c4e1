"""Plans, live logs and events."""

import pandas as pd
import pytest

from bayes_forecast.readers import read_events, read_live, read_lives, read_plan
from tests.readers.checks import codes, refused
from tests.readers.marin import DATA, TABLE


def test_a_plan_keeps_its_rows_and_never_its_losses(saved):
    rows = (
        "b,2B,1T,1M,,2000,oops\na,1B,1T,,5B,,3\nb,2B,1T,1M,1B,,3\nb,2B,1T,1M,1B,,3\na,1B,1T,,,,3\n"
    )
    plan = read_plan(saved(f"run,params,total_tokens,batch_tokens,tokens,step,loss\n{rows}"))
    assert plan.checkpoints.run.tolist() == list("babba")
    assert plan.checkpoints.tokens.fillna(0).tolist() == [2e9, 5e9, 1e9, 1e9, 0]
    assert plan.checkpoints.loss.isna().all()


def test_a_plans_last_row_needs_no_line_end(saved):
    assert read_plan(saved("run,params,schedule\na,1B,wsd\nb,2B")).plans.params.tolist() == [
        1e9,
        2e9,
    ]


@pytest.mark.parametrize("text", ["params\n23B\n", "step\n1000\n", "total_flops,loss\n2.7e24,\n"])
def test_any_plan_column_may_be_missing(saved, text):
    assert read_plan(saved(text)).checkpoints.run.tolist() == ["hero"]


@pytest.mark.parametrize(
    ("text", "code", "place"),
    [
        ("total_tokens,tokens\n1T,2T\n", "past_the_end", "row 2, column 'tokens'"),
        ("total_tokens,tokens\n1T,0\n", "bad_value", "row 2, column 'tokens'"),
        ("params,schedule\n1B,cosign\n", "bad_value", "row 2, column 'schedule'"),
        ("params,final_lr_fraction\n1B,10\n", "bad_value", "row 2, column 'final_lr_fraction'"),
        ("params,total_params\n535B,23B\n", "inconsistent_plan", "535B"),
        ("params,total_steps\n1B,1000\n", "missing_column", "batch_tokens"),
    ],
)
def test_bad_plans(saved, text, code, place):
    with refused(code, place):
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
    log = read_live(
        saved("step,loss\n1,4\n2,\n3,nan\n4,inf\n5,0\n6,-1\n7,1.7976931348623157e308\n8,\n")
    )
    assert log.rows.step.tolist() == [1, 3, 4, 5, 7, 8]
    assert log.rows.logged.tolist() == [True] * 5 + [False]
    assert str(log.rows.loss.tolist()) == "[4.0, nan, inf, nan, inf, nan]"
    assert (len(log.notes), log.plans, set(log.rows.run)) == (3, None, {""})


def test_blanks_among_several_metrics_are_not_checkpoints(saved):
    logs = read_lives(saved("step,train_loss,val_loss\n1,4,4.1\n2,3.9,\n"), metric="*_loss")
    assert {name: log.rows.step.tolist() for name, log in logs.items()} == {
        "train_loss": [1, 2],
        "val_loss": [1],
    }


def test_the_fits_metric_picks_among_several_but_renames_nothing(saved):
    both = saved("step,train_loss,val_loss\n1,4,4.1\n")
    assert read_live(both, expected="val_loss").metric == "val_loss"
    assert read_live(both, expected="val_loss", metric="train_loss").metric == "train_loss"
    with refused("several_metrics"):
        read_live(both, expected="eval/loss")
    assert read_live(saved("step,train_loss\n1,4\n"), expected="val_loss").metric == "train_loss"


def test_a_live_log_needs_steps_or_tokens(saved):
    with refused("no_steps"):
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
    ("text", "code", "place"),
    [
        ("step,event\n1,x\n", "missing_column", "kind"),
        ("step,event,kind\n1,x,data\n", "bad_value", "row 2, column 'kind'"),
        ("step,event,kind\n,x,note\n", "bad_value", "row 2, column 'step'"),
        ("step;event;kind\n58.014;x;note\n", "ambiguous_number", "row 2, column 'step'"),
        (
            "step;event;kind\n500;x;note\n16.000;x;note\n",
            "ambiguous_number",
            "row 3, column 'step'",
        ),
    ],
)
def test_bad_events(saved, text, code, place):
    with refused(code, place):
        read_events(saved(text))


@pytest.mark.parametrize("rows", ["16.000;2,31\n17.000;2,30\n", "16000.000;2.31\n17000.000;2.30\n"])
def test_a_point_in_a_step_is_read_where_the_table_shows_what_it_means(saved, rows):
    assert read_live(saved(f"step;loss\n{rows}")).rows.step.tolist() == [16_000, 17_000]


NOON = 1772366400


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("_timestamp", [NOON, NOON + 60]),
        ("timestamp", [1000 * NOON, 1000 * (NOON + 60)]),
        ("wall_time", [f"{NOON}.0", f"{NOON + 60}.0"]),
        ("date", ["2026-03-01 12:00", "2026-03-01T14:01:00+02:00"]),
        ("ts", ["Sun Mar  1 12:00:00 2026", "Sun Mar  1 12:01:00 PST 2026"]),
        ("created_at", ["March 1, 2026 12:00 PM", "2026-03-01 12:01:00,000 CET"]),
    ],
)
def test_times_come_as_seconds_since_the_epoch(saved, column, cells):
    table = pd.DataFrame({"step": [1, 2], column: cells, "loss": [4, 3]})
    for source in (
        table,
        saved(table.to_csv(index=False)),
        saved(table.to_json(orient="records", lines=True), "j"),
    ):
        assert read_live(source).rows.time.tolist() == [NOON, NOON + 60]


def test_what_is_not_a_date_gives_no_time(saved):
    assert read_live(saved("step,time,loss\n1,12.5,4\n")).rows.time.isna().all()
    for cell, code in (("01/02/2026", "ambiguous_dates"), ("10:00:05", "unread_times")):
        log = read_live(saved(f"step,date,loss\n1,{cell},4\n"))
        assert (log.rows.time.isna().all(), codes(log)) == (True, [code])


@pytest.mark.parametrize(
    ("text", "reach"),
    [
        ("step,train/loss,eval/loss\n10,4,4\n20,3,\n30,2,\n40,,\n", 30),
        ("step,grad_norm,eval/loss\n10,1,4\n20,1,\n30,,\n", 20),
        ("step,eval/loss\n10,4\n20,\n", 10),
        ("step,metric,value\n10,eval/loss,4\n10,train/loss,4\n30,train/loss,3\n", 30),
        ("Step,a - eval/loss,a - train/loss\n10,4,4\n30,,3\n", 30),
        (
            '{"step": 10, "eval/loss": 4}\n{"step": 30, "train/loss": 4}\n'
            '{"step": 40, "eval/loss": null}\n',
            30,
        ),
        ("step=10 eval/loss=4.0\nstep=90 train/loss=3.0\nstep=30 train/loss=3.0\n", 30),
    ],
)
def test_how_far_the_log_has_run_without_the_metric(saved, text, reach):
    log = read_live(saved(text), metric="eval/loss")
    assert (log.rows.step[log.rows.logged].tolist(), log.reach.step.tolist()) == ([10], [reach])
