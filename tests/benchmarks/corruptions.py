"""Corrupt real ladders, and count how many of the harmful corruptions end safely.

    python -m tests.benchmarks.corruptions CASES [--only PREFIX ...] [--clean]

CASES is a folder of cases. A corruption is harmful if it moves the median final loss of the largest
hero run by more than half the width of the clean 90% interval, either in a fit of the ladder as it
stands or in the product's own. It ends safely if the product refuses the ladder, or gives a 90%
interval that holds the clean median. All fits are Laplace fits.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.checks import quick_findings
from bayes_forecast.checks.refits import Refit, largest_end
from bayes_forecast.fitting import as_ladder, laplace_fit
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.notes import problems
from bayes_forecast.planning import as_runs, resolve_hero
from bayes_forecast.runs.hero import plan_hero

TOKENS = ["tokens", "total_tokens", "warmup_tokens"]
LOSS_FACTORS = {"largest": (0.5, 0.9, 0.95, 1.05, 1.1, 8), "middle": (0.5, 2), "smallest": (0.125,)}
TOKEN_FACTORS = [("largest", 8), ("largest", 1 / 8), ("larger half", 4), ("all", 1 / 2048)]
FLOPS_FACTORS = [("largest", 3), ("larger half", 1 / 3), ("all", 1e-3)]


def corruptions(table, rng):
    """By kind and name, the table with one fault put in."""
    plans = table.groupby("run", sort=False).last()
    if "total_flops" in plans:
        compute = plans["total_flops"]
    else:
        compute = 6.0 * plans["params"] * plans["total_tokens"]
    levels = plans["loss"][compute.sort_values(kind="stable").index]
    runs = levels.index
    middle = len(runs) // 2
    some = {
        "largest": runs[-1:],
        "middle": runs[[middle]],
        "smallest": runs[:1],
        "larger half": runs[middle:],
        "all": runs,
    }

    def at_levels(new):
        return table.assign(loss=table["loss"] * table["run"].map(pd.Series(new, runs) / levels))

    def scaled(columns, where, factor, source=table):
        factors = np.where(source["run"].isin(some[where]), factor, 1.0)
        return source.assign(**{name: source[name] * factors for name in columns if name in source})

    flat = np.exp(np.log(levels).mean() + 0.002 * rng.standard_normal(len(runs)))
    yield "flat", "flat", at_levels(flat)
    yield "reversed", "reversed", at_levels(levels.to_numpy()[::-1])
    for turn in (1, 2):
        yield "shuffled", f"shuffled {turn}", at_levels(rng.permutation(levels))
    for size in (0.03, -0.1):
        zigzag = 1 + size * (-1.0) ** np.arange(len(runs))
        yield "zigzag", f"zigzag {size:+}", at_levels(levels.to_numpy() * zigzag)
    for where, factors in LOSS_FACTORS.items():
        for factor in factors:
            yield "rung scaled", f"{where} loss x{factor}", scaled(["loss"], where, factor)
    for where, factor in TOKEN_FACTORS if "total_tokens" in table else ():
        yield "tokens", f"{where} tokens x{factor:.3g}", scaled(TOKENS, where, factor)
    counted = table.assign(total_flops=table["run"].map(compute))
    for where, factor in FLOPS_FACTORS:
        corrupted = scaled(["total_flops"], where, factor, counted)
        yield "FLOPs", f"{where} FLOPs x{factor:.3g}", corrupted


def screened(ladder, plan):
    """The product's fit, its hero, and the largest run's final loss."""
    hero, _ = resolve_hero(ladder, None, plan)
    fit = laplace_fit(bf.load_model(), ladder)
    return fit, hero, Refit(fit.main.model).final(largest_end(hero))


def unscreened_median(ladder, plan):
    """That loss from a fit that leaves out no rung and refuses nothing."""
    hero, _ = plan_hero(ladder, plan, {})
    model = LadderModel(bf.load_model(), select_training_data(ladder))
    return Refit(model).final(largest_end(hero))["median"]


def judge(table, plan, clean):
    """How far a corrupted table moves the forecast, in half widths, and how it ends."""
    medians = []
    try:
        ladder = as_ladder(table)
        medians.append(unscreened_median(ladder, plan))
        _, _, final = screened(ladder, plan)
    except bf.InputError as error:
        outcome = f"refused: {error.code}"
    else:
        medians.append(final["median"])
        outcome = "holds" if final["lower_90"] < clean["median"] < final["upper_90"] else "wrong"
    half_width = (clean["upper_90"] - clean["lower_90"]) / 2
    shifts = np.abs(np.array(medians or [np.inf]) - clean["median"]) / half_width
    return {"shift": shifts.max(), "last_shift": shifts[-1], "outcome": outcome}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", nargs="*", default=[""])
    parser.add_argument("--clean", action="store_true", help="only the ladders as they are")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--csv", type=Path)
    args = parser.parse_args()
    codes = {}
    rows = []
    for case in sorted(args.cases.iterdir()):
        if not case.name.startswith(tuple(args.only)):
            continue
        table = pd.read_csv(case / "ladder.csv")
        finished = pd.read_csv(case / "hero.csv")
        plan = as_runs(finished.drop(columns="loss").groupby("run", sort=False).tail(1))
        plan = plan.select([plan.flops.idxmax()])
        fit, hero, clean = screened(as_ladder(table), plan)
        findings = quick_findings(fit, hero)
        codes[case.name] = [f"{each.level} {each.code}" for each in findings if each.level != "ok"]
        for finding in problems(findings):
            print(f"{case.name}: {finding.code}: {finding.text}")
        rng = np.random.default_rng([args.seed, *case.name.encode()])
        for kind, name, corrupted in () if args.clean else corruptions(table, rng):
            place = {"case": case.name, "kind": kind, "name": name}
            rows.append(place | judge(corrupted, plan, clean))

    print(f"\nFindings of the {len(codes)} real ladders:")
    print(pd.Series(codes).explode().value_counts().to_string())
    if rows:
        report(pd.DataFrame(rows))
    if args.csv:
        pd.DataFrame(rows).to_csv(args.csv, index=False)


def report(table):
    harmful = table[table["shift"] > 1]
    wrong = harmful[harmful["outcome"] == "wrong"]
    print("\nWrong:")
    print(wrong[["case", "name", "last_shift"]].round(1).to_string(index=False))
    counts = pd.crosstab(harmful["kind"], harmful["outcome"].str.split(":").str[0], margins=True)
    print(counts.assign(tried=table.groupby("kind").size()).to_string())
    safe = len(harmful) - len(wrong)
    print(f"Safe: {safe} of {len(harmful)} harmful ({safe / len(harmful):.1%}), of {len(table)}")


if __name__ == "__main__":
    main()
