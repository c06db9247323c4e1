"""Numbers and names as text. Standard library only, so that parsing arguments stays instant."""

import math
import unicodedata

_SUFFIXES = (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3))
_CONTROL_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_DIRECTION_MARKS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def format_count(value: float) -> str:
    """Three significant digits, as in 22.8B, 18T or 2.7e24. `parse_number` reads it back."""
    if not math.isfinite(value):
        return str(value)
    rounded = float(f"{value:.3g}")
    if abs(rounded) >= 1e15:
        return f"{rounded:.3g}".replace("e+", "e")
    for suffix, size in _SUFFIXES:
        if abs(rounded) >= size:
            return f"{rounded / size:.3g}{suffix}"
    return f"{rounded:.3g}"


def flops_text(value: float) -> str:
    """Three significant digits with an exponent, as in 2.7e24."""
    return f"{value:.3g}".replace("e+", "e")


def loss_text(value: float) -> str:
    """Four significant digits, whatever the unit."""
    return f"{value:#.4g}".rstrip(".")


def probability_text(probability: float) -> str:
    """A percentage that never rounds to certainty, as in 37% or 'over 99%'."""
    if probability > 0.99:
        return "over 99%"
    if probability < 0.01:
        return "under 1%"
    return f"{probability:.0%}"


def short_label(metric: str, most: int = 32) -> str:
    """A long metric's name without its leading folders, as in …/c4_en/loss."""
    parts = metric.split("/")
    while len("/".join(parts)) > most and len(parts) > 2:
        parts.pop(0)
    kept = "/".join(parts)
    return metric if kept == metric else f"…/{kept}"


def printable(text: object) -> str:
    """Text on one line, with control characters spelt out so that no terminal acts on them."""
    return "".join(_spelt_out(letter) for letter in str(text))


def _spelt_out(letter: str) -> str:
    if unicodedata.category(letter) in _CONTROL_CATEGORIES or letter in _DIRECTION_MARKS:
        return ascii(letter)[1:-1]
    return letter
