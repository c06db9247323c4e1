"""One BLAS thread: chains already fill the cores, and sums then round alike on any machine."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from threadpoolctl import OpenBLASController, ThreadpoolController

_lock = threading.Lock()
_users = 0
_restorers: list[Callable[[], None]] = []


@lru_cache(maxsize=1)
def _loaded_libraries(modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, so it is done again only once more `modules` are loaded."""
    return ThreadpoolController()


@contextmanager
def single_threaded() -> Iterator[None]:
    """The limit is the whole process's, so the last thread to leave lifts it."""
    global _users
    with _lock:
        _users += 1
        limit = _loaded_libraries(len(sys.modules)).limit(limits=1, user_api="blas")
        _restorers.append(limit.restore_original_limits)
        # threadpoolctl ignores every thread but the first that set a limit, until that one lets go.
        OpenBLASController.clear_controlling_thread()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while not _users and _restorers:
                restore = _restorers.pop()
                restore()
            OpenBLASController.clear_controlling_thread()
