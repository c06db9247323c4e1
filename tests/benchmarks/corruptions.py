"""Corrupt real ladders, and count how many of those that move the forecast get a refusal or a problem.

    python -m tests.benchmarks.corruptions CASES [--only PREFIX ...] [--clean] [--sample]

CASES is a folder of cases. A corruption moves a forecast if the median for the end of the largest hero run changes by
more than half the width of the clean 90% interval. The fits are Laplace fits, unless --sample is given.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.checks import quick_findings
from bayes_forecast.checks.refits import largest_end
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.forecasting import resolve_hero
from bayes_forecast.notes import problems
from bayes_forecast.prediction import sample_heroes


def corruptions(table, rng):
    """By kind and name, the table with one fault put in."""
    plans = table.groupby("run", sort=False).last()
    compute = (
        plans["total_flops"]
        if "total_flops" in plans
        else 6.0 * plans["params"] * plans["total_tokens"]
    )
    levels = plans["loss"][compute.sort_values(kind="stable").index]
    runs, turns = levels.index, (-1.0) ** np.arange(len(plans))
    some = {"largest": runs[-1:], "middle": runs[[len(runs) // 2]], "smallest": runs[:1]}

    def at_levels(new):
        return table.assign(loss=table["loss"] * table["run"].map(pd.Series(new, runs) / levels))

    def scaled(columns, which, factor, source=table):
        factors = np.where(source["run"].isin(which), factor, 1.0)
        return source.assign(**{name: source[name] * factors for name in columns if name in source})

    yield (
        "flat",
        "flat",
        at_levels(np.exp(np.log(levels).mean() + 0.002 * rng.standard_normal(len(runs)))),
    )
    yield "reversed", "reversed", at_levels(levels.to_numpy()[::-1])
    for turn in (1, 2):
        yield "shuffled", f"shuffled {turn}", at_levels(rng.permutation(levels))
    for size in (0.03, -0.1):
        yield "zigzag", f"zigzag {size:+}", at_levels(levels.to_numpy() * (1 + size * turns))
    for where, factors in (
        ("largest", (0.5, 0.9, 0.95, 1.05, 1.1, 8)),
        ("middle", (0.5, 2)),
        ("smallest", (0.125,)),
    ):
        for factor in factors:
            yield "rung scaled", f"{where} loss x{factor}", scaled(["loss"], some[where], factor)
    some |= {"larger half": runs[len(runs) // 2 :], "all": runs}
    if "total_tokens" in table:
        for where, factor in (
            ("largest", 8),
            ("largest", 1 / 8),
            ("larger half", 4),
            ("all", 1 / 2048),
        ):
            yield "tokens", f"{where} tokens x{factor:.3g}", scaled(TOKENS, some[where], factor)
    counted = table.assign(total_flops=table["run"].map(compute))
    for where, factor in (("largest", 3), ("larger half", 1 / 3), ("all", 1e-3)):
        yield (
            "FLOPs",
            f"{where} FLOPs x{factor:.3g}",
            scaled(["total_flops"], some[where], factor, counted),
        )


TOKENS = ["tokens", "total_tokens", "warmup_tokens"]


def outcome(table, plan, sample):
    """The fit, its hero, and the quantiles at 5%, 50% and 95% of the largest run's final loss."""
    fit = bf.fit(table) if sample else laplace_fit(bf.load_model(), bf.read_ladder(table))
    hero, _ = resolve_hero(fit.ladder, None, plan)
    return fit, hero, np.quantile(sample_heroes(fit, largest_end(hero), 4000)[1], [0.05, 0.5, 0.95])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", nargs="*", default=[""])
    parser.add_argument("--clean", action="store_true", help="only the ladders as they are")
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--csv", type=Path)
    args = parser.parse_args()
    rows = []
    for case in sorted(
        path for path in args.cases.iterdir() if path.name.startswith(tuple(args.only))
    ):
        table, finished = pd.read_csv(case / "ladder.csv"), pd.read_csv(case / "hero.csv")
        plan = finished.drop(columns="loss").groupby("run", sort=False).tail(1)
        fit, hero, (low, median, high) = outcome(table, plan, args.sample)
        findings = quick_findings(fit, hero)
        codes = [each.code for each in findings if each.level != "ok"]
        rows.append(
            {
                "case": case.name,
                "kind": "clean",
                "caught": bool(problems(findings)),
                "codes": " ".join(codes),
            }
        )
        for own in (each.values for each in findings if each.code == "priors_overrule"):
            truth = finished["loss"][finished["run"] == own["run"]].iloc[-1]
            rows[-1] |= {
                "error": 100 * abs(median / truth - 1),
                "own_error": 100 * abs(own["median"] / truth - 1),
            }
        for finding in problems(findings):
            print(f"{case.name}: {finding.code}: {finding.text}")
        rng = np.random.default_rng([args.seed, *case.name.encode()])
        for kind, name, corrupted in () if args.clean else corruptions(table, rng):
            try:
                fit, hero, (_, moved, _) = outcome(corrupted, plan, args.sample)
                shift = abs(moved - median) / ((high - low) / 2)
                codes = (
                    [each.code for each in problems(quick_findings(fit, hero))] if shift > 1 else []
                )
            except bf.InputError as error:
                shift, codes = np.inf, [f"refused:{error.code}"]
            found = {"shift": shift, "caught": bool(codes), "codes": " ".join(codes)}
            rows.append({"case": case.name, "kind": kind, "name": name, **found})
    table = pd.DataFrame(rows)
    if args.csv:
        table.to_csv(args.csv, index=False)
    report(table)


def report(table):
    clean = table[table["kind"] == "clean"]
    print(
        f"\n{clean['caught'].sum()} of {len(clean)} real ladders get a problem. Problems and notes by code:"
    )
    print(clean["codes"].str.split().explode().value_counts().to_string())
    if "own_error" in clean:
        errors = clean[["error", "own_error"]].dropna()
        closer = (errors["error"] < errors["own_error"]).sum()
        print(
            f"Of {len(errors)} overruled ladders, the forecast was closer in {closer}. Mean error in percent:"
        )
        print(errors.mean().round(1).to_string())
    if "shift" in table:
        moved = table[table["shift"] > 1]
        print(
            "\nMissed:",
            moved[~moved["caught"]][["case", "name", "shift"]].round(1).to_string(index=False),
            sep="\n",
        )
        counts = moved.groupby("kind")["caught"].agg(moved="size", caught="sum")
        print(counts.assign(tried=table.groupby("kind").size()).to_string())
        print(f"Caught {moved['caught'].sum()} of {len(moved)}: {moved['caught'].mean():.1%}")


if __name__ == "__main__":
    main()
