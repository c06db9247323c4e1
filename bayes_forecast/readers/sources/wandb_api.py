"""A Weights & Biases run, finished or live, through the `wandb` client."""

from __future__ import annotations

import os
import re
import threading
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import AXES
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.privacy import shown_address, shown_names
from bayes_forecast.readers.sources.clients import client_failures, import_extra
from bayes_forecast.readers.sources.json_records import Json, flatten
from bayes_forecast.readers.table import Table, table_of
from bayes_forecast.readers.wanted import Wanted

if TYPE_CHECKING:
    from wandb.apis.public import Run

_HOSTS = ("wandb.ai", "www.wandb.ai", "app.wandb.ai", "forge.coreweave.com")
_LINK = re.compile(r"https?://[^/]+(?:/wandb)?/([^/@]+)/([^/@]+)/runs/([^/?#]+)([/?#].*)?")
_RUN_PATH = re.compile(r"(?:wandb://)?([\w-]+)/([\w.-]+)/(?:runs/)?([\w.=+@% -]+)")
_PAGE_STEPS = 10_000  # a judgement: a page is a range of steps, and wider ones are thinned
_MOST_PAGES = 2000
_PATIENCE = 45.0  # a judgement: seconds without a row, and a little more for each page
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
        rows = _history(run, _keys_to_scan(origin, run, last, wanted), last, wanted)
        table = table_of(origin, list(rows.values()), "_step")
        table.frame.index = list(rows)
        table.is_log = True
        table.run = shown_names([run.name or run.id])[0]
        table.run_id = run.id
        table.stated = plan_in_config(flatten(run.config))
    if last >= _PAGE_STEPS * _MOST_PAGES:
        text = f"The steps of {origin} are so far apart that W&B may have thinned its history."
        table.note(text, "sampled_export")
    return table


def _history(run: Run, keys: list[str], last: int, wanted: Wanted) -> dict[int, Json]:
    """Rows by `_step`. A live run gives only rows with every key asked, so each is asked alone."""
    is_live = wanted.purpose == "live"
    timed = ["_timestamp"] if is_live and "_timestamp" in run.summary_metrics else []
    rows: dict[int, Json] = {}
    for key in keys:
        asked = ["_step", key, *timed]
        for row in _scan(run, asked, last):
            if row.get(key) is not None:
                rows.setdefault(int(row["_step"]), {}).update(
                    {name: row.get(name) for name in asked}
                )
    if is_live and rows:  # shows how far the run has got, should the metric have stopped
        latest = {name: run.summary_metrics[name] for name in timed}
        rows.setdefault(last, {"_step": last, **latest})
    return dict(sorted(rows.items()))


def _scan(run: Run, keys: list[str], last: int) -> list[Json]:
    """The client retries a rate-limited page for ever, so it is left on a thread of its own."""
    page = max(_PAGE_STEPS, last // _MOST_PAGES + 1)
    rows: list[Json] = []
    failures: list[Exception] = []

    def fetch() -> None:
        try:
            for row in run.scan_history(keys=keys, page_size=page, use_cache=False):
                rows.append(row)
        except Exception as problem:
            failures.append(problem)

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    seen = -1
    while thread.is_alive() and seen < len(rows):
        seen = len(rows)
        thread.join(_PATIENCE + 0.1 * (last // page))
    if failures:
        raise failures[0]
    if thread.is_alive():
        raise TimeoutError(f"no more rows of {keys[1]!r} came")
    return rows


def _check_host(address: str) -> None:
    """The key goes only to the server that the user configured, never to one that a link names."""
    if not address.startswith(("http://", "https://")):
        return
    host = urlsplit(shown_address(address.partition("/runs/")[0])).hostname
    configured = urlsplit(os.environ.get("WANDB_BASE_URL", "")).hostname
    if host not in (*_HOSTS, configured):
        message = f"{host} is not the W&B server in use. If it is yours, set WANDB_BASE_URL to it."
        raise InputError(message, code="unknown_server")


def _keys_to_scan(origin: str, run: Run, last: int, wanted: Wanted) -> list[str]:
    logged = list(_dotted(run.summary_metrics))
    logged += [key for _, key in wanted.columns if key not in logged]
    roles = wanted.find_roles(origin, logged)
    axes = [roles[role] for role in (*AXES, "total_tokens") if role in roles and role != "time"]
    others = [key for key in logged if key not in axes and not key.startswith("_")]
    # A metric can be left out of the summary and still have a history.
    if wanted.metric and not wanted.many and not any(map(wanted.asks_for, others)):
        rows = _scan(run, ["_step", wanted.metric], last)
        if any(row.get(wanted.metric) is not None for row in rows):
            others.append(wanted.metric)
    conditions = [key for key in others if wanted.mentions(key)]
    return [key for key in (*wanted.choose(origin, others), *axes, *conditions) if key != "_step"]


def _dotted(summary: Json) -> dict[str, Json]:
    """W&B names nested keys with dots, and writes a summary such as {"min": 2.1} for a value."""
    flat: dict[str, Json] = {}
    for key, value in summary.items():
        if isinstance(value, dict) and not set(value) & {"_type", "min", "max", "mean", "last"}:
            flat |= {f"{key}.{inner}": item for inner, item in _dotted(value).items()}
        else:
            flat[key] = value
    return flat
