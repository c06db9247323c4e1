"""The command line as a process of its own."""

import gc
import sys

from bayes_forecast.cli import main

# Importing the libraries makes many objects and no garbage, and scanning them takes a fifth of a
# quick command. A judgement: this many allocations between collections skips nearly all of that.
COLLECTION_THRESHOLD = 500_000


def launch() -> int:
    gc.set_threshold(COLLECTION_THRESHOLD)
    status = main()
    gc.freeze()  # or they would be scanned at exit
    return status


if __name__ == "__main__":
    sys.exit(launch())
