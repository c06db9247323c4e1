"""What a fit and a forecast say about themselves."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note

FEWEST_EPOCHS_SAID = 1.01  # a judgement: less is one pass over the data, rounded up to a batch


def final_sentence(row: Row, metric: str, plan: str = "") -> str:
    """A run's final loss, with its plan in words if that is given."""
    who = "The hero" if row["run"] == "hero" else row["run"]
    if plan:
        who += f" ({plan})"
    return (
        f"{who} should end with {metric} {loss_text(row['median'])}, and with 90% probability "
        f"between {loss_text(row['lower_90'])} and {loss_text(row['upper_90'])}."
    )


def plan_text(plan: Mapping) -> str:
    """What a run is, as in "22.8B active of 535B parameters, 18T tokens, linear schedule"."""
    size = _count(plan["params"])
    total_size = _count(plan["total_params"])
    tokens = _count(plan["total_tokens"])
    parts = []
    if size and total_size not in ("", size):
        parts.append(f"{size} active of {total_size} parameters")
    elif size:
        parts.append(f"{size} parameters")
    if tokens:
        parts.append(f"{tokens} tokens")
    if not (size and tokens):
        parts.append(f"{_count(plan['total_flops'])} FLOPs")

    epochs = plan.get("epochs") or 1
    if tokens and pd.notna(plan.get("unique_tokens")):
        epochs = plan["total_tokens"] / plan["unique_tokens"]
    if epochs > FEWEST_EPOCHS_SAID:
        parts.append(f"{epochs:.3g} epochs")

    if plan.get("phases"):
        parts.append("in phases")
    elif plan["schedule"] not in ("", "other"):
        parts.append(f"{plan['schedule']} schedule")
    return ", ".join(parts)


def _count(value: float) -> str:
    return format_count(value) if pd.notna(value) else ""


def stand_in_note(reach: int) -> Note:
    return Note(
        f"No hero is planned, so one with {reach} times the largest rung's compute stands in. Give "
        f"{option('hero')}, or {option('params')} and {option('total_tokens')}, for your own.",
        "stand_in_hero",
    )


def excluded_note(names: Sequence[str]) -> Note:
    return Note(f"Excluded on request: {', '.join(names)}.", "excluded")


def handed_in_finding() -> Finding:
    text = (
        "The draws were sampled outside bayes-forecast. "
        "Checks that involve the priors take the variant's."
    )
    return Finding("sampler", "note", text, code="handed_in")


def sampler_problem(causes: Sequence[str]) -> Finding:
    text = f"The sampler cannot be trusted: {'; '.join(causes)}."
    return Finding("sampler", "problem", text, code="sampler_failed")


def refit_finding(law_changed: bool, date: str, issued: Row | None, today: Row | None) -> Finding:
    """That a saved fit was fitted again. `issued` and `today` summarise one issued checkpoint."""
    if law_changed:
        cause = "This fit's law no longer gives the numbers that it gave when it was saved"
    else:
        cause = "This fit was saved by another version of the model"
    text = f"{cause}, so its ladder was fitted again, with any priors that you had set."
    values = {}
    if issued and today:
        who = "the hero" if issued["run"] == "hero" else issued["run"]
        place = "the end" if issued["progress"] >= 1 else f"{issued['progress']:.0%}"
        text += (
            f" The forecast issued on {date[:10]} for {place} of {who} is {_interval(issued)}; "
            f"the new fit gives {_interval(today)} for the same plan."
        )
        values["run"] = issued["run"]
        for name in ("median", "lower_90", "upper_90"):
            values[f"issued_{name}"] = issued[name]
            values[name] = today[name]
    if law_changed:
        remedy = "Register the law as it was, or forecast from the ladder again."
        return Finding("fit", "problem", text, remedy, code="forecast_moved", values=values)
    return Finding("fit", "note", text, code="refitted", values=values)


def _interval(row: Row) -> str:
    low = loss_text(row["lower_90"])
    high = loss_text(row["upper_90"])
    return f"{loss_text(row['median'])} (90%: {low} to {high})"


def older_format_finding(date: str, has_every_end: bool) -> Finding:
    text = (
        f"This is the forecast as issued on {date[:10]}. "
        "Its file is of an older format, which kept neither the checks nor the cooled_ columns."
    )
    if not has_every_end:
        text += " Nor did it keep the final loss, which comes from a new fit of the ladder."
    remedy = "`diagnose` checks the ladder, and a what-if gives those columns from a new fit."
    return Finding("fit", "note", text, remedy, code="older_format")
