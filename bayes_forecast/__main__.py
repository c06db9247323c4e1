"""The command line as a process of its own."""

import gc
import sys

from bayes_forecast.cli import main
from bayes_forecast.report.figures import start_drawing_process


def launch() -> int:
    # Importing the libraries makes many objects and no garbage; scanning them is a fifth of a quick command.
    gc.set_threshold(500_000)
    if "--out" in sys.argv and not {"init", "import"} & set(sys.argv[1:2]):
        start_drawing_process()
    status = main()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(launch())
