"""What results over several metrics say."""

from collections.abc import Iterable, Mapping, Sequence

from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.sentences.forecast import final_sentence

MOST_METRICS_NAMED = 12  # a judgement of what fits in a sentence


def mean_sentences(means: Iterable[Row], pattern: str) -> list[str]:
    return [final_sentence(row, f"mean {pattern}") for row in means]


def mean_note(count: int, correlation: float, usual: float, is_measured: bool) -> Note:
    text = f"The mean weighs {count} metrics equally. Their errors are taken to be correlated"
    if is_measured:
        text += f" as the rungs' are, drawn towards {usual}: {correlation:.2f} on average."
    else:
        text += f" at the usual {usual}, since the file does not say how the rungs' are."
    return Note(text, "mean_of_metrics")


def failed_finding(metric: str, cause: str) -> Finding:
    text = f"{metric} is left out, of the mean too: {cause}"
    return Finding("metric", "problem", text, code="metric_failed")


def sound_finding(sound: int, count: int) -> Finding:
    text = f"No check finds a problem in {sound} of {count} metrics."
    return Finding("metric", "ok", text, code="metrics_sound")


def not_tracked_note(metrics: Sequence[str]) -> Note:
    return Note(f"Only in the log, and so not tracked: {listed(metrics)}.", "not_tracked")


def moved_sentence(count: int, moved: Mapping[str, Sequence[str]]) -> str:
    """`moved` has the metrics by direction."""
    metrics = set().union(*moved.values())
    ways = [f"{way}: {listed(names, MOST_METRICS_NAMED)}" for way, names in moved.items()]
    return f"{len(metrics)} of {count} metrics moved ({'; '.join(ways)})."


def unmoved_sentence(count: int, status: str, is_too_early: bool) -> str:
    if status == "alarm":
        return "An alarm is open."
    if status in ("failed", "stale"):
        return f"The run is marked {status}."
    if is_too_early:
        return f"It is too early to judge any of the {count} metrics."
    return f"None of the {count} metrics has moved."
