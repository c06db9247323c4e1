"""The runs of an MLflow store, through its client."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.log import is_selected
from bayes_forecast.readers.names import AXES, Wanted, listing
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.extras import client_failures, import_extra, without_credentials
from bayes_forecast.readers.table import Table, batches_of, collect

RUN_LINK = re.compile(r"(https?://[^#]+?)/?#/experiments/\d+/runs/(\w+).*")
_ADVICE = "Check the address and the credentials, and that this MLflow version can open the store."


def open_database(path: Path, wanted: Wanted) -> list[Table]:
    # The client would create its tables in any database that lacks them.
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    except sqlite3.Error as problem:
        raise InputError(f"Cannot read the SQLite database {path}: {problem}.") from problem
    if not {"experiments", "runs", "metrics", "alembic_version"} <= tables:
        raise InputError(f"{path} is a SQLite database but not an MLflow store. Export the table as CSV.")
    for module in ("sqlalchemy", "alembic"):
        import_extra(module, "mlflow", str(path))
    return open_store(f"sqlite:///{path.resolve()}", str(path), wanted)


def open_store(uri: str, origin: str, wanted: Wanted) -> list[Table]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes for a typo
    mlflow = import_extra("mlflow", "mlflow", origin)
    logging.getLogger("mlflow.store").setLevel(logging.WARNING)
    password = urlsplit(uri).password or ""
    with client_failures(origin, _ADVICE, [password, unquote(password)]):
        client = mlflow.MlflowClient(uri)
        runs = sorted(_runs(client, origin), key=lambda run: run.info.start_time or 0)
        chosen = [run for run in runs if len(runs) == 1 or _is_wanted(run, wanted)]
        if not chosen:
            names = listing(dict.fromkeys(run.info.run_name for run in runs)) or "none"
            raise InputError(f"{origin} has no run {listing(map(repr, wanted.runs))}. Its runs are: {names}.")
        keys = sorted({key for run in chosen for key in run.data.metrics if not wanted.places(key)})
        metrics = wanted.choose(origin, keys)
        return [_table(client, run, origin, metrics, wanted) for run in chosen]


def _runs(client: Any, origin: str) -> Iterator[Any]:
    experiments = [experiment.experiment_id for experiment in _pages(client.search_experiments)]
    for count, run in enumerate(_pages(client.search_runs, experiments), 1):
        check_run_count(origin, count)
        yield run


def _pages(search: Any, *arguments: object) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def _is_wanted(run: Any, wanted: Wanted) -> bool:
    name, run_id = run.info.run_name or "", run.info.run_id
    return not wanted.runs or any(is_selected(pattern, name, run_id) for pattern in wanted.runs)


def _table(client: Any, run: Any, origin: str, metrics: list[str], wanted: Wanted) -> Table:
    name, logged = without_credentials(run.info.run_name or run.info.run_id), list(run.data.metrics)
    origin = f"{origin}, run {name!r}"
    roles = wanted.find_roles(origin, logged)
    axes = [logged[roles[role]] for role in (*AXES, "total_tokens") if role in roles and role != "step"]
    points = [
        point for key in (*metrics, *axes) if key in logged for point in client.get_metric_history(run.info.run_id, key)
    ]
    points.sort(key=lambda point: (point.timestamp, point.step))
    records = ((point.step, {"step": point.step, point.key: point.value}) for point in points)
    table = collect(origin, batches_of(records), wanted, unit="step", is_log=True)
    table.run, table.run_id, table.stated = name, run.info.run_id, plan_in_config(run.data.params)
    return table
