"""Variants that earlier releases wrote, in today's keys."""

from collections.abc import Mapping

from bayes_forecast.errors import InputError

# Keys that once chose between frozen forms of the model, with the values that were released. There
# is one form now, so they are dropped, and the priors and sizes beside them apply to it.
RETIRED_KEYS = {"law_version": (1,)}
RETIRED_ERROR_KEYS = {"version": (1, 2)}

# The values that the calibrated variants have shipped with. In a saved fit of such a variant they
# were never the user's choice, so a refit takes today's. Add a value here when it is replaced.
RELEASED_PRIORS = {
    "floor_share": [(0.34, 0.66), (0.375, 0.647)],
    "alpha": [(0.158, 0.306), (0.154, 0.285)],
    "beta": [(0.158, 0.306), (0.154, 0.285)],
    "gamma": [(0.075, 0.16)],
    "coupling": [(0.62, 2.1), (0.579, 1.9)],
    "law_scale": [(0.78, 1.28), (0.67, 1.5)],
    "run_scale": [(0.37, 2.7)],
    "surprise": [(0.0004, 0.013), (0.000279, 0.00698)],
}
RELEASED_ERRORS = {
    "law": [0.009, 0.0228],
    "reach": [6.5],
    "shape": [0.015, 0.01],
    "shape_drift": [0.01],
    "run": [0.0025, 0.00237],
    "high_loss": [0.05, 0.0405],
    "early": [0.5],
}


def migrated(settings: Mapping[str, object], source: str = "The variant") -> dict[str, object]:
    """A variant's table from any release, without the keys that have been retired."""
    today = _without(settings, RETIRED_KEYS, source)
    errors = today.get("errors")
    if isinstance(errors, Mapping):
        today["errors"] = _without(errors, RETIRED_ERROR_KEYS, source)
    return today


def _without(
    table: Mapping[str, object], retired: Mapping[str, tuple[int, ...]], source: str
) -> dict[str, object]:
    for key, released in retired.items():
        if key in table and table[key] not in released:
            raise InputError(
                f"{source} has {key} = {table[key]!r}, which no release has had. Remove that key.",
                "bad_variant",
            )
    return {key: value for key, value in table.items() if key not in retired}
