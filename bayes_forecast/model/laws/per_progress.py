"""A compute law at each share of training, its amplitude and exponent varying smoothly along the run."""

from typing import Any

from bayes_forecast.model.laws import compute
from bayes_forecast.model.laws.chinchilla import floor_and_room
from bayes_forecast.model.laws.registry import register_law


def per_progress(p: Any, x: Any, xp: Any) -> Any:
    floor, room = floor_and_room(p, x)
    to_go = 1 - x.progress
    log_amplitude = compute.log_shape(p, x, xp) + p.bend * to_go * x.progress
    exponent = p.gamma * xp.exp(p.gamma_late_slope * to_go - p.gamma_early_slope * xp.log(x.progress))
    return floor + room * xp.exp(log_amplitude - exponent * (x.log_size + x.log_length))


register_law(
    "per-progress",
    per_progress,
    parameters={
        **compute.PARAMETERS,
        "bend": "real",
        "gamma_late_slope": "real",
        "gamma_early_slope": "real",
    },
)
