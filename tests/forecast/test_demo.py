import json

import pandas as pd

from bayes_forecast.sentences.demo import HINDSIGHT


def test_the_demo_forecasts_marins_real_plan_and_says_that_it_is_hindsight(
    cli, marin_forecast, tmp_path
):
    status, out, _ = cli("demo", "--out", tmp_path)
    assert status == 0
    assert all(part in " ".join(out.split()) for part in ("1.982", "2.039", HINDSIGHT))
    table = pd.read_csv(tmp_path / "forecast.csv")
    assert "loss" not in table
    assert (
        table["lower_90"].iloc[-1]
        < marin_forecast.final["median"].item()
        < table["upper_90"].iloc[-1]
    )
    assert table["date"].iloc[-1].startswith("2026-11-0")
    for page in ("signoff.html", "report.html", "voyage/report.html"):
        assert "NAI-track-record" in (tmp_path / page).read_text()
    assert (
        json.loads(cli("forecast", tmp_path, "--json")[1])["hero"][0]["phase_start_tokens"] > 14e12
    )
    assert cli.refusal("demo", "--out", tmp_path) == "output_exists"
