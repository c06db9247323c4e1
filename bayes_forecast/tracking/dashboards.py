"""Publish a run's forecast to TensorBoard, W&B, MLflow or Prometheus, beside the trainer's run.

Every publisher can be called again: it works out what is missing from what is already there.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.files import new_file
from bayes_forecast.notes import Note
from bayes_forecast.readers.sources.clients import import_extra, without_credentials
from bayes_forecast.sentences import tracking as say

if TYPE_CHECKING:
    import wandb
    from mlflow import MlflowClient

EDGES = ("median", "lower_90", "upper_90")
EVENTS_SUFFIX = ".bayes-forecast"  # by which the readers know our files from the trainer's
COMPANION_TAG = "bayes_forecast.companion"  # and our MLflow runs
EMPTIED_FILES = 5  # a judgement: TensorBoard reloads far more often than a run is evaluated
MLFLOW_BATCH = 1000  # the most that MLflow takes at once
WANDB_PATIENCE = 60.0  # a judgement, in seconds: its client would retry for ever

type Series = dict[str, pd.Series]  # values by step, under a name such as "issued_median"


@dataclass(frozen=True, eq=False)
class Published:
    """One metric of one run, as dashboards show it. Each table has `EDGES`, by step.

    Attributes
    ----------
    metric : str
        Its name in the trainer's log.
    issued_on : str
        When the forecast was issued, which tells it from others of the same run.
    issued, past, ahead : pandas.DataFrame
        The issued band, and the updated band up to the latest evaluation and beyond it.
    final : pandas.DataFrame
        The forecast of the end, by the step at which it was made.
    statuses : mapping of str to bool
        Every status, and whether it is this run's.
    figures : mapping of str to float
        The present state.
    """

    run: str
    metric: str
    issued_on: str
    issued: pd.DataFrame
    past: pd.DataFrame
    ahead: pd.DataFrame
    final: pd.DataFrame
    statuses: Mapping[str, bool]
    figures: Mapping[str, float]

    @property
    def name(self) -> str:
        return f"forecast {self.run} {self.metric}"

    @property
    def identity(self) -> str:
        return _digest(self.run, self.metric, self.issued_on)


@dataclass(frozen=True, repr=False)
class Dashboard:
    """A place to publish to. Its address can hold a password."""

    kind: str
    address: str

    @classmethod
    def of(cls, text: str) -> Self:
        """From KIND:ADDRESS. What can never work is refused now."""
        kind, _, address = str(text).partition(":")
        is_project = re.fullmatch(r"[^/\s:]+/[^/\s:]+", address)
        if kind not in _PUBLISHERS or not address or (kind == "wandb" and not is_project):
            raise InputError(
                f"{option('publish').rstrip('=')} takes tensorboard:DIR, wandb:ENTITY/PROJECT, "
                "mlflow:URI or prometheus:FILE.",
                "bad_value",
            )
        if kind == "prometheus":
            _refuse_foreign(Path(address).expanduser())
            return cls(kind, address)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes
        import_extra(kind, kind, f"or writing {kind}")
        return cls(kind, address)

    def publish(self, runs: Sequence[Published]) -> list[Note]:
        """A dashboard that is away must not keep the others, or the alerts, from their work."""
        try:
            _PUBLISHERS[self.kind](self.address, runs)
        except Exception as problem:  # the clients raise their own kinds
            # A client that was given a login may quote any part of it.
            words = "" if "@" in self.address else without_credentials(str(problem))
            return [say.not_published(self.kind, words or type(problem).__name__)]
        return []


def _series(**bands: pd.DataFrame) -> Series:
    series: Series = {}
    for band, table in bands.items():
        series |= {f"{band}_{edge}": table[edge].dropna() for edge in EDGES}
    return series


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _to_tensorboard(address: str, runs: Sequence[Published]) -> None:
    """TensorBoard overlays runs that share a tag, so each line is a run with the trainer's tag."""
    for one in runs:
        slug = re.sub(r"[^\w-]+", "-", one.name)[:80]
        folder = Path(address).expanduser() / f"{slug}-{one.identity[:4]}"
        lines = _series(issued=one.issued, updated=pd.concat([one.past, one.ahead]))
        ends = _series(updated=one.final)
        for name, values in lines.items():
            tags = {one.metric: values}
            if name in ends:
                tags[f"{one.metric}_final_forecast"] = ends[name]
            _replace_events(folder / name, tags)


def _replace_events(folder: Path, tags: Series) -> None:
    """Write the series as a new file, which a running TensorBoard takes for a restart."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    points = []
    for tag, values in tags.items():
        points += [(int(step), tag, float(value)) for step, value in values.items()]
    ending = f".{_digest(points)}{EVENTS_SUFFIX}"
    earlier = sorted(folder.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"))
    if earlier and earlier[-1].name.endswith(ending):
        earlier.pop()
    else:
        now = time.time()
        events = [
            Event(wall_time=now, file_version="brain.Event:2"),
            Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)),
        ]
        for step, tag, value in sorted(points):
            events.append(Event(wall_time=now, step=step))
            events[-1].summary.value.add(tag=tag, simple_value=value)
        # TensorBoard reads any file with "tfevents" in its name, even a half-written one.
        scratch = folder / f".writing-{os.getpid()}"
        folder.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
        scratch.replace(folder / f"events.out.tfevents.{now:.6f}{ending}")
    # TensorBoard's Python loader never moves on from a file that has vanished under it.
    for path in earlier[-EMPTIED_FILES:]:
        path.write_bytes(b"")
    for path in earlier[:-EMPTIED_FILES]:
        path.unlink(missing_ok=True)


def _to_mlflow(address: str, runs: Sequence[Published]) -> None:
    """MLflow cannot change a point, so the band ahead is a run of its own, which is replaced."""
    from mlflow import MlflowClient

    uri, _, experiment_name = address.rpartition("#") if "#" in address else (address, "", "")
    experiment_name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "bayes-forecast")
    client = MlflowClient(f"sqlite:///{uri}" if uri.endswith(".db") and ":" not in uri else uri)
    found = client.get_experiment_by_name(experiment_name)
    experiment = found.experiment_id if found else client.create_experiment(experiment_name)
    for one in runs:
        query = f"tags.`{COMPANION_TAG}` LIKE '{one.identity}%'"
        ours = {
            run.data.tags[COMPANION_TAG]: run.info.run_id
            for run in client.search_runs([experiment], query)
        }
        wanted = {
            one.identity: (one.name, _series(issued=one.issued, updated=one.past, final=one.final))
        }
        if len(one.ahead):
            tag = f"{one.identity}-{_digest(one.ahead.to_csv())}"
            wanted[tag] = (f"{one.name} ahead", _series(updated=one.ahead))
        for tag, (name, series) in wanted.items():
            if tag not in ours:
                run = client.create_run(experiment, tags={COMPANION_TAG: tag}, run_name=name)
                ours[tag] = run.info.run_id
            _add_to_mlflow(client, ours[tag], series)
        for tag in ours.keys() - wanted.keys():
            client.delete_run(ours[tag])


def _add_to_mlflow(client: "MlflowClient", run_id: str, series: Series) -> None:
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    missing = []
    for name, values in series.items():
        key = f"forecast/{name}"
        logged = [point.step for point in client.get_metric_history(run_id, key)]
        for step, value in values.drop(logged, errors="ignore").items():
            missing.append(Metric(key, float(value), now, int(step)))
    for batch in batched(missing, MLFLOW_BATCH):
        client.log_batch(run_id, metrics=batch)
    client.set_terminated(run_id)


def _to_wandb(address: str, runs: Sequence[Published]) -> None:
    """W&B's steps only rise, so the issued band has one run, and what grows with the log another.

    The band ahead changes with every evaluation, and W&B cannot change a point, so it is in the
    summary.
    """
    for one in runs:
        _add_to_wandb(address, one, "issued", _series(issued=one.issued), None)
        _add_to_wandb(
            address, one, "updated", _series(updated=one.past, final=one.final), one.ahead
        )


def _add_to_wandb(
    address: str, one: Published, part: str, series: Series, ahead: pd.DataFrame | None
) -> None:

    run_id = f"forecast-{_digest(address, one.identity)}-{part}"
    # An offline run cannot ask what it has logged, so its last step is kept beside its files.
    marker = Path(os.environ.get("WANDB_DIR", "."), "wandb", f"{run_id}.step")
    table = pd.DataFrame(series).sort_index().add_prefix("forecast/")
    if marker.exists():
        table = table[table.index > int(marker.read_text())]
    if table.empty:
        return
    with _wandb_run(address, run_id, f"{one.name} {part}") as run:
        for step, row in table[table.index >= run.step].iterrows():
            run.log(row.dropna().to_dict(), step=int(step), commit=True)
        if ahead is not None:
            run.summary["forecast/ahead"] = ahead.rename_axis("step").reset_index().to_dict("list")
        is_offline = run.offline
    if is_offline:
        with new_file(marker, overwrite=True) as scratch:
            scratch.write_text(str(table.index[-1]))


def _wandb_run(address: str, run_id: str, name: str) -> "wandb.Run":
    """A run beside any that this process has open, which records nothing of the machine.

    The command line is among that, and can hold the webhook's address.
    """
    import wandb

    entity, project = address.split("/")
    settings = wandb.Settings(
        console="off",
        silent=True,
        init_timeout=WANDB_PATIENCE,
        finish_timeout=WANDB_PATIENCE,
        finish_timeout_raises=True,
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    return wandb.init(
        entity,
        project,
        id=run_id,
        name=name,
        job_type="forecast",
        resume="allow",
        reinit="create_new",
        settings=settings,
    )


def _to_prometheus(address: str, runs: Sequence[Published]) -> None:
    from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

    registry = CollectorRegistry()
    labels = ["run", "metric"]
    gauges = {
        name: Gauge(f"bayes_forecast_{name}", meaning, labels, registry=registry)
        for name, meaning in say.FIGURES.items()
    }
    status = Gauge(
        "bayes_forecast_status", say.STATUS_GAUGE, [*labels, "status"], registry=registry
    )
    for one in runs:
        for name, value in one.figures.items():
            gauges[name].labels(one.run, one.metric).set(value)
        for name, holds in one.statuses.items():
            status.labels(one.run, one.metric, name).set(holds)
    checked = Gauge(
        "bayes_forecast_checked_timestamp_seconds", say.CHECKED_GAUGE, registry=registry
    )
    checked.set_to_current_time()
    path = Path(address).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_to_textfile(str(path), registry)


def _refuse_foreign(path: Path) -> None:
    """The file is replaced whole, so it must be an earlier one of ours."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.readline(100)
        if not start or start.startswith(b"# HELP bayes_forecast_"):
            return
    text = f"{path} holds something else, which the gauges would replace. Name a file of their own."
    raise InputError(text, "output_exists")


_PUBLISHERS: dict[str, Callable[[str, Sequence[Published]], None]] = {
    "tensorboard": _to_tensorboard,
    "wandb": _to_wandb,
    "mlflow": _to_mlflow,
    "prometheus": _to_prometheus,
}
