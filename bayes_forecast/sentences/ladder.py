"""Which runs of a ladder a fit uses, and what it had to assume about them."""

from collections.abc import Mapping, Sequence

from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Note, counted, listed

MOST_WINNERS = 8


def rungs_chosen(column: str, value: str, kept: int, total: int) -> Note:
    text = f"The hero's {column} is {value!r}, so only those rungs are used: {kept:,} of {total:,}."
    return Note(text, "rungs_chosen")


def best_of_sweep(winners: Mapping[str, Mapping[str, float]], swept: int) -> Note:
    """`winners` has the settings that each kept run won with, the largest run first."""
    settings = {run: _settings_text(own) for run, own in winners.items()}
    if len(set(settings.values())) > 1:
        named = [f"{run} ({text})" if text else run for run, text in settings.items()]
        names = listed(named, MOST_WINNERS)
    else:
        names = listed(settings, MOST_WINNERS)
        shared = next(iter(settings.values()))
        names = f"{names} ({shared})" if shared else names
    return Note(
        f"Of a sweep of {counted(swept, 'run')}, the best of each size and length are used: "
        f"{names}. The forecast is for a hero that is tuned as well.",
        "best_of_sweep",
    )


def _settings_text(settings: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_count(value)}" for name, value in settings.items())


def no_sweep() -> Note:
    text = "No two runs of one size and length differ in their settings, so all are kept."
    return Note(text, "no_sweep")


def copies_left_out(originals: Mapping[str, str]) -> Note:
    """`originals` has, for each run that is left out, the run that stands for it."""
    kept = listed(dict.fromkeys(originals.values()))
    return Note(
        f"Runs with one plan and all but the same losses count once. Of those, the fit uses {kept} "
        f"and leaves out {counted(len(originals), 'other')}.",
        "copies_left_out",
    )


def rungs_merged(total: int, fitted: int, alone: int) -> Note:
    return Note(
        f"Of the ladder's {total:,} runs, neighbours are averaged into {fitted:,}; the {alone} "
        "largest stand alone.",
        "rungs_merged",
    )


def checkpoints_thinned(used: int, total: int) -> Note:
    return Note(
        f"The fit uses {used:,} of the ladder's {total:,} checkpoints, spread along each run, "
        "since neighbours repeat each other.",
        "checkpoints_thinned",
    )


def warmup_assumed(share: float) -> Note:
    return Note(f"Where no warm-up is given, it is {share:.0%} of the run.", "warmup_assumed")


def unfinished(reached: Mapping[str, float]) -> Note:
    runs = listed(f"{run} ({share:.0%})" for run, share in reached.items())
    return Note(f"Unfinished runs are used as far as they got: {runs}.", "unfinished")


def schedule_assumed(
    schedule: str, runs: Sequence[str] | None, settings: Sequence[tuple[str, str, float]]
) -> Note:
    """`runs` lack a schedule (None for all); `settings` are a schedule, a column and its value."""
    parts = [f"the {column} of {owner} is taken as {value:g}" for owner, column, value in settings]
    if runs is None:
        parts.insert(0, f"the rungs' schedule is taken as {schedule}")
    elif runs:
        parts.insert(0, f"the schedule of {listed(runs)} is taken as {schedule}")
    return Note(f"Where the ladder does not say, {'; '.join(parts)}.", "rung_schedule_assumed")


def flops_unused() -> Note:
    text = "Only some rungs have total_flops, so all are measured by params and tokens."
    return Note(text, "flops_unused")


def compute_only() -> Note:
    return Note("Some rungs have compute alone, so all are measured by compute.", "compute_only")


def floor_given(ends: Sequence[float]) -> Note:
    floor = " to ".join(f"{end:g}" for end in ends)
    return Note(f"The floor is set to {floor}.", "floor_given")


def prior_given(name: str, prior: str) -> Note:
    return Note(f"The prior for {name} is set to {prior}.", "prior_given")
