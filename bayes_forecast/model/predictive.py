"""The predictive distribution of runs that the fit has not seen.

For each posterior draw it is a Gaussian process given the ladder. With K the model discrepancy, a
its scale, Σ the covariance of the ladder's rows and r their residuals,

    mean       = log law + a² K(points, rows) Σ⁻¹ r
    covariance = a² K(points, points) - a⁴ K(points, rows) Σ⁻¹ K(rows, points) + Σ_s s² K_s

where s runs over the scales of the hero's own terms. The link takes that to log loss.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Self

import numpy as np

from bayes_forecast.model.error_model import Scales
from bayes_forecast.model.error_terms import ErrorTerm, Pairs
from bayes_forecast.model.features import Points
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.model.link import Link
from bayes_forecast.model.priors import Draws, ndtr

if TYPE_CHECKING:
    from bayes_forecast.model.ladder_model import LadderModel


@dataclass(frozen=True, eq=False)
class Predictive:
    """The heroes' loss at `points`, for each of the `draws`. Arrays are `(draws, points)`.

    The points' runs are new ones, even where a rung has the same name.
    """

    model: LadderModel
    draws: Draws
    points: Points
    typical_run: bool = False  # leaves out what is one run's or one size's own

    def trend(self) -> Self:
        """The same for a recipe's typical run."""
        return replace(self, typical_run=True)

    @property
    def link(self) -> Link:
        return self.model.link

    @cached_property
    def scales(self) -> Scales[np.ndarray]:
        """The sampled scales, each as `(draws, 1)`."""
        return self.model.errors.scales(self.draws)

    @cached_property
    def hero_scales(self) -> dict[str, np.ndarray]:
        """Every scale of the hero's own terms, as `(draws, 1)`.

        Those that `draws` lacks are spread evenly over their priors.
        """
        count = len(self.scales.shared)
        scales = {}
        for index, (name, prior) in enumerate(self.model.errors.hero_priors.items()):
            scales[name] = prior.at(even_scores(count, order=index))
        scales |= self.draws
        return {term.scale: scales[term.scale][:, None] for term in self._terms}

    @cached_property
    def mean(self) -> np.ndarray:
        """The latent mean: the law, corrected by what the ladder shows of its discrepancy."""
        rotated = self.model.residuals(self.draws) @ self.model.errors.basis.rotation
        draws = self.model.completed(self.draws, self.points)
        correction = (rotated * self._gain) @ self._cross.T
        return self.model.hero_law(draws, self.points) + correction

    @cached_property
    def covariances(self) -> dict[str, np.ndarray]:
        """The hero's own terms by scale, each `(points, points)` and before the scale's square."""
        covariances: dict[str, np.ndarray] = {}
        for term in self._terms:
            if term.part != "noise":
                covariance = self.model.errors.total([term], self._pairs)
                covariances[term.scale] = covariances.get(term.scale, 0) + covariance
        return covariances

    @cached_property
    def noise_variances(self) -> dict[str, np.ndarray]:
        """Evaluation noise by scale, each `(points,)` and before the scale's square."""
        variances: dict[str, np.ndarray] = {}
        for term in self._terms:
            if term.part == "noise":
                variance = np.asarray(term.kernel(self._pairs))
                variances[term.scale] = variances.get(term.scale, 0) + variance
        return variances

    @cached_property
    def noise(self) -> np.ndarray:
        """The standard deviation of one evaluation."""
        variance = np.zeros((len(self.scales.shared), len(self.points)))
        for name, unscaled in self.noise_variances.items():
            variance += self.hero_scales[name] ** 2 * unscaled
        return np.sqrt(variance)

    def typical_discrepancy(self) -> np.ndarray:
        """What the ladder leaves of the discrepancy at its typical scales, `(points, points)`."""
        shared = np.mean(self.scales.shared**2)
        own = np.mean(self.scales.own**2)
        gain = shared / (shared * self.model.errors.basis.spectrum + own)
        return shared * (self._discrepancy - (self._cross * gain) @ self._cross.T)

    def variances(self) -> dict[str, np.ndarray]:
        """The latent variance around `mean`, by source.

        The sources are the `law`'s discrepancy, what is `unseen` on any rung, the `run`'s own
        curve, and evaluation `noise`.
        """
        explained = self._gain @ (self._cross**2).T
        law = self.scales.shared**2 * np.maximum(np.diag(self._discrepancy) - explained, 0)
        unseen = np.zeros(law.shape)
        run = np.zeros(law.shape)
        for term in self._terms:
            if term.part != "noise":
                unscaled = np.diag(self.model.errors.total([term], self._pairs))
                total = run if term.scale == self.model.errors.names.own else unseen
                total += self.hero_scales[term.scale] ** 2 * unscaled
        return {"law": law, "unseen": unseen, "run": run, "noise": self.noise**2}

    @cached_property
    def spread(self) -> np.ndarray:
        """The latent standard deviation around `mean` of what will be measured."""
        return np.sqrt(sum(self.variances().values()))

    def probability_below(self, log_loss: np.ndarray | float) -> np.ndarray:
        """The probability that the measured log loss is at most this."""
        return ndtr((self.link.latent(log_loss) - self.mean) / self.spread)

    def log_density(self, log_loss: np.ndarray | float) -> np.ndarray:
        """The log density of the measured log loss, at each point by itself."""
        return linked_log_density(self.link, log_loss, self.mean, self.spread)

    def sample_latent(self, rng: np.random.Generator, jointly: bool = True) -> np.ndarray:
        """Joint draws of the latent curve, without evaluation noise.

        A point's draws do not depend on the points after it, since each term has its own stream of
        random numbers. Unless `jointly`, every point is drawn as if it were the only one.
        """
        for_discrepancy, for_rungs, for_heroes = rng.spawn(3)
        errors = self.model.errors
        rows = len(self.model.data.points)
        # Matheron's rule: correct a draw from the prior, so that one factorisation serves every
        # draw.
        discrepancy = self._prior_discrepancy(for_discrepancy, jointly)
        rung_errors = self.scales.own * for_rungs.standard_normal((len(discrepancy), rows))
        rotated = discrepancy[:, :rows] @ errors.basis.rotation + rung_errors
        left = discrepancy[:, rows:] - (rotated * self._gain) @ self._cross.T
        return self.mean + left + self._own_errors(for_heroes, jointly)

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Joint draws of log loss: the curve without noise, and what will be measured."""
        curve = self.sample_latent(rng)
        measured = curve + self.noise * rng.standard_normal(curve.shape)
        return self.link.log_loss(curve), self.link.log_loss(measured)

    def sample_prior(self, rng: np.random.Generator) -> np.ndarray:
        """Measured log loss with the ladder's losses unknown, as `(draws, rows + points)`."""
        model = self.model
        count = len(self.scales.own)
        draws = model.completed(self.draws, self.points)
        rungs = model.log_law(draws, model.data.points)
        rungs = rungs + self.scales.own * gaussian_draws(model.errors.own_covariance, count, rng)
        heroes = model.hero_law(draws, self.points) + self._own_errors(rng)
        heroes += self.noise * rng.standard_normal(heroes.shape)
        return self.link.log_loss(np.hstack([rungs, heroes]) + self._prior_discrepancy(rng))

    def _prior_discrepancy(self, rng: np.random.Generator, jointly: bool = True) -> np.ndarray:
        """Draws at the ladder's rows and then the points, as `(draws, rows + points)`."""
        errors = self.model.errors
        covariance = np.block(
            [[errors.shared_covariance, self._to_rows.T], [self._to_rows, self._discrepancy]]
        )
        joint = None if jointly else len(errors.shared_covariance)
        return self.scales.shared * gaussian_draws(covariance, len(self.scales.shared), rng, joint)

    def _own_errors(self, rng: np.random.Generator, jointly: bool = True) -> np.ndarray:
        count = len(self.scales.shared)
        total = np.zeros((count, len(self.points)))
        streams = rng.spawn(len(self.covariances))
        for (name, covariance), stream in zip(self.covariances.items(), streams, strict=True):
            if covariance.any():
                draws = gaussian_draws(covariance, count, stream, None if jointly else 0)
                total += self.hero_scales[name] * draws
        return total

    @cached_property
    def _terms(self) -> list[ErrorTerm]:
        terms = self.model.errors.hero_terms
        if self.typical_run:
            return [term for term in terms if term.part != "run"]
        return terms

    @cached_property
    def _pairs(self) -> Pairs:
        return self.model.errors.pairs(self.points, self.points)

    @cached_property
    def _discrepancy(self) -> np.ndarray:
        return self.model.errors.shared(self.points, self.points, self.typical_run)

    @cached_property
    def _to_rows(self) -> np.ndarray:
        """The discrepancy's covariance with the ladder's rows, as `(points, rows)`."""
        return self.model.errors.shared(self.points, self.model.data.points, self.typical_run)

    @cached_property
    def _cross(self) -> np.ndarray:
        return self._to_rows @ self.model.errors.basis.rotation

    @cached_property
    def _gain(self) -> np.ndarray:
        """Return a² over each rotated row's variance, as `(draws, rows)`."""
        return self.scales.shared**2 / self.model.errors.variances(self.draws)


def linked_log_density(
    link: Link, log_loss: np.ndarray | float, mean: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """The log density of a log loss whose latent value is Normal(mean, spread)."""
    score = (link.latent(log_loss) - mean) / spread
    return -0.5 * score**2 - np.log(np.sqrt(2 * np.pi) * spread) + link.log_jacobian(log_loss)


@cache
def even_scores(count: int, order: int = 0) -> np.ndarray:
    """Normal scores at evenly spaced probabilities, in a shuffled order that `order` fixes.

    They are the same on every call, so that two forecasts differ by their plans alone.
    """
    normal = NormalDist()
    scores = [normal.inv_cdf((rank + 0.5) / count) for rank in range(count)]
    return np.random.default_rng(order).permutation(scores)
