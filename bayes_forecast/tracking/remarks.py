"""Whether to trust an update, and what it assumed."""

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.notes import Finding, counted
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.tracking.course import MEAN_DRAWS
from bayes_forecast.tracking.examination import EVENT_SIZES
from bayes_forecast.tracking.inputs import LiveRun
from bayes_forecast.tracking.route import REPLANNABLE, same_setting
from bayes_forecast.tracking.update import Updated

FEWEST_EFFECTIVE = 20  # with fewer, the update reaches beyond the draws that it rests on
REFITTED = Finding("update", "ok", "The parameters were sampled again, with the live log among the evidence.")
NO_CURVES = (
    "The ladder has final losses only, so the shape of the hero's curve rests on the priors. The standing in "
    "mid-run and drift alarms say little; a ladder with whole curves mends that."
)


def update_finding(effective: float, readings: int) -> Finding:
    if not readings:
        return Finding("update", "note", "No evaluation can be used yet, so the forecast rests on the ladder alone.")
    figures = f"{effective:,.0f} of {MEAN_DRAWS:,} draws stay effective"
    if effective >= FEWEST_EFFECTIVE:
        return Finding("update", "ok", f"The log lies within what the fit thought possible ({figures}).")
    text = f"The log is too surprising to update reliably ({figures})."
    return Finding("update", "problem", text, "Check that it is the same evaluation as the ladder's, then add --refit.")


def warnings(fit: Fit, updates: list[Updated]) -> list[str]:
    found = [] if fit.members[0].model.data.scaling.has_curves else [NO_CURVES]
    for updated in updates:
        kinds = {one.kind for one in updated.run.episodes if one.end is None}
        if kinds & {"nan", "divergence"}:
            found.append(
                f"{updated.run.route.name} has failed. Its forecast leaves the failure out, and holds only if the "
                "run is rolled back to before it."
            )
        elif "spike" in kinds:
            found.append(
                f"The last jump of {updated.run.route.name} may be a spike or a shift. The forecast leaves it out "
                "until further evaluations tell."
            )
    return found


def assumptions(
    fit: Fit, log: LiveLog, watched: LiveLog | None, runs: list[LiveRun], updates: list[Updated]
) -> list[str]:
    notes = [*log.notes, *(watched.notes if watched else ())]
    if log.metric != fit.metric:
        notes.append(f"The log's {log.metric!r} is taken to be the fit's {fit.metric!r}, as confirmed.")
    named = [str(name) for name in log.rows["run"].unique() if name]
    if len(runs) == 1 and named and named != [runs[0].route.name]:
        notes.append(f"The log's run {named[0]!r} is taken to be the plan's {runs[0].route.name!r}.")
    if len(runs) > 1 and (len(runs[0].events) or runs[0].route.turn):
        notes.append("Events and changes of plan apply to every run.")
    for run, updated in zip(runs, updates, strict=True):
        notes += [note if len(runs) == 1 else f"{run.route.name}: {note}" for note in _run_notes(run, updated)]
    return list(dict.fromkeys(notes))


def _run_notes(run: LiveRun, updated: Updated) -> list[str]:
    examined, readings, notes = updated.run, updated.run.screened.readings, []
    used = sum(len(readings.members[index]) for index in examined.used)
    if used < len(run.evaluations):
        notes.append(
            f"The update uses {used:,} of {counted(len(run.evaluations), 'evaluation')}. The others are too early "
            "for the model, or belong to an alarm."
        )
    if readings.group_size > 1:
        notes.append(f"Evaluations are averaged in groups of {readings.group_size:,}.")
    if used:
        wander = np.exp(examined.weights @ np.log(examined.candidates[:, 1]))
        notes.append(f"The log shows evaluation noise of {np.median(updated.noise):.2%} and wander of {wander:.2%}.")
    kinds = {term.kind for term in examined.terms}
    if "shift" in kinds:
        notes.append("A shift that no event explains is taken to be real and to last.")
    if "drift" in kinds:
        notes.append("A drift is taken to go on at anything from none to all of its rate so far.")
    for kind in sorted(kinds & EVENT_SIZES.keys()):
        notes.append(
            f"Until evaluations show its size, a {kind} event is taken to move the loss by about "
            f"{EVENT_SIZES[kind]:.0%} either way."
        )
    if turn := run.route.turn:
        changed = [
            f"{name} {value if isinstance(value, str) else format_count(value)}"
            for name in REPLANNABLE
            if (value := turn.plan[name]) == value and not same_setting(value, run.route.plan[name])
        ]
        notes.append(
            f"From {format_count(turn.tokens)} tokens on, the plan has {', '.join(changed)}. The learning rate goes "
            "on from where it stands, and later evaluations are judged against the issued fit on that plan."
        )
    return notes
