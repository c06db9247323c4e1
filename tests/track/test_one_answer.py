"""A question has one answer, whether a forecast, tracking or a change of plan is asked."""

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.model import error_model, error_terms
from bayes_forecast.prediction import sample_heroes
from bayes_forecast.prediction.conditioning import (
    Moments,
    log_densities,
    normalised,
    weigh_scales,
)
from bayes_forecast.tracking.forks import Fork, fork_ends
from tests.track.simulation import BATCH, TOTAL, final, scaled, width

LEVELS = ["median", "lower_90", "upper_90"]
COOLED = [f"cooled_{name}" for name in LEVELS]
ROUNDING = 1e-5  # draws are made in single precision


def cooldown(planned, tokens):
    """The issued plan in phases, cooled down from these tokens."""
    plan = planned.hero.plans.iloc[0]
    return (
        f"warmup until={plan['warmup_tokens']}; "
        f"decay until={tokens} lr={plan['final_lr_fraction']} horizon={TOTAL}; "
        f"decay until={1.1 * tokens} lr=0"
    )


@pytest.fixture(scope="module")
def by_tokens(planned, log):
    return log.assign(tokens=planned.table["tokens"][: len(log)]).drop(columns="step")


def test_without_a_usable_reading_tracking_is_the_forecast(planned, by_tokens):
    tracking = bf.track(planned.fit, by_tokens[:1])
    columns = [*LEVELS, "lower_50", "upper_50", *COOLED]
    np.testing.assert_allclose(tracking.table[columns], planned.table[columns], rtol=ROUNDING)
    np.testing.assert_allclose(tracking.final[LEVELS], planned.final[LEVELS], rtol=ROUNDING)


def test_the_end_does_not_depend_on_the_checkpoints(planned):
    for count in (1, 1500):
        other = bf.forecast(planned.fit, every_tokens=TOTAL / count)
        np.testing.assert_allclose(other.final[LEVELS], planned.final[LEVELS], rtol=ROUNDING)


@pytest.mark.parametrize("row", [0, 5, 30, 58])
def test_a_reading_on_the_median_never_widens_the_forecast(planned, row):
    seen = planned.table["median"].where(planned.table.index == row).to_numpy()
    _, loss = sample_heroes(planned.fit, planned.hero, seen=seen)
    low, median, high = np.quantile(loss, [0.05, 0.5, 0.95], axis=0)
    before = width(planned.table)
    assert (high - low < before).all()
    assert (np.abs(median - planned.table["median"]) < 0.1 * before).all()


def test_tracking_conditions_as_any_other_caller_does(planned, by_tokens):
    seen = by_tokens["loss"][9:].reindex(planned.table.index).to_numpy()
    tracking = bf.track(planned.fit, by_tokens[9:])
    _, loss = sample_heroes(planned.fit, planned.hero, seen=seen)
    assert len(tracking.history) == 31
    np.testing.assert_allclose(tracking.draws["loss"], loss[:, 40:], rtol=ROUNDING)


def test_a_named_schedule_is_its_phases(planned):
    warmup = planned.hero.plans["warmup_tokens"].item()
    named = bf.forecast(planned.fit, schedule="wsd", decay_fraction=0.02, final_lr_fraction=0)
    phased = bf.forecast(planned.fit, phases=f"warmup until={warmup}; stable until=98%; decay")
    columns = [*LEVELS, *COOLED]
    np.testing.assert_allclose(named.table[columns], phased.table[columns], rtol=ROUNDING)


def test_a_forecasts_cooled_columns_are_the_what_if(planned):
    row = planned.table.iloc[39]
    what_if = bf.forecast(planned.fit, phases=cooldown(planned, row["tokens"]))
    np.testing.assert_allclose(
        row[COOLED].astype(float), what_if.final[LEVELS].iloc[0], rtol=ROUNDING
    )


def test_cooling_down_now_is_one_plan_however_it_is_asked(planned, by_tokens):
    live = by_tokens[9:]
    now = live["tokens"].iloc[-1]
    phases = cooldown(planned, now)
    flags = {"total_tokens": 1.1 * now, "schedule": "linear", "final_lr_fraction": 0}
    ways = [
        bf.track(bf.forecast(planned.fit, phases=phases).fit, live),
        bf.track(planned.fit, live, phases=phases),
        bf.track(planned.fit, live, hero=pd.DataFrame({"phases": [phases]})),
        bf.track(planned.fit, live, replan_from=now / BATCH, phases=f"decay tokens={now / 10}"),
        bf.track(planned.fit, live, replan_from=now / BATCH, **flags),
    ]
    column = bf.track(planned.fit, live).table[COOLED].iloc[39]
    for tracking in ways:
        np.testing.assert_allclose(tracking.final[LEVELS].iloc[0], column, rtol=2e-4)
    assert column["cooled_upper_90"] < live["loss"].iloc[-1]


@pytest.mark.parametrize("row", [20, 45, 54])
def test_the_other_cooled_rows_are_close_to_their_change_of_plan(planned, log, on_course, row):
    step = on_course.table["step"][row]
    end = final(
        bf.track(planned.fit, log[: row + 1], replan_from=step, phases=f"decay steps={step / 10}")
    )
    column = on_course.table[COOLED].iloc[row]
    np.testing.assert_allclose(column, end[LEVELS].astype(float), atol=0.15 * width(end))


def test_forks_are_paired(planned, on_course):
    (updated,) = on_course._updates.values()
    plan = updated.run.plan
    now = updated.run.live.reached
    nearly = plan.changed_from(now, {"total_tokens": 1.01 * TOTAL}, BATCH)
    forks = [Fork(plan), Fork(plan, now), Fork(nearly, now), Fork(plan.cooled_from(now), now)]
    ends, _ = fork_ends(planned.fit, [updated], plan.name, forks)
    differences = ends[:, 1:] - ends[:, :1]
    spreads = differences.std(axis=0) / ends[:, 0].std()
    assert spreads[0] < 0.02 and spreads[1] < 0.3 and spreads[2] > 0.5
    assert np.median(ends[:, [0, 3]], axis=0) == pytest.approx(
        [final(on_course)["median"], on_course.table["cooled_median"][39]],
        abs=0.05 * width(final(on_course)),
    )


def test_a_rollback_undoes_the_shift_that_came_after_it(planned, log, on_course):
    (updated,) = bf.track(planned.fit, scaled(log, 1.03, 33))._updates.values()
    plan = updated.run.plan
    forks = [Fork(plan), Fork(plan, log["step"][32] * BATCH)]
    ends, _ = fork_ends(planned.fit, [updated], plan.name, forks)
    onwards, back = np.median(ends, axis=0)
    assert back == pytest.approx(final(on_course)["median"], rel=0.004)
    assert onwards / back == pytest.approx(1.03, abs=0.004)


def test_a_rate_above_the_peak_never_helps_and_far_above_it_is_refused(planned, log):
    def end(lr):
        phases = f"rewarm tokens=100B lr={lr}; decay until={TOTAL} lr=0.05"
        return final(bf.track(planned.fit, log[:20], replan_from=log["step"][19], phases=phases))

    at_peak, above = end(1), end(1.5)
    assert above["median"] > at_peak["median"] - 0.05 * width(at_peak)
    with pytest.raises(bf.InputError) as caught:
        end(3)
    assert caught.value.code == "rate_above_peak"


def test_a_new_error_term_is_weighed_without_a_change_to_the_conditioning(planned, monkeypatch):
    def step_at_half(pairs):
        return 1e-6 * pairs.outer(lambda points: points.progress > 0.5)

    term = error_terms.ErrorTerm(step_at_half, "step", on="heroes", part="run")
    monkeypatch.setattr(error_model, "CORRELATED", (*error_terms.CORRELATED, term))
    monkeypatch.setitem(error_terms.HERO_SCALES, "step", error_terms.HeroScale("positive", 0, 1.5))
    truth = planned.table["median"] * np.where(planned.table["progress"] > 0.5, 1.08, 1)
    seen = truth.where(planned.table.index.isin(range(10, 32))).to_numpy()
    curve, _ = sample_heroes(planned.fit, planned.hero, seen=seen)
    assert np.median(curve[:, -1]) == pytest.approx(truth.iloc[-1], rel=0.01)


@pytest.mark.parametrize("level", [0.0, 30.0])
def test_the_quadrature_agrees_with_a_full_grid(level):
    count = 40
    parts = np.array([1e-4 * np.eye(count), np.ones((count, count)), np.eye(count)])
    moments = Moments(np.zeros(count), parts, np.empty((3, count, 0)))
    readings = level + 0.1 * np.random.default_rng(0).standard_normal(count)
    prior = np.exp(np.random.default_rng(1).standard_normal(100_000))
    scales, log_evidence = weigh_scales(moments, readings, {"level": prior, "noise": prior})

    axis = np.linspace(-4, 4, 81)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    log_weights = [log_densities(moments.root(np.exp(at)), readings).sum() for at in grid]
    log_weights += -0.5 * (grid**2).sum(axis=1) + np.log((axis[1] - axis[0]) ** 2 / (2 * np.pi))
    mean = normalised(log_weights) @ grid
    spread = np.sqrt(normalised(log_weights) @ (grid - mean) ** 2)
    drawn = np.log(list(scales.values()))
    np.testing.assert_allclose((drawn.mean(axis=1) - mean) / spread, 0, atol=0.25)
    np.testing.assert_allclose(drawn.std(axis=1), spread, rtol=0.25)
    assert log_evidence == pytest.approx(np.logaddexp.reduce(log_weights), abs=0.25)
