"""Post each change of status in the journal to a webhook, once, and in order.

The journal is the queue: `alerts.json` holds only how far along it the webhook has been told. The
webhook's address is a secret, so no message or file has it, nor any text that came from the server.
"""

import json
import os
import re
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError

from bayes_forecast.errors import InputError, option
from bayes_forecast.files import new_file
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Note
from bayes_forecast.sentences import tracking as say
from bayes_forecast.tracking.journal import Journal, is_entry, read_lines

VARIABLE = "BAYES_FORECAST_NOTIFY"
STATE = "alerts.json"
TIMEOUT = 10.0  # a judgement, in seconds: a training loop waits this long at most
_ADDRESS = re.compile(r"https?://[^/@?#:][^/@?#]*([/?#].*)?", re.IGNORECASE)
_FIGURES = ("time", "status", "standing", "final", "alarms")


def webhook(notify: str | None) -> str | None:
    """The address that was given, or else the environment's."""
    address = (notify or os.environ.get(VARIABLE, "")).strip()
    if not address:
        return None
    is_plain = address.isascii() and address.isprintable() and " " not in address
    if not (is_plain and _ADDRESS.fullmatch(address)):
        name = option("notify").rstrip("=") if notify else VARIABLE
        raise InputError(
            f"{name} is not a webhook's address. It must begin with https:// or http://, and have "
            "no spaces and no user name.",
            "bad_value",
        )
    return address


def subscribe(journal: Journal) -> None:
    """Begin at the journal's present end, unless the webhook is being told already."""
    state = _state(journal)
    if state is None or state["told"] > journal.size:
        skip_to_end(journal, last_told(journal))


def skip_to_end(journal: Journal, status: str | None) -> None:
    """Take the whole journal as told, and `status` as what the webhook believes."""
    _remember(journal, journal.size, status)


def last_told(journal: Journal) -> str | None:
    """The status that the webhook believes, even if the journal has lost that line since."""
    state = _state(journal) or journal.latest
    return state["status"] if state else None


def tell(address: str, entry: Row, previous: str | None) -> list[Note]:
    """Post the entry if it is news. The note says why that failed."""
    if not _is_news(previous, entry["status"]):
        return []
    failure = _post(address, payload(entry, previous))
    return [say.alert_not_sent(failure)] if failure else []


def send_pending(journal: Journal, address: str) -> list[Note]:
    """Post what the webhook has not been told. A failure leaves the rest for the next call."""
    state = _state(journal) or {"told": journal.size, "status": None}
    status = state["status"]
    for entry, end in read_lines(journal.path, state["told"]):
        if not (entry and is_entry(entry)) or entry["status"] == status:
            continue
        failures = tell(address, entry, status)
        if failures:
            return failures
        status = entry["status"]
        _remember(journal, end, status)
    skip_to_end(journal, status)
    return []


def payload(entry: Row, previous: str | None) -> Row:
    """Slack's `text`, with the figures beside it."""
    text = "\n".join(say.alert_lines(entry["text"], previous))
    # With these three escaped and no markup, a name can neither mention a channel nor be a link.
    for letter, escaped in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")):
        text = text.replace(letter, escaped)
    figures = {name: entry[name] for name in _FIGURES}
    return {"text": text, "mrkdwn": False, "previous_status": previous, **figures}


def _is_news(previous: str | None, status: str) -> bool:
    """A run that starts well is no news."""
    is_start = previous in (None, "too early to judge")
    return status != previous and not (is_start and status in ("too early to judge", "on track"))


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect turns the post into a GET, which would succeed and lose the alert."""

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None


def _post(address: str, content: Row) -> str | None:
    """Why the post failed, if it did."""
    headers = {"Content-Type": "application/json", "User-Agent": "bayes-forecast"}
    try:
        request = urllib.request.Request(address, json.dumps(content).encode(), headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT).close()
    except HTTPError as refusal:
        refusal.close()
        return f"HTTP {refusal.code}"
    except URLError as problem:
        return type(problem.reason).__name__
    except (OSError, HTTPException, ValueError) as problem:
        return type(problem).__name__
    return None


def _state(journal: Journal) -> Row | None:
    for state, _ in read_lines(_state_path(journal)):
        if state and state.keys() == {"told", "status"}:
            return state
    return None


def _remember(journal: Journal, told: int, status: str | None) -> None:
    with new_file(_state_path(journal), overwrite=True) as scratch:
        scratch.write_text(json.dumps({"told": told, "status": status}) + "\n")


def _state_path(journal: Journal) -> Path:
    return journal.path.with_name(STATE)
