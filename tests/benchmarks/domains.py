"""Forecast eleven domains of OLMo's 3B, 7B and 13B runs from the rungs up to 1.3B.

    python -m tests.benchmarks.domains LADDERS

LADDERS is the folder that holds extra/olmo_domains.csv. The figures are those of score.py. One
domain and all eleven are timed as whole processes, in turn.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd

from tests.benchmarks.score import summarise

LARGEST_RUNG, TURNS = 1.5e9, 3
FIGURES = ["error", "score", "in_50", "in_90", "width_90", "early_in_90"]


def timed_forecast(work, metric):
    command = [
        Path(sys.executable).with_name("bayes-forecast"),
        "forecast",
        work / "ladder.csv",
        "--metric",
        metric,
    ]
    start = time.perf_counter()
    subprocess.run(
        [*command, "--hero", work / "plan.csv", "--out", work / "out", "--overwrite"],
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    folder = parser.parse_args().ladders
    runs = pd.read_csv(folder / "extra/olmo_domains.csv")
    domains = [name for name in runs if name.startswith("loss_")]
    heroes = runs[runs["params"] > LARGEST_RUNG].assign(
        mean=lambda rows: rows[domains].mean(axis=1)
    )
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        runs[runs["params"] <= LARGEST_RUNG].to_csv(work / "ladder.csv", index=False)
        heroes.drop(columns=[*domains, "mean"]).to_csv(work / "plan.csv", index=False)
        timed_forecast(work, domains[0])  # may have to compile
        turns = [
            (timed_forecast(work, domains[0]), timed_forecast(work, "loss_*")) for _ in range(TURNS)
        ]
        one, every = map(median, zip(*turns, strict=True))
        table = pd.read_csv(work / "out/forecast.csv")

    figures = {}
    for metric, rows in table.groupby("metric", sort=False):
        truth = heroes.assign(loss=heroes[metric]).to_dict("records")
        figures[metric] = summarise(truth, rows.to_dict("records"), 0.0)
        for size in ("3B", "7B", "13B"):
            own = heroes["run"].str.contains(rf"\b{size}").to_numpy()
            part = [row for row, kept in zip(truth, own, strict=True) if kept]
            figures[metric][f"in_90 {size}"] = summarise(part, rows[own].to_dict("records"), 0.0)[
                "in_90"
            ]
    result = pd.DataFrame.from_dict(figures, orient="index")
    result.loc["average of domains"] = result.loc[domains].mean()
    print(result[[*FIGURES, *result.filter(like="in_90 ")]].round(2).to_string())
    print(
        f"One domain takes {one:.1f} s and {len(domains)} take {every:.1f} s, "
        f"or {every / one:.2f} times as long."
    )


if __name__ == "__main__":
    main()
