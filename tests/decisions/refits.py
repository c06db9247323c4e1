"""What adding a rung and sampling again really does to the hero's interval."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import bayes_forecast as bf


def width(fit, hero):
    """Of the 90% interval of the hero's final loss, with the Gaussian terms summed, not drawn."""
    forecast = fit.main.predict(fit.main.points(hero)[-1:])
    low, high = (
        brentq(lambda y, level=level: forecast.probability_below(y).mean() - level, -5, 5)
        for level in (0.05, 0.95)
    )
    return np.exp(high) - np.exp(low)


def against_refits(table, outcomes, draws=400, seed=0, errors=2, **request):
    """Each candidate's predicted narrowing, beside the mean over refits with it added."""
    rng = np.random.default_rng(seed)
    fit = bf.fit(table, draws=12 * draws)  # its error is in every figure
    advice = bf.next_rung(fit, **request)
    today, rows = width(fit, advice.hero), []
    for name, predicted in advice.table.set_index("run")["narrowing"].items():
        run = advice.candidates.select([name])
        losses = rng.permutation(bf.forecast(fit, run).draws["loss"].values)[:outcomes]
        larger = [pd.concat([table, run.to_table().assign(loss=loss)]) for loss in losses]
        refits = [bf.fit(ladder, draws=draws, seed=trial) for trial, ladder in enumerate(larger)]
        narrowing = 1 - np.array([width(refit, advice.hero) for refit in refits]) / today
        rows.append((name, predicted, narrowing.mean(), narrowing.std(ddof=1) / np.sqrt(outcomes)))
    found = pd.DataFrame(rows, columns=["run", "predicted", "refitted", "standard_error"])
    allowed = np.maximum(0.2 * found["refitted"].abs(), errors * found["standard_error"])
    return found.assign(agrees=(found["predicted"] - found["refitted"]).abs() <= allowed)
