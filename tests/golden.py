"""The questions that every golden fit is asked, and the script with which a release writes its golden files.

    python tests/golden.py FOLDER

It uses the public API alone, so any release can run it. Files that have been written are never written again.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf

QUANTILES = ["lower_90", "lower_50", "median", "upper_50", "upper_90"]
HERO = {"params": "8B", "total_tokens": "160B", "every_tokens": "40B"}
WHAT_IFS = {
    "issued": {},
    "shorter": {"total_tokens": "100B"},
    "larger": {"params": "30B", "total_tokens": "2T"},
    "wsd": {"schedule": "wsd", "every_tokens": "16B"},
    "linear": {"schedule": "linear"},
    "constant": {"schedule": "constant"},
}
DRAWS = 25


def ladder():
    share, runs = np.linspace(0.2, 1, 5), []
    for params, ratio in ((5e7, 20), (1e8, 60), (2e8, 20), (4e8, 40), (8e8, 20)):
        tokens = share * ratio * params
        loss = (
            1.5
            + 0.7 * (params / 3e8) ** -0.25
            + 0.7 * (tokens / 6e9) ** -0.22
            + 0.06 * (1 + np.cos(np.pi * share))
        )
        plan = {
            "run": f"{params / 1e6:.0f}M",
            "params": params,
            "total_tokens": ratio * params,
            "schedule": "cosine",
        }
        runs.append(
            pd.DataFrame({**plan, "tokens": tokens, "loss": loss * (1 + 0.001 * np.sin(tokens))})
        )
    return pd.concat(runs, ignore_index=True)


def live_log(factors):
    """Half of the hero's run, close to its course."""
    share = np.linspace(0.1, 0.5, 9)
    loss = (
        1.5
        + 0.7 * (8e9 / 3e8) ** -0.25
        + 0.7 * (share * 160 / 6) ** -0.22
        + 0.04 * (1 + np.cos(np.pi * share))
    )
    return pd.DataFrame(
        {"tokens": share * 160e9} | {name: loss * factor for name, factor in factors.items()}
    )


def answers(fit):
    """The quantiles of each what-if's checkpoints, and of the end of the run as `track` updates it."""
    many = isinstance(fit, bf.MetricsFit)
    forecast, track = (bf.forecast_metrics, bf.track_metrics) if many else (bf.forecast, bf.track)
    tables = {name: forecast(fit, **plan).table for name, plan in WHAT_IFS.items()}
    tables["track"] = track(
        fit, live_log({"loss_web": 1.1, "loss_code": 0.6} if many else {"loss": 1})
    ).final
    return {name: table[QUANTILES].to_numpy().round(6).tolist() for name, table in tables.items()}


def planned_fits(table):
    """What format 2 added: terms that the rungs inform, terms that only the hero has, and a range for the floor."""
    repeated = table.assign(unique_tokens=2e9, phase_start_tokens=0.8 * table["total_tokens"])
    yield (
        "repeats-and-mix",
        bf.forecast(bf.fit(repeated, draws=DRAWS), **HERO, unique_tokens="40B").fit,
    )
    plan = {
        "unique_tokens": "20B",
        "total_params": "100B",
        "phases": "warmup until=1%; stable until=80%; decay mix=new",
    }
    yield (
        "hero-alone",
        bf.forecast(bf.fit(table, floor=(1.2, 1.6), draws=DRAWS), **HERO, **plan).fit,
    )


def issued_fits():
    table = ladder()
    for name in bf.list_models():
        yield name, bf.forecast(bf.fit(table, model=name, draws=DRAWS), **HERO).fit
    yield "pinned-floor", bf.forecast(bf.fit(table, floor=1.4, draws=DRAWS), **HERO).fit
    finals = table[table["tokens"] == table["total_tokens"]].drop(columns="schedule")
    yield "final-losses", bf.forecast(bf.fit(finals, draws=DRAWS), **HERO).fit
    sparse = table.assign(total_params=table["params"] * (1 + table["params"] / 1e8))
    yield "sparse", bf.forecast(bf.fit(sparse, draws=DRAWS), **HERO, total_params="200B").fit
    if hasattr(bf, "from_pymc"):
        yield from planned_fits(table)
    compared = bf.compare(table, models=["default", "annealing", "coupled"], draws=DRAWS)
    yield "combination", bf.forecast(compared.fit, **HERO).fit
    domains = table.assign(loss_web=1.1 * table["loss"], loss_code=0.6 * table["loss"]).drop(
        columns="loss"
    )
    yield "metrics", bf.forecast_metrics(bf.fit_metrics(domains, draws=DRAWS), **HERO).fit


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, fit in issued_fits():
        (path,) = bf.save(fit, folder / f"{name}.nc")
        path.with_suffix(".json").write_text(json.dumps(answers(bf.load(path))) + "\n")
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(folder.iterdir())
    ]
    (folder / "SHA256SUMS").write_text("".join(lines))
