import pandas as pd


def test_the_demo_fits_marin_and_says_that_it_is_hindsight(cli, marin_forecast, tmp_path):
    status, out, _ = cli("demo", "--out", tmp_path)
    said = " ".join(out.split())
    assert status == 0
    assert all(
        part in said for part in ("ended at 1.982, inside", "Marin had forecast 2.039", "hindsight", "third party")
    )
    table = pd.read_csv(tmp_path / "forecast.csv")
    pd.testing.assert_series_equal(table["median"], marin_forecast.table["median"])
    assert "loss" not in table
    assert "third party" in (tmp_path / "voyage" / "report.html").read_text()
    assert cli("demo", "--out", tmp_path)[0] == 2
