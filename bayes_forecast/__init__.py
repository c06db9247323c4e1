"""Credible intervals for a pretraining run's loss, from a ladder of small runs."""
