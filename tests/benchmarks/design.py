"""Ladders that `design` picks from real runs, against five evenly spaced rungs on the same budget.

    python -m tests.benchmarks.design LADDERS/cases [--sample] [--same-spend] [--only PREFIX]

Every case with at least 25 rungs offers its runs, without their losses, for a third of their cost.
The heroes are then forecast from each choice: by Laplace fits, or with --sample by NUTS. Five rungs
often cannot use up that budget; with --same-spend, `design` gets only what they cost.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.evaluation.cases import case_folders, read_case
from bayes_forecast.evaluation.scores import average, score_checkpoints
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.results import quietly
from bayes_forecast.runs.runset import RunSet

FEWEST_RUNGS = 25
EVEN_RUNGS = 5
FIGURES = ["error", "score", "in_90", "width_90"]


def evenly_spaced(costs, budget):
    """The dearest five rungs within the budget that run evenly in log compute from the smallest."""
    log_costs = np.log(costs.sort_values())
    ladders = []
    for top in log_costs:
        left = log_costs[log_costs <= top]
        chosen = []
        for place in np.linspace(top, log_costs.min(), min(EVEN_RUNGS, len(left))):
            chosen.append((left.drop(chosen) - place).abs().idxmin())
        ladders.append(chosen)
    affordable = [chosen for chosen in ladders if costs[chosen].sum() <= budget]
    return max(affordable, key=lambda chosen: costs[chosen].sum())


def scores_from(case, rungs, sample):
    """The heroes' scores by checkpoint, and the width of the largest one's final interval."""
    ladder = case.ladder.select(rungs)
    fit = quietly(bf.fit, ladder) if sample else laplace_fit(bf.load_model(), ladder)
    forecast = quietly(bf.forecast, fit, case.hero)
    scores = score_checkpoints(forecast.table, case.outcomes, forecast.table["progress"])
    final = forecast.final.set_index("run").loc[case.hero.flops.idxmax()]
    width = 100 * (final["upper_90"] - final["lower_90"]) / final["median"]
    return scores[FIGURES].assign(run=forecast.table["run"]), width


def trial(case, sample, same_spend):
    costs = case.ladder.flops
    budget = costs.sum() / 3
    even = evenly_spaced(costs, budget)
    if same_spend:
        budget = costs[even].sum()
    no_losses = case.ladder.checkpoints.assign(loss=np.nan)
    candidates = RunSet(case.ladder.plans, no_losses)
    design = bf.design(hero=case.hero, budget=budget, candidates=candidates)
    choices = {"design": list(design.table["run"]), "even": even}
    tables = []
    for method, rungs in choices.items():
        scores, width = scores_from(case, rungs, sample)
        facts = {"family": case.family, "case": case.name, "method": method, "rungs": len(rungs)}
        facts["spent"] = costs[rungs].sum() / budget
        facts["predicted_over_real"] = design.width_percent / width if method == "design" else None
        tables.append(scores.assign(**facts).astype({"predicted_over_real": float}))
    return pd.concat(tables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--sample", action="store_true", help="forecast with NUTS")
    parser.add_argument("--same-spend", action="store_true")
    parser.add_argument("--only", default="", metavar="PREFIX")
    args = parser.parse_args()
    folders = [each for each in case_folders(args.cases) if each.name.startswith(args.only)]
    cases = [case for case in map(read_case, folders) if len(case.ladder.plans) >= FEWEST_RUNGS]
    trials = []
    for case in cases:
        try:
            trials.append(trial(case, args.sample, args.same_spend))
        except bf.InputError as error:
            print(f"{case.name} is left out: {error}")
    scores = pd.concat(trials)
    by_case = average(scores, ["run"], keep=["case", "method"])
    print(by_case.round(2).to_string(index=False))
    print(f"\n{len(trials)} cases in {scores['family'].nunique()} families")
    overall = average(scores, ["family", "case", "run"], keep=["method"])
    print(overall.drop(columns="predicted_over_real").round(2).to_string(index=False))
    ratios = by_case["predicted_over_real"].dropna()
    print(f"Predicted over real width: median {ratios.median():.2f}", end="; ")
    print(f"the median miss is {(ratios - 1).abs().median():.0%}")


if __name__ == "__main__":
    main()
