"""The exponent of the best size on compute for the runs behind Epoch's refit of Chinchilla, which gave 0.51.

python -m tests.benchmarks.allocation FOLDER [--model NAME]
"""

import argparse
from pathlib import Path

import bayes_forecast as bf

EPOCH, WIDEST, CHINCHILLA_FLOPS = 0.51, 0.12, 5.76e23


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path, help="the folder with extra/chinchilla_240.csv")
    parser.add_argument("--model", action="append")
    args = parser.parse_args()
    for model in args.model or ("default", "chinchilla", "textbook"):
        fit = bf.fit(args.ladders / "extra" / "chinchilla_240.csv", model=model)
        result = bf.allocate(fit, total_flops=CHINCHILLA_FLOPS)
        median, low, high = result.best.loc["exponent", ["median", "lower_90", "upper_90"]]
        verdict = "met" if low <= EPOCH <= high and high - low < WIDEST else "missed"
        print(f"{model}: exponent {median:.3f} [{low:.3f}, {high:.3f}], {high - low:.3f} wide: {verdict}\n{result}")


if __name__ == "__main__":
    main()
