import pytest

from tests.readers.writers import write


@pytest.fixture
def saved(tmp_path):
    """Saves text under a name, and gives the path."""
    return lambda text, name="runs.csv": write(tmp_path / name, text)
