"""One progress bar for anything long, in a terminal or a notebook, and a log line for each step."""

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
    """Run a task of `total` units, giving the function to call with each amount that is done."""
    announce(text)
    if not _showing.acquire(blocking=False):
        yield _ignore
        return
    try:
        if _is_watched():
            yield from _bar(text, total)
        else:
            yield _ignore
    finally:
        _showing.release()


def _is_watched() -> bool:
    in_notebook = "ipykernel" in sys.modules
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _bar(text: str, total: float) -> Iterator[Callable[[float], object]]:
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
    bar = tqdm(desc=text, total=total, delay=DELAY, leave=False, bar_format=layout, smoothing=0.05)
    with bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))


def _ignore(amount: float) -> None:
    """In place of a bar."""
