"""What `Monitor.update` costs after 1,000 evaluations, and `--follow`'s memory over 1,000 polls.

    python -m tests.benchmarks.long_runs monitor|follow FIT

FIT is the forecast of the Marin hero. The speed benchmark runs both.
"""

import gc
import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil

import bayes_forecast as bf
from bayes_forecast.cli import main as command

EVALUATIONS = 1000
TIMED = 20
POLLS = 1000
POLLS_PER_EVALUATION = 25
WARM_POLLS = 200  # by then every library is loaded


def healthy_log(fit, count):
    table = bf.forecast(bf.load(fit)).table
    steps = np.linspace(0, table["step"].max(), count + 1)[1:].round()
    curve = np.interp(np.log(steps), np.log(table["step"].astype(float)), table["median"])
    noise = 0.0015 * np.random.default_rng(0).standard_normal(count)
    return pd.DataFrame({"step": steps, "loss": curve * np.exp(noise)})


def monitor_seconds(fit, folder):
    """The median of the updates that follow the first 1,000, which a restart reads."""
    log = healthy_log(fit, EVALUATIONS + 2 * TIMED)
    log[:EVALUATIONS].to_json(folder / "evaluations.jsonl", orient="records", lines=True)
    monitor = bf.Monitor(fit, out=folder)
    seconds = []
    for step, loss in log[EVALUATIONS:][:TIMED].itertuples(index=False):
        start = time.perf_counter()
        assert monitor.update(step=step, loss=loss).status != "unknown"
        seconds.append(time.perf_counter() - start)
    assert len(monitor.tracking.evaluations) == EVALUATIONS + TIMED
    return median(seconds)


def follow_growth(fit, folder):
    """The MiB gained after the first polls, with the report written at each new evaluation."""
    new = POLLS // POLLS_PER_EVALUATION
    log = healthy_log(fit, 3 * new)
    live = folder / "live.csv"
    log[:-new].to_csv(live, index=False)
    memory = []

    def between_polls(seconds):
        polls = len(memory) + 1
        if polls % POLLS_PER_EVALUATION == 0:
            log[: 2 * new + polls // POLLS_PER_EVALUATION].to_csv(live, index=False)
            gc.collect()
        memory.append(psutil.Process().memory_info().rss / 2**20)

    words = ["track", fit, live, "--follow", "--out", folder / "out"]
    words += ["--publish", f"prometheus:{folder}/forecast.prom"]
    with (
        patch("bayes_forecast.tracking.delivery.sleep", between_polls),
        redirect_stdout(io.StringIO()),
    ):
        assert command(list(map(str, words))) == 0
    assert len(memory) == POLLS
    return median(memory[-WARM_POLLS:]) - median(memory[WARM_POLLS : 2 * WARM_POLLS])


if __name__ == "__main__":
    measure = {"monitor": monitor_seconds, "follow": follow_growth}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(sys.argv[2], Path(scratch)))
