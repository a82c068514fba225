"""Count the distinct values of features, and select bin thresholds among candidates.

Each candidate gets a weight, the weights are scaled to sum to the number of thresholds, and
systematic sampling selects a candidate whenever the cumulative weight passes a half-integer.
"""

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.simd import get_item, set_item
from fasttrees.kernels.runtime import inline, kernel, subroutine
from fasttrees.utils.typing import Float64Array, Int64Array

# The fraction of thresholds that follow the quantiles. The others are evenly spaced in
# n_rows^(2/3) * width^(1/3), which minimizes the squared error of a linear trend within bins.
QUANTILE_FRACTION = 0.3
# A leaf at the end of a heavy tail accounts for much of the error, so there should be a threshold
# near its minimum size. The outermost TAIL_ROWS rows get up to TAIL_FRACTION of the thresholds
# for each factor of e in their rank.
TAIL_ROWS = 64
TAIL_FRACTION = 0.05
# A tail that holds at least this fraction of the feature's variance gets the full TAIL_FRACTION.
HEAVY_TAIL_VARIANCE_FRACTION = 0.2


@kernel
def count_distinct_values(
    sorted_values: Float64Array,
    starts: Int64Array,
    n_rows: int,
    distinct_values: Float64Array,
    counts: Int64Array,
    ends: Int64Array,
) -> None:
    """Run-length encode each feature's values into `distinct_values` and `counts`.

    Feature k has `sorted_values[starts[k] : starts[k + 1]]`, and its output ends at `ends[k]`.
    NaN is dropped. A feature with fewer than `n_rows` values has implicit zeros, which are counted.
    """
    n_distinct = 0
    for feature in range(len(ends)):
        stop = starts[feature + 1]
        previous = np.nan
        n_zeros = n_rows - (stop - starts[feature])
        for index in range(starts[feature], stop + 1):
            # Adding 0.0 turns -0.0 into 0.0. A final NaN acts as a sentinel.
            value = get_item(sorted_values, index) + 0.0 if index < stop else np.nan
            if n_zeros and not value < 0:
                distinct_values[n_distinct] = 0.0
                counts[n_distinct] = n_zeros
                previous = 0.0
                n_distinct += 1
                n_zeros = 0
            if value != value:
                break
            if value != previous:
                set_item(distinct_values, n_distinct, value)
                set_item(counts, n_distinct, 0)
                n_distinct += 1
                previous = value
            set_item(counts, n_distinct - 1, get_item(counts, n_distinct - 1) + 1)
        ends[feature] = n_distinct


@subroutine
def _compute_weight_scale(weights: Float64Array, n_thresholds: int) -> float:
    """Return the scale at which `sum(min(scale * weights, 1))` equals `n_thresholds`."""
    scale = 0.0
    n_capped = 0
    previous_n_capped = -1
    while previous_n_capped < n_capped < n_thresholds:
        previous_n_capped = n_capped - (scale == 0)  # the first pass never ends the loop
        n_capped = 0
        uncapped_sum = 0.0
        for weight in weights:
            n_capped += weight * scale >= 1
            uncapped_sum += weight * (weight * scale < 1)
        scale = max(scale, (n_thresholds - n_capped) / uncapped_sum)
    return scale


@inline
def _add_tail_weights(
    bounds: Float64Array, ranks: Int64Array, n_thresholds: int, weights: Float64Array
) -> None:
    """Increase `weights` within TAIL_ROWS rows of either end, by the tail's variance fraction."""
    max_magnitude = max(-bounds[0], bounds[-1])  # dividing by it prevents overflow
    n_rows = ranks[-1]
    mean = 0.0  # of twice the midpoints of the intervals
    for k in range(len(ranks) - 1):
        midpoint = bounds[k] / max_magnitude + bounds[k + 1] / max_magnitude
        mean += (ranks[k + 1] - ranks[k]) / n_rows * midpoint
    total_squares = 0.0
    squares_below = 0.0
    # The first pass computes total_squares, and the second updates the weights.
    for is_second_pass in range(2):
        for k in range(len(weights) + 1 - is_second_pass):
            deviation = bounds[k] / max_magnitude + bounds[k + 1] / max_magnitude - mean
            squares_below += (ranks[k + 1] - ranks[k]) * deviation * deviation
            n_tail_rows = min(ranks[k + 1], n_rows - ranks[k + 1])
            if is_second_pass and n_tail_rows <= TAIL_ROWS:
                if 2 * ranks[k + 1] < n_rows:
                    variance_fraction = squares_below / total_squares
                else:
                    variance_fraction = 1 - squares_below / total_squares
                tail_factor = min(variance_fraction / HEAVY_TAIL_VARIANCE_FRACTION, 1.0)
                weights[k] += n_thresholds * TAIL_FRACTION * tail_factor / n_tail_rows
        total_squares = squares_below
        squares_below = 0.0


@kernel
def select_thresholds(
    bounds: Float64Array,
    ranks: Int64Array,
    n_thresholds: int,
    weights: Float64Array,
    is_selected: NDArray[np.bool_],
) -> None:
    """Set `is_selected` for at most `n_thresholds` candidates.

    `bounds` holds the minimum value, the candidates and the maximum value, and `ranks` the
    cumulative row count at each. `weights` is a scratch buffer with one element per candidate.
    """
    previous_size = 0.0
    for k in range(len(weights) + 1):
        row_fraction = (ranks[k + 1] - ranks[k]) / ranks[-1]
        half_width = bounds[k + 1] / 2 - bounds[k] / 2 + 1e-280
        interval_size = np.cbrt(row_fraction * row_fraction * half_width)
        if k:  # a candidate is weighted by the intervals on both of its sides
            weights[k - 1] = previous_size + interval_size
        previous_size = interval_size
    # Weights are capped at 1, so an outlier such as 1e30 uses only one threshold.
    scale = (1 - QUANTILE_FRACTION) * _compute_weight_scale(weights, n_thresholds)
    for k in range(len(weights)):
        quantile_weight = (ranks[k + 2] - ranks[k]) / ranks[-1] / 2
        weights[k] = scale * weights[k] + QUANTILE_FRACTION * n_thresholds * quantile_weight
    _add_tail_weights(bounds, ranks, n_thresholds, weights)

    scale = _compute_weight_scale(weights, n_thresholds)
    cumulative_weight = 0.0
    n_selected = 0
    for k in range(len(weights)):
        cumulative_weight += min(weights[k] * scale, 1.0)
        is_selected[k] = n_selected + 0.5 <= cumulative_weight and n_selected < n_thresholds
        n_selected += is_selected[k]
