import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.checks.caveats import hero_warnings
from bayes_forecast.readers import read_plan
from bayes_forecast.runs.hero import Spacing, plan_hero
from bayes_forecast.runs.phases import rate_of
from tests.ladders import MARIN, simulated_ladder

LADDER = bf.read_ladder(MARIN / "ladder.csv")


def plan(base=None, spacing=None, ladder=LADDER, **changes):
    hero, said = plan_hero(ladder, base, changes, spacing)
    return hero, hero.plans.iloc[0], {note.code for note in said}


def refusal(*args, **changes):
    with pytest.raises(bf.InputError) as caught:
        plan(*args, **changes)
    return caught.value.code


def test_what_is_left_out_follows_the_ladder_and_is_said():
    hero, run, said = plan(params="23B")
    assert run["total_tokens"] / run["params"] == pytest.approx(788, abs=5)
    assert (run["schedule"], run["final_lr_fraction"], len(hero.checkpoints)) == (
        "linear",
        0.05,
        20,
    )
    assert {"ratio_assumed", "flops_assumed", "schedule_assumed", "checkpoints_assumed"} <= said


def test_compute_alone_gives_a_size_and_length_that_cost_it():
    _, run, _ = plan(total_flops=2.6e24)
    _, again, _ = plan(params=run["params"], total_tokens=run["total_tokens"])
    assert again["total_flops"] == pytest.approx(2.6e24)


def test_a_shorter_run_keeps_its_plan_and_costs_less():
    first, before, _ = plan(read_plan(MARIN / "hero.csv"))
    second, after, said = plan(first, total_tokens="15T")
    assert after["total_flops"] == pytest.approx(
        before["total_flops"] * 15e12 / before["total_tokens"]
    )
    np.testing.assert_allclose(second.progress, first.progress)
    assert second.checkpoints["step"].iloc[-1] < 0.85 * first.checkpoints["step"].iloc[-1]
    assert after["params"] == before["params"]
    assert "plan_kept" in said


def test_a_new_schedule_does_not_inherit_the_old_ones_settings():
    _, run, said = plan(plan(params="23B")[0], schedule="wsd")
    assert np.isnan(run["final_lr_fraction"])
    assert "setting_assumed" in said


def test_spacing_in_steps_ends_with_the_run():
    hero, _, _ = plan(None, Spacing(steps=400), params="1B", total_tokens="1B", batch_tokens="1M")
    assert list(hero.checkpoints["step"]) == [400, 800, 1000]


def test_interleaved_plan_rows_keep_their_order():
    rows = pd.DataFrame(
        {
            "run": list("baba"),
            "params": [2e9, 1e9] * 2,
            "total_tokens": 9e9,
            "tokens": [9e9, 2e9, 1e9, 9e9],
        }
    )
    hero, _, _ = plan(read_plan(rows))
    assert list(hero.checkpoints["run"]) == list("baba")
    assert list(hero.checkpoints["tokens"]) == list(rows["tokens"])


def test_total_parameters_typed_for_active_ones_draw_a_warning():
    assert hero_warnings(LADDER, plan(params="535B", total_tokens="18T")[0])
    assert hero_warnings(LADDER, plan(params="23B", total_tokens="18T")[0]) == []


def test_a_compute_only_ladder_needs_the_heros_compute():
    table = simulated_ladder(checkpoints=1).eval("total_flops = 6 * params * total_tokens")
    assert (
        refusal(ladder=bf.read_ladder(table[["run", "total_flops", "loss"]]), params="7B")
        == "incomplete_plan"
    )


@pytest.mark.parametrize(
    ("schedule", "area"), [("constant", 1.0), ("linear", 0.55), ("cosine", 0.55), ("wsd", 0.91)]
)
def test_the_area_under_each_schedule(schedule, area):
    settings = {
        "final_lr_fraction": 0.1,
        "decay_fraction": 0.2,
        "warmup_tokens": 0.0,
        "total_tokens": 1.0,
    }
    assert rate_of({"schedule": schedule, **settings}).area(np.ones(1)) == pytest.approx(
        area, abs=1e-3
    )


def test_new_compute_moves_a_plan_that_had_no_count_of_its_own():
    ladder = bf.read_ladder(simulated_ladder())
    first = plan(ladder=ladder, params="10B", total_tokens="200B")[0]
    assert plan(first, ladder=ladder, total_flops=2.4e22)[1]["total_tokens"] == pytest.approx(4e11)
    assert plan(first, ladder=ladder, total_flops=2.4e22, params="40B")[1][
        "total_tokens"
    ] == pytest.approx(1e11)
    assert plan(first, ladder=ladder, total_flops=2.4e22, total_tokens="200B")[1][
        "params"
    ] == pytest.approx(2e10)


def test_a_new_size_and_length_replace_an_earlier_count_of_compute():
    table = simulated_ladder(checkpoints=1).eval("total_flops = 6 * params * total_tokens")
    ladder = bf.read_ladder(table[["run", "total_flops", "loss"]])
    first = plan(ladder=ladder, total_flops=1e24)[0]
    assert plan(first, ladder=ladder, params="10B", total_tokens="1T")[1][
        "total_flops"
    ] == pytest.approx(6e22)


def test_the_warm_up_keeps_its_share_of_a_shorter_run():
    _, run, said = plan(plan(params="23B", total_tokens="18T")[0], total_tokens="150B")
    assert run["warmup_tokens"] == pytest.approx(1.5e9, rel=0.01)
    assert "plan_stretched" in said


def test_a_setting_that_the_schedule_ignores_is_refused():
    assert refusal(params="23B", decay_fraction=0.1) == "conflicting_options"


def test_a_plan_of_steps_alone_is_for_the_saved_hero(marin_forecast):
    result = bf.forecast(marin_forecast.fit, pd.DataFrame({"step": [100_000, 200_000]}))
    assert list(result.table["step"]) == [100_000, 200_000]
    assert result.final["median"][0] == pytest.approx(marin_forecast.final["median"][0], abs=0.003)


def test_a_logged_rate_comes_from_a_finished_rung_whatever_the_checkpoints(tmp_path):
    table = pd.read_csv(MARIN / "ladder.csv").drop(columns=["schedule", "final_lr_fraction"])
    fit = bf.fit(table.eval("lr = 1 - 0.95 * tokens / total_tokens"))
    first = bf.forecast(fit, params="23B")
    np.testing.assert_array_equal(first.hero.rate("hero").decay, fit.ladder.rate("d1536").decay)
    bf.save(first.fit, tmp_path / "fit.nc")
    named = bf.forecast(fit, params="23B", schedule="linear", final_lr_fraction=0.05)
    for other in (
        bf.forecast(bf.load(tmp_path), every_tokens="9T"),
        bf.forecast(fit, params="23B", every_tokens="9T"),
        named,
    ):
        assert other.final["median"][0] == pytest.approx(first.final["median"][0], abs=0.005)
    assert refusal(first.hero, ladder=fit.ladder, final_lr_fraction=0.2) == "incomplete_plan"
