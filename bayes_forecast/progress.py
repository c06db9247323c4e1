"""One progress bar for anything long, in a terminal or a notebook, and a line in the log for each step."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("bayes_forecast")
DELAY = 2.0  # seconds; what is quicker needs no bar
_showing = threading.Lock()  # the outermost task has the bar, whichever threads its parts run on


def announce(text: str) -> None:
    """Log a step, unless it is part of a larger task."""
    log.log(logging.DEBUG if _showing.locked() else logging.INFO, text)


@contextmanager
def progress(text: str, total: float) -> Iterator[Callable[[float], object]]:
    """Run a task of `total` units. It gives the function to call with each further amount that is done."""
    announce(text)
    if not _showing.acquire(blocking=False):
        yield lambda amount: None
        return
    try:
        if "ipykernel" not in sys.modules and not (sys.stderr and sys.stderr.isatty()):
            yield lambda amount: None
            return
        from tqdm import tqdm

        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
        with tqdm(
            desc=text, total=total, delay=DELAY, leave=False, bar_format=layout, smoothing=0.05
        ) as bar:
            yield lambda amount: bar.update(min(amount, total - bar.n))
    finally:
        _showing.release()
