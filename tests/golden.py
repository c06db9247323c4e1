"""Write golden files: saved fits, each with the numbers that it gave on the day.

    python tests/golden.py FOLDER [NAME ...]

Without names it writes those of `USUAL`. It uses the public API alone, so any release can run it. A
release's files are never written again.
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
DRAWS = 25
DEPTH_PARAMETERS = {
    "floor_share": "share",
    "amplitude": "positive",
    "gamma": "exponent",
    "depth_gain": "real",
}


def true_loss(params, tokens):
    return 1.5 + 0.7 * (params / 3e8) ** -0.25 + 0.7 * (tokens / 6e9) ** -0.22


def ladder():
    share = np.linspace(0.2, 1, 5)
    runs = []
    for params, ratio in ((5e7, 20), (1e8, 60), (2e8, 20), (4e8, 40), (8e8, 20)):
        tokens = share * ratio * params
        loss = true_loss(params, tokens) + 0.06 * (1 + np.cos(np.pi * share))
        run = {
            "run": f"{params / 1e6:.0f}M",
            "params": params,
            "total_tokens": ratio * params,
            "schedule": "cosine",
            "tokens": tokens,
            "loss": loss * (1 + 0.001 * np.sin(tokens)),
        }
        runs.append(pd.DataFrame(run))
    return pd.concat(runs, ignore_index=True)


def live_log(factors):
    """Half of the hero's run, close to its expected curve, times a factor for each metric."""
    share = np.linspace(0.1, 0.5, 9)
    tokens = share * 160e9
    loss = true_loss(8e9, tokens) + 0.04 * (1 + np.cos(np.pi * share))
    metrics = {name: loss * factor for name, factor in factors.items()}
    return pd.DataFrame({"tokens": tokens, **metrics})


def depth_law(p, x, xp):
    floor = p.floor_share * x.lowest_loss
    log_reducible = -p.gamma * (x.log_size + x.log_tokens) - p.depth_gain * xp.log(x.depth / 16)
    return floor + p.amplitude * (1 - floor) * xp.exp(log_reducible)


def register_depth_law():
    bf.register_law("golden-depth", depth_law, parameters=DEPTH_PARAMETERS)


def default():
    dates = {"tokens_per_day": "10B", "start_date": "2026-03-01"}
    return bf.forecast(bf.fit(ladder(), draws=DRAWS), **HERO, **dates).fit


def planned():
    """Terms that the rungs inform, terms that only the hero has, and a range for the floor."""
    fit = bf.fit(ladder().assign(unique_tokens=2e9), floor=(1.2, 1.6), draws=DRAWS)
    phases = "warmup until=1%; stable until=80%; decay mix=new"
    return bf.forecast(fit, **HERO, unique_tokens="40B", total_params="100B", phases=phases).fit


def metrics():
    table = ladder()
    loss = table.pop("loss")
    domains = table.assign(loss_web=1.1 * loss, loss_code=0.6 * loss)
    return bf.forecast_metrics(bf.fit_metrics(domains, draws=DRAWS), **HERO).fit


def own_law():
    """A law that reads a column of the user's, beside a column that nothing reads."""
    register_depth_law()
    variant = bf.load_model("compute").with_law("golden-depth", {"depth_gain": (-0.05, 0.05)})
    table = ladder()
    table["depth"] = np.log2(table["params"] / 1e6).round()
    table["output_dir"] = "/srv/runs/" + table["run"]
    return bf.forecast(bf.fit(table, model=variant, draws=DRAWS), **HERO, depth=13).fit


def own_priors():
    import pymc as pm

    priors = {"alpha": pm.Gamma.dist(mu=0.25, sigma=0.03), "beta": (0.2, 0.24), "coupling": 1.0}
    return bf.forecast(bf.fit(ladder(), priors=priors, draws=DRAWS), **HERO).fit


def handed_in():
    import xarray as xr

    fit = bf.fit(ladder(), draws=DRAWS)
    trace = xr.DataTree.from_dict({"posterior": fit.posterior})
    return bf.forecast(bf.from_pymc(trace, fit), **HERO).fit


def no_last_checkpoint():
    plan = pd.DataFrame({"params": 8e9, "total_tokens": 160e9, "tokens": [16e9, 40e9, 80e9]})
    return bf.forecast(bf.fit(ladder(), draws=DRAWS), plan).fit


FITS = (default, planned, metrics, own_law, own_priors, handed_in, no_last_checkpoint)
USUAL = ("default", "planned", "metrics", "own-law")


def numbers(fit):
    """The issued quantiles by checkpoint, and the law's constants; of several metrics, by name."""
    if isinstance(fit, bf.MetricsFit):
        return {name: numbers(one) for name, one in fit.fits.items()}
    return {
        "issued": bf.forecast(fit).table[QUANTILES].to_numpy().round(6).tolist(),
        "law": fit.law.table["median"].to_dict(),
    }


def write_sums(folder):
    paths = sorted([*folder.glob("*.nc"), *folder.glob("*.toml")])
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in paths]
    (folder / "SHA256SUMS").write_text("".join(lines))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for make in FITS:
        name = make.__name__.replace("_", "-")
        if name in (sys.argv[2:] or USUAL):
            fit = make()
            (path,) = bf.save(fit, folder / f"{name}.nc", overwrite=True)
            path.with_suffix(".json").write_text(json.dumps(numbers(fit)) + "\n")
    write_sums(folder)
