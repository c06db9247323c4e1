"""Finds the runs in a table: one row per checkpoint (long), or one column per run (wide)."""

import re
from collections import Counter
from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.cells import (
    ROW,
    WITNESSED,
    Arrays,
    ColumnReader,
    holds_only_words,
    is_blank,
)
from bayes_forecast.readers.names import (
    AXES,
    LABELS,
    PLAN_ROLES,
    Wanted,
    fold,
    how_to_name,
    is_accuracy,
    is_loss,
    is_measured,
    is_model_size,
    is_summary,
    role_of,
)
from bayes_forecast.readers.plans import out_of_range, parse_schedule
from bayes_forecast.readers.table import (
    MAX_EXTRA_COLUMNS,
    MAX_RUNS,
    Segment,
    Table,
    check_run_count,
    witnesses,
)
from bayes_forecast.runs.columns import PLAN_TEXTS, Plan, checked_setting
from bayes_forecast.runs.numbers import format_count

type Rows = np.ndarray | slice

_COUNTS = ("step", "total_steps", "warmup_steps", "batch_tokens", "sequence_length")
_SIZES = ("params", "total_flops", "total_params")
_WANDB_STATES = {"finished", "crashed", "failed", "killed", "running", "preempted", "pending"}
_TENSORBOARD_SAMPLE = 1000
_PANEL_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+?)(?P<band>__MIN|__MAX)?", re.S)
# These are matched against folded names.
_NOT_RUNS = re.compile(
    r"_.*|epoch|(wall)?time(stamp)?|date|index|unnamed\d+|.*(acc|accuracy|norm|mfu|throughput|reward|score)"
)
_REMARKS = re.compile(
    r"(note|remark|comment|description|url|link|path|user|owner|tag)s?|created(at)?|runtime"
)
_EVALUATION = re.compile(r"e?val|test|dev")
_LAUNCH_COLUMN = re.compile(r".*(rank|attempt|launch|restart|job|host|gpu|worker|epoch|version).*")


def find_layout(table: Table, wanted: Wanted) -> "LongLayout | WideLayout":
    roles = wanted.find_roles(table.origin, table.header)
    if wanted.purpose != "live":
        roles.pop("time", None)
    if wanted.losses and not table.is_log:
        if _is_panel(table, wanted):
            return WideLayout(table, wanted, roles, panel=True)
        series = _run_columns(table, roles).values()
        has_metric = any(is_loss(name) or wanted.names(name) for name in series)
        axes = set(roles) - {"time"}
        if len(series) > 1 and not has_metric and axes and axes <= {"step", "tokens"}:
            return WideLayout(table, wanted, roles, panel=False)
    return LongLayout(table, wanted, roles)


class LongLayout:
    """One row per checkpoint, or per checkpoint and metric.

    `available` names the metrics; None means one column of values that the table does not name. `unread` names the
    columns that were not understood.
    """

    def __init__(self, table: Table, wanted: Wanted, roles: dict[str, int]) -> None:
        self.table, self.wanted = table, wanted
        ignored = ["event", "kind", *(PLAN_ROLES + LABELS if table.is_log else ())]
        self.roles = {role: position for role, position in roles.items() if role not in ignored}
        if table.is_log and "total_tokens" in roles:  # in a trainer's log this counts up
            self.roles.setdefault("tokens", roles["total_tokens"])
        self.others = {
            position: "loss" if fold(name) == "loss" else name
            for position, name in enumerate(table.header)
            if name and position not in self.roles.values() and role_of(name) != "time"
        }
        self.losses = {position: name for position, name in self.others.items() if is_loss(name)}
        self.value = self.roles.pop("value", None)
        if self.losses:
            is_plain = list(self.losses.values()) == ["loss"] and "metric" in self.roles
            self.value = next(iter(self.losses)) if is_plain else None
        if self.value is None or not wanted.losses:
            self.value = None
            self.roles.pop("metric", None)
        self.available: list[str] | None = [
            name for name in self.others.values() if name != "epoch" or not table.is_log
        ]
        self.unread: list[str] = []
        if self.value is not None:
            self._read([self.value])
            self.available = self._texts("metric")[1:] or None

    def segments(self, metrics: list[str]) -> list[Segment]:
        values, measured = self._metric_values(metrics)
        if not len(measured):
            return []
        self._recognise_counters()
        self._check_ranges()
        self._note_conventions()
        codes, names = self._runs()
        self._refuse_steps_by_epoch(codes)
        extras = self._extras(codes, len(names))
        order: Literal["log", "table", "either"] = "either" if len(names) == 1 else "table"
        order = "log" if self.table.is_log else order
        axes = {role: self._column(role) for role in AXES if role in self.roles}
        texts = {role: self._parse_texts(role) for role in PLAN_TEXTS if role in self.roles}
        is_chosen = None
        if self.value is not None and self.available and set(self.available) - set(metrics):
            is_chosen = np.isin(self._texts("metric"), metrics)[self._column("metric")]
        segments = []
        for name, own, extra in zip(names, _rows_by_code(codes), extras, strict=True):
            rows = own if is_chosen is None else np.arange(len(codes))[own][is_chosen[own]]
            segment = Segment(
                name,
                self.table,
                self.arrays[ROW][rows],
                {role: column[rows] for role, column in axes.items()},
                {metric: column[rows] for metric, column in values.items()},
                order=order,
                dated=len(names) == 1,
                blanks=self._meaning_of_blanks(),
                plan=self._plan(name, own, texts),
                extras=extra,
                reach=_reach(axes, own, measured, in_order=order != "table")
                if self.wanted.purpose == "live"
                else {},
            )
            segments.append(segment)
        return segments

    def _read(self, losses: list[int]) -> None:
        table, roles = self.table, self.roles
        others = (
            {}
            if table.is_log
            else {at: name for at, name in self.others.items() if at not in losses}
        )
        seen = witnesses(others.values()) if self.wanted.purpose == "live" else []
        unread = {
            position: name
            for position, name in others.items()
            if not (is_loss(name) or is_accuracy(name) or role_of(name) in AXES)
            and not re.fullmatch(r"epoch|index|unnamed\d+", fold(name))
        }
        self.unread = list(unread.values())
        extras = [
            position for position, name in unread.items() if not _REMARKS.fullmatch(fold(name))
        ]
        self.reader = ColumnReader(
            table,
            numbers=[position for role, position in roles.items() if role not in (*LABELS, "time")],
            counts=[roles[role] for role in _COUNTS if role in roles],
            losses=losses,
            labels=[position for role, position in roles.items() if role in LABELS],
            extras=extras[:MAX_EXTRA_COLUMNS] if self.wanted.takes_extras(table.header) else [],
            witnesses=[position for position, name in others.items() if name in seen],
            time=roles.get("time"),
            run=roles.get("run"),
        )
        self.arrays: Arrays = self.reader.whole()
        if "run" in roles and len(self.arrays[ROW]):
            codes = self._column("run")
            label = self._texts("run")[codes[-1]]
            if is_summary(label) and (codes == codes[-1]).sum() == 1:
                self._note(
                    f"Left out the last row of {table.origin}, labelled {label!r}.", "totals_row"
                )
                self._keep(slice(-1))
        self._drop_unfinished_summaries()

    def _note(self, text: str, code: str) -> None:
        self.table.notes.append(Note(text, code))

    def _keep(self, rows: Rows) -> None:
        self.arrays = {position: values[rows] for position, values in self.arrays.items()}

    def _column(self, role: str) -> np.ndarray:
        return self.arrays[self.roles[role]]

    def _texts(self, role: str) -> list[str]:
        return list(self.reader.texts[self.roles[role]]) if role in self.roles else []

    def _varies(self, *roles: str) -> bool:
        return any(
            pd.Series(self._column(role)).nunique() > 1 for role in roles if role in self.roles
        )

    def _metric_values(self, metrics: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each metric's column, and the rows in which anything at all was measured."""
        if self.value is None:
            columns = {position: name for position, name in self.others.items() if name in metrics}
            twice = [name for name, count in Counter(columns.values()).items() if count > 1]
            if twice:
                message = f"{self.table.origin} has two columns named {twice[0]!r}. Rename one."
                raise InputError(message, code="duplicate_column")
            self._read(list(columns))
            values = {name: self.arrays[position] for position, name in columns.items()}
        elif self.available is None:
            values = dict.fromkeys(metrics[:1], self.arrays[self.value])
        else:
            values = {
                name: np.where(self._column("metric") == code, self.arrays[self.value], np.nan)
                for code, name in enumerate(self._texts("metric"))
                if name in metrics
            }
        measured = np.full(len(self.arrays[ROW]), self.table.is_log) | (
            self.arrays.get(WITNESSED, 0) > 0
        )
        for position in self.reader.losses:
            measured |= ~np.isnan(self.arrays[position])
        return values, measured

    def _drop_unfinished_summaries(self) -> None:
        """W&B's runs table gives a run's last loss, which is final only if the run finished."""
        states = [state.lower() for state in self._texts("state")]
        if (
            not _WANDB_STATES & set(states)
            or not self.wanted.losses
            or not self._one_row_each()
            or self._has_curves()
        ):
            return
        unfinished = np.array([state not in ("finished", "") for state in states])[
            self._column("state")
        ]
        if unfinished.any():
            rows = listed(self.arrays[ROW][unfinished], 12)
            self._note(
                f"Dropped {counted(int(unfinished.sum()), 'run')} whose state is not 'finished', since the "
                f"loss is from an unknown point of the run ({self.table.origin}, {self.table.unit} {rows}).",
                "unfinished_runs",
            )
            self._keep(~unfinished)

    def _has_curves(self) -> bool:
        """Whether the columns can place a row part of the way through its run."""
        return bool(
            {"total_tokens", "total_steps"} & set(self.roles)
            and {"tokens", "step"} & set(self.roles)
        )

    def _one_row_each(self) -> bool:
        if {"runtime", "created"} <= set(map(fold, self.table.header)):
            return True
        return "run" in self.roles and len(np.unique(self._column("run"))) == len(self.arrays[ROW])

    def _recognise_counters(self) -> None:
        """In a lone run's history, a total that changes from step to step is a running count."""
        if "step" not in self.roles or {"run", "params", "total_params"} & set(self.roles):
            return
        if self._varies("total_tokens"):
            self.roles.setdefault("tokens", self.roles.pop("total_tokens"))
        if self._varies("total_flops"):
            name = self.table.header[self.roles.pop("total_flops")]
            self._note(
                f"Left out {name!r}, which counts up rather than give the planned compute.",
                "running_count",
            )

    def _check_ranges(self) -> None:
        for role, position in self.roles.items():
            problem = (
                None if role in (*LABELS, "time") else out_of_range(role, self.arrays[position])
            )
            if problem:
                raise self.reader.refusal(
                    self.arrays[ROW][problem[0]], position, problem[1], "bad_value"
                )
        if "step" in self.roles and (split := self._column("step") % 1 > 0).any():
            cause = f"{self._column('step')[split][0]:g} is not a whole step. Write it without separators."
            raise self.reader.refusal(
                self.arrays[ROW][split][0], self.roles["step"], cause, "bad_value"
            )

    def _refuse_steps_by_epoch(self, runs: np.ndarray) -> None:
        """A step that falls as the epoch rises is no rollback, and the log does not say how long an epoch is."""
        position = next((at for at, name in self.others.items() if fold(name) == "epoch"), None)
        if position is None or "step" not in self.roles or not self.wanted.losses:
            return
        steps = self._column("step")
        back = np.flatnonzero((np.diff(steps) < 0) & (np.diff(runs) == 0) & (steps[1:] > 0))
        if not len(back):
            return
        try:
            read = ColumnReader(self.table, numbers=[position]).whole()
        except InputError:
            return
        epochs = (
            pd.Series(read[position])
            .groupby(read[ROW])
            .first()
            .reindex(self.arrays[ROW])
            .ffill()
            .to_numpy()
        )
        for index in back[epochs[back + 1] > epochs[back]][:1]:
            cause = (
                f"the step falls from {steps[index]:,.0f} to {steps[index + 1]:,.0f} as the epoch rises, so it is "
                "counted within each epoch. Give the steps since the start of the run."
            )
            raise self.reader.refusal(
                self.arrays[ROW][index + 1], self.roles["step"], cause, "steps_by_epoch"
            )

    def _parse_texts(self, role: str) -> tuple[np.ndarray, list[object]]:
        """A plan's text column as indices, NaN for a blank, into its distinct values."""
        distinct: dict[object, int] = {}
        indices = []
        for code, text in enumerate(self._texts(role)):
            rows = self.arrays[ROW][self._column(role) == code]
            if is_blank(text) or text.lower() == "nan" or not len(rows):
                indices.append(np.nan)
                continue
            try:
                value = parse_schedule(text) if role == "schedule" else checked_setting(role, text)
            except InputError as problem:
                raise self.reader.refusal(
                    rows[0], self.roles[role], str(problem), problem.code
                ) from None
            indices.append(distinct.setdefault(value, len(distinct)))
        return np.array(indices, np.float32)[self._column(role)], list(distinct)

    def _note_conventions(self) -> None:
        table = self.table
        renamed = [
            f"{table.header[position]!r} as {role}"
            for role, position in self.roles.items()
            if role in (*AXES, *PLAN_ROLES)
            and role != "time"
            and fold(table.header[position]) != fold(role)
        ]
        if renamed:
            self._note(f"Read {', '.join(renamed)}.", "renamed_columns")
        if "walltime" in map(fold, table.header) and len(self.arrays[ROW]) == _TENSORBOARD_SAMPLE:
            self._note(
                f"{table.origin} has exactly 1,000 points, the size of TensorBoard's random sample. "
                "The event files have them all.",
                "sampled_export",
            )

    def _meaning_of_blanks(self) -> Literal["other series", "gaps", "checkpoints"]:
        if self.table.is_log or len(self._texts("metric")) > 2:
            return "other series"
        is_dump = {"_step", "epoch"} & set(map(fold, self.table.header))
        return "gaps" if is_dump or len(self.losses) > 1 else "checkpoints"

    def _runs(self) -> tuple[np.ndarray, list[str]]:
        """Each row's run, numbered in order of first appearance, and the runs' names."""
        named = self._naming_column()
        keys = self._run_keys(named)
        codes = self._group(keys)
        splitters = []
        for position in [
            self.roles[role] for role in ("seed", "lr") if role in self.roles
        ] + self._extra_columns():
            if position != named and self._splits(position, codes):
                splitters.append((position, codes, self._group([codes, self.arrays[position]])))
                codes = splitters[-1][2]
        firsts = np.unique(codes, return_index=True)[1] if codes.any() else np.zeros(1, int)
        check_run_count(self.table.origin, len(firsts))
        if named is None:
            names = [
                self._describe(row) if keys else "" if splitters else self.table.run
                for row in firsts
            ]
        else:
            texts = list(self.reader.texts[named])
            names = [texts[self.arrays[named][row] or 1] for row in firsts]
            if len(set(names)) < len(names) and len(keys) > 1 and "state" not in self.roles:
                names = [
                    f"{name} {self._describe(row)}" for name, row in zip(names, firsts, strict=True)
                ]
        for position, before, after in splitters:
            title, texts = self.table.header[position], list(self.reader.texts.get(position, ()))
            parts = np.bincount(before[np.unique(after, return_index=True)[1]])
            is_seed = position == self.roles.get("seed")
            for index, row in enumerate(firsts):
                text = (
                    texts[self.arrays[position][row]]
                    if texts
                    else f"{self.arrays[position][row]:g}"
                )
                if text and (is_seed or parts[before[row]] > 1):
                    label = "seed" if is_seed else title
                    names[index] += (
                        f" {label} {text}" if is_seed or text[0].isdigit() else f" ({text})"
                    )
            if not is_seed:
                self._note(
                    f"Took rows of {self.table.origin} that differ in {title!r} as different runs.",
                    "split_runs",
                )
        seen: Counter[str] = Counter()
        for index, name in enumerate(map(str.strip, names)):
            seen[name] += 1
            names[index] = name + f" ({seen[name]})" * (seen[name] > 1)
        return codes, names

    def _group(self, keys: list[np.ndarray]) -> np.ndarray:
        if not keys:
            return np.zeros(len(self.arrays[ROW]), np.int32)
        frame = pd.DataFrame(dict(enumerate(keys)), copy=False)
        return frame.groupby(list(frame), sort=False, dropna=False).ngroup().to_numpy(np.int32)

    def _extra_columns(self) -> list[int]:
        return [position for position in self.reader.extras if position in self.arrays]

    def _naming_column(self) -> int | None:
        """The column that names the runs. One that is the same for runs of different sizes does not."""
        if len(self._texts("run")) != 2 or self.wanted.purpose != "ladder":
            return self.roles["run"] if len(self._texts("run")) > 1 else None
        for position in self._extra_columns():
            if (
                role_of(self.table.header[position]) == "run"
                and len(self.reader.texts[position]) > 2
            ):
                return position
        return (
            None
            if self._varies("params", "total_params") or self._are_finals()
            else self.roles["run"]
        )

    def _are_finals(self) -> bool:
        return self._varies("total_flops", "total_tokens") and not {"step", "tokens"} & set(
            self.roles
        )

    def _run_keys(self, named: int | None) -> list[np.ndarray]:
        """The columns that tell runs apart: a name, or else the plans themselves."""
        origin = self.table.origin
        if named is not None:
            names = self.arrays[named]
            if len(self.reader.texts[named]) == 2:
                names = np.ones_like(names)
            elif not names.all():
                cause = "it is blank. Name the run in every row."
                raise self.reader.refusal(
                    self.arrays[ROW][names.argmin()], named, cause, "blank_cell"
                )
            if "state" in self.roles and self._one_row_each():
                return [names, self.arrays[ROW]]
            is_family = fold(self.table.header[named]) in ("model", "modelname", "experiment")
            if (
                is_family
                and "params" in self.roles
                and not _is_constant(self._column("params"), names)
            ):
                self._note(
                    f"{self.table.header[named]!r} in {origin} names families of runs.",
                    "split_runs",
                )
                return [names, *self._plan_keys()]
            return [names]
        differ = (
            *_SIZES,
            "total_tokens",
            "unique_tokens",
            *["epochs"] * (self.wanted.purpose == "plan"),
        )
        if not set(_SIZES) & set(self.roles) or not self._varies(*differ):
            return []
        rule = (
            "rows with one plan are one run"
            if self._has_curves()
            else "each row is one finished run"
        )
        self._note(f"{origin} names no runs, so {rule}.", "unnamed_runs")
        return self._plan_keys()

    def _plan_keys(self) -> list[np.ndarray]:
        if not self._has_curves():
            return [self.arrays[ROW]]
        return [self._column(role) for role in PLAN_ROLES if role in self.roles]

    def _splits(self, position: int, runs: np.ndarray) -> bool:
        """Whether rows that differ in this column are different runs, though they share a name."""
        values, name = self.arrays[position], fold(self.table.header[position])
        if position == self.roles.get("lr"):  # a sweep under one name
            if self.wanted.purpose != "ladder" or self.table.is_log or _is_constant(values, runs):
                return False
            is_few = not np.isnan(values).any() and len(np.unique(values)) <= MAX_RUNS
            return is_few and self._are_side_by_side(values, runs)
        if _is_constant(values, runs) and (values.all() or not values.any()):
            return False
        tells_apart = name in ("seed", "recipe") or is_model_size(name)
        if tells_apart and not _is_constant(np.where(values > 0, values, np.nan), runs):
            return True
        if _LAUNCH_COLUMN.fullmatch(name) or is_measured(name) or not self.wanted.losses:
            return False
        texts, title = list(self.reader.texts[position])[1:], self.table.header[position]
        has_training = bool({"train", "training"} & set(map(fold, texts)))
        has_both = has_training and any(_EVALUATION.match(fold(text)) for text in texts)
        if not self._are_side_by_side(values, runs, anywhere=has_both):
            return False
        if has_training:
            raise InputError(
                f"{self.table.origin} has a loss for each {title!r}: {listed(texts, 12)}. Choose one, as in "
                f"{how_to_name('metric', title)} {option('metric', texts[-1])}.",
                code="several_metrics",
            )
        return True

    def _are_side_by_side(
        self, values: np.ndarray, runs: np.ndarray, *, anywhere: bool = False
    ) -> bool:
        """Whether each value brings a curve of its own: from one first checkpoint, or over much the same ones."""
        axis = next(
            (self._column(role) for role in ("step", "tokens") if role in self.roles),
            np.zeros(len(runs)),
        )
        logged = np.any([~np.isnan(self.arrays[loss]) for loss in self.reader.losses], axis=0)
        points = pd.DataFrame({"run": runs, "value": values, "at": axis})[
            logged | np.zeros(len(runs), bool)
        ]
        points = points.drop_duplicates()
        points["shared"] = points.duplicated(["run", "at"], keep=False)
        curves = points.groupby(["run", "value"]).agg(
            start=("at", "min"), end=("at", "max"), shared=("shared", "mean")
        )
        each = curves.groupby(level=0)
        low, high = each.min(), each.max()
        overlap = (low["end"] - high["start"] >= (high["end"] - low["start"]) / 2) & (
            high["shared"] > 0.5
        )
        return bool(
            (each.size() > 1).any()
            and (anywhere or (overlap | ~(low["start"] < high["start"])).all())
        )

    def _describe(self, row: int) -> str:
        parts = []
        for roles in (_SIZES, ("total_tokens", "tokens")):
            values = [self._column(role)[row] for role in roles if role in self.roles]
            parts += [format_count(value) for value in values if not np.isnan(value)][:1]
        return "-".join(parts)

    def _extras(self, runs: np.ndarray, count: int) -> list[Plan]:
        """For each run, its values in the user's own columns. Those that change within a run are only named."""
        extras: list[Plan] = [{} for _ in range(count)]
        unused = list(self.unread)
        for position in self._extra_columns():
            name, values = self.table.header[position], self.reader.values(position)
            known = pd.Series(values).replace("", None)
            indices = known.factorize()[0][self.arrays[position]]
            if name in extras[0] or not _is_constant(np.where(indices < 0, np.nan, indices), runs):
                continue
            unused.remove(name)
            if (indices >= 0).any():
                codes = np.zeros(count, int)
                codes[runs[indices >= 0]] = self.arrays[position][indices >= 0]
                for extra, code in zip(extras, codes, strict=True):
                    extra["recipe" if fold(name) == "recipe" else name] = values[code]
        if unused and self.wanted.takes_extras(self.table.header):
            text = f"Did not use these columns of {self.table.origin}: {listed(unused, 12)}."
            self._note(text, "unused_columns")
        return extras

    def _plan(
        self, name: str, rows: Rows, texts: dict[str, tuple[np.ndarray, list[object]]]
    ) -> Plan:
        plan: Plan = {}
        for role in (role for role in PLAN_ROLES if role in self.roles):
            values = (texts[role][0] if role in texts else self._column(role))[rows]
            known = np.flatnonzero(~np.isnan(values))
            if not len(known):
                continue
            other = known[(values[known] != values[known[0]]).argmax()]
            first, second = (
                texts[role][1][int(value)] if role in texts else float(value)
                for value in values[[known[0], other]]
            )
            if first == second:
                plan[role] = first
            elif role in ("sequence_length", "epochs") or (
                role == "batch_tokens" and "tokens" in self.roles
            ):
                self._note(f"Left out {role} where it changes during a run.", "running_count")
            else:
                numbers = self.arrays[ROW][rows]
                cause = _two_values(
                    role, name, first, second, f"{self.table.unit} {numbers[known[0]]}"
                )
                raise self.reader.refusal(numbers[other], self.roles[role], cause, "two_values")
        return plan


class WideLayout:
    """One column per run: W&B's panel export, or a sheet headed by run names, where `available` is None."""

    def __init__(self, table: Table, wanted: Wanted, roles: dict[str, int], *, panel: bool) -> None:
        self.table, self.wanted = table, wanted
        self.axes: dict[str, int] = {
            role: roles[role] for role in ("step", "tokens", "time") if role in roles
        }
        if not set(self.axes) - {"time"}:
            raise InputError(
                f"{table.origin} is plotted against {table.header[0]!r}, which is neither steps nor tokens. Export it "
                f"with one of those as the x axis, or say which it is: {how_to_name('step', table.header[0])}.",
                code="no_steps",
            )
        # By run, its occurrence among runs of that name, metric and band.
        self.series: dict[tuple[str, int, str, str], int] = {}
        seen: Counter[tuple[str, str, str]] = Counter()
        for position, name in _run_columns(table, roles, panel=panel).items():
            match = _PANEL_COLUMN.fullmatch(name) if panel else None
            if match or not panel:
                run, metric, band = match.groups("") if match else (name, "", "")
                self.series[run, seen[run, metric, band], metric, band] = position
                seen[run, metric, band] += 1
        check_run_count(table.origin, len({key[:2] for key in self.series}))
        metrics = dict.fromkeys(key[2] for key in self.series if key[2] != "_step")
        self.available = list(metrics) if panel else None
        self.unread: list[str] = []

    def segments(self, metrics: list[str]) -> list[Segment]:
        table = self.table
        seen = witnesses(self.available or ()) if self.wanted.purpose == "live" else []
        series = {
            key: position
            for key, position in self.series.items()
            if key[2] in (*metrics, *seen, "")
        }
        if self.available is None and (
            top := next(iter(table.blocks(list(series.values()))), None)
        ):
            series = {key: at for key, at in series.items() if not holds_only_words(top.cells(at))}
        runs: dict[tuple[str, int], dict[str, int]] = {}
        for (run, occurrence, metric, band), position in series.items():
            if not band:
                runs.setdefault((run, occurrence), {})[metric or metrics[0]] = position
        bands = [
            (low, series[(*key[:3], "__MAX")])
            for key, low in series.items()
            if key[3] == "__MIN" and key[2] in metrics and (*key[:3], "__MAX") in series
        ]
        places = {role: position for role, position in self.axes.items() if role != "time"}
        reader = ColumnReader(
            table,
            numbers=list(places.values()),
            counts=[position for role, position in places.items() if role == "step"],
            losses=list(series.values()),
            time=self.axes.get("time"),
        )
        pieces: dict[tuple[str, int], list[Arrays]] = {run: [] for run in runs}
        averaged = 0
        for arrays in reader.blocks():
            for role, position in places.items():
                if problem := out_of_range(role, arrays[position]):
                    raise reader.refusal(arrays[ROW][problem[0]], position, problem[1], "bad_value")
            averaged += sum(int((arrays[low] < arrays[high]).sum()) for low, high in bands)
            for key, columns in runs.items():
                filled = ~np.isnan([arrays[position] for position in columns.values()]).all(axis=0)
                positions = (ROW, *self.axes.values(), *columns.values())
                pieces[key].append({position: arrays[position][filled] for position in positions})
        if averaged:
            text = (
                f"In {table.origin}, {counted(averaged, 'point')} had a MIN below the MAX: W&B averaged over "
                "a group or a range of steps. The run's link gives the values as logged."
            )
            table.notes.append(Note(text, "averaged_export"))
        if self.available is None:
            text = f"Read the columns of {table.origin} as runs: {listed((run for run, _ in runs), 12)}."
            table.notes.append(Note(text, "columns_as_runs"))
        return [
            self._segment(run[0], runs[run], parts, metrics)
            for run, parts in pieces.items()
            if parts
        ]

    def _segment(
        self, name: str, columns: dict[str, int], parts: list[Arrays], metrics: list[str]
    ) -> Segment:
        arrays = {
            position: np.concatenate([part[position] for part in parts]) for position in parts[0]
        }
        axes = {role: arrays[position] for role, position in self.axes.items()}
        reach = _reach(axes, slice(None), np.ones(len(arrays[ROW]), bool), in_order=False)
        values = {
            metric: arrays[position] for metric, position in columns.items() if metric in metrics
        }
        return Segment(
            name, self.table, arrays[ROW], axes, values, "table", dated=False, reach=reach
        )


def _is_panel(table: Table, wanted: Wanted) -> bool:
    series = [name for name in table.header if name and not wanted.places(name)]
    matches = [match for match in map(_PANEL_COLUMN.fullmatch, series) if match]
    if not matches or len(matches) < len(series) - 1 or wanted.metric in series:
        return False
    return any(
        match["band"] or is_loss(match["metric"]) or wanted.names(match["metric"])
        for match in matches
    )


def _run_columns(table: Table, roles: dict[str, int], *, panel: bool = False) -> dict[int, str]:
    return {
        position: name
        for position, name in enumerate(table.header)
        if name
        and position not in roles.values()
        and (panel or not _NOT_RUNS.fullmatch(fold(name)))
    }


def _rows_by_code(codes: np.ndarray) -> list[Rows]:
    if not codes.any():
        return [slice(None)]
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    # A slice shares the column's memory.
    return [
        slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
        for rows in groups
    ]


def _is_constant(values: np.ndarray, runs: np.ndarray) -> bool:
    """Whether each run has one value at most, NaN aside."""
    known = ~np.isnan(values)
    some = np.zeros(runs.max() + 1, values.dtype)
    some[runs[known]] = values[known]
    return bool((some[runs] == values)[known].all())


def _reach(
    axes: dict[str, np.ndarray], rows: Rows, measured: np.ndarray, *, in_order: bool
) -> dict[str, float]:
    places = {role: axes[role][rows][measured[rows]] for role in ("step", "tokens") if role in axes}
    known = {role: values[~np.isnan(values)] for role, values in places.items()}
    return {
        role: float(values[-1] if in_order else values.max())
        for role, values in known.items()
        if len(values)
    }


def _two_values(role: str, name: str, first: object, second: object, first_place: str) -> str:
    first, second = (
        f"{value:.15g}" if isinstance(value, float) else value for value in (first, second)
    )
    remedy = {
        "total_tokens": " If the column counts tokens so far, name it `tokens`.",
        "batch_tokens": " For a batch ramp, add a `tokens` column or use a ladder.toml.",
    }.get(role, "")
    return (
        f"{f'run {name!r}' if name else 'the run'} has {second} here but {first} in {first_place}. "
        f"A run has one {role}: correct it, or give different runs different names.{remedy}"
    )
