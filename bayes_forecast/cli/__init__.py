"""The command line. Each command's module imports the library only once it runs, so `--help` is instant."""

from bayes_forecast.cli.main import main

__all__ = ["main"]
