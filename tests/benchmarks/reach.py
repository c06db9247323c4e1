"""Calibrate the default, and score every cut of every ladder with its own family left out.

    python -m tests.benchmarks.reach LADDERS [OUT]

The calibration itself is saved in OUT, if that is given. Its variant.toml is models/default.toml.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import bayes_forecast as bf
from bayes_forecast.evaluation.backtesting import score_cases
from bayes_forecast.evaluation.cases import case_folders, cuts_of, read_case
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.model.variants import FOLDER

FIGURES = ["families", "error", "signed_error", "score", "in_50", "in_90", "width_90"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("out", type=Path, nargs="?")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bf.ForecastWarning)

    calibration = bf.calibrate(args.ladders / "cases", model=FOLDER / "start" / "default.toml")
    if args.out:
        bf.save(calibration, args.out, overwrite=True)
    cuts = {}
    for folder in case_folders(args.ladders / "cases"):
        cuts |= {cut.name: cut for cut in cuts_of(read_case(folder)).values()}
    variants = {name: calibration.variants_without[cut.family] for name, cut in cuts.items()}
    scored = score_cases(cuts, {"left out": variants}, 0.0, DEFAULT_SEED, None, None)

    cut = scored.table["case"].str.rpartition("-")[2]
    by_family = scored.table.groupby([cut, "family"])[FIGURES[1:]].mean()
    by_cut = by_family.groupby(level=0).mean().assign(families=by_family.groupby(level=0).size())
    print(pd.concat([by_cut, scored.distances.set_index("distance")])[FIGURES].round(2))
    print(by_family.loc["all"].round(2))
    print(f"{len(cuts) - len(scored.table)} of {len(cuts)} cuts were refused.")
    print("The sampler failed on", list(scored.table["case"][~scored.table["sampler_ok"]]))


if __name__ == "__main__":
    main()
