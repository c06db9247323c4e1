"""Backtest the paired differences of options.csv on real pairs of heroes.

    python -m tests.benchmarks.options LADDERS [--laplace]

LADDERS is the folder that holds cases/.
"""

import argparse
import warnings
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

import pandas as pd

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit


@cache
def fitted(case, laplace):
    if laplace:
        return laplace_fit(bf.load_model("default"), bf.read_ladder(case / "ladder.csv"))
    return bf.fit(case / "ladder.csv")


def plan_of(run):
    return run[:1].drop(columns=["tokens", "step", "loss"], errors="ignore")


def outcome(run):
    return run.sort_values("tokens")["loss"].iloc[-1] if "tokens" in run else run["loss"].iloc[0]


def scored(option, base, other):
    """In percent of the loss."""
    scale = 100 / outcome(base)
    truth = scale * (outcome(other) - outcome(base))
    lower, upper = scale * option["difference_lower_90"], scale * option["difference_upper_90"]
    return {
        "truth": truth,
        "error": abs(scale * option["difference"] - truth),
        "width_90": upper - lower,
        "in_90": 100.0 * (lower <= truth <= upper),
        "right_side": 100 * abs((truth > 0) - option["probability_better"]),
    }


def forks(fit, runs):
    """Each cooldown against each longer run on its trunk, tracked up to the fork."""
    for short, long in combinations(runs, 2):
        plan = short.iloc[0]
        if plan.get("schedule") == "wsd":
            fork = (1 - plan["decay_fraction"]) * plan["total_tokens"]
            live = long.loc[long["tokens"] <= fork, ["tokens", "loss"]]
            phases = f"decay until={plan['total_tokens']} lr={plan['final_lr_fraction']}"
            if live["tokens"].max() < 0.999 * fork:
                phases = f"stable until={fork}; {phases}"
            issued = bf.forecast(fit, plan_of(long)).fit
            table = bf.track(issued, live, options={"fork": phases}).options.set_index("option")
            yield scored(table.loc["fork"], long, short)


def lengths(fit, runs):
    """Heroes of one size and schedule, each against the next longer one, from their start."""
    for short, long in pairwise(runs):
        first, second = short.iloc[0], long.iloc[0]
        if (
            first["schedule"] in ("cosine", "linear")
            and second["total_tokens"] > first["total_tokens"]
        ):
            issued = bf.forecast(fit, plan_of(short), batch_tokens=1e6)
            warmup = issued.hero.plans["warmup_tokens"].fillna(0).iloc[0]
            step = max(warmup, 0.001 * first["total_tokens"]) // 1e6
            # One evaluation in the warm-up, which the update does not use.
            live = pd.DataFrame({"step": [step], "loss": [issued.table["median"].max()]})
            tracking = bf.track(
                issued.fit, live, replan_from=step, total_tokens=second["total_tokens"]
            )
            yield scored(tracking.options.set_index("option").loc["new plan"], short, long)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--laplace", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bf.ForecastWarning)
    rows = []
    for case in sorted((args.ladders / "cases").iterdir()):
        hero = pd.read_csv(case / "hero.csv")
        if not {"params", "total_tokens", "schedule"} <= set(hero):
            continue
        for _, same_size in hero.sort_values("total_tokens", kind="stable").groupby("params"):
            runs = [run for _, run in same_size.groupby("run", sort=False)]
            for kind in (forks, lengths) if len(runs) > 1 else ():
                for row in kind(fitted(case, args.laplace), runs):
                    rows.append({"kind": kind.__name__, "case": case.name, **row})
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    by_kind = table.drop(columns=["case", "truth"]).groupby("kind")
    print(by_kind.mean().assign(pairs=by_kind.size()).round(2).to_string())


if __name__ == "__main__":
    main()
