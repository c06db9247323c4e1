"""How well `track` forecasts real heroes: as logged, offset, after an event or a change of plan.

    python -m tests.benchmarks.tracking LADDERS [--only PART] [--fits FOLDER] [--laplace]

LADDERS is the folder that holds cases/ and extra/. Fits are kept in FOLDER, and taken from it the
next time. `--laplace` stands in for the sampler.
"""

import argparse
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit

QUANTILES = {"lower_90": 0.05, "lower_50": 0.25, "median": 0.5, "upper_50": 0.75, "upper_90": 0.95}
OFFSETS = [sign * size for size in (0.03, 0.05, 0.1, 0.2) for sign in (-1, 1)]
OLMO = {"params": 6_887_575_552, "warmup_tokens": 8_388_608_000, "batch_tokens": 4_194_304}
OLMO |= {"total_tokens": "5T", "schedule": "cosine", "final_lr_fraction": 0.1}
OLMO_CUT, OLMO_ANNEAL = 928_646, "decay until_step=940578 lr=0"


class Heroes:
    def __init__(self, ladders, fits, laplace=False):
        self.ladders = ladders
        self.fits = fits
        self.laplace = laplace
        self.olmo_log = pd.read_csv(ladders / "extra/olmo7b_live_with_anneal.csv").set_axis(
            ["step", "loss"], axis=1
        )

    def fit(self, name, case, *hero, **plan):
        path = self.fits / f"{name}.nc"
        if not path.exists():
            ladder = bf.read_ladder(self.ladders / "cases" / case / "ladder.csv")
            fit = laplace_fit(bf.load_model("default"), ladder) if self.laplace else bf.fit(ladder)
            bf.save(bf.forecast(fit, *hero, **plan).fit, path)
        return bf.load(path)

    def olmo(self):
        return self.fit("OLMo", "olmo-13b", **OLMO)

    def with_curves(self):
        for case in sorted((self.ladders / "cases").iterdir()):
            hero = pd.read_csv(case / "hero.csv")
            if (
                "tokens" in hero
                and (progress := hero["tokens"] / hero["total_tokens"]).min() <= 0.3
            ):
                yield (
                    case.name,
                    self.fit(case.name, case.name, hero.drop(columns="loss")),
                    hero,
                    progress,
                )


def figures(table, truth):
    """As score.py has them, by row."""
    misses = np.asarray(truth)[:, None] - table[list(QUANTILES)].to_numpy()
    relative, levels = 100 * misses / np.asarray(truth)[:, None], np.array(list(QUANTILES.values()))
    return pd.DataFrame(
        {
            "signed": -relative[:, 2],
            "error": np.abs(relative[:, 2]),
            "score": 2 * (relative * (levels - (misses < 0))).mean(axis=1),
            "in_50": 100.0 * (misses[:, 1] * misses[:, 3] <= 0),
            "in_90": 100.0 * (misses[:, 0] * misses[:, 4] <= 0),
            "width_90": relative[:, 0] - relative[:, 4],
        },
        index=table.index,
    )


def by_family(cases):
    return cases.groupby(lambda name: name.split("-")[0]).mean()


def seen(heroes, share=0.3):
    rows = {}
    for name, fit, hero, progress in heroes.with_curves():
        table = bf.track(fit, hero.assign(loss=hero["loss"].where(progress <= share))).table
        pairs = pd.MultiIndex.from_frame(hero[["tokens", "loss"]])
        hidden = ~pairs.isin(pairs[progress <= share])  # forks share rows
        rows[name] = figures(table, hero["loss"])[hidden].groupby(hero["run"]).mean().mean()
    cases = pd.DataFrame(rows).T
    return pd.concat(
        [cases, by_family(cases).mean().to_frame(f"mean of families, {share:.0%} seen").T]
    )


def offsets(heroes):
    """The last logged loss of each case's first hero, with the whole log multiplied."""
    rows = []
    for name, fit, hero, progress in heroes.with_curves():
        first = hero[hero["run"] == hero["run"][0]]
        fit, end = bf.forecast(fit, first.drop(columns="loss")).fit, first["tokens"].argmax()
        for share, offset in product((0.3, 0.5), OFFSETS):
            loss = first["loss"] * (1 + offset)
            table = bf.track(fit, first.assign(loss=loss.where(progress <= share))).table
            rows.append(
                {"case": name, "seen": share, "offset": offset, **figures(table, loss).iloc[end]}
            )
    table = pd.DataFrame(rows).set_index("case")
    means = table.groupby(["seen", "offset"]).apply(lambda cases: by_family(cases).mean())
    return pd.concat([means, means.mean().to_frame("all").T])


def gradual(heroes):
    """Each later day's forecast of the step before the 7B's anneal, after a declared 0.04."""
    fit, log, rows = heroes.olmo(), heroes.olmo_log[:-1], {}
    for start, size, onset in product((400_000, 740_000), (0.04, -0.04), (1, 3, 10)):
        changed = log.assign(
            loss=log["loss"] + size * np.clip((log["step"] - start) / (5000 * onset), 0, 1)
        )
        event, days = pd.DataFrame({"step": [start], "event": "mix", "kind": "training"}), []
        for later in (0, 1, 2, 4, 8, 16):
            live = changed.assign(
                loss=changed["loss"].where(changed["step"] <= start + 5000 * (onset + later))
            )
            tracking = bf.track(fit, live, events=event)
            end, truth = tracking.table.iloc[-1], changed["loss"].iloc[-1]
            held = end["lower_90"] <= truth <= end["upper_90"]
            days.append(
                (
                    end["median"] - truth,
                    held,
                    tracking.events["median"][0],
                    len(tracking.open_alarms),
                )
            )
        misses, held, sizes, alarms = np.transpose(days)
        rows[start, size, onset] = {"worst miss": np.abs(misses).max(), "in_90": 100 * held.mean()}
        rows[start, size, onset] |= {
            "least size": sizes.min(),
            "most size": sizes.max(),
            "alarms": alarms.max(),
        }
    return pd.DataFrame(rows).T


def anneal(heroes):
    """OLMo 2 7B, tracked to step 925,000. It ended at 2.483."""
    fit, log = heroes.olmo(), heroes.olmo_log[:-1]
    cosine = f"decay until_step={OLMO_CUT} lr=0.1 shape=cosine horizon=5T"
    phases = f"warmup until_step=2000; {cosine}; {OLMO_ANNEAL}"
    flags = {
        "total_tokens": 940_578 * OLMO["batch_tokens"],
        "schedule": "linear",
        "final_lr_fraction": 0,
    }
    ways = {
        "preregistered": bf.track(bf.forecast(fit, phases=phases).fit, log),
        "replanned as phases": bf.track(fit, log, phases=phases),
        "replanned by flags": bf.track(fit, log, replan_from=OLMO_CUT, **flags),
    }
    rows = {
        name: one.final[["median", "lower_90", "upper_90"]].iloc[0] for name, one in ways.items()
    }
    gains = {
        name: 100 * float((one.draws["loss"][:, -1] < log["loss"].iloc[-1]).mean())
        for name, one in ways.items()
    }
    return pd.DataFrame(rows).T.assign(gains=gains)


def replans(heroes):
    """Real cooldowns that fork from a constant run: issued as constant, and changed at the fork."""
    rows = {}
    for case in ("hagele-mixed", "hagele-new-schedule"):
        hero = pd.read_csv(heroes.ladders / "cases" / case / "hero.csv")
        fit = heroes.fit(case, case, hero.drop(columns="loss"))
        for name, run in hero[hero["schedule"] == "wsd"].groupby("run"):
            plan = run.iloc[0]
            fork = (1 - plan["decay_fraction"]) * plan["total_tokens"]
            constant = pd.DataFrame(
                [{"params": plan["params"], "total_tokens": 2 * plan["total_tokens"]}]
            )
            issued = bf.forecast(
                fit, constant, schedule="constant", warmup_tokens=plan["warmup_tokens"]
            ).fit
            live = run[["tokens"]].assign(loss=run["loss"].where(run["tokens"] <= fork))
            phases = (
                f"warmup until={plan['warmup_tokens']}; stable until={fork}; "
                f"decay until={plan['total_tokens']}"
            )
            rows[case, name] = figures(
                bf.track(issued, live, phases=phases).table, run["loss"]
            ).iloc[-1]
    return pd.DataFrame(rows).T


def main():
    parts = {part.__name__: part for part in (seen, offsets, gradual, anneal, replans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--fits", type=Path)
    parser.add_argument("--laplace", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", bf.ForecastWarning)
    with tempfile.TemporaryDirectory() as scratch:
        heroes = Heroes(args.ladders, args.fits or Path(scratch), args.laplace)
        for name in args.only or parts:
            print(f"\n{name}\n{parts[name](heroes).round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
