import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.readers import read_sweep
from bayes_forecast.tuning.sampling import sample
from bayes_forecast.tuning.sweep import pared_down, sweep_of
from tests.tuning.sweeps import (
    BATCHES,
    RATES,
    SCALES,
    best_batch,
    best_rate,
    excess,
    simulated_sweep,
)

# Few draws will do for most tests, and the checks then complain of them.
pytestmark = pytest.mark.filterwarnings("ignore::bayes_forecast.ForecastWarning")
HERO = {"params": 2e9, "total_tokens": 6.4e10}
QUICK = {**HERO, "draws": 100}


def row(tuning, setting="peak_lr"):
    return tuning.table.set_index("setting").loc[setting]


def planned(tuning):
    return tuning.costs.set_index("choice").loc["planned"]


def width(tuning):
    return np.log2(row(tuning)["upper_90"] / row(tuning)["lower_90"])


def codes(notes):
    return [note.code for note in notes]


def sweep_from(table):
    return sweep_of(read_sweep(table))


@pytest.fixture(scope="module")
def grid():
    return bf.read_ladder(simulated_sweep(batches=BATCHES))


@pytest.fixture(scope="module")
def tuned(grid):
    return bf.tune(grid, **HERO)


def test_it_finds_the_best_rate_and_batch(tuned):
    batch = best_batch(HERO["total_tokens"])
    for setting, truth in {"peak_lr": best_rate(2e9, batch), "batch_tokens": batch}.items():
        found = row(tuned, setting)
        assert found["lower_50"] < truth < found["upper_50"]
        assert abs(np.log2(found["recommended"] / truth)) < 0.5
    assert width(tuned) < 2
    assert tuned.posterior["rate_size_exponent"].median() == pytest.approx(-0.4, abs=0.12)
    assert codes(tuned.findings) == ["sampler_ok"]
    assert not tuned.warnings


def test_the_recommendation_stays_below_the_cliff(tuned):
    assert row(tuned)["recommended"] < row(tuned)["median"]
    assert tuned.costs["probability_diverges"].item() < 0.05


def test_a_fixed_batch_has_its_own_best_rate(grid, tuned):
    fixed = bf.tune(grid, **HERO, batch_tokens=2**17)
    assert row(fixed, "batch_tokens")["recommended"] == 2**17
    assert row(fixed)["lower_50"] < best_rate(2e9, 2**17) < row(fixed)["upper_50"]
    assert row(fixed)["upper_50"] < row(tuned)["median"]


def test_a_planned_setting_has_a_cost_and_a_risk(grid):
    setting = {"peak_lr": best_rate(2e9, 2**19) / 4, "batch_tokens": 2**19}
    slow = bf.tune(grid, **HERO, **setting)
    truth = 100 * excess(*HERO.values(), *setting.values())
    assert 0.5 < planned(slow)["lower_90"] < truth < planned(slow)["upper_90"]
    assert planned(slow)["probability_diverges"] < 0.01
    assert not slow.warnings

    fast = bf.tune(grid, **HERO, peak_lr=64 * setting["peak_lr"], batch_tokens=2**19)
    assert planned(fast)["probability_diverges"] > 0.8
    assert codes(fast.warnings) == ["may_diverge"]


def test_blank_losses_are_evidence_of_the_cliff():
    table = simulated_sweep(SCALES[2:3], rates=2.0 ** np.arange(-10, -6.5, 0.25))
    table.loc[table["peak_lr"] > 2**-8, "loss"] = np.nan
    blank = table["run"][table["loss"].isna()]
    plan = {"params": 1e8, "total_tokens": 2e9, "peak_lr": 2**-7, "draws": 100}
    risk = planned(bf.tune(table, **plan))["probability_diverges"]
    unseen = planned(bf.tune(table, **plan, exclude=blank))["probability_diverges"]
    assert risk > 0.5 > 0.3 > unseen


def test_one_scale_gives_a_wide_answer_which_mup_narrows(tuned):
    table = simulated_sweep(SCALES[2:3])
    usual = bf.tune(table, params=6.4e9, total_tokens=2e9, draws=100)
    assert width(usual) > 2 * width(tuned)
    assert codes(usual.warnings) == ["exponents_from_priors"]
    mup = bf.tune(table, params=6.4e9, total_tokens=2e9, draws=100, mup=True)
    assert width(mup) < 0.6 * width(usual)
    assert np.log2(row(mup)["median"]) == pytest.approx(-8.15, abs=0.4)
    assert np.log2(row(usual)["median"]) == pytest.approx(-10.1, abs=0.5)


def test_an_unbracketed_sweep_names_the_run_to_add():
    tuning = bf.tune(simulated_sweep(SCALES[::5], rates=RATES[:4]), **QUICK)
    assert tuning.to_add[["params", "peak_lr"]].to_numpy().tolist() == [[5e7, 2**-7]]
    assert "unbracketed" in codes(tuning.warnings)


def test_priors_can_be_replaced_and_a_conflict_is_reported(grid):
    priors = {"rate_size_exponent": -0.5, "batch_tokens_exponent": (-0.35, -0.15)}
    tuning = bf.tune(grid, **QUICK, priors=priors)
    assert np.allclose(tuning.posterior["rate_size_exponent"], -0.5)
    conflicts = [each for each in tuning.findings if each.code == "priors_overrule"]
    assert [list(each.values) for each in conflicts] == [["batch_tokens_exponent"]]


def test_too_few_draws_are_a_problem():
    with pytest.warns(bf.ForecastWarning) as caught:
        bf.tune(simulated_sweep(SCALES[:1]), **HERO, draws=10)
    assert caught[0].message.code == "sampler_failed"


@pytest.mark.parametrize(
    ("change", "keywords", "code"),
    [
        (lambda table: table.assign(peak_lr=0.001), {}, "no_sweep"),
        (lambda table: table.assign(optimizer=["adam", "muon"] * 21), {}, "several_recipes"),
        (lambda table: table.assign(peak_lr=table["peak_lr"][1:]), {}, "missing_column"),
        (lambda table: table, {"priors": {"alpha": 0.3}}, "unknown_prior"),
        (lambda table: table, {"priors": {"noise": (-1, 1)}}, "bad_prior"),
        (lambda table: table, {"priors": {"noise": (2, 1)}}, "bad_prior"),
    ],
)
def test_refusals(change, keywords, code):
    with pytest.raises(bf.InputError) as refusal:
        bf.tune(change(simulated_sweep()), **HERO, **keywords)
    assert refusal.value.code == code


def test_a_batch_in_sequences_is_refused(grid):
    with pytest.raises(bf.InputError) as refusal:
        bf.tune(grid, **HERO, batch_tokens=512)
    assert refusal.value.code == "hero_units_mismatch"


def test_which_runs_diverged():
    losses = {"slow": 4.8, "good": 3.0, "worse": 3.2, "high": 3.5, "nan": "nan", "blank": ""}
    table = pd.DataFrame({"run": list(losses), "loss": list(losses.values())})
    table = table.assign(params=1e8, total_tokens=2e9, peak_lr=RATES[:6])
    larger = table[:2].assign(run=["large", "larger"], params=4e8, loss=[7.2, 7.1])
    unstarted = table[-1:].assign(run="hero", params=7e9)
    sweep = sweep_from(pd.concat([table, larger, unstarted]))
    assert list(sweep.runs.index[~sweep.runs["diverged"]]) == ["slow", "good", "worse"]
    assert "hero" not in sweep.runs.index
    assert sweep.runs_to_add()[["params", "peak_lr"]].to_numpy().tolist() == [[4e8, 2**-12]]


def test_a_curve_that_blows_up_diverged_and_one_that_stops_did_not():
    curves = {"low": [4, 3.6, 3.4, 3.3], "stopped": [3.9, 3.5], "high": [3.9, 3.5, 3.4, 9.0]}
    rows = []
    for rate, (run, losses) in zip(RATES, curves.items(), strict=False):
        rows += [(run, rate, 5e8 * (i + 1), loss) for i, loss in enumerate(losses)]
    table = pd.DataFrame(rows, columns=["run", "peak_lr", "tokens", "loss"])
    sweep = sweep_from(table.assign(params=1e8, total_tokens=2e9))
    assert sweep.runs["diverged"].to_dict() == {"low": False, "high": True}


def test_other_settings_are_taken_at_their_best_and_are_not_stored():
    table = simulated_sweep().assign(weight_decay=0.1)
    worse = table.assign(run=table["run"] + "b", weight_decay=0.0, loss=table["loss"] + 0.05)
    ladder = read_sweep(pd.concat([table, worse]))
    runs = sweep_of(ladder).runs
    assert set(runs.index[~runs["diverged"]]) == set(table.dropna()["run"])
    stored = pared_down(ladder)
    assert not stored.extra_columns
    pd.testing.assert_frame_equal(sweep_of(stored).runs, runs)


def test_the_density_is_the_pymc_models(tuned):
    """PyMC's density is quadratic in each level, so they can be integrated out exactly."""
    model = tuned._fit.model
    built = tuned.to_pymc()
    logp = built.compile_fn(built.logp(), inputs=built.value_vars, mode="FAST_COMPILE")
    scales = len(model.places)

    def by_pymc(z):
        values = model.prior.values(z[: len(model.priors)])
        point = {name: values[name] for name in model.prior.free}
        for name in ("noise", "cliff_width"):
            point[f"{name}_log__"] = np.log(point.pop(name))
        own = z[len(model.priors) :].reshape(-1, scales)
        point |= {f"{name}_z": own[index] for index, name in enumerate(model.trends)}
        total = middle = logp(point | {"level": np.zeros(scales)})
        for unit in np.eye(scales):
            up, down = (logp(point | {"level": sign * unit}) for sign in (1, -1))
            precision = 2 * middle - up - down
            total = total + (up - down) ** 2 / (8 * precision) - np.log(precision) / 2
        return total

    z = 0.3 * np.random.default_rng(0).standard_normal((3, model.size))
    z[:, list(model.priors).index("misfit")] = 0
    ours, _ = model.log_density(z)
    assert np.diff(ours) == pytest.approx(np.diff([by_pymc(each) for each in z]), rel=1e-4)


def test_the_gradient_is_the_densitys(tuned):
    model = tuned._fit.model
    z = 0.3 * np.random.default_rng(0).standard_normal(model.size)
    steps = 1e-5 * np.eye(model.size)
    slopes = (model.log_density(z + steps)[0] - model.log_density(z - steps)[0]) / 2e-5
    assert model.log_density(z[None])[1][0] == pytest.approx(slopes, rel=1e-4, abs=1e-4)


def test_the_sampler_draws_a_skewed_density():
    def log_gamma(z):
        return (3 * z - np.exp(z)).sum(axis=1), 3 - np.exp(z)

    draws = np.exp(sample(log_gamma, 4, 500, 0.85, np.random.default_rng(0)).z)
    assert draws.mean() == pytest.approx(3, abs=0.1)
    assert draws.var() == pytest.approx(3, abs=0.3)


def test_the_command_writes_the_contract(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulated_sweep(SCALES[::3]).assign(batch_tokens=2**18).to_csv("sweep.csv", index=False)
    pd.DataFrame({"run": ["a", "b"], "params": [1e9, 4e9], "total_tokens": 4e10}).to_csv(
        "plan.csv", index=False
    )
    words = ["sweep.csv", "--hero", "plan.csv", "--draws", "50", "--out", "out", "--json"]
    status, out, _ = cli("tune", *words)
    assert status == 0
    table = pd.read_csv("out/tune.csv").set_index(["setting", "run"])
    rates = table.loc["peak_lr", "recommended"]
    assert rates["b"] < rates["a"]
    assert (table.loc["batch_tokens"] == 2**18).all(axis=None)
    answer = json.loads(out)
    assert answer["settings"][0]["recommended"] == pytest.approx(rates["a"])
    assert {"out/tune.png", "out/tune.html", "out/tune_costs.csv"} < set(answer["files"])


def test_it_shows_in_a_notebook(tuned):
    assert f">{row(tuned)['recommended']:.2g}<" in tuned._repr_html_()
    assert tuned.to_datatree()["sample_stats"]["diverging"].shape[0] == 8
