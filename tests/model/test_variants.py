from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import bayes_forecast as bf
from bayes_forecast.model.error_model import ErrorSettings
from bayes_forecast.model.laws import find_law
from bayes_forecast.model.variants import joint_prior, model_path, validated, with_todays_defaults
from tests.ladders import MARIN, SIZES, simulated_ladder, true_loss


@pytest.mark.parametrize("name", bf.list_models())
def test_every_variant_is_explained_fitted_saved_and_reloaded(name, tmp_path):
    assert all(prior.reason for prior in bf.load_model(name).priors.values())
    result = bf.forecast(bf.fit(MARIN / "ladder.csv", model=name), MARIN / "hero.csv")
    assert 1.95 < result.final["median"][0] < 2.1
    bf.save(result.fit, tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        bf.forecast(bf.load(tmp_path / "fit.nc")).table, result.table, check_exact=True
    )


def test_the_textbook_variant_agrees_with_least_squares():
    ladder = simulated_ladder(
        np.geomspace(2e7, 2e10, 10), np.geomspace(3, 300, 8), 1, 0.003, alpha=0.35, beta=0.3
    )

    def law(_, floor, a, alpha, b, beta):
        return np.log(
            floor + a * (ladder["params"] / 3e8) ** -alpha + b * (ladder["tokens"] / 6e9) ** -beta
        )

    best = curve_fit(law, ladder.index, np.log(ladder["loss"]), p0=[1.5, 0.7, 0.3, 0.7, 0.3])[0]
    medians = bf.fit(ladder, model="textbook").posterior.median()
    np.testing.assert_allclose(
        [medians[name] for name in ("floor", "alpha", "beta")], best[::2], atol=0.01
    )


def annealed_run(name, params, lr):
    """After Tissue et al.: a power law in the area under the rate, less its drops' momentum."""
    tokens, momentum = np.arange(1, 101) / 100 * 50 * params, pd.Series(lr).ewm(halflife=1.5).mean()
    loss = true_loss(params, np.cumsum(lr) / 100 * 50 * params) * (1 + 0.05 * momentum)
    return pd.DataFrame(
        {
            "run": name,
            "params": params,
            "total_tokens": tokens[-1],
            "tokens": tokens,
            "lr": lr,
            "loss": loss,
        }
    )


def test_the_annealing_variant_forecasts_a_schedule_that_no_rung_ran():
    share = np.arange(1, 101) / 100
    ran = {"cosine": 0.55 + 0.45 * np.cos(np.pi * share), "flat": np.ones(100)}
    ladder = pd.concat(
        annealed_run(f"{name}{size}", size, lr) for size in SIZES for name, lr in ran.items()
    )
    hero = annealed_run("hero", 3e9, np.where(share > 0.6, 0.2, 1.0))
    table = bf.forecast(bf.fit(ladder, model="annealing"), hero.drop(columns="loss")).table
    assert hero["loss"][10:].between(table["lower_90"][10:], table["upper_90"][10:]).all()
    drops = [np.log(losses[58] / losses[70]) for losses in (table["median"], hero["loss"])]
    assert drops[0] == pytest.approx(drops[1], rel=0.3)


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        ("chinchilla", ["run", "total_flops", "loss"]),
        ("annealing", ["run", "params", "total_tokens", "loss"]),
    ],
)
def test_a_variant_says_what_it_misses(model, columns):
    with pytest.raises(bf.InputError, match=model) as raised:
        bf.fit(pd.read_csv(MARIN / "ladder.csv").groupby("run").tail(1)[columns], model=model)
    assert raised.value.code == "unsuitable_model"


def test_overridden_priors_take_effect_and_are_reported():
    fit = bf.fit(
        MARIN / "ladder.csv", priors={"coupling": 1.0, "surprise": (0.01, 0.02)}, floor=1.4
    )
    np.testing.assert_allclose(fit.posterior["coupling"], 1.0)
    np.testing.assert_allclose(fit.posterior["floor"], 1.4)
    np.testing.assert_allclose(
        fit.posterior["surprise"].quantile([0.05, 0.95]), [0.01, 0.02], rtol=0.05
    )
    said = bf.forecast(fit, params="23B").assumptions
    assert [note.code for note in said if note.code.endswith("_given")] == [
        "floor_given",
        *["prior_given"] * 2,
    ]


def test_a_copy_with_one_line_changed_is_a_new_variant(tmp_path):
    (tmp_path / "mine.toml").write_text(
        model_path("default").read_text().replace("reach = 6.0", "reach = 2.0")
    )
    variant = bf.load_model(tmp_path / "mine.toml")
    assert (variant.name, variant.errors.reach) == ("mine", 2.0)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("[priors.alpha]", "[priors.alfa]", "unknown_prior"),
        ("reach =", "reech =", "unknown_key"),
        ("[0.78, 1.28]", "[1.28, 0.78]", "bad_variant"),
        ("[0.21, 0.79]", "[0.2, 1.5]", "bad_prior"),
        ("[errors]", "[errors]\nversion = 99", "bad_variant"),
        ("range = [0.78, 1.28]", "value = 1\ntails = 0.5", "bad_variant"),
        ('law = "whole-curve"', 'law = "mine"', "unknown_law"),
        ('law = "whole-curve"', 'format = 2\nlaw = "whole-curve"', "newer_format"),
        ("[errors]", "[errors", "bad_toml"),
        ('["alpha", "beta"]', '["alpha", "alpha"]', "bad_correlation"),
    ],
)
def test_a_bad_variant_file_names_its_fault(tmp_path, old, new, code):
    (tmp_path / "bad.toml").write_text(model_path("default").read_text().replace(old, new))
    with pytest.raises(bf.InputError) as raised:
        bf.load_model(tmp_path / "bad.toml")
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"floor": 1.5, "priors": {"floor_share": 0.5}}, "floor_twice"),
        ({"priors": dict.fromkeys(bf.load_model().priors, 0.5)}, "nothing_to_fit"),
        ({"draws": 2}, "too_few_draws"),
    ],
)
def test_options_that_leave_no_fit_are_refused(options, code):
    with pytest.raises(bf.InputError) as raised:
        bf.fit(MARIN / "ladder.csv", **options)
    assert raised.value.code == code


GOLDEN = Path(__file__).parent.parent / "fixtures" / "golden"


def test_classic_is_the_first_released_default_and_the_default_takes_its_priors():
    released = bf.load_model(GOLDEN / "510cf2b" / "variant.toml")
    classic = bf.load_model("classic")
    apart = {"name": True, "description": True, "priors": {"__all__": {"reason"}}}
    assert classic.model_dump(exclude=apart) == released.model_dump(exclude=apart)
    assert set(bf.load_model().priors) == set(classic.priors)


@pytest.mark.parametrize("version", ["", "version = 1", "version = 2"])
def test_an_old_variant_file_keeps_its_sizes_on_the_one_error_model(tmp_path, version):
    priors = model_path("default").read_text().partition("[errors]")[0]
    (tmp_path / "old.toml").write_text(f"law_version = 1\n{priors}[errors]\n{version}\nlaw = 0.007")
    assert bf.load_model(tmp_path / "old.toml").errors == ErrorSettings(law=0.007)


def test_a_refit_takes_todays_defaults_and_keeps_what_the_user_chose():
    released = bf.load_model(GOLDEN / "510cf2b" / "variant.toml")
    edited = {"run": 0.004, "kind": "correlated", "law": 0.009}
    saved = released.with_priors({"alpha": (0.158, 0.306), "coupling": 1.0}, floor=1.5)
    saved = saved.model_copy(update={"name": "default", "errors": ErrorSettings(**edited)})
    refit = with_todays_defaults(saved)
    today = bf.load_model()
    assert refit.priors["alpha"].range == (0.158, 0.306)
    assert refit.priors["coupling"].value == 1
    assert refit.priors["beta"] == today.priors["beta"] != saved.priors["beta"]
    assert (refit.floor, refit.errors.run, refit.errors.law) == (1.5, 0.004, today.errors.law)
    own_file = saved.model_copy(update={"name": "mine"})
    assert with_todays_defaults(own_file) == own_file


def test_heavy_tails_keep_the_range_and_reach_farther():
    def quantiles(tails):
        settings = bf.load_model().model_dump()
        settings["priors"]["coupling"] |= {"range": (0.5, 2.0), "tails": tails}
        prior = joint_prior(validated(settings, "test"), 2.0)
        z = np.outer([1.6448536, 3.0], np.array(list(prior.kinds)) == "coupling")
        np.testing.assert_allclose(prior.standardised(prior.values(z)), z, atol=1e-9)
        return prior.values(z)["coupling"]

    np.testing.assert_allclose(quantiles(0), [2, 2 ** (3 / 1.6448536)])
    np.testing.assert_allclose(quantiles(1), [2, 2 ** (np.sinh(3) / np.sinh(1.6448536))], rtol=1e-6)


def test_a_built_in_law_cannot_be_replaced():
    with pytest.raises(bf.InputError):
        bf.register_law("chinchilla", lambda p, x, xp: x.progress, parameters={})
    assert find_law("chinchilla").built_in


def test_a_law_that_gives_no_loss_is_refused_before_compiling():
    bf.register_law(
        "negative", lambda p, x, xp: -p.amplitude * x.progress, parameters={"amplitude": "positive"}
    )
    with pytest.raises(bf.InputError) as raised:
        bf.fit(MARIN / "ladder.csv", model=bf.load_model().with_law("negative"))
    assert raised.value.code == "bad_law"
