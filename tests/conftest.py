import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
import bayes_forecast.inference
from bayes_forecast.cli import main
from tests.ladders import MARIN

# No test may hang on one stream of draws. This runs before any signature has taken its default.
bayes_forecast.inference.DEFAULT_SEED = int(
    os.environ.get("BAYES_FORECAST_TEST_SEED", bayes_forecast.inference.DEFAULT_SEED)
)


@pytest.fixture(scope="session")
def marin_fit():
    return bf.fit(MARIN / "ladder.csv")


@pytest.fixture(scope="session")
def marin_forecast(marin_fit):
    return bf.forecast(marin_fit, MARIN / "hero.csv")


@pytest.fixture(scope="session")
def marin_folder(marin_forecast, tmp_path_factory):
    """What `forecast` writes for the Marin case. Tests only read it."""
    folder = tmp_path_factory.mktemp("marin")
    bf.save(marin_forecast, folder)
    return folder


@pytest.fixture(scope="session")
def sampled_so_far():
    return {}


@pytest.fixture
def remembered_fits(sampled_so_far, monkeypatch):
    """Sample each model once. The manual's examples fit the same ladder dozens of times."""
    from bayes_forecast import fitting  # only once the tests' seed is set

    sample = fitting.fit_variant

    def remembered(variant, ladder, seed=fitting.DEFAULT_SEED, draws=None):
        key = (variant.model_dump_json(), ladder.to_table().to_csv(), seed, draws)
        if key not in sampled_so_far:
            sampled_so_far[key] = sample(variant, ladder, seed, draws)
        return replace(sampled_so_far[key], ladder=ladder)

    monkeypatch.setattr(fitting, "fit_variant", remembered)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, giving its exit status, output and errors."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        return status, printed.out, printed.err

    def refusal(*words):
        """The code with which the command is refused."""
        status, out, err = run(*words, "--json")
        assert (status, err.count("error:")) == (2, 1)
        return json.loads(out)["error"]["code"]

    run.refusal = refusal
    return run


def with_domains(table):
    tilt = 1 + 0.002 * np.sin(np.arange(len(table)))
    return table.assign(loss_web=table["loss"] * 1.1, loss_code=table["loss"] * 0.6 * tilt).drop(
        columns="loss"
    )


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Work in a folder with the files that the manual speaks of."""
    from tests.accuracy.simulation import scored_ladder
    from tests.tuning.sweeps import BATCHES, SCALES, simulated_sweep

    monkeypatch.chdir(tmp_path)
    ladder, live = pd.read_csv(MARIN / "ladder.csv"), pd.read_csv(MARIN / "as_logged.csv")
    tables = {
        "ladder": ladder,
        "plan": pd.read_csv(MARIN / "hero.csv").drop(columns="loss"),
        "live": live,
        "events": pd.read_csv(MARIN / "events.csv"),
        "new_recipe": ladder.assign(loss=ladder["loss"] * 0.99),
        "scored": scored_ladder().drop(columns="acc_mmlu"),
        "sweep": simulated_sweep(SCALES[::2], batches=BATCHES[1:4]),
        "domains": with_domains(ladder),
        "domains_live": with_domains(live),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)


@pytest.fixture
def saved_hero(example_files, marin_folder):
    shutil.copytree(marin_folder, "hero")
