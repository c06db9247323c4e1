"""Assertions on codes and places, which outlast the wording."""

from contextlib import contextmanager

import pytest

from bayes_forecast.errors import InputError


def codes(result):
    return [note.code for note in result.notes]


def note(result, code):
    (found,) = [note for note in result.notes if note.code == code]
    return found


def counted(result, code):
    """How many points the note with this code is about."""
    return int(next(word for word in note(result, code).split() if word.isdigit()))


@contextmanager
def refused(code, *names):
    """Expects an InputError that has this code, and names these places or values."""
    with pytest.raises(InputError) as failure:
        yield failure
    assert failure.value.code == code, failure.value
    for name in names:
        assert str(name) in str(failure.value)


@contextmanager
def untouched(folder):
    """Makes the folder read-only, and expects it unchanged, even by a superuser."""

    def snapshot():
        return {
            path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns)
            for path in paths()
        }

    def paths():
        return [folder, *folder.rglob("*")]

    before, modes = snapshot(), {path: path.stat().st_mode for path in paths()}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
    assert snapshot() == before
