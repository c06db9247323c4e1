import json
from dataclasses import replace
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.inference.laplace import laplace_posterior
from bayes_forecast.model import REVISION, laws
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.notes import Note
from tests.ladders import MARIN, scattered_ladder, simulated_ladder

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_loaded_fit_forecasts_exactly_as_the_fresh_one(marin_forecast, marin_folder):
    loaded = bf.load(marin_folder / "fit.nc")
    fresh = marin_forecast.fit
    xr.testing.assert_identical(bf.forecast(loaded).draws, marin_forecast.draws)
    other = {"params": "7B", "total_tokens": "2T"}
    pd.testing.assert_frame_equal(
        bf.forecast(loaded, **other).table, bf.forecast(fresh, **other).table
    )
    assert not loaded.needs_refit
    assert (loaded.seed, loaded.date, loaded.versions) == (fresh.seed, fresh.date, fresh.versions)
    pd.testing.assert_frame_equal(loaded.ladder.to_table(), fresh.ladder.to_table())
    pd.testing.assert_frame_equal(loaded.law.table, fresh.law.table)
    xr.testing.assert_identical(loaded.posterior, fresh.posterior)


def test_all_of_an_issued_forecast_comes_back_without_a_model(marin_fit, tmp_path, monkeypatch):
    plan = pd.DataFrame(
        {"run": ["größer", "b", "b"], "params": 7e9, "total_tokens": 2e12, "schedule": "wsd"}
    ).assign(tokens=[1e12, 1e12, 2e12])
    dates = {"tokens_per_day": "20B", "start_date": "2026-03-01"}
    fresh = bf.forecast(marin_fit, plan, intervals=[99, 99.9], **dates)
    bf.save(fresh.fit, tmp_path / "fit.nc")
    expected = fresh.to_dict()
    assert {"cooled_median", "upper_99.9", "date"} <= set(expected["checkpoints"][0])
    assert expected["final"][0]["date"] == "2026-06-09 00:00"

    monkeypatch.setattr("bayes_forecast.model.REVISION", -1)
    monkeypatch.delattr(LadderModel, "__init__")
    again = bf.forecast(bf.load(tmp_path), intervals=[99, 99.9])
    assert again.to_dict() == expected
    xr.testing.assert_identical(again.draws, fresh.draws)


def test_a_what_if_keeps_the_calendar(marin_fit):
    dates = {"tokens_per_day": "20B", "start_date": "2026-03-01"}
    issued = bf.forecast(marin_fit, params="7B", total_tokens="2T", **dates).fit
    assert bf.forecast(issued, total_tokens="1T").final["date"].item() == "2026-04-20 00:00"


def test_stored_quantiles_are_interpolated_and_never_extrapolated(marin_fit):
    issued = bf.forecast(marin_fit, params="7B", total_tokens="4T", every_tokens="1T").fit.issued
    found = issued.quantiles_at("hero", np.array([5e11, 1e12, 2**0.5 * 1e12, 4e12, 5e12]))
    np.testing.assert_array_equal(found[:, [1, 3]], issued.quantiles[:, [0, 3]])
    np.testing.assert_allclose(found[:, 2], np.sqrt(issued.quantiles[:, :2].prod(axis=1)))
    assert np.isnan(found[:, [0, 4]]).all()


def test_a_dense_plan_keeps_its_table_and_some_of_its_draws(marin_fit, tmp_path):
    fresh = bf.forecast(marin_fit, params="7B", total_tokens="2T", every_tokens="4B")
    bf.save(fresh.fit, tmp_path / "fit.nc")
    again = bf.forecast(bf.load(tmp_path))
    assert again.table.equals(fresh.table)
    np.testing.assert_array_equal(again.draws["loss"], fresh.draws["loss"][::4])


def test_notes_keep_their_codes(marin_fit, tmp_path):
    forecast = bf.forecast(marin_fit, params="23B")
    bf.save(forecast.fit, tmp_path / "fit.nc")
    codes = [note.code for note in bf.forecast(bf.load(tmp_path)).assumptions]
    assert codes == [note.code for note in forecast.assumptions]
    assert codes and "note" not in codes


def test_saving_keeps_the_hero_of_a_ladder_file(tmp_path):
    text = '[hero]\nparams = "23B"\ntotal_tokens = "18T"\n'
    for name, rows in pd.read_csv(MARIN / "ladder.csv").groupby("run"):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
        text += f'[[runs]]\nname = "{name}"\nsource = "{name}.csv"\n'
    (tmp_path / "ladder.toml").write_text(text)
    bf.save(bf.fit(tmp_path / "ladder.toml", draws=50), tmp_path / "fit.nc")
    assert bf.forecast(bf.load(tmp_path)).table["tokens"].iloc[-1] == 18e12


def test_draws_are_joint_and_measured_ones_are_rougher(marin_forecast):
    late = marin_forecast.draws.isel(checkpoint=slice(40, 80))
    assert late["loss"].dims == ("draw", "checkpoint")
    assert np.corrcoef(late["curve"].values.T).min() > 0.8
    assert (
        late["loss"].diff("checkpoint").std("draw").mean()
        > late["curve"].diff("checkpoint").std("draw").mean()
    )


def test_very_many_checkpoints_are_forecast_as_few_are(marin_fit):
    hero = {"params": "23B", "total_tokens": "18T", "schedule": "wsd"}
    few, many = (bf.forecast(marin_fit, **hero, every_tokens=18e12 / count) for count in (20, 1200))
    quantiles = ["lower_90", "median", "upper_90"]
    moved = many.table[quantiles].to_numpy()[59::60] - few.table[quantiles].to_numpy()
    # Two 5% quantiles of 4,000 draws differ by 1.4% of the width, and by more in heavy tails.
    assert np.abs(moved.T / np.ptp(few.table[quantiles].to_numpy(), axis=1)).max() < 0.1
    noise = [
        float(np.log(each.draws["loss"] / each.draws["curve"])[:, -1].std()) for each in (few, many)
    ]
    assert noise[1] == pytest.approx(noise[0], rel=0.15)


def test_arviz_opens_the_file_and_it_names_its_versions(marin_folder, marin_fit):
    tree = az.from_netcdf(marin_folder / "fit.nc")
    np.testing.assert_array_equal(tree["posterior"]["alpha"], marin_fit.posterior["alpha"])
    assert tree["sample_stats"]["diverging"].dtype == bool
    assert json.loads(tree["posterior"].attrs["variant"])["name"] == "default"
    assert (tree.attrs["bayes_forecast_format"], tree.attrs["model_revision"]) == (3, REVISION)


def test_a_file_of_format_1_still_opens_and_forecasts_as_it_did(tmp_path):
    fit = bf.load(FIXTURES / "format_1.nc")
    assert (fit.metric, len(fit.ladder.plans)) == ("loss", 4)
    bf.save(fit, tmp_path / "fit.nc")
    for each in (fit, bf.load(tmp_path)):
        table = bf.forecast(each).table[["lower_90", "median", "upper_90"]]
        np.testing.assert_array_equal(table.T, fit.issued.quantiles[[9, 99, 189]])


def test_a_variant_file_of_format_1_keeps_its_settings():
    variant = bf.load_model(FIXTURES / "format_1.toml")
    assert (variant.floor, variant.priors["coupling"].value) == (1.5, 1.0)
    assert variant.errors.reach == 5.0


def test_stored_draws_never_meet_a_changed_law(monkeypatch, marin_folder, marin_forecast):
    law = laws.find_law("whole-curve")

    def changed(p, x, xp):
        return law.formula(p, x, xp) * (1 + 0.01 * (x.log_size > 3))  # beyond every rung

    monkeypatch.setitem(laws._LAWS, law.name, replace(law, formula=changed))
    monkeypatch.setattr("bayes_forecast.inference.sampling.sample_posterior", laplace_stand_in)
    fit = bf.load(marin_folder)
    assert bf.forecast(fit).table.equals(marin_forecast.table)
    with pytest.warns(bf.ForecastWarning) as caught:
        what_if = bf.forecast(fit, total_tokens="15T")
    assert "forecast_moved" in [each.message.code for each in caught]
    (moved,) = (each for each in what_if.findings if each.code == "forecast_moved")
    assert moved.values["issued_median"] == marin_forecast.table["median"].iloc[-1]
    assert not what_if.fit.posterior.equals(fit.posterior)


def laplace_stand_in(ladder_model, seed):
    return laplace_posterior(ladder_model, seed, 1000)


def test_a_ladder_of_very_many_runs_is_loaded_as_the_same_model(tmp_path):
    table = scattered_ladder(450)
    table["seconds"] = np.random.default_rng(0).exponential(1000, len(table))  # is not saved
    fit = laplace_fit(bf.load_model(), bf.read_ladder(table), draws=100)
    bf.save(fit, tmp_path / "fit.nc")
    loaded = bf.load(tmp_path)
    assert not loaded.needs_refit
    np.testing.assert_allclose(loaded.main.model.data.log_loss, fit.main.model.data.log_loss)


def test_nothing_private_is_saved(tmp_path):
    table = simulated_ladder(checkpoints=5)
    table["hub_token"] = "MARKER-token"
    table["data_url"] = "https://bucket.example/d.bin?signature=MARKER"
    table["output_dir"] = "/srv/MARKER/" + table["run"]
    table["team"] = np.where(table["params"] < 2e8, "MARKER-red", "MARKER-blue")
    table["job"] = 987654321.0 + table["params"]
    ladder = bf.read_ladder(table)
    told = [
        Note("Read /home/MARKER/runs/a.csv and C:\\Users\\MARKER\\b.csv.", "read"),
        Note("Read https://me:MARKER@host.example/c?key=MARKER, at 3 tokens/s.", "read"),
    ]
    fit = laplace_fit(bf.load_model(), replace(ladder, notes=(*ladder.notes, *told)), draws=100)
    plan = pd.DataFrame({"params": [7e9], "total_tokens": 2e12, "wandb_key": "MARKER-key"})
    bf.save(bf.forecast(bf.forecast(fit, plan).fit, total_tokens="1T").fit, tmp_path / "fit.nc")

    # The arrays are compressed, so a search of the file's bytes would find nothing.
    for group in xr.open_groups(tmp_path / "fit.nc").values():
        texts = [str(array.values.tolist()) for array in group.variables.values()]
        assert "MARKER" not in " ".join([*texts, *map(str, group.attrs.values())])
        if "json" in group:
            assert b"MARKER" not in group["json"].values.tobytes()
    loaded = bf.load(tmp_path)
    assert loaded.ladder.extra_columns == ["team"]
    teams = loaded.ladder.plans.sort_values("params")["team"]
    assert set(teams) == {"group 1", "group 2"}
    assert list(teams.factorize()[0]) == [0, 0, 1, 1]
    assert list(loaded.ladder.plans.index) == list(ladder.plans.index)
    assert loaded.ladder.notes[-2] == "Read a.csv and b.csv."
    assert loaded.ladder.notes[-1].endswith(", at 3 tokens/s.")
    assert not loaded.needs_refit


def test_the_predictions_of_a_combination_are_those_of_the_variant_asked_for():
    ladder = bf.read_ladder(simulated_ladder(checkpoints=5))
    variants = [
        bf.load_model(name).with_priors(floor=floor)
        for name, floor in (("chinchilla", 0.3), ("coupled", 2.0))
    ]
    alone = [laplace_fit(variant, ladder, draws=400) for variant in variants]
    both = bf.Fit(ladder, (alone[0].main, alone[1].main), (0.5, 0.5))
    hero = {"params": "100B", "total_tokens": "20T"}
    forecast = bf.forecast(both, **hero)
    for fit in alone:
        tree = forecast.to_datatree(fit.model)
        ends = tree["predictions"]["loss"][..., -1]
        own = bf.forecast(fit, **hero).final.iloc[0]
        assert ends.shape == tree["posterior"]["alpha"].shape
        assert own["lower_50"] < ends.median() < own["upper_50"]
