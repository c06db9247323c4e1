"""The posterior predictive check, and what the ladder taught each parameter or disputes of its prior."""

import numpy as np
import pandas as pd

from bayes_forecast.errors import option
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.gaussian import Basis
from bayes_forecast.model.priors import Draws
from bayes_forecast.notes import Finding, listed

REPLICATES = 400
LARGEST_SCALE = 2.5  # prior standard deviations: replicates get no more error than the priors allow
RARE_SIGMAS, GROSS_SIGMAS = 3.0, 5.0
CONFLICT_SIGMAS, GROSS_CONFLICT, GROSS_SCATTER = 3.0, 5.0, 4.0
INFORMED_WIDTH, INFORMED_SHIFT = 0.8, 1.0
ONE_LINE = (
    0.15  # standard deviation of the rungs across their main direction, in log size and log length
)
MISFITS = {
    "trend": "the loss does not fall with scale as the fit says",
    "last_losses": "the rungs' last losses stray too far from the law",
    "shape": "the curves do not have the fitted shape",
    "coverage": "too few checkpoints lie in their 90% interval",
}


def replicates(
    member: Posterior, count: int, seed: int = 0
) -> tuple[Draws, np.ndarray, np.ndarray]:
    """Draws, the law at each, and errors drawn afresh.

    A fitted error scale grows until any ladder looks plausible, so here none exceeds what its prior allows.
    """
    model, draws = member.model, dict(member.draws(count))
    if not member.handed_in:
        for name in model.errors.parameters:
            low, high = model.prior.ends(name)
            draws[name] = np.minimum(
                draws[name], np.sqrt(low * high) * (high / low) ** (LARGEST_SCALE / 3.29)
            )
    return (
        draws,
        model.log_law(draws, model.data.points),
        model.errors.simulate(draws, np.random.default_rng(seed)),
    )


def predictive_checks(member: Posterior) -> pd.DataFrame:
    """By statistic: the ladder's value and the replicates' typical one, and the gap in standard deviations."""
    errors, data = member.model.errors, member.model.data
    draws, law, simulated = replicates(member, REPLICATES)
    residuals = np.array(
        [data.log_loss - law, simulated]
    )  # the ladder's, then a replicate's, for each draw
    last, scales = np.r_[data.points.run[1:] != data.points.run[:-1], True], errors.scales(draws)

    def misfit(rows: np.ndarray) -> np.ndarray:
        among = np.ix_(rows, rows)
        basis = (
            errors.basis
            if rows.all()
            else Basis.of(errors.shared_covariance[among], errors.own_covariance[among])
        )
        variances = scales.shared**2 * basis.spectrum + scales.own**2
        return ((residuals[..., rows] @ basis.rotation) ** 2 / variances).sum(axis=-1)

    ends = misfit(last)
    low, high = np.quantile(law + simulated, [0.05, 0.95], axis=0)
    # The cube root makes a chi-squared nearly normal (Wilson and Hilferty).
    statistics = {"last_losses": np.cbrt(ends / last.sum())}
    statistics["coverage"] = np.sqrt(
        ((law + residuals < low) | (law + residuals > high)).mean(axis=-1)
    )
    if np.ptp(scale := (data.points.log_size + data.points.log_tokens)[last]) > 0:
        weights = 1 / np.diag(errors.covariance(draws))[last]
        scale = scale - np.average(scale, weights=weights)
        statistics["trend"] = residuals[..., last] @ (weights * scale) / (weights @ scale**2)
    if not last.all():
        statistics["shape"] = np.cbrt(np.maximum(misfit(last | True) - ends, 0) / (~last).sum())
        if errors.independent:
            steps = np.diff(residuals)[..., ~last[:-1]]
            statistics["independence"] = -np.log(
                (steps**2).sum(axis=-1) / (residuals**2).sum(axis=-1)
            )
    sigmas = {
        name: (own - other).mean() / max((own - other).std(), 1e-9)
        for name, (own, other) in statistics.items()
    }
    table = pd.DataFrame({"check": list(sigmas), "sigmas": list(sigmas.values())})
    return table.assign(
        sigmas=table["sigmas"].where(table["check"] != "trend", table["sigmas"].abs())
    )


def predictive_findings(checks: pd.DataFrame) -> list[Finding]:
    sigmas, found = checks.set_index("check")["sigmas"].sort_values(ascending=False), []
    if sigmas.get("independence", 0) > RARE_SIGMAS:
        text = "Neighbouring checkpoints miss the law together, and this model takes them as independent evidence, "
        text += "so its intervals are too narrow."
        remedy = "Use the default model, or another with correlated errors."
        found.append(Finding("fit", "problem", text, remedy, code="errors_correlated"))
    sigmas = sigmas.drop("independence", errors="ignore")
    if len(rare := sigmas[sigmas > RARE_SIGMAS]):
        text = "The ladder is unlike those that this fit simulates (posterior predictive check): "
        text += f"{'; '.join(MISFITS[name] for name in rare.index)}."
        remedy = "Check that each run has its own losses and counts, exclude failed runs, or compare other variants."
        level = "problem" if rare.max() > GROSS_SIGMAS else "note"
        found.append(
            Finding("fit", level, text, remedy, code="predictive_misfit", values=rare.to_dict())
        )  # type: ignore[arg-type]
    shape = "the curves' shape, " * ("shape" in sigmas)
    text = f"The ladder looks like those that this fit simulates, in its trend, last losses, {shape}and coverage."
    return found or [Finding("fit", "ok", text, code="predictive_ok")]


def learning(member: Posterior) -> pd.DataFrame:
    """By free parameter: the posterior's `width` and `shift` in prior standard deviations, and `informed`."""
    prior = member.model.prior
    spread = np.linalg.norm(prior.factor, axis=1)
    free = spread > 0
    scaled = (prior.normal(member.draws()) - prior.centre)[:, free] / spread[free]
    width, shift = scaled.std(axis=0), scaled.mean(axis=0)
    informed = (width < INFORMED_WIDTH) | (np.abs(shift) > INFORMED_SHIFT)
    return pd.DataFrame({"width": width, "shift": shift, "informed": informed}, index=prior.free)


def conflict_findings(member: Posterior) -> list[Finding]:
    """Prior-data conflict, for every parameter. Errors that are smaller than expected are no fault of a ladder."""
    shifts, errors = learning(member)["shift"], list(member.model.errors.parameters)
    shifts = shifts[~(shifts.index.isin(errors) & (shifts < 0))].sort_values(
        key=np.abs, ascending=False
    )
    if member.handed_in or not len(shifts := shifts[shifts.abs() > CONFLICT_SIGMAS]):
        return []
    pulled = [
        f"{name} {abs(shift):.1f} {'above' if shift > 0 else 'below'}"
        for name, shift in shifts.items()
    ]
    text = f"The ladder conflicts with the priors. In their standard deviations, it pulls {listed(pulled)}."
    if shifts.index[0] in errors:
        text += " The runs stray from the law far more than those of other ladders."
    remedy = f"Check the rungs' losses and counts; if they are right, see what wider {option('priors')} do."
    gross = shifts.abs() > np.where(
        shifts.index == member.model.errors.names.own, GROSS_SCATTER, GROSS_CONFLICT
    )
    level = "problem" if gross.any() else "note"
    return [Finding("priors", level, text, remedy, code="prior_conflict", values=shifts.to_dict())]  # type: ignore[arg-type]


def free_exponents(member: Posterior) -> list[str]:
    prior = member.model.prior
    return [name for name in prior.free if prior.kinds[name] == "exponent"]


def lies_on_one_line(member: Posterior) -> bool:
    """Whether a rung's size all but fixes its length, or the reverse."""
    points = member.model.data.points
    scales = np.unique([points.log_size, points.log_length], axis=1)
    return bool(np.linalg.eigvalsh(np.cov(scales, bias=True))[0] < ONE_LINE**2)
