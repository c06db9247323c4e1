"""A power law in compute with a floor, and one curve shape for every run."""

from typing import Any

from bayes_forecast.model.laws.chinchilla import floor_and_room
from bayes_forecast.model.laws.registry import Kind, register_law

PARAMETERS: dict[str, Kind] = {
    "floor_share": "share",
    "amplitude": "positive",
    "gamma": "exponent",
    "early_steepness": "real",
    "late_steepness": "real",
}


def log_shape(p: Any, x: Any, xp: Any) -> Any:
    """The log of the loss above the floor, relative to the end of the run."""
    return -p.early_steepness * xp.log(x.progress) + p.late_steepness * (1 - x.progress)


def compute(p: Any, x: Any, xp: Any) -> Any:
    floor, room = floor_and_room(p, x)
    return floor + room * xp.exp(log_shape(p, x, xp) - p.gamma * (x.log_size + x.log_length))


register_law("compute", compute, parameters=PARAMETERS)
