"""The findings that go with every forecast."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from bayes_forecast.errors import option
from bayes_forecast.formatting import loss_text
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, counted, listed

LARGE_FACTOR = 1.3  # beyond this, a miss reads better as a factor than in percent
HINTS = {
    "perplexity": "Its loss looks like a perplexity.",
    "bits": "Its loss looks like one on another scale: bits in place of nats, or the reverse.",
    "devices": "Its loss looks like one on another scale, as from a sum or a mean over devices.",
    "other_scale": "Its loss may be on another scale, as from another tokenizer or evaluation set.",
    "ratio": "It alone has other tokens per parameter, so check its counts.",
    "counts": "Its size, data or evaluation may differ from theirs.",
    "too_small": "No rung is smaller, so it may be too small for the law to hold.",
    "training": "It may have diverged, or be badly tuned.",
}
MISFITS = {
    "trend": "the loss does not fall with scale as the fit says",
    "last_losses": "the rungs' last losses stray too far from the law",
    "shape": "the curves do not have the fitted shape",
    "coverage": "too few checkpoints lie in their 90% interval",
}
PARAMETER_WORDS = {
    "floor_share": "irreducible loss",
    "amplitude": "reducible loss",
    "size_share": "weight on size against data",
    "alpha": "size exponent",
    "beta": "data exponent",
    "gamma": "compute exponent",
    "coupling": "interaction of size and data",
    "anneal_gain": "gain from decaying the learning rate",
    "law_scale": "departure from the scaling law",
    "run_scale": "scatter between runs",
}
_OTHER_LENGTH = "add a rung of an existing size with a very different length"
ON_ONE_LINE = {
    "compute": ("The ladder has only compute", "give each rung's params and total_tokens"),
    "ratio": ("All rungs have about the same tokens per parameter", _OTHER_LENGTH),
    "length": ("All rungs have about the same length", _OTHER_LENGTH),
    "size": ("All rungs have about the same size", "add a rung of another size"),
    "line": ("The rungs' size and length grow together", _OTHER_LENGTH),
}
_CHECK_THE_LARGEST = "Check that the largest scale was trained and evaluated like the rest."


class Place(NamedTuple):
    """A checkpoint of a rung."""

    run: str
    progress: float

    def __str__(self) -> str:
        return f"{self.run} at {self.progress:.0%}"


class HeldOut(NamedTuple):
    """The held-out rungs' last rows, the worst first, and their median miss and normal score."""

    ends: Sequence[Row]
    miss: float
    sigmas: float

    def __str__(self) -> str:
        how = _percent_off(1 + self.miss)
        if len(self.ends) == 1:
            end = self.ends[0]
            return (
                f"From the smaller rungs alone, {end['run']} is forecast at {answer_text(end)}. It "
                f"reached {loss_text(end['loss'])}, {how} that."
            )
        outside = [end["run"] for end in self.ends if not end["inside"]]
        named = f" (outside: {listed(outside, 3)})" if outside else ""
        return (
            f"The {len(self.ends):,} largest rungs typically ended {how} their forecast from the "
            f"smaller ones, with {len(self.ends) - len(outside)} inside the 90% interval{named}."
        )

    @property
    def values(self) -> dict[str, float]:
        return {"miss_percent": 100 * self.miss, "sigmas": self.sigmas}


def answer_text(row: Row) -> str:
    low = loss_text(row["lower_90"])
    high = loss_text(row["upper_90"])
    return f"{loss_text(row['median'])} (90%: {low} to {high})"


def _level(is_problem: bool) -> Literal["problem", "note"]:
    return "problem" if is_problem else "note"


def _percent_off(factor: float) -> str:
    if abs(factor - 1) < 0.001:
        return "within 0.1% of"
    return f"{abs(factor - 1):.1%} {'above' if factor > 1 else 'below'}"


def _factor_text(factor: float) -> str:
    if 1 / LARGE_FACTOR < factor < LARGE_FACTOR:
        return _percent_off(factor)
    return f"at {factor:.3g} times"


def _exclude(places: Sequence[Place]) -> str:
    runs = list(dict.fromkeys(place.run for place in places))
    return f"leave the run out with {option('exclude', runs)}"


def on_trend() -> Finding:
    return Finding("rungs", "ok", "No rung is contradicted by the others.", code="on_trend")


def too_few_rungs() -> Finding:
    text = "Two rungs cannot be checked against each other."
    return Finding("rungs", "note", text, "Add a third.", code="too_few_rungs")


def off_trend(factors: Mapping[str, float], cause: str, hint: str, is_problem: bool) -> Finding:
    """`factors` has each left-out rung's last loss over its forecast, the worst first."""
    (run, factor), *others = factors.items()
    text = (
        f"{run} is left out of the fit: it ends {_factor_text(factor)} what the other rungs "
        f"predict. {HINTS[hint]}"
    )
    if others:
        named = [f"{name} ({each - 1:+.1%})" for name, each in others]
        text += f" Also left out: {listed(named)}."
    remedy = "Correct it; or if it is right, give it a 1 in a column named trusted."
    values: dict[str, float | str] = {"rung": run, "factor": factor, "cause": cause}
    return Finding("rungs", _level(is_problem), text, remedy, code="off_trend", values=values)


def diverged(places: Sequence[Place], is_problem: bool) -> Finding:
    text = f"Diverged: {listed(places)}. Only the checkpoints before that are used."
    remedy = f"If the trouble began earlier, {_exclude(places)}."
    values = {"rung": places[0].run}
    return Finding("spikes", _level(is_problem), text, remedy, code="diverged", values=values)


def spike_at_end(places: Sequence[Place], is_problem: bool) -> Finding:
    runs = listed(place.run for place in places)
    text = f"A spike on the last checkpoint of {runs} is left out; nothing shows a recovery."
    remedy = f"Evaluate it again and correct the row, or {_exclude(places)}."
    values = {"rung": places[0].run}
    return Finding("spikes", _level(is_problem), text, remedy, code="spike_at_end", values=values)


def spike_passed(places: Sequence[Place]) -> Finding:
    text = f"Spikes that passed are left out of the fit: {listed(places)}."
    return Finding("spikes", "note", text, code="spike_passed", values={"rung": places[0].run})


def too_few_scales() -> Finding:
    text = "The ladder has too few scales to test the forecast on its largest."
    return Finding("held_out", "note", text, "Add a rung of another size.", code="too_few_scales")


def held_out_hit(test: HeldOut) -> Finding:
    return Finding("held_out", "ok", str(test), code="held_out_hit", values=test.values)


def held_out_near_miss(test: HeldOut) -> Finding:
    code = "held_out_near_miss"
    return Finding("held_out", "note", str(test), _CHECK_THE_LARGEST, code=code, values=test.values)


def held_out_miss(test: HeldOut) -> Finding:
    text = f"{test} That is a clear miss, and the hero lies farther out."
    code = "held_out_miss"
    return Finding("held_out", "problem", text, _CHECK_THE_LARGEST, code=code, values=test.values)


def with_answer(finding: Finding, final: Row) -> Finding:
    """Add the hero's final loss without the rungs that the finding names."""
    text = finding.text
    # A rung that is off trend is not in the forecast itself either.
    if finding.code == "held_out_miss":
        who = "the hero" if final["run"] == "hero" else final["run"]
        text += f" Without the largest scale, {who} ends at {answer_text(final)}."
    return replace(finding, text=text, values={**finding.values, **final})


def as_symptom(finding: Finding) -> Finding:
    return replace(finding, level="note", remedy="See the problem first.")


def priors_overrule(own: Row, forecast: float) -> Finding:
    text = (
        f"The priors overrule this ladder: under wide ones it gives {answer_text(own)}, "
        f"{_percent_off(own['median'] / forecast)} the forecast."
    )
    remedy = (
        "The bend of small rungs often misleads. If you trust yours, state the floor with "
        f"{option('floor')} or widen {option('priors')}; a larger rung would settle it."
    )
    return Finding("priors", "note", text, remedy, code="priors_overrule", values=own)


def errors_correlated() -> Finding:
    text = (
        "Neighbouring checkpoints miss the law together, and this model takes them as independent, "
        "so its intervals are too narrow."
    )
    remedy = "Use the default model, or another with correlated errors."
    return Finding("fit", "problem", text, remedy, code="errors_correlated")


def predictive_misfit(sigmas: Mapping[str, float], is_problem: bool) -> Finding:
    misfits = "; ".join(MISFITS[name] for name in sigmas)
    text = f"The ladder is unlike those that the fit simulates: {misfits}."
    remedy = "Check each run's losses and counts, exclude failed runs, or compare other variants."
    return Finding("fit", _level(is_problem), text, remedy, code="predictive_misfit", values=sigmas)


def predictive_ok() -> Finding:
    text = "The ladder looks like those that the fit simulates (posterior predictive check)."
    return Finding("fit", "ok", text, code="predictive_ok")


def prior_conflict(shifts: Mapping[str, float], is_scatter: bool, is_problem: bool) -> Finding:
    """`shifts` are in the prior's standard deviations, the largest first."""
    parts = [
        f"a much {'higher' if shift > 0 else 'lower'} {_parameter_text(name)}"
        for name, shift in shifts.items()
    ]
    text = f"The ladder is unlike those that the priors expect: it needs {listed(parts)}."
    if is_scatter:
        text += " Its runs stray from the law far more than is usual."
    remedy = "Check the rungs' losses and counts. `diagnose` shows each prior beside the fit."
    return Finding("priors", _level(is_problem), text, remedy, code="prior_conflict", values=shifts)


def _parameter_text(name: str) -> str:
    return f"{PARAMETER_WORDS[name]} ({name})" if name in PARAMETER_WORDS else name


def _sampler(variant: str | None) -> str:
    return f"The sampler for {variant}" if variant else "The sampler"


def sampler_failed(variant: str | None, causes: Sequence[str]) -> Finding:
    text = f"{_sampler(variant)} cannot be trusted: {'; '.join(causes)}."
    remedy = f"Leave out {option('draws')} or raise it, or narrow the priors."
    return Finding("sampler", "problem", text, remedy, code="sampler_failed")


def sampler_ok(variant: str | None, r_hat: float, ess: float, divergences: int) -> Finding:
    text = (
        f"{_sampler(variant)} converged (R-hat {r_hat:.3f}, effective sample size {ess:,.0f}, "
        f"{counted(divergences, 'divergence')})."
    )
    return Finding("sampler", "ok", text, code="sampler_ok")


def unused_columns(of_ladder: Sequence[str], of_plan: Sequence[str]) -> Finding:
    parts = []
    values: dict[str, str] = {}
    for whose, names in {"ladder": of_ladder, "plan": of_plan}.items():
        if names:
            parts.append(f"the {whose}'s {listed(map(repr, names), 12)}")
            values |= dict.fromkeys(names, whose)
    text = f"The law does not read these columns: {'; '.join(parts)}."
    remedy = "If one matters, give it the name of a plan column, or read it in a law of your own."
    return Finding("columns", "note", text, remedy, code="unused_columns", values=values)


def exponents_separated() -> Finding:
    text = (
        "The rungs differ in tokens per parameter, so the effects of size and data are both seen."
    )
    return Finding("identification", "ok", text, code="exponents_separated")


def exponents_confounded(shared: str) -> Finding:
    cause, action = ON_ONE_LINE[shared]
    text = (
        f"{cause}, so the priors decide how much of the gain is from size and how much from data."
    )
    remedy = f"If the hero splits its compute otherwise, {action}."
    return Finding("identification", "note", text, remedy, code="exponents_confounded")
