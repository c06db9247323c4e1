"""A fit as groups of arrays, laid out as ArviZ expects, and back. docs/api.md has the layout.

Nothing on the way back evaluates a model.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast import model as todays_model
from bayes_forecast.checks import hero_warnings, quick_findings
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import SamplerHealth, by_chain_and_draw
from bayes_forecast.model.fitted_law import FittedLaw
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import run_ends
from bayes_forecast.record import ISSUED_LEVELS, Issued, Record, StoredComponent
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import forecast as sentences
from bayes_forecast.storage import older
from bayes_forecast.storage.netcdf import Groups, below, nested
from bayes_forecast.storage.privacy import Redaction
from bayes_forecast.threads import single_threaded
from bayes_forecast.tuning.sweep import pared_down

REVISION_KEY = "model_revision"  # formats 1 and 2 have none
MOST_DRAWN_NUMBERS = 500_000  # a judgement: 2 MB for each of the curve and the loss
FEWEST_STORED_DRAWS = 1000  # a judgement: a probability is then good to 1.6 points


def fit_groups(fit: Fit) -> Groups:
    """The groups of one fit, without what is private."""
    issued = fit.issued
    if issued and issued.findings is None:
        issued = replace(issued, findings=tuple(quick_findings(fit, issued.hero)))
    components = _stored_components(fit)
    heroes = [runs for runs in (fit.ladder.hero, issued.hero if issued else None) if runs]
    read = {column for component in components for column in component.columns}
    findings = issued.findings if issued else None
    redaction = Redaction(fit.ladder, heroes, read, findings or ())

    about = {
        REVISION_KEY: fit.record.revision if fit.record else todays_model.REVISION,
        "metric": fit.metric,
        "seed": fit.seed,
        "date": fit.date,
        "versions": json.dumps(fit.versions),
        "weights": json.dumps(fit.weights),
    }
    ladder_notes = _note_attributes("notes", fit.ladder.notes, redaction)
    groups = {
        "": xr.Dataset(attrs=about),
        "ladder": _runs_group(fit.ladder, redaction).assign_attrs(ladder_notes),
        "law": _law_group(fit.law),
        **_component_groups(components[0]),
    }
    for index, component in enumerate(components[1:], start=1):
        groups |= nested(f"member_{index}", _component_groups(component))
    if fit.ladder.hero:
        groups["ladder_hero"] = _runs_group(fit.ladder.hero, redaction)
    sweep = fit.ladder.sweep and pared_down(fit.ladder.sweep)
    if sweep:
        groups["sweep"] = _runs_group(sweep, redaction)
    if sweep and sweep.failed:
        groups["sweep_failed"] = _runs_group(sweep.failed, redaction)
    if issued:
        groups["hero"] = _runs_group(issued.hero, redaction)
        groups["forecast"] = _forecast_group(issued, redaction)
    return groups


def fit_from_groups(groups: Groups) -> Fit:
    """The fit that these groups hold, in any format."""
    about = groups[""].attrs
    is_older = REVISION_KEY not in about
    if is_older:
        older.require_possible_numbers(groups)
    ladder = _ladder_from(groups)
    weights = tuple(json.loads(about["weights"]))
    components = [_component_from(groups, ladder)]
    for index in range(1, len(weights)):
        components.append(_component_from(below(f"member_{index}", groups), ladder))

    issued = None
    if "hero" in groups or "forecast" in groups:
        hero = RunSet.from_dataset(groups["hero"])
        if is_older:
            issued = _older_issued_from(groups["forecast"], hero, ladder, components)
        else:
            issued = _issued_from(groups["forecast"], hero)
    record = Record(
        stored=tuple(components),
        law=older.law_from(groups) if is_older else _law_from(groups["law"]),
        revision=int(about.get(REVISION_KEY, 0)),
        ladder=ladder,
        hero=issued.hero if issued else None,
        seed=int(about["seed"]),
    )
    versions = json.loads(about["versions"])
    return Fit(ladder, record, weights, record.seed, issued, about["date"], versions)


# The runs


def _runs_group(runs: RunSet, redaction: Redaction) -> xr.Dataset:
    """Without the plan columns that nothing fills, since each array takes time to write."""
    runs = redaction.runs(runs)
    is_blank = runs.plans.isna() | (runs.plans == "")
    unfilled = is_blank.columns[is_blank.all()].difference(runs.extra_columns)
    return runs.to_dataset().drop_vars(list(unfilled))


def _ladder_from(groups: Groups) -> Ladder:
    runs = RunSet.from_dataset(groups["ladder"])
    hero = RunSet.from_dataset(groups["ladder_hero"]) if "ladder_hero" in groups else None
    metric = groups[""].attrs["metric"]
    notes = _notes_from("notes", groups["ladder"])
    ladder = Ladder(runs.plans, runs.checkpoints, metric, notes, hero, given_rates=runs.given_rates)
    if "sweep" not in groups:
        return ladder
    failed = RunSet.from_dataset(groups["sweep_failed"]) if "sweep_failed" in groups else None
    sweep = replace(Ladder.from_dataset(groups["sweep"]), metric=metric, failed=failed)
    return replace(ladder, sweep=sweep)


# The posteriors and the law


def _stored_components(fit: Fit) -> tuple[StoredComponent, ...]:
    if fit.record:
        return fit.record.stored
    hero = fit.issued.hero if fit.issued else None
    with single_threaded():
        return tuple(StoredComponent.of(each, fit.ladder, hero) for each in fit.components)


def _component_groups(component: StoredComponent) -> Groups:
    about = {
        "variant": json.dumps(component.variant),
        "handed_in": int(component.handed_in),
        "columns": json.dumps(component.columns),
    }
    stats = by_chain_and_draw(component.sample_stats) if component.sample_stats else xr.Dataset()
    constants = {
        "checkpoint_index": ("row", component.rows),
        "spike_index": ("spike", component.spikes),
        "fingerprint": ("point", component.fingerprint),
    }
    return {
        "posterior": component.posterior.assign_attrs(about),
        "sample_stats": stats.assign_attrs(health=json.dumps(asdict(component.health))),
        "observed_data": xr.Dataset({"log_loss": ("row", component.log_loss)}),
        "constant_data": xr.Dataset(constants),
    }


def _component_from(groups: Groups, ladder: Ladder) -> StoredComponent:
    posterior = groups["posterior"]
    stats = groups["sample_stats"]
    constants = groups["constant_data"]
    variant = json.loads(posterior.attrs["variant"])
    if "columns" in posterior.attrs:
        columns = tuple(json.loads(posterior.attrs["columns"]))
        fingerprint = constants["fingerprint"].values
    else:
        columns = older.columns_read(variant["law"], ladder.plans, ladder.extra_columns)
        fingerprint = np.empty(0)
    return StoredComponent(
        variant=variant,
        posterior=posterior.drop_attrs(),
        sample_stats={str(name): array.values for name, array in stats.data_vars.items()},
        health=SamplerHealth(**json.loads(stats.attrs["health"])),
        handed_in=bool(posterior.attrs.get("handed_in")),
        rows=constants["checkpoint_index"].values,
        spikes=constants["spike_index"].values,
        log_loss=groups["observed_data"]["log_loss"].values,
        columns=columns,
        fingerprint=fingerprint,
    )


def _law_group(law: FittedLaw) -> xr.Dataset:
    table = xr.DataArray(
        law.table.to_numpy(float),
        coords={"parameter": list(law.table.index), "summary": list(law.table.columns)},
    )
    return xr.Dataset({"constants": table}, attrs={"formula": law.formula, "legend": law.legend})


def _law_from(group: xr.Dataset) -> FittedLaw:
    parameters = pd.Index(group["parameter"].values.tolist(), name="parameter")
    table = pd.DataFrame(group["constants"].values, parameters, group["summary"].values.tolist())
    return FittedLaw(group.attrs["formula"], group.attrs["legend"], table)


# The forecast as issued


def _forecast_group(issued: Issued, redaction: Redaction) -> xr.Dataset:
    arrays: dict[str, tuple] = {
        "loss": (("quantile", "checkpoint"), issued.quantiles),
        "final_loss": (("quantile", "run"), issued.final_quantiles),
    }
    coords: dict[str, object] = {"quantile": ISSUED_LEVELS}
    if issued.other_quantiles:
        rows = np.array(list(issued.other_quantiles.values()))
        arrays["other_loss"] = (("other_quantile", "point"), rows)
        coords["other_quantile"] = list(issued.other_quantiles)
    if issued.curve is not None and issued.loss is not None:
        arrays["curve_draws"] = (("draw", "point"), _thinned(issued.curve))
        arrays["loss_draws"] = (("draw", "point"), _thinned(issued.loss))
    for name, column in issued.cooled.items():
        arrays[name] = ("checkpoint", column)

    findings = [asdict(redaction.finding(finding)) for finding in issued.findings or ()]
    about = {
        "date": issued.date,
        "cooled": json.dumps(list(issued.cooled)),
        "findings": json.dumps(findings, default=np.generic.item),
        "calendar": json.dumps(_calendar_fields(issued.calendar)),
        **_note_attributes("assumptions", issued.assumptions, redaction),
        **_note_attributes("model_assumptions", issued.model_assumptions, redaction),
        **_note_attributes("warnings", issued.warnings, redaction),
    }
    return xr.Dataset(arrays, coords, about)


def _thinned(draws: np.ndarray) -> np.ndarray:
    """All of the `(draws, points)`, or of a very dense plan some draws, evenly spread."""
    total, points = draws.shape
    count = min(max(MOST_DRAWN_NUMBERS // points, FEWEST_STORED_DRAWS), total)
    return draws[np.arange(count) * total // count]


def _issued_from(group: xr.Dataset, hero: RunSet) -> Issued:
    other_quantiles = {}
    if "other_loss" in group:
        levels = group["other_quantile"].values.tolist()
        other_quantiles = dict(zip(levels, group["other_loss"].values, strict=True))
    has_draws = "loss_draws" in group
    return Issued(
        hero=hero,
        quantiles=group["loss"].values,
        final_quantiles=group["final_loss"].values,
        assumptions=_notes_from("assumptions", group),
        model_assumptions=_notes_from("model_assumptions", group),
        warnings=_notes_from("warnings", group),
        findings=tuple(Finding(**fields) for fields in json.loads(group.attrs["findings"])),
        other_quantiles=other_quantiles,
        curve=group["curve_draws"].values if has_draws else None,
        loss=group["loss_draws"].values if has_draws else None,
        cooled={name: group[name].values for name in json.loads(group.attrs["cooled"])},
        calendar=_calendar_from(json.loads(group.attrs["calendar"])),
        date=group.attrs["date"],
    )


def _older_issued_from(
    group: xr.Dataset, hero: RunSet, ladder: Ladder, components: list[StoredComponent]
) -> Issued:
    """Formats 1 and 2 hold quantiles and assumptions. The rest is what needs no model."""
    quantiles = group["loss"].values
    ends = run_ends(hero)
    is_stored = ends < len(hero.checkpoints)
    final_quantiles = np.full((len(ISSUED_LEVELS), len(ends)), np.nan)
    final_quantiles[:, is_stored] = quantiles[:, ends[is_stored]]

    date = group.attrs["date"]
    causes = [component.health.problems for component in components]
    findings = [sentences.sampler_problem(own) for own in causes if own]
    findings.append(sentences.older_format_finding(date, has_every_end=bool(is_stored.all())))
    return Issued(
        hero=hero,
        quantiles=quantiles,
        final_quantiles=final_quantiles,
        assumptions=_notes_from("assumptions", group),
        model_assumptions=ladder.notes,
        warnings=tuple(hero_warnings(ladder, hero)),
        findings=tuple(findings),
        date=date,
    )


def _calendar_fields(calendar: Calendar | None) -> dict[str, object] | None:
    if calendar is None:
        return None
    return {
        "tokens": calendar.tokens.tolist(),
        "seconds": calendar.seconds.tolist(),
        "tokens_per_day": calendar.tokens_per_day,
        "note": [calendar.note, calendar.note.code],
    }


def _calendar_from(fields: dict | None) -> Calendar | None:
    if fields is None:
        return None
    text, code = fields["note"]
    return Calendar(
        tokens=np.array(fields["tokens"]),
        seconds=np.array(fields["seconds"]),
        tokens_per_day=fields["tokens_per_day"],
        note=Note(text, code),
    )


# Notes


def _note_attributes(name: str, notes: Iterable[str], redaction: Redaction) -> dict[str, str]:
    redacted = [redaction.note(note) for note in notes]
    labels = [(note.code, note.about) for note in redacted]
    return {name: json.dumps(redacted), f"{name}_codes": json.dumps(labels)}


def _notes_from(name: str, group: xr.Dataset) -> tuple[Note, ...]:
    texts = json.loads(group.attrs[name])
    if f"{name}_codes" not in group.attrs:  # format 1
        return tuple(Note(text, "note") for text in texts)
    labels = json.loads(group.attrs[f"{name}_codes"])
    return tuple(Note(text, *label) for text, label in zip(texts, labels, strict=True))
