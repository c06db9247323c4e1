"""Fit several recipes as one model, averaged over two accounts of how they differ.

A gain that shrinks along a ladder can mean another exponent, and then it reverses at some scale, or
a head start that fades to nothing. Each account gets the similarity that fits it best (empirical
Bayes), and is weighted by how well it then explains the ladders.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, logit, softmax

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.laplace import NUDGE, fit_laplace
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.joint import JointModel, Similarity
from bayes_forecast.model.priors import Z_90
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.model.variants import Variant
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.threads import single_threaded

NEGLIGIBLE = 0.03  # a judgement: an account with less weight hardly moves a 90% interval
FARTHEST = 3.0  # standard deviations that the similarity may move from its prior's centre
FARTHEST_RUN_SCALE = 8.0


@dataclass(frozen=True)
class Account:
    """A prior over `Similarity`: normal in the logits of its correlations, and in its fade."""

    probability: float
    centre: Similarity
    spreads: tuple[float, float, float, float]

    def similarity(self, z: np.ndarray) -> Similarity:
        """At these four standard normal coordinates."""
        steps = z * self.spreads
        level, parameters, discrepancy = expit(logit(self.centre[:3]) + steps[:3])
        return Similarity(level, parameters, discrepancy, abs(self.centre.fade + steps[3]))


# Recipes with laws of their own, whose gain may grow or reverse. All are judgements.
OWN_LAWS = Account(0.8, Similarity(0.5, 0.9, 0.9, 0.0), (2.0, 0.5, 0.5, 0.0))
# Recipes on one law, with a head start that fades. The centre is rounded from what ten optimizers
# show (Wen et al. 2025); the rest are judgements.
HEAD_START = Account(0.2, Similarity(0.998, 0.998, 0.8, 0.6), (1.0, 1.0, 1.5, 0.25))


def fit_jointly(
    variant: Variant, ladders: Mapping[str, Ladder], merged: Ladder, seed: int, draws: int | None
) -> Fit:
    """The joint posterior, with a component for each account that the ladders leave open."""
    with single_threaded():
        weighted = weighted_models(joint_model(variant, ladders, merged))
    from bayes_forecast.inference.sampling import sample_posterior

    components = tuple(sample_posterior(model, seed=seed, draws=draws) for model, _ in weighted)
    return Fit(merged, components, tuple(weight for _, weight in weighted), seed=seed)


def joint_model(variant: Variant, ladders: Mapping[str, Ladder], merged: Ladder) -> JointModel:
    """The variant set against all ladders. A recipe's name stands for its runs to be predicted."""
    spikes: list[int] = []
    owners: dict[str, int] = {}
    first_row = 0
    for index, (name, ladder) in enumerate(ladders.items()):
        try:
            spikes.extend(first_row + screened_model(variant, ladder).data.spikes)
        except InputError as problem:
            raise InputError(f"{name}: {problem}", problem.code) from None
        first_row += len(ladder.checkpoints)
        owners[name] = index
        owners |= {f"{name}/{run}": index for run in ladder.plans.index}
    # Very many rungs are averaged with their neighbours, which must be of the same recipe.
    plans = merged.plans.assign(recipe=merged.plans.index.map(owners).astype(str))
    data = select_training_data(replace(merged, plans=plans), spikes)
    return JointModel(variant, data, owners)


def weighted_models(model: JointModel) -> list[tuple[JointModel, float]]:
    """The model under each account that is not negligible, with its weight; the heaviest first."""
    evidence = _Evidence(model)
    fitted = [evidence.best_fit(account) for account in (OWN_LAWS, HEAD_START)]
    similarities, log_weights = zip(*fitted, strict=True)
    weights = softmax(log_weights)
    kept = [index for index in np.argsort(-weights) if weights[index] > NEGLIGIBLE]
    weights /= weights[kept].sum()
    return [(replace(model, similarity=similarities[i]), float(weights[i])) for i in kept]


@dataclass(frozen=True, eq=False)
class _Evidence:
    """The ladders' marginal likelihood under any similarity, for one factorisation each.

    With the law linear around its mode, with slopes J, the parameters integrate out:

        log loss ~ Normal(law at the prior's centre, Jᵀ prior J + a² discrepancy + b² own)

    Each part is linear in the correlation that acts on it.
    """

    model: JointModel

    def best_fit(self, account: Account) -> tuple[Similarity, float]:
        """The account's most probable similarity, and the log of its unnormalised weight."""

        def cost(z: np.ndarray) -> float:
            return z @ z / 2 - self.log_likelihood(account.similarity(z[:4]), z[4])

        bounds = [(-FARTHEST, FARTHEST)] * 4 + [(-FARTHEST_RUN_SCALE, FARTHEST_RUN_SCALE)]
        found = minimize(cost, np.zeros(5), bounds=bounds, options={"eps": 1e-5, "ftol": 1e-6})
        return account.similarity(found.x[:4]), np.log(account.probability) - found.fun

    def log_likelihood(self, similarity: Similarity, run_scale_score: float) -> float:
        """Up to a constant. The run scale b is given by its normal score under its prior."""
        errors = self.model.errors
        points = self.model.data.points
        unrelated, by_level, by_parameters = self._law_covariances
        untied, tied = self._discrepancies
        correlation = replace(self.model, similarity=similarity).ladder_correlation(points, points)
        low, high = np.log(self.model.prior.ends(errors.names.own))
        run_scale = np.exp((low + high) / 2 + run_scale_score * (high - low) / (2 * Z_90))

        covariance = unrelated + similarity.level * by_level + similarity.parameters * by_parameters
        covariance += untied + correlation * tied
        covariance += run_scale**2 * errors.own_covariance
        root = np.linalg.cholesky(covariance)
        whitened = solve_triangular(root, self._residuals, lower=True)
        return -whitened @ whitened / 2 - np.log(np.diag(root)).sum()

    @cached_property
    def _mode(self) -> np.ndarray:
        """In the prior's standard normal coordinates."""
        return fit_laplace(self.model).mode

    @cached_property
    def _nudged(self) -> dict[str, np.ndarray]:
        """The parameters at the mode, and then with each coordinate nudged in turn."""
        count = len(self._mode)
        return self.model.prior.values(self._mode + NUDGE * np.eye(count + 1, count, k=-1))

    @cached_property
    def _slopes(self) -> np.ndarray:
        """J, as `(parameters, rows)`."""
        log_law = self.model.log_law(self._nudged, self.model.data.points)
        return (log_law[1:] - log_law[0]) / NUDGE

    @cached_property
    def _residuals(self) -> np.ndarray:
        """From the linear law at the prior's centre."""
        at_mode = self.model.residuals(self._nudged)[0]
        return at_mode + self._mode @ self._slopes

    @cached_property
    def _law_covariances(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Jᵀ prior J for unrelated recipes, and what each of the two correlations adds at 1."""
        by_parameter = self._slopes.T @ np.linalg.pinv(self.model.prior.factor, rcond=1e-9)

        def covariance(level: float, parameters: float) -> np.ndarray:
            model = replace(self.model, similarity=Similarity(level, parameters))
            root = by_parameter @ model.prior.factor
            return root @ root.T

        unrelated = covariance(0, 0)
        return unrelated, covariance(1, 0) - unrelated, covariance(0, 1) - unrelated

    @cached_property
    def _discrepancies(self) -> tuple[np.ndarray, np.ndarray]:
        """The parts of a² discrepancy that the correlation leaves alone, and that it multiplies."""
        errors = self.model.errors
        variance = errors.scales(self._nudged).shared[0] ** 2
        untied = replace(errors, ladder_correlation=lambda a, b: 0.0).shared_covariance
        whole = replace(errors, ladder_correlation=lambda a, b: 1.0).shared_covariance
        return variance * untied, variance * (whole - untied)
