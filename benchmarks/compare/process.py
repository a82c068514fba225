"""Timing each library in a separate process, with a timeout."""

import contextlib
import functools
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import joblib

from benchmarks.compare.adapters import FASTTREES, fit_library
from benchmarks.compare.tasks import make_dense_task

REPEAT_SECONDS = 3.0
MAX_REPEAT_COUNT = 7


class FitResult(NamedTuple):
    seconds: float
    loss: float


def measure_min_time(function, after_first_call=None, repeat_seconds=REPEAT_SECONDS):
    """Repeat `function()` for `repeat_seconds`; return its minimum time and its last result."""
    durations = []
    while not durations or (sum(durations) < repeat_seconds and len(durations) < MAX_REPEAT_COUNT):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
        if after_first_call and len(durations) == 1:
            after_first_call()
    return min(durations), result


def warm_up_library(library, family="boosting"):
    task = make_dense_task(70_000, test_count=100, estimator_count=2, family=family)
    fit_library(library, task).predict(task.X_test)
    if library == FASTTREES and family == "boosting":
        from fasttrees.warmup import warm_up

        warm_up()


def _serve_fit_requests(library, family, connection):
    warm_up_library(library, family)
    while True:
        task = joblib.load(connection.recv())
        connection.send("started")
        seconds, adapter = measure_min_time(
            functools.partial(fit_library, library, task),
            after_first_call=lambda: connection.send("fitted"),
            repeat_seconds=0 if task.use_defaults else REPEAT_SECONDS,
        )
        result = FitResult(seconds, task.compute_loss(adapter.predict(task.X_test)))
        del task, adapter
        connection.send(result)


@contextlib.contextmanager
def open_processes(libraries, family):
    """Yield a `BenchmarkProcess` for each library, and the path from which they load tasks."""
    processes = [BenchmarkProcess(library, family) for library in libraries]
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as cleanup:
        for process in processes:
            cleanup.callback(process.close)
        yield processes, Path(directory, "task")


class BenchmarkProcess:
    """The process of one library. It starts on first use, and restarts after a timeout."""

    def __init__(self, library, family):
        self.library = library
        self._family = family
        self._process = None
        self._connection = None

    def _start_process(self):
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        # In a daemon process, joblib would limit scikit-learn to one thread.
        self._process = context.Process(
            target=_serve_fit_requests, args=(self.library, self._family, child_connection)
        )
        self._process.start()
        child_connection.close()

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def measure_fit(self, task_path, timeout_seconds):
        """Return a `FitResult`, or None if the first fit exceeds `timeout_seconds`."""
        if self._process is None:
            self._start_process()
        self._connection.send(task_path)
        self._connection.recv()  # "started"
        if not self._connection.poll(timeout_seconds):
            self.close()
            return None
        self._connection.recv()  # "fitted"
        return self._connection.recv()
