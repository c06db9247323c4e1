"""The coupled law in size and learning-rate-weighted tokens, plus what annealing has still to give."""

from typing import Any

from bayes_forecast.model.laws import chinchilla
from bayes_forecast.model.laws.registry import Kind, register_law

PARAMETERS: dict[str, Kind] = {
    **chinchilla.PARAMETERS,
    "coupling": "positive",
    "anneal_gain": "positive",
    "anneal_compute_slope": "real",
    "anneal_ratio_slope": "real",
}


def with_heat(p: Any, x: Any, xp: Any, heat: Any) -> Any:
    """The loss when the share `heat` of the gain from annealing is yet to be collected."""
    floor, room = chinchilla.floor_and_room(p, x)
    left = chinchilla.reducible(p, x, xp, x.log_area, p.coupling)
    trend = p.anneal_compute_slope * (x.log_size + x.log_length)
    trend += p.anneal_ratio_slope * (x.log_length - x.log_size)
    return floor + room * left + p.anneal_gain * heat * xp.sqrt(left) * xp.exp(trend)


def whole_curve(p: Any, x: Any, xp: Any) -> Any:
    return with_heat(p, x, xp, x.recent_lr)


register_law("whole-curve", whole_curve, parameters=PARAMETERS)
