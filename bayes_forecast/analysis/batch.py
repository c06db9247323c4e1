"""Run many fits, here or on any executor, keeping those that succeed."""

import logging
import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace

from bayes_forecast.analysis.fitting import fit_variant
from bayes_forecast.errors import InputError
from bayes_forecast.model.laws.registry import Law, adopt_law, find_law
from bayes_forecast.model.variant import Variant
from bayes_forecast.posterior.fit import DEFAULT_SEED, Fit
from bayes_forecast.runs.runset import Ladder

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Job:
    variant: Variant
    ladder: Ladder
    seed: int = DEFAULT_SEED
    draws: int | None = None


def fit_all[Key: Hashable](
    jobs: Mapping[Key, Job], executor: Executor | None = None
) -> tuple[dict[Key, Fit], dict[Key, str]]:
    """The fits, and the reason for each that failed, both in the order of `jobs`."""
    # Threads suffice: the sampler releases the GIL, spreads its chains over cores, and they share compilations.
    pool = executor or ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 3))
    futures = {key: pool.submit(_run, job, find_law(job.variant.law)) for key, job in jobs.items()}
    fits, failures = {}, {}
    try:
        for done, (key, future) in enumerate(futures.items(), start=1):
            try:
                fits[key] = replace(future.result(), ladder=jobs[key].ladder)
            except Exception as problem:
                failures[key] = str(problem) if isinstance(problem, InputError) else repr(problem)
            log.info("Finished %d of %d fits", done, len(jobs))
    finally:
        for future in futures.values():
            future.cancel()
        if executor is None:
            pool.shutdown()
    return fits, failures


def _run(job: Job, law: Law) -> Fit:
    adopt_law(law)  # a worker process has not run the user's register_law
    return fit_variant(job.variant, job.ladder, job.seed, job.draws)
