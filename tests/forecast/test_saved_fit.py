import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_forecast as bf
from bayes_forecast.model import laws
from tests.ladders import MARIN

FIXTURES = Path(__file__).parent.parent / "fixtures"
RELEASED = FIXTURES / "golden" / "510cf2b" / "default.nc"


def refusal(path):
    with pytest.raises(bf.InputError) as caught:
        bf.load(path)
    assert "\n" not in str(caught.value)
    return caught.value.code


def zeroed(source, at, target):
    content = source.read_bytes()
    target.write_bytes(content[:at] + bytes(64) + content[at + 64 :])
    return target


def test_a_loaded_fit_forecasts_exactly_as_the_fresh_one(marin_forecast, marin_folder):
    loaded = bf.load(marin_folder / "fit.nc")
    xr.testing.assert_identical(bf.forecast(loaded).draws, marin_forecast.draws)
    other = {"params": "7B", "total_tokens": "2T"}
    pd.testing.assert_frame_equal(
        bf.forecast(loaded, **other).table, bf.forecast(marin_forecast.fit, **other).table
    )
    fresh = marin_forecast.fit
    assert (loaded.seed, loaded.date, loaded.versions) == (fresh.seed, fresh.date, fresh.versions)
    np.testing.assert_array_equal(loaded.issued.quantiles, fresh.issued.quantiles)
    pd.testing.assert_frame_equal(loaded.ladder.to_table(), fresh.ladder.to_table())
    assert loaded.drift is None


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
    # Two 5% quantiles of 4,000 draws differ by 1.4% of the interval's width, and by more where its tails are heavy.
    assert np.abs(moved.T / np.ptp(few.table[quantiles].to_numpy(), axis=1)).max() < 0.1
    noise = [
        float(np.log(each.draws["loss"] / each.draws["curve"])[:, -1].std()) for each in (few, many)
    ]
    assert noise[1] == pytest.approx(noise[0], rel=0.15)


def test_arviz_opens_the_file_and_it_names_its_versions(marin_folder, marin_fit):
    tree = az.from_netcdf(marin_folder / "fit.nc")
    np.testing.assert_array_equal(tree["posterior"]["alpha"], marin_fit.posterior["alpha"])
    assert tree["sample_stats"]["diverging"].dtype == bool
    variant = json.loads(tree["posterior"].attrs["variant"])
    assert (
        tree.attrs["bayes_forecast_format"],
        variant["law_version"],
        variant["errors"]["version"],
    ) == (2, 1, 2)


def test_a_file_of_format_1_still_opens_and_forecasts_as_it_did(tmp_path):
    fit = bf.load(FIXTURES / "format_1.nc")
    assert (fit.metric, len(fit.ladder.plans)) == ("loss", 4)
    bf.save(fit, tmp_path / "fit.nc")
    for each in (fit, bf.load(tmp_path)):
        table = bf.forecast(each).table[["lower_90", "median", "upper_90"]]
        np.testing.assert_allclose(table.T, fit.issued.quantiles[[9, 99, 189]], rtol=1e-5)


def test_a_variant_file_of_format_1_keeps_its_errors():
    variant = bf.load_model(FIXTURES / "format_1.toml")
    assert (variant.floor, variant.priors["coupling"].value, variant.errors.reach) == (
        1.5,
        1.0,
        5.0,
    )
    released = {
        "law": 0.009,
        "shape": 0.015,
        "shape_drift": 0.01,
        "run": 0.0025,
        "high_loss": 0.05,
        "early": 0.5,
    }
    bare = bf.Variant(**variant.model_dump() | {"errors": {}}).errors
    assert bare.model_dump() == {"version": 1, "kind": "correlated", "reach": 6.5, **released}


def test_a_fit_that_no_longer_gives_its_stored_forecast_warns(monkeypatch, marin_folder):
    law = laws.find_law("whole-curve")

    def changed(p, x, xp):
        return law.formula(p, x, xp) * (1 + 0.01 * (x.log_size > 3))

    monkeypatch.setitem(laws._LAWS, law.name, replace(law, formula=changed))
    with pytest.warns(bf.ForecastWarning) as caught:
        fit = bf.load(marin_folder)
    assert [each.message.code for each in caught] == ["forecast_moved"]
    assert ("forecast_moved", "problem") in {
        (each.code, each.level) for each in bf.forecast(fit).findings
    }


def test_a_newer_format_is_refused(marin_folder, tmp_path):
    with h5py.File(shutil.copy(marin_folder / "fit.nc", tmp_path), "r+") as file:
        file.attrs["bayes_forecast_format"] = 3
    (tmp_path / "fit.nc").write_bytes(
        (tmp_path / "fit.nc").read_bytes().partition(b"\nbayes-forecast sha256")[0]
    )
    assert refusal(tmp_path) == "newer_format"


def test_damage_anywhere_in_a_new_file_is_refused(marin_folder, tmp_path):
    content = (marin_folder / "fit.nc").read_bytes()
    places = [
        at for at in np.linspace(8, len(content) - 64, 60).astype(int) if any(content[at : at + 64])
    ]
    codes = {
        refusal(zeroed(marin_folder / "fit.nc", at, tmp_path / "fit.nc"))
        for at in [*places, len(content) - 100]
    }
    assert codes == {"damaged_fit"}


def test_zeroed_draws_or_text_in_a_released_file_are_refused(tmp_path):
    with h5py.File(RELEASED) as file:
        draws = [
            file["posterior"][name].id.get_offset() + 80
            for name in ("alpha", "anneal_ratio_slope", "run_scale")
        ]
    texts = [found.start() + 16 for found in re.finditer(b"GCOL", RELEASED.read_bytes())]
    assert texts
    assert {refusal(zeroed(RELEASED, at, tmp_path / "fit.nc")) for at in draws + texts} == {
        "damaged_fit"
    }


def test_a_cut_or_foreign_file_is_refused(marin_folder, tmp_path):
    (tmp_path / "cut.nc").write_bytes((marin_folder / "fit.nc").read_bytes()[:50_000])
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    codes = [refusal(tmp_path / name) for name in ("cut.nc", "foreign.nc", "none.nc")]
    assert codes == ["damaged_fit", "damaged_fit", "not_a_fit"]
