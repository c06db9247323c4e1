"""Gaussian building blocks: kernels, draws, and a basis that makes two covariances diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


def differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a[i] - b[j]`, as `(len(a), len(b))`."""
    return np.subtract.outer(a, b)


def distances(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> np.ndarray:
    """Euclidean distances between two sets of points, each given as one array per coordinate."""
    squares = [differences(first, second) ** 2 for first, second in zip(a, b, strict=True)]
    return np.sqrt(sum(squares))


def matern_32(distance: np.ndarray) -> np.ndarray:
    """The Matérn 3/2 correlation, (1 + r) exp(-r) with r = √3 |distance|."""
    scaled = np.sqrt(3) * np.abs(distance)
    return (1 + scaled) * np.exp(-scaled)


def matern_52(distance: np.ndarray) -> np.ndarray:
    """The Matérn 5/2 correlation, (1 + r + r²/3) exp(-r) with r = √5 |distance|."""
    scaled = np.sqrt(5) * np.abs(distance)
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


def covariance_root(covariance: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of a covariance that may be singular."""
    jitter = 1e-9 * np.diag(covariance) + 1e-14
    return np.linalg.cholesky(covariance + np.diag(jitter))


def gaussian_draws(
    covariance: np.ndarray, count: int, rng: np.random.Generator, joint: int | None = None
) -> np.ndarray:
    """Zero-mean draws from a `(points, points)` covariance, as `(count, points)`.

    A point's draws do not depend on the points after it. With `joint`, each point after the first
    so many is drawn as if it alone came next.
    """
    root = covariance_root(covariance) if joint is None else _forked_root(covariance, joint)
    # Single precision is ample for draws, and twice as quick.
    standard = rng.standard_normal((root.shape[1], count), dtype=np.float32)
    return (standard.T @ root.T.astype(np.float32)).astype(float)


def _forked_root(covariance: np.ndarray, joint: int) -> np.ndarray:
    """The first rows of the Cholesky factor, then each candidate for the next row."""
    head = covariance_root(covariance[:joint, :joint])
    links = np.linalg.solve(head, covariance[:joint, joint:]).T
    left = np.diag(covariance)[joint:] - (links**2).sum(axis=1)
    last_column = np.r_[np.zeros(joint), np.sqrt(np.maximum(left, 0))]
    return np.column_stack([np.vstack([head, links]), last_column])


@dataclass(frozen=True, eq=False)
class Basis:
    """A rotation R with Rᵀ own R = I and Rᵀ shared R = diag(spectrum).

    In it, a² shared + b² own is diagonal for any a and b, so a likelihood costs one product
    instead of a Cholesky factorisation.

    Attributes
    ----------
    rotation : (rows, rows)
        Rotated residuals are `residuals @ rotation`.
    spectrum : (rows,)
    """

    rotation: np.ndarray
    spectrum: np.ndarray

    @classmethod
    def of(cls, shared: np.ndarray, own: np.ndarray) -> Basis:
        """Solve the generalised eigenproblem of two `(rows, rows)` covariances."""
        whitening = np.linalg.inv(np.linalg.cholesky(own))
        spectrum, vectors = np.linalg.eigh(whitening @ shared @ whitening.T)
        return cls(rotation=whitening.T @ vectors, spectrum=np.maximum(spectrum, 0.0))


def rotated_variances[T: (np.ndarray, TensorVariable)](shared: T, own: T, spectrum: T) -> T:
    """The diagonal in a `Basis`, shared² × spectrum + own², in NumPy or PyTensor."""
    return shared**2 * spectrum + own**2
