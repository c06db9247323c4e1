"""Runs as data: their plans, schedules and checkpoints."""
