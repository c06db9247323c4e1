"""The saved fit: one netCDF-4 file of arrays and JSON, laid out as ArviZ expects. docs/api.md has the layout.

It is read and written with h5py, since xarray imports every installed backend, which takes longer than a forecast.
"""

import hashlib
import io
import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np
import xarray as xr

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import ISSUED_DRAWS, ISSUED_LEVELS, Fit, Issued, MetricsFit, matching
from bayes_forecast.inference.posterior import (
    Posterior,
    SamplerHealth,
    by_chain_and_draw,
    out_of_bounds,
)
from bayes_forecast.model.features import Points, Scaling, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import validated
from bayes_forecast.notes import Finding, Note
from bayes_forecast.results import warn_of
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.threads import single_threaded

if TYPE_CHECKING:
    from bayes_forecast.accuracy.result import AccuracyForecast

Groups = dict[str, xr.Dataset]  # by path, with "" for the root
DIMENSION_ONLY = b"This is a netCDF dimension but not a netCDF variable"
FORMAT = 2  # 1 had no checksum and no codes for its notes, and left out the plan of a ladder.toml
SEAL = b"\nbayes-forecast sha256 "  # it follows the end of the HDF5 file, where other readers pass over it
DRIFT_SIGMAS = 5.0
DRIFT_LEVELS = [9, 99, 189]  # 5%, 50% and 95% among those that are stored
FORMAT_KEY = "bayes_forecast_format"
HDF5_SIGNATURE, HEAP_SIGNATURE = b"\x89HDF\r\n\x1a\n", b"GCOL\x01\0\0\0"


def write_netcdf(groups: Groups, path: Path) -> None:
    buffer = io.BytesIO()  # HDF5 does not recover from a full disk
    with h5py.File(buffer, "w", track_order=True) as file:
        for place, dataset in sorted(groups.items()):
            _write_group(file.create_group(place, track_order=True) if place else file, dataset)
    content = buffer.getvalue()
    path.write_bytes(content + SEAL + hashlib.sha256(content).hexdigest().encode())


def _write_group(group: h5py.Group, dataset: xr.Dataset) -> None:
    group.attrs.update(dataset.attrs)
    stored = {}
    for name, variable in dataset.variables.items():
        values = variable.values
        kind = {"b": np.int8, "O": h5py.string_dtype(), "U": h5py.string_dtype()}.get(
            values.dtype.kind
        )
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


def read_netcdf(path: Path) -> tuple[Groups, bool]:
    """The groups, and whether a checksum vouches for them. HDF5 can hang on damage, so that is checked first."""
    content = path.read_bytes()
    body, seal, digest = content[: -64 - len(SEAL)], content[-64 - len(SEAL) : -64], content[-64:]
    if seal == SEAL and hashlib.sha256(body).hexdigest().encode() != digest:
        raise ValueError("its checksum is wrong")
    if seal != SEAL and not all(
        _heap_ends(content, found.start()) for found in re.finditer(HEAP_SIGNATURE, content)
    ):
        raise ValueError("its text is cut short")
    with h5py.File(io.BytesIO(content)) as file:
        return _read_group(file), seal == SEAL


def _heap_ends(content: bytes, start: int) -> bool:
    """Whether the objects of an HDF5 global heap lead to its end. The library loops for ever on a zeroed one."""
    place, end = start + 16, start + int.from_bytes(content[start + 8 : start + 16], "little")
    while place + 16 <= min(end, len(content)):
        index, size = struct.unpack_from("<H6xQ", content, place)
        if not index and not size:
            return False
        place += 16 + -(-size // 8) * 8 if index else size
    return place <= end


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
            variables[name] = (
                dims,
                values.astype(bool) if item.attrs.get("dtype") == "bool" else values,
            )
    attrs = {
        key: np.squeeze(value).tolist()
        for key, value in group.attrs.items()
        if not key.startswith("_")
    }
    return {group.name.strip("/"): xr.Dataset(variables, attrs=attrs)} | groups


def is_saved_fit(path: str | Path) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE
    except OSError:
        return False


def write_groups(groups: Groups, path: Path) -> None:
    write_netcdf(groups | {"": groups[""].assign_attrs({FORMAT_KEY: FORMAT})}, path)


@contextmanager
def opened_groups(path: Path) -> Iterator[Groups]:
    """A saved file's groups; anything found missing inside the block is reported as damage."""
    if not is_saved_fit(path):
        cause = "is not a saved fit" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {cause}. Give the fit.nc that `bayes-forecast forecast` wrote.", "not_a_fit"
        )
    try:
        groups, sealed = read_netcdf(path)
        if (found := int(groups[""].attrs[FORMAT_KEY])) > FORMAT:
            raise InputError(
                f"{path} has format {found}, newer than {FORMAT}, so upgrade bayes-forecast.",
                "newer_format",
            )
        if found > 1 and not sealed:
            raise ValueError("its checksum is missing")
        yield groups
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is damaged, or was not written by bayes-forecast ({cause}).", "damaged_fit"
        ) from None


def nested(prefix: str, groups: Groups) -> Groups:
    return {f"{prefix}/{name}".strip("/"): group for name, group in groups.items()}


def below(prefix: str, groups: Groups) -> Groups:
    """The reverse of `nested`."""
    return {
        name[len(prefix) + 1 :]: group
        for name, group in groups.items()
        if f"{name}/".startswith(f"{prefix}/")
    }


def fit_groups(fit: Fit) -> Groups:
    about = {"metric": fit.metric, "seed": fit.seed, "date": fit.date}
    about |= {"versions": json.dumps(fit.versions), "weights": json.dumps(fit.weights)}
    groups = {"": xr.Dataset(attrs=about), **_member_groups(fit.main)}
    groups["ladder"] = fit.ladder.to_dataset().assign_attrs(_note_attrs("notes", fit.ladder.notes))
    if fit.ladder.hero:
        groups["ladder_hero"] = fit.ladder.hero.to_dataset()
    for index, member in enumerate(fit.components[1:], start=1):
        groups |= nested(f"member_{index}", _member_groups(member))
    if fit.issued:
        groups["hero"] = fit.issued.hero.to_dataset()
        groups["forecast"] = xr.Dataset(
            {"loss": (("quantile", "checkpoint"), fit.issued.quantiles)},
            coords={"quantile": ISSUED_LEVELS},
            attrs={"date": fit.issued.date, **_note_attrs("assumptions", fit.issued.assumptions)},
        )
    return groups


def fit_from_groups(groups: Groups) -> Fit:
    about, runs = groups[""].attrs, RunSet.from_dataset(groups["ladder"])
    planned = RunSet.from_dataset(groups["ladder_hero"]) if "ladder_hero" in groups else None
    notes = _notes("notes", groups["ladder"])
    ladder = Ladder(
        runs.plans, runs.checkpoints, about["metric"], notes, planned, given_rates=runs.given_rates
    )
    weights = tuple(json.loads(about["weights"]))
    parts = [groups, *(below(f"member_{index}", groups) for index in range(1, len(weights)))]
    issued = None
    if "forecast" in groups:
        forecast = groups["forecast"]
        assumptions = _notes("assumptions", forecast)
        issued = Issued(
            RunSet.from_dataset(groups["hero"]), forecast["loss"].values, assumptions, forecast.date
        )
    members = tuple(_member_from(part, ladder) for part in parts)
    fit = Fit(
        ladder,
        members,
        weights,
        int(about["seed"]),
        issued,
        about["date"],
        json.loads(about["versions"]),
    )
    with single_threaded():
        return replace(fit, drift=_drift(fit, issued)) if issued else fit


def _drift(fit: Fit, issued: Issued) -> Finding | None:
    """Whether the stored quantiles, at a few checkpoints, are still this fit's within their Monte Carlo error."""
    rows = np.unique(np.linspace(0, issued.quantiles.shape[1] - 1, 6).astype(int))
    stored, levels = (
        np.log(issued.quantiles[np.ix_(DRIFT_LEVELS, rows)]),
        ISSUED_LEVELS[DRIFT_LEVELS, None],
    )
    below = np.zeros(stored.shape)
    for member, weight in fit.weighted:
        view = member.predict(
            points_of(member.model.data.scaling, issued.hero, rows),
            round(weight * ISSUED_DRAWS) or 1,
        )
        below += weight * np.array(
            [view.probability_below(quantile).mean(axis=0) for quantile in stored]
        )
    if (
        np.abs(below - levels) <= DRIFT_SIGMAS * np.sqrt(levels * (1 - levels) / ISSUED_DRAWS)
    ).all():
        return None
    text = f"This fit no longer gives the forecast that it stored on {issued.date[:10]}."
    remedy = "Its law has changed or the file is damaged: register the law as it was, or fit the ladder again."
    return Finding("fit", "problem", text, remedy, code="forecast_moved")


def _note_attrs(name: str, notes: Sequence[str]) -> dict[str, str]:
    labels = [(getattr(note, "code", "note"), getattr(note, "about", None)) for note in notes]
    return {name: json.dumps(notes), f"{name}_codes": json.dumps(labels)}


def _notes(name: str, group: xr.Dataset) -> tuple[Note, ...]:
    texts = json.loads(group.attrs[name])
    labels = json.loads(group.attrs.get(f"{name}_codes", "null")) or [("note", None)] * len(texts)
    return tuple(Note(text, *label) for text, label in zip(texts, labels, strict=True))


def _member_groups(member: Posterior) -> Groups:
    data = member.model.data
    # The rows as fitted are stored, so that a later release need not choose the same ones again.
    constants = {
        "features": (("feature", "row"), data.points.table(data.points.names)),
        "outline": (("row", "tenth"), data.points.outline),
        "excess": ("row", data.excess),
        "checkpoint_index": ("row", data.rows),
        "spike_index": ("spike", data.spikes),
    }
    layout = {"frame": json.dumps(asdict(data.scaling)), "features": json.dumps(data.points.names)}
    about = {"variant": member.model.variant.model_dump_json(), "handed_in": int(member.handed_in)}
    stats = by_chain_and_draw(member.sample_stats) if member.sample_stats else xr.Dataset()
    return {
        "posterior": member.to_dataset().assign_attrs(about),
        "sample_stats": stats.assign_attrs(health=json.dumps(asdict(member.health))),
        "observed_data": xr.Dataset({"log_loss": ("row", data.log_loss)}),
        "constant_data": xr.Dataset(constants, attrs=layout),
    }


def _member_from(groups: Groups, ladder: Ladder) -> Posterior:
    variant = validated(
        json.loads(groups["posterior"].attrs["variant"]), "The saved fit's model", saved=True
    )
    constants, stats = groups["constant_data"], groups["sample_stats"]
    rows = constants["checkpoint_index"].values
    features = dict(
        zip(json.loads(constants.attrs["features"]), constants["features"].values, strict=True)
    )
    data = TrainingData(
        scaling=Scaling(**json.loads(constants.attrs["frame"])),
        points=Points.from_features(
            ladder.plans.index.to_numpy(object)[ladder.run_index[rows]],
            constants["outline"].values,
            features,
        ),
        log_loss=groups["observed_data"]["log_loss"].values,
        excess=constants["excess"].values,
        rows=rows,
        spikes=constants["spike_index"].values,
    )
    model, posterior = LadderModel(variant, data), groups["posterior"]
    samples = {
        name: posterior[name].values for name in (*model.law.parameters, *model.errors.parameters)
    }
    # A file of format 1 has no checksum, so its numbers have to vouch for themselves.
    losses = ladder.checkpoints["loss"].to_numpy()
    zeroed = any((samples[name] == 0).any() and samples[name].any() for name in samples)
    if (
        zeroed
        or out_of_bounds(model, samples)
        or not (losses > 0).all()
        or not np.isfinite(data.log_loss).all()
    ):
        raise ValueError("it holds numbers that no fit gives")
    sample_stats = {str(name): stats[name].values for name in stats.data_vars}
    health = SamplerHealth(**json.loads(stats.attrs["health"]))
    return Posterior(model, samples, sample_stats, health, bool(posterior.attrs.get("handed_in")))


def saved_groups(fit: Fit | MetricsFit) -> Groups:
    """Each metric's fit goes below `metric_0`, `metric_1`, ..., since a metric's name may hold a slash."""
    if isinstance(fit, Fit):
        return fit_groups(fit)
    about = {
        "pattern": fit.pattern,
        "metrics": json.dumps(list(fit.fits)),
        "failures": json.dumps(dict(fit.failures)),
    }
    groups = {"": xr.Dataset(attrs=about)}
    for index, one in enumerate(fit.fits.values()):
        groups |= nested(f"metric_{index}", fit_groups(one))
    return groups


def saved_fit(groups: Groups) -> Fit | MetricsFit:
    about = groups[""].attrs
    if "metrics" not in about:
        return fit_from_groups(groups)
    fits = {
        name: fit_from_groups(below(f"metric_{i}", groups))
        for i, name in enumerate(json.loads(about["metrics"]))
    }
    return MetricsFit(about["pattern"], fits, json.loads(about["failures"]))


def load(path: str | Path) -> "Fit | MetricsFit | AccuracyForecast":
    """Open a saved fit, or a saved forecast of benchmark scores.

    Parameters
    ----------
    path : str or path
        A `fit.nc` or an `accuracy.nc`, or the folder that holds one.

    Returns
    -------
    Fit, MetricsFit for a file of several metrics, or AccuracyForecast

    Warns
    -----
    ForecastWarning
        If the fit no longer gives the forecast that it stores.

    Examples
    --------
    >>> bf.load("hero/fit.nc").metric
    'loss'
    """
    with opened_groups(saved_file(path)) as groups:
        if "accuracy" in groups:  # a layer above this one
            return import_module("bayes_forecast.accuracy.result").accuracy_from_groups(groups)
        return _warning_of_drift(saved_fit(groups))


def load_fit(path: str | Path) -> Fit | MetricsFit:
    """The fit of the loss, which an `accuracy.nc` holds too."""
    with opened_groups(saved_file(path)) as groups:
        return _warning_of_drift(saved_fit(groups))


def saved_file(path: str | Path) -> Path:
    if not (path := Path(path)).is_dir():
        return path
    return path / (
        "accuracy.nc"
        if (path / "accuracy.nc").exists() and not (path / "fit.nc").exists()
        else "fit.nc"
    )


def _warning_of_drift(fit: Fit | MetricsFit) -> Fit | MetricsFit:
    warn_of(
        one.drift
        for one in (fit.fits.values() if isinstance(fit, MetricsFit) else [fit])
        if one.drift
    )
    return fit


def is_pattern(metric: str | None) -> bool:
    return metric is not None and any(sign in metric for sign in "*?")


def load_some(path: str | Path, metric: str | None = None) -> Fit | MetricsFit:
    """From a file of several metrics, the one named or those that match a pattern; any other file as it is."""
    fit = load_fit(path)
    if isinstance(fit, Fit) or metric is None:
        return fit
    return matching(fit, metric) if is_pattern(metric) else fit[metric]


def load_one(path: str | Path, metric: str | None = None) -> Fit:
    """Open a fit of one metric, which has to be `metric` if that is given."""
    return one_of(load_fit(path), path, metric)


def one_of(fit: Fit | MetricsFit, path: str | Path, metric: str | None) -> Fit:
    if isinstance(fit, MetricsFit):
        if metric is None and len(fit.fits) > 1:
            raise InputError(
                f"{path} holds several metrics. Choose with {option('metric')} among: {', '.join(fit.fits)}.",
                "several_metrics",
            )
        return fit[metric or next(iter(fit.fits))]
    if metric not in (None, fit.metric):
        raise InputError(
            f"{path} is a fit of {fit.metric!r}, not of {metric!r}. Give the ladder instead.",
            "unknown_metric",
        )
    return fit
