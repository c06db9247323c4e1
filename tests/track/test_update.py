import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import Fit, laplace_fit
from bayes_forecast.tracking import future_draws
from tests.ladders import MARIN
from tests.track.simulation import (
    BATCH,
    TOTAL,
    alarms,
    codes,
    events,
    expected_curve,
    final,
    live_log,
    relative_errors,
    scaled,
    width,
)


def test_the_forecast_narrows_around_the_runs_own_level(planned, on_course):
    truth = live_log(planned, noise=0, autocorrelated=0)["loss"].iloc[-1]
    assert final(on_course)["lower_90"] < truth < final(on_course)["upper_90"]
    assert width(final(on_course)) < 0.5 * width(planned.final.iloc[0])
    assert list(on_course.table) == list(planned.table)
    assert on_course.table["step"].equals(planned.table["step"])
    assert on_course.reliable and on_course.status == "on track"


@pytest.mark.parametrize("seen", [18, 30])
@pytest.mark.parametrize("factor", [0.8, 0.95, 1.05, 1.2])
def test_the_run_outranks_the_ladder(planned, log, seen, factor):
    tracking = bf.track(planned.fit, scaled(log[:seen], factor, 0))
    truth = factor * live_log(planned, noise=0, autocorrelated=0)["loss"].iloc[-1]
    assert final(tracking)["lower_90"] < truth < final(tracking)["upper_90"]
    assert (
        width(final(tracking)) < 0.6 * truth * max(abs(factor - 1), 0.15) and tracking.alarms.empty
    )
    assert abs(factor - 1) < 0.1 or codes(tracking.warnings) == ["far_from_forecast"]


def test_a_pinned_floor_holds_until_the_run_is_below_it(marin_fit, planned):
    variant = bf.load_model("default").with_priors(None, floor=2.1)
    with warnings.catch_warnings(action="ignore", category=bf.ForecastWarning):
        forecast = bf.forecast(laplace_fit(variant, marin_fit.ladder), planned.hero)
        log = live_log(forecast)[:12]
        above, below = (
            bf.track(forecast.fit, scaled(log, end / log["loss"][11], 0)) for end in (2.16, 2.05)
        )
    assert above.draws["loss"].min() >= 2.1 and final(below)["upper_90"] < 2.05


def test_the_future_at_a_finer_grain(planned, log, on_course):
    draws = future_draws(
        bf.track(planned.fit, log, tokens_per_day="200B", start_date="2026-01-01"),
        planned.final["run"][0],
    )
    assert draws["curve"].shape == (4000, 400) and draws["step"][0] == log["step"].iloc[-1]
    assert draws["date"][-1].item().startswith("2026-04-01")
    assert draws["loss"][:, -1].median() == pytest.approx(
        final(on_course)["median"], abs=0.02 * width(final(on_course))
    )


def test_draws_are_those_of_the_checkpoints_to_come(on_course):
    assert on_course.draws["loss"].shape == (4000, 20)
    np.testing.assert_allclose(
        on_course.draws["loss"].median("draw"), on_course.table["median"][40:]
    )
    np.testing.assert_allclose(on_course.draws["tokens"], on_course.table["tokens"][40:])


def test_the_history_is_what_an_earlier_look_gave(planned, log, on_course):
    earlier, history = final(bf.track(planned.fit, log[:20])), on_course.history.set_index("step")
    assert history.loc[log["step"][19], "median"] == pytest.approx(earlier["median"], rel=0.002)
    assert width(history.loc[log["step"][19]]) == pytest.approx(width(earlier), rel=0.15)
    assert history["median"].iloc[-1] == pytest.approx(final(on_course)["median"])


def test_early_evaluations_are_not_judged_and_move_nothing(planned, log):
    tracking = bf.track(planned.fit, scaled(log[:2], 1.3, 0))
    assert tracking.status == "too early to judge"
    assert "no_evaluations" in [finding.code for finding in tracking.findings]
    assert final(tracking)["median"] == pytest.approx(planned.final["median"][0], rel=0.002)
    assert width(final(tracking)) == pytest.approx(width(planned.final.iloc[0]), rel=0.1)


@pytest.mark.parametrize(
    ("column", "factor", "standing", "percentile"),
    [
        ("lower_90", 0.99, "ahead", None),
        ("lower_50", 1, "on track", 25),
        ("upper_90", 1.01, "behind", None),
    ],
)
def test_standing_is_judged_against_the_issued_quantiles(
    planned, column, factor, standing, percentile
):
    rows = planned.table[:30]
    row = bf.track(planned.fit, rows[["tokens"]].assign(loss=factor * rows[column])).standing.iloc[
        0
    ]
    assert row["standing"] == standing
    assert row["issued_median"] == pytest.approx(rows["median"].iloc[-1])
    assert percentile is None or row["percentile"] == pytest.approx(percentile)
    assert (row["compute_factor"] > 1) == (row["difference"] < 0)


def test_the_compute_factor_is_that_of_a_larger_run(planned):
    plan = planned.hero.plans.iloc[0]
    doubled = {name: 2 * plan[name] for name in ("params", "total_tokens", "warmup_tokens")}
    larger = bf.forecast(planned.fit, total_flops=4 * plan["total_flops"], **doubled).table
    tracking = bf.track(planned.fit, planned.table[["tokens"]].assign(loss=larger["median"])[:30])
    assert tracking.standing["compute_factor"][0] == pytest.approx(4, rel=0.25)


def test_an_ended_run_is_scored(marin_forecast):
    row = bf.track(marin_forecast.fit, MARIN / "hero.csv").standing.iloc[0]
    outcome, issued = (
        pd.read_csv(MARIN / "hero.csv")["loss"].iloc[-1],
        marin_forecast.table["median"].iloc[-1],
    )
    assert row["ended"] and row["error"] == pytest.approx(100 * (issued - outcome) / outcome)
    assert row["in_50"] < row["in_90"] <= 100


def test_noise_is_learnt_from_the_log(planned):
    quiet, noisy = (
        bf.track(planned.fit, live_log(planned, noise=noise, autocorrelated=0)[:40])
        for noise in (3e-4, 8e-3)
    )
    assert width(noisy.table.iloc[40]) > 3 * width(quiet.table.iloc[40])
    assert width(noisy.table.iloc[40]) == pytest.approx(
        3.3 * 8e-3 * noisy.table["median"][40], rel=0.35
    )
    assert noisy.alarms.empty


def test_a_surprising_log_says_so_and_refit_samples_with_it(planned, log, on_course):
    far = log.assign(loss=log["loss"] * np.linspace(1.1, 0.85, len(log)))
    with pytest.warns(bf.ForecastWarning):
        quick = bf.track(planned.fit, far)
    sampled = bf.track(planned.fit, far, refit=True)
    assert not quick.reliable and "surprising_log" in codes(quick.findings)
    assert sampled.reliable and sampled.table["median"][40] == pytest.approx(
        far["loss"].iloc[-1], rel=0.015
    )
    assert sampled.fit is planned.fit


def test_refit_agrees_with_the_quick_update_on_an_ordinary_log(planned, log, on_course):
    sampled = final(bf.track(planned.fit, log, refit=True))
    assert sampled["median"] == pytest.approx(final(on_course)["median"], rel=0.002)
    assert width(sampled) == pytest.approx(width(final(on_course)), rel=0.15)


def test_independent_noise_and_a_combination(planned, log, on_course):
    textbook = bf.forecast(
        laplace_fit(bf.load_model("textbook"), planned.fit.ladder), planned.hero
    ).fit
    both = Fit(textbook.ladder, (*planned.fit.components, *textbook.components), (0.6, 0.4))
    for fit in (textbook, replace(both, issued=planned.fit.issued)):
        tracking = bf.track(fit, log)
        assert tracking.table["median"][40] == pytest.approx(
            on_course.table["median"][40], rel=0.005
        )
        assert width(final(tracking)) < width(bf.forecast(fit).final.iloc[0])


def test_blank_rows_of_several_runs_keep_their_order_and_share_what_is_learnt(marin_fit):
    plan = pd.DataFrame(
        {"run": ["a", "b"] * 10, "params": [2e10, 2.4e10] * 10, "total_tokens": TOTAL}
    )
    plan["tokens"] = np.repeat(np.linspace(0.1, 1, 10), 2) * TOTAL
    forecast = bf.forecast(marin_fit, plan)
    seen = (plan["run"] == "a") & (plan.index < 12)
    tracking = bf.track(
        forecast.fit, plan.assign(loss=(0.98 * forecast.table["median"]).where(seen))
    )
    assert tracking.table[["run", "tokens"]].equals(forecast.table[["run", "tokens"]])
    assert list(tracking.standing["standing"]) == ["on track", "too early to judge"]
    assert tracking.final["median"][1] < 0.99 * forecast.final["median"][1]


def test_events_when_only_one_of_several_runs_has_begun(marin_fit, log):
    plan = pd.DataFrame({"run": ["a", "b"], "params": [2.3e10, 3e10], "total_tokens": TOTAL})
    begun = scaled(log, 0.98, 30).assign(run="a", tokens=log["step"] * BATCH)
    declared = events((log["step"][30], "training"))
    tracking = bf.track(bf.forecast(marin_fit, plan).fit, begun, events=declared, since=1000)
    assert list(tracking.events["run"]) == ["a"] and tracking.events["upper_90"][0] < 0
    assert tracking.alarms.empty and bf.plot(tracking).axes


def test_a_hundred_thousand_evaluations(planned, on_course):
    steps = 3 * np.arange(1, 100_001)
    curve = np.interp(steps * BATCH, planned.table["tokens"], expected_curve(planned))
    dense = pd.DataFrame(
        {
            "step": steps,
            "loss": curve * np.exp(relative_errors(len(steps), np.random.default_rng(0), 0.003, 0)),
        }
    )
    tracking = bf.track(planned.fit, scaled(scaled(dense, 1.2, 50_000, 50_010), 1.01, 80_123))
    spike, shift = alarms(tracking)
    assert spike == ("spike", "recovered", steps[50_000])
    assert shift[:2] == ("shift", "open") and shift[2] == pytest.approx(steps[80_123], abs=9)
    assert width(final(tracking)) > 0.5 * width(final(on_course))
    assert len(tracking.history) <= 200
