"""What is said of a tracked run: its alarms, its standing, its end, and the small print."""

from collections.abc import Sequence

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, span
from bayes_forecast.notes import Finding, Note, counted
from bayes_forecast.sentences.forecast import final_sentence

MOST_SAID = 3  # open alarms of a run that are spelt out
_ALARMS = {
    "nan": "has been NaN, infinite or zero since {place}",
    "divergence": "has diverged since {place}, by {size}",
    "shift": "shifted by {size} at {place}",
    "drift": "has drifted by {size} since {place}",
    "spike": "jumped by {size} at {place}, and has not come back yet",
    "stale": "stopped at {place}, while the log goes on{until}",
    "slowdown": "has fallen by {fall} since {place}",
    "implausible": "has been far from anything forecast since {place}, now by {size}",
    "stopped": "has not been logged since {place}{time}",
    "unreadable": "cannot be read after {place}, though the log has more lines",
}
# The numbers that `Monitor` gives and Prometheus gets, each with its meaning.
FIGURES = {
    "sick": "1 while the status is alarm, failed, stale or unknown.",
    "open_alarms": "How many alarms are open.",
    "step": "The step of the latest usable evaluation.",
    "progress": "The share of the run's tokens at that evaluation.",
    "loss": "Its loss, less the estimated effect of declared changes of measurement.",
    "percentile": "Its percentile in the issued forecast.",
    "expected_median": "The issued median at that evaluation.",
    "expected_lower_90": "The lower end of the issued 90% interval there.",
    "expected_upper_90": "The upper end of the issued 90% interval there.",
    "final_median": "The updated median of the final loss, as it will be measured.",
    "final_lower_90": "The lower end of its 90% interval.",
    "final_upper_90": "The upper end of its 90% interval.",
}
STATUS_GAUGE = "1 for the run's present status, and 0 for the others."
CHECKED_GAUGE = "When the log was last looked at."
NO_END = "Where it will end cannot be said until that is cleared up."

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
    code="sampled_with_log",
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


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    return f"{size:+.2g}" if abs(size) < 100 else f"{'+' if size > 0 else ''}{format_count(size)}"


def alarm_text(alarm: Row) -> str:
    """What happened."""
    size = size_text(alarm["size"])
    until = "" if alarm["noticed_step"] is None else f" to step {alarm['noticed_step']:,.0f}"
    what = _ALARMS[alarm["kind"]].format(
        place=place_text(alarm),
        size=size,
        fall=size.lstrip("-"),
        until=until,
        time=f", on {alarm['date']} UTC" if alarm.get("date") else "",
    )
    if alarm["event"]:
        what += f", which is more than the event {alarm['event']!r} explains"
    who = "The hero" if alarm["run"] == "hero" else alarm["run"]
    return f"{who}'s {alarm['metric']} {what}."


def status_line(status: str, alarms: Sequence[Row], reliable: bool) -> str:
    """The status, with the first few of the open alarms."""
    line = " ".join([f"Status: {status}.", *map(alarm_text, alarms[:MOST_SAID])])
    if len(alarms) > MOST_SAID:
        line += f" {counted(len(alarms) - MOST_SAID, 'more alarm')} open."
    return line if reliable else f"{line} The forecast is not reliable."


def alert_lines(lines: Sequence[str], previous: str | None) -> list[str]:
    """What a webhook is told."""
    if previous is None:
        return list(lines)
    return [f"{lines[0]} Before, it was: {previous}.", *lines[1:]]


def _name(run: str) -> str:
    return "the hero" if run == "hero" else run


def standing_sentence(row: Row, metric: str, alarmed: bool) -> str:
    """Where a run stands. Of a sick run this gives only the figures, and no verdict."""
    who = "The hero" if row["run"] == "hero" else row["run"]
    if row["tokens"] is None:
        return f"{who} has no usable evaluation yet."
    where = f"{place_text(row)} ({row['progress']:.1%} of the run)"
    if row["percentile"] is None:
        return f"{who} was last evaluated at {where}, which is too early to judge."

    value = loss_text(row["loss"])
    if row["offset"]:
        value = f"{value} (an estimate, without the changes of measurement)"
    if alarmed:
        state = f"{who}'s latest usable {metric} is {value}"
    else:
        state = f"{who} {'ended' if row['ended'] else 'is'} {row['standing']}: {metric} {value}"
    side = "below" if row["difference"] < 0 else "above"
    gap = f"{abs(row['difference']):.2g} {side} the {_reference(row)}"
    return f"{state} at {where}, {gap} and {_rank(row['percentile'])}."


def end_sentence(
    final: Row, metric: str, plan_text: str, is_failed: bool, measurements_to_come: int
) -> str:
    said = final_sentence(final, metric, plan_text)
    if is_failed:
        return f"{said.removesuffix('.')}, but only if it is rolled back to before the failure."
    if measurements_to_come:
        said += (
            f" That allows for {counted(measurements_to_come, 'change')} of measurement to come."
        )
    if final.get("date"):
        said += f" The end is due on {final['date'][:10]}."
    return said


def outcome_sentence(standing: Row, metric: str) -> str:
    """What was measured at the end, against what was issued."""
    if standing["loss"] is None:
        return f"It ended without a usable {metric}."
    measured = loss_text(standing["loss"] + standing["offset"])
    said = f"Its last usable {metric} was measured at {measured}"
    if standing["error"] is None:
        return f"{said}."
    median, lower, upper = (
        loss_text(standing[f"expected_{edge}"]) for edge in ("median", "lower_90", "upper_90")
    )
    miss = f"{abs(standing['error']):.2f}% too {'high' if standing['error'] > 0 else 'low'}"
    said += f". The {_reference(standing)} was {median} (90%: {lower} to {upper})"
    if standing["offset"]:
        estimate = f"{loss_text(standing['loss'])}, the estimate without the changes of measurement"
        return f"{said}, which is {miss} against {estimate}."
    return f"{said}, which is {miss}."


def _reference(standing: Row) -> str:
    return "median for the new plan" if standing["issued_median"] is None else "issued median"


def _rank(percentile: float) -> str:
    if percentile < 1:
        return "below percentile 1"
    if percentile > 99:
        return "above percentile 99"
    return f"at percentile {percentile:.0f}"


def fall_finding(run: str, extra_fall: float, is_surprising: bool) -> Finding:
    """`extra_fall` is how much further the loss has fallen than was forecast."""
    if not is_surprising:
        text = f"The loss of {_name(run)} is falling about as fast as was forecast."
        return Finding("update", "ok", text, code="update_ok")
    pace = "faster" if extra_fall > 0 else "more slowly"
    text = (
        f"The loss of {_name(run)} has fallen far {pace} than was forecast, so the ladder's curve "
        "may not describe the rest of it either."
    )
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


def implausible_loss(run: str) -> Finding:
    return Finding(
        "update",
        "problem",
        f"The loss of {_name(run)} is far from anything that was forecast: either the run is "
        "broken, or this is not its log, or not the ladder's scale.",
        "Check the metric, its unit, and how it is averaged over devices.",
        code="implausible_loss",
    )


def unread_lines(run: str) -> Finding:
    return Finding(
        "update",
        "problem",
        f"The latest lines in the log of {_name(run)} could not be read, so the run may be "
        "further on, or have failed.",
        "Look at the end of the log.",
        code="unread_lines",
    )


def no_timestamps() -> Note:
    return Note(
        "The log has no timestamps, so a job that has died cannot be seen. With "
        f"{option('out').rstrip('=')}, the journal records when the log grows.",
        "no_timestamps",
    )


def watched(metric: str, is_throughput: bool) -> Note:
    what = (
        "is taken for throughput, and watched for a fall"
        if is_throughput
        else "is watched for a rise"
    )
    return Note(f"{metric!r} {what}.", "watched")


def alert_not_sent(cause: str) -> Note:
    text = f"An alert could not be posted ({cause}). It is kept, and will be tried again."
    return Note(text, "alert_not_sent")


def no_journal(variable: str) -> Note:
    text = f"{variable} is set, but only `track` with {option('out').rstrip('=')} sends alerts."
    return Note(text, "no_journal")


def not_published(kind: str, cause: str) -> Note:
    text = f"Publishing to {kind} failed, and will be tried again: {cause.rstrip('.')}."
    return Note(text, "not_published")


def damaged_journal(lines: int) -> Note:
    text = f"The journal has {counted(lines, 'damaged line')}, which the history leaves out."
    return Note(text, "damaged_journal")


def trying_again(cause: str) -> str:
    return f"Still following, and trying again at every poll. {cause}"


def monitor_failed(cause: str) -> str:
    return f"Status: unknown. The evaluation could not be judged: {cause}"


def monitor_not_kept(cause: str) -> str:
    return f"The monitor cannot write to its folder, so it will not survive a restart: {cause}"


def monitor_left_out(cause: str) -> str:
    return f"{cause} The monitor leaves it out."


def monitor_context_stands(cause: str) -> str:
    return f"The monitor goes on with the events and the plan that it last read. {cause}"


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


OPTIONS_CAPTION = (
    "Each difference is worked out draw by draw, so it is surer than the two intervals suggest."
)


def title(metric: str, has_ended: bool) -> str:
    return f"Post-mortem of {metric}" if has_ended else f"Tracking {metric}"


def further_sentences(standing: Row, without_offsets: Row | None) -> list[str]:
    """What the report adds to the three lines."""
    said = []
    factor = standing["compute_factor"]
    if factor is not None and abs(factor - 1) > 0.005:
        said.append(
            f"This loss is what was forecast for a run with {factor:.2f} times the compute."
        )
    if without_offsets and not standing["ended"]:
        said.append(
            "Without the declared changes of measurement, it should end at "
            f"{loss_text(without_offsets['median'])} ({span(without_offsets)})."
        )
    return said


def outcome_title(run: str | None) -> str:
    return f"{run}: measured against issued" if run else "Measured against issued"


def outcome_rows(standing: Row, issued: Row) -> list[tuple[str, str]]:
    """The post-mortem's table. `issued` is the issued forecast's last checkpoint."""
    estimate = " (estimate)" if standing["offset"] else ""
    measured = loss_text(standing["loss"] + standing["offset"])
    rows = [(f"Measured at {place_text(standing)}", measured)]
    if standing["offset"]:
        rows.append((f"Without the changes of measurement{estimate}", loss_text(standing["loss"])))
    where = f"Issued for {format_count(issued['tokens'])} tokens (90% interval)"
    rows.append((where, f"{loss_text(issued['median'])} ({span(issued)})"))
    if standing["error"] is None:
        return rows
    if standing["issued_median"] is None:
        expected = (
            f"{loss_text(standing['expected_median'])} ({span(standing, prefix='expected_')})"
        )
        rows.append(("Forecast for the new plan, which was not issued", expected))
    return [
        *rows,
        (f"Error of the {_reference(standing)}{estimate}", f"{standing['error']:+.2f}%"),
        (f"Evaluations inside the 90% interval{estimate}", f"{standing['in_90']:.0f}%"),
        (f"Evaluations inside the 50% interval{estimate}", f"{standing['in_50']:.0f}%"),
    ]


def alarms_title(count: int, most: int) -> str:
    return "Alarms" if count <= most else f"{most} of {count:,} alarms (--json has all)"


def alarm_status(alarm: Row) -> str:
    return f"explained by {alarm['event']}" if alarm["status"] == "explained" else alarm["status"]


def event_size(event: Row) -> str:
    if event["status"] != "estimated":
        return "" if event["status"] == "noted" else event["status"]
    text = f"{event['median']:+.3f} ({event['lower_90']:+.3f} to {event['upper_90']:+.3f})"
    if event["onset_evaluations"] > 1:
        text += f", over {event['onset_evaluations']} evaluations"
    if event["together_with"]:
        text += f", together with {event['together_with']}"
    return text


def option_text(row: Row) -> str:
    """An option's name, with the checkpoint where that is not the latest."""
    place = place_text({"step": row["from_step"], "tokens": row["from_tokens"]})
    if row["option"] == "roll back":
        return f"roll back to {place}" if row["extra_tokens"] else "roll back (nothing to undo)"
    name = row["option"]
    if name == "extend":
        name = f"extend to {format_count(row['tokens'])} tokens"
    return f"{name}, from {place}" if row["rolled_back"] else name


def option_loss(row: Row) -> str:
    if row["median"] is None:
        return "failed"
    if row["lower_90"] == row["upper_90"]:
        return loss_text(row["median"])
    return f"{loss_text(row['median'])} ({span(row)})"


def option_difference(row: Row) -> str:
    if not row["difference"]:
        return ""
    lower, upper = row["difference_lower_90"], row["difference_upper_90"]
    return f"{row['difference']:+.3f} ({lower:+.3f} to {upper:+.3f})"


def option_cost(row: Row) -> str:
    if not row["extra_tokens"]:
        return ""
    sign = "+" if row["extra_tokens"] > 0 else ""
    days = "" if row["extra_days"] is None else f", {row['extra_days']:+,.1f} days"
    return f"{sign}{format_count(row['extra_tokens'])} tokens{days}"
