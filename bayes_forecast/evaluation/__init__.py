"""Forecasts set against outcomes: scores, backtests, comparison of variants, and calibration."""
