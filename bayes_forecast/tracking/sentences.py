"""What is said of a tracked run: its alarms, standing and end, and the small print."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.errors import option
from bayes_forecast.fitting import Fit
from bayes_forecast.forecasting import plan_text
from bayes_forecast.intervals import Row, final_sentence, loss_text, records
from bayes_forecast.notes import Note, counted
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.tracking.alarms import FAILURES, TOO_EARLY
from bayes_forecast.tracking.update import EVENT_SIZES, Updated

if TYPE_CHECKING:
    from bayes_forecast.tracking.tracking import Tracking

FAR = 0.5  # percentile: the edge of the 99% interval
MOST_SAID = 3  # open alarms of a run
NO_CURVES = Note(
    "The ladder has final losses only, so the shape of the hero's curve rests on the priors. The standing in "
    "mid-run and drift alarms say little; a ladder with whole curves mends that.",
    "no_curves",
)


def run_notes(fit: Fit, updated: Updated, standing: Row) -> tuple[list[Note], list[Note]]:
    """A run's warnings and its assumptions."""
    run, warnings, assumptions = (
        updated.run,
        list(_warnings(updated, standing)),
        list(_assumptions(updated)),
    )
    if run.plan.change:
        learnt, unlearnt = plan_notes(fit.main, fit.ladder, run.plan.at_checkpoints(run.knots[-1:]))
        return [*warnings, *unlearnt], [*assumptions, *learnt]
    return warnings, assumptions


def _warnings(updated: Updated, standing: Row) -> Iterator[Note]:
    kinds = {one.kind for one in updated.run.episodes if one.end is None}
    if kinds & set(FAILURES):
        text = "The forecast leaves the failure out, and holds only if the run is rolled back to before it."
        yield Note(text, "run_failed")
        return
    if "spike" in kinds:
        text = "The last jump may be a spike or a shift. The forecast leaves it out until further evaluations tell."
        yield Note(text, "unsettled_jump")
    if abs(standing["percentile"] - 50) >= 50 - FAR - 1e-9:
        gap = standing["difference"] / standing["expected_median"]
        yield Note(
            f"The run is far from its forecast: {abs(gap):.1%} {'below' if gap < 0 else 'above'} the median, and "
            "outside the 99% interval. The update follows the run's own level. Check that the tokenizer and the "
            "evaluation are the ladder's.",
            "far_from_forecast",
        )
    for term in updated.run.terms:
        if term.declared and updated.run.is_under_way(term):
            name = updated.run.live.events["event"].iloc[term.source]
            yield Note(
                f"The event {name!r} may still be taking effect, which widens the interval.",
                "event_under_way",
            )


def _assumptions(updated: Updated) -> Iterator[Note]:
    run, live = updated.run, updated.run.live
    used, kinds = (
        sum(len(run.readings.members[index]) for index in run.used),
        {term.kind for term in run.terms},
    )
    if used < len(live.evaluations):
        text = f"The update uses {used:,} of {counted(len(live.evaluations), 'evaluation')}."
        yield Note(
            f"{text} The others are too early for the model, or belong to an alarm.",
            "evaluations_left_out",
        )
    if run.readings.group_size > 1:
        yield Note(
            f"Evaluations are averaged in groups of {run.readings.group_size:,}.",
            "evaluations_averaged",
        )
    if used:
        noise, slow = np.median(updated.noise), np.exp(run.weights @ np.log(run.candidates[:, 1]))
        yield Note(
            f"The log shows independent noise of {noise:.2%} and autocorrelated noise of {slow:.2%}.",
            "noise",
        )
    if "shift" in kinds:
        yield Note("A shift that no event explains is taken to be real and to last.", "shift_lasts")
    if "drift" in kinds:
        yield Note(
            "A drift is taken to go on for a while, at anything from none to all of its rate.",
            "drift_goes_on",
        )
    for kind in sorted(kinds & {"training", "measurement"}):
        text = f"Until evaluations show its size, a {kind} event is taken to move the loss by about"
        yield Note(f"{text} {EVENT_SIZES[kind]:.0%} either way.", "event_prior")
    if change := run.plan.change:
        text = (
            f"The plan leaves the issued one at {format_count(change.tokens)} tokens, and now ends at "
            f"{format_count(run.plan.total)}. Later evaluations are judged against the same fit on the new plan."
        )
        if "phases" not in change.stated:
            rate = float(run.plan.rate.at(run.plan.share(change.tokens)))
            text += f" The learning rate goes on from {rate:.0%} of its peak; for a re-warm, give {option('phases')}."
        yield Note(text, "plan_changed")
    if live.calendar:
        yield live.calendar.note


def run_sentences(tracking: Tracking, run: str) -> tuple[list[str], list[str], list[str]]:
    """A run's open alarms, the gravest first; its standing; and its end, unless that has come."""
    metric, index = tracking.fit.metric, list(tracking._updates).index(run)
    standing, final = (
        records(table[index : index + 1])[0] for table in (tracking.standing, tracking.final)
    )
    raised = records(tracking.open_alarms[tracking.open_alarms["run"] == run])
    raised = sorted(raised, key=lambda row: (row["kind"] not in FAILURES, -row["tokens"]))
    end = final_sentence(final, metric, hero_text(tracking, run))
    end += f" The end is due on {final['date'][:10]}." if final.get("date") else ""
    said = list(map(alarm_sentence, raised[:MOST_SAID]))
    said += [f"{counted(len(raised) - MOST_SAID, 'more alarm')} open."] * (len(raised) > MOST_SAID)
    return (
        said,
        [standing_sentence(standing, metric, bool(raised))],
        [] if standing["ended"] else [end],
    )


def hero_text(tracking: Tracking, run: str) -> str:
    plan = tracking._updates[run].run.plan
    return plan_text(plan.current) + (", as replanned" if plan.change else "")


def place_text(row: Row) -> str:
    return (
        f"{format_count(row['tokens'])} tokens"
        if row.get("step") is None
        else f"step {row['step']:,.0f}"
    )


def standing_sentence(row: Row, metric: str, alarmed: bool) -> str:
    """An open alarm is the run's status, so then this gives the figures and no verdict of its own."""
    who = "The hero" if row["run"] == "hero" else row["run"]
    if row["tokens"] is None:
        return f"{who} has no usable evaluation yet."
    where = f"{place_text(row)} ({row['progress']:.1%} of the run)"
    if row["percentile"] is None:
        return f"{who} was last evaluated at {where}, which is {TOO_EARLY}."
    value = loss_text(row["loss"]) + (" without measurement offsets" if row["offset"] else "")
    if alarmed or row["standing"] in ("failed", "stale"):
        state = f"{who}'s latest usable {metric} is {value}"
    else:
        state = f"{who} {'ended' if row['ended'] else 'is'} {row['standing']}: {metric} {value}"
    median = "the median for the new plan" if row["issued_median"] is None else "the issued median"
    rank = np.clip(row["percentile"], 1, 99)
    side = "at" if rank == row["percentile"] else "below" if rank == 1 else "above"
    return (
        f"{state} at {where}, {abs(row['difference']):.2g} {'below' if row['difference'] < 0 else 'above'} {median} "
        f"and {side} percentile {rank:.0f}."
    )


def alarm_sentence(row: Row) -> str:
    what = {
        "nan": "has been NaN or infinite since {place}",
        "divergence": "has diverged since {place}, by {size}",
        "shift": "shifted by {size} at {place}",
        "drift": "has drifted by {size} since {place}",
        "spike": "jumped by {size} at {place}, and has not come back yet",
        "stale": "stopped at {place}, while the log goes on{until}",
    }[row["kind"]].format(
        place=place_text(row),
        size="" if row["size"] is None else f"{row['size']:+.2g}",
        until="" if row["noticed_step"] is None else f" to step {row['noticed_step']:,.0f}",
    )
    return f"Open alarm: {row['metric']} of {row['run']} {what}."
