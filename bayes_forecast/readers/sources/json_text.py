"""Parsing and flattening JSON within the limits."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayes_forecast.readers.limits import MAX_DEPTH, too_deep
from bayes_forecast.readers.table import Record

_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]++')
_WRAPPERS = ("metrics", "summary", "config")


def parse(text: str, place: str) -> Any:
    """Parse JSON, bare NaN included. Raises ValueError if it is not JSON."""
    if text.count("{") + text.count("[") > MAX_DEPTH:
        brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
        opens = (brackets == ord("{")) | (brackets == ord("["))
        if np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise too_deep(place)
    return json.loads(text)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Record:
    """Nested keys joined by slashes. Wrappers such as "metrics" add nothing to a name."""
    flat: Record = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if not prefix and key in _WRAPPERS else f"{prefix}{key}/")
        else:
            flat[prefix + key] = value
    return flat
