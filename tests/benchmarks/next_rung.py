"""The narrowing that `next-rung` predicts, against adding each candidate and sampling again.

python -m tests.benchmarks.next_rung [--outcomes 20] [--only marin|final-losses]
"""

import argparse

import pandas as pd

from tests.decisions.refits import against_refits
from tests.ladders import MARIN, simulated_ladder

CASES = {
    "final-losses": lambda: (
        simulated_ladder(checkpoints=1, noise=0.003),
        {"params": "30B", "total_tokens": "600B"},
        [(4e8, 8e9), (1.35e9, 2.7e10), (1.35e9, 1e11), (3e9, 6e10), (7e9, 1.4e11)],
    ),
    "marin": lambda: (
        pd.read_csv(MARIN / "ladder.csv"),
        {"params": "22.76B", "total_tokens": "18T"},
        [(7e8, 5.5e11), (1.3e9, 1.05e12), (2.7e9, 5.5e11), (2.4e9, 1.9e12)],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outcomes", type=int, default=20, help="refits for each candidate")
    parser.add_argument("--only", choices=CASES)
    args = parser.parse_args()
    for name in [args.only] if args.only else CASES:
        ladder, hero, sizes = CASES[name]()
        candidates = pd.DataFrame(sizes, columns=["params", "total_tokens"])
        candidates["run"] = [f"{params / 1e9:g}B-{tokens / 1e9:g}B" for params, tokens in sizes]
        found = against_refits(ladder, args.outcomes, candidates=candidates, **hero)
        print(name, found.round(4).to_string(index=False), sep="\n", flush=True)


if __name__ == "__main__":
    main()
