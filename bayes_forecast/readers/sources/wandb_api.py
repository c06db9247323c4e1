"""A Weights & Biases run, finished or live, through the `wandb` client."""

import os
import re
import threading
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import AXES, Wanted
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.clients import (
    client_failures,
    import_extra,
    without_credentials,
)
from bayes_forecast.readers.sources.json_records import flatten
from bayes_forecast.readers.table import Record, Table, batches_of, collect

if TYPE_CHECKING:
    from wandb.apis.public import Run

_HOSTS = ("wandb.ai", "www.wandb.ai", "app.wandb.ai", "forge.coreweave.com")
_LINK = re.compile(r"https?://[^/]+(?:/wandb)?/([^/]+)/([^/]+)/runs/([^/?#]+)([/?#].*)?")
_RUN_PATH = re.compile(r"(?:wandb://)?([\w-]+)/([\w.-]+)/(?:runs/)?([\w.=+@% -]+)")
# A page is a range of steps, and the service thins out pages much wider than this.
_PAGE_STEPS = 10_000
_MOST_PAGES = 2000
_PATIENCE = 45.0  # seconds without a row, and a little more for each page
_ADVICE = "Check the run's path, and log in with `wandb login` or WANDB_API_KEY."


def run_path(address: str) -> str | None:
    """The entity/project/id that a link or run path names."""
    match = _LINK.fullmatch(address) or _RUN_PATH.fullmatch(address)
    return "/".join(map(unquote, match.groups()[:3])) if match else None


def open_run(address: str, wanted: Wanted) -> Table:
    origin = f"W&B run {run_path(address)}"
    _check_host(address)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    wandb = import_extra("wandb", "wandb", origin)
    secrets: list[str] = []
    advice = _ADVICE if "://" in address else f"No file has that path either. {_ADVICE}"
    with client_failures(origin, advice, secrets):
        api = wandb.Api()
        secrets.append(api.api_key or "")
        run = api.run(run_path(address))
        last = run.lastHistoryStep
        keys = _keys_to_scan(origin, run, last, wanted)
        rows: dict[int, Record] = {}
        is_timed = wanted.purpose == "live" and "_timestamp" in run.summary_metrics
        for (
            key
        ) in keys:  # one at a time: a live run returns only the rows that have every key asked for
            asked = ["_step", key, *["_timestamp"] * is_timed]
            for row in _scan(run, asked, last):
                if row.get(key) is not None:
                    rows.setdefault(int(row["_step"]), {}).update(
                        {name: row.get(name) for name in asked}
                    )
        if (
            wanted.purpose == "live" and rows
        ):  # shows how far the run has got, should the metric have stopped
            rows.setdefault(last, {"_step": last})
        table = collect(origin, batches_of(sorted(rows.items())), wanted, unit="_step", is_log=True)
        table.run, table.run_id = without_credentials(run.name or run.id, tuple(secrets)), run.id
        table.stated = plan_in_config(flatten(run.config))
    if last >= _PAGE_STEPS * _MOST_PAGES:
        text = f"The steps of {origin} are so far apart that W&B may have thinned its history."
        table.notes.append(Note(text, "sampled_export"))
    return table


def _scan(run: "Run", keys: list[str], last: int) -> list[Record]:
    """The client retries a rate-limited page for ever, so it is left on a thread of its own once no rows come."""
    page = max(_PAGE_STEPS, last // _MOST_PAGES + 1)
    rows: list[Record] = []
    failures: list[Exception] = []

    def fetch() -> None:
        try:
            for row in run.scan_history(keys=keys, page_size=page, use_cache=False):
                rows.append(row)
        except Exception as problem:
            failures.append(problem)

    thread, seen = threading.Thread(target=fetch, daemon=True), -1
    thread.start()
    while thread.is_alive() and seen < len(rows):
        seen = len(rows)
        thread.join(_PATIENCE + 0.1 * (last // page))
    if thread.is_alive() or failures:
        raise failures[0] if failures else TimeoutError(f"no more rows of {keys[1]!r} came")
    return rows


def _check_host(address: str) -> None:
    """The key goes only to the server that the user configured, never to one that a link names."""
    host = urlsplit(address).hostname
    configured = urlsplit(os.environ.get("WANDB_BASE_URL", "")).hostname
    if address.startswith("http") and host not in (*_HOSTS, configured):
        message = f"{host} is not the W&B server in use. If it is yours, set WANDB_BASE_URL to it."
        raise InputError(message, code="unknown_server")


def _keys_to_scan(origin: str, run: "Run", last: int, wanted: Wanted) -> list[str]:
    logged = list(_dotted(run.summary_metrics))
    logged += [key for _, key in wanted.columns if key not in logged]
    roles = wanted.find_roles(origin, logged)
    axes = [
        logged[roles[role]] for role in (*AXES, "total_tokens") if role in roles and role != "time"
    ]
    others = [key for key in logged if key not in axes and not key.startswith("_")]
    # A metric can be left out of the summary and still have a history.
    unlisted = None if wanted.many or any(map(wanted.names, others)) else wanted.metric
    if unlisted and any(
        row.get(unlisted) is not None for row in _scan(run, ["_step", unlisted], last)
    ):
        others.append(unlisted)
    return [*wanted.choose(origin, others), *(key for key in axes if key != "_step")]


def _dotted(summary: Record) -> Record:
    """W&B names nested keys with dots, and writes a summary such as {"min": 2.1} in place of a value."""
    flat: dict[str, object] = {}
    for key, value in summary.items():
        if isinstance(value, dict) and not set(value) & {"_type", "min", "max", "mean", "last"}:
            flat |= {f"{key}.{inner}": item for inner, item in _dotted(value).items()}
        else:
            flat[key] = value
    return flat
