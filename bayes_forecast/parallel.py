"""Run the parts of a long job on an executor, under one progress bar."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

from bayes_forecast.errors import ON_COMMAND_LINE, InputError
from bayes_forecast.notes import Note
from bayes_forecast.progress import progress
from bayes_forecast.results import quietly


def run_all[Key: Hashable, T](
    calls: Mapping[Key, Callable[[], T]], executor: Executor | None, title: str
) -> tuple[dict[Key, T], dict[Key, Note]]:
    """What each call gives, or why it refused its input. Any other fault stops them all."""
    # Threads suffice: the sampler releases the GIL, spreads its chains over cores, and they share compilations.
    pool = executor or ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 3))
    futures, results, failures = {}, {}, {}
    try:
        # Libraries that silence warnings for a moment can leave them so when threads interleave.
        with warnings.catch_warnings(), progress(title, len(calls)) as advance:
            futures = {
                key: pool.submit(_part, call, ON_COMMAND_LINE.get()) for key, call in calls.items()
            }
            for key, future in futures.items():
                try:
                    results[key] = future.result()
                except InputError as error:
                    failures[key] = Note(str(error), error.code)
                advance(1)
    finally:
        for future in futures.values():
            future.cancel()
        if executor is None:
            pool.shutdown()
    return results, failures


def _part[T](call: Callable[[], T], on_command_line: bool) -> T:
    ON_COMMAND_LINE.set(on_command_line)  # a worker does not inherit it
    return quietly(call)
