"""What the scorers share: rows, the pinball loss, calling a command, and the table of cases.

The scorers judge any command by the files that it writes. They import nothing from the product, so
that a mistake there cannot hide itself here.
"""

import argparse
import csv
import json
import math
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean

QUANTILES = {"lower_90": 0.05, "lower_50": 0.25, "median": 0.5, "upper_50": 0.75, "upper_90": 0.95}
EARLY = 0.10  # checkpoints before this share of a run are kept out of the main figures
TIMEOUT = 900  # seconds for one call
# What a command that fails, hangs or writes a malformed file gives rise to.
FAILURES = (ValueError, TypeError, KeyError, OSError, subprocess.TimeoutExpired)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def without(rows, columns):
    """The rows with those columns hidden."""
    kept = [name for name in rows[0] if name not in columns]
    return [{name: row[name] for name in kept} for row in rows]


def progress(row):
    """The share of its run that a checkpoint has seen. A row without tokens is a final loss."""
    if "tokens" not in row:
        return 1.0
    return float(row["tokens"]) / float(row["total_tokens"])


def read_quantiles(row):
    return {name: float(row[name]) for name in QUANTILES}


def positive_quantiles(row):
    quantiles = read_quantiles(row)
    if not all(0 < low <= high < math.inf for low, high in pairwise(quantiles.values())):
        raise ValueError(f"quantiles are not finite, positive and ordered: {quantiles}")
    return quantiles


def pinball_losses(truth, quantiles):
    """The loss of each of the five quantiles, for one outcome or for a column of them."""
    losses = []
    for name, level in QUANTILES.items():
        # A quantile that is too low pays its level, and one that is too high pays the rest.
        is_too_high = truth < quantiles[name]
        losses.append((truth - quantiles[name]) * (level - is_too_high))
    return losses


def percent_figures(truth, quantiles, unit):
    """Coverage in percent, and the other figures in percent of `unit`."""
    pinball = fmean(pinball_losses(truth, quantiles))
    return {
        "error": 100 * abs(quantiles["median"] - truth) / unit,
        "score": 200 * pinball / unit,  # doubled, so that a point forecast's score is its error
        "in_50": 100.0 * (quantiles["lower_50"] <= truth <= quantiles["upper_50"]),
        "in_90": 100.0 * (quantiles["lower_90"] <= truth <= quantiles["upper_90"]),
        "width_90": 100 * (quantiles["upper_90"] - quantiles["lower_90"]) / unit,
    }


def average(parts):
    """Each figure's mean over the parts that have it."""
    values = defaultdict(list)
    for part in parts:
        for name, value in part.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def timed_call(command, verb, *arguments):
    """Run one verb of the command, and return the seconds that it took."""
    words = [*command, verb, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise ValueError(f"{verb} exited {done.returncode}: {done.stderr.strip()[-300:]}")
    return seconds


def scorer_parser(description):
    """The arguments that every scorer takes."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ladders", type=Path, help="the folder of data")
    parser.add_argument(
        "--command",
        type=shlex.split,
        default=[str(Path(sys.executable).with_name("bayes-forecast"))],
        help="what to score; by default the bayes-forecast beside this Python",
    )
    parser.add_argument("--only", default="", help="run the cases whose name starts with this")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser


def find_cases(folder, prefix):
    return sorted(hero.parent for hero in folder.glob(f"{prefix}*/hero.csv"))


def family_means(by_case):
    """A case's family is its name up to the first hyphen. Its cases share data and count once."""
    members = defaultdict(list)
    for name, figures in by_case.items():
        family = name.split("-")[0]
        members[family].append(figures)
    return {family: average(parts) for family, parts in members.items()}


def print_line(name, figures, columns):
    cells = []
    for column in columns:
        cell = f"{figures[column]:.2f}" if column in figures else "-"
        cells.append(cell.rjust(12))
    print(name.ljust(30) + "".join(cells), flush=True)


def score_cases(cases, run_case, columns, json_path):
    """Print the figures of each case and their mean over families. Return the exit status."""
    print("case".ljust(30) + "".join(column.rjust(12) for column in columns))
    by_case = {}
    failed = []
    for case in cases:
        try:
            by_case[case.name] = run_case(case)
        except FAILURES as problem:
            failed.append(case.name)
            print(f"{case.name:30}FAILED {type(problem).__name__}: {problem}", flush=True)
        else:
            print_line(case.name, by_case[case.name], columns)

    families = family_means(by_case)
    overall = {}
    if failed:
        # A mean of the rest would reward a command for failing on the hard cases.
        print(f"{len(failed)} FAILED, so no mean")
    elif not families:
        print("no case matches")
    else:
        overall = average(families.values())
        print_line(f"mean of {len(families)} families", overall, columns)

    if json_path:
        record = {"cases": by_case, "families": families, "overall": overall, "failed": failed}
        json_path.write_text(json.dumps(record, indent=1))
    return 0 if overall else 1
