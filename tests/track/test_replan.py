import numpy as np
import pytest

import bayes_forecast as bf
from bayes_forecast.tracking.route import routes_of
from tests.track.simulation import BATCH, TOTAL, final

CHANGES = [
    {"total_tokens": 15e12},
    {"total_tokens": 25e12},
    {"schedule": "cosine", "final_lr_fraction": 0.1},
    {"total_tokens": 15e12, "schedule": "wsd", "decay_fraction": 0.1},
    {"schedule": "constant"},
]


@pytest.mark.parametrize("changes", CHANGES)
def test_the_past_keeps_its_coordinates_and_the_future_joins_them(planned, changes):
    scaling, turn = planned.fit.members[0].model.data.scaling, 12e12
    (issued,) = routes_of(planned.hero, scaling.sizing).values()
    route, past = issued.replanned(turn, changes), np.linspace(1e12, turn, 12)
    np.testing.assert_array_equal(route.points(scaling, past).features, issued.points(scaling, past).features)
    around = route.points(scaling, np.array([turn, turn * (1 + 1e-6), route.total]))
    np.testing.assert_allclose(around.features[:, 0], around.features[:, 1], atol=1e-4)
    assert around.progress[2] == 1
    assert around.log_length[2] - around.log_length[0] == pytest.approx(np.log(route.total / TOTAL))


def test_the_same_plan_changes_nothing_and_nearly_the_same_nearly_nothing(planned, log, on_course):
    same = bf.track(planned.fit, log, replan_from=200_000, total_tokens=TOTAL, schedule="linear")
    assert same.to_dict() == on_course.to_dict()
    near = bf.track(planned.fit, log, replan_from=200_000, total_tokens=0.995 * TOTAL)
    assert final(near)["median"] == pytest.approx(final(on_course)["median"], rel=0.001)


def test_a_cut_run_ends_above_the_full_one_and_below_its_own_unannealed_loss(planned, log, on_course):
    cut = bf.track(planned.fit, log, replan_from=log["step"].iloc[-1], total_tokens="15T")
    unannealed = np.interp(15e12, on_course.table["tokens"], on_course.table["median"])
    assert final(on_course)["median"] < final(cut)["median"] < unannealed
    assert cut.table["tokens"].iloc[-1] == 15e12 and cut.table["step"].iloc[-1] == round(15e12 / BATCH)
    np.testing.assert_allclose(cut.table["median"][3:40], on_course.table["median"][3:40], rtol=5e-4)
    assert cut.standing["percentile"][0] == on_course.standing["percentile"][0]


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"total_tokens": "15T"}, "Give --replan-from"),
        ({"replan_from": 1000}, "needs the change"),
        ({"replan_from": 380_000, "total_tokens": "15T"}, "not inside"),
        ({"replan_from": 1000, "total_tokens": "5T"}, "past its planned"),
        ({"replan_from": 1000, "decay_fraction": 0.3}, "wsd"),
    ],
)
def test_an_impossible_change_is_refused(planned, log, keywords, remedy):
    with pytest.raises(bf.InputError, match=remedy):
        bf.track(planned.fit, log, **keywords)
