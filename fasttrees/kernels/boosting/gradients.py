"""The gradients, hessians and values of the built-in losses, computed for 16 rows at a time."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.simd import (
    SimdVector,
    convert,
    full,
    get_item,
    interleave,
    load,
    maximum,
    minimum,
    reduce_sum,
    store,
    unpack_mask,
    where,
)
from fasttrees.kernels.common.simd_math import MIN_EXPONENT, exp, exp_float32, log1p_float32
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array

WIDTH = 16  # rows per vector
# Losses are summed in blocks of a fixed size, so that the sums do not depend on the thread count.
LOSS_BLOCK_ROWS = 4096
TRAINING, VALIDATION = range(2)  # the subsets of rows


class ScoreBuffers(NamedTuple):
    """The per-row state of a boosting fit. Rows are padded to a multiple of ROWS_PER_CHUNK."""

    raw: Float64Array  # (n_outputs, n_rows) raw predictions
    grad_hess: Float32Array  # (n_outputs, 2 * n_rows) weighted gradients and hessians, interleaved
    weights: Float32Array  # (n_rows,) sample weights, or empty
    subset_masks: Int64Array  # (2, n_words) bitmasks of the TRAINING and VALIDATION rows
    losses: Float64Array  # (n_blocks, one cache line) weighted loss of each subset


@inline
def _compute_clipped_exp(x: SimdVector) -> SimdVector:
    """Return exp(x) in float64, because a deviance is a small difference of large terms."""
    return exp(minimum(maximum(x, MIN_EXPONENT), -MIN_EXPONENT))


@inline
def _start_block(buffers: ScoreBuffers, block: int) -> tuple[int, int]:
    """Reset the losses of `block`, and return the start and stop of its rows."""
    buffers.losses[block, TRAINING] = 0.0
    buffers.losses[block, VALIDATION] = 0.0
    return block * LOSS_BLOCK_ROWS, min((block + 1) * LOSS_BLOCK_ROWS, buffers.raw.shape[1])


@inline
def _load_weights(buffers: ScoreBuffers, row: int) -> SimdVector:
    return load(buffers.weights, row, WIDTH) if len(buffers.weights) else full(1, np.float32, WIDTH)


@inline
def _store_gradients(
    buffers: ScoreBuffers, output: int, row: int, gradients: SimdVector, hessians: SimdVector
) -> None:
    """Store the weighted `gradients` and `hessians` of WIDTH rows from `row`."""
    weights = _load_weights(buffers, row)
    offset = output * buffers.grad_hess.shape[1] + 2 * row
    store(buffers.grad_hess, offset, interleave(gradients * weights, hessians * weights))


@inline
def _accumulate_loss(buffers: ScoreBuffers, block: int, row: int, losses: SimdVector) -> None:
    """Add the weighted `losses` of WIDTH rows from `row` to the sums of their subsets."""
    weighted = convert(losses, np.float64) * convert(_load_weights(buffers, row), np.float64)
    for subset in range(2):
        word = subset * buffers.subset_masks.shape[1] + (row >> 6)
        mask = get_item(buffers.subset_masks, word) >> (row & (ROWS_PER_WORD - 1))
        if mask:
            buffers.losses[block, subset] += reduce_sum(
                where(unpack_mask(mask, WIDTH), weighted, 0)
            )


@parallel
def _compute_squared_error_block(
    worker: int, block: int, buffers: ScoreBuffers, y: Float64Array, score_scale: float
) -> None:
    start, stop = _start_block(buffers, block)
    for row in range(start, stop, WIDTH):
        errors = (load(buffers.raw, row, WIDTH) - load(y, row, WIDTH)) * (1 / score_scale)
        gradients = convert(errors, np.float32)
        _store_gradients(buffers, np.int64(0), row, gradients, full(1, np.float32, WIDTH))
        _accumulate_loss(buffers, block, row, errors * errors)


@kernel
def compute_squared_error_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: Float64Array, score_scale: float
) -> None:
    """Errors are divided by `score_scale`, which keeps them within the range of float32."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    arguments = (buffers, y, score_scale)
    _compute_squared_error_block(threads.driver_address, n_workers, n_blocks, arguments)


@parallel
def _compute_huber_block(
    worker: int,
    block: int,
    buffers: ScoreBuffers,
    y: Float64Array,
    score_scale: float,
    delta: float,
) -> None:
    start, stop = _start_block(buffers, block)
    for row in range(start, stop, WIDTH):
        errors = (load(buffers.raw, row, WIDTH) - load(y, row, WIDTH)) * (1 / score_scale)
        gradients = minimum(maximum(errors, -delta), delta)
        hessians = convert(delta / maximum(maximum(errors, 0 - errors), delta), np.float32)
        _store_gradients(buffers, np.int64(0), row, convert(gradients, np.float32), hessians)
        _accumulate_loss(buffers, block, row, gradients * (errors - gradients * 0.5))


@kernel
def compute_huber_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: Float64Array, score_scale: float, delta: float
) -> None:
    """For errors beyond `delta` the true hessian is 0, and gradient / error is used instead."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    arguments = (buffers, y, score_scale, delta)
    _compute_huber_block(threads.driver_address, n_workers, n_blocks, arguments)


@parallel
def _compute_pinball_block(
    worker: int, block: int, buffers: ScoreBuffers, y: Float64Array, quantile: float
) -> None:
    start, stop = _start_block(buffers, block)
    for row in range(start, stop, WIDTH):
        errors = load(buffers.raw, row, WIDTH) - load(y, row, WIDTH)
        gradients = where(errors > 0, 1 - quantile, where(errors < 0, -quantile, errors))
        hessians = full(1, np.float32, WIDTH)
        _store_gradients(buffers, np.int64(0), row, convert(gradients, np.float32), hessians)
        _accumulate_loss(buffers, block, row, gradients * errors)


@kernel
def compute_pinball_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: Float64Array, quantile: float
) -> None:
    """The true hessian is 0, and 1 is used instead."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    _compute_pinball_block(threads.driver_address, n_workers, n_blocks, (buffers, y, quantile))


@parallel
def _compute_tweedie_block(
    worker: int, block: int, buffers: ScoreBuffers, y: Float64Array, y_mean: float, power: float
) -> None:
    # With mu = exp(raw), the loss is mu**a / a - y * mu**b / b. Where an exponent is 0 (gamma and
    # Poisson), raw replaces mu**exponent / exponent.
    start, stop = _start_block(buffers, block)
    b = 1 - power
    a = 2 - power
    log_mean = math.log(y_mean)
    for row in range(start, stop, WIDTH):
        raw = load(buffers.raw, row, WIDTH) - log_mean
        target_term = load(y, row, WIDTH) * (1 / y_mean)
        mean_term = _compute_clipped_exp(raw * a) if a else 0 * raw + 1
        target_term = target_term * _compute_clipped_exp(raw * b) if b else target_term
        gradients = mean_term - target_term
        hessians = a * mean_term - b * target_term
        _store_gradients(
            buffers, np.int64(0), row, convert(gradients, np.float32), convert(hessians, np.float32)
        )
        mean_loss = mean_term * (1 / a) if a else raw
        target_loss = target_term * (0 * raw + 1 / b if b else raw)
        _accumulate_loss(buffers, block, row, mean_loss - target_loss)


@kernel
def compute_tweedie_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: Float64Array, y_mean: float, power: float
) -> None:
    """The loss is half the deviance of `y / y_mean`, without the term that depends only on `y`."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    _compute_tweedie_block(threads.driver_address, n_workers, n_blocks, (buffers, y, y_mean, power))


@parallel
def _compute_binary_block(
    worker: int, block: int, buffers: ScoreBuffers, y: NDArray[np.uint16]
) -> None:
    start, stop = _start_block(buffers, block)
    for row in range(start, stop, WIDTH):
        sign = where(load(y, row, WIDTH) == 0, full(1, np.float32, WIDTH), -1)
        error_logit = sign * convert(load(buffers.raw, row, WIDTH), np.float32)
        odds = exp_float32(minimum(error_logit, 0 - error_logit))  # of the less probable class
        max_probability = 1 / (1 + odds)
        error_probability = where(error_logit > 0, max_probability, odds * max_probability)
        gradients = sign * error_probability
        hessians = odds * max_probability * max_probability
        _store_gradients(buffers, np.int64(0), row, gradients, hessians)
        _accumulate_loss(buffers, block, row, maximum(error_logit, 0) + log1p_float32(odds))


@kernel
def compute_binary_log_loss_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: NDArray[np.uint16]
) -> None:
    """`y` holds the class indices 0 and 1."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    _compute_binary_block(threads.driver_address, n_workers, n_blocks, (buffers, y))


@parallel
def _compute_multiclass_block(
    worker: int, block: int, buffers: ScoreBuffers, y: NDArray[np.uint16]
) -> None:
    n_classes, n_rows = buffers.raw.shape
    # Friedman's factor K / (K - 1): K raw predictions have K - 1 degrees of freedom.
    hessian_factor = n_classes / max(1, n_classes - 1)
    start, stop = _start_block(buffers, block)
    for row in range(start, stop, WIDTH):
        labels = load(y, row, WIDTH)
        max_raw = load(buffers.raw, row, WIDTH)
        for output in range(1, n_classes):
            max_raw = maximum(max_raw, load(buffers.raw, output * n_rows + row, WIDTH))

        # The true class is summed separately from the others, to avoid cancellation in 1 - p.
        true_odds = true_logit = other_odds = full(0, np.float32, WIDTH)
        for output in range(n_classes):
            logit = convert(load(buffers.raw, output * n_rows + row, WIDTH) - max_raw, np.float32)
            odds = exp_float32(logit)
            is_true = labels == output
            true_odds = where(is_true, odds, true_odds)
            true_logit = where(is_true, logit, true_logit)
            other_odds = other_odds + where(is_true, 0, odds)
            store(buffers.grad_hess, 2 * (output * n_rows + row), odds)  # as temporary storage

        normalizer = 1 / (true_odds + other_odds)
        for output in range(n_classes):
            odds = load(buffers.grad_hess, 2 * (output * n_rows + row), WIDTH)
            is_true = labels == output
            probability = odds * normalizer
            complement = where(is_true, other_odds, true_odds + (other_odds - odds)) * normalizer
            gradients = where(is_true, 0 - complement, probability)
            hessians = probability * complement * hessian_factor
            _store_gradients(buffers, output, row, gradients, hessians)
        losses = log1p_float32(other_odds + (true_odds - 1)) - true_logit
        _accumulate_loss(buffers, block, row, losses)


@kernel
def compute_multiclass_log_loss_gradients(
    threads: ThreadContext, buffers: ScoreBuffers, y: NDArray[np.uint16]
) -> None:
    """`y` holds class indices, and `buffers` has one output per class."""
    n_blocks = len(buffers.losses)
    n_workers = min(threads.n_threads, n_blocks)
    _compute_multiclass_block(threads.driver_address, n_workers, n_blocks, (buffers, y))
