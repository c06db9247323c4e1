import pytest

import bayes_forecast as bf
from bayes_forecast.cli import main
from tests.ladders import MARIN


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

    return run
