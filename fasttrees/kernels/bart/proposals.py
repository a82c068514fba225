"""Draw split rules.

The prior draws a feature first. For a numeric feature it then draws uniformly among the thresholds
that the node's ancestors allow. For a categorical feature it draws one of its columns and a subset
of that column's categories. Missing values go left or right with equal probability. Trees with an
empty leaf have prior probability 0.
"""

import math

import numpy as np

from fasttrees.kernels.bart.state import SUM, WEIGHT, ChainData
from fasttrees.kernels.binning.layout import MAX_THRESHOLDS, NUMERIC
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import count_trailing_zeros
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Float64Array, Record, RecordArray

# Counters of the counter-based generator. All random numbers of one tree update share a seed, so
# each use needs distinct counters. Leaf values use the counters from 0.
FEATURE_COUNTER = -7
THRESHOLD_COUNTER = -6
MISSING_DIRECTION_COUNTER = -5
STEP_SIGN_COUNTER = -4
MOVE_TYPE_COUNTER = -3
NODE_COUNTER = -2
ACCEPTANCE_COUNTER = -1
FIRST_CATEGORY_COUNTER = 2**20

MAX_SUBSET_ATTEMPTS = 64


@inline
def is_categorical_rule(data: ChainData, rule: Record) -> bool:
    return data.bin_mapper.columns[rule.column].first_category != NUMERIC


@subroutine
def _find_threshold_range(
    nodes: RecordArray, node_index: int, column_range: tuple[int, int], n_thresholds: int
) -> tuple[int, int]:
    """Return the half-open range of a feature's thresholds that the node's ancestors allow."""
    start = 0
    stop = n_thresholds
    while node_index:
        parent = nodes[nodes[node_index].parent]
        if column_range[0] <= parent.column < column_range[1]:
            if node_index == parent.left:
                stop = min(stop, parent.threshold_index)
            else:
                start = max(start, parent.threshold_index + 1)
        node_index = int(np.int64(nodes[node_index].parent))
    return start, stop


@inline
def _set_threshold(
    data: ChainData, feature: int, threshold_index: int, missing_left: bool, rule: Record
) -> None:
    """Write the column, threshold index and left bins of a numeric split into `rule`."""
    column_start = data.bin_mapper.first_column[feature]
    column_stop = data.bin_mapper.first_column[feature + 1]
    rule.column = min(column_start + threshold_index // MAX_THRESHOLDS, column_stop - 1)
    rule.threshold_index = threshold_index
    n_left_bins = threshold_index - (rule.column - column_start) * MAX_THRESHOLDS + 2
    for word in range(4):
        n_bits = min(max(n_left_bins - 64 * word, 0), 64)
        rule.left_bins[word] = -1 if n_bits == 64 else (1 << n_bits) - 1
    rule.left_bins[0] ^= not missing_left


@inline
def _get_assignable_bins(data: ChainData, column: int, word: int) -> int:
    """Return one word of the bitset of the bins that a categorical rule may send left.

    Bin 1 and the last bin pool the categories of the feature's other columns, and always go right.
    """
    last_bin = data.bin_mapper.columns[column].n_bins - 1
    pooled_bins = (2 if word == 0 else 0) | ((1 << (last_bin & 63)) if word == last_bin >> 6 else 0)
    return data.occupied_bins[column, word] & ~pooled_bins


@inline
def _draw_category_subset(data: ChainData, seed: int, rule: Record) -> bool:
    """Draw `rule.left_bins` until both sides have an occupied bin. Return False on failure."""
    for attempt in range(MAX_SUBSET_ATTEMPTS):
        any_left = any_right = 0
        for word in range(4):
            counter = FIRST_CATEGORY_COUNTER + 8 * attempt + 2 * word
            high_bits = int(draw_uniform(seed, counter) * 2**32) << 32
            low_bits = int(draw_uniform(seed, counter + 1) * 2**32)
            left_bins = (high_bits | low_bits) & _get_assignable_bins(data, rule.column, word)
            rule.left_bins[word] = left_bins
            any_left = any_left | left_bins
            any_right = any_right | data.occupied_bins[rule.column, word] & ~left_bins
        if any_left and any_right:
            return True
    return False


@inline
def _draw_feature(feature_cdf: Float64Array, seed: int) -> int:
    """Invert `feature_cdf` by binary search."""
    target = draw_uniform(seed, FEATURE_COUNTER) * feature_cdf[-1]
    low, high = 0, len(feature_cdf) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if feature_cdf[middle] <= target else (low, middle)
    return low


@inline
def draw_rule(
    data: ChainData,
    feature_cdf: Float64Array,
    nodes: RecordArray,
    node_index: int,
    is_local: bool,
    seed: int,
) -> bool:
    """Write a proposed rule for a node into `nodes[-1]`, and return whether it is valid.

    The rule is drawn from the prior or, if `is_local`, by a symmetric random-walk step from the
    node's current threshold.
    """
    rule = nodes[-1]
    bin_mapper = data.bin_mapper
    fraction = draw_uniform(seed, THRESHOLD_COUNTER)
    if is_local:
        feature = bin_mapper.columns[nodes[node_index].column].feature
    else:
        feature = _draw_feature(feature_cdf, seed)
    column_start = bin_mapper.first_column[feature]
    column_stop = bin_mapper.first_column[feature + 1]
    rule.column = column_start + int(fraction * (column_stop - column_start))
    if is_categorical_rule(data, rule):
        return _draw_category_subset(data, seed, rule)
    start, stop = _find_threshold_range(
        nodes, node_index, (column_start, column_stop), data.n_thresholds[feature]
    )
    threshold_index = start + int(fraction * (stop - start))
    if is_local:
        step = int(math.exp(fraction * math.log(stop - start + 1)))
        threshold_index = nodes[node_index].threshold_index + (
            step if draw_uniform(seed, STEP_SIGN_COUNTER) < 0.5 else -step
        )
    if not start <= threshold_index < stop:
        return False
    missing_left = draw_uniform(seed, MISSING_DIRECTION_COUNTER) < 0.5
    _set_threshold(data, feature, threshold_index, missing_left, rule)
    return True


@inline
def resample_category_subset(
    data: ChainData,
    histogram: Float64Array,
    leaf_values: tuple[float, float],
    precision: float,
    seed: int,
    rule: Record,
) -> None:
    """Draw `rule.left_bins` from its full conditional distribution (a Gibbs step).

    Given the values of both leaves, the directions of the categories are independent.
    """
    left_value, right_value = leaf_values
    for word in range(4):
        remaining_bins = _get_assignable_bins(data, rule.column, word)
        left_bins = 0
        while remaining_bins:
            bit = count_trailing_zeros(remaining_bins)
            remaining_bins = remaining_bins & remaining_bins - 1
            bin_index = 64 * word + bit
            # The log-odds of going right, at precision 1.
            log_odds = (right_value - left_value) * (
                histogram[SUM, bin_index]
                - histogram[WEIGHT, bin_index] * (left_value + right_value) / 2
            )
            variate = draw_uniform(seed, FIRST_CATEGORY_COUNTER + bin_index)
            goes_left = variate * (1 + math.exp(precision * log_odds)) < 1
            left_bins |= np.int64(goes_left) << bit
        rule.left_bins[word] = left_bins
