"""Thread pools, and cancellation of threads, which do not receive KeyboardInterrupt."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import joblib

from fasttrees.utils.start_method import preserve_start_method

Item = TypeVar("Item")
Result = TypeVar("Result")
MapFunction = Callable[..., Iterator[Any]]

# A workload of fewer matrix entries than this, summed over all trees, takes under a second.
SHORT_WORKLOAD_THRESHOLD = 20_000_000


@contextlib.contextmanager
def open_parallel_map(n_threads: int) -> Iterator[MapFunction]:
    """Yield a `map` that runs on `n_threads` threads, for functions that release the GIL.

    It does not use joblib, which adds at least 16 ms per call.
    """
    if n_threads == 1:
        yield map
        return
    with ThreadPoolExecutor(n_threads) as pool:
        yield pool.map


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_threads: int,
    is_short_workload: bool,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on `n_threads` threads.

    joblib polls for results every 10 ms, so a short workload uses a plain thread pool instead.
    """
    if is_short_workload or n_threads == 1:
        with open_parallel_map(n_threads) as parallel_map:
            yield from parallel_map(function, items)
    else:
        with preserve_start_method():
            parallel = joblib.Parallel(n_threads, backend="threading", return_as="generator")
            results = parallel(map(joblib.delayed(function), items))
        yield from results


class CancellationToken:
    """Stops worker threads after an exception in the thread that waits for them."""

    _is_cancelled = False

    def raise_if_cancelled(self) -> None:
        """Raise CancelledError after cancellation. Worker threads call this periodically."""
        if self._is_cancelled:
            raise CancelledError

    @contextlib.contextmanager
    def cancel_on_error(self) -> Iterator[None]:
        """Cancel the token if the block raises any exception, including KeyboardInterrupt."""
        try:
            yield
        except BaseException:
            self._is_cancelled = True
            raise
