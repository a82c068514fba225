"""Sample the in-bag rows of a tree, uniformly or by gradient magnitude.

`eligible` and `in_bag` are row bitmasks. `first_row` is the global index of a shard's first row,
which makes the sample independent of the sharding.
"""

import numpy as np

from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.random import RANDOM_LANES, draw_row_uniforms
from fasttrees.kernels.common.simd import (
    SimdVector,
    deinterleave,
    full,
    interleave,
    load,
    maximum,
    minimum,
    pack_mask,
    reduce_sum,
    store,
    unpack_mask,
    where,
)
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import Float32Array, Int64Array

WORDS_PER_ITEM = 256  # per item of the parallel loop
GRAD_HESS_LANES = 2 * RANDOM_LANES
MAX_PROBES = 512  # groups of RANDOM_LANES rows on which the sampling coefficients are fitted
# Weight of the hessian relative to the absolute gradient in a row's sampling probability. It keeps
# the probability positive for rows with near-zero gradient.
HESSIAN_WEIGHT = 0.5
# The minimum sampling probability as a multiple of the sampled fraction. It bounds the importance
# weight of a sampled row.
MIN_RELATIVE_PROBABILITY = 1 / 8
N_BISECTION_STEPS = 14

# (a, b, minimum) in probability = clip(a * abs(gradient) + b * hessian, minimum, 1).
SamplingCoefficients = tuple[float, float, float]
EQUAL_PROBABILITIES: SamplingCoefficients = (0.0, 0.0, 1.0)


@parallel
def _sample_words_uniformly(
    worker: int,
    item: int,
    eligible: Int64Array,
    fraction: float,
    seed: int,
    first_row: int,
    in_bag: Int64Array,
) -> None:
    for word in range(item * WORDS_PER_ITEM, min(len(in_bag), (item + 1) * WORDS_PER_ITEM)):
        mask = 0
        for bit in range(0, ROWS_PER_WORD, RANDOM_LANES):
            uniforms = draw_row_uniforms(first_row + word * ROWS_PER_WORD + bit, seed)
            mask |= pack_mask(uniforms < fraction) << bit
        in_bag[word] = eligible[word] & mask


@kernel
def sample_rows_uniformly(
    threads: ThreadContext,
    eligible: Int64Array,
    fraction: float,
    seed: int,
    first_row: int,
    in_bag: Int64Array,
) -> None:
    """Include each `eligible` row in `in_bag` with probability `fraction`."""
    n_items = -(-len(in_bag) // WORDS_PER_ITEM)
    arguments = (eligible, fraction, seed, first_row, in_bag)
    n_workers = min(threads.n_threads, n_items)
    _sample_words_uniformly(threads.driver_address, n_workers, n_items, arguments)


@inline
def _load_magnitudes(grad_hess: Float32Array, row: int) -> tuple[SimdVector, SimdVector]:
    """Return the absolute gradients and the hessians of RANDOM_LANES rows from `row`."""
    interleaved = load(grad_hess, 2 * row, GRAD_HESS_LANES)
    gradients = deinterleave(interleaved, 0)
    return maximum(gradients, 0 - gradients), deinterleave(interleaved, 1)


@inline
def _compute_probabilities(
    grad_hess: Float32Array, row: int, coefficients: SamplingCoefficients
) -> SimdVector:
    gradients, hessians = _load_magnitudes(grad_hess, row)
    gradient_coefficient, hessian_coefficient, min_probability = coefficients
    unclipped = gradients * gradient_coefficient + hessians * hessian_coefficient
    return minimum(maximum(unclipped, min_probability), 1)


@inline
def _load_eligible_mask(eligible: Int64Array, row: int) -> SimdVector:
    return unpack_mask(eligible[row >> 6] >> (row & (ROWS_PER_WORD - 1)), RANDOM_LANES)


def select_probe_rows(eligible: Int64Array) -> range:
    """Return the first rows of at most MAX_PROBES evenly spaced groups of RANDOM_LANES rows."""
    n_rows = (1 + int(np.flatnonzero(eligible)[-1])) * ROWS_PER_WORD
    return range(0, n_rows, RANDOM_LANES * (1 + n_rows // (RANDOM_LANES * MAX_PROBES)))


@kernel
def fit_sampling_coefficients(
    grad_hess: Float32Array, eligible: Int64Array, fraction: float, n_rows: int, step: int
) -> SamplingCoefficients:
    """Find by bisection the coefficients at which the mean sampling probability is `fraction`.

    The mean is taken over the eligible rows of the groups that start at `range(0, n_rows, step)`.
    """
    ones = full(1, np.float32, RANDOM_LANES)
    row_counts = gradient_sums = hessian_sums = 0 * ones
    for row in range(0, n_rows, step):
        indicators = where(_load_eligible_mask(eligible, row), ones, 0)
        gradients, hessians = _load_magnitudes(grad_hess, row)
        row_counts = row_counts + indicators
        gradient_sums = gradient_sums + gradients * indicators
        hessian_sums = hessian_sums + hessians * indicators
    scale = fraction * reduce_sum(row_counts) / (1 + HESSIAN_WEIGHT)
    gradient_coefficient = scale / max(reduce_sum(gradient_sums), 1e-24)
    hessian_coefficient = HESSIAN_WEIGHT * scale / max(reduce_sum(hessian_sums), 1e-24)

    # Clipping changes the mean, so search for a common multiplier on a log scale.
    low, high = 0.5, 2.0**24
    coefficients = (0.0, 0.0, 1.0)
    for _ in range(N_BISECTION_STEPS):
        middle = np.sqrt(low * high)
        expected_counts = 0 * ones
        coefficients = (
            middle * gradient_coefficient,
            middle * hessian_coefficient,
            fraction * MIN_RELATIVE_PROBABILITY,
        )
        for row in range(0, n_rows, step):
            probabilities = _compute_probabilities(grad_hess, row, coefficients)
            is_eligible = _load_eligible_mask(eligible, row)
            expected_counts = expected_counts + where(is_eligible, probabilities, 0)
        is_too_low = reduce_sum(expected_counts) < fraction * reduce_sum(row_counts)
        low, high = (middle, high) if is_too_low else (low, middle)
    return coefficients


@kernel
def estimate_gradient_variance(
    grad_hess: Float32Array,
    eligible: Int64Array,
    coefficients: SamplingCoefficients,
    n_rows: int,
    step: int,
) -> float:
    """Return the expected mean square of the in-bag rows' reweighted gradients.

    It is estimated on the same rows as in `fit_sampling_coefficients`.
    """
    squares = expected_counts = full(0, np.float32, RANDOM_LANES)
    for row in range(0, n_rows, step):
        is_eligible = _load_eligible_mask(eligible, row)
        gradients, _ = _load_magnitudes(grad_hess, row)
        probabilities = _compute_probabilities(grad_hess, row, coefficients)
        squares = squares + where(is_eligible, gradients * gradients / probabilities, 0)
        expected_counts = expected_counts + where(is_eligible, probabilities, 0)
    return float(reduce_sum(squares) / max(reduce_sum(expected_counts), 1e-24))


@parallel
def _sample_words_by_gradient(
    worker: int,
    item: int,
    grad_hess: Float32Array,
    eligible: Int64Array,
    coefficients: SamplingCoefficients,
    seed: int,
    first_row: int,
    in_bag: Int64Array,
    reweighted: Float32Array,
) -> None:
    for word in range(item * WORDS_PER_ITEM, min(len(in_bag), (item + 1) * WORDS_PER_ITEM)):
        mask = 0
        for bit in range(0, ROWS_PER_WORD, RANDOM_LANES):
            row = word * ROWS_PER_WORD + bit
            probabilities = _compute_probabilities(grad_hess, row, coefficients)
            mask |= pack_mask(draw_row_uniforms(first_row + row, seed) < probabilities) << bit
            weights = 1 / probabilities
            interleaved = load(grad_hess, 2 * row, GRAD_HESS_LANES)
            store(reweighted, 2 * row, interleaved * interleave(weights, weights))
        in_bag[word] = eligible[word] & mask


@kernel
def sample_rows_by_gradient(
    threads: ThreadContext,
    grad_hess: Float32Array,
    eligible: Int64Array,
    coefficients: SamplingCoefficients,
    seed: int,
    first_row: int,
    in_bag: Int64Array,
    reweighted: Float32Array,
) -> None:
    """Sample `in_bag` by gradient magnitude. Write `grad_hess / probability` to `reweighted`."""
    n_items = -(-len(in_bag) // WORDS_PER_ITEM)
    arguments = (grad_hess, eligible, coefficients, seed, first_row, in_bag, reweighted)
    n_workers = min(threads.n_threads, n_items)
    _sample_words_by_gradient(threads.driver_address, n_workers, n_items, arguments)
