"""Optional clients: importing them, and keeping credentials out of what they report."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from bayes_forecast.errors import InputError

_SECRET_VARIABLES = (
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "DATABRICKS_TOKEN",
)
# W&B's client retries a 429 until its timeout, and then says only that it is busy.
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|too many requests|is busy|deadline exceeded", re.I)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s#]*=[^\s#]*|\b(?:Basic|Bearer) [\w.~+/=-]{8,}")


def import_extra(module: str, extra: str, origin: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise InputError(
            f"Reading {origin} needs the {extra} extra. Install it with: pip install 'bayes-forecast[{extra}]' "
            f"(in a checkout: uv sync --extra {extra})",
            code="missing_extra",
        ) from problem


def without_credentials(text: str, secrets: tuple[str, ...] = ()) -> str:
    for secret in (*secrets, *(os.environ.get(name, "").strip() for name in _SECRET_VARIABLES)):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return _CREDENTIALS.sub("", text)


@contextmanager
def client_failures(origin: str, advice: str, secrets: list[str]) -> Iterator[None]:
    """Turn whatever a client raises into one message. Servers may echo a key, so the cause is not chained."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as problem:
        cause = " ".join(without_credentials(str(problem), tuple(secrets)).split())[:400].rstrip(
            "."
        )
        if isinstance(problem, TimeoutError) or _RATE_LIMIT.search(cause):
            raise InputError(
                f"Cannot read {origin}: the server did not answer in time, which usually means its rate limit "
                f"({cause}). Try again in a few minutes.",
                code="rate_limited",
            ) from None
        raise InputError(
            f"Cannot read {origin}: {cause}. {advice}", code="unreadable_source"
        ) from None
