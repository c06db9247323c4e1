"""What `backtest` says."""

from collections.abc import Iterable, Sequence

from bayes_forecast.errors import option
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note, counted, listed

UNITS = {"loss": "%", "accuracy": " points"}
READING_A_BACKTEST = (
    "Errors, scores and widths are in percent of the loss, or in points of accuracy, and lower is "
    "better. A positive signed_error means that the forecast was too high. in_X is the percent of "
    "outcomes inside the X% interval."
)
BY_DISTANCE = "By distance: the hero's multiple of the largest rung's compute"


def headline(overall: Row, seen: float) -> str:
    """One model's coverage and error over all cases."""
    when = f"With {100 * seen:g}% of each hero seen" if seen else "Before launch"
    return (
        f"{when}, the 90% intervals of {overall['model']!r} held {overall['in_90']:.0f}% of the "
        f"outcomes in {counted(overall['cases'], 'case')}. The forecast {overall['measure']} was "
        f"off by {overall['error']:.2f}{UNITS[overall['measure']]} (score {overall['score']:.2f})."
    )


def sampler(failed: Sequence[tuple[str, str]]) -> Finding:
    """`failed` has each model and case whose sampler failed its checks."""
    if not failed:
        text = "The sampler passed its checks in every case."
        return Finding("sampler", "ok", text, code="sampler_ok")
    fits = listed(f"{model} on {case}" for model, case in failed)
    text = f"The sampler failed its checks for {fits}."
    remedy = f"Leave out {option('draws')}, or raise it."
    return Finding("sampler", "problem", text, remedy, code="sampler_failed")


def low_coverage(figures: Row) -> Finding:
    """`figures` is a model's row over all cases, or in one band of `distance`."""
    where = ""
    if "distance" in figures:
        where = f" for heroes at {figures['distance']} times the largest rung's compute"
    text = (
        f"The 90% intervals of {figures['model']} are too narrow{where}: they held "
        f"{figures['in_90']:.0f}% over {figures['families']} families, which chance does not "
        "explain."
    )
    remedy = (
        "Do not rely on them for ladders like these; `calibrate` learns error sizes from the cases."
    )
    return Finding("coverage", "problem", text, remedy, code="low_coverage")


def cases_skipped(model: str, skipped: Sequence[str], cases: int) -> Note:
    text = (
        f"{model} could not forecast {len(skipped)} of the {cases} cases, so its means are over "
        f"the others: {listed(skipped)}."
    )
    return Note(text, "cases_skipped", model)


def averaging(earliest_scored: float) -> Note:
    text = (
        "Figures are averaged over a run's checkpoints, then runs, cases and families. The first "
        f"{earliest_scored:.0%} of a run counts only in early_in_90."
    )
    return Note(text, "scoring")


def coverage_precision(families: int, standard_error: float) -> Note:
    text = (
        "A family's checkpoints miss together, so coverage rests on "
        f"{counted(families, 'independent trial')} and has a standard error of up to "
        f"{standard_error:.0f} points."
    )
    return Note(text, "scoring")


def cases_left_out(cases: Iterable[str], seen: float) -> Note:
    text = (
        f"Left out, since their heroes lack losses within or after the first {100 * seen:g}%: "
        f"{listed(cases)}."
    )
    return Note(text, "cases_left_out")


def thinned(stride: int) -> Note:
    return Note(f"One in {stride} of the heroes' checkpoints is scored.", "thinned")


def backtest_title(cases: int, seen: float | None) -> str:
    when = f"with {100 * seen:g}% of each hero seen" if seen else "before launch"
    return f"Backtest on {counted(cases, 'case')}, {when}"


def coverage_caption(families: int) -> str:
    return (
        f"Intervals are pointwise. Coverage is the mean over families ({families}). bayes-forecast."
    )
