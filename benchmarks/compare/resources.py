"""Memory, startup time and scaling. Memory is read from /proc, so this requires Linux."""

import functools
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
import numpy as np

from benchmarks.asv.boosting import Startup
from benchmarks.compare.adapters import BOOSTING_ADAPTERS, FASTTREES, fit_library
from benchmarks.compare.process import REPEAT_SECONDS, measure_min_time, warm_up_library
from benchmarks.compare.tasks import as_forest_task, make_dense_task

REPEAT_COUNT = 3


def read_memory_bytes(field):
    """Return `field` of /proc/self/status: "VmRSS" is the resident size, "VmHWM" its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure_fit_memory(library, task_path):
    warm_up_library(library)
    task = joblib.load(task_path)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to the current resident size.
    initial_bytes = read_memory_bytes("VmRSS")
    fit_library(library, task)
    return read_memory_bytes("VmHWM") - initial_bytes


def _measure_peak_bytes(libraries, row_count):
    peak_bytes = {}
    with tempfile.TemporaryDirectory() as directory:
        task_path = Path(directory, "task")
        joblib.dump(make_dense_task(row_count, estimator_count=10), task_path)
        for library in libraries:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak_bytes[library] = pool.apply(_measure_fit_memory, (library, task_path))
    return peak_bytes


def _measure_memory():
    peak_bytes = _measure_peak_bytes(BOOSTING_ADAPTERS, 10**7)
    for library, byte_count in peak_bytes.items():
        label = f"Peak memory above the input, 10M rows: {library}"
        yield [label, f"{byte_count / 10**7:.0f} bytes per row"]
    ratio = peak_bytes[FASTTREES] / _measure_peak_bytes([FASTTREES], 10**6)[FASTTREES]
    yield ["Memory for 10M rows over that for 1M", f"{ratio:.1f}x"]


def _measure_startup():
    for cache_state in ("cold", "warm"):
        statement, setup_code = Startup().timeraw_first_fit(cache_state)
        timing_code = f"print(timeit.timeit({statement!r}, number=1, globals=vars()))"
        command = [sys.executable, "-c", f"{setup_code}\nimport timeit\n{timing_code}"]
        durations = [float(subprocess.check_output(command)) for _ in range(REPEAT_COUNT)]
        label = f"First fit and predict in a new process, {cache_state} cache"
        yield [label, f"{statistics.median(durations):.2f} s"]


def _time_fit(task, repeat_seconds=REPEAT_SECONDS):
    fit_task = functools.partial(fit_library, FASTTREES, task)
    seconds, _ = measure_min_time(fit_task, repeat_seconds=repeat_seconds)
    return seconds


def _measure_row_and_thread_scaling():
    large_task = make_dense_task(2_000_000, thread_count=2)
    tasks = [
        large_task,
        large_task._replace(thread_count=1),
        make_dense_task(200_000, thread_count=2),
    ]
    durations = [[_time_fit(task) for task in tasks] for _ in range(REPEAT_COUNT)]
    large_seconds, single_thread_seconds, small_seconds = np.min(durations, axis=0)
    yield ["Time for 2M rows over that for 200,000", f"{large_seconds / small_seconds:.1f}x"]
    yield ["Two threads against one, 2M rows", f"{single_thread_seconds / large_seconds:.2f}x"]


def _measure_size_scaling():
    base_task = make_dense_task(50_000, 20, estimator_count=20)
    task_pairs = {
        "200 columns over that for 20": [
            base_task,
            make_dense_task(50_000, 200, test_count=1, estimator_count=20),
        ],
        "30 classes over that for 3": [
            base_task._replace(y=np.arange(50_000) % count, class_count=count) for count in (3, 30)
        ],
        "ten times the trees": [base_task, base_task._replace(estimator_count=200)],
    }
    for family in ("Boosting", "Forest"):
        for label, tasks in task_pairs.items():
            if family == "Forest":
                tasks = [as_forest_task(task, task.estimator_count // 2) for task in tasks]
            small_seconds, large_seconds = (_time_fit(task, repeat_seconds=1) for task in tasks)
            ratio = large_seconds / small_seconds
            yield [f"{family}, 50,000 rows: time for {label}", f"{ratio:.1f}x"]
    small_seconds = _time_fit(as_forest_task(make_dense_task(100_000), 4))
    large_seconds = _time_fit(as_forest_task(make_dense_task(1_000_000), 4))
    yield [
        "Forest: time for 1M rows over that for 100,000",
        f"{large_seconds / small_seconds:.1f}x",
    ]


def measure_resources(data_directory, row_filter):
    yield ["Cost", "Measured"]
    measurements = {
        "memory": _measure_memory,
        "startup": _measure_startup,
        "row and thread scaling": _measure_row_and_thread_scaling,
        "size scaling": _measure_size_scaling,
    }
    for name, measure_rows in measurements.items():
        if row_filter in name:
            yield from measure_rows()
