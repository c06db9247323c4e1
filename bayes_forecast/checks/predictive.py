"""The posterior predictive check, and what the ladder did to each parameter's prior."""

import numpy as np
import pandas as pd

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.gaussian import Basis
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Z_90, Draws
from bayes_forecast.notes import Finding
from bayes_forecast.sentences import checks as say

REPLICATES = 400
LARGEST_SCALE = 2.5  # judgement: in prior standard deviations, the most error that replicates get
# Judgements, made with the real ladders in view: in standard deviations, where a statistic or a
# parameter is worth a note, and where it is a problem.
RARE_SIGMAS = 3.0
GROSS_SIGMAS = 5.0
GROSS_SCATTER = 4.0
# Judgements: a parameter is informed if its prior narrows to this share, or moves by this much.
INFORMED_WIDTH = 0.8
INFORMED_SHIFT = 1.0
# Judgement: rungs lie on one line if they scatter less around it, in log size and log length.
ONE_LINE = 0.15


def replicates(
    posterior: Posterior, count: int, seed: int = 0
) -> tuple[Draws, np.ndarray, np.ndarray]:
    """Draws; and the law at each with errors drawn afresh, both as `(draws, rows)`.

    A fitted error scale grows until any ladder looks plausible, so here none exceeds what its prior
    allows.
    """
    model = posterior.model
    draws = dict(posterior.draws(count))
    if not posterior.handed_in:
        for name in model.errors.parameters:
            low, high = np.log(model.prior.ends(name))
            most = (low + high) / 2 + LARGEST_SCALE * (high - low) / (2 * Z_90)
            draws[name] = np.minimum(draws[name], np.exp(most))
    errors = model.errors.simulate(draws, np.random.default_rng(seed))
    return draws, model.log_law(draws, model.data.points), errors


def predictive_checks(posterior: Posterior) -> pd.Series:
    """By statistic, how far the ladder is above its replicates, in standard deviations."""
    model = posterior.model
    draws, law, simulated = replicates(posterior, REPLICATES)
    # Each statistic is `(2, draws)`: the ladder's value, and then a replicate's.
    residuals = np.array([model.data.log_loss - law, simulated])
    is_last = model.data.is_last

    low, high = np.quantile(law + simulated, [0.05, 0.95], axis=0)
    outside = (law + residuals < low) | (law + residuals > high)
    at_ends = _misfit(model, draws, residuals, is_last)
    # The cube root makes a chi-squared nearly normal (Wilson and Hilferty).
    statistics = {
        "last_losses": np.cbrt(at_ends / is_last.sum()),
        "coverage": np.sqrt(outside.mean(axis=-1)),
    }
    log_compute = (model.data.points.log_size + model.data.points.log_tokens)[is_last]
    if np.ptp(log_compute) > 0:
        weights = 1 / np.diag(model.errors.covariance(draws))[is_last]
        centred = log_compute - np.average(log_compute, weights=weights)
        statistics["trend"] = residuals[..., is_last] @ (weights * centred) / (weights @ centred**2)
    if not is_last.all():
        in_all = _misfit(model, draws, residuals, np.ones_like(is_last))
        statistics["shape"] = np.cbrt(np.maximum(in_all - at_ends, 0) / (~is_last).sum())
    if model.errors.independent and not is_last.all():
        steps = np.diff(residuals)[..., ~is_last[:-1]]
        durbin_watson = (steps**2).sum(axis=-1) / (residuals**2).sum(axis=-1)
        statistics["independence"] = -np.log(durbin_watson)

    gaps = pd.DataFrame({name: own - other for name, (own, other) in statistics.items()})
    sigmas = gaps.mean() / gaps.std(ddof=0).clip(lower=1e-9)
    return sigmas.where(sigmas.index != "trend", sigmas.abs())


def _misfit(
    model: LadderModel, draws: Draws, residuals: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return rᵀ Σ⁻¹ r over these rows, as `(2, draws)`."""
    errors = model.errors
    among = np.ix_(rows, rows)
    if rows.all():
        basis = errors.basis
    else:
        basis = Basis.of(errors.shared_covariance[among], errors.own_covariance[among])
    scales = errors.scales(draws)
    variances = scales.shared**2 * basis.spectrum + scales.own**2
    return ((residuals[..., rows] @ basis.rotation) ** 2 / variances).sum(axis=-1)


def predictive_findings(posterior: Posterior) -> list[Finding]:
    """Whether the ladder looks like those that the fit simulates."""
    sigmas = predictive_checks(posterior).sort_values(ascending=False)
    rare = sigmas[sigmas > RARE_SIGMAS]
    found = []
    if "independence" in rare:
        found.append(say.errors_correlated())
        rare = rare.drop("independence")
    if len(rare):
        found.append(say.predictive_misfit(rare.to_dict(), rare.max() > GROSS_SIGMAS))
    return found or [say.predictive_ok()]


def learning(posterior: Posterior) -> pd.DataFrame:
    """By free parameter: `width` and `shift` in its prior's standard deviations, and `informed`."""
    prior = posterior.model.prior
    spread = np.linalg.norm(prior.factor, axis=1)
    is_free = spread > 0
    scaled = (prior.normal(posterior.draws()) - prior.centre)[:, is_free] / spread[is_free]
    width = scaled.std(axis=0)
    shift = scaled.mean(axis=0)
    informed = (width < INFORMED_WIDTH) | (np.abs(shift) > INFORMED_SHIFT)
    return pd.DataFrame({"width": width, "shift": shift, "informed": informed}, index=prior.free)


def conflict_findings(posterior: Posterior) -> list[Finding]:
    """Prior-data conflict. Errors that are smaller than expected are no fault of a ladder."""
    if posterior.handed_in:
        return []
    errors = posterior.model.errors
    shifts = learning(posterior)["shift"]
    is_small_error = shifts.index.isin(list(errors.parameters)) & (shifts < 0)
    shifts = shifts[~is_small_error & (shifts.abs() > RARE_SIGMAS)]
    if shifts.empty:
        return []
    shifts = shifts.sort_values(key=np.abs, ascending=False)
    gross = np.where(shifts.index == errors.names.own, GROSS_SCATTER, GROSS_SIGMAS)
    is_scatter = shifts.index[0] in errors.parameters
    return [say.prior_conflict(shifts.to_dict(), is_scatter, (shifts.abs() > gross).any())]


def free_exponents(posterior: Posterior) -> list[str]:
    """The names of the law's exponents that are not pinned."""
    prior = posterior.model.prior
    return [name for name in prior.free if prior.kinds[name] == "exponent"]


def lies_on_one_line(posterior: Posterior) -> bool:
    """Whether a rung's size all but fixes its length, or the reverse."""
    points = posterior.model.data.points
    scales = np.unique([points.log_size, points.log_length], axis=1)
    return bool(np.linalg.eigvalsh(np.cov(scales, bias=True))[0] < ONE_LINE**2)
