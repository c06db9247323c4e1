"""Counts as people type them. Standard library only, so that parsing arguments stays instant."""

import math
import re

from bayes_forecast.errors import InputError

_EXPONENTS = {
    **dict.fromkeys(("k", "thousand"), 3),
    **dict.fromkeys(("m", "million"), 6),
    **dict.fromkeys(("b", "g", "bn", "billion"), 9),
    **dict.fromkeys(("t", "trillion"), 12),
}
_NUMBER = re.compile(
    r"""(?P<sign>[+-]?)
    (?P<whole>[1-9]\d{0,2}(?P<group>[,_' ])\d{3}(?:(?P=group)\d{3})*|\d+|(?=\.\d))
    (?P<fraction>\.\d*)?
    (?:e(?P<exponent>[+-]?\d{1,4}))?
    \ ?(?P<suffix>[a-z]*)""",
    re.VERBOSE | re.ASCII,
)
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2019": "'"})


def parse_number(text: str) -> float:
    """Read a finite number such as 23B, 18T, '48 B', 1,200,000 or 2.7e24."""
    match = _NUMBER.fullmatch(" ".join(text.translate(_TYPOGRAPHY).lower().split()))
    if match and (not match["suffix"] or match["suffix"] in _EXPONENTS):
        digits = match["whole"].replace(match["group"] or ",", "") + (match["fraction"] or "")
        # Shifting the exponent, rather than multiplying, makes 22.76B exactly 22760000000.
        exponent = int(match["exponent"] or 0) + _EXPONENTS.get(match["suffix"], 0)
        value = float(f"{match['sign']}{digits}e{exponent}")
        if math.isfinite(value):
            return value
    raise InputError(
        f"{text[:60]!r} is not a finite number. Write it like 23B, 18T, 1,200,000 or 2.7e24.",
        code="bad_number",
    )
