"""How far a declared event can plausibly move the log loss. Beyond that, it explains nothing."""

from collections.abc import Iterable

import numpy as np

# Judgements. A change in training that costs a tenth of the loss has undone most of what scaling
# up bought, while a new mix can gain much more on its own domain. A new way to measure may be
# another tokenizer, or bits for nats (a factor of 1.44).
LARGEST_RISE = {"training": 0.1, "planned": 0.1, "measurement": np.log(1.6)}
LARGEST_FALL = {"training": 0.25, "planned": 0.25, "measurement": np.log(1.6)}


def is_plausible(log_size: float, kinds: Iterable[str]) -> bool:
    """Whether events of these kinds, together, could move the log loss so far."""
    limits = LARGEST_RISE if log_size > 0 else LARGEST_FALL
    return bool(abs(log_size) <= max((limits[kind] for kind in kinds), default=0))
