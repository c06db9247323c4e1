"""The command line as a process of its own."""

import gc
import sys

from bayes_forecast.cli import main


def launch() -> int:
    # Importing the libraries makes many objects and no garbage; scanning them is a fifth of a quick command.
    gc.set_threshold(500_000)
    status = main()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(launch())
