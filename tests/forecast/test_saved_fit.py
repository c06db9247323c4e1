import shutil
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_forecast as bf

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_loaded_fit_forecasts_exactly_as_the_fresh_one(marin_forecast, marin_folder):
    loaded = bf.load(marin_folder / "fit.nc")
    xr.testing.assert_identical(bf.forecast(loaded).draws, marin_forecast.draws)
    other = {"params": "7B", "total_tokens": "2T"}
    pd.testing.assert_frame_equal(bf.forecast(loaded, **other).table, bf.forecast(marin_forecast.fit, **other).table)
    fresh = marin_forecast.fit
    assert (loaded.seed, loaded.date, loaded.versions) == (fresh.seed, fresh.date, fresh.versions)
    np.testing.assert_array_equal(loaded.issued.quantiles, fresh.issued.quantiles)
    pd.testing.assert_frame_equal(loaded.ladder.to_table(), fresh.ladder.to_table())


def test_draws_are_joint_and_measured_ones_are_rougher(marin_forecast):
    late = marin_forecast.draws.isel(checkpoint=slice(40, 80))
    assert late["loss"].dims == ("draw", "checkpoint")
    assert np.corrcoef(late["curve"].values.T).min() > 0.8
    assert late["loss"].diff("checkpoint").std("draw").mean() > late["curve"].diff("checkpoint").std("draw").mean()


def test_arviz_opens_the_file(marin_folder):
    tree = az.from_netcdf(marin_folder / "fit.nc")
    assert float(az.rhat(tree)["alpha"]) < 1.01
    assert tree["sample_stats"]["diverging"].dtype == bool
    assert tree.attrs["bayes_forecast_format"] == 1


def test_a_file_of_format_1_still_opens_and_forecasts_as_it_did():
    fit = bf.load(FIXTURES / "format_1.nc")
    assert (fit.metric, len(fit.ladder.plans)) == ("loss", 4)
    table = bf.forecast(fit).table
    np.testing.assert_allclose(
        table[["lower_90", "median", "upper_90"]].T, fit.issued.quantiles[[9, 99, 189]], rtol=1e-5
    )


def test_a_variant_file_of_format_1_still_opens():
    variant = bf.load_model(FIXTURES / "format_1.toml")
    assert (variant.floor, variant.priors["coupling"].value, variant.errors.reach) == (1.5, 1.0, 5.0)


def test_a_newer_format_is_refused_in_one_sentence(marin_folder, tmp_path):
    with h5py.File(shutil.copy(marin_folder / "fit.nc", tmp_path), "r+") as file:
        file.attrs["bayes_forecast_format"] = 2
    with pytest.raises(bf.InputError, match=r"format 2, newer than 1, so upgrade bayes-forecast to open it\.$"):
        bf.load(tmp_path)


def test_a_damaged_or_foreign_file_is_refused(marin_folder, tmp_path):
    (tmp_path / "cut.nc").write_bytes((marin_folder / "fit.nc").read_bytes()[:50_000])
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    for name, complaint in (("cut.nc", "damaged"), ("foreign.nc", "not written by"), ("none.nc", "does not exist")):
        with pytest.raises(bf.InputError, match=complaint):
            bf.load(tmp_path / name)
