"""Where a ladder cannot vouch for its hero, and who answers for the hero's plan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Note, listed

MOST_RUNS = 4  # of a plan, that one kind of note is spelt out for


class Effect(NamedTuple):
    """A change of the final loss as a share of it, with its 90% interval."""

    median: float
    lower: float
    upper: float

    def __str__(self) -> str:
        return f"{self.median:+.1%} ({_range((self.lower, self.upper))})"


class Sparsity(NamedTuple):
    """Ratios of total to active parameters: the hero's, and the rungs' lowest and highest."""

    hero: float
    lowest: float
    highest: float

    def __str__(self) -> str:
        return (
            f"The hero's ratio of total to active parameters is {self.hero:.3g}, and the rungs' is "
            f"{_span(self.lowest, self.highest)}."
        )


def of_hero_runs(by_run: Mapping[str, Sequence[Note]]) -> list[Note]:
    """The notes of a plan's runs, by kind. Of several runs, each is led by its run's name."""
    by_code: dict[str, list[Note]] = {}
    for run, notes in by_run.items():
        for note in notes:
            by_code.setdefault(note.code, []).append(note if len(by_run) == 1 else note.of(run))
    said = []
    for code, alike in by_code.items():
        said += alike[:MOST_RUNS]
        others = dict.fromkeys(note.about for note in alike[MOST_RUNS:] if note.about)
        if others:
            said.append(Note(f"Likewise for {listed(others)}.", code))
    return said


def few_scales(scales: int) -> Note:
    return Note(
        f"The ladder has only {'two scales' if scales == 2 else 'one scale'}, so the priors decide "
        "how the loss bends towards its floor. Add a rung of another size.",
        "few_scales",
    )


def no_curves() -> Note:
    return Note(
        "The ladder has only final losses, so before the end of the run the forecast rests on the "
        "priors. Add the rungs' checkpoints for a curve.",
        "no_curves",
    )


def beyond_backtests(times: float) -> Note:
    return Note(
        f"The hero has {times:,.0f} times the largest rung's compute, beyond any backtest. Add a "
        "larger rung if you can.",
        "beyond_backtests",
    )


def unlike_ratio(own: float, lowest: float, highest: float) -> Note:
    text = _unlike("{} tokens per parameter", own, lowest, highest)
    if own < lowest:
        text += " For a mixture of experts, params means the active parameters."
    else:
        text += " A longer rung would show what that does."
    return Note(text, "unlike_ratio")


def unlike_batch(own: float, lowest: float, highest: float) -> Note:
    text = _unlike("{} tokens per step", own, lowest, highest)
    return Note(f"{text} The forecast holds only if that batch suits it.", "unlike_batch")


def unlike_peak_lr(own: float, lowest: float, highest: float) -> Note:
    text = _unlike("a peak learning rate of {}", own, lowest, highest)
    return Note(f"{text} The forecast holds only if that rate suits it.", "unlike_peak_lr")


def _unlike(what: str, own: float, lowest: float, highest: float) -> str:
    return (
        f"The hero has {what.format(format_count(own))}, unlike the ladder's "
        f"{_span(lowest, highest)}."
    )


def peak_lr_unused() -> Note:
    return Note("The hero's peak_lr changes nothing, as the rungs state none.", "unused_columns")


def unlike_schedule(schedule: str) -> Note:
    return Note(f"The hero has a {schedule} schedule, which no rung ran.", "unlike_schedule")


def unlike_phases() -> Note:
    return Note("The hero's learning rate schedule is unlike any rung's.", "unlike_schedule")


def flops_unlike_6nd(ratio: float) -> Note:
    return Note(
        f"The hero's total_flops are {ratio:.2g} times 6ND. Check that params counts the active "
        "parameters.",
        "flops_unlike_6nd",
    )


def repeats_from_prior(epochs: float, effect: Effect) -> Note:
    return Note(
        f"{_repeats(epochs, effect)} That comes from a prior, as no rung repeats data; a few rungs "
        "that do would narrow it.",
        "repeats_from_prior",
    )


def repeats_beyond_ladder(epochs: float, effect: Effect, most: float) -> Note:
    return Note(
        f"{_repeats(epochs, effect)} No rung passes {most:.3g} epochs, so much of that comes from "
        "a prior.",
        "repeats_beyond_ladder",
    )


def repeats_learnt(epochs: float, effect: Effect, most: float) -> Note:
    return Note(
        f"{_repeats(epochs, effect)} That is learnt from rungs of up to {format_count(most)} "
        "epochs.",
        "repeats_learnt",
    )


def _repeats(epochs: float, effect: Effect) -> str:
    return f"Against fresh data, {epochs:.3g} epochs change the final loss by {effect}."


def sparsity_beyond_ladder(ratios: Sparsity) -> Note:
    text = f"{ratios} The gain from experts is extrapolated that far."
    return Note(text, "sparsity_beyond_ladder")


def sparsity_learnt(ratios: Sparsity) -> Note:
    return Note(f"{ratios} The gain from experts is learnt from the rungs.", "sparsity_learnt")


def sparsity_from_prior(ratios: Sparsity, effect: Effect) -> Note:
    return Note(
        f"{ratios} The ladder cannot show what that does, so a prior from other ladders changes "
        f"the final loss by {effect}.",
        "sparsity_from_prior",
    )


def sparsity_ignored(ratios: Sparsity) -> Note:
    text = f"{ratios} This fit takes no account of that; give every rung's params and fit again."
    return Note(text, "sparsity_ignored")


def rungs_taken_as_dense(runs: Sequence[str], rungs: int) -> Note:
    which = "the rungs" if len(runs) == rungs else listed(runs)
    return Note(
        f"For lack of total_params, {which} count as dense. If they have experts, add that column "
        "and fit again.",
        "rungs_taken_as_dense",
    )


def mix_stated(name: str | None, start: float, effect: tuple[float, float]) -> Note:
    text = f"{_mix(name, start)} is taken to change the loss by {_range(effect)}, as stated."
    return Note(text, "mix_stated")


def mix_learnt(name: str | None, start: float) -> Note:
    text = f"{_mix(name, start)} is taken to be the rungs' own, and is learnt from them."
    return Note(text, "mix_learnt")


def mix_from_prior(name: str | None, start: float, effect: tuple[float, float]) -> Note:
    return Note(
        f"{_mix(name, start)} is one that no rung makes, so it is taken to change the loss by "
        f"{_range(effect)}. A loss on the added data can fall far more. State a range with "
        f"{option('mix_effect')}, or add such rungs.",
        "mix_from_prior",
    )


def _mix(name: str | None, start: float) -> str:
    to = f" to {name!r}" if name else ""
    return f"The change of data mix{to} at {format_count(start)} tokens"


def rewarm_untested(rise: float) -> Note:
    text = f"The learning rate rises again, by {rise:.0%} of its peak, which no backtest covers."
    return Note(text, "rewarm_untested")


def _range(ends: tuple[float, float]) -> str:
    return f"{ends[0]:+.1%} to {ends[1]:+.1%}"


def _span(lowest: float, highest: float) -> str:
    return " to ".join(dict.fromkeys([format_count(lowest), format_count(highest)]))
