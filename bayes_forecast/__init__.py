"""Credible intervals for a pretraining run's loss, from a ladder of small runs.

The names in `__all__` are the public API; every module below this one is private.
"""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported on first use, so that `--help` is instant.
_lazy, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("bayes-forecast")
    return _lazy(name)
