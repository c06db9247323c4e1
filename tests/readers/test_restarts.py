import json
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_forecast.readers import read_live, read_runs
from tests.readers.checks import codes, counted, note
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
@given(restarted_runs())
def test_the_later_attempt_wins_and_every_dropped_point_is_counted(steps):
    losses = 3 + np.arange(len(steps)) / 1000
    log = read_live(pd.DataFrame({"step": steps, "loss": losses}))
    assert log.rows.loss.tolist() == losses[replay(steps)].tolist()
    assert sum(counted(log, code) for code in codes(log)) == len(steps) - len(log.rows)
    assert read_live(log.rows[["step", "loss"]]).notes == ()


@seeded
@given(st.permutations([(run, step) for run in "ab" for step in range(1, 6)]))
def test_a_table_of_several_runs_is_merely_sorted(rows):
    log = read_live(pd.DataFrame(rows, columns=["run", "step"]).assign(loss=3.0))
    assert log.rows.groupby("run").step.apply(list).tolist() == [[1, 2, 3, 4, 5]] * 2


def test_the_abandoned_tail_goes_while_the_run_is_still_catching_up(saved):
    log = read_live(saved("step,loss\n1,4\n2,3.5\n3,9\n4,9\n2,3.6\n"))
    assert log.rows.loss.tolist() == [4, 3.6]


def evaluated_at_100_and_200(saved, since):
    records = [{"step": step, "train_loss": 4} for step in range(10, 201, 10)]
    records.insert(10, {"step": 100, "eval_loss": 4})
    records.append({"step": 200, "eval_loss": 9})
    return saved(json_lines(records + [{"step": step, "train_loss": 4} for step in since]))


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        ([110, 120], [100]),
        ([110], [100, 200]),
        ([150, 210], [100, 200]),
        ([110, 120, 130, 110, 120], [100]),
        ([150, 160, 60, 70], []),
        ([210, 220, 110, 120, 210, 110], [100]),
    ],
)
def test_the_training_loss_shows_a_rollback_before_the_next_evaluation(saved, since, expected):
    path = evaluated_at_100_and_200(saved, since)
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


@pytest.mark.parametrize("newest_first", [True, False])
def test_a_panels_segments_join_into_one_run(newest_first):
    def segment(first, last, offset=0.0):
        return {step: 3 - step / 1000 + offset for step in range(first, last + 1)}

    # The second launch was abandoned for a checkpoint of the first.
    launches = {"big-1": segment(1, 50), "big-2": segment(51, 54, 0.05), "big-3": segment(48, 90)}
    columns = {f"{name} - eval/loss": points for name, points in launches.items()}
    panel = (
        pd.DataFrame(columns)
        .sort_index()
        .rename_axis("train/global_step")
        .iloc[:, :: -1 if newest_first else 1]
    )
    log = read_live(panel)
    assert log.rows.loss.tolist() == list(segment(1, 90).values())
    assert "big-1, big-2, big-3" in note(log, "joined_launches")


def test_runs_side_by_side_stay_apart():
    panel = pd.DataFrame(
        {"Step": [1, 2, 3], "d1 - loss": [4, 3.9, 3.8], "d2 - loss": [None, 3.85, 3.7]}
    )
    assert read_live(panel).rows.run.tolist() == ["d1"] * 3 + ["d2"] * 2


def test_event_files_are_ordered_by_time_not_by_name(tmp_path):
    write_events(tmp_path / "version_2", [(step, {"loss": 5}) for step in range(1, 6)], started=1)
    write_events(tmp_path / "version_1", [(step, {"loss": 4}) for step in range(3, 5)], started=2)
    assert read_live(tmp_path).rows.loss.tolist() == [5, 5, 4, 4]


def curve(first, last, offset=0.0):
    steps = np.arange(first, last + 1, 1000)
    return pd.DataFrame({"step": steps, "loss": 2 + 20 / steps**0.5 + offset})


PARENT = pd.concat([curve(1000, 20_000), curve(21_000, 24_000, 0.18)])
FORK = curve(21_000, 23_000)
FOLLOWED = curve(1000, 23_000).loss.tolist()


@pytest.mark.parametrize("order", [1, -1])
def test_a_fork_is_followed_though_its_parent_logged_further(order):
    table = pd.concat([PARENT.assign(run="hero"), FORK.assign(run="hero-fork")][::order])
    for source in (table, [PARENT, FORK][::order], [PARENT, curve(1000, 23_000)]):
        assert read_live(source).rows.loss.tolist() == FOLLOWED


def test_logs_that_a_shell_sorted_as_text_are_put_in_order():
    launches = sorted(
        (str(number), curve(2000 * number - 1000, 2000 * number)) for number in range(1, 12)
    )
    assert (
        read_live([log for _, log in launches]).rows.loss.tolist()
        == curve(1000, 22_000).loss.tolist()
    )


def test_logs_of_different_runs_stay_apart():
    log = read_live([curve(1000, 3000).assign(run="a"), curve(1000, 2000, 0.2).assign(run="b")])
    assert log.rows.run.tolist() == list("aaabb")


def test_a_launch_that_has_not_evaluated_yet_is_mentioned(saved):
    log = read_live([curve(1000, 3000), saved("")])
    assert (len(log.rows), codes(log)) == (3, ["skipped_source"])


@pytest.mark.parametrize(("later", "expected"), [([], [1, 2]), ([(5, {"loss": 4})], [1, 2, 5])])
def test_a_purge_step_voids_what_was_logged_from_there(tmp_path, later, expected):
    write_events(tmp_path, [(step, {"loss": 5}) for step in range(1, 5)], started=1)
    write_events(tmp_path, later, started=2, purge_step=3)
    log = read_live(tmp_path)
    assert (log.rows.step.tolist(), counted(log, "rolled_back")) == (expected, 2)


def lightning(saved, *versions):
    """Each version is a list of (step, training loss, validation loss)."""
    for number, rows in enumerate(versions):
        text = "".join(f"0,{step},{train},{val}\n" for step, train, val in rows)
        path = saved(
            f"epoch,step,train_loss,val_loss\n{text}", f"logs/version_{number}/metrics.csv"
        )
    return path.parents[1]


def trained(level, first=99, last=399, every=100):
    return [
        (step, level - step / 1000, level - step / 1000) for step in range(first, last + 1, every)
    ]


def sizes(folder, metric):
    return read_live(folder, metric=metric).rows.groupby("run").size().to_dict()


def test_versions_that_begin_afresh_are_different_runs(saved):
    folder = lightning(saved, trained(3.8), trained(3.7, 199, 799, 200), trained(3.1))
    assert sizes(folder, "val_loss") == {"version_0": 4, "version_1": 4, "version_2": 4}
    assert sizes(f"{folder}#version_1", "val_loss") == {"version_1": 4}


def test_a_version_continues_the_run_whose_loss_it_takes_up(saved):
    folder = lightning(saved, trained(3.8), trained(3.3), trained(3.8, 299, 599))
    assert sizes(folder, "val_loss") == {"version_0": 6, "version_1": 4}


def test_validation_and_training_loss_come_from_one_attempt(saved):
    attempt = [(49, 9.1, ""), (99, 8.0, "")]
    folder = lightning(saved, trained(4, 999, 2999, 1000), attempt, attempt)
    assert sizes(folder, "val_loss") == {"version_0": 3}
    assert sizes(folder, "train_loss") == {"version_0": 3, "version_1": 2, "version_2": 2}


@pytest.mark.parametrize("step", [0, 200])
def test_a_later_validate_does_not_wipe_a_run(saved, step):
    log = read_live(lightning(saved, trained(3.8), [(step, "", 3.4)]), metric="val_loss")
    assert log.rows.step.tolist() == [99, 199, 299, 399]
    assert "evaluation_only" in codes(log)


@pytest.mark.parametrize("loss", [3.4, 10.9])
def test_an_evaluation_at_step_0_is_no_evidence_of_a_restart(saved, loss):
    log = read_live(lightning(saved, [*trained(3.8), (0, "", loss)]), metric="val_loss")
    assert log.rows.step.tolist() == [99, 199, 299, 399]


def state(saved, folder, last, level=4.0):
    history = [{"step": step, "loss": level - step / 1000} for step in range(100, last + 1, 100)]
    return saved(json.dumps({"log_history": history}), f"out/{folder}/trainer_state.json")


@pytest.mark.parametrize(("top", "checkpoint"), [(200, 400), (400, 200)])
def test_the_furthest_trainer_state_wins(tmp_path, saved, top, checkpoint):
    state(saved, ".", top), state(saved, f"checkpoint-{checkpoint}", checkpoint)
    assert read_live(tmp_path / "out").rows.step.max() == 400


def test_a_checkpoint_that_is_being_written_gives_way_to_the_one_before(tmp_path, saved):
    state(saved, "checkpoint-200", 200)
    os.utime(saved('{"log_history": [', "out/checkpoint-300/trainer_state.json"), (0, 0))
    log = read_live(tmp_path / "out")
    assert (log.rows.step.max(), codes(log)) == (200, ["skipped_source"])


def test_no_run_in_a_folder_vanishes_unmentioned(tmp_path, saved):
    (
        state(saved, "20260301-1000/checkpoint-200", 200),
        state(saved, "20260302-1000/checkpoint-200", 200, level=3),
    )
    state(saved, "unstarted", 0)
    saved("step,loss\n1,4\n", "out/other/metrics.csv")
    log = read_live(tmp_path / "out")
    assert log.rows.run.nunique() == 2
    assert "unstarted" in note(log, "silent_runs")
    assert "other" in note(log, "unread_runs")


@pytest.mark.parametrize("copy", ["final", "checkpoint-best", "last-checkpoint"])
def test_a_copy_of_a_checkpoint_is_no_run(tmp_path, saved, copy):
    state(saved, "checkpoint-400", 400), state(saved, copy, 300)
    log = read_live(tmp_path / "out")
    assert (log.rows.step.tolist(), codes(log)) == ([100, 200, 300, 400], [])


def test_a_checkpoint_left_by_another_run_is_that_run(tmp_path, saved):
    state(saved, "checkpoint-400", 400), state(saved, "checkpoint-200", 200, level=3)
    assert sizes(tmp_path / "out", "loss") == {"checkpoint-200": 2, "checkpoint-400": 4}


@pytest.mark.parametrize(
    ("shared", "runs", "code"), [(1, 2, "split_runs"), (100, 1, "unread_runs")]
)
def test_trainer_states_that_part_ways_are_both_accounted_for(tmp_path, saved, shared, runs, code):
    for last, loss in ((200, 3.5), (400, 3.6)):
        history = [
            {"step": shared, "loss": 9},
            {"step": 200, "loss": loss},
            {"step": last, "eval_loss": loss},
        ]
        saved(json.dumps({"log_history": history}), f"out/checkpoint-{last}/trainer_state.json")
    log = read_live(tmp_path / "out", metric="eval_loss")
    assert (log.rows.run.nunique(), log.rows.step.max()) == (runs, 400)
    assert "checkpoint-200" in note(log, code)


def test_a_version_is_measured_against_the_trend_of_those_before(saved):
    def falling(level, steps):
        return [(step, "", level * (step / 100) ** -0.15) for step in steps]

    # The resumed run's first loss is nearer to the last one of the other run.
    early = [100, 200, 300, 400]
    folder = lightning(saved, falling(4, early), falling(3.85, early), falling(4, [500, 600]))
    assert sizes(folder, "val_loss") == {"version_0": 6, "version_1": 4}


@pytest.mark.parametrize(("layers", "expected"), [(12, [6]), (24, [4, 2])])
def test_versions_with_different_architectures_are_different_runs(saved, layers, expected):
    folder = lightning(saved, trained(3.8), trained(3.8, 499, 599))
    saved("n_layer: 12\nmax_steps: 400\n", "logs/version_0/hparams.yaml")
    saved(f"n_layer: {layers}\nmax_steps: 600\n", "logs/version_1/hparams.yaml")
    assert list(sizes(folder, "val_loss").values()) == expected


@pytest.mark.parametrize(
    ("steps", "level", "expected"), [((1, 7), 5.01, [6]), ((4, 7), 4.9, [6]), ((1, 7), 4, [4, 6])]
)
def test_dated_folders_are_one_run_only_if_they_repeat_or_continue_it(
    tmp_path, steps, level, expected
):
    write_events(
        tmp_path / "Jan01_10-00-00_a", [(step, {"loss": 5}) for step in range(1, 5)], started=1
    )
    write_events(
        tmp_path / "Jan01_11-00-00_b",
        [(step, {"loss": level}) for step in range(*steps)],
        started=2,
    )
    assert list(sizes(tmp_path, "loss").values()) == expected


@pytest.mark.parametrize(("column", "values"), [("run", ["160M", "410M"]), ("depth", [8, 12])])
def test_models_of_different_sizes_never_take_over_from_one_another(column, values):
    parts = [
        curve(1000, 5000).assign(**{column: values[0]}),
        curve(6000, 9000).assign(**{column: values[1]}),
    ]
    assert len(read_runs(pd.concat(parts))["loss"].plans) == 2
