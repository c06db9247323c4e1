"""Ladders are simulated from other closed forms than the terms' own, and get Laplace fits."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.model.training_data import reduce_ladder
from bayes_forecast.runs.runset import Ladder, RunSet
from tests.ladders import MARIN, simulated_ladder, true_loss

HERO = {"params": 5e9, "total_tokens": 1e11}
PLAIN = simulated_ladder(ratios=(10, 40), checkpoints=10, noise=0)
# Five standard errors of the difference of two medians of 4,000 draws with a spread of 2%.
SAMPLING = 0.003


def fitted(table, model="default", **priors):
    ladder = Ladder.from_table(table.sort_values(["run", "tokens"], ignore_index=True))
    return laplace_fit(bf.load_model(model).with_priors(priors), ladder, DEFAULT_SEED)


def forecast(fit, hero=None, **plan):
    with warnings.catch_warnings(action="ignore", category=bf.ForecastWarning):
        return bf.forecast(fit, hero, **({} if hero is not None else HERO) | plan)


def end(fit, **plan):
    """The final median, the relative width of its interval, and the codes of what is said."""
    result = forecast(fit, **plan)
    final = result.final.iloc[0]
    codes = {getattr(note, "code", "") for note in (*result.assumptions, *result.warnings)}
    return final["median"], (final["upper_90"] - final["lower_90"]) / final["median"], codes


def versions(column, values, loss):
    tables = [
        PLAIN.assign(run=PLAIN["run"] + f"-{index}", **{column: value})
        for index, value in enumerate(values)
    ]
    table = pd.concat(tables, ignore_index=True)
    return table.assign(loss=loss(table))


def repeated_loss(params, tokens, unique):
    repeats = np.maximum(tokens / unique - 1, 0)
    worth = np.minimum(tokens, unique) * (1 + 10 * (1 - np.exp(-repeats / 10)))
    return true_loss(params, worth) + 0.008 * repeats * params / unique


def mixed_loss(params, tokens, start, gain=0.03):
    return true_loss(params, tokens) * (1 + np.maximum(tokens - start, 0) / 1e7) ** -gain


@pytest.fixture(scope="module")
def plain():
    return fitted(PLAIN)


@pytest.fixture(scope="module")
def repeated():
    epochs = [PLAIN["total_tokens"] / count for count in (1, 4, 16, 40)]
    return versions(
        "unique_tokens",
        epochs,
        lambda t: repeated_loss(t["params"], t["tokens"], t["unique_tokens"]),
    )


@pytest.fixture(scope="module")
def sparse():
    def loss(t):
        return true_loss(t["params"] * (t["total_params"] / t["params"]) ** 0.35, t["tokens"])

    return versions("total_params", [PLAIN["params"] * ratio for ratio in (1, 4, 16)], loss)


def test_columns_that_say_nothing_new_change_nothing(plain):
    same = fitted(PLAIN.eval("total_params = 20 * params").eval("unique_tokens = 2 * total_tokens"))
    assert same.main.model.variant.terms == ()
    assert end(same, total_params=1e11, epochs=1)[:2] == pytest.approx(end(plain)[:2])


def test_repeats_are_learnt_from_rungs_that_repeat(repeated):
    fit = fitted(repeated)
    fresh = end(fit, epochs=1)[0]
    for epochs in (4, 30):
        median, _, codes = end(fit, epochs=epochs)
        cost = repeated_loss(5e9, 1e11, 1e11 / epochs) / true_loss(5e9, 1e11) - 1
        assert median / fresh - 1 == pytest.approx(cost, rel=0.3, abs=SAMPLING)
        assert "repeats_learnt" in codes
    few_epochs = repeated[repeated["total_tokens"] < 20 * repeated["unique_tokens"]]
    assert "repeats_beyond_ladder" in end(fitted(few_epochs), epochs=60)[2]
    assert "fresh_data_assumed" in end(fit)[2]


def test_heavily_repeated_rungs_do_not_bend_the_base_law(plain, repeated):
    heavily = repeated[repeated["unique_tokens"] < repeated["total_tokens"]]
    for table in (repeated, heavily):
        assert end(fitted(table))[0] == pytest.approx(end(plain)[0], rel=SAMPLING)
    assert end(fitted(heavily.drop(columns="unique_tokens")))[0] != pytest.approx(
        end(plain)[0], rel=0.01
    )


def test_repeats_that_no_rung_shows_come_from_the_prior(plain):
    medians, widths, codes = zip(
        *(end(plain, epochs=epochs) for epochs in (1, 2, 16, 44)), strict=True
    )
    assert medians[1] == pytest.approx(medians[0], rel=0.005)
    assert medians[0] * 1.02 < medians[2] < medians[3] / 1.05
    assert widths[3] > 2 * widths[0]
    assert forecast(plain, epochs=44).final["lower_90"][0] > medians[0]
    assert ["repeats_from_prior" in said for said in codes] == [False, True, True, True]
    assert end(plain, unique_tokens=1e11 / 44)[0] == pytest.approx(medians[3])


def test_a_terms_prior_can_be_replaced_by_name(plain):
    harmless = fitted(PLAIN, overfit=1e-9, repeat_limit=1e6)
    assert end(harmless, epochs=8)[0] == pytest.approx(end(plain)[0], rel=SAMPLING)


@pytest.mark.parametrize("model", ["default", "chinchilla"])
def test_dense_and_sparse_rungs_share_a_law(sparse, model):
    fit = fitted(sparse, model)
    (dense, _, assumed), (experts, _, learnt) = end(fit), end(fit, total_params=5e10)
    assert experts / dense - 1 == pytest.approx(
        true_loss(5e9 * 10**0.35, 1e11) / true_loss(5e9, 1e11) - 1, rel=0.25
    )
    assert "sparsity_assumed" in assumed
    assert "sparsity_learnt" in learnt
    assert "sparsity_beyond_ladder" in end(fit, total_params=5e11)[2]


def test_sparsity_that_no_rung_shows_comes_from_the_prior(plain):
    (dense, narrow, _), (experts, wide, codes) = end(plain), end(plain, total_params=2e11)
    assert experts < 0.98 * dense
    assert wide > 1.1 * narrow
    assert {"sparsity_from_prior", "rungs_taken_as_dense"} <= codes


def test_a_fit_from_before_the_term_goes_on_ignoring_sparsity(plain):
    member = plain.main
    data = replace(member.model.data, scaling=replace(member.model.data.scaling, sparsity=()))
    older = replace(plain, components=(replace(member, model=replace(member.model, data=data)),))
    median, _, codes = end(older, total_params=2e11)
    assert median == pytest.approx(end(plain)[0])
    assert "sparsity_ignored" in codes


@pytest.mark.parametrize("gain", [0.03, -0.02])
def test_a_mix_is_learnt_from_rungs_that_make_the_same_change(gain):
    starts = [PLAIN["total_tokens"] * share for share in (0.55, 0.85)]
    table = versions(
        "phase_start_tokens",
        starts,
        lambda t: mixed_loss(t.params, t.tokens, t.phase_start_tokens, gain),
    )
    fit = fitted(table)
    assert len(fit.main.model.data.spikes) == 0
    changed, _, codes = end(fit, phases="warmup until=1%; stable until=70%; stable mix=maths")
    effect = mixed_loss(5e9, 1e11, 7e10, gain) / true_loss(5e9, 1e11)
    assert np.log(changed / end(fit, phase_start_tokens=1e11)[0]) == pytest.approx(
        np.log(effect), rel=0.1
    )
    assert "mix_learnt" in codes


@pytest.mark.parametrize(
    ("stated", "ends", "code"),
    [("-8%..-2%", (0.92, 0.98), "mix_stated"), (None, None, "mix_from_prior")],
)
def test_any_other_mix_has_its_range_at_the_end_and_none_before_it_begins(
    plain, stated, ends, code
):
    fit, runs = plain, forecast(plain, phase_start_tokens=8e10, mix_effect=stated)
    with_mix, without = (next(fit.predict(result.hero, 100)) for result in (runs, forecast(plain)))
    shift, spread = (
        (with_mix.mean - without.mean)[0],
        np.sqrt(np.abs(with_mix.spread**2 - without.spread**2))[0],
    )
    before = runs.table["tokens"].to_numpy() <= 8e10
    np.testing.assert_allclose(np.c_[shift, spread][before], 0, atol=1e-7)
    assert (np.diff(spread[~before]) > 0).all()
    np.testing.assert_allclose(
        np.exp(shift[-1] + 1.645 * np.array([-1, 1]) * spread[-1]), ends or (0.95, 1.05), atol=2e-3
    )
    assert code in end(plain, phase_start_tokens=8e10, mix_effect=stated)[2]


def test_a_planned_rise_is_no_spike_but_a_spike_within_it_is():
    table = simulated_ladder(checkpoints=40, noise=0).eval(
        "phase_start_tokens = 0.5 * total_tokens"
    )
    table["loss"] *= np.where(table["tokens"] > 1.01 * table["phase_start_tokens"], 1.1, 1)
    table.loc[30, "loss"] *= 1.1
    assert list(reduce_ladder(RunSet.from_table(table)).spikes) == [30]
    assert (
        len(reduce_ladder(RunSet.from_table(table.drop(columns="phase_start_tokens"))).spikes) > 20
    )


def test_a_rewarm_raises_the_loss_and_then_buys_more_than_a_cold_extension():
    fit, first = (
        fitted(pd.read_csv(MARIN / "ladder.csv")),
        "warmup until=50B; decay until=5T lr=0.01; ",
    )
    warm, cold = (
        forecast(fit, params="23B", total_tokens="10T", phases=first + rest)
        for rest in ("rewarm tokens=100B; decay lr=0.01", "extension")
    )
    assert warm.table["median"][10] > 1.01 * warm.table["median"][9]
    assert warm.final["median"][0] < 0.99 * cold.final["median"][0]
    assert "rewarm_untested" in {note.code for note in warm.warnings if hasattr(note, "code")}


def test_a_fast_drop_adds_uncertainty_from_where_it_happens(plain):
    drop, steady = (
        next(
            plain.predict(
                forecast(plain, phases=f"warmup until=1%; stable until=52%; stable lr={lr}").hero,
                10,
            )
        )
        for lr in (0.1, 1)
    )
    assert not steady.covariances["hero_drop"].any()
    spread = np.sqrt(np.diag(drop.covariances["hero_drop"]))
    np.testing.assert_allclose(spread[:10], 0, atol=1e-9)
    assert (spread[10:] > 0.005).all()


def test_cooling_down_now_is_the_fork_that_it_describes():
    fit = fitted(pd.read_csv(MARIN / "ladder.csv"))
    plan = {"params": "23B", "batch_tokens": "400M"}
    table = forecast(
        fit, **plan, total_tokens="10T", phases="warmup until=50B; stable"
    ).table.set_index("tokens")
    fork = forecast(
        fit, **plan, total_tokens="5.5T", phases="warmup until=50B; stable until=5T; decay"
    ).final.iloc[0]
    for name in ("median", "lower_90", "upper_90"):
        assert table.at[5e12, f"cooled_{name}"] == pytest.approx(fork[name], rel=1e-5)
    assert (table["cooled_median"] < 0.99 * table["median"]).all()
    assert "cooled_median" not in forecast(fitted(PLAIN, "chinchilla")).table


def deep_law(p, x, xp):
    return (0.5 + p.amplitude * xp.exp(-p.gamma * (x.log_size + x.log_tokens)) / 2) * (
        x.depth / 16
    ) ** -p.deep


def test_a_law_reads_the_users_column_by_name():
    bf.register_law(
        "deep", deep_law, parameters={"amplitude": "positive", "gamma": "exponent", "deep": "real"}
    )
    model = bf.load_model("compute").with_law("deep", {"deep": (-0.1, 0.1)})
    table = versions("depth", (8.0, 32.0), lambda t: t["loss"] * (t["depth"] / 16) ** -0.04)
    fit = fitted(table, model)
    assert end(fit, depth=64)[0] / end(fit, depth=16)[0] == pytest.approx(4**-0.04, abs=0.005)
    for lacking in (lambda: end(fit), lambda: fitted(PLAIN, model)):
        with pytest.raises(bf.InputError) as caught:
            lacking()
        assert caught.value.code == "missing_feature"
