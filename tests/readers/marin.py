"""The Marin ladder as each training stack would have logged it, a rollback included."""

import json
from importlib.resources import files

import numpy as np
import pandas as pd

from bayes_forecast.runs.runset import PLAN_COLUMNS

DATA = files("bayes_forecast") / "data" / "marin535b"
TABLE = pd.read_csv(DATA / "ladder.csv").assign(
    step=lambda table: table.tokens // table.batch_tokens
)
RUNS = dict(list(TABLE.groupby("run", sort=False)))
ABANDONED = 3 * len(RUNS)


def launches(run):
    """Two lists of (step, loss). The first ends in three bad ones, which the second redoes."""
    points = list(zip(RUNS[run].step.tolist(), RUNS[run].loss.tolist(), strict=True))
    return points[:8] + [(step, loss + 0.5) for step, loss in points[8:11]], points[8:]


def history(run):
    return [point for launch in launches(run) for point in launch]


def write_ladder_file(folder, metric, settings):
    """`settings` gives each run's keys other than its plan."""
    lines = [f"metric = {json.dumps(metric)}"]
    for run, rows in RUNS.items():
        plan = rows[list(rows.columns.intersection(PLAN_COLUMNS))].to_dict("records")[0]
        lines += [
            "[[runs]]",
            *(f"{k} = {json.dumps(v)}" for k, v in ({"name": run} | plan | settings(run)).items()),
        ]
    path = folder / "ladder.toml"
    path.write_text("\n".join(lines))
    return path


def assert_is_marin(ladder, *, tolerance=1e-12):
    columns = TABLE.columns.drop(["step", "loss"])
    expected, found = TABLE.sort_values(["run", "tokens"], ignore_index=True), ladder.to_table()
    pd.testing.assert_frame_equal(found[columns], expected[columns], check_dtype=False, rtol=1e-12)
    np.testing.assert_allclose(found.loss, expected.loss, rtol=tolerance)
