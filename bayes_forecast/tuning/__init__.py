"""The best peak learning rate and batch size for a hero, from sweeps at small scales.

`sweep` says which runs diverged, `model` has the priors and the density, `sampling` draws from it,
and `posterior` carries the draws to any scale. docs/tune.md has the method.
"""
