"""A law that learns how the loss answers a drop in the learning rate: how late, and how far from linearly."""

from typing import Any

from bayes_forecast.model.laws import default
from bayes_forecast.model.laws.registry import register_law


def annealing(p: Any, x: Any, xp: Any) -> Any:
    # Three memories stand in for the Multi-Power Law's slowly saturating response to each drop.
    quick = p.instant_share * x.lr + (1 - p.instant_share) * x.recent_lr
    felt = p.slow_share * x.slow_lr + (1 - p.slow_share) * quick
    return default.with_heat(p, x, xp, xp.exp(p.lr_power * xp.log(felt + 1e-6)))


register_law(
    "annealing",
    annealing,
    parameters={
        **default.PARAMETERS,
        "instant_share": "share",
        "slow_share": "share",
        "lr_power": "positive",
    },
    needs=["curves", "schedules"],
)
