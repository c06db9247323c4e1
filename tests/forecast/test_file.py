"""A saved fit as a file: other programs may rewrite it, and damage is refused or harmless."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import xarray as xr

import bayes_forecast as bf
from tests.forecast.damage import contents

ROOT = Path(__file__).parent.parent.parent
GOLDEN = ROOT / "tests" / "fixtures" / "golden"
FORMATS = {
    1: GOLDEN / "510cf2b" / "default.nc",
    2: GOLDEN / "format-2" / "default.nc",
    3: GOLDEN / "format-3" / "default.nc",
}
NEVER_RETURNS = 600  # seconds


def refusal(path):
    with pytest.raises(bf.InputError) as caught:
        bf.load(path)
    assert "\n" not in str(caught.value)
    return caught.value.code


def opened_by_h5py(source, target):
    with h5py.File(shutil.copy(source, target), "r+"):
        pass


def annotated_by_h5py(source, target):
    with h5py.File(shutil.copy(source, target), "r+") as file:
        file.attrs["comment"] = "preregistered"


def saved_by_xarray(source, target):
    with xr.open_datatree(source) as tree:
        tree.load().to_netcdf(target)


@pytest.mark.parametrize("rewrite", [opened_by_h5py, annotated_by_h5py, saved_by_xarray])
@pytest.mark.parametrize("number", FORMATS)
def test_a_file_that_another_program_rewrote_still_loads(number, rewrite, tmp_path):
    rewrite(FORMATS[number], tmp_path / "fit.nc")
    assert contents(bf.load(tmp_path)) == contents(bf.load(FORMATS[number]))


@pytest.mark.parametrize("number", FORMATS)
def test_damage_is_refused_or_harmless_and_never_hangs(number):
    words = [sys.executable, "-m", "tests.forecast.damage", FORMATS[number], "45"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, timeout=NEVER_RETURNS, check=True)
    found = json.loads(done.stdout)
    assert found["damaged_fit"] > 20
    # Format 1 has no checksum, so there a number may turn into another that a fit could give.
    allowed = {"damaged_fit", "harmless", "changed"} if number == 1 else {"damaged_fit", "harmless"}
    assert set(found) <= allowed


@pytest.mark.parametrize("number", FORMATS)
@pytest.mark.parametrize("name", ["posterior/alpha", "forecast/loss", "ladder/loss", "hero/params"])
def test_an_array_of_zeros_is_refused(number, name, tmp_path):
    with h5py.File(FORMATS[number]) as file:
        array = file[name].id
        start = array.get_offset() or array.get_chunk_info(0).byte_offset
        length = min(array.get_storage_size(), 64)
    content = bytearray(FORMATS[number].read_bytes())
    content[start : start + length] = bytes(length)
    (tmp_path / "fit.nc").write_bytes(content)
    assert refusal(tmp_path) == "damaged_fit"


def test_a_changed_letter_of_an_attribute_is_harmless(tmp_path):
    content = FORMATS[3].read_bytes()
    assert b"whole-curve" in content
    (tmp_path / "fit.nc").write_bytes(content.replace(b"whole-curve", b"whale-curve"))
    assert contents(bf.load(tmp_path)) == contents(bf.load(FORMATS[3]))


def test_a_newer_format_is_refused(tmp_path):
    with h5py.File(shutil.copy(FORMATS[3], tmp_path / "fit.nc"), "r+") as file:
        file.attrs["bayes_forecast_format"] = 4
    assert refusal(tmp_path) == "newer_format"


def test_a_cut_or_foreign_file_is_refused(tmp_path):
    (tmp_path / "cut.nc").write_bytes(FORMATS[3].read_bytes()[:50_000])
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    codes = [refusal(tmp_path / name) for name in ("cut.nc", "foreign.nc", "none.nc")]
    assert codes == ["damaged_fit", "damaged_fit", "not_a_fit"]
