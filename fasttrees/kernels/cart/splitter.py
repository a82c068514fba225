"""Find the best split of one column, from the prefix sums of its occupied bins.

`find_numeric_split` and `find_categorical_split` overwrite the candidate `best` only if they find
a split with a higher `penalized_gain`.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.binning.layout import (
    FIRST_CATEGORY_BIN,
    LOW_CARDINALITY_THRESHOLD,
    MISSING_BIN,
    find_nearest_threshold,
    get_threshold,
)
from fasttrees.kernels.cart.criterion import IndexRange, compute_gains
from fasttrees.kernels.cart.structs import (
    FIRST_STAT,
    WEIGHT,
    CartData,
    NodeStats,
    SplitterParams,
    Workspace,
)
from fasttrees.kernels.common.argsort import argsort_keys, make_sort_key
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import count_trailing_zeros, get_item
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Float64Array, Record

# Factor by which a gain must exceed the best so far. Equivalent splits of different columns differ
# by rounding, and the first must be chosen regardless of the targets' scale.
GAIN_TOLERANCE = 1 + 1e-11
# Maximum number of category orderings to try, each by one class fraction or one output mean.
MAX_ORDERINGS = 8
# Lower bound on `penalized_gain / gain`.
MIN_GAIN_FRACTION = 1e-3


class SplitConstraints(NamedTuple):
    """Constraints on the splits of one node on one column."""

    lower_bound: float  # on both children's values
    upper_bound: float
    monotonic_cst: int | np.int64
    gain_penalty: float


@inline
def _has_value_constraints(constraints: SplitConstraints) -> bool:
    return (
        constraints.monotonic_cst != 0
        or constraints.lower_bound > -np.inf
        or constraints.upper_bound < np.inf
    )


@inline
def _try_accept_split(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    constraints: SplitConstraints,
    workspace: Workspace,
    left_weight: float,
    left_sum: float,
    best: Record,
) -> bool:
    """Check `min_leaf_weight` and the value constraints, which `compute_gains` does not.

    `left_sum` is the left child's first statistic. If the split is valid, store the left weight
    and any constrained child means in `best`, and return True.
    """
    right_weight = stats.weight - left_weight
    if min(left_weight, right_weight) < params.min_leaf_weight:
        return False
    if _has_value_constraints(constraints):
        shift = workspace.target_shifts[0]
        sign = 1 - 2 * shift if data.n_classes else 1.0
        left_mean = shift + sign * left_sum / left_weight
        right_mean = shift + sign * (workspace.node_sums[FIRST_STAT] - left_sum) / right_weight
        is_out_of_bounds = (
            min(left_mean, right_mean) < constraints.lower_bound
            or max(left_mean, right_mean) > constraints.upper_bound
        )
        if is_out_of_bounds or (right_mean - left_mean) * constraints.monotonic_cst < 0:
            return False
        best.left_mean = left_mean
        best.right_mean = right_mean
    best.left_weight = left_weight
    return True


@inline
def select_left_child(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    constraints: SplitConstraints,
    workspace: Workspace,
    left_sums: Float64Array,
    index_range: IndexRange,
    excluded_index: int,
    best: Record,
) -> int:
    """Try each sum vector in `index_range`, minus the one at `excluded_index`, as the left child.

    Return the index of the best, or 0 if none improves on `best`.
    """
    width = stats.width
    excluded_offset = excluded_index * stats.width
    gain_to_exceed = best.penalized_gain * GAIN_TOLERANCE
    best_index = 0
    max_gain = compute_gains(
        data, params, stats, workspace, left_sums, index_range, excluded_offset
    )
    if max_gain <= gain_to_exceed:
        return 0
    is_unconstrained = params.min_leaf_weight == 0 and not _has_value_constraints(constraints)
    min_gain = max_gain / GAIN_TOLERANCE if is_unconstrained else 0.0
    for index in range(index_range[0], index_range[1]):
        gain = get_item(workspace.gains, index)
        if gain < min_gain:
            continue
        left_weight = get_item(left_sums, index * width + WEIGHT)
        left_weight -= get_item(left_sums, excluded_offset + WEIGHT)
        left_sum = get_item(left_sums, index * width + FIRST_STAT)
        left_sum -= get_item(left_sums, excluded_offset + FIRST_STAT)
        penalized_gain = max(gain - constraints.gain_penalty, MIN_GAIN_FRACTION * gain)
        if penalized_gain > gain_to_exceed and _try_accept_split(
            data, params, stats, constraints, workspace, left_weight, left_sum, best
        ):
            best_index = index
            gain_to_exceed = penalized_gain * GAIN_TOLERANCE
            best.penalized_gain = penalized_gain
            best.gain = gain
            if is_unconstrained:
                break
    return best_index


@inline
def find_numeric_split(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    task: Record,
    workspace: Workspace,
    column: int,
    n_occupied: int,
    best: Record,
) -> None:
    """Try every threshold, or one random threshold, with missing values in either child."""
    bins = workspace.occupied_bins
    tables = data.bin_mapper.search_tables
    random_threshold = np.nan
    has_missing = int(bins[0] == MISSING_BIN)
    start = 1 + has_missing
    stop = n_occupied + 1
    if params.is_random and n_occupied > start:
        low = bins[has_missing] - 1
        high = bins[n_occupied - 1] - 2
        fraction = draw_uniform(task.seed, -1 - column)
        random_threshold = (
            get_threshold(tables, column, low) * (1 - fraction)
            + get_threshold(tables, column, high) * fraction
        )
        bin_threshold = 1 + find_nearest_threshold(tables, column, low, high, random_threshold)
        while bins[start] <= bin_threshold:
            start += 1
        stop = start + 1
    monotonic_cst = data.monotonic_cst[data.bin_mapper.columns[column].feature]
    constraints = SplitConstraints(task.lower_bound, task.upper_bound, monotonic_cst, 0.0)
    for missing_left in range(1 + has_missing):
        excluded_index = has_missing - missing_left  # prefix sum 1 is the missing bin
        n_left_bins = select_left_child(
            data,
            params,
            stats,
            constraints,
            workspace,
            workspace.cumulative_sums,
            (start, stop),
            excluded_index,
            best,
        )
        if n_left_bins:
            best.last_left_bin = bins[n_left_bins - 1]
            best.column = column
            best.random_threshold = random_threshold
            best.first_right_bin = bins[n_left_bins] if n_left_bins < n_occupied else 0
            best.missing_left = missing_left if has_missing else 2 * best.left_weight > stats.weight


@inline
def _extend_subset(
    workspace: Workspace, width: int, destination: int, source: int, occupied_index: int
) -> None:
    """Set the sums of subset `destination` to those of subset `source` plus one occupied bin."""
    prefix_sums = workspace.cumulative_sums
    subset_sums = workspace.subset_sums
    for lane in range(width):
        bin_sum = prefix_sums[(occupied_index + 1) * width + lane]
        bin_sum -= prefix_sums[occupied_index * width + lane]
        subset_sums[destination * width + lane] = subset_sums[source * width + lane] + bin_sum


@inline
def _sort_categories(
    workspace: Workspace, stats: NodeStats, n_occupied: int, stat: int, seed: int
) -> None:
    """Sort the occupied bins by their mean of `stat`, or randomly if it is -1.

    The order is written to `workspace.sort_buffers[1]`.
    """
    keys = workspace.sort_buffers[0]
    width = stats.width
    for index in range(n_occupied):
        before = workspace.cumulative_sums[index * width :]
        after = workspace.cumulative_sums[(index + 1) * width :]
        weight = max(after[WEIGHT] - before[WEIGHT], 1e-300)
        mean = (after[FIRST_STAT + stat] - before[FIRST_STAT + stat]) / weight
        keys[index] = make_sort_key(draw_uniform(seed, index) if stat < 0 else mean, index)
    argsort_keys(keys, n_occupied, workspace.sort_buffers[1])


@inline
def _finalize_categorical_split(
    workspace: Workspace, stats: NodeStats, n_occupied: int, best: Record
) -> None:
    """Make the child of lower weight the left one, and set `best.missing_left`.

    Categories that are absent from the node go right, and so follow the child of higher weight.
    """
    bins = workspace.occupied_bins
    if 2 * best.left_weight > stats.weight:
        best.left_weight = stats.weight - best.left_weight
        for index in range(n_occupied):
            best.left_bitset[bins[index] >> 6] ^= 1 << (bins[index] & 63)
    has_missing = bins[0] == MISSING_BIN
    best.missing_left = (
        best.left_bitset[0] & 1 if has_missing else 2 * best.left_weight > stats.weight
    )


@subroutine
def find_categorical_split(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    task: Record,
    workspace: Workspace,
    column: int,
    n_occupied: int,
    best: Record,
) -> None:
    """Search for the best subset of categories to send left.

    Sorting categories by their mean is exact for one output or two classes. Otherwise the search is
    exhaustive up to LOW_CARDINALITY_THRESHOLD occupied bins, and tries several orderings above it.

    A column with more categories than that is penalized by its expected gain on pure noise.
    """
    n_bins = data.bin_mapper.columns[column].n_bins
    order = workspace.sort_buffers[1]
    width = stats.width
    noise_gain = stats.impurity / stats.gain_scale * stats.weight / stats.n_rows
    is_penalized = n_bins - FIRST_CATEGORY_BIN - 1 > LOW_CARDINALITY_THRESHOLD
    gain_penalty = is_penalized * max(n_occupied - 2, 0) * noise_gain
    constraints = SplitConstraints(task.lower_bound, task.upper_bound, np.int64(0), gain_penalty)
    has_one_ordering = stats.is_narrow or params.is_random
    is_exhaustive = not has_one_ordering and n_occupied <= LOW_CARDINALITY_THRESHOLD
    for lane in range(width):
        workspace.subset_sums[lane] = 0.0
    n_orderings = 1 if has_one_ordering or is_exhaustive else min(stats.n_stats, MAX_ORDERINGS)
    for stat in range(n_orderings):
        sort_stat = -1 if params.is_random else stat
        _sort_categories(workspace, stats, n_occupied, sort_stat, task.seed + column + 1)
        start = 1
        stop = 1 << n_occupied - 1 if is_exhaustive else n_occupied
        if params.is_random:
            start += int(draw_uniform(task.seed, -1 - column) * (n_occupied - 1))
            stop = start + 1
        for subset in range(1, stop):
            if is_exhaustive:  # `subset` is a bitmask over `order`
                occupied_index = order[count_trailing_zeros(subset)]
                _extend_subset(workspace, width, subset, subset & subset - 1, occupied_index)
            else:  # `subset` is the length of a prefix of `order`
                _extend_subset(workspace, width, subset, subset - 1, order[subset - 1])
        subset = select_left_child(
            data,
            params,
            stats,
            constraints,
            workspace,
            workspace.subset_sums,
            (start, stop),
            np.int64(0),
            best,
        )
        if subset:
            best.column = column
            for word in range(4):
                best.left_bitset[word] = 0
            for rank in range(n_occupied):
                if (subset >> rank & 1) if is_exhaustive else rank < subset:
                    bin_index = workspace.occupied_bins[order[rank]]
                    best.left_bitset[bin_index >> 6] |= 1 << (bin_index & 63)
            _finalize_categorical_split(workspace, stats, n_occupied, best)
