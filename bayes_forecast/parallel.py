"""Run the parts of a long job on an executor, under one progress bar."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bayes_forecast.errors import ON_COMMAND_LINE, InputError
from bayes_forecast.notes import Note
from bayes_forecast.progress import progress
from bayes_forecast.results import quietly

CORES_PER_PART = 3  # a judgement: a fit's four chains fill the cores only while it samples
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's, as "200000 100000" or "max 100000"


def available_cores() -> int:
    """The cores that this process may use, which a scheduler or a container may have limited."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def run_all[Key: Hashable, T](
    calls: Mapping[Key, Callable[[], T]], executor: Executor | None, title: str
) -> tuple[dict[Key, T], dict[Key, Note]]:
    """What each call gives, or why it refused its input. Any other fault stops them all."""
    # Threads suffice: the sampler releases the GIL, and they share compilations.
    pool = executor or ThreadPoolExecutor(_workers())
    futures: dict[Key, Future[T]] = {}
    results = {}
    failures = {}
    try:
        # Libraries that silence warnings for a moment can leave them so when threads interleave.
        with warnings.catch_warnings(), progress(title, len(calls)) as advance:
            for key, call in calls.items():
                futures[key] = pool.submit(_part, call, ON_COMMAND_LINE.get())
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


def _workers() -> int:
    """Two where there are two cores, so that one part samples while the other prepares."""
    cores = available_cores()
    return max(min(cores, 2), cores // CORES_PER_PART)


def _part[T](call: Callable[[], T], on_command_line: bool) -> T:
    ON_COMMAND_LINE.set(on_command_line)  # a worker does not inherit it
    return quietly(call)
