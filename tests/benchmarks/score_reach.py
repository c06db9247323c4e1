"""Score forecasts by how far the hero is from the ladder.

    python -m tests.benchmarks.score_reach LADDERS [--only PREFIX]

Each case in LADDERS/cases is cut three ways, and all go through `COMMAND backtest`:

all   the case as it is
far   its heroes, from the rungs with up to a quarter of the largest's compute
next  its largest size, from the others

The figures are those of score.py, and `signed`, the error with its sign. They are given for each
cut, and for all three by the hero's multiple of the largest rung's compute.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.benchmarks.scoring import EARLY, QUANTILES, find_cases, pinball_losses, scorer_parser

# Where each band ends, in multiples of the largest rung's compute.
BANDS = {"under_10": 10, "from_10": 30, "from_30": 100, "from_100": np.inf}
SAME_SIZE = 1.3  # rungs within this factor of the largest count as its size


def read_table(path):
    return pd.read_csv(path, dtype={"run": str})


def compute(ladder):
    if "total_flops" in ladder:
        return ladder["total_flops"]
    return 6.0 * ladder["params"] * ladder["total_tokens"]


def is_a_ladder(rungs):
    """Whether a cut has left enough runs, and far enough apart, to show a trend."""
    flops = compute(rungs)
    return rungs["run"].nunique() >= 3 and flops.max() >= 2 * flops.min()


def write_cuts(case, folder):
    """Write each cut of the case that leaves a ladder as a case of its own in the folder."""
    ladder = read_table(case / "ladder.csv")
    hero = read_table(case / "hero.csv")
    flops = compute(ladder)
    size = ladder.get("params", np.sqrt(flops))  # size grows about as the root of compute
    is_smaller = size <= size.max() / SAME_SIZE
    cuts = {
        "all": (ladder[flops > 0], hero),
        "far": (ladder[flops <= flops.max() / 4], hero),
        "next": (ladder[is_smaller], ladder[~is_smaller]),
    }
    for cut, (rungs, heroes) in cuts.items():
        if cut == "all" or is_a_ladder(rungs):
            target = folder / f"{case.name}-{cut}"
            target.mkdir(parents=True)
            rungs.to_csv(target / "ladder.csv", index=False)
            heroes.to_csv(target / "hero.csv", index=False)


def summarise(rows):
    """Means over checkpoints, runs, cases and families in turn, in percent."""
    truth = rows["outcome"]
    miss = rows["median"] - truth
    pinball = sum(pinball_losses(truth, rows))
    figures = pd.DataFrame(
        {
            "error": 100 * miss.abs() / truth,
            "signed": 100 * miss / truth,
            "score": 200 * pinball / len(QUANTILES) / truth,
            "in_50": 100.0 * truth.between(rows["lower_50"], rows["upper_50"]),
            "in_90": 100.0 * truth.between(rows["lower_90"], rows["upper_90"]),
            "width_90": 100 * (rows["upper_90"] - rows["lower_90"]) / truth,
        }
    )
    by_run = figures.groupby([rows["family"], rows["case"], rows["run"]]).mean()
    by_case = by_run.groupby(level=["family", "case"]).mean()
    by_family = by_case.groupby(level="family").mean()
    means = by_family.mean()
    means["families"] = len(by_family)
    return means


def by_cut_and_band(checkpoints):
    rows = checkpoints[checkpoints["progress"] >= EARLY]
    cut = rows["case"].str.rsplit("-", n=1).str[-1]
    edges = [0, *BANDS.values()]
    band = pd.cut(rows["times_largest_rung"], edges, labels=list(BANDS), right=False)
    groups = {}
    for grouping in (cut, band):
        for name, part in rows.groupby(grouping, observed=True):
            groups[name] = summarise(part)
    return pd.DataFrame(groups).T


def backtest_cuts(command, cases):
    """The checkpoints of every cut, and the names of the cuts that the command did not forecast."""
    with tempfile.TemporaryDirectory() as scratch:
        cuts = Path(scratch, "cases")
        out = Path(scratch, "out")
        for case in cases:
            write_cuts(case, cuts)
        words = [*command, "backtest", cuts, "--out", out]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
        checkpoints = read_table(out / "checkpoints.csv")
        offered = {cut.name for cut in cuts.iterdir()}
    return checkpoints, sorted(offered - set(checkpoints["case"]))


def main():
    parser = scorer_parser(__doc__)
    args = parser.parse_args()
    cases = find_cases(args.ladders / "cases", args.only)
    if not cases:
        parser.error("no case matches")

    checkpoints, refused = backtest_cuts(args.command, cases)
    table = by_cut_and_band(checkpoints)
    print(table.round(2).to_string())
    print("Not forecast:", ", ".join(refused) or "none")
    if args.json:
        record = {"groups": table.to_dict("index"), "refused": refused}
        args.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
