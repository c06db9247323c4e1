from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.errors import InputError
from bayes_forecast.formatting import format_count
from bayes_forecast.runs.numbers import parse_number

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("23B", 23e9),
        ("18T", 18e12),
        (" 48 B ", 48e9),
        ("1,200,000", 1.2e6),
        ("2.7e24", 2.7e24),
        (".5k", 500),
    ],
)
def test_usual_spellings(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize(
    "text", ["", "B", "1,2", "0,125", "1,20,000", "1.2.3", "nan", "inf", "1e999", "4 MiB"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError):
        parse_number(text)


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_reads_back_exactly(value):
    assert parse_number(repr(value)) == value


@seeded
@given(st.integers(0, 10**27), st.sampled_from([",", "_", " ", "\u00a0", "'"]))
def test_grouped_digits(value, mark):
    assert parse_number(f"{value:,}".replace(",", mark)) == float(value)


@seeded
@given(st.decimals(0, 9999, places=3), st.sampled_from(list(enumerate("KMBT", 1))), st.booleans())
def test_suffixes_are_exact(digits, suffix, spaced):
    power, letter = suffix
    text = f"{digits} {letter.lower()}" if spaced else f"{digits}{letter}"
    assert parse_number(text) == float(digits * Decimal(1000) ** power)


@seeded
@given(st.text() | st.text("0123456789.,eE+-kMB _"))
def test_text_is_a_finite_number_or_an_input_error(text):
    try:
        assert abs(parse_number(text)) < float("inf")
    except InputError as problem:
        assert "23B" in str(problem)


@seeded
@given(st.floats(1e-3, 1e30))
def test_formatted_counts_read_back_to_three_digits(value):
    assert parse_number(format_count(value)) == pytest.approx(value, rel=5.1e-3)


def test_formatted_counts():
    assert [format_count(n) for n in (22.76e9, 18e12, 999_900, 2.7e24, 12)] == [
        "22.8B",
        "18T",
        "1M",
        "2.7e24",
        "12",
    ]
