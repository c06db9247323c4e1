"""What `compare` says."""

from collections.abc import Sequence

from bayes_forecast.errors import option
from bayes_forecast.notes import Finding, Note, counted, listed

READING_A_COMPARISON = (
    "Each variant was fitted on the smaller rungs and scored on the larger. A higher log score is "
    "better, and decides the order; CRPS and error are in percent of the loss, and lower is "
    "better. ± is a standard error over the held-out scales of compute."
)


def verdict(best: str, close: Sequence[str], worse: Sequence[str], is_scored: bool) -> str:
    """`close` are the variants that the ladder cannot tell from the best, and `worse` the rest."""
    if not close and not worse:
        return f"Only {best} can use this ladder, so there is nothing to rank."
    if not is_scored:
        return (
            "The ladder is too short to tell the variants apart: holding out a rung takes three "
            "scales of compute."
        )
    if not close:
        return f"The variant that extrapolates best is {best}, and every other is clearly worse."
    if not worse:
        return f"The ladder is too short to tell the variants apart: {best} leads, but not clearly."
    return (
        f"The variant that extrapolates best is {best}, but the ladder is too short to tell it "
        f"from {_either(close)}."
    )


def combination(model: str, hero_sentence: str) -> str:
    return f"The combination is {model}. {hero_sentence}"


def fold_failed(reason: Note, rungs: int) -> Note:
    return Note(f"On the {rungs} smallest rungs alone: {reason}", reason.code)


def prior_unused(prior: str, variants: Sequence[str]) -> Note:
    return Note(f"There is no {prior} to set in {_all(variants)}.", "prior_unused")


def nothing_held_out() -> Note:
    return Note("With no rung held out, the variants weigh the same.", "nothing_held_out")


def unscored(runs: Sequence[str]) -> Note:
    text = (
        f"Not scored, since the fit left them out or they lack a parameter count: {listed(runs)}."
    )
    return Note(text, "unscored")


def ranking_open(scales: int) -> Finding:
    text = (
        f"The ranking rests on {counted(scales, 'held-out scale')} of compute, which leaves it "
        "open."
    )
    remedy = "Use the combination, or add a larger rung."
    return Finding("ranking", "note", text, remedy, code="ranking_open")


def clearly_worse(variants: Sequence[str]) -> Finding:
    text = f"Clearly worse than the best: {_all(variants)}."
    return Finding("ranking", "ok", text, code="clearly_worse")


def low_coverage(coverage: float) -> Finding:
    text = (
        f"Even the best variant's 90% intervals held only {coverage:.0f}% of the held-out "
        "checkpoints."
    )
    remedy = "Look for off-trend rungs with `diagnose`, and take the hero's interval as too narrow."
    return Finding("ranking", "problem", text, remedy, code="low_coverage")


def samplers_ok() -> Finding:
    text = "The sampler can be trusted for every variant in the combination."
    return Finding("sampler", "ok", text, code="sampler_ok")


def fold_sampler(variants: Sequence[str]) -> Finding:
    text = (
        f"The sampler failed its checks in a fold of {_all(variants)}, so those scores are rough."
    )
    remedy = f"Leave out {option('draws')} or raise it, or narrow the priors."
    return Finding("sampler", "note", text, remedy, code="fold_sampler")


def variants_dropped(variants: Sequence[str]) -> Finding:
    text = f"The sampler cannot be trusted for {_all(variants)}, left out of the combination."
    remedy = f"Ignore those hero forecasts, or raise {option('draws')}."
    return Finding("sampler", "note", text, remedy, code="variant_dropped")


def _all(names: Sequence[str]) -> str:
    return ", ".join(names)


def _either(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{_all(names[:-1])} or {names[-1]}"
