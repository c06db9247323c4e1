"""Hamiltonian Monte Carlo on all chains at once, in NumPy, so that nothing is compiled.

One call of the density serves every chain, which a library's NUTS cannot offer. The metric is the
mean curvature at the chains' positions, under which the posterior is nearly a standard normal.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type Density = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

# All of these are judgements.
CHAINS = 8
WARM_UP_STAGES = (20, 40, 60)  # transitions in each; the metric is renewed before each
PATH_LENGTH = (1.0, 5.0)  # the longer paths cross the wide tail of a sweep that has no bracket
MOST_STEPS = 48
FIRST_STEP = 0.25
DIVERGENT_ENERGY = 1000.0  # as in Stan and PyMC
LEAST_CURVATURE = 0.7  # the prior alone has 1
DIFFERENCE = 1e-3


@dataclass(frozen=True, eq=False)
class Chains:
    """Coordinates `(chains, draws, size)`, and `diverging` and `lp`, each `(chains, draws)`."""

    z: np.ndarray
    stats: dict[str, np.ndarray]


def sample(
    density: Density, size: int, draws: int, target_accept: float, rng: np.random.Generator
) -> Chains:
    """Draw from a density whose prior is a standard normal in `size` coordinates."""
    with np.errstate(all="ignore"):  # a path that overflows is rejected, and counted
        mode = _mode(density, size)
        axes = _axes(density, mode[None])
        sampler = _Sampler(density, mode + rng.standard_normal((CHAINS, size)) @ axes / 2, rng)
        step = FIRST_STEP
        for length in WARM_UP_STAGES:
            axes = _axes(density, sampler.z)
            for count in range(length):
                accept, _ = sampler.move(axes, step)
                step *= np.exp(2 * (accept.mean() - target_accept) / np.sqrt(count + 4))

        z = np.empty((CHAINS, draws, size))
        stats = {"diverging": np.empty((CHAINS, draws), bool), "lp": np.empty((CHAINS, draws))}
        for draw in range(draws):
            _, stats["diverging"][:, draw] = sampler.move(axes, step)
            z[:, draw] = sampler.z
            stats["lp"][:, draw] = sampler.log_density
    return Chains(z, stats)


class _Sampler:
    """The chains' positions `(chains, size)`, with the density and its gradient there."""

    def __init__(self, density: Density, z: np.ndarray, rng: np.random.Generator) -> None:
        self.density = density
        self.rng = rng
        self.z = z
        self.log_density, self.gradient = density(z)

    def move(self, axes: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        """One transition. Returns each chain's chance of acceptance, and whether it diverged."""
        count = min(int(np.ceil(self.rng.uniform(*PATH_LENGTH) / step)), MOST_STEPS)
        # Steps of varied size let a chain out of a narrow place.
        steps = step * self.rng.uniform(0.6, 1.2, (CHAINS, 1))
        momentum = self.rng.standard_normal(self.z.shape)
        energy = (momentum**2).sum(axis=1) / 2 - self.log_density
        z = self.z
        force = self.gradient @ axes.T
        for _ in range(count):
            momentum += steps * force / 2
            z = z + steps * momentum @ axes
            log_density, gradient = self.density(z)
            force = gradient @ axes.T
            momentum += steps * force / 2
        error = (momentum**2).sum(axis=1) / 2 - log_density - energy
        error = np.where(np.isfinite(error), error, np.inf)

        accept = np.exp(-np.maximum(error, 0))
        is_accepted = self.rng.random(CHAINS) < accept
        self.z = np.where(is_accepted[:, None], z, self.z)
        self.gradient = np.where(is_accepted[:, None], gradient, self.gradient)
        self.log_density = np.where(is_accepted, log_density, self.log_density)
        return accept, error > DIVERGENT_ENERGY


def _mode(density: Density, size: int) -> np.ndarray:
    from scipy.optimize import minimize  # slow to import

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        log_density, gradient = density(z[None])
        return -log_density[0], -gradient[0]

    return minimize(objective, np.zeros(size), jac=True, method="L-BFGS-B", tol=1e-6).x


def _axes(density: Density, positions: np.ndarray) -> np.ndarray:
    """Rows A such that AᵀA is the inverse of the mean curvature at these positions."""
    size = positions.shape[1]
    curvature = np.zeros((size, size))
    for z in positions:
        _, gradients = density(np.vstack([z, z + DIFFERENCE * np.eye(size)]))
        curvature -= (gradients[1:] - gradients[0]) / (DIFFERENCE * len(positions))
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
    return (eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), LEAST_CURVATURE))).T
