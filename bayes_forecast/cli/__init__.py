"""The command line. The library is imported only once a command runs, so `--help` is instant."""

from bayes_forecast.cli.main import main

__all__ = ["main"]
