"""How much a source may hold. Each refusal names its limit."""

from bayes_forecast.errors import InputError

MAX_DOCUMENT_BYTES = 2 * 2**30
MAX_LINE_LENGTH = 16 * 2**20
MAX_RUNS = 5000
MAX_DEPTH = 100


def check_document_size(origin: str, size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{origin} cannot be streamed and is over the limit of 2 GiB for such files. "
            "Save it as CSV, Parquet or JSON Lines."
        )


def check_line_length(origin: str, line: int, length: int) -> None:
    if length > MAX_LINE_LENGTH:
        raise InputError(f"{origin}, line {line} is longer than the limit of 16 MiB. Write one row or record a line.")


def check_run_count(origin: str, count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"{origin} holds more than the limit of {MAX_RUNS:,} runs. Keep those of one ladder, and check "
            "that the `run` column names runs rather than checkpoints."
        )


def too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested past the limit of {MAX_DEPTH} levels. Save it as flat records.")
