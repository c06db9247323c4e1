"""Datasets as the groups of a netCDF-4 file.

xarray's own reader and writer import every installed backend and Dask, and take longer than a forecast.
"""

import io
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

Groups = dict[str, xr.Dataset]  # by path, with "" for the root
DIMENSION_ONLY = b"This is a netCDF dimension but not a netCDF variable"


def write_netcdf(groups: Groups, path: Path) -> None:
    buffer = io.BytesIO()  # HDF5 does not recover from a full disk
    with h5py.File(buffer, "w", track_order=True) as file:
        for place, dataset in sorted(groups.items()):
            _write_group(file.create_group(place, track_order=True) if place else file, dataset)
    path.write_bytes(buffer.getbuffer())


def _write_group(group: h5py.Group, dataset: xr.Dataset) -> None:
    group.attrs.update(dataset.attrs)
    stored = {}
    for name, variable in dataset.variables.items():
        values = variable.values
        kind = {"b": np.int8, "O": h5py.string_dtype(), "U": h5py.string_dtype()}.get(values.dtype.kind)
        stored[name] = group.create_dataset(name, data=values.astype(kind or values.dtype))
        if values.dtype == bool:
            stored[name].attrs["dtype"] = "bool"  # as xarray marks it
    # netCDF-4 keeps a dimension as an HDF5 scale: its coordinate, or else an empty stand-in.
    for name, size in dataset.sizes.items():
        if name in stored:
            stored[name].make_scale(name)
        else:
            stored[name] = group.create_dataset(name, (size,), np.float32)
            stored[name].make_scale(f"{DIMENSION_ONLY.decode()}.{size:10}")
    for name, array in dataset.data_vars.items():
        for axis, dimension in enumerate(array.dims):
            stored[name].dims[axis].attach_scale(stored[dimension])


def read_netcdf(path: Path) -> Groups:
    with h5py.File(io.BytesIO(path.read_bytes())) as file:
        return _read_group(file)


def _read_group(group: h5py.Group) -> Groups:
    groups: Groups = {}
    variables = {}
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} links outside the file")
        item = group[name]
        if isinstance(item, h5py.Group):
            groups |= _read_group(item)
        elif not item.attrs.get("NAME", b"").startswith(DIMENSION_ONLY):
            dims = [name] if item.is_scale else [Path(axis[0].name).name for axis in item.dims]
            values = item.asstr()[()] if h5py.check_string_dtype(item.dtype) else item[()]
            variables[name] = (dims, values.astype(bool) if item.attrs.get("dtype") == "bool" else values)
    attrs = {key: np.squeeze(value).tolist() for key, value in group.attrs.items() if not key.startswith("_")}
    return {group.name.strip("/"): xr.Dataset(variables, attrs=attrs)} | groups
