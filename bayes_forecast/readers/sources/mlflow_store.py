"""The runs of an MLflow store.

Only a server is read through MLflow's client. On a database the client migrates the schema, and in a folder it
creates files, so those are read directly.
"""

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
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import AXES, Wanted
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.clients import (
    client_failures,
    import_extra,
    without_credentials,
)
from bayes_forecast.readers.table import (
    Table,
    check_run_count,
    is_selected,
    scalars_table,
    witnesses,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

type Point = tuple[float, float, float]  # milliseconds, step, value
type Query = Callable[[str, Mapping[str, str]], Sequence[Sequence[Any]]]

RUN_LINK = re.compile(r"(https?://[^#]+?)/?#/experiments/\d+/runs/(\w+).*")
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_DATABASE = re.compile(r"(postgresql|mysql|mssql|sqlite)(\+\w+)?://")
_ADVICE = "Check the address and the credentials."
_RUNS = """
    SELECT r.run_uuid, COALESCE(NULLIF(r.name, ''), t.value), e.name, r.start_time
    FROM runs r JOIN experiments e ON e.experiment_id = r.experiment_id
    LEFT JOIN tags t ON t.run_uuid = r.run_uuid AND t.key = 'mlflow.runName'
    WHERE r.lifecycle_stage = 'active' AND e.lifecycle_stage = 'active'
"""


@dataclass
class _Run:
    id: str
    name: str
    experiment: str
    started: float
    keys: Callable[[], list[str]]
    params: Callable[[], Mapping[str, str]]
    history: Callable[[str], Iterable[Point]]


def open_database(path: Path, wanted: Wanted) -> list[Table]:
    try:
        with _read_only(path.resolve()) as uri, closing(sqlite3.connect(uri, uri=True)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if not {"experiments", "runs", "metrics", "params"} <= tables:
                message = (
                    f"{path} is a SQLite database but not an MLflow store. Export the table as CSV."
                )
                raise InputError(message, code="unknown_format")
            runs = _database_runs(lambda sql, values: database.execute(sql, values).fetchall())
            return _tables(runs, str(path), wanted)
    except sqlite3.Error as problem:
        raise InputError(
            f"Cannot read the SQLite database {path}: {problem}.", code="unreadable_source"
        ) from problem


@contextmanager
def _read_only(path: Path) -> Iterator[str]:
    """The database's address. Even a reader creates and changes a write-ahead log's files, unless kept from it."""
    with path.open("rb") as file:
        is_wal = file.read(19)[18:] == b"\x02"
    if is_wal and not Path(f"{path}-wal").exists():
        yield f"{path.as_uri()}?immutable=1"
    elif not is_wal or Path(f"{path}-shm").exists():
        yield f"{path.as_uri()}?mode=ro&readonly_shm=1"
    else:  # the log cannot be read without its index, which has to be built somewhere
        with TemporaryDirectory() as folder:
            copy, _ = (
                shutil.copyfile(f"{path}{end}", Path(folder, f"store{end}")) for end in ("", "-wal")
            )
            yield copy.as_uri()


def open_folder(folder: Path, wanted: Wanted) -> list[Table]:
    with client_failures(str(folder), "Check that it is an `mlruns` folder.", []):
        return _tables(list(_folder_runs(folder)), str(folder), wanted)


def open_store(uri: str, origin: str, wanted: Wanted) -> list[Table]:
    if uri.startswith("file:"):
        return open_folder(Path(unquote(urlsplit(uri).path)), wanted)
    password = urlsplit(uri).password or ""
    with client_failures(origin, _ADVICE, [password, unquote(password)]):
        if _DATABASE.match(uri):
            sql = import_extra("sqlalchemy", "mlflow", origin)
            with sql.create_engine(uri, poolclass=sql.NullPool).connect() as database:
                runs = _database_runs(
                    lambda text, values: database.execute(sql.text(text), values).fetchall()
                )
                return _tables(runs, origin, wanted)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault(
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2"
        )  # the default waits minutes for a typo
        mlflow = import_extra("mlflow", "mlflow", origin)
        return _tables(_server_runs(mlflow.MlflowClient(uri), origin, wanted), origin, wanted)


def _database_runs(query: Query) -> list[_Run]:
    def run(run_id: str, name: str | None, experiment: str, started: float | None) -> _Run:
        def rows(columns: str, table: str, **values: str) -> Sequence[Sequence[Any]]:
            where = "".join(f" AND x.{column} = :{column}" for column in values)
            return query(
                f"SELECT {columns} FROM {table} x WHERE x.run_uuid = :run{where}",
                values | {"run": run_id},
            )

        return _Run(
            run_id,
            name or run_id,
            experiment,
            started or 0,
            lambda: [key for (key,) in rows("DISTINCT x.key", "metrics")],
            lambda: {row[0]: row[1] for row in rows("x.key, x.value", "params")},
            lambda key: [
                (time, step, np.nan if is_nan else value)
                for time, step, value, is_nan in rows(
                    "x.timestamp, x.step, x.value, x.is_nan", "metrics", key=key
                )
            ],
        )

    return [run(*row) for row in query(_RUNS, {})]


def _folder_runs(folder: Path) -> Iterator[_Run]:
    yaml = import_extra("yaml", "mlflow", str(folder))

    def files(under: Path) -> dict[str, Path]:
        return {
            path.relative_to(under).as_posix(): path
            for path in sorted(under.rglob("*"))
            if path.is_file()
        }

    def history(path: Path) -> Iterator[Point]:
        for line in path.read_text("utf-8").split("\n")[
            :-1
        ]:  # what follows the last line break is half written
            time, value, step, *_ = *line.split(), "0"
            yield float(time), float(step), float(value)

    def run(place: Path, meta: Mapping[str, str], experiment: str) -> _Run:
        tag = place / "tags" / "mlflow.runName"
        return _Run(
            place.name,
            meta.get("run_name") or (tag.read_text("utf-8") if tag.exists() else place.name),
            experiment,
            float(meta["start_time"]) if meta.get("start_time", "").isdigit() else 0,
            lambda: list(files(place / "metrics")),
            lambda: {key: path.read_text("utf-8") for key, path in files(place / "params").items()},
            lambda key: history(place / "metrics" / key),
        )

    for path in sorted(folder.iterdir()):
        for place in sorted(path.glob("*/meta.yaml")) if (path / "meta.yaml").is_file() else ():
            experiment, meta = (
                yaml.load(at.read_bytes(), yaml.BaseLoader) for at in (path / "meta.yaml", place)
            )
            if "deleted" not in (meta.get("lifecycle_stage"), experiment.get("lifecycle_stage")):
                yield run(place.parent, meta, experiment.get("name", path.name))


def _server_runs(client: "MlflowClient", origin: str, wanted: Wanted) -> list[_Run]:
    def run(found: "Run", experiment: str) -> _Run:
        info = found.info
        return _Run(
            info.run_id,
            info.run_name or info.run_id,
            experiment,
            info.start_time or 0,
            lambda: list(found.data.metrics),
            lambda: found.data.params,
            lambda key: [
                (at.timestamp, at.step, at.value)
                for at in client.get_metric_history(info.run_id, key)
            ],
        )

    if wanted.runs and all(map(_RUN_ID.fullmatch, wanted.runs)):
        with suppress(
            import_extra("mlflow.exceptions", "mlflow", origin).MlflowException
        ):  # it may be a name
            return [
                run(found, found.info.experiment_id)
                for found in map(client.get_run, dict.fromkeys(wanted.runs))
            ]
    names = {
        experiment.experiment_id: experiment.name
        for experiment in _pages(client.search_experiments)
    }
    runs = []
    for found in _pages(client.search_runs, list(names)):
        runs.append(run(found, names.get(found.info.experiment_id, "")))
        check_run_count(origin, 0 if wanted.runs else len(runs))
    return runs


def _pages(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def _tables(runs: list[_Run], origin: str, wanted: Wanted) -> list[Table]:
    """Runs of one name are launches of one run, but only within an experiment."""
    experiments: dict[str, set[str]] = {}
    for run in runs:
        experiments.setdefault(run.name, set()).add(run.experiment)
    chosen = []
    for run in sorted(runs, key=lambda run: run.started):
        name = run.name if len(experiments[run.name]) == 1 else f"{run.experiment}/{run.name}"
        is_wanted = (
            is_selected(pattern, title, run.id)
            for pattern in wanted.runs
            for title in (name, run.name)
        )
        if len(runs) == 1 or not wanted.runs or any(is_wanted):
            chosen.append((without_credentials(name), run, run.keys()))
            check_run_count(origin, len(chosen))
    if not chosen:
        names = (
            listed(dict.fromkeys(run.name for run in sorted(runs, key=lambda run: run.started)), 12)
            or "none"
        )
        message = (
            f"{origin} has no run {listed(map(repr, wanted.runs), 12)}. Its runs are: {names}."
        )
        raise InputError(message, code="unknown_run")
    metrics = wanted.choose(
        origin, sorted({key for _, _, keys in chosen for key in keys if not wanted.places(key)})
    )
    return [
        _table(name, run, keys, f"{origin}, run {name!r}", metrics, wanted)
        for name, run, keys in chosen
    ]


def _table(
    name: str, run: _Run, logged: list[str], origin: str, metrics: list[str], wanted: Wanted
) -> Table:
    roles = wanted.find_roles(origin, logged)
    axes = [
        role
        for role in (*AXES, "total_tokens")
        if role != "time" and (role != "step" or wanted.step_key)
    ]
    keys = [
        *(key for key in metrics if key in logged),
        *(logged[roles[role]] for role in axes if role in roles),
    ]
    if wanted.purpose == "live":  # shows how far the run has got, should the metric have stopped
        keys += witnesses(
            key for key in logged if key not in keys and not key.startswith("system/")
        )[:1]
    points = [(*point, tag) for tag, key in enumerate(keys) for point in run.history(key)]
    scalars = pd.DataFrame(points, columns=["time", "step", "value", "tag"], dtype=float)
    scalars = scalars.sort_values(["time", "step"], kind="stable").assign(
        row=lambda table: table["step"].astype(int)
    )
    table = scalars_table(origin, scalars, keys, wanted, "step")
    table.run, table.run_id, table.stated = name, run.id, plan_in_config(run.params())
    return table
