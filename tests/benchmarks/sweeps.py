"""Backtest `tune` on real sweeps: its answers, and its costs and risks at the heroes' own runs.

    python -m tests.benchmarks.sweeps LADDERS

LADDERS is the folder that holds sweeps/. The answers are judged as in score_sweeps.py. The one
prior that was chosen by these scores is chosen again with each family left out.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.tuning.cost import planned_cost
from bayes_forecast.tuning.model import PRIORS
from tests.benchmarks.score_sweeps import Grid, heroes, judge

RIVAL = {"rate_tokens_exponent": PRIORS["rate_tokens_exponent"].range}  # where no batch is stated
MOST_RUNS = 40  # of a hero's grid


def at_heroes_runs(tuning, plan, grid):
    """Brier score of the risk, and how often a stable run's excess is in the cost's interval."""
    rows = []
    for index in np.unique(np.linspace(0, len(grid.at) - 1, MOST_RUNS).astype(int)):
        rate, batch = 2 ** grid.at[index]
        run = {name: float(plan[name]) for name in ("params", "total_tokens")}
        cost = planned_cost(tuning._fit, run | {"peak_lr": rate, "batch_tokens": batch})
        inside = 100.0 * (cost["lower_90"] < grid.excess[index] < cost["upper_90"])
        is_judged = not grid.failed[index] and grid.excess[index] > 0
        rows.append(
            {
                "brier": (cost["probability_diverges"] - grid.failed[index]) ** 2,
                "cost_in_90": inside if is_judged else np.nan,
            }
        )
    return pd.DataFrame(rows).mean().to_dict()


def figures(case, priors=None):
    plans, runs = heroes(case)
    tuning = bf.tune(case / "ladder.csv", pd.DataFrame(plans), priors=priors)
    rows = []
    for plan, grid in zip(plans, map(Grid, runs), strict=True):
        answers = tuning.table[tuning.table["run"] == plan["run"]].set_index("setting")
        judged = judge(grid, answers.to_dict("index"))
        rows.append(judged | at_heroes_runs(tuning, plan, grid))
    return pd.DataFrame(rows).mean(), tuning


def by_family(cases):
    table = pd.DataFrame(cases).T
    return table.groupby(table.index.str.split("-").str[0]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    folder = parser.parse_args().ladders
    shipped = {}
    rival = {}
    for case in sorted((folder / "sweeps").iterdir()):
        shipped[case.name], tuning = figures(case)
        rival[case.name] = shipped[case.name]
        if tuning.runs["batch_tokens"].isna().all():
            rival[case.name], _ = figures(case, RIVAL)

    choices = [by_family(shipped), by_family(rival)]
    left_out = []
    for family in choices[0].index:
        regrets = [choice["regret"].drop(family).mean() for choice in choices]
        left_out.append(choices[np.argmin(regrets)].loc[family])
    print(choices[0].round(2).to_string())
    means = {"shipped": choices[0], "rival": choices[1], "left out": pd.DataFrame(left_out)}
    print(pd.DataFrame({name: each.mean() for name, each in means.items()}).T.round(3).to_string())


if __name__ == "__main__":
    main()
