"""Rank model variants by how they extrapolate, and combine them."""

from bayes_forecast.analysis.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
