"""What is assumed of a hero whose plan leaves something out."""

from collections.abc import Mapping

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Note

_PLACED = {
    "phases": "The phases keep their shares of the run.",
    "warmup_tokens": "The warm-up keeps its share of the run.",
    "phase_start_tokens": "The change of data mix keeps its share of the run.",
    "checkpoints": "The checkpoints stay at the same shares of the run.",
}

PHASES_REPLACED = Note(
    "The schedule replaces the plan's phases, with any data mix in them.", "phases_replaced"
)
SPARSITY_KEPT = Note("The hero keeps its ratio of total to active parameters.", "sparsity_assumed")
COMPUTE_ONLY = Note(
    "The ladder has compute alone, so the hero is taken to split it as the rungs do.",
    "compute_only",
)
FLOPS_UNUSED = Note(
    "The ladder goes by params and tokens, so the hero's total_flops is not used.", "flops_unused"
)
LOGGED_RATE = Note(
    "The hero's learning rate is a logged one, stretched over its length.", "logged_rate"
)


def stretched(what: str) -> Note:
    return Note(_PLACED[what], "plan_stretched")


def kept(settings: Mapping[str, float | str]) -> Note:
    parts = []
    for name, value in settings.items():
        parts.append(f"{name} {value if isinstance(value, str) else format_count(value)}")
    return Note(f"Kept from the earlier plan: {', '.join(parts)}.", "plan_kept")


def tokens_bought(tokens: float) -> Note:
    text = f"The size stays, so that compute buys {format_count(tokens)} tokens."
    return Note(text, "scale_assumed")


def scale_assumed(params: float, tokens: float) -> Note:
    size = f"{format_count(params)} parameters and {format_count(tokens)} tokens"
    return Note(f"The hero is taken to have {size}.", "scale_assumed")


def ratio_assumed(ratio: float) -> Note:
    return Note(f"The hero keeps the ladder's {ratio:.0f} tokens per parameter.", "ratio_assumed")


def flops_as_6nd(flops: float) -> Note:
    text = f"Compute is taken as 6ND, {flops:.3g} FLOPs; count it as the ladder does."
    return Note(text, "flops_assumed")


def flops_as_ladder(ratio: float, flops: float) -> Note:
    return Note(
        "The ladder counts its own FLOPs. Its ratio to 6ND, carried to the hero's size, is "
        f"{ratio:.3f}, which gives {flops:.3g} FLOPs.",
        "flops_assumed",
    )


def mix_assumed(share: float) -> Note:
    return Note(
        f"Every rung changes its data mix, so the hero is taken to, at {share:.0%} like the "
        f"largest. Give {option('phase_start_tokens')} if it differs.",
        "mix_assumed",
    )


def fresh_data_assumed() -> Note:
    text = f"The hero is taken to repeat no data. Give {option('unique_tokens')} if it does."
    return Note(text, "fresh_data_assumed")


def sparsity_assumed(ratio: float) -> Note:
    like = f"as sparse as the largest rung, with {ratio:.3g} times its active parameters"
    return Note(
        f"The hero is taken to be {'dense' if ratio == 1 else like}. "
        f"Give {option('total_params')} if not.",
        "sparsity_assumed",
    )


def phases_followed(rung: str) -> Note:
    return Note(f"The hero follows the phases of {rung}, at the same shares.", "schedule_assumed")


def schedule_followed(taken: Mapping[str, float | str]) -> Note:
    """`taken` has plan columns, `warmup` as a share, and `logged_by` with a rung's name."""
    forms = {
        "warmup": "{:.1%} warm-up",
        "schedule": "a {} schedule",
        "logged_by": "the learning rate that {} logged",
    }
    parts = [forms.get(name, name + " {:g}").format(value) for name, value in taken.items()]
    return Note(f"The hero follows the ladder in having {', '.join(parts)}.", "schedule_assumed")


def setting_assumed(name: str, value: float) -> Note:
    text = f"No {name} is given for the hero, so it is taken as {value:g}."
    return Note(text, "setting_assumed")


def schedule_unknown(assumed: str) -> Note:
    text = f"The hero's schedule is unknown, so it is taken as {assumed}."
    return Note(text, "schedule_unknown")


def checkpoints_assumed(share: float) -> Note:
    text = f"No checkpoints are given, so there is one at every {share:.0%} of the run."
    return Note(text, "checkpoints_assumed")
