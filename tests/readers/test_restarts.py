import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.readers import read_live
from bayes_forecast.readers.cleaning import surviving
from tests.readers.writers import json_lines, write_events

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def replay(steps):
    """The rule, one write at a time: going back to a step discards everything from that step on."""
    standing = []
    for index, step in enumerate(steps):
        standing = [earlier for earlier in standing if steps[earlier] < step] + [index]
    return standing


@st.composite
def restarted_runs(draw):
    """Steps in write order, of a run that goes back to an earlier checkpoint now and then."""
    steps, at = [], 0
    for _ in range(draw(st.integers(1, 4))):
        length = draw(st.integers(5, 12))
        steps += range(at + 1, at + length + 1)
        at = draw(st.integers(at, at + length))
    return [100 * step for step in steps]


@seeded
@given(st.lists(st.integers(0, 30)))
def test_the_rule_matches_a_replay(steps):
    assert np.flatnonzero(surviving(np.array(steps, float))).tolist() == replay(steps)


@seeded
@given(restarted_runs())
def test_the_later_attempt_wins_and_every_dropped_point_is_counted(steps):
    losses = 3 + np.arange(len(steps)) / 1000
    log = read_live(pd.DataFrame({"step": steps, "loss": losses}))
    assert log.rows.loss.tolist() == losses[replay(steps)].tolist()
    assert sum(int(note.split()[1]) for note in log.notes) == len(steps) - len(log.rows)
    assert read_live(log.rows[["step", "loss"]]).notes == ()


@seeded
@given(st.permutations([(run, step) for run in "ab" for step in range(1, 6)]))
def test_a_table_of_several_runs_is_merely_sorted(rows):
    log = read_live(pd.DataFrame(rows, columns=["run", "step"]).assign(loss=3.0))
    assert log.rows.groupby("run").step.apply(list).tolist() == [[1, 2, 3, 4, 5]] * 2


def test_the_abandoned_tail_goes_while_the_run_is_still_catching_up(saved):
    log = read_live(saved("step,loss\n1,4\n2,3.5\n3,9\n4,9\n2,3.6\n"))
    assert log.rows.loss.tolist() == [4, 3.6]


@pytest.mark.parametrize(("since", "expected"), [([110, 120], [100]), ([110], [100, 200]), ([150, 210], [100, 200])])
def test_other_series_show_a_rollback_before_the_next_evaluation(saved, since, expected):
    records = [{"step": 100, "eval_loss": 4}, {"step": 200, "eval_loss": 9}]
    path = saved(json_lines(records + [{"step": step, "train_loss": 4} for step in since]))
    assert read_live(path, metric="eval_loss").rows.step.tolist() == expected


def test_a_late_evaluation_is_not_a_rollback(saved):
    entries = [{"step": step, "loss": 3} for step in (10, 20, 30)]
    entries += [{"step": 10, "eval_loss": 3}, {"step": 40, "loss": 3}]
    log = read_live(saved(json.dumps({"log_history": entries})), metric="loss")
    assert log.rows.step.tolist() == [10, 20, 30, 40]


@pytest.mark.parametrize("steps", [[6, 5, 4, 3, 2, 1], [4, 1, 6, 2, 5, 3]])
def test_a_reordered_table_is_not_taken_for_restarts(steps):
    log = read_live(pd.DataFrame({"step": steps, "loss": 3.0}))
    assert log.rows.step.tolist() == [1, 2, 3, 4, 5, 6]
    assert "Sorted 6 points" in log.notes[0]


@pytest.mark.parametrize("newest_first", [True, False])
def test_a_panels_segments_join_into_one_run(newest_first):
    def segment(first, last, offset=0.0):
        return {step: 3 - step / 1000 + offset for step in range(first, last + 1)}

    # The second launch was abandoned for a checkpoint of the first.
    launches = {"big-1": segment(1, 50), "big-2": segment(51, 54, 0.05), "big-3": segment(48, 90)}
    columns = {f"{name} - eval/loss": points for name, points in launches.items()}
    panel = pd.DataFrame(columns).sort_index().rename_axis("Step").iloc[:, :: -1 if newest_first else 1]
    log = read_live(panel)
    assert log.rows.loss.tolist() == list(segment(1, 90).values())
    assert log.notes[0] == "Joined 3 launches into one run, in this order: big-1, big-2, big-3."


def test_runs_side_by_side_stay_apart():
    panel = pd.DataFrame({"Step": [1, 2, 3], "d1 - loss": [4, 3.9, 3.8], "d2 - loss": [None, 3.85, 3.7]})
    assert read_live(panel).rows.run.tolist() == ["d1"] * 3 + ["d2"] * 2


def test_event_files_are_ordered_by_time_not_by_name(tmp_path):
    write_events(tmp_path / "version_2", [(step, {"loss": 5}) for step in range(1, 6)], started=1)
    write_events(tmp_path / "version_1", [(step, {"loss": 4}) for step in range(3, 5)], started=2)
    assert read_live(tmp_path).rows.loss.tolist() == [5, 5, 4, 4]
