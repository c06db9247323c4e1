"""Tables with one row per checkpoint, or per checkpoint and metric."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import is_blank
from bayes_forecast.readers.columns import ROW, Arrays, ColumnReader
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.log import Segment
from bayes_forecast.readers.names import AXES, PLAN_ROLES, Wanted, counted, fold, is_loss, is_summary, listing
from bayes_forecast.readers.plans import out_of_range, parse_schedule
from bayes_forecast.readers.table import Plan, Table
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import SCHEDULES

_LABELS = ("run", "seed", "state", "metric", "schedule")
_WANDB_STATES = {"finished", "crashed", "failed", "killed", "running", "preempted", "pending"}
_TENSORBOARD_SAMPLE = 1000


class LongLayout:
    """`available` names the metrics; None means one column of values that the table does not name."""

    def __init__(self, table: Table, wanted: Wanted, roles: dict[str, int]) -> None:
        self.table, self.wanted = table, wanted
        ignored = ["event", "kind", *(PLAN_ROLES + _LABELS if table.is_log else ())]
        self.roles = {role: position for role, position in roles.items() if role not in ignored}
        if table.is_log and "total_tokens" in roles:  # in a trainer's log this counts up
            self.roles.setdefault("tokens", roles["total_tokens"])
        taken = {*self.roles.values()}
        self.others = [
            (position, "loss" if fold(name) == "loss" else name)
            for position, name in enumerate(table.header)
            if name and position not in taken
        ]
        self.loss_columns = [position for position, name in self.others if is_loss(name)]
        self.value = self.roles.pop("value", None)
        if self.loss_columns:
            is_plain = [name for _, name in self.others if is_loss(name)] == ["loss"]
            self.value = self.loss_columns[0] if is_plain and "metric" in self.roles else None
        if self.value is None or not wanted.losses:
            self.value = None
            self.roles.pop("metric", None)
        self.available: list[str] | None = None
        if self.value is None:
            self.available = [name for _, name in self.others]
            return
        self._read([self.value])
        if "metric" in self.roles:
            self.available = [name for name in self._texts("metric") if name] or None

    def segments(self, metrics: list[str]) -> list[Segment]:
        values = self._metric_values(metrics)
        self._recognise_counters()
        self._check_ranges()
        if "schedule" in self.roles:
            self._parse_schedules()
        self._note_conventions()
        runs = list(self._runs())
        order: Literal["log", "table", "either"] = "either" if len(runs) == 1 else "table"
        return [
            Segment(
                name,
                self.table.origin,
                self.table.unit,
                self.arrays[ROW][rows],
                {role: self._column(role)[rows] for role in AXES if role in self.roles},
                {metric: column[rows] for metric, column in values.items()},
                order="log" if self.table.is_log else order,
                dated=len(runs) == 1,
                blanks=self._meaning_of_blanks(),
                plan=self._plan(name, rows),
                stated=self.table.stated,
                run_id=self.table.run_id,
            )
            for name, rows in runs
        ]

    def _read(self, losses: list[int]) -> None:
        labels = [position for role, position in self.roles.items() if role in _LABELS]
        numbers = [position for role, position in self.roles.items() if role not in _LABELS]
        run = self.roles.get("run")
        self.reader = ColumnReader(self.table, numbers=numbers, losses=losses, labels=labels, run=run)
        self.arrays: Arrays = self.reader.whole()
        if run is not None and len(self.arrays[run]):
            label = self._texts("run")[self.arrays[run][-1]]
            if is_summary(label) and (self.arrays[run] == self.arrays[run][-1]).sum() == 1:
                self.table.notes.append(f"Left out the last row of {self.table.origin}, labelled {label!r}.")
                self._keep(slice(-1))
        self._drop_unfinished_summaries()

    def _keep(self, rows: np.ndarray | slice) -> None:
        self.arrays = {position: values[rows] for position, values in self.arrays.items()}

    def _column(self, role: str) -> np.ndarray:
        return self.arrays[self.roles[role]]

    def _texts(self, role: str) -> list[str]:
        return list(self.reader.texts[self.roles[role]])

    def _metric_values(self, metrics: list[str]) -> dict[str, np.ndarray]:
        if self.value is None:
            columns = [(position, name) for position, name in self.others if name in metrics]
            if twice := [name for name, count in Counter(name for _, name in columns).items() if count > 1]:
                raise InputError(f"{self.table.origin} has two columns named {twice[0]!r}. Rename one.")
            self._read([position for position, _ in columns])
            return {name: self.arrays[position] for position, name in columns}
        if self.available is None:
            return dict.fromkeys(metrics[:1], self.arrays[self.value])
        codes = {name: code for code, name in enumerate(self._texts("metric")) if name in metrics}
        self._keep(np.isin(self._column("metric"), list(codes.values())))
        labels, values = self._column("metric"), self.arrays[self.value]
        return {name: np.where(labels == code, values, np.nan) for name, code in codes.items()}

    def _drop_unfinished_summaries(self) -> None:
        """W&B's runs table gives a run's last loss, which is final only if the run finished."""
        states = [state.lower() for state in self._texts("state")] if "state" in self.roles else []
        if not _WANDB_STATES & set(states) or not self.wanted.losses or not self._one_row_each():
            return
        has_length = {"total_tokens", "total_steps"} & set(self.roles)
        if has_length and {"tokens", "step"} & set(self.roles):
            return
        unfinished = np.array([state not in ("finished", "") for state in states])[self._column("state")]
        if unfinished.any():
            rows = listing(self.arrays[ROW][unfinished])
            self.table.notes.append(
                f"Dropped {counted(int(unfinished.sum()), 'run')} whose state is not 'finished', since the "
                f"loss is from an unknown point of the run ({self.table.origin}, {self.table.unit} {rows})."
            )
            self._keep(~unfinished)

    def _one_row_each(self) -> bool:
        if {"runtime", "created"} <= set(map(fold, self.table.header)):
            return True
        return "run" in self.roles and len(np.unique(self._column("run"))) == len(self.arrays[ROW])

    def _recognise_counters(self) -> None:
        """In a lone run's history, a total that changes from step to step is a running count."""
        if "step" not in self.roles or {"run", "params"} & set(self.roles):
            return
        if self._varies("total_tokens"):
            self.roles.setdefault("tokens", self.roles.pop("total_tokens"))
        if self._varies("total_flops"):
            name = self.table.header[self.roles.pop("total_flops")]
            self.table.notes.append(f"Left out {name!r}, which counts up rather than give the planned compute.")

    def _check_ranges(self) -> None:
        for role, position in self.roles.items():
            if role not in _LABELS and (problem := out_of_range(role, self.arrays[position])):
                raise self.reader.refusal(self.arrays[ROW][problem[0]], position, problem[1])
        if "step" in self.roles and (split := self._column("step") % 1 > 0).any():
            cause = f"{self._column('step')[split][0]:g} is not a whole step. Write it without separators."
            raise self.reader.refusal(self.arrays[ROW][split][0], self.roles["step"], cause)

    def _parse_schedules(self) -> None:
        position, shapes = self.roles["schedule"], []
        for code, text in enumerate(self._texts("schedule")):
            rows = self.arrays[ROW][self.arrays[position] == code]
            try:
                unused = is_blank(text) or text.lower() == "nan" or not len(rows)
                shapes.append(np.nan if unused else SCHEDULES.index(parse_schedule(text)))
            except InputError as problem:
                raise self.reader.refusal(rows[0], position, str(problem)) from None
        self.arrays[position] = np.array(shapes, np.float32)[self.arrays[position]]

    def _note_conventions(self) -> None:
        table = self.table
        renamed = [
            f"{table.header[position]!r} as {role}"
            for role, position in self.roles.items()
            if role in (*AXES, *PLAN_ROLES) and fold(table.header[position]) != fold(role)
        ]
        if renamed:
            table.notes.append(f"Read {', '.join(renamed)}.")
        if "walltime" in map(fold, table.header) and len(self.arrays[ROW]) == _TENSORBOARD_SAMPLE:
            table.notes.append(
                f"{table.origin} has exactly 1,000 points, the size of TensorBoard's random sample. "
                "The event files have them all."
            )

    def _meaning_of_blanks(self) -> Literal["other series", "gaps", "checkpoints"]:
        if self.table.is_log or len(self._texts("metric") if "metric" in self.roles else ()) > 2:
            return "other series"
        is_dump = {"_step", "epoch"} & set(map(fold, self.table.header))
        return "gaps" if is_dump or len(self.loss_columns) > 1 else "checkpoints"

    def _runs(self) -> Iterator[tuple[str, np.ndarray | slice]]:
        """Each run's name and rows, in order of first appearance."""
        if not len(self.arrays[ROW]):
            return
        keys = self._run_keys()
        codes = pd.DataFrame(keys).groupby(list(keys), sort=False, dropna=False).ngroup() if keys else [0]
        counts = np.bincount(codes)
        check_run_count(self.table.origin, len(counts))
        if not keys:
            names = self._texts("run")[1:] if "run" in self.roles else []
            yield names[0] if names else self.table.run, slice(None)
            return
        order = np.argsort(np.asarray(codes), kind="stable")
        seen: Counter[str] = Counter()
        labels = {role: self._texts(role) for role in ("run", "seed") if role in keys}
        for rows in np.split(order, counts.cumsum()[:-1]):
            parts = [labels["run"][keys["run"][rows[0]]] if "run" in keys else self._describe(rows[0])]
            parts += [f"seed {labels['seed'][keys['seed'][rows[0]]]}"] if "seed" in keys else []
            name = " ".join(parts).strip()
            seen[name] += 1
            adjacent = rows[-1] - rows[0] + 1 == len(rows)  # a slice shares the column's memory
            yield (
                name + f" ({seen[name]})" * (seen[name] > 1),
                slice(rows[0], rows[-1] + 1) if adjacent else rows,
            )

    def _run_keys(self) -> dict[str, np.ndarray]:
        """The columns that tell runs apart: a name, or else the plans themselves."""
        keys: dict[str, np.ndarray] = {}
        names = self._texts("run")[1:] if "run" in self.roles else []
        if names:
            keys["run"] = self._column("run")
            if not keys["run"].all() and len(names) > 1:
                row = self.arrays[ROW][keys["run"].argmin()]
                raise self.reader.refusal(row, self.roles["run"], "it is blank. Name the run in every row.")
            if len(names) == 1:
                keys["run"] = np.ones_like(keys["run"])
            if self._one_row_each() and "state" in self.roles:
                keys["row"] = self.arrays[ROW]
        elif any(self._varies(role) for role in ("params", "total_flops", "total_tokens")):
            keys = self._keys_from_plans()
        if "seed" in self.roles and len(self._texts("seed")) > 2:
            pairs = pd.DataFrame({**keys, "seed": self._column("seed")}).drop_duplicates()
            if not keys or pairs.duplicated(list(keys)).any():
                keys["seed"] = self._column("seed")
        return keys

    def _varies(self, role: str) -> bool:
        return role in self.roles and pd.Series(self._column(role)).nunique() > 1

    def _keys_from_plans(self) -> dict[str, np.ndarray]:
        if not {"params", "total_flops"} & set(self.roles):
            return {}
        if {"total_tokens", "total_steps"} & set(self.roles) and {"tokens", "step"} & set(self.roles):
            self.table.notes.append(f"{self.table.origin} names no runs, so rows with one plan are one run.")
            return {role: self._column(role) for role in PLAN_ROLES if role in self.roles}
        self.table.notes.append(f"{self.table.origin} names no runs, so each row is one finished run.")
        return {"row": self.arrays[ROW]}

    def _describe(self, row: int) -> str:
        sizes = {role: self._column(role)[row] for role in (*PLAN_ROLES, "tokens") if role in self.roles}
        size = sizes.get("params", sizes.get("total_flops", np.nan))
        length = sizes.get("total_tokens", sizes.get("tokens", np.nan))
        return "-".join(format_count(value) for value in (size, length) if not np.isnan(value))

    def _plan(self, name: str, rows: np.ndarray | slice) -> Plan:
        plan: Plan = {}
        for role in (role for role in PLAN_ROLES if role in self.roles):
            values = self._column(role)[rows]
            known = np.flatnonzero(~np.isnan(values))
            if not len(known):
                continue
            other = known[(values[known] != values[known[0]]).argmax()]
            first, second = (
                SCHEDULES[int(value)] if role == "schedule" else float(value) for value in values[[known[0], other]]
            )
            if first == second:
                plan[role] = first
            elif role == "sequence_length" or (role == "batch_tokens" and "tokens" in self.roles):
                self.table.notes.append(f"Left out {role} where it changes during a run.")
            else:
                numbers = self.arrays[ROW][rows]
                cause = _two_values(role, name, first, second, f"{self.table.unit} {numbers[known[0]]}")
                raise self.reader.refusal(numbers[other], self.roles[role], cause)
        return plan


def _two_values(role: str, name: str, first: object, second: object, first_place: str) -> str:
    first, second = (f"{value:.15g}" if isinstance(value, float) else value for value in (first, second))
    remedy = {
        "total_tokens": " If the column counts tokens so far, name it `tokens`.",
        "batch_tokens": " For a batch ramp, add a `tokens` column or use a ladder.toml.",
    }.get(role, "")
    return (
        f"{f'run {name!r}' if name else 'the run'} has {second} here but {first} in {first_place}. "
        f"A run has one {role}: correct it, or give different runs different names.{remedy}"
    )
