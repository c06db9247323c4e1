"""Laws, found by name, so that a saved fit holds no code."""

from bayes_forecast.model.laws import annealing, chinchilla, compute, default, per_progress
from bayes_forecast.model.laws.registry import Kind, Law, find_law, register_law

__all__ = [
    "Kind",
    "Law",
    "annealing",
    "chinchilla",
    "compute",
    "default",
    "find_law",
    "per_progress",
    "register_law",
]
