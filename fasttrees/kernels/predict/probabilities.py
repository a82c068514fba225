"""Vectorized sigmoid and softmax, from raw predictions to class probabilities."""

import numpy as np

from fasttrees.kernels.common.memory import ROWS_PER_CHUNK
from fasttrees.kernels.common.simd import (
    SimdVector,
    get_item,
    interleave,
    load,
    minimum,
    set_item,
    store,
    where,
)
from fasttrees.kernels.common.simd_math import exp
from fasttrees.kernels.runtime import inline, kernel
from fasttrees.utils.typing import Float64Array

VECTOR_WIDTH = 16


@inline
def _compute_binary_probabilities(log_odds: SimdVector) -> SimdVector:
    """Return the probabilities of classes 0 and 1 of each lane, interleaved."""
    odds = exp(minimum(log_odds, 0 - log_odds))  # at most 1, so it cannot overflow
    larger = 1 / (1 + odds)
    smaller = odds * larger
    is_positive = log_odds > 0
    return interleave(where(is_positive, smaller, larger), where(is_positive, larger, smaller))


@inline
def _compute_softmax(raw: Float64Array, out: Float64Array) -> None:
    n_classes = raw.shape[1]
    for row_start in range(0, raw.size, n_classes):
        row_max = -np.inf
        for index in range(row_start, row_start + n_classes):
            row_max = max(row_max, get_item(raw, index))
        for index in range(row_start, row_start + n_classes):
            set_item(out, index, get_item(raw, index) - row_max)
    for index in range(0, out.size - VECTOR_WIDTH + 1, VECTOR_WIDTH):
        store(out, index, exp(load(out, index, VECTOR_WIDTH)))
    for index in range(out.size - out.size % VECTOR_WIDTH, out.size):
        store(out, index, exp(load(out, index, 1)))
    for row_start in range(0, out.size, n_classes):
        row_sum = 0.0
        for index in range(row_start, row_start + n_classes):
            row_sum += get_item(out, index)
        inverse_sum = 1 / row_sum
        for index in range(row_start, row_start + n_classes):
            set_item(out, index, get_item(out, index) * inverse_sum)


@kernel
def compute_probabilities(is_logistic: bool, raw: Float64Array, out: Float64Array) -> None:
    """Fill `out`, of shape (n_rows, n_classes), with the sigmoid or the softmax of `raw`.

    A lane's result is the same for every vector width, so a row does not depend on its batch.
    """
    n_rows = len(raw)
    if not is_logistic:
        for start in range(0, n_rows, ROWS_PER_CHUNK):
            stop = start + ROWS_PER_CHUNK
            _compute_softmax(raw[start:stop], out[start:stop])
        return
    for row in range(0, n_rows - VECTOR_WIDTH + 1, VECTOR_WIDTH):
        store(out, 2 * row, _compute_binary_probabilities(load(raw, row, VECTOR_WIDTH)))
    for row in range(n_rows - n_rows % VECTOR_WIDTH, n_rows):
        store(out, 2 * row, _compute_binary_probabilities(load(raw, row, 1)))
