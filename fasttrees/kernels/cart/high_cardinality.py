"""Split a categorical feature that has more categories than one byte column holds.

Such a feature can fit any target, so its gain says little. Each node therefore estimates the
variance between the true category means from *pairs* of rows in the same category: the product of
their residuals has expectation 0 for random labels, and a unique ID has no pairs. A category is
*reliable* if that variance is large enough relative to the sampling variance of its mean.

Reliable categories are mapped to histogram bins by their shrunken mean residual, and all others to
the bin of residual 0. The best threshold on those bins gives the split.
"""

import math
from typing import NamedTuple

import numpy as np

from fasttrees.kernels.cart.criterion import get_target
from fasttrees.kernels.cart.histogram import add_to_bin, flush_histogram, make_histogram_update
from fasttrees.kernels.cart.splitter import (
    MAX_ORDERINGS,
    SplitConstraints,
    select_left_child,
)
from fasttrees.kernels.cart.structs import CartData, NodeStats, SplitterParams, Workspace
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import copy_record, set_item
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Record, RecordArray, UInt8Array

# Standard errors that are subtracted from the estimate of the variance between categories. Below 1,
# random labels cost a forest several percent; above 2, small nodes lose real effects.
CONFIDENCE_Z_SCORE = 1.5
# Minimum fraction of the variance of a category's mean that must be signal.
MIN_RELIABILITY = 0.1
# The bin of residual 0. The other bins cover the residuals on both sides of it in equal steps.
CENTER_BIN = 127
# Search modes. Each is tried only if no feature has a valid split in those before it.
# WITHOUT_DUPLICATES ignores duplicate rows in the variance estimate, as they make an ID look
# predictive. TARGET_SIGNS also compares only the signs of the centered targets, because one extreme
# target can hide the variance between all other categories.
WITHOUT_DUPLICATES, ALL_ROWS, TARGET_SIGNS = range(3)


class CategoryOrdering(NamedTuple):
    """Identifies one order of a node's categories."""

    feature_index: int  # into the arrays of `data.category_codes`
    stat: int  # the output or class by which the categories are ordered
    search_mode: int


@inline
def _get_stat_value(data: CartData, entry: Record, stat: int, workspace: Workspace) -> float:
    """Return the entry's target for output `stat`, or its indicator of the class `stat`."""
    if data.n_classes == 0 or (data.n_classes == 2 and data.targets.shape[1] == 1):
        return get_target(data, entry, stat)
    label = get_target(data, entry, workspace.stat_to_output[stat])
    return 1.0 if label == workspace.stat_to_class[stat] else 0.0


@inline
def _get_centered_value(
    data: CartData, entry: Record, ordering: CategoryOrdering, center: float, workspace: Workspace
) -> float:
    value = _get_stat_value(data, entry, ordering.stat, workspace) - center
    return float(np.sign(value)) if ordering.search_mode == TARGET_SIGNS else value


@inline
def _sum_categories(
    data: CartData, entries: RecordArray, ordering: CategoryOrdering, workspace: Workspace
) -> tuple[int, float]:
    """Fill `workspace.category_sums` with one record per category that is present in `entries`.

    Return the number of records, and the variance of the residuals of the counted rows.
    """
    codes = data.category_codes.codes[ordering.feature_index]
    is_duplicate = data.category_codes.is_duplicate
    count_duplicates = ordering.search_mode != WITHOUT_DUPLICATES
    first = _get_stat_value(data, entries[0], ordering.stat, workspace)
    middle = _get_stat_value(data, entries[len(entries) // 2], ordering.stat, workspace)
    last = _get_stat_value(data, entries[-1], ordering.stat, workspace)
    center = max(min(first, middle), min(max(first, middle), last))  # their median
    total_weight = target_sum = counted_weight = counted_sum = scale = 0.0
    for index in range(len(entries)):
        entry = entries[index]
        value = _get_centered_value(data, entry, ordering, center, workspace)
        scale = max(scale, abs(value))
        total_weight += entry.weight
        target_sum += entry.weight * value
        if count_duplicates or not is_duplicate[entry.row]:
            counted_weight += entry.weight
            counted_sum += entry.weight * value
    if scale == 0 or counted_weight == 0:
        return 0, 0.0
    node_mean = target_sum / total_weight
    counted_mean = counted_sum / counted_weight

    n_categories = 0
    squared_error = 0.0
    for index in range(len(entries)):
        entry = entries[index]
        code = codes[entry.row]
        record_index = workspace.category_to_record[code]
        # An index that another node left behind is out of range, or has a different code.
        if record_index >= n_categories or workspace.category_sums[record_index].code != code:
            record_index = n_categories
            n_categories += 1
            workspace.category_to_record[code] = record_index
            # The last record is never written, so it is all zero.
            copy_record(workspace.category_sums[record_index], workspace.category_sums[-1])
            workspace.category_sums[record_index].code = code
        sums = workspace.category_sums[record_index]
        weight = np.float64(entry.weight)
        value = _get_centered_value(data, entry, ordering, center, workspace)
        sums.weight += weight
        sums.residual += weight * (value - node_mean) / scale
        if count_duplicates or not is_duplicate[entry.row]:
            residual = (value - counted_mean) / scale  # at most 2, so its powers cannot overflow
            term = weight * residual
            squared_error += term * residual
            sums.pair_products += term * sums.counted_residual
            sums.pair_variance += term * term * sums.counted_squares
            sums.pair_weight += weight * sums.counted_weight
            sums.n_counted += 1
            sums.counted_weight += weight
            sums.counted_squared_weight += weight * weight
            sums.counted_residual += term
            sums.counted_squares += term * term
    return n_categories, squared_error / counted_weight


@inline
def _estimate_between_variance(category_sums: RecordArray) -> float:
    """Return a lower confidence bound on the variance between the true category means."""
    products = variance = weight = 0.0
    for index in range(len(category_sums)):
        sums = category_sums[index]
        # As in the analysis of variance, a category contributes in proportion to its rows, not to
        # its pairs. Dividing by its weight instead would be biased if weights depend on the class.
        factor = 1 / max(sums.n_counted, 1)
        products += factor * sums.pair_products
        variance += factor * factor * sums.pair_variance
        weight += factor * sums.pair_weight
    lower_bound = products - CONFIDENCE_Z_SCORE * math.sqrt(variance)
    return lower_bound / weight if lower_bound > 0 else 0.0


@subroutine
def _assign_category_bins(
    data: CartData, entries: RecordArray, ordering: CategoryOrdering, workspace: Workspace
) -> bool:
    """Set the `bin` of each category of `entries` in `workspace.category_sums`.

    Return False, without setting the bins, if no category is reliable.
    """
    n_categories, total_variance = _sum_categories(data, entries, ordering, workspace)
    category_sums = workspace.category_sums[:n_categories]
    # Pairs say nothing about the categories with one row, which could be most of an ID column.
    count_duplicates = ordering.search_mode != WITHOUT_DUPLICATES
    coverage = data.category_codes.coverage[ordering.feature_index, int(count_duplicates)]
    between_variance = coverage * min(_estimate_between_variance(category_sums), total_variance)
    if between_variance == 0:
        return False
    within_variance = total_variance - between_variance
    max_score = 0.0
    for index in range(n_categories):
        sums = category_sums[index]
        effective_rows = 1.0
        if sums.n_counted:
            effective_rows = sums.counted_weight**2 / sums.counted_squared_weight
        reliability = between_variance / (between_variance + within_variance / effective_rows)
        if reliability >= MIN_RELIABILITY:
            sums.score = reliability * sums.residual / sums.weight
            max_score = max(max_score, abs(sums.score))
    if max_score == 0:
        return False
    for index in range(n_categories):
        sums = category_sums[index]
        sums.bin = int(CENTER_BIN * (1 + sums.score / max_score) + 0.5)
    return True


@inline
def _get_entry_bin(data: CartData, entry: Record, feature_index: int, workspace: Workspace) -> int:
    code = data.category_codes.codes[feature_index, entry.row]
    return workspace.category_sums[workspace.category_to_record[code]].bin


@inline
def _build_histogram(
    data: CartData,
    stats: NodeStats,
    entries: RecordArray,
    feature_index: int,
    workspace: Workspace,
) -> None:
    """Build the histogram of the assigned category bins in slot 0."""
    width = 0 if stats.is_narrow else stats.width
    for index in range(len(entries)):
        bin_index = _get_entry_bin(data, entries[index], feature_index, workspace)
        set_item(workspace.is_occupied, bin_index, 1)
        for output in range(len(workspace.target_shifts)):
            update = make_histogram_update(data, entries, index, output, stats, workspace)
            add_to_bin(workspace.histograms, np.int64(0), bin_index, update, width, output)


@subroutine
def find_high_cardinality_split(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    task: Record,
    entries: RecordArray,
    workspace: Workspace,
    feature: int,
    search_mode: int,
    best: Record,
) -> bool:
    """Overwrite `best` if `feature` has a split with a higher `penalized_gain`.

    Histogram slot 0 must be empty. Return whether any category is reliable.
    """
    feature_index = data.category_codes.feature_to_index[feature]
    constraints = SplitConstraints(task.lower_bound, task.upper_bound, np.int64(0), 0.0)
    has_reliable_category = False
    for stat in range(1 if stats.is_narrow else min(stats.n_stats, MAX_ORDERINGS)):
        ordering = CategoryOrdering(feature_index, stat, search_mode)
        if not _assign_category_bins(data, entries, ordering, workspace):
            continue
        has_reliable_category = True
        _build_histogram(data, stats, entries, feature_index, workspace)
        n_occupied = flush_histogram(np.int64(0), stats, workspace)
        start = 1
        stop = n_occupied
        if params.is_random:
            start += int(draw_uniform(task.seed, 2**43 + feature) * (n_occupied - 1))
            stop = min(stop, start + 1)
        n_low_bins = select_left_child(
            data,
            params,
            stats,
            constraints,
            workspace,
            workspace.cumulative_sums,
            (start, stop),
            np.int64(0),
            best,
        )
        if n_low_bins:
            best.column = data.bin_mapper.first_column[feature]
            best.last_left_bin = workspace.occupied_bins[n_low_bins - 1]
            best.first_right_bin = workspace.occupied_bins[n_low_bins]
            best.ordering_stat = stat
            best.search_mode = search_mode
    return has_reliable_category


@subroutine
def route_high_cardinality_entries(
    data: CartData,
    stats: NodeStats,
    entries: RecordArray,
    workspace: Workspace,
    split: Record,
    goes_left: UInt8Array,
) -> None:
    """Write the child of each entry to `goes_left`, and set `split.missing_left`.

    Categories that are absent from the node go right. The right child is therefore the one with
    CENTER_BIN or, if that lies between the children, the one of higher weight.
    """
    feature = data.bin_mapper.columns[split.column].feature
    feature_index = data.category_codes.feature_to_index[feature]
    ordering = CategoryOrdering(feature_index, split.ordering_stat, split.search_mode)
    _assign_category_bins(data, entries, ordering, workspace)
    is_low_heavier = 2 * split.left_weight > stats.weight
    is_low_left = split.first_right_bin <= CENTER_BIN or (
        split.last_left_bin < CENTER_BIN and not is_low_heavier
    )
    split.missing_left = is_low_heavier == is_low_left
    for index in range(len(entries)):
        bin_index = _get_entry_bin(data, entries[index], feature_index, workspace)
        goes_left[index] = (bin_index <= split.last_left_bin) == is_low_left
        if data.category_codes.codes[feature_index, entries[index].row] == 0:
            split.missing_left = goes_left[index]
