"""Fits that a release saved open whole, keep their issued numbers, and answer new questions."""

import hashlib
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import bayes_forecast as bf
from bayes_forecast import model
from bayes_forecast.inference.laplace import laplace_posterior
from bayes_forecast.model import laws
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.runs import schedules
from tests import golden
from tests.golden import QUANTILES

GOLDEN = Path(__file__).parent / "fixtures" / "golden"
FILES = sorted(GOLDEN.glob("*/*.nc"))
QUANTILE_ROWS = [9, 49, 99, 149, 189]  # of the 199 that are stored
# Of each release's SHA256SUMS. A file that has to be written again means that a promise was broken.
RELEASED = {
    "510cf2b": "dfd9f69f1839c7b8988855028a4e365307b6e9a24e99b0ca89d1962b28af3892",
    "format-2": "4b47a40a0ecf1307c48c605a7038db414547c3a38a3516b9dba7b8f150d84e54",
    "dc571c7": "0a696c8d143984e6d710eb984e27f7542d5cf0a82498faa58018341287a7de27",
}


def name_of(path):
    return f"{path.parent.name}-{path.stem}"


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def by_metric(path):
    """Each fit in the file, with its group and the numbers that it gave when it was written."""
    fit = bf.load(path)
    numbers = json.loads(path.with_suffix(".json").read_text())
    if isinstance(fit, bf.Fit):
        return [(fit, "", numbers)]
    return [(fit[name], f"metric_{i}", numbers[name]) for i, name in enumerate(numbers)]


def finding(result, code):
    (found,) = (each for each in result.findings if each.code == code)
    return found


@pytest.fixture
def own_laws(monkeypatch):
    """Whatever a test registers is forgotten after it."""
    monkeypatch.setattr(laws, "_LAWS", dict(laws._LAWS))


@pytest.fixture
def quick_refits(monkeypatch):
    def sample(ladder_model, seed):
        return laplace_posterior(ladder_model, seed, 400)

    monkeypatch.setattr("bayes_forecast.inference.sampling.sample_posterior", sample)


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_the_golden_files_are_those_that_were_written(folder):
    if folder.name in RELEASED:
        assert digest(folder / "SHA256SUMS") == RELEASED[folder.name]
    lines = (folder / "SHA256SUMS").read_text().splitlines()
    listed = {line.split()[1]: line.split()[0] for line in lines}
    stored = [*folder.glob("*.nc"), *folder.glob("*.toml")]
    assert {path.name: digest(path) for path in stored} == listed


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_file_opens_whole_and_gives_its_issued_numbers_without_a_model(
    path, monkeypatch, quick_refits
):
    # Formats 1 and 2 kept the loss at checkpoints alone, so there the final loss takes a refit.
    if path != GOLDEN / "dc571c7" / "no-last-checkpoint.nc":
        monkeypatch.delattr(LadderModel, "__init__")
    for fit, group, numbers in by_metric(path):
        table = bf.forecast(fit).table[QUANTILES].to_numpy()
        with h5py.File(path) as file:
            np.testing.assert_array_equal(table.T, file[f"{group}/forecast/loss"][QUANTILE_ROWS])
            np.testing.assert_array_equal(
                fit.ladder.checkpoints["loss"], file[f"{group}/ladder/loss"]
            )
            stored = file[f"{group}/posterior"]
            assert set(fit.posterior.variables) == set(stored)
            for name, draws in fit.posterior.items():
                np.testing.assert_array_equal(draws, stored[name])
        np.testing.assert_allclose(table, numbers["issued"], rtol=0, atol=6e-7)
        assert fit.law.table["median"].to_dict() == pytest.approx(numbers["law"], rel=1e-9)


@pytest.fixture
def change_a_constant(monkeypatch):
    return lambda: monkeypatch.setitem(schedules.ASSUMED_FINAL_LR, "cosine", 0.5)


def test_an_issued_forecast_does_not_move_with_a_constant_of_the_model(change_a_constant):
    paths = sorted(GOLDEN.glob("*/default.nc"))
    before = [bf.forecast(bf.load(path)).to_dict() for path in paths]
    change_a_constant()
    assert [bf.forecast(bf.load(path)).to_dict() for path in paths] == before


@pytest.mark.parametrize("path", [p for p in FILES if p.stem != "handed-in"], ids=name_of)
def test_what_ifs_and_tracking_run(path, quick_refits, own_laws):
    golden.register_depth_law()
    fit, _, numbers = by_metric(path)[0]
    last = dict(zip(QUANTILES, numbers["issued"][-1], strict=True))
    half_width = (last["upper_90"] - last["lower_90"]) / 2

    larger = bf.forecast(fit, params="12B")
    assert 0.9 * last["lower_90"] < larger.table["median"].iloc[-1] < last["upper_90"]
    if fit.needs_refit:
        shown = finding(larger, "refitted").values
        assert shown["issued_upper_90"] == pytest.approx(last["upper_90"], abs=1e-6)
        assert shown["median"] == pytest.approx(last["median"], abs=2 * half_width)
        assert larger.table["median"].iloc[-1] < shown["median"]

    live = golden.live_log({fit.metric: 1.1 if fit.metric == "loss_web" else 1.0})
    tracking = bf.track(fit, live)
    assert ("refitted" in {each.code for each in tracking.findings}) == fit.needs_refit
    if fit.ladder.has_curves:  # final losses alone cannot judge a run that is halfway
        at_half = bf.forecast(fit).table.query("progress == 0.5")["median"].item()
        assert tracking.standing["issued_median"].item() == pytest.approx(at_half, rel=1e-12)


def test_a_refit_is_sampled_in_full_and_saved_as_todays(tmp_path):
    old = bf.load(GOLDEN / "510cf2b" / "default.nc")
    what_if = bf.forecast(old, total_tokens="100B")
    assert old.problems and not what_if.fit.problems
    assert old.posterior.sizes["draw"] == golden.DRAWS < what_if.fit.posterior.sizes["draw"]

    bf.save(what_if.fit, tmp_path / "fit.nc")
    again = bf.load(tmp_path)
    assert not again.needs_refit
    assert finding(bf.forecast(again), "refitted") == finding(what_if, "refitted")


def test_a_refit_keeps_the_users_own_priors():
    priors = bf.load(GOLDEN / "dc571c7" / "own-priors.nc").ladder_model().variant.priors
    assert (priors["beta"].range, priors["coupling"].value) == ((0.2, 0.24), 1.0)
    assert priors["alpha"].distribution == "Gamma"


def test_a_refit_keeps_a_pinned_floor(quick_refits):
    what_if = bf.forecast(bf.load(GOLDEN / "510cf2b" / "pinned-floor.nc"), total_tokens="100B")
    np.testing.assert_allclose(what_if.fit.posterior["floor"], 1.4)


def test_handed_in_draws_of_another_revision_are_refused_and_can_be_sampled_again():
    fit = bf.load(GOLDEN / "dc571c7" / "handed-in.nc")
    questions = [
        lambda: bf.forecast(fit, total_tokens="100B"),
        lambda: bf.track(fit, golden.live_log({"loss": 1.0})),
    ]
    for ask in questions:
        with pytest.raises(bf.InputError) as refusal:
            ask()
        assert refusal.value.code == "cannot_refit"
    assert "alpha" in fit.to_pymc().named_vars


@pytest.mark.parametrize("folder", ["dc571c7", "format-3"])
def test_an_unregistered_law_is_needed_only_for_a_new_question(folder, cli, tmp_path):
    path = GOLDEN / folder / "own-law.nc"
    status, _, err = cli("forecast", path, "--out", tmp_path)
    assert status == 0, err
    assert bf.forecast(bf.load(tmp_path)).table.equals(bf.forecast(bf.load(path)).table)
    assert sorted(bf.load(tmp_path).ladder.plans["depth"]) == [6, 7, 8, 9, 10]
    assert cli.refusal("forecast", path, "--total-tokens", "100B") == "unknown_law"


def test_an_older_file_has_its_unread_columns_until_it_is_saved_again(tmp_path):
    old = bf.load(GOLDEN / "dc571c7" / "own-law.nc")
    assert old.ladder.plans.at["50M", "output_dir"] == "/srv/runs/50M"
    bf.save(old, tmp_path / "fit.nc")
    assert bf.load(tmp_path).ladder.extra_columns == ["depth"]


def test_joint_draws_of_an_older_file_have_its_issued_quantiles(quick_refits):
    forecast = bf.forecast(bf.load(GOLDEN / "510cf2b" / "default.nc"), intervals=99.5)
    loss = forecast.draws["loss"]
    drawn = loss.quantile([0.05, 0.25, 0.5, 0.75, 0.95], "draw").T
    # A quantile of the draws lies between two of them, which are about 1e-4 apart.
    np.testing.assert_allclose(drawn, forecast.table[QUANTILES], rtol=3e-4)
    assert np.corrcoef(loss[:, -1], loss[:, -2])[0, 1] > 0.5
    assert (forecast.table["upper_99.5"] > forecast.fit.issued.quantiles[-1]).all()


def test_an_older_file_that_is_saved_again_is_still_the_same_record(tmp_path):
    old = bf.load(GOLDEN / "format-2" / "combination.nc")
    bf.save(old, tmp_path / "fit.nc")
    again = bf.load(tmp_path)
    assert again.needs_refit
    assert (again.model, again.date, again.versions) == (old.model, old.date, old.versions)
    assert again.posterior.identical(old.posterior)
    assert bf.forecast(again).to_dict() == bf.forecast(old).to_dict()


def departure(name):
    """How far today's model takes a golden fit from its forecast, as a share of the 90% width."""
    fit = bf.load(GOLDEN / "format-3" / f"{name}.nc")
    if fit.needs_refit:
        return np.inf
    issued = bf.forecast(fit).table[QUANTILES].to_numpy()
    today = bf.forecast(fit, fit.issued.hero).table[QUANTILES].to_numpy()
    return np.max(np.abs(today - issued).T / np.ptp(issued, axis=1))


@pytest.mark.parametrize("name", ["default", "planned"])
def test_the_model_has_not_changed_without_its_revision(name):
    # The draws repeat, up to rounding.
    assert departure(name) < 0.002, (
        f"The model is not the one of revision {model.REVISION}'s golden files. If that revision "
        "has been released, raise REVISION and keep them under the release's name. Then run: "
        "python tests/golden.py tests/fixtures/golden/format-3"
    )


def test_that_guard_notices_a_changed_constant(change_a_constant):
    change_a_constant()
    assert departure("default") > 0.002


@pytest.mark.parametrize("folder", ["510cf2b", "format-2"])
def test_a_released_variant_file_keeps_its_law_and_priors(folder):
    variant = bf.load_model(GOLDEN / folder / "variant.toml")
    saved = bf.load(GOLDEN / folder / "default.nc").record.stored[0].variant
    assert variant.law == saved["law"]
    for name in ("floor_share", "alpha", "beta", "anneal_gain"):
        assert list(variant.priors[name].range) == saved["priors"][name]["range"]
