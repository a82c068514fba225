"""The fixed-point histogram sums do not overflow for a billion rows or more."""

import math

import numba
import numpy as np
import pytest

from fasttrees.kernels.binning.row_major import BIN_GROUP_SIZE, TILE_COLUMN_STRIDE, UNROLL_FACTOR
from fasttrees.kernels.boosting.histogram import (
    MAX_ROWS_PER_FLUSH,
    accumulate_tile,
    compute_fixed_point_scales,
    flush_histogram,
)
from fasttrees.kernels.boosting.partition import PREFETCH_DISTANCE
from fasttrees.kernels.common.memory import allocate_aligned_zeros
from fasttrees.kernels.common.simd import load
from fasttrees.utils.limits import MAX_ROWS

pytestmark = pytest.mark.bounds_checked


@numba.njit
def accumulate_identical_batches(n_batches, rows, grad_hess, scales, accumulators, histogram):
    """Accumulate MAX_ROWS_PER_FLUSH rows once, and flush the result `n_batches` times."""
    tile = np.zeros(64, np.uint8)
    scale_vector = load(scales, 0, 2)
    accumulate_tile(
        tile, UNROLL_FACTOR, rows, MAX_ROWS_PER_FLUSH, grad_hess, scale_vector, accumulators[0]
    )
    for batch in range(n_batches):
        flush_histogram(accumulators.copy(), 0, histogram, 0, BIN_GROUP_SIZE, batch > 0)


@pytest.mark.parametrize(
    "n_batches", [1, 10**9 // MAX_ROWS_PER_FLUSH + 1, MAX_ROWS // MAX_ROWS_PER_FLUSH]
)
@pytest.mark.parametrize("grad_hess", [(1, 1), (-0.99999994, 0.99999994), (3e38, 1e-38)])
def test_worst_case_sums_are_exact(n_batches, grad_hess):
    n_rows = n_batches * MAX_ROWS_PER_FLUSH
    grad_hess = np.float32(grad_hess)
    scales = compute_fixed_point_scales.py_func(n_rows, *map(float, np.abs(grad_hess)))
    accumulators = allocate_aligned_zeros((1, 2 * UNROLL_FACTOR * TILE_COLUMN_STRIDE), np.int64)
    histogram = np.zeros((3, BIN_GROUP_SIZE), np.int64)
    rows = np.zeros(MAX_ROWS_PER_FLUSH + PREFETCH_DISTANCE, np.uint32)

    accumulate_identical_batches(
        n_batches, rows, grad_hess, np.array(scales), accumulators, histogram
    )

    gradient = math.ceil(float(grad_hess[0]) * scales[0])
    hessian = math.ceil(float(grad_hess[1]) * scales[1])
    assert histogram[:, 0].tolist() == [n_rows * gradient, n_rows * hessian, n_rows]
    assert abs(gradient) >= 2**28
    assert hessian >= 2**19
