"""The runs of an MLflow store.

Only a server is read through MLflow's client. On a database the client migrates the schema, and
in a folder it creates files, so those are read directly.
"""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import AXES, is_measured, names_training
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.privacy import shown_names
from bayes_forecast.readers.sources.clients import client_failures, import_extra
from bayes_forecast.readers.table import Table, check_run_count, is_selected, table_of_scalars
from bayes_forecast.readers.wanted import Wanted

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

type Point = tuple[float, float, float]  # milliseconds, step, value
type Query = Callable[[str, Mapping[str, str]], Sequence[Sequence[Any]]]

RUN_LINK = re.compile(r"(https?://.+?)/?#/experiments/\d+/runs/(\w+).*")
_COMPANION_TAG = "bayes_forecast.companion"  # marks a run that holds a published forecast
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_DATABASE = re.compile(r"(postgresql|mysql|mssql|sqlite)(\+\w+)?://")
_LOGIN = re.compile(r"(?P<user>[\w+]+://[^:/]*):(?P<password>.*)@(?P<place>[^@]*)", re.S)
_RUNS = f"""
    SELECT r.run_uuid, COALESCE(NULLIF(r.name, ''), t.value), e.name, r.start_time
    FROM runs r JOIN experiments e ON e.experiment_id = r.experiment_id
    LEFT JOIN tags t ON t.run_uuid = r.run_uuid AND t.key = 'mlflow.runName'
    WHERE r.lifecycle_stage = 'active' AND e.lifecycle_stage = 'active'
    AND r.run_uuid NOT IN (SELECT c.run_uuid FROM tags c WHERE c.key = '{_COMPANION_TAG}')
"""
_KEYS = "SELECT DISTINCT m.key FROM metrics m WHERE m.run_uuid = :run"
_PARAMS = "SELECT p.key, p.value FROM params p WHERE p.run_uuid = :run"
_HISTORY = """
    SELECT m.timestamp, m.step, m.value, m.is_nan FROM metrics m
    WHERE m.run_uuid = :run AND m.key = :key
"""


@dataclass
class _Run:
    """A run, whose keys, parameters and history are fetched only if it is chosen."""

    id: str
    name: str
    experiment: str
    started: float
    keys: Callable[[], list[str]]
    params: Callable[[], Mapping[str, str]]
    history: Callable[[str], Iterable[Point]]


def is_folder_store(folder: Path) -> bool:
    return any(folder.glob("*/*/meta.yaml")) and any(folder.glob("*/meta.yaml"))


def open_database(path: Path, origin: str, wanted: Wanted) -> list[Table]:
    try:
        with _read_only(path.resolve()) as uri, closing(sqlite3.connect(uri, uri=True)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if not {"experiments", "runs", "metrics", "params"} <= tables:
                message = f"{origin} is SQLite but not an MLflow store. Export the table as CSV."
                raise InputError(message, code="unknown_format")
            runs = _database_runs(lambda sql, values: database.execute(sql, values).fetchall())
            return _tables(runs, origin, wanted)
    except sqlite3.Error as problem:
        message = f"Cannot read the SQLite database {origin}: {problem}."
        raise InputError(message, code="unreadable_source") from None


def open_folder(folder: Path, origin: str, wanted: Wanted) -> list[Table]:
    with client_failures(origin, "Check that it is an `mlruns` folder."):
        return _tables(list(_folder_runs(folder, origin)), origin, wanted)


def open_store(uri: str, origin: str, wanted: Wanted) -> list[Table]:
    has_login = "@" in uri or "?" in uri
    uri = _with_quoted_password(uri)
    with client_failures(origin, "Check the address and the credentials.", has_login=has_login):
        if _DATABASE.match(uri):
            sql = import_extra("sqlalchemy", "mlflow", origin)
            with sql.create_engine(uri, poolclass=sql.NullPool).connect() as database:

                def query(text: str, values: Mapping[str, str]) -> Sequence[Sequence[Any]]:
                    return database.execute(sql.text(text), values).fetchall()

                return _tables(_database_runs(query), origin, wanted)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # or a typo takes minutes
        client = import_extra("mlflow", "mlflow", origin).MlflowClient(uri)
        return _tables(_server_runs(client, origin, wanted), origin, wanted)


def _with_quoted_password(uri: str) -> str:
    """Or a client would take what follows a / or ? in the password for the host."""
    login = _LOGIN.fullmatch(uri)
    if not login or re.search(r"[?&;]password=", uri):
        return uri
    return f"{login['user']}:{quote(unquote(login['password']), safe='')}@{login['place']}"


@contextmanager
def _read_only(path: Path) -> Iterator[str]:
    """The database's address. Even a reader writes beside a write-ahead log, unless told."""
    with path.open("rb") as file:
        has_log = file.read(19)[18:] == b"\x02"
    if has_log and not Path(f"{path}-wal").exists():
        yield f"{path.as_uri()}?immutable=1"
    elif not has_log or Path(f"{path}-shm").exists():
        yield f"{path.as_uri()}?mode=ro&readonly_shm=1"
    else:  # the log cannot be read without its index, which has to be built somewhere
        with TemporaryDirectory() as folder:
            shutil.copyfile(f"{path}-wal", Path(folder, "store-wal"))
            yield shutil.copyfile(path, Path(folder, "store")).as_uri()


def _database_runs(query: Query) -> list[_Run]:
    return [_database_run(query, *row) for row in query(_RUNS, {})]


def _database_run(
    query: Query, run_id: str, name: str | None, experiment: str, started: float | None
) -> _Run:
    def keys() -> list[str]:
        return [key for (key,) in query(_KEYS, {"run": run_id})]

    def params() -> dict[str, str]:
        return {row[0]: row[1] for row in query(_PARAMS, {"run": run_id})}

    def history(key: str) -> Iterator[Point]:
        for time, step, value, is_nan in query(_HISTORY, {"run": run_id, "key": key}):
            yield time, step, np.nan if is_nan else value

    return _Run(run_id, name or run_id, experiment, started or 0, keys, params, history)


def _folder_runs(folder: Path, origin: str) -> Iterator[_Run]:
    yaml = import_extra("yaml", "mlflow", origin)
    for experiment_file in sorted(folder.glob("*/meta.yaml")):
        experiment = yaml.load(experiment_file.read_bytes(), yaml.BaseLoader)
        name = experiment.get("name", experiment_file.parent.name)
        for run_file in sorted(experiment_file.parent.glob("*/meta.yaml")):
            meta = yaml.load(run_file.read_bytes(), yaml.BaseLoader)
            stages = (meta.get("lifecycle_stage"), experiment.get("lifecycle_stage"))
            is_companion = (run_file.parent / "tags" / _COMPANION_TAG).exists()
            if "deleted" not in stages and not is_companion:
                yield _folder_run(run_file.parent, meta, name)


def _folder_run(folder: Path, meta: Mapping[str, str], experiment: str) -> _Run:
    def files(kind: str) -> dict[str, Path]:
        paths = sorted(filter(Path.is_file, (folder / kind).rglob("*")))
        return {path.relative_to(folder / kind).as_posix(): path for path in paths}

    def keys() -> list[str]:
        return list(files("metrics"))

    def params() -> dict[str, str]:
        return {key: path.read_text("utf-8") for key, path in files("params").items()}

    def history(key: str) -> Iterator[Point]:
        # MLflow ends every line, so what follows the last break is still being written.
        for line in (folder / "metrics" / key).read_text("utf-8").split("\n")[:-1]:
            time, value, *rest = line.split()
            yield float(time), float(rest[0]) if rest else 0.0, float(value)

    name_tag = folder / "tags" / "mlflow.runName"
    name = meta.get("run_name") or (name_tag.read_text("utf-8") if name_tag.exists() else "")
    start = meta.get("start_time", "")
    started = float(start) if start.isdigit() else 0
    return _Run(folder.name, name or folder.name, experiment, started, keys, params, history)


def _server_runs(client: MlflowClient, origin: str, wanted: Wanted) -> list[_Run]:
    if wanted.runs and all(map(_RUN_ID.fullmatch, wanted.runs)):
        not_found = import_extra("mlflow.exceptions", "mlflow", origin).MlflowException
        with suppress(not_found):  # it may be a name
            found = map(client.get_run, dict.fromkeys(wanted.runs))
            return [_server_run(client, run, run.info.experiment_id) for run in found]
    experiments = {found.experiment_id: found.name for found in _pages(client.search_experiments)}
    runs = []
    for run in _pages(client.search_runs, list(experiments)):
        if _COMPANION_TAG not in run.data.tags:
            runs.append(_server_run(client, run, experiments.get(run.info.experiment_id, "")))
        if not wanted.runs:
            check_run_count(origin, len(runs))
    return runs


def _server_run(client: MlflowClient, run: Run, experiment: str) -> _Run:
    info = run.info

    def keys() -> list[str]:
        return list(run.data.metrics)

    def history(key: str) -> Iterator[Point]:
        for point in client.get_metric_history(info.run_id, key):
            yield point.timestamp, point.step, point.value

    name = info.run_name or info.run_id
    started = info.start_time or 0
    return _Run(info.run_id, name, experiment, started, keys, run.data.params.copy, history)


def _pages(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def _tables(runs: list[_Run], origin: str, wanted: Wanted) -> list[Table]:
    """A table for each run. A name that several experiments use is led by the experiment's."""
    runs = sorted(runs, key=lambda run: run.started)
    for run, name in zip(runs, shown_names([run.name for run in runs]), strict=True):
        run.name = name
    experiments: dict[str, set[str]] = {}
    for run in runs:
        experiments.setdefault(run.name, set()).add(run.experiment)
    chosen = []
    for run in runs:
        name = run.name
        if len(experiments[run.name]) > 1:
            name = f"{shown_names([run.experiment])[0]}/{run.name}"
        if len(runs) == 1 or _is_wanted(run, name, wanted):
            chosen.append((name, run, run.keys()))
            check_run_count(origin, len(chosen))
    if not chosen:
        known = listed(experiments, 12) or "none"
        asked = listed(map(repr, wanted.runs), 12)
        raise InputError(f"{origin} has no run {asked}. Its runs are: {known}.", code="unknown_run")
    logged = set().union(*(keys for _, _, keys in chosen))
    metrics = wanted.choose(origin, sorted(key for key in logged if not wanted.places(key)))
    return [_table(name, run, keys, origin, metrics, wanted) for name, run, keys in chosen]


def _is_wanted(run: _Run, name: str, wanted: Wanted) -> bool:
    titles = (name, run.name, f"{name}/{run.id}")
    for pattern in wanted.runs:
        if any(is_selected(pattern, title, run.id) for title in titles):
            return True
    return not wanted.runs


def _table(
    name: str, run: _Run, logged: list[str], store: str, metrics: list[str], wanted: Wanted
) -> Table:
    origin = f"{store}, run {name!r}"
    told = {key for _, key in wanted.columns}
    roles = wanted.find_roles(origin, [*logged, *({"step"} & told - set(logged))])
    keys = [key for key in metrics if key in logged]
    for role, key in roles.items():
        is_axis = role in (*AXES, "total_tokens") and role not in ("step", "time")
        if key in logged and (is_axis or key in told):
            keys.append(key)
    # The training loss shows restarts, and how far the run has got should the metric stop.
    others = [key for key in logged if is_measured(key) and not key.startswith("system/")]
    others.sort(key=lambda key: (not names_training(key), len(key)))
    keys += [key for key in others if key not in keys][:1]
    points = []
    for tag, key in enumerate(keys):
        points += [(*point, tag) for point in run.history(key)]
    scalars = pd.DataFrame(points, columns=["time", "step", "value", "tag"], dtype=float)
    scalars = scalars.sort_values(["time", "step"], kind="stable")
    table = table_of_scalars(origin, scalars.assign(row=scalars["step"]), keys, wanted, "step")
    table.run = name
    table.run_id = run.id
    table.version = run.id
    table.stated = plan_in_config(run.params())
    return table
