"""Score model variants on real ladders with the scorer's own arithmetic, in one process.

    python -m tests.benchmarks.backtest LADDERS [MODEL ...]

LADDERS is the folder that holds score.py and cases/.
"""

import argparse
import runpy
from pathlib import Path

import pandas as pd

import bayes_forecast as bf

FIGURES = ["error", "score", "in_50", "in_90", "width_90", "early_in_90"]


def backtest(folder, model, **fit_options):
    """The scorer's figures and the sampler's health, for each case that the model can use."""
    scorer, cases = runpy.run_path(str(folder / "score.py")), {}
    for case in sorted((folder / "cases").iterdir()):
        try:
            fit = bf.fit(case / "ladder.csv", model=model, **fit_options)
        except bf.InputError:
            continue
        table = bf.forecast(fit, pd.read_csv(case / "hero.csv").drop(columns="loss")).table
        figures = scorer["summarise"](scorer["read"](case / "hero.csv"), table.to_dict("records"), 0.0)
        health = fit.members[0].health
        divergent = 100 * health.divergences / health.draws
        cases[case.name] = figures | {"r_hat": health.r_hat, "ess": health.ess_bulk, "divergent": divergent}
    return pd.DataFrame.from_dict(cases, orient="index")


def by_family(cases):
    return cases.groupby(cases.index.str.split("-").str[0]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("models", nargs="*", default=bf.list_models())
    args = parser.parse_args()
    results = {model: backtest(args.ladders, model) for model in args.models}
    first, rows = args.models[0], {}
    print(results[first].round(3).to_string(), end="\n\n")
    for model, cases in results.items():
        rows[model] = {"cases": len(cases), **by_family(cases)[FIGURES].mean()}
        rows[model][f"{first} there"] = by_family(results[first].reindex(cases.index))["score"].mean()
        rows[model] |= {"r_hat": cases["r_hat"].max(), "ess": cases["ess"].min(), "divergent": cases["divergent"].max()}
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())


if __name__ == "__main__":
    main()
