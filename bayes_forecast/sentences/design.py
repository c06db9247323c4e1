"""What `design` and `next-rung` say."""

from collections.abc import Iterable, Sequence

from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, span
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.sentences.decisions import run_text


def share_text(share: float) -> str:
    """A share to two digits however small, as in 0.032%."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def rungs_to_train(rungs: Sequence[Row], flops: float, share: float, adds: bool) -> str:
    """The rungs come by rising cost, and `share` is their cost over the hero's."""
    verb = "Add" if adds else "Train"
    if len(rungs) == 1:
        return f"{verb} one rung: {run_text(rungs[0])}, {share_text(share)} of the hero's compute."
    return (
        f"{verb} {counted(len(rungs), 'rung')} for {format_count(flops)} FLOPs, "
        f"{share_text(share)} of the hero's compute. The largest is {run_text(rungs[-1])}."
    )


def expected_width(hero: str, percent: float, today: float | None) -> str:
    text = f"The 90% interval of {hero} should then be {percent:.1f}% of its final loss wide"
    return f"{text}." if today is None else f"{text}, against {today:.1f}% today."


def nothing_to_add(hero: str, budget: float) -> str:
    return f"No rungs within {format_count(budget)} FLOPs would narrow the 90% interval of {hero}."


def like_the_hero() -> Note:
    return Note(
        "The rungs are taken to be trained like the hero, on the same data, and well tuned. With "
        "no losses yet, the width is that of a typical ladder; once the small rungs have "
        "finished, run design on them before you train the largest.",
        "no_losses",
    )


def like_the_ladder() -> Note:
    return Note(
        "A new run is taken to be trained like the largest rung, unless its plan says otherwise.",
        "candidates_assumed",
    )


def too_small(runs: Iterable[str], params: float, tokens: float) -> Note:
    return Note(
        f"Left out for having under {format_count(params)} parameters or {format_count(tokens)} "
        f"tokens: {listed(runs)}.",
        "too_small",
    )


def trained_already(runs: Iterable[str]) -> Note:
    return Note(f"Left out for being in the ladder already: {listed(runs)}.", "trained_already")


def over_budget(runs: Iterable[str]) -> Note:
    return Note(f"Left out for costing more than the budget: {listed(runs)}.", "over_budget")


def candidate_too_large() -> Note:
    return Note(
        "A candidate costs as much as the hero. Is the budget meant for one more small run?",
        "candidate_too_large",
    )


def no_worthwhile_run(hero: str, least: float) -> str:
    return f"No candidate is expected to narrow the 90% interval of {hero} by even {least:.0%}."


def best_per_flop(run: Row, hero: str) -> str:
    return (
        f"The best per FLOP is {run_text(run)}: it should narrow the 90% interval of {hero} by "
        f"{run['narrowing']:.0%}."
    )


def most_narrowing(run: Row) -> str:
    return f"The most narrowing, {run['narrowing']:.0%}, comes from {run_text(run)}."


def next_rung_title(who: str) -> str:
    return f"What one more rung would do for the 90% interval of {who}"


def interval_today(final: Row) -> str:
    width = loss_text(final["upper_90"] - final["lower_90"])
    return f"Today that interval is {span(final)}, {width} wide."


def design_title(who: str, rungs: int, percent: float) -> str:
    return f"{counted(rungs, 'rung')} for {who}: a 90% interval {percent:.1f}% wide"


def from_priors(model: str, version: str) -> str:
    return f"From the priors of the model {model}, with bayes-forecast {version}."
