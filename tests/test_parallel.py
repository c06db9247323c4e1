import os
import threading
from functools import partial

import pytest

from bayes_forecast import parallel


@pytest.fixture
def large_machine(monkeypatch, tmp_path):
    """It has 96 cores. This gives the function that allocates some of them."""
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(parallel, "CPU_QUOTA", tmp_path / "cpu.max")

    def allocate(cores, quota=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        if quota:
            parallel.CPU_QUOTA.write_text(quota)

    return allocate


@pytest.mark.parametrize(
    ("allocated", "quota", "expected"),
    [(96, None, 96), (4, None, 4), (96, "250000 100000\n", 3), (8, "max 100000\n", 8)],
)
def test_the_cores_are_those_allocated(large_machine, allocated, quota, expected):
    large_machine(allocated, quota)
    assert parallel.available_cores() == expected


@pytest.mark.parametrize(("allocated", "workers"), [(1, 1), (4, 2), (12, 4)])
def test_a_job_keeps_to_its_allocation(large_machine, allocated, workers):
    large_machine(allocated)
    all_at_once = threading.Barrier(workers, timeout=60)

    def part(_):
        all_at_once.wait()
        return threading.get_ident()

    results, _ = parallel.run_all({key: partial(part, key) for key in range(64)}, None, "parts")
    assert len(set(results.values())) == workers
