"""Node impurity and split gain.

A criterion gives each child a *score* from its sum vector, where higher is better. The gain of a
split is the sum of its children's scores minus the score of the node.
"""

import math

import numpy as np

from fasttrees.kernels.cart.structs import (
    ENTROPY,
    FIRST_STAT,
    MISCLASSIFICATION,
    ROW_COUNT,
    SQUARED_ERROR,
    VECTOR_LANES,
    WEIGHT,
    CartData,
    NodeStats,
    SplitterParams,
    Workspace,
)
from fasttrees.kernels.common.simd import (
    full,
    get_item,
    get_quarter,
    interleave,
    load,
    make_lane_indices,
    maximum,
    reduce_max,
    reduce_sum,
    set_item,
    store,
    where,
)
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Float64Array, Int64Array, Record, RecordArray

# Weight of the Gini gain that is added to the misclassification gain. Many splits tie on
# misclassification, and the first of them has a very small child.
TIE_BREAK_WEIGHT = 1e-9
# Gain of a split that violates a constraint. It is below -1, the `penalized_gain` of no split.
INVALID_GAIN = -2.0

IndexRange = tuple[int, int]  # start and stop


@inline
def get_target(data: CartData, entry: Record, output: int) -> float:
    """Return an entry's target value or class code for one output."""
    return entry.target if output == 0 else data.targets[entry.row, output]


@inline
def _compute_relative_entropy(x: float, y: float) -> float:
    """Return `x * log(x / y)`, or 0 if `x` is not positive."""
    return x * math.log(x / y) if x > 0 else 0.0


@inline
def _sum_numeric_targets(
    data: CartData, is_poisson: bool, entries: RecordArray, workspace: Workspace
) -> tuple[float, bool]:
    """Fill `workspace.node_sums` and `workspace.target_shifts`.

    Return the weighted squared error or half deviance, and whether all targets are equal.
    """
    loss = 0.0
    targets_differ = False
    for output in range(data.targets.shape[1]):
        first_target = get_target(data, entries[0], output)
        shift = 0.0 if is_poisson else first_target
        total_weight = target_sum = loss_sum = 0.0
        for index in range(len(entries)):
            weight = np.float64(entries[index].weight)
            target = get_target(data, entries[index], output)
            total_weight += weight
            target_sum += weight * (target - shift)
            loss_sum += weight * (
                _compute_relative_entropy(target, 1.0) if is_poisson else (target - shift) ** 2
            )
            targets_differ |= target != first_target
        workspace.target_shifts[output] = shift
        workspace.node_sums[WEIGHT] = total_weight
        workspace.node_sums[FIRST_STAT + output] = target_sum
        loss += loss_sum - (
            _compute_relative_entropy(target_sum, total_weight)
            if is_poisson
            else target_sum * target_sum / total_weight
        )
    return loss, not targets_differ


@inline
def _sum_class_weights(data: CartData, entries: RecordArray, workspace: Workspace) -> int:
    """Fill `workspace.node_sums` with one statistic per class, in order of first appearance.

    Return the number of classes that are present.
    """
    n_stats = 0
    while workspace.stat_to_class[n_stats] >= 0:  # reset the mapping of the previous node
        workspace.class_to_stat[workspace.stat_to_class[n_stats]] = -1
        n_stats += 1
    n_stats = 0
    for output in range(data.targets.shape[1]):
        total_weight = 0.0
        for index in range(len(entries)):
            label = np.uint64(get_target(data, entries[index], output))
            if workspace.class_to_stat[label] < 0:
                workspace.class_to_stat[label] = n_stats
                workspace.stat_to_class[n_stats] = label
                workspace.stat_to_output[n_stats] = output
                workspace.node_sums[FIRST_STAT + n_stats] = 0.0
                n_stats += 1
            lane = np.uint64(FIRST_STAT + workspace.class_to_stat[label])
            workspace.node_sums[lane] += entries[index].weight
            total_weight += entries[index].weight
        workspace.node_sums[WEIGHT] = total_weight
    workspace.stat_to_class[n_stats] = -1
    return n_stats


@subroutine
def _compute_child_score(
    criterion: int,
    added: Float64Array,
    subtracted: Float64Array,
    base: Float64Array,
    sign: float,
    stat_to_output: Int64Array,
) -> float:
    """Return the score of the sum vector `base + sign * (added - subtracted)`."""
    weight = base[WEIGHT] + sign * (added[WEIGHT] - subtracted[WEIGHT])
    score = 0.0
    majority_weight = 0.0
    for stat in range(len(stat_to_output)):
        lane = FIRST_STAT + stat
        stat_sum = base[lane] + sign * (added[lane] - subtracted[lane])
        if criterion == ENTROPY:
            score += _compute_relative_entropy(stat_sum, weight)
        elif criterion == SQUARED_ERROR:
            score += stat_sum * stat_sum / weight
        else:
            majority_weight = max(majority_weight, stat_sum)
            if stat + 1 == len(stat_to_output) or stat_to_output[stat + 1] != stat_to_output[stat]:
                score += majority_weight
                majority_weight = 0.0
    return score


@inline
def compute_node_stats(
    data: CartData, criterion: int, entries: RecordArray, workspace: Workspace
) -> NodeStats:
    """Sum a node's entries into `workspace.node_sums`, and compute its value and impurity.

    In a narrow sum vector of two classes, the class of `entries[0]` is the second statistic.
    """
    sums = workspace.node_sums
    n_outputs = data.targets.shape[1]
    n_classes = data.n_classes
    value = loss = score = 0.0
    if n_classes == 0 or (n_classes == 2 and n_outputs == 1):
        is_poisson = n_classes == 0 and criterion == ENTROPY
        loss, is_pure = _sum_numeric_targets(data, is_poisson, entries, workspace)
        value = workspace.target_shifts[0] + sums[FIRST_STAT] / sums[WEIGHT]
        n_stats = max(n_outputs, n_classes)
        if n_classes:  # Gini impurity is twice the variance of 0/1 labels
            sums[FIRST_STAT] = abs(sums[FIRST_STAT])
            sums[FIRST_STAT + 1] = sums[WEIGHT] - sums[FIRST_STAT]
            loss = 2 * loss
    else:
        n_stats = _sum_class_weights(data, entries, workspace)
        is_pure = n_stats == n_outputs
        if n_stats == 2 and n_outputs == 1:
            sums[FIRST_STAT], sums[FIRST_STAT + 1] = sums[FIRST_STAT + 1], sums[FIRST_STAT]
    weight = sums[WEIGHT]
    width = (FIRST_STAT + n_stats + VECTOR_LANES - 1) // VECTOR_LANES * VECTOR_LANES
    gain_scale = 1 / n_outputs
    sums[ROW_COUNT] = len(entries)
    for padding_lane in range(FIRST_STAT + n_stats, width):
        sums[padding_lane] = 0.0
    if not is_pure and (criterion != SQUARED_ERROR or n_classes > 2):
        stat_to_output = workspace.stat_to_output[:n_stats]
        score = _compute_child_score(criterion, sums, sums, sums, 0.0, stat_to_output)
        if n_classes:
            loss = -score if criterion == ENTROPY else n_outputs * weight - score
    if n_classes and criterion == ENTROPY:
        gain_scale /= math.log(2)
    impurity = 0.0 if is_pure else max(loss, 0.0) * gain_scale / weight
    is_narrow = n_outputs == 1 and width == VECTOR_LANES
    return NodeStats(
        n_rows=len(entries),
        weight=weight,
        value=value,
        impurity=impurity,
        is_pure=is_pure,
        n_stats=n_stats,
        width=width,
        is_narrow=is_narrow,
        score=score,
        gain_scale=gain_scale,
    )


@inline
def _compute_gain_numerator(
    left_sums: Float64Array,
    offset: int,
    excluded_offset: int,
    node_sums: Float64Array,
    stats: NodeStats,
) -> float:
    """Return the SQUARED_ERROR gain times the weights of both children and of the node."""
    left_weight = load(left_sums, offset + WEIGHT, 1) - load(left_sums, excluded_offset + WEIGHT, 1)
    squares = full(0.0, np.float64, VECTOR_LANES)
    for first_lane in range(0, stats.width, VECTOR_LANES):
        included = load(left_sums, offset + first_lane, VECTOR_LANES)
        left = included - load(left_sums, excluded_offset + first_lane, VECTOR_LANES)
        scaled_left = left * stats.weight
        parent = load(node_sums, first_lane, VECTOR_LANES)
        deviations = scaled_left - parent * reduce_sum(left_weight)
        is_stat = make_lane_indices(np.int64, VECTOR_LANES) >= FIRST_STAT - first_lane
        squares = squares + where(is_stat, deviations * deviations, 0)
    return reduce_sum(squares)


@subroutine
def _compute_split_score(
    criterion: int,
    is_poisson: bool,
    included: Float64Array,
    excluded: Float64Array,
    node_sums: Float64Array,
    zeros: Float64Array,
    stat_to_output: Int64Array,
) -> float:
    """Return the sum of both children's scores. The left child is `included - excluded`."""
    for lane in range(FIRST_STAT, FIRST_STAT + len(stat_to_output) * is_poisson):
        left = included[lane] - excluded[lane]
        if min(left, node_sums[lane] - left) <= 1e-14 * node_sums[lane]:
            return -np.inf  # a predicted rate of 0 has infinite deviance for any positive count
    left_score = _compute_child_score(criterion, included, excluded, zeros, 1.0, stat_to_output)
    right_score = _compute_child_score(
        criterion, included, excluded, node_sums, -1.0, stat_to_output
    )
    return left_score + right_score


@subroutine
def _recompute_gains(
    criterion: int,
    is_poisson: bool,
    stats: NodeStats,
    workspace: Workspace,
    left_sums: Float64Array,
    index_range: IndexRange,
    excluded_offset: int,
) -> float:
    """Replace the valid SQUARED_ERROR gains by those of `criterion`. Return the maximum."""
    stat_to_output = workspace.stat_to_output[: stats.n_stats]
    max_gain = INVALID_GAIN
    for index in range(index_range[0], index_range[1]):
        if get_item(workspace.gains, index) >= 0:
            included = left_sums[index * stats.width :]
            excluded = left_sums[excluded_offset:]
            zeros = left_sums  # its first sum vector is zero
            score = _compute_split_score(
                criterion,
                is_poisson,
                included,
                excluded,
                workspace.node_sums,
                zeros,
                stat_to_output,
            )
            gini_gain = get_item(workspace.gains, index)
            tie_break = TIE_BREAK_WEIGHT * gini_gain * (criterion == MISCLASSIFICATION)
            gain = max(score - stats.score, 0.0) + tie_break if score > -np.inf else INVALID_GAIN
            set_item(workspace.gains, index, gain)
            max_gain = max(max_gain, gain)
    return max_gain


@inline
def compute_gains(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    workspace: Workspace,
    left_sums: Float64Array,
    index_range: IndexRange,
    excluded_offset: int,
) -> float:
    """Write the gain of each candidate in `index_range` to `workspace.gains`. Return the maximum.

    The left child of candidate `index` is sum vector `index` of `left_sums`, minus the sum vector
    at `excluded_offset`. A candidate that violates `min_samples_leaf` gets INVALID_GAIN.
    """
    max_gains = full(INVALID_GAIN, np.float64, VECTOR_LANES)
    width = stats.width
    node_sums = workspace.node_sums
    min_rows = get_item(left_sums, excluded_offset + ROW_COUNT) + params.min_samples_leaf
    max_rows = min_rows + stats.n_rows - 2 * params.min_samples_leaf
    for index in range(index_range[0], index_range[1], VECTOR_LANES):
        offset = index * width
        # Transpose four candidates, so that each quarter holds the same lane of all four.
        transposed = interleave(
            interleave(
                load(left_sums, offset, VECTOR_LANES),
                load(left_sums, offset + 2 * width, VECTOR_LANES),
            ),
            interleave(
                load(left_sums, offset + width, VECTOR_LANES),
                load(left_sums, offset + 3 * width, VECTOR_LANES),
            ),
        )
        weights = get_quarter(transposed, WEIGHT) - get_item(left_sums, excluded_offset + WEIGHT)
        n_rows = get_quarter(transposed, ROW_COUNT)
        if stats.is_narrow:  # the second of two classes has the same squared deviation as the first
            included = get_quarter(transposed, FIRST_STAT)
            stat_sums = included - get_item(left_sums, excluded_offset + FIRST_STAT)
            deviations = stat_sums * stats.weight - weights * get_item(node_sums, FIRST_STAT)
            numerators = deviations * deviations * stats.n_stats
        else:
            for step in range(min(VECTOR_LANES, index_range[1] - index)):
                numerator = _compute_gain_numerator(
                    left_sums, offset + step * width, excluded_offset, node_sums, stats
                )
                set_item(workspace.gains, index + step, numerator)
            numerators = load(workspace.gains, index, VECTOR_LANES)
        denominators = weights * (stats.weight - weights) * stats.weight
        is_in_range = make_lane_indices(np.int64, VECTOR_LANES) < index_range[1] - index
        is_valid = is_in_range & (n_rows >= min_rows) & (n_rows <= max_rows) & (denominators > 0)
        gains = where(is_valid, numerators / denominators, INVALID_GAIN)
        store(workspace.gains, index, gains)
        max_gains = maximum(gains, max_gains)
    if params.criterion == SQUARED_ERROR:
        return reduce_max(max_gains)
    is_poisson = params.criterion == ENTROPY and data.n_classes == 0
    return _recompute_gains(
        params.criterion, is_poisson, stats, workspace, left_sums, index_range, excluded_offset
    )
