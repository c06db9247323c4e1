"""Optional clients: importing them, and keeping credentials out of what they report."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from bayes_forecast.errors import InputError
from bayes_forecast.readers.privacy import shown_address

_SECRET_VARIABLES = (
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "DATABRICKS_TOKEN",
)
# W&B's client retries a 429 until its timeout, and then says only that it is busy.
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|too many requests|is busy|deadline exceeded", re.I)
_AUTHORISATION = re.compile(r"\b(?:Basic|Bearer) [\w.~+/=-]{8,}")
_ADDRESS = re.compile(r"[\w+]+://\S+")
_ABSOLUTE_FOLDERS = re.compile(r"(?<![\w:/])/(?:[^\s/'\"]+/)+")


def import_extra(module: str, extra: str, origin: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise InputError(
            f"Reading {origin} needs the {extra} extra. Install it with: "
            f"pip install 'bayes-forecast[{extra}]' (in a checkout: uv sync --extra {extra})",
            code="missing_extra",
        ) from problem


@contextmanager
def client_failures(
    origin: str, advice: str, secrets: Sequence[str] = (), *, has_login: bool = False
) -> Iterator[None]:
    """Turn whatever a client raises into one message, with no cause chained to it.

    A client that was given a login may quote any part of it, so its words are not passed on.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as problem:
        cause = type(problem).__name__ if has_login else without_credentials(str(problem), secrets)
        if isinstance(problem, TimeoutError) or _RATE_LIMIT.search(str(problem)):
            raise InputError(
                f"Cannot read {origin}: the server did not answer in time, which usually means "
                f"its rate limit ({cause}). Try again in a few minutes.",
                code="rate_limited",
            ) from None
        message = f"Cannot read {origin}: {cause}. {advice}"
        raise InputError(message, code="unreadable_source") from None


def without_credentials(text: str, secrets: Sequence[str] = ()) -> str:
    """A client's complaint on one line, without keys, logins or absolute paths."""
    from_environment = [os.environ.get(name, "").strip() for name in _SECRET_VARIABLES]
    for secret in filter(None, [*secrets, *from_environment]):
        text = text.replace(secret, "***")
    text = _ADDRESS.sub(lambda address: shown_address(address[0]), text)
    text = _ABSOLUTE_FOLDERS.sub("", _AUTHORISATION.sub("", text))
    return " ".join(text.split())[:400].rstrip(".")
