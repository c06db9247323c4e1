"""What is said of a tracked run: its alarms, its standing, its end, and the small print."""

from collections.abc import Sequence

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, final_sentence
from bayes_forecast.notes import Finding, Note, counted

MOST_SAID = 3  # open alarms of a run that are spelt out
_ALARMS = {
    "nan": "has been NaN or infinite since {place}",
    "divergence": "has diverged since {place}, by {size}",
    "shift": "shifted by {size} at {place}",
    "drift": "has drifted by {size} since {place}",
    "spike": "jumped by {size} at {place}, and has not come back yet",
    "stale": "stopped at {place}, while the log goes on{until}",
}

NO_CURVES = Note(
    "The ladder has final losses only, so the shape of the hero's curve rests on the priors. The "
    "standing in mid-run and drift alarms say little; a ladder with whole curves mends that.",
    "no_curves",
)
RUN_FAILED = Note(
    "The forecast leaves the failure out, and holds only if the run is rolled back to before it.",
    "run_failed",
)
UNSETTLED_JUMP = Note(
    "The last jump may be a spike or a shift. The forecast leaves it out until further "
    "evaluations tell.",
    "unsettled_jump",
)
SHIFT_LASTS = Note("A shift that no event explains is taken to be real and to last.", "shift_lasts")
DRIFT_GOES_ON = Note(
    "A drift is taken to go on for a while, at anything from none to all of its rate.",
    "drift_goes_on",
)
EVERY_RUN = Note(
    "Events and changes of plan apply to every run whose steps are known.", "every_run"
)
PLAN_UNCHANGED = Note("The given plan is the one that was issued.", "plan_unchanged")
NO_EVALUATIONS = Finding(
    "update",
    "note",
    "No evaluation can be used yet, so the forecast rests on the ladder alone.",
    code="no_evaluations",
)
SAMPLED_AGAIN = Finding(
    "update",
    "ok",
    "The parameters were sampled again, with the log among the data.",
    code="refitted",
)


def place_text(row: Row) -> str:
    """A row's step, or its tokens where steps are unknown."""
    if row.get("step") is None:
        return f"{format_count(row['tokens'])} tokens"
    return f"step {row['step']:,.0f}"


def planned_event(is_mix: bool) -> str:
    return "the planned change of mix" if is_mix else "the planned re-warm"


def replanned(plan_text: str) -> str:
    return f"{plan_text}, as replanned"


def alarm_sentence(alarm: Row) -> str:
    size = "" if alarm["size"] is None else f"{alarm['size']:+.2g}"
    until = "" if alarm["noticed_step"] is None else f" to step {alarm['noticed_step']:,.0f}"
    what = _ALARMS[alarm["kind"]].format(place=place_text(alarm), size=size, until=until)
    return f"Open alarm: {alarm['metric']} of {alarm['run']} {what}."


def alarm_sentences(alarms: Sequence[Row]) -> list[str]:
    """The first few, and how many are left out."""
    said = [alarm_sentence(alarm) for alarm in alarms[:MOST_SAID]]
    if len(alarms) > MOST_SAID:
        said.append(f"{counted(len(alarms) - MOST_SAID, 'more alarm')} open.")
    return said


def standing_sentence(row: Row, metric: str, alarmed: bool) -> str:
    """Where a run stands. An open alarm is its status, so then this gives only the figures."""
    who = "The hero" if row["run"] == "hero" else row["run"]
    if row["tokens"] is None:
        return f"{who} has no usable evaluation yet."
    where = f"{place_text(row)} ({row['progress']:.1%} of the run)"
    if row["percentile"] is None:
        return f"{who} was last evaluated at {where}, which is too early to judge."

    value = loss_text(row["loss"])
    if row["offset"]:
        value += " without measurement offsets"
    if alarmed or row["standing"] in ("failed", "stale"):
        state = f"{who}'s latest usable {metric} is {value}"
    else:
        state = f"{who} {'ended' if row['ended'] else 'is'} {row['standing']}: {metric} {value}"
    side = "below" if row["difference"] < 0 else "above"
    gap = f"{abs(row['difference']):.2g} {side} the {_reference(row)}"
    return f"{state} at {where}, {gap} and {_rank(row['percentile'])}."


def end_sentence(final: Row, metric: str, plan_text: str) -> str:
    said = final_sentence(final, metric, plan_text)
    if final.get("date"):
        said += f" The end is due on {final['date'][:10]}."
    return said


def _reference(standing: Row) -> str:
    return "median for the new plan" if standing["issued_median"] is None else "issued median"


def _rank(percentile: float) -> str:
    if percentile < 1:
        return "below percentile 1"
    if percentile > 99:
        return "above percentile 99"
    return f"at percentile {percentile:.0f}"


def fall_finding(run: str, extra_fall: float, is_surprising: bool) -> Finding:
    """How far the run has fallen beyond the forecast, in standard deviations."""
    way = "more" if extra_fall > 0 else "less"
    text = (
        f"Since its first usable evaluation, {run} has fallen {abs(extra_fall):.1f} standard "
        f"deviations {way} than forecast"
    )
    if not is_surprising:
        text += ", so the ladder's curve can be used."
        return Finding("update", "ok", text, code="update_ok")
    text += ", so the ladder's curve may not describe the rest of it either."
    remedy = (
        "Check its schedule, and that the evaluation is the ladder's; "
        f"then add {option('refit', True)}."
    )
    return Finding("update", "problem", text, remedy, code="surprising_log")


def batch_mismatch(run: str, logged: float, planned: float, is_ramp: bool) -> Finding:
    text = (
        f"The log of {run} has {format_count(logged)} tokens per step, which contradicts the "
        f"plan's {format_count(planned)}. The log's count is used, and decides how far the run "
        "has got."
    )
    confirm = option("batch_tokens", round(logged))
    remedy = f"Correct the log's tokens, or confirm them with {confirm}."
    return Finding("counts", "note" if is_ramp else "problem", text, remedy, code="batch_mismatch")


def far_from_forecast(gap: float) -> Note:
    """`gap` is a share of the median."""
    side = "below" if gap < 0 else "above"
    return Note(
        f"The run is far from its forecast: {abs(gap):.1%} {side} the median, and outside the 99% "
        "interval. The update follows the run's own level. Check that the tokenizer and the "
        "evaluation are the ladder's.",
        "far_from_forecast",
    )


def event_under_way(event: str) -> Note:
    text = f"The event {event!r} may still be taking effect, which widens the interval."
    return Note(text, "event_under_way")


def same_metric(logged: str, fitted: str) -> Note:
    text = f"The log's {logged!r} is taken to be the fit's {fitted!r}, as confirmed."
    return Note(text, "same_metric")


def same_run(logged: str, planned: str) -> Note:
    return Note(f"The log's run {logged!r} is taken to be the plan's {planned!r}.", "same_run")


def evaluations_left_out(used: int, logged: int) -> Note:
    return Note(
        f"The update uses {used:,} of {counted(logged, 'evaluation')}. The others are too early "
        "for the model, or belong to an alarm.",
        "evaluations_left_out",
    )


def evaluations_averaged(group_size: int) -> Note:
    return Note(f"Evaluations are averaged in groups of {group_size:,}.", "evaluations_averaged")


def noise(independent: float, autocorrelated: float) -> Note:
    return Note(
        f"The log shows independent noise of {independent:.2%} and autocorrelated noise of "
        f"{autocorrelated:.2%}.",
        "noise",
    )


def event_prior(kind: str, size: float) -> Note:
    return Note(
        f"Until evaluations show its size, a {kind} event is taken to move the loss by about "
        f"{size:.0%} either way.",
        "event_prior",
    )


def plan_changed(start: float, total: float, rate: float | None) -> Note:
    """`rate` is the share of the peak from which a named schedule goes on."""
    text = (
        f"The plan leaves the issued one at {format_count(start)} tokens, and now ends at "
        f"{format_count(total)}. Later evaluations are judged against the same fit on the new plan."
    )
    if rate is not None:
        text += (
            f" The learning rate goes on from {rate:.0%} of its peak; for a re-warm, give "
            f"{option('phases')}."
        )
    return Note(text, "plan_changed")


def dates_assumed(tokens_per_day: float, day: str) -> Note:
    text = f"Dates assume {format_count(tokens_per_day)} tokens per day from {day} on."
    return Note(text, "dates_assumed")


def dates_from_log(tokens_per_day: float) -> Note:
    return Note(
        "Dates assume the pace of the log's later half, stoppages included: "
        f"{format_count(tokens_per_day)} tokens per day.",
        "dates_from_log",
    )
