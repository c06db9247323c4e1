from concurrent.futures import ThreadPoolExecutor

import scipy.linalg  # noqa: F401  (loads a second BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from bayes_forecast.threads import single_threaded


def blas_threads():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


def limited():
    with single_threaded():
        return blas_threads()


def test_any_thread_can_set_the_limit_and_it_is_lifted_afterwards():
    # Two threads whatever the machine has, or there might be no limit to lift.
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as worker:
        assert blas_threads() == {2}
        assert [limited(), worker.submit(limited).result(), limited()] == [{1}] * 3
        assert blas_threads() == {2}
