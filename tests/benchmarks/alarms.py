"""False alarms and detection on simulated runs, then the alarms of real heroes.

    python -m tests.benchmarks.alarms LADDERS [--runs 500] [--only simulated|real|marin]

LADDERS is the folder that holds cases/ and extra/.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.readers import read_live
from bayes_forecast.tracking.alignment import Options, align
from bayes_forecast.tracking.examination import examine
from tests.ladders import MARIN
from tests.track.simulation import TOTAL, live_log, scaled

EVALUATIONS, WITHIN = 130, 5
AUTOCORRELATED = [
    (0.001, 0.5),
    (0.001, 0.9),
    (0.0015, 0.8),
    (0.002, 0.9),
    (0.003, 0.97),
]  # size, and correlation
SHOWN = ["run", "kind", "status", "step", "noticed_step", "size"]


def episodes(fit, log):
    """What `track` raises as alarms, without the time that its update takes."""
    return examine(fit, align(fit, fit.issued, read_live(log), [], Options()))[0].episodes


def simulated(fit, runs):
    """Detection goes through the log in order, so one look shows every alarm that a run raised.

    A shift that faded is listed as a spike by then, so false alarms of all kinds are counted.
    """
    forecast = bf.forecast(fit, MARIN / "hero.csv", every_tokens=TOTAL / EVALUATIONS)
    rows = []
    for seed in range(runs):
        autocorrelated, correlation = AUTOCORRELATED[seed % len(AUTOCORRELATED)]
        log = live_log(forecast, seed, autocorrelated=autocorrelated, correlation=correlation)
        start = np.random.default_rng([seed, 1]).integers(20, EVALUATIONS - WITHIN)
        shifted = scaled(log, 1.01 if seed % 2 else 0.99, start)[: start + WITHIN]
        found = [
            one.kind
            for one in episodes(forecast.fit, shifted)
            if one.noticed >= start and one.end is None
        ]
        rows.append(
            {
                "autocorrelated": f"{autocorrelated:.2%}, correlated {correlation}",
                "false alarm": bool(episodes(forecast.fit, log)),
                "caught as a shift": "shift" in found,
                "caught at all": bool(found),
            }
        )
    table = pd.DataFrame(rows).set_index("autocorrelated")
    print(
        f"Percent of {runs} runs of {EVALUATIONS} evaluations with 0.15% noise; the shifts are 1%"
    )
    print(
        (100 * pd.concat([table.groupby("autocorrelated").mean(), table.mean().to_frame("all").T]))
        .round(1)
        .to_string()
    )


def real(folder):
    for case in sorted((folder / "cases").iterdir()):
        hero = pd.read_csv(case / "hero.csv")
        if hero["run"].is_unique:
            continue
        tracking = bf.track(bf.forecast(bf.fit(case / "ladder.csv"), hero).fit, hero)
        alarms = tracking.alarms.assign(
            share=lambda a, hero=hero: (
                a["tokens"] / a["run"].map(hero.groupby("run")["total_tokens"].first())
            )
        )
        print(f"\n{case.name}: {len(alarms)} alarms in {hero['run'].nunique()} runs")
        if len(alarms):
            print(alarms[[*SHOWN, "share"]].to_string(index=False))


def marin(fit, folder):
    fit = bf.forecast(fit, MARIN / "hero.csv").fit
    log, events = (
        pd.read_csv(folder / "extra/marin535b_as_logged.csv"),
        folder / "extra/marin535b_events.csv",
    )
    for until in (200_000, 270_000, np.inf):
        for declared in (None, events):
            tracking = bf.track(fit, log[log["step"] <= until], events=declared)
            how = "with" if declared else "without"
            print(f"\nMarin as logged, up to step {until:,}, {how} events")
            print(
                tracking.alarms[SHOWN].to_string(index=False)
                if len(tracking.alarms)
                else "no alarms"
            )
    print(
        tracking.events.dropna(subset="median")[
            ["step", "kind", "median", "lower_90", "upper_90"]
        ].to_string()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--only", choices=["simulated", "real", "marin"])
    args = parser.parse_args()
    fit = bf.fit(MARIN / "ladder.csv")
    if args.only in (None, "marin"):
        marin(fit, args.ladders)
    if args.only in (None, "real"):
        real(args.ladders)
    if args.only in (None, "simulated"):
        simulated(fit, args.runs)


if __name__ == "__main__":
    main()
