"""Groups of arrays in one netCDF-4 file, read and written by xarray, with HDF5's own checksums."""

import hashlib
import io
import json
import re
import struct
from pathlib import Path

import h5netcdf
import numpy as np
import xarray as xr
from xarray.backends import H5netcdfBackendEntrypoint, H5NetCDFStore

type Groups = dict[str, xr.Dataset]  # by path, with "" for the root

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
# From this version of the layout on, HDF5 has checksums on its headers and on its chunks' indices.
HDF5_LAYOUT = ("v110", "v110")
# A chunk that is all zeros passes Fletcher-32, but it does not inflate.
CHECKED = {"fletcher32": True, "zlib": True, "complevel": 1, "shuffle": True}
# HDF5 has no checksum for the text of an attribute, so this group holds a copy of it as an array.
ATTRIBUTES = "attributes"
SEAL = b"\nbayes-forecast sha256 "  # format 2 ends in this, and the digest of what comes before


def write_netcdf(groups: Groups, path: Path) -> None:
    """Write the groups, whose attributes are numbers or text."""
    texts = {name: _text_attributes(group) for name, group in groups.items()}
    copy = np.frombuffer(json.dumps(texts).encode(), dtype=np.uint8)
    groups = groups | {ATTRIBUTES: xr.Dataset({"json": ("byte", copy)})}

    buffer = io.BytesIO()  # HDF5 does not recover from a full disk
    with h5netcdf.File(buffer, "w", libver=HDF5_LAYOUT) as file:
        for name, group in sorted(groups.items()):
            encoding = {key: _encoding(variable) for key, variable in group.variables.items()}
            store = H5NetCDFStore(file, group=name or None, mode="w")
            group.drop_encoding().dump_to_store(store, encoding=encoding)
    path.write_bytes(buffer.getvalue())


def _text_attributes(group: xr.Dataset) -> dict[str, str]:
    return {key: value for key, value in group.attrs.items() if isinstance(value, str)}


def _encoding(variable: xr.Variable) -> dict[str, object]:
    if not (variable.ndim and variable.size):
        return {}
    if variable.dtype.kind in "OU":
        return CHECKED | {"dtype": "S1"}  # as characters: strings are kept outside the checksum
    return CHECKED | {"_FillValue": None}


def read_netcdf(path: Path) -> Groups:
    """Every group, in memory. Damage raises a ValueError."""
    content = path.read_bytes()
    _check_seal(content)
    _check_heaps(content)
    try:
        # Given the engine's class, xarray does not import every backend that is installed.
        opened = xr.open_groups(io.BytesIO(content), engine=H5netcdfBackendEntrypoint)
        groups = {name.strip("/"): group.load().drop_encoding() for name, group in opened.items()}
        opened["/"].close()
    except Exception as error:  # a damaged header surfaces as any kind of error in three libraries
        raise ValueError(error) from error
    if ATTRIBUTES in groups:
        texts = json.loads(groups.pop(ATTRIBUTES)["json"].values.tobytes())
        for name, attributes in texts.items():
            groups[name].attrs.update(attributes)
    return groups


def _check_seal(content: bytes) -> None:
    """Check the SHA-256 that ends a file of format 2, unless another program has rewritten it."""
    body, seal, digest = content.rpartition(SEAL)
    if seal and hashlib.sha256(body).hexdigest().encode() != digest:
        raise ValueError("its checksum is wrong")


def _check_heaps(content: bytes) -> None:
    """Check that the objects of each global heap lead to its end.

    These heaps have no checksum, and HDF5 (2.0.0 too) loops for ever on an object of size 0.
    """
    header = 16  # bytes, of a heap and of each object in it
    for found in re.finditer(HEAP_SIGNATURE, content):
        heap_size = int.from_bytes(content[found.end() : found.end() + 8], "little")
        end = found.start() + heap_size
        place = found.start() + header
        while place + header <= min(end, len(content)):
            index, size = struct.unpack_from("<H6xQ", content, place)
            is_free_space = index == 0
            step = size if is_free_space else header + size + -size % 8
            if step == 0 or place + step > end:
                raise ValueError("its text is cut short")
            place += step


def is_netcdf(path: str | Path) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE
    except OSError:
        return False


def nested(prefix: str, groups: Groups) -> Groups:
    """The groups, moved below `prefix`."""
    return {f"{prefix}/{name}".strip("/"): group for name, group in groups.items()}


def below(prefix: str, groups: Groups) -> Groups:
    """The reverse of `nested`."""
    inside = {}
    for name, group in groups.items():
        first, _, rest = name.partition("/")
        if first == prefix:
            inside[rest] = group
    return inside
