"""The first screen of a sign-off: five questions, their answers, and the largest risks."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from bayes_forecast.errors import option
from bayes_forecast.formatting import format_count, loss_text, probability_text, short_label
from bayes_forecast.intervals import Row, estimate_text, span
from bayes_forecast.notes import Finding, Note, counted

LOSS = "What loss will it reach?"
SCORES = "What benchmark scores?"
SIZE = "Are size and tokens well chosen?"
LEARNING_RATE = "Is the learning rate well chosen?"
TRUST = "Can the forecast be trusted?"
MOST_TASKS_SAID = 8
_NO_SCORES = ("no_scores", "no_metric", "unknown_metric")  # codes of a ladder that has none
_percent = "{:.1%}".format

RECIPE_RISK = Note(
    "The forecast is for the ladder's recipe, scaled up. It does not cover a change of data, "
    "architecture or evaluation that the plan leaves out.",
    "recipe_changes",
)
INSTABILITY_RISK = Note(
    "Small runs do not show instability at scale. The interval is for a run that does not diverge.",
    "instability",
)
SETTING_NOT_IN_FORECAST = Note(
    "The forecast is for a run tuned as well as the rungs. The sweep is not part of the ladder, so "
    "the cost that it gives for the planned rate and batch is not in the forecast.",
    "setting_not_in_forecast",
)
PREREGISTER = (
    "To preregister this forecast, publish the SHA-256 at the end of this page before launch, and "
    "keep that file: tracking judges the run against it."
)


class Reply(NamedTuple):
    """A question, its answer in a few words, and the reason or the interval."""

    question: str
    answer: str
    detail: str
    status: Literal["forecast", "good", "caution", "bad", "not_assessed"]

    def __str__(self) -> str:
        return f"{self.question} {self.answer} {self.detail}"


def title(run: str, plan: str, runs: int) -> str:
    who = "the hero" if run == "hero" else run
    among = f", the largest of {runs} runs" if runs > 1 else ""
    return f"Sign-off for {who}{among}: {plan}"


def not_assessed(question: str, reason: str) -> Reply:
    return Reply(question, "Not assessed.", reason, "not_assessed")


def why_skipped(part: str, refusal: str, code: str) -> Note:
    if part == "accuracy" and code in _NO_SCORES:
        text = f"The inputs hold no benchmark scores. Give them with {option('scores')}."
        return Note(text, "no_scores")
    return Note(refusal, code)


def no_sweep() -> Note:
    text = f"The forecast assumes a tuned one. To judge it, give a sweep with {option('sweep')}."
    return Note(text, "no_sweep")


def loss(final: Row, metric: str) -> Reply:
    answer = f"{loss_text(final['median'])}, with 90% probability {span(final)}."
    name = "loss" if metric == "loss" else short_label(metric)
    day = f", on {final['date'][:10]}" if final.get("date") else ""
    detail = f"That is the final {name}{day}. The 50% interval is {span(final, '50')}."
    return Reply(LOSS, answer, detail, "forecast")


def scores(tasks: Sequence[Row], mean: Row | None) -> Reply:
    lead = mean or tasks[0]
    what = f"on average over {len(tasks)} tasks" if mean else f"on {lead['task']}"
    interval = span(lead, style=_percent)
    answer = f"{_percent(lead['median'])} {what}, with 90% probability {interval}."
    if not mean:
        detail = f"The 50% interval is {span(lead, '50', style=_percent)}."
        return Reply(SCORES, answer, detail, "forecast")
    each = [
        f"{short_label(row['task'])} {estimate_text(row, style='{:.0%}'.format)}"
        for row in tasks[:MOST_TASKS_SAID]
    ]
    if len(tasks) > len(each):
        each.append(f"and {len(tasks) - len(each)} more")
    return Reply(SCORES, answer, f"{', '.join(each)}.", "forecast")


SERVING_TAKES_ALL = Reply(SIZE, "No.", "Serving this size would take the whole budget.", "bad")


def size_unknown(hero: Row) -> Reply:
    detail = (
        "Its rungs do not separate the effect of size from that of tokens. By the priors, the "
        f"planned size gives up {_lost(hero)} in loss against the best for this budget."
    )
    return Reply(SIZE, "This ladder cannot tell.", detail, "caution")


def size(hero: Row, best: Mapping[str, Row], within: float, counts_serving: bool) -> Reply:
    """`hero` is the planned size's row of the allocation, and `best` its optimum by quantity."""
    best_size = estimate_text(best["params"], style=format_count)
    best_tokens = format_count(best["total_tokens"]["median"])
    detail = (
        f"On this budget the best size is {best_size} parameters, on {best_tokens} tokens. "
        f"The planned size gives up {_lost(hero)} in loss."
    )
    chance = hero["probability_within"]
    if chance >= 0.5:
        answer = f"Yes: within {within:g} of the best loss, with probability "
        return Reply(SIZE, f"{answer}{probability_text(chance)}.", detail, "good")
    better = "larger" if best["params"]["median"] > hero["params"] else "smaller"
    if better == "larger" and not counts_serving:
        detail += f" That leaves out the cost of serving, which {option('served_tokens')} adds."
    if hero["lower_90"] > within:
        return Reply(SIZE, f"No: a {better} model would reach a lower loss.", detail, "bad")
    return Reply(SIZE, f"Perhaps not: a {better} model may reach a lower loss.", detail, "caution")


def _lost(hero: Row) -> str:
    return estimate_text(hero, style="{:.3f}".format)


def trust(problems: int, held_out: Sequence[Finding], doubts: Sequence[str]) -> Reply:
    """`held_out` has the test on the largest rung, or the reason why there is none."""
    detail = " ".join(finding.text for finding in held_out)
    if problems:
        answer = f"No: the checks found {counted(problems, 'problem')}, shown above."
        return Reply(TRUST, answer, detail, "bad")
    if doubts:
        return Reply(
            TRUST, "With care, though no check fails.", " ".join([*doubts, detail]), "caution"
        )
    if not held_out or held_out[0].level != "ok":
        answer = "With care: no check fails, but no held-out rung confirms it."
        return Reply(TRUST, answer, detail, "caution")
    return Reply(TRUST, "Yes, as far as the ladder can show: no check fails.", detail, "good")


def risk_of(finding: Finding) -> Note:
    return Note(finding.text, finding.code)


def risk_line(risk: str) -> str:
    return f"Risk: {risk}"


def extrapolation_risk(final: Row, variance_percent: Mapping[str, float]) -> Note:
    times = final["times_largest_rung"]
    multiple = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
    return Note(
        f"The hero has {multiple} times the compute of the largest rung, and "
        f"{variance_percent['unseen']:.0f}% of the forecast's variance comes from effects that no "
        "rung could show.",
        "extrapolation",
    )


def floor_risk(low: Row, high: Row) -> Note:
    return Note(
        f"The irreducible loss is uncertain. If it is {loss_text(low['floor'])} the hero ends at "
        f"{loss_text(low['median'])}, and if {loss_text(high['floor'])}, at "
        f"{loss_text(high['median'])}. The interval allows for both.",
        "floor_uncertain",
    )
