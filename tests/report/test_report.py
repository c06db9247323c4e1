"""The pages, in headless Chromium."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.report.charts import Chart, Dots, Line, Rule, Sheet
from bayes_forecast.report.drawing import render
from bayes_forecast.report.outputs import report_of
from tests.ladders import MARIN, simulated_ladder

HOSTILE = [
    "<script>window.hacked=1</script>",
    "$x_$ '\"><img src=x onerror=window.hacked=1>",
    "[bold]b\x07",
    "=1+1",
]


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


def open_page(browser, path, width=1200):
    page = browser.new_context(viewport={"width": width, "height": 900}, offline=True).new_page()
    trouble = []
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
    page.on("pageerror", trouble.append)
    page.goto(path.as_uri())
    assert trouble == []
    return page


def test_the_report_reads_from_the_answer_down(browser, marin_folder):
    page = open_page(browser, marin_folder / "report.html")
    assert all(
        part in page.locator("p").first.inner_text()
        for part in ("535B-A23B", "22.8B", "18T", "2.0")
    )
    assert page.locator("tbody tr").count() == 86


def test_hovering_shows_the_nearest_checkpoints_values(browser, marin_folder, marin_forecast):
    plot = open_page(browser, marin_folder / "report.html").locator(".plot").last
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 200})
    assert (
        f"median {marin_forecast.table['median'].iloc[-1]:.3f}"
        in plot.locator("output").inner_text()
    )


def test_it_fits_a_phone_and_prints_every_row(browser, marin_folder):
    page = open_page(browser, marin_folder / "report.html", width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.emulate_media(media="print")
    assert page.locator(".table").evaluate("box => box.scrollHeight - box.clientHeight") == 0


def test_run_names_stay_text_everywhere(browser, cli, tmp_path):
    ladder = pd.read_csv(MARIN / "ladder.csv")
    ladder["run"] = ladder["run"].map(dict(zip(ladder["run"].unique(), HOSTILE, strict=True)))
    ladder.rename(columns={"loss": "$loss_$<b>"}).to_csv(tmp_path / "ladder.csv", index=False)
    pd.DataFrame({"run": HOSTILE, "params": [5e9, 1e10, 2e10, 3e10]}).to_csv(
        tmp_path / "plan.csv", index=False
    )
    words = [tmp_path / "ladder.csv", "--metric", "$loss_$<b>", "--hero", tmp_path / "plan.csv"]
    status, out, _ = cli("forecast", *words, "--out", tmp_path / "out")
    assert status == 0
    assert r"[bold]b\x07" in out
    assert "\n'=1+1," in (tmp_path / "out" / "forecast.csv").read_text()
    page = open_page(browser, tmp_path / "out" / "report.html")
    page.locator(".plot").first.hover(position={"x": 20, "y": 20})
    assert HOSTILE[0] in page.locator("output").first.inner_text()
    assert (page.evaluate("window.hacked"), page.locator("img, b").count()) == (None, 0)
    legend = bf.plot(bf.forecast(bf.load(tmp_path / "out"))).axes[0].get_legend()
    assert any(text.get_text().startswith(r"\$x_\$") for text in legend.get_texts())


def test_a_rules_text_keeps_clear_of_the_curve():
    rules = [Rule(1.1, text="early"), Rule(2.9, text="late")]
    figure = render(Sheet([Chart("", "", "", [Line([1, 2, 3], [3, 2, 1]), *rules])], ""))
    heights = {text.get_text(): text.get_position()[1] for text in figure.axes[0].texts}
    assert heights["early"] < 0.5 < heights["late"]


@pytest.mark.parametrize("panels", [1, 3])
def test_the_legend_covers_no_text(panels):
    rules = [Rule(x, label=f"kind {x}", text="a long name for an event") for x in (2, 4, 6, 8, 9)]
    chart = Chart("title", "x", "y", [Line([0, 2, 10], [10, 3, 0], label="curve"), *rules])
    figure = render(Sheet([chart] * panels, "Title", "A caption. " * 30, columns=2))
    figure.draw_without_rendering()
    texts = figure.texts + [
        text for axes in figure.axes for text in (*axes.texts, axes.xaxis.label)
    ]
    boxes = [artist.get_window_extent() for artist in (*texts, *figure.axes)]
    assert not any(
        axes.get_legend().get_window_extent().count_overlaps(boxes) for axes in figure.axes
    )


def test_a_signoff_answers_on_its_first_screen(browser, marin_forecast, tmp_path):
    bf.save(bf.signoff(marin_forecast.fit), tmp_path)
    for width in (1200, 390):
        page = open_page(browser, tmp_path / "signoff.html", width)
        risks = page.locator("ul").first
        box = risks.bounding_box()
        assert (page.locator("dt").count(), risks.locator("li").count()) == (5, 3)
        assert box["y"] + box["height"] <= page.viewport_size["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_run_that_the_fit_left_out_is_not_drawn_as_a_rung():
    table = simulated_ladder(np.geomspace(5e7, 2e9, 5), [10, 40, 160], 1, 0.002)
    odd = table["run"].iloc[7]
    table.loc[table["run"] == odd, "loss"] *= 1.3
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(table))
    (chart,) = report_of(fit).figure.charts
    dots = [layer for layer in chart.layers if isinstance(layer, Dots)]
    (apart,) = (layer for layer in dots if odd in layer.label)
    assert list(apart.y) == [table["loss"].iloc[7]]
    assert sum(len(layer.y) for layer in dots) == len(table)
