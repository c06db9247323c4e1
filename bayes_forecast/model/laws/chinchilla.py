"""The Chinchilla law in size and tokens seen, and its coupled form."""

from typing import Any

from bayes_forecast.model.laws.registry import Kind, register_law

PARAMETERS: dict[str, Kind] = {
    "floor_share": "share",
    "amplitude": "positive",
    "size_share": "share",
    "alpha": "exponent",
    "beta": "exponent",
}


def floor_and_room(p: Any, x: Any) -> tuple[Any, Any]:
    """The floor, and the loss above it at the ladder's centre."""
    floor = p.floor_share * x.lowest_loss
    return floor, p.amplitude * (1 - floor)


def reducible(p: Any, x: Any, xp: Any, log_data: Any, coupling: Any) -> Any:
    """The loss above the floor, relative to its value at the ladder's centre."""
    # size_share is for 20 tokens a parameter at the centre's compute, where its prior is known; move it to the centre.
    shift = (p.alpha + p.beta) / (2 * coupling) * x.log_overtraining
    size_odds = p.size_share / (1 - p.size_share) * xp.exp(shift)
    terms = size_odds * xp.exp(-p.alpha / coupling * x.log_size) + xp.exp(-p.beta / coupling * log_data)
    return xp.exp(coupling * xp.log(terms / (1 + size_odds)))


def chinchilla(p: Any, x: Any, xp: Any) -> Any:
    floor, room = floor_and_room(p, x)
    return floor + room * reducible(p, x, xp, x.log_tokens, 1.0)


def coupled(p: Any, x: Any, xp: Any) -> Any:
    floor, room = floor_and_room(p, x)
    return floor + room * reducible(p, x, xp, x.log_tokens, p.coupling)


register_law("chinchilla", chinchilla, parameters=PARAMETERS, needs=["sizes"])
register_law("coupled", coupled, parameters={**PARAMETERS, "coupling": "positive"}, needs=["sizes"])
