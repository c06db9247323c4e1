"""Benchmark scores: from a ladder's accuracies to an interval for the hero's."""
