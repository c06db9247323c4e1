"""What `diagnose` and `prior` say, besides the findings of every forecast."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bayes_forecast.errors import option
from bayes_forecast.formatting import loss_text
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.sentences.checks import answer_text
from bayes_forecast.sentences.forecast import final_sentence

MOST_PARAMETERS = 12
READING_RESIDUALS = (
    "A pattern that all runs share around the law is no fault: the Gaussian process learns it, and "
    "carries it to the hero. After it, each run should keep near a level of its own."
)
SAMPLER_PLOTS = "The rank and energy plots are in ranks.png and energy.png."
SEE_PROBLEM = "See the problem above."


class Coverage(NamedTuple):
    """The shares of rows in their leave-one-out intervals, and the p-value of uniform LOO-PIT."""

    in_50: float
    in_90: float
    p_value: float

    def __str__(self) -> str:
        p_value = "< 0.001" if self.p_value < 0.001 else f"= {self.p_value:.2g}"
        return (
            f"Each predicted from all the others, {self.in_50:.0%} of the checkpoints lie in their "
            f"50% interval and {self.in_90:.0%} in their 90% one (LOO-PIT, p {p_value})."
        )


def verdict(problems: int, notes: int) -> str:
    if problems:
        return f"Do not rely on this fit yet: it has {counted(problems, 'problem')}."
    if notes:
        return f"No check finds a problem with this fit. It has {counted(notes, 'note')}."
    return "No check finds a problem with this fit."


def note_line(finding: Finding) -> str:
    return f"Note: {finding.text} {finding.remedy}".strip()


def of_variant(finding: Finding, variant: str) -> Finding:
    return replace(finding, text=f"{variant}: {finding.text}")


def heaviest_variant(name: str) -> Note:
    return Note(f"The ladder is judged by the heaviest variant, {name}.", "heaviest_variant")


def sampler_plot_title(model: str, kind: str) -> str:
    if kind == "rank":
        return f"Sampler of {model}: chains that agree stay near zero, with no dots"
    return f"Sampler of {model}: the two curves should be alike, and BFMI over 0.3"


def low_bfmi(bfmi: float, lowest: float) -> Finding:
    text = f"The sampler explores the tails poorly (energy BFMI {bfmi:.2f}, under {lowest})."
    return Finding("sampler", "problem", text, "Narrow the widest priors.", code="low_bfmi")


def low_tail_ess(ess: float, fewest: int) -> Finding:
    text = (
        f"The intervals' ends rest on few draws (tail effective sample size {ess:.0f}, under "
        f"{fewest})."
    )
    remedy = f"Fit again with more {option('draws')}."
    return Finding("sampler", "note", text, remedy, code="low_tail_ess")


def exponent_uninformed(widths: Mapping[str, float]) -> Finding:
    text = f"The ladder did not inform {' or '.join(widths)}: the fit keeps the prior's range."
    remedy = f"Add rungs over a wider range of scales, or state what you know: {option('priors')}."
    code = "exponent_uninformed"
    return Finding("identification", "note", text, remedy, code=code, values=widths)


def exponents_informed(widths: Mapping[str, float], together: bool) -> Finding:
    what = "the exponents' common level" if together else "every exponent"
    kept = ", ".join(f"{name} keeps {width:.0%}" for name, width in widths.items())
    text = f"The ladder informed {what}: of the prior's width, {kept}."
    return Finding("identification", "ok", text, code="exponents_informed")


def loo_pit_uniform(coverage: Coverage) -> Finding:
    return Finding("fit", "ok", str(coverage), code="loo_pit_uniform", values=coverage._asdict())


def loo_pit_wide(coverage: Coverage) -> Finding:
    text = (
        f"{coverage} ArviZ flags that, as the rungs are smoother than the model allows. The priors "
        "keep its errors that large on purpose: smooth rungs do not show that the law holds beyond."
    )
    return Finding("fit", "ok", text, code="loo_pit_wide", values=coverage._asdict())


def loo_pit_misfit(coverage: Coverage) -> Finding:
    text = f"{coverage} ArviZ flags that: some checkpoints are farther off than the model allows."
    remedy = (
        "Find them by their loo_pit among the residuals. Early ones matter little to a final loss, "
        "which the held-out scale tests."
    )
    return Finding("fit", "note", text, remedy, code="loo_pit_misfit", values=coverage._asdict())


def prior_informative(both: Sequence[str], prior_alone: Sequence[str]) -> Finding:
    """The parameters that are sensitive to prior and likelihood, and those to the prior alone."""
    flags = []
    if both:
        flags.append(f'{listed(both, MOST_PARAMETERS)} as "prior-data conflict"')
    if prior_alone:
        flags.append(f'{listed(prior_alone, MOST_PARAMETERS)} as "strong prior"')
    text = (
        f"ArviZ's power-scaling flags {', and '.join(flags)}. It flags any informative prior, and "
        "these are so by design, as they carry what other ladders showed. So the verdict goes by "
        "what they do to the final loss, and by whether a posterior lies outside its prior."
    )
    values = dict.fromkeys(both, "conflict") | dict.fromkeys(prior_alone, "strong prior")
    return Finding("sensitivity", "ok", text, code="prior_informative", values=values)


def floor_pinned() -> Finding:
    text = "The floor is pinned or absent, so the interval holds no uncertainty about it."
    remedy = "Fit with a free floor to see how much that hides."
    return Finding("sensitivity", "note", text, remedy, code="floor_pinned")


def floor_matters_little(low: Row, high: Row) -> Finding:
    return Finding("sensitivity", "ok", _floors(low, high), code="floor_matters_little")


def floor_matters(low: Row, high: Row) -> Finding:
    remedy = f"A larger rung narrows the floor; if you know it, give {option('floor')}."
    return Finding("sensitivity", "note", _floors(low, high), remedy, code="floor_matters")


def _floors(low: Row, high: Row) -> str:
    return (
        f"A floor of {loss_text(low['floor'])} gives a final loss of {loss_text(low['median'])}, "
        f"and one of {loss_text(high['floor'])} gives {loss_text(high['median'])}; the interval "
        "allows for both."
    )


def prior_sensitivity_unknown(pareto_k: float | None) -> Finding:
    cause = "their own priors are not known" if pareto_k is None else f"Pareto k {pareto_k:.2f}"
    text = f"The draws cannot show what other priors would give ({cause})."
    remedy = f"Fit again with wider {option('priors')}, and compare the forecasts."
    return Finding("sensitivity", "note", text, remedy, code="prior_sensitivity_unknown")


def priors_matter_little(weak: Row, strong: Row) -> Finding:
    return Finding("sensitivity", "ok", _strengths(weak, strong), code="priors_matter_little")


def priors_matter(weak: Row, strong: Row) -> Finding:
    text = f"The forecast leans on the priors. {_strengths(weak, strong)}"
    remedy = "Check that they suit your runs with a prior predictive check, or add a larger rung."
    return Finding("sensitivity", "note", text, remedy, code="priors_matter")


def _strengths(weak: Row, strong: Row) -> str:
    return (
        f"Priors a fifth weaker give a final loss of {answer_text(weak)}, and a quarter stronger "
        f"{answer_text(strong)}."
    )


def variance_split(percent: Mapping[str, float]) -> Finding:
    text = (
        f"Of the final loss's variance, {percent['parameters']:.0f}% comes from the parameters, "
        f"{percent['law']:.0f}% from the law's error (model discrepancy), {percent['noise']:.0f}% "
        f"from noise in the run, and {percent['unseen']:.0f}% from what no rung could show."
    )
    return Finding("sensitivity", "ok", text, code="variance_split", values=percent)


def prior_headline(finals: Sequence[Row], metric: str) -> list[str]:
    lines = [final_sentence(row, metric) for row in finals]
    return ["By the priors alone, before any fit:", *lines]


def priors_scaled() -> Note:
    text = "The priors are relative to the ladder's lowest and typical loss, and to its noise."
    return Note(text, "priors_scaled")


def left_out_of_prior(runs: Sequence[str]) -> Note:
    text = f"Left out as a fit would, being copies or contradicted by the others: {listed(runs)}."
    return Note(text, "off_trend")


def priors_rule_out(outside: float) -> Finding:
    text = (
        f"The priors all but rule out this ladder: {outside:.0%} of its checkpoints lie outside "
        "their 99% range."
    )
    remedy = f"Check the ladder's units, or give wider {option('priors')}."
    return Finding("priors", "problem", text, remedy, code="priors_rule_out")


def priors_allow(outside: float) -> Finding:
    text = (
        f"The priors allow this ladder: {1 - outside:.0%} of its checkpoints lie inside their 99% "
        "range."
    )
    return Finding("priors", "ok", text, code="priors_allow")


def prior_draws_dropped(dropped: int, draws: int) -> Finding:
    text = f"{dropped} of {draws} draws gave no positive, finite loss, and are left out."
    remedy = "Narrow the priors of the terms that can be negative."
    return Finding("priors", "note", text, remedy, code="prior_draws_dropped")
