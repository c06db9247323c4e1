"""What a table of benchmark scores says beside them: each row's task, and its shots."""

import re

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.cells import Cells, label_of
from bayes_forecast.readers.names import fold, is_loss
from bayes_forecast.readers.privacy import shown_cell
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.wanted import Wanted, how_to_choose

# These are matched against folded names.
_TASK = re.compile(r"(task|benchmark)(name)?")
_SHOTS = re.compile(r"(n|num)?(few)?shots?")
_OF_ANY_TASK = re.compile(r"(acc|accnorm|accuracy|exactmatch|score|value)(none)?")
_ABOUT_ONE_SCORE = re.compile(r".*(stderr|std)|(n|num)(samples|questions)")


def arrange_scores(table: Table, wanted: Wanted) -> None:
    """Give each task's scores columns of their own, and refuse any at several numbers of shots."""
    was_spread = _spread_tasks(table, wanted)
    shots = _column_named(table, _SHOTS)
    if shots:
        _require_one_number_of_shots(table, shots, wanted)
    if shots and was_spread:  # it differs from task to task, and would part a run into several
        table.frame = table.frame.drop(columns=shots)
        table.names.remove(shots)


def _spread_tasks(table: Table, wanted: Wanted) -> bool:
    """Turn rows such as `task, acc` or `task, metric, value` into columns such as `piqa/acc`."""
    task = _column_named(table, _TASK)
    scores = [name for name in table.frame if _OF_ANY_TASK.fullmatch(fold(name))]
    if not task or not scores or table.frame.columns.has_duplicates:
        return False
    metric = wanted.find_roles(table.origin, table.names).get("metric")
    kinds = list(Cells(table, []).labels(metric).categories) if metric else scores
    lacks_task = any(_OF_ANY_TASK.fullmatch(fold(kind)) for kind in kinds)
    if not lacks_task or set(kinds) & set(wanted.asked):
        return False
    table.frame = _spread(table.frame, task, metric, scores)
    table.set_aside = [
        (cause, _spread(rows, task, metric, scores).reindex(columns=table.frame.columns))
        for cause, rows in table.set_aside
    ]
    table.names = list(table.frame)
    return True


def _column_named(table: Table, pattern: re.Pattern[str]) -> str | None:
    return next((name for name in table.frame if pattern.fullmatch(fold(name))), None)


def _spread(frame: pd.DataFrame, task: str, metric: str | None, scores: list[str]) -> pd.DataFrame:
    tasks = frame[task].map(label_of, na_action="ignore").map(shown_cell, na_action="ignore")
    columns = {}
    for score in scores:
        kinds = frame[metric].astype("str") if metric else score
        names = (tasks.astype("str") + "/").fillna("") + kinds
        for name in names.dropna().unique():
            columns[name] = frame[score].where(names == name)
    spent = [task, metric, *scores]
    spent += [name for name in frame if _ABOUT_ONE_SCORE.fullmatch(fold(name))]
    rest = frame.drop(columns=spent, errors="ignore")
    return pd.concat([rest, pd.DataFrame(columns, index=frame.index)], axis=1)


def _require_one_number_of_shots(table: Table, column: str, wanted: Wanted) -> None:
    cells = Cells(table, [])
    shots = cells.labels(column)
    rows_by_metric: dict[str, np.ndarray] = {}
    metric = wanted.find_roles(table.origin, table.names).get("metric")
    if metric and metric in table.frame:
        labels = cells.labels(metric)
        rows_by_metric = {name: np.asarray(labels == name) for name in labels.categories}
    rows_by_metric |= {name: cells.is_filled(name) for name in table.frame if wanted.asks_for(name)}
    for name, rows in rows_by_metric.items():
        stated = list(shots[rows].remove_unused_categories().categories)
        if len(stated) > 1 and wanted.asks_for(name) and not is_loss(name):
            raise InputError(
                f"{table.origin} has {name!r} at {listed(stated)} shots, and such scores do not "
                f"lie on one curve. Choose with {how_to_choose(column, stated[0])}.",
                code="mixed_shots",
            )
