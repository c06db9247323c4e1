"""The package as a Python user meets it."""

import ast
import doctest
import inspect
import io
import os
import re
import subprocess
import sys
import tomllib
import warnings
from importlib.metadata import packages_distributions
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayes_forecast as bf
from bayes_forecast import progress
from bayes_forecast.fitting import Job, fit_all
from tests.ladders import MARIN

PACKAGE = Path(bf.__file__).parent
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
HERO = {"params": "23B", "total_tokens": "18T"}


@pytest.fixture(scope="module")
def shaky_fit():
    return bf.fit(MARIN / "ladder.csv", draws=10)


@pytest.mark.parametrize("name", bf.__all__)
def test_every_public_name_has_an_example_that_runs(name, saved_hero, remembered_fits):
    thing = getattr(bf, name)
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(thing), {"bf": bf, "pd": pd}, name, None, 0
    )
    assert example.examples
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed == 0
    if inspect.isfunction(thing):
        assert [
            each for each in inspect.signature(thing).parameters if each not in thing.__doc__
        ] == []


def test_a_misspelt_name_fails_mypy(tmp_path):
    (tmp_path / "mine.py").write_text("import bayes_forecast as bf\nbf.forcast(1)\nbf.forecast\n")
    words = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--no-site-packages",
        tmp_path / "mine.py",
    ]
    done = subprocess.run(
        [*words, f"--cache-dir={tmp_path}"], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert re.findall(r"mine.py:(\d+): error.*\[(.*)\]", done.stdout) == [("2", "attr-defined")]
    assert (PACKAGE / "py.typed").exists()


def test_every_import_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_").lower() for each in wanted}
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    tops = {module.partition(".")[0] for module in modules} - {
        *sys.stdlib_module_names,
        "bayes_forecast",
    }
    homes = packages_distributions()
    assert [
        top
        for top in tops
        if not declared & {home.replace("-", "_").lower() for home in homes[top]}
    ] == []


def test_every_error_note_and_finding_has_a_code():
    calls = [
        (path, node)
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    ]
    lacking = [
        f"{path}:{call.lineno}"
        for path, call in calls
        if getattr(call.func, "id", None) in ("InputError", "Note", "Finding")
        and not any(
            keyword.arg in ("code", None) for keyword in call.keywords
        )  # None: stored ones, unpacked
        and (call.func.id == "Finding" or len(call.args) < 2)
    ]
    assert lacking == []


def test_a_problem_is_warned_of_once_and_leads_the_repr(shaky_fit):
    with pytest.warns(bf.ForecastWarning) as caught:
        forecast = bf.forecast(shaky_fit, params="23B", total_tokens="900T")
    assert [each.message.code for each in caught].count("sampler_failed") == 1
    assert {each.filename for each in caught} == {__file__}
    (problem,) = (each for each in forecast.findings if each.code == "sampler_failed")
    assert forecast.warnings
    for shown in (repr(forecast), forecast._repr_html_().replace("&#39;", "'")):
        assert shown.index(problem.text) < shown.index(f"{forecast.final['median'].item():.3f}")
        assert all(note in shown for note in forecast.warnings)
    assert any(problem.text[:40] in text.get_text() for text in bf.plot(forecast).texts)


def test_a_sound_forecast_warns_of_nothing(marin_fit):
    with warnings.catch_warnings(action="error"):
        assert bf.forecast(marin_fit, **HERO).warnings == ()


def test_a_remedy_names_a_keyword_in_python_and_a_flag_in_a_shell(cli):
    with pytest.raises(bf.InputError, match="floor=") as refusal:
        bf.fit(MARIN / "ladder.csv", floor=9)
    assert "--floor" not in str(refusal.value)
    assert "--floor" in cli("forecast", MARIN / "ladder.csv", "--params", "1B", "--floor", 9)[2]


def test_a_fault_of_a_library_is_not_reported_as_bad_input(monkeypatch, marin_fit):
    monkeypatch.setattr("bayes_forecast.fitting.fit_variant", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_all({1: Job(bf.load_model(), marin_fit.ladder)})


def test_results_fits_and_ladders_plot_on_given_axes(marin_forecast):
    for thing in (marin_forecast, marin_forecast.fit, marin_forecast.fit.ladder):
        axes = Figure().subplots()
        assert thing.plot(ax=axes) is axes
        assert {"d768", "d1536"} <= {text.get_text() for text in axes.get_legend().get_texts()}
    pair = Figure().subplots(1, 2)
    assert list(marin_forecast.plot(ax=pair)) == list(pair)
    assert pair[1].get_xlim()[1] == pytest.approx(18e12, rel=0.1)


def test_a_fresh_kernel_shows_plots_and_tables(marin_folder):
    cells = [f"import bayes_forecast as bf; result = bf.forecast(bf.load({str(marin_folder)!r}))"]
    cells += ["bf.plot(result)", "result.plot()", "result", "result.fit"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, kernel_name="python3")
    kinds = [
        [kind for output in cell.outputs for kind in output.get("data", ())]
        for cell in notebook.cells[1:]
    ]
    assert [(each.count("image/png"), each.count("text/html")) for each in kinds] == [
        (1, 0),
        (1, 0),
        (0, 1),
        (0, 1),
    ]


def test_the_forecast_joins_the_datatree(marin_forecast):
    predictions = marin_forecast.to_datatree()["predictions"]["loss"]
    assert predictions.dims == ("chain", "draw", "checkpoint")
    last = marin_forecast.table.iloc[-1]
    # The median of 4,000 other draws has a standard error of 0.6% of the 90% interval's width.
    within = 0.04 * (last["upper_90"] - last["lower_90"])
    assert float(predictions[..., -1].median()) == pytest.approx(last["median"], abs=within)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_task_has_one_bar_and_one_line(terminal, monkeypatch, caplog):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with (
        caplog.at_level("INFO", "bayes_forecast"),
        progress.progress("outer", 2),
        progress.progress("inner", 9),
    ):
        progress.announce("step")
    assert caplog.messages == ["outer"]
    assert ("outer" in screen.getvalue(), "inner" in screen.getvalue()) == (terminal, False)


def test_the_seed_of_the_tests_reaches_the_library(marin_fit):
    assert marin_fit.seed == int(os.environ.get("BAYES_FORECAST_TEST_SEED", 535))
