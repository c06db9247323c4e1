"""Decisions taken from a posterior: how to spend a budget, what it reaches, which recipe, which rung."""
