"""Run nutpie's NUTS on a compiled model, with a progress bar."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xarray as xr

from bayes_forecast.progress import progress

CHAINS = 4
_compiling = threading.Lock()  # PyTensor's flags are the whole process's


@dataclass(frozen=True)
class Compiled:
    """What nutpie samples, and how to read the parameters off its trace."""

    model: object
    parameters: Callable[[xr.Dataset], dict[str, np.ndarray]]
    adaptation: str = "low_rank"


class ChainProgress(Protocol):
    finished_draws: int


@contextmanager
def exact_rounding() -> Iterator[None]:
    """Compile without fast math, under which cached code rounds otherwise and draws would move."""
    import pytensor

    with _compiling, pytensor.config.change_flags(numba__fastmath=False):
        yield


def run_nuts(
    compiled: Compiled, text: str, seed: int, draws: int, tune: int, target_accept: float
) -> xr.DataTree:
    """Sample `CHAINS` chains, showing `text` beside the progress."""
    import nutpie

    with progress(text, CHAINS * (draws + tune)) as advance:
        shown = 0

        def report(chains: list[ChainProgress]) -> None:
            nonlocal shown
            done = sum(chain.finished_draws for chain in chains)
            advance(done - shown)
            shown = done

        running = nutpie.sample(
            compiled.model,
            draws=draws,
            tune=tune,
            chains=CHAINS,
            seed=seed,
            target_accept=target_accept,
            adaptation=compiled.adaptation,
            progress_bar=False,
            progress_callback=report,
            save_warmup=False,
            blocking=False,
        )
        try:
            return running.wait()
        except KeyboardInterrupt:
            # Left to itself, nutpie would return the unfinished chains as a result.
            running.cancel()
            raise
