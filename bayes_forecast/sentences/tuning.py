"""What is said of a sweep, and of a hero's learning rate and batch size."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, probability_text
from bayes_forecast.intervals import Row, span
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.sentences.signoff import LEARNING_RATE, Reply

SETTING_NAMES = {"peak_lr": "peak learning rate", "batch_tokens": "batch size"}
# Of the notes on a hero's setting, those that a forecast shows as warnings.
SETTING_WARNINGS = ("may_diverge", "setting_not_counted", "cost_unreliable")
RISKY = 0.2  # judgement: the chance of divergence from which a planned setting gets a warning
WELL_CHOSEN = 0.5  # judgement: percent of the loss above the recommended setting's
READING_THE_BOWLS = (
    "A band runs from the smallest scale through the largest to the hero, so scales with other "
    "tokens per parameter lie off it. Each bowl shows one scale's runs, at its best batch where "
    "that was swept. Diverged runs are drawn along the top."
)


def value_text(value: float) -> str:
    """A rate or a batch, as in 0.0021, 3.1e-05 or 524K."""
    return format_count(value) if value >= 10 else f"{value:.2g}"


def percent_text(value: float) -> str:
    return f"{value:.2f}%" if value < 1 else f"{value:.1f}%"


def scale_text(scale: Row) -> str:
    size = format_count(scale["params"])
    return f"{size} parameters on {format_count(scale['total_tokens'])} tokens"


def setting_text(setting: Row) -> str:
    parts = []
    if (setting["peak_lr"] or 0) > 0:
        parts.append(f"a peak learning rate of {value_text(setting['peak_lr'])}")
    if (setting["batch_tokens"] or 0) > 0:
        parts.append(f"a batch of {value_text(setting['batch_tokens'])} tokens")
    return " and ".join(parts)


def _cost_text(cost: Row) -> str:
    return f"{percent_text(cost['median'])} ({span(cost, style=percent_text)})"


def title(run: str, plan: Row, setting: Row, runs: int) -> str:
    who = scale_text(plan) if runs == 1 else f"{run}, the largest of {runs} runs"
    return f"For {who}: {setting_text(setting)}"


def best_ranges(best: Mapping[str, Row], *, is_batch_fixed: bool) -> str:
    rate = "the best rate for that batch" if is_batch_fixed else "the best rate"
    text = f"With 90% probability {rate} is {span(best['peak_lr'], style=value_text)}"
    if "batch_tokens" in best:
        text += f", and the best batch {span(best['batch_tokens'], style=value_text)} tokens"
    return f"{text}."


def recommendation(run: str, plan: Row, setting: Row, best: Mapping[str, Row]) -> str:
    who = "the hero" if run == "hero" else run
    ranges = best_ranges(best, is_batch_fixed=plan["batch_tokens"] == setting["batch_tokens"])
    return f"Train {who} ({scale_text(plan)}) with {setting_text(setting)}. {ranges}"


def planned(cost: Row) -> str:
    text = f"As planned, with {setting_text(cost)}, the loss is {_cost_text(cost)} above the best"
    if cost["peak_lr"] is None:
        return f"{text} batch's."
    risk = probability_text(cost["probability_diverges"])
    return f"{text} setting's if the run is stable. Its risk of divergence is {risk}."


def learning_rate_reply(costs: Mapping[str, Row], best: Mapping[str, Row]) -> Reply:
    """For a sign-off. `costs` has the recommended setting, and the planned one if there is one."""
    recommended = costs["recommended"]
    own = costs.get("planned")
    advice = f"The sweep recommends {setting_text(recommended)}."
    if own is None or own["peak_lr"] is None:
        is_batch_fixed = own is not None
        detail = f"{advice} {best_ranges(best, is_batch_fixed=is_batch_fixed)}"
        if own:
            detail += f" {planned(own)}"
        return Reply(LEARNING_RATE, "The plan states none.", detail, "forecast")
    detail = f"{planned(own)} {advice}"
    if own["probability_diverges"] >= RISKY:
        return Reply(LEARNING_RATE, "No: the run may diverge.", detail, "bad")
    if own["lower_90"] > recommended["median"] + WELL_CHOSEN:
        return Reply(LEARNING_RATE, "No: another rate would reach a lower loss.", detail, "bad")
    if own["median"] > recommended["median"] + WELL_CHOSEN:
        answer = "Perhaps not: another rate may reach a lower loss."
        return Reply(LEARNING_RATE, answer, detail, "caution")
    return Reply(LEARNING_RATE, "Yes, as far as the sweep can tell.", detail, "good")


def setting_counted(cost: Row) -> Note:
    return Note(
        f"By the sweep, {setting_text(cost)} would end {_cost_text(cost)} above a tuned run. The "
        "forecast counts that; `tune` gives the best setting.",
        "setting_counted",
    )


def may_diverge(cost: Row) -> Note:
    risk = probability_text(cost["probability_diverges"])
    return Note(
        f"With {setting_text(cost)}, the risk of divergence is {risk}. The loss given here is for "
        "a run that does not diverge.",
        "may_diverge",
    )


def setting_not_counted(refusal: str) -> Note:
    text = f"The forecast is for a tuned hero, whatever its own rate and batch. {refusal}"
    return Note(text, "setting_not_counted")


def cost_unreliable(causes: Sequence[str]) -> Note:
    text = f"The cost of the hero's setting is rough. In the sweep's fit, {'; '.join(causes)}."
    return Note(text, "cost_unreliable")


def unbracketed(first: Row, scales: int, total: int) -> Note:
    """`first` is the run to add at the largest of the `scales` that miss their optimum."""
    others = f" In all, {scales} of its {total} scales lack a bracket." if scales > 1 else ""
    return Note(
        f"The sweep does not bracket its optimum at {scale_text(first)}: no run there beats the "
        f"{first['edge']} {SETTING_NAMES[first['setting']]} that was tried. Add one with "
        f"{setting_text(first)}.{others}",
        "unbracketed",
    )


def exponents_from_priors(directions: Sequence[str]) -> Note:
    what = " and ".join(directions)
    return Note(
        f"The sweep has one {what}, so how the optimum moves with {what} comes from the priors. "
        f"A sweep at another {what} would narrow the answer.",
        "exponents_from_priors",
    )


def against_prior(name: str, median: float, prior: str) -> Finding:
    return Finding(
        "priors",
        "note",
        f"The sweep puts {name} at {median:.2f}, far outside its prior of {prior}.",
        f"Check the runs, or widen that prior with {option('priors')}.",
        code="priors_overrule",
        values={name: median},
    )


def parametrisation(*, mup: bool) -> Note:
    if mup:
        return Note("The rates are μP base rates, which change little with size.", "mup")
    text = f"The rates are not μP base rates. If they are, give {option('mup', True)}."
    return Note(text, "not_mup")


def batch_unstated(*, is_given: bool) -> Note:
    unused = ", and the hero's own changes nothing" if is_given else ""
    return Note(
        f"The sweep states no batch_tokens, so the rate is for a batch like its runs'{unused}.",
        "batch_unstated",
    )


def batch_not_swept(batch: float, *, is_given: bool) -> Note:
    text = "The sweep does not vary the batch at any scale, so it cannot tell the best one."
    if not is_given:
        text += (
            f" The rate is for its largest scale's {value_text(batch)} tokens; give another with "
            f"{option('batch_tokens')}."
        )
    return Note(text, "batch_not_swept")


def diverged_runs(count: int, total: int, blank: Sequence[str], factor: float) -> Note:
    text = (
        f"Of {counted(total, 'run')}, {count:,} count as diverged: their loss is not finite, or "
        f"over {factor - 1:.0%} above that of a lower rate."
    )
    if blank:
        text += (
            f" The loss of {listed(blank)} is blank; if a run only crashed or is still going, "
            f"leave it out with {option('exclude')}."
        )
    return Note(text, "diverged_runs")


def outcome_unknown(runs: Sequence[str]) -> Note:
    return Note(
        f"Left out {counted(len(runs), 'run')} that stopped early without diverging, or that have "
        f"no loss and nothing to be compared with: {listed(runs)}.",
        "outcome_unknown",
    )


def other_settings(names: Sequence[str]) -> Note:
    return Note(
        f"The sweep also varies {listed(names)}. At each rate and batch the best of those is used, "
        "so the answer is for a hero that is tuned in them too.",
        "other_settings",
    )


def scales_left_out(kept: int, total: int) -> Note:
    return Note(f"Of {total:,} scales, the {kept} largest swept ones are used.", "scales_left_out")


def bowls_shown(shown: int, total: int) -> str:
    return READING_THE_BOWLS + (f" Of {total} scales, {shown} are shown." if shown < total else "")


def provenance(seed: int, version: str) -> str:
    return f"Seed {seed}, fitted {datetime.now(UTC):%Y-%m-%d} with bayes-forecast {version}."
