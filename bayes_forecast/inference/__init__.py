"""From a model of a ladder to its posterior: the PyMC model, sampling, and the Laplace fit."""

DEFAULT_SEED = 535
