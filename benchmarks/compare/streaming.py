"""Boosting from batches, without the whole float matrix in memory. Memory is read from /proc."""

import multiprocessing
import time

import numpy as np

from benchmarks.asv.datasets import FIXED_PARAMS, generate_dense_classification
from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.process import warm_up_library
from benchmarks.compare.resources import read_memory_bytes
from fasttrees import Dataset, GradientBoostingClassifier

BATCH_ROW_COUNT = 500_000
ROUND_COUNT = 10


def _measure_fit(row_count):
    """Return the binning seconds, the fit seconds and the peak resident bytes."""
    warm_up_library(FASTTREES)
    X, y = generate_dense_classification(BATCH_ROW_COUNT)
    batch_count = row_count // BATCH_ROW_COUNT
    start_time = time.perf_counter()
    dataset = Dataset.from_batches(
        lambda: ((X + np.float32(1e-4 * index), y) for index in range(batch_count))
    )
    fit_start_time = time.perf_counter()
    GradientBoostingClassifier(**FIXED_PARAMS | {"n_estimators": ROUND_COUNT}).fit(dataset)
    fit_seconds = time.perf_counter() - fit_start_time
    return fit_start_time - start_time, fit_seconds, read_memory_bytes("VmHWM")


def measure_streaming(data_directory, row_filter):
    yield ["Rows", "Binning", "Fit", "Total per row", "Peak memory of the process"]
    for row_count in (10**7, 10**8):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            binning_seconds, fit_seconds, peak_bytes = pool.apply(_measure_fit, (row_count,))
        yield [
            f"{row_count:,}",
            f"{binning_seconds:.1f} s",
            f"{fit_seconds:.1f} s",
            f"{(binning_seconds + fit_seconds) / row_count * 1e9:.0f} ns",
            f"{peak_bytes / 1e9:.2f} GB",
        ]
