"""Decisions: which rungs to train, how to split a budget, what it reaches, which recipe wins."""
