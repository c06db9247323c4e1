"""The saved fit: one netCDF file of arrays and JSON, laid out as ArviZ expects. docs/api.md has the layout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.model.evidence import Evidence
from bayes_forecast.model.laws import find_law
from bayes_forecast.model.points import FEATURES, Frame, Points
from bayes_forecast.model.variant import validated
from bayes_forecast.posterior.fit import ISSUED_LEVELS, Fit, Issued
from bayes_forecast.posterior.member import Member, SamplerHealth, by_chain_and_draw
from bayes_forecast.posterior.netcdf import Groups, read_netcdf, write_netcdf
from bayes_forecast.posterior.problem import Problem
from bayes_forecast.runs.runset import Ladder, RunSet

FORMAT = 1
FORMAT_KEY = "bayes_forecast_format"
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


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
        raise InputError(f"{path} {cause}. Give the fit.nc that `bayes-forecast forecast` wrote.")
    try:
        groups = read_netcdf(path)
        if (found := int(groups[""].attrs[FORMAT_KEY])) > FORMAT:
            raise InputError(f"{path} has format {found}, newer than {FORMAT}, so upgrade bayes-forecast to open it.")
        yield groups
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as problem:
        raise InputError(f"{path} is damaged, or was not written by bayes-forecast ({problem}).") from None


def nested(prefix: str, groups: Groups) -> Groups:
    return {f"{prefix}/{name}".strip("/"): group for name, group in groups.items()}


def below(prefix: str, groups: Groups) -> Groups:
    """The reverse of `nested`."""
    return {name[len(prefix) + 1 :]: group for name, group in groups.items() if f"{name}/".startswith(f"{prefix}/")}


def fit_groups(fit: Fit) -> Groups:
    about = {"metric": fit.metric, "seed": fit.seed, "date": fit.date}
    about |= {"versions": json.dumps(fit.versions), "weights": json.dumps(fit.weights)}
    groups = {"": xr.Dataset(attrs=about), **_member_groups(fit.members[0])}
    groups["ladder"] = fit.ladder.to_dataset().assign_attrs(notes=json.dumps(fit.ladder.notes))
    for index, member in enumerate(fit.members[1:], start=1):
        groups |= nested(f"member_{index}", _member_groups(member))
    if fit.issued:
        groups["hero"] = fit.issued.hero.to_dataset()
        groups["forecast"] = xr.Dataset(
            {"loss": (("quantile", "checkpoint"), fit.issued.quantiles)},
            coords={"quantile": ISSUED_LEVELS},
            attrs={"date": fit.issued.date, "assumptions": json.dumps(fit.issued.assumptions)},
        )
    return groups


def fit_from_groups(groups: Groups) -> Fit:
    about, runs = groups[""].attrs, RunSet.from_dataset(groups["ladder"])
    notes = tuple(json.loads(groups["ladder"].attrs["notes"]))
    ladder = Ladder(runs.plans, runs.checkpoints, about["metric"], notes)
    weights = tuple(json.loads(about["weights"]))
    parts = [groups, *(below(f"member_{index}", groups) for index in range(1, len(weights)))]
    issued = None
    if "forecast" in groups:
        forecast = groups["forecast"]
        assumptions = tuple(json.loads(forecast.attrs["assumptions"]))
        issued = Issued(RunSet.from_dataset(groups["hero"]), forecast["loss"].values, assumptions, forecast.date)
    members = tuple(_member_from(part, ladder) for part in parts)
    return Fit(ladder, members, weights, int(about["seed"]), issued, about["date"], json.loads(about["versions"]))


def _member_groups(member: Member) -> Groups:
    evidence = member.problem.evidence
    # The rows as fitted are stored, so that a later release need not choose the same ones again.
    constants = {
        "features": (("feature", "row"), evidence.points.features),
        "outline": (("row", "tenth"), evidence.points.outline),
        "excess": ("row", evidence.excess),
        "checkpoint_index": ("row", evidence.rows),
        "spike_index": ("spike", evidence.spikes),
    }
    layout = {"frame": json.dumps(asdict(evidence.frame)), "features": json.dumps(FEATURES)}
    return {
        "posterior": member.to_dataset().assign_attrs(variant=member.problem.variant.model_dump_json()),
        "sample_stats": by_chain_and_draw(member.sample_stats).assign_attrs(health=json.dumps(asdict(member.health))),
        "observed_data": xr.Dataset({"log_loss": ("row", evidence.log_loss)}),
        "constant_data": xr.Dataset(constants, attrs=layout),
    }


def _member_from(groups: Groups, ladder: Ladder) -> Member:
    variant = validated(json.loads(groups["posterior"].attrs["variant"]), "The saved fit's model")
    constants, stats = groups["constant_data"], groups["sample_stats"]
    rows = constants["checkpoint_index"].values
    features = dict(zip(json.loads(constants.attrs["features"]), constants["features"].values, strict=True))
    evidence = Evidence(
        frame=Frame(**json.loads(constants.attrs["frame"])),
        points=Points(
            ladder.plans.index.to_numpy(object)[ladder.run_index[rows]],
            constants["outline"].values,
            **features,
        ),
        log_loss=groups["observed_data"]["log_loss"].values,
        excess=constants["excess"].values,
        rows=rows,
        spikes=constants["spike_index"].values,
    )
    posterior = {name: groups["posterior"][name].values for name in find_law(variant.law).kinds}
    sample_stats = {str(name): stats[name].values for name in stats.data_vars}
    return Member(
        Problem(variant, evidence),
        posterior,
        sample_stats,
        SamplerHealth(**json.loads(stats.attrs["health"])),
    )
