"""Damage a saved fit in many ways, and count what loading makes of each.

    python -m tests.forecast.damage FILE COUNT

It runs as a process of its own, so that a test can stop it if HDF5 never returns.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import bayes_forecast as bf


def damaged_copies(content, count, rng):
    """Flipped bits, zeroed and random stretches, and cuts. Every third is aimed at a text heap."""
    heaps = [found.start() for found in re.finditer(b"GCOL", content)]
    for trial in range(count):
        start = rng.integers(8, len(content))
        if trial % 3 == 0:
            start = rng.choice(heaps) + rng.integers(8, 200)
        length = min(rng.choice([8, 64, 4096]), len(content) - start)
        kind = ("flip", "zeros", "noise", "zeros", "cut")[trial % 5]
        copy = bytearray(content)
        if kind == "flip":
            copy[start] ^= 1 << rng.integers(8)
        elif kind == "cut":
            del copy[start:]
        else:
            copy[start : start + length] = bytes(length) if kind == "zeros" else rng.bytes(length)
        yield copy


def contents(fit):
    """All that a loaded fit tells its user."""
    forecast = bf.forecast(fit)
    drawn = fit.issued.loss is not None
    return repr(
        [
            forecast.to_dict(),
            forecast.draws.to_dict() if drawn else None,
            fit.issued.quantiles.tolist(),
            fit.posterior.to_dict(),
            fit.law.table.to_dict(),
            fit.ladder.to_table().to_dict(),
            [component.variant for component in fit.record.stored],
        ]
    )


def outcomes(path, count):
    whole = contents(bf.load(path))
    found = Counter()
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "fit.nc"
        for copy in damaged_copies(path.read_bytes(), count, np.random.default_rng(0)):
            target.write_bytes(copy)
            try:
                fit = bf.load(target)
            except bf.InputError as refusal:
                found[refusal.code] += 1
            else:
                found["harmless" if contents(fit) == whole else "changed"] += 1
    return found


if __name__ == "__main__":
    print(json.dumps(outcomes(Path(sys.argv[1]), int(sys.argv[2]))))
