"""Backtest the terms for repeats, sparsity and mixes, plans in phases, and the best of a sweep.

    python -m tests.benchmarks.plans LADDERS [--only repeats] [--vague] [--laplace]

LADDERS has the folders of cases repeats/, sparsity/ and phases/, and extra/ with
multipower_schedules.csv and steplaw_sweep.csv. The terms' default priors were set with those cases
in view, so `--vague` replaces them by wide ones that owe the cases nothing. `--laplace` stands in
for the sampler.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import bayes_forecast as bf
from bayes_forecast.evaluation.cases import read_cases
from bayes_forecast.evaluation.scores import score_checkpoints
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.runs.sweeps import keep_best

PARTS = ("repeats", "sparsity", "phases", "schedules", "sweep")
# Around Muennighoff et al.'s 15 epochs, a penalty in proportion to repeats x params / unique
# tokens, and no fading.
VAGUE = {
    "repeat_limit": (2, 110),
    "overfit": (0.002, 0.5),
    "overfit_epoch_power": (0.4, 2.5),
    "overfit_size_power": (0.4, 2.5),
    "overfit_scale_power": (-0.7, 0.7),
    "sparsity_gain": (0.1, 1.5),
    "sparsity_fade": (0.005, 0.5),
}
STEP_TOKENS, SECOND_STAGE, PEAK = (
    524_288,
    8000,
    30,
)  # of the Multi-Power runs; their names give rates in 1e-5
TUNED = {"params": 1_073_741_824, "total_tokens": 56.9e9}
TUNED_LOSS = 2.121


def figures(forecast, truth):
    """In percent: over each run's checkpoints past its first tenth, and then over the runs."""
    table = forecast.table
    scores = score_checkpoints(table, truth, table["progress"])[
        ["error", "score", "in_90", "width_90"]
    ]
    return scores.groupby(table["run"]).mean().mean()


def cases(folder, fit):
    scores = {
        case.name: figures(bf.forecast(fit(case.ladder), case.hero), case.outcomes)
        for case in read_cases(folder)
    }
    table = pd.DataFrame(scores).T
    table.loc[folder.name] = table.mean()
    return table


def schedules(path, fit):
    """From the constant and cosine runs to those that drop their rate at once and carry on."""
    runs = pd.read_csv(path)
    heroes = runs[runs["run"].str.contains("wsdcon")].reset_index(drop=True)
    phases = [
        f"warmup until={warmup}; stable until_step={SECOND_STAGE}; "
        f"stable lr={int(name.split('_')[1]) / PEAK}"
        for name, warmup in zip(heroes["run"], heroes["warmup_tokens"], strict=True)
    ]
    plan = heroes.drop(columns=["lr", "loss"]).assign(phases=phases, batch_tokens=STEP_TOKENS)
    fitted = fit(bf.read_ladder(runs[runs["run"].str.contains("constant|cosine")]))
    later = heroes["tokens"] > SECOND_STAGE * STEP_TOKENS
    parts = {"two-stage": later | True, "second stage alone": later}
    scores = {
        name: figures(bf.forecast(fitted, plan[rows]), heroes["loss"][rows].to_numpy())
        for name, rows in parts.items()
    }
    return pd.DataFrame(scores).T


def sweep(path, fit):
    ladder = bf.read_ladder(path)
    final = bf.forecast(fit(keep_best(ladder)), **TUNED).final
    return final[["median", "lower_90", "upper_90"]].assign(outcome=TUNED_LOSS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--model", default="default")
    parser.add_argument("--vague", action="store_true")
    parser.add_argument("--laplace", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bf.ForecastWarning)
    variant = bf.load_model(args.model).with_priors(VAGUE if args.vague else None)

    def fit(ladder):
        return laplace_fit(variant, ladder) if args.laplace else bf.fit(ladder, model=variant)

    for part in args.only:
        if part == "schedules":
            table = schedules(args.ladders / "extra" / "multipower_schedules.csv", fit)
        elif part == "sweep":
            table = sweep(args.ladders / "extra" / "steplaw_sweep.csv", fit)
        else:
            table = cases(args.ladders / part, fit)
        print(table.round(3 if part == "sweep" else 2).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
