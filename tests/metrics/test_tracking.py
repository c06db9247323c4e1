import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.ladders import MARIN
from tests.track.simulation import codes, expected_curve


@pytest.fixture(scope="module")
def live(forecasts):
    """From the twentieth evaluation on, code is worse and web better by the same amount."""
    steps = forecasts.forecasts["loss_web"].table["step"]
    table = pd.DataFrame(
        {name: expected_curve(one) for name, one in forecasts.forecasts.items()}, index=steps
    )
    table = table[:28] * np.exp(0.001 * np.random.default_rng(0).standard_normal((28, 3)))
    change = 0.04 * (np.arange(28) >= 20)
    return table.assign(
        loss_code=table["loss_code"] + change, loss_web=table["loss_web"] - change
    ).reset_index()


def test_domains_that_move_in_opposite_directions_are_named(cli, forecasts, folder, live, tmp_path):
    live.to_csv(tmp_path / "live.csv", index=False)
    words = [
        "track",
        folder,
        tmp_path / "live.csv",
        "--metric",
        "loss_*",
        "--out",
        tmp_path / "today",
    ]
    status, out, _ = cli(*words, "--json", "--fail-on-alarm")
    result = json.loads(out)
    assert status == 3
    assert {(row["metric"], row["direction"]) for row in result["moved"]} == {
        ("loss_code", "up"),
        ("loss_web", "down"),
    }
    assert result["final"][-1]["median"] == pytest.approx(
        forecasts.final["median"].iloc[-1], rel=0.005
    )
    assert list(pd.read_csv(tmp_path / "today/forecast.csv")) == list(forecasts.table)
    assert "down: loss_web; up: loss_code" in (tmp_path / "today/report.html").read_text()


def test_one_metric_of_many_is_tracked_by_name(cli, folder, live, tmp_path):
    live.to_csv(tmp_path / "live.csv", index=False)
    result = json.loads(
        cli("track", folder, tmp_path / "live.csv", "--metric", "loss_books", "--json")[1]
    )
    assert (result["metric"], result["status"]) == ("loss_books", "on track")


def test_a_metric_that_the_log_lacks_is_reported(forecasts, live):
    with pytest.warns(bf.ForecastWarning):
        tracking = bf.track_metrics(forecasts.fit, live.drop(columns=["loss_web", "loss_code"]))
    assert list(tracking.failures) == ["loss_web", "loss_code"] and not tracking.reliable
    assert tracking.moved.empty and codes(tracking.findings).count("metric_failed") == 2


def test_ladders_that_were_given_by_name_can_be_tracked(domains, live):
    ladders = {name: bf.read_ladder(domains, metric=f"loss_{name}") for name in ("web", "books")}
    fit = bf.forecast_metrics(bf.fit_metrics(ladders), MARIN / "hero.csv").fit
    tracking = bf.track_metrics(
        fit, live.rename(columns=lambda name: name.removeprefix("loss_")), intervals=99
    )
    assert list(tracking.trackings) == ["web", "books"] and set(tracking.moved["metric"]) == {"web"}
    assert "upper_99" in tracking.final


def test_all_metrics_share_one_journal_entry_and_one_file_of_gauges(forecasts, live, tmp_path):
    keywords = {"out": tmp_path, "publish": f"prometheus:{tmp_path / 'forecast.prom'}"}
    tracking = bf.track_metrics(forecasts.fit, live, **keywords)
    (entry,) = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert entry["status"] == "alarm"
    assert [row["metric"] for row in entry["final"]] == list(tracking.trackings)
    assert (tmp_path / "forecast.prom").read_text().count("\nbayes_forecast_sick{") == 3
    assert set(pd.read_csv(tmp_path / "options.csv")["metric"]) == set(tracking.trackings)
