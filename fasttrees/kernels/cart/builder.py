"""The depth-first build loop: pop a node, find its best split, partition it, push its children.

A feature with more bins than fit in a byte spans several columns. The *rank* of a bin is its index
among the non-missing bins of all columns of its feature.
"""

import math

import numpy as np

from fasttrees.kernels.binning.layout import (
    MAX_THRESHOLDS,
    MISSING_BIN,
    NUMERIC,
    find_nearest_threshold,
    get_threshold,
)
from fasttrees.kernels.cart.criterion import IndexRange, compute_node_stats
from fasttrees.kernels.cart.high_cardinality import (
    ALL_ROWS,
    TARGET_SIGNS,
    WITHOUT_DUPLICATES,
    find_high_cardinality_split,
    route_high_cardinality_entries,
)
from fasttrees.kernels.cart.histogram import build_histograms, flush_histogram, get_slot_stride
from fasttrees.kernels.cart.sparse_histogram import (
    build_sparse_histograms,
    index_node_rows,
    read_sparse_column,
)
from fasttrees.kernels.cart.splitter import (
    GAIN_TOLERANCE,
    find_categorical_split,
    find_numeric_split,
)
from fasttrees.kernels.cart.structs import (
    MAX_BATCH_COLUMNS,
    MAX_BATCH_LANES,
    CartData,
    EntryBuffers,
    NodeBuffers,
    NodeStats,
    SplitterParams,
    Workspace,
)
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import copy_record, get_item, set_item
from fasttrees.kernels.runtime import inline, kernel, subroutine
from fasttrees.utils.typing import Int64Array, Record, RecordArray, UInt8Array

# Up to this node size, the row-major bins are still in cache after building the histograms.
MAX_CACHED_ROWS = 4096
# Fixed cost of searching one column, per sum vector lane, relative to visiting one row.
COLUMN_SEARCH_COST = 50


@subroutine
def _select_by_gain_ratio(candidates: RecordArray, node_weight: float) -> int:
    """Return the candidate with the best gain ratio among those with at least mean gain (C4.5)."""
    gain_sum = 0.0
    n_valid = 0
    for index in range(len(candidates)):
        if candidates[index].penalized_gain >= 0:
            gain_sum += candidates[index].penalized_gain
            n_valid += 1
    best_index = 0
    best_ratio = -1.0
    for index in range(len(candidates)):
        gain = candidates[index].penalized_gain
        if gain >= 0 and gain * GAIN_TOLERANCE >= gain_sum / n_valid:
            fraction = candidates[index].left_weight / node_weight
            split_entropy = -(
                fraction * math.log(fraction) + (1 - fraction) * math.log1p(-fraction)
            )
            ratio = gain / split_entropy
            if ratio > best_ratio * GAIN_TOLERANCE:
                best_index = index
                best_ratio = ratio
    return best_index


@subroutine
def _find_rank_bounds(
    row_major: UInt8Array, row_stride: int, column_range: IndexRange, entries: RecordArray
) -> tuple[int, int]:
    """Return the minimum and maximum rank of `entries` in the feature that spans `column_range`."""
    min_rank = 2**31
    max_rank = 0
    for index in range(len(entries)):
        bins = row_major[np.int64(entries[index].row) * row_stride :]
        rank = 0
        if bins[column_range[0]] != MISSING_BIN:
            for column in range(column_range[0], column_range[1]):
                rank += int(bins[column]) - 1
            min_rank = min(min_rank, rank)
            max_rank = max(max_rank, rank)
    return min_rank, max_rank


@inline
def _find_column_at_fraction(
    data: CartData, column_range: IndexRange, entries: RecordArray, fraction: float
) -> int:
    """Return the column with the threshold at `fraction` of the value range of `entries`."""
    low, high = _find_rank_bounds(data.row_major, data.row_stride, column_range, entries)
    if low >= high:
        return column_range[0]
    tables = data.bin_mapper.search_tables
    first_column = column_range[0]
    value = (
        get_threshold(tables, first_column, low) * (1 - fraction)
        + get_threshold(tables, first_column, high - 1) * fraction
    )
    rank = find_nearest_threshold(tables, first_column, low, high - 1, value)
    return first_column + rank // MAX_THRESHOLDS


@inline
def _is_high_cardinality(data: CartData, feature: int) -> bool:
    category_codes = data.category_codes
    return len(category_codes.codes) > 0 and get_item(category_codes.feature_to_index, feature) >= 0


@inline
def _sample_columns(
    data: CartData,
    is_random: bool,
    entries: RecordArray,
    workspace: Workspace,
    seed: int,
    start: int,
    stop: int,
) -> int:
    """Run steps `start` to `stop` of a Fisher-Yates shuffle of `workspace.features`.

    Write the columns of those features to `workspace.sampled_columns`, and return their count. If
    `is_random`, a numeric feature contributes one column, so that it gets one random threshold. A
    high-cardinality feature contributes none.
    """
    features = workspace.features
    first_column = data.bin_mapper.first_column
    n_columns = 0
    for index in range(start, stop):
        swap_index = index + int(draw_uniform(seed, index) * (len(features) - index))
        feature = get_item(features, swap_index)
        set_item(features, swap_index, get_item(features, index))
        set_item(features, index, feature)
        set_item(workspace.swap_indices, index, swap_index)
        if _is_high_cardinality(data, feature):
            continue
        column_start = get_item(first_column, feature)
        column_stop = get_item(first_column, feature + 1)
        if (
            is_random
            and column_stop > column_start + 1
            and data.bin_mapper.columns[column_start].first_category == NUMERIC
        ):
            column_range = (column_start, column_stop)
            fraction = draw_uniform(seed, 2**42 + index)
            column_start = _find_column_at_fraction(data, column_range, entries, fraction)
            column_stop = column_start + 1
        for column in range(column_start, column_stop):
            workspace.sampled_columns[0, np.uint64(n_columns)] = column
            workspace.sampled_columns[1, np.uint64(n_columns)] = index
            n_columns += 1
    return n_columns


@inline
def _drop_all_zero_columns(workspace: Workspace, n_columns: int, min_stamp: int) -> int:
    """Remove the sampled columns without a nonzero in the node. Return the remaining count."""
    sampled_columns = workspace.sampled_columns
    n_remaining = 0
    for index in range(n_columns):
        column = sampled_columns[0, index]
        shuffle_index = sampled_columns[1, index]
        sampled_columns[0, n_remaining] = column
        sampled_columns[1, n_remaining] = shuffle_index
        n_remaining += get_item(workspace.column_stamps, column) >= min_stamp
    return n_remaining


@inline
def _search_high_cardinality_features(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    task: Record,
    entries: RecordArray,
    workspace: Workspace,
    index_range: IndexRange,
    search_mode: int,
) -> tuple[bool, int]:
    """Search those in `index_range` of `workspace.features`.

    Return whether there is a valid split, and the number of features without a reliable category.
    """
    has_split = False
    n_unreliable = 0
    for index in range(index_range[0], index_range[1]):
        feature = get_item(workspace.features, index)
        if _is_high_cardinality(data, feature):
            best = workspace.candidates[index if params.use_gain_ratio else 0]
            n_unreliable += not find_high_cardinality_split(
                data, params, stats, task, entries, workspace, feature, search_mode, best
            )
            has_split |= best.penalized_gain >= 0
    return has_split, n_unreliable


@inline
def _find_best_split(
    data: CartData,
    params: SplitterParams,
    stats: NodeStats,
    task: Record,
    entries: RecordArray,
    workspace: Workspace,
) -> tuple[int, int]:
    """Return the best index into `workspace.candidates`, and the number of features searched.

    Features are sampled `n_sampled_features` at a time until one has a valid split. A
    high-cardinality feature without a reliable category is replaced by another. The gain ratio
    needs one candidate per feature; the other criteria use only candidate 0.
    """
    n_features = len(workspace.features)
    n_searched = 0
    has_split = False
    batch_size = max(1, min(MAX_BATCH_COLUMNS, MAX_BATCH_LANES // get_slot_stride(stats)))
    is_sparse = data.row_stride == 0
    min_stamp = (
        index_node_rows(data, entries, params.n_sampled_features, workspace) if is_sparse else 0
    )
    n_unreliable = 0
    workspace.candidates[0].penalized_gain = -1.0
    while n_searched < n_features and (n_unreliable > 0 or not has_split):
        stop = min(n_features, n_searched + (n_unreliable or params.n_sampled_features))
        n_columns = _sample_columns(
            data, params.is_random, entries, workspace, task.seed, n_searched, stop
        )
        batch_start = 0
        if min_stamp:
            n_columns = _drop_all_zero_columns(workspace, n_columns, min_stamp)
        for index in range(n_searched, stop if params.use_gain_ratio else 0):
            workspace.candidates[index].penalized_gain = -1.0
        while batch_start < n_columns:
            batch_stop = min(batch_start + batch_size, n_columns)
            columns = workspace.sampled_columns[0, batch_start:batch_stop]
            if is_sparse:
                build_sparse_histograms(data, entries, columns, stats, workspace)
            else:
                build_histograms(data, entries, columns, stats, workspace)
            for slot in range(len(columns)):
                column = columns[slot]
                n_occupied = flush_histogram(slot, stats, workspace)
                if n_occupied < 2:
                    continue
                best = workspace.candidates[
                    workspace.sampled_columns[1, batch_start + slot] if params.use_gain_ratio else 0
                ]
                if data.bin_mapper.columns[column].first_category == NUMERIC:
                    find_numeric_split(
                        data, params, stats, task, workspace, column, n_occupied, best
                    )
                else:
                    find_categorical_split(
                        data, params, stats, task, workspace, column, n_occupied, best
                    )
                has_split |= best.penalized_gain >= 0
            batch_start += batch_size
        if len(data.category_codes.codes):
            search_mode = np.int64(WITHOUT_DUPLICATES)
            has_category_split, n_unreliable = _search_high_cardinality_features(
                data, params, stats, task, entries, workspace, (n_searched, stop), search_mode
            )
            has_split |= has_category_split
        n_searched = stop
    last_search_mode = ALL_ROWS if data.n_classes else TARGET_SIGNS
    for fallback_mode in range(ALL_ROWS, last_search_mode + 1):
        if has_split or len(data.category_codes.codes) == 0:
            break
        has_split, _ = _search_high_cardinality_features(
            data, params, stats, task, entries, workspace, (np.int64(0), n_searched), fallback_mode
        )
    # Undo the shuffle, so that the features sampled for a node depend only on its seed.
    for index in range(n_searched - 1, -1, -1):
        swap_index = get_item(workspace.swap_indices, index)
        feature = get_item(workspace.features, index)
        set_item(workspace.features, index, get_item(workspace.features, swap_index))
        set_item(workspace.features, swap_index, feature)
    best_index = (
        _select_by_gain_ratio(workspace.candidates[:n_searched], stats.weight)
        if params.use_gain_ratio
        else 0
    )
    return best_index, n_searched


@inline
def _is_left_bin(rule: tuple[int, int, Int64Array], is_numeric: bool, bin_index: int) -> int:
    """Return 1 if `bin_index` goes to the left child, and otherwise 0."""
    first_left_bin, last_left_bin, left_bitset = rule
    if is_numeric:  # one unsigned comparison tests both ends of the range
        offset = np.uint64(bin_index - first_left_bin)
        return int(offset <= np.uint64(last_left_bin - first_left_bin))
    return left_bitset[bin_index >> 6] >> (bin_index & 63) & 1


@inline
def _partition_entries(
    data: CartData,
    stats: NodeStats,
    buffers: EntryBuffers,
    workspace: Workspace,
    start: int,
    stop: int,
    split: Record,
) -> int:
    """Stably partition `buffers.entries[start:stop]`. Return the size of the left child."""
    entries = buffers.entries[start:stop]
    scratch = buffers.scratch[start:stop]
    is_numeric = data.bin_mapper.columns[split.column].first_category == NUMERIC
    bins = data.column_major[split.column]
    stride = 1
    if len(entries) <= MAX_CACHED_ROWS:
        bins = data.row_major[split.column :]
        stride = data.row_stride
    goes_left = buffers.goes_left[start:]
    n_left = 0
    rule = (1 - split.missing_left, split.last_left_bin, split.left_bitset)
    if _is_high_cardinality(data, data.bin_mapper.columns[split.column].feature):
        route_high_cardinality_entries(data, stats, entries, workspace, split, goes_left)
    elif data.row_stride == 0:
        read_sparse_column(data, entries, split.column, workspace, goes_left)
        for index in range(len(entries)):
            bin_index = np.int64(get_item(goes_left, index))
            set_item(goes_left, index, _is_left_bin(rule, is_numeric, bin_index))
    else:
        for index in range(len(entries)):
            bin_index = np.int64(get_item(bins, np.int64(entries[index].row) * stride))
            set_item(goes_left, index, _is_left_bin(rule, is_numeric, bin_index))
    # Branch-free: write each entry to both children, and advance only one of them.
    for index in range(len(entries)):
        is_left = int(get_item(goes_left, index))
        copy_record(scratch[np.uint64(index - n_left)], entries[index])
        copy_record(entries[np.uint64(n_left)], entries[index])
        n_left += is_left
    for index in range(len(entries) - n_left):
        copy_record(entries[np.uint64(n_left + index)], scratch[index])
    return n_left


@inline
def _find_split_ranks(
    data: CartData, feature: int, entries: RecordArray, n_left: int, split: Record
) -> tuple[int, int]:
    """Return the maximum rank in the left child and the minimum rank in the right child."""
    column_start = data.bin_mapper.first_column[feature]
    column_stop = data.bin_mapper.first_column[feature + 1]
    if column_stop == column_start + 1:
        return split.last_left_bin - 1, split.first_right_bin - 1
    column_range = (column_start, column_stop)
    left = _find_rank_bounds(data.row_major, data.row_stride, column_range, entries[:n_left])
    right = _find_rank_bounds(data.row_major, data.row_stride, column_range, entries[n_left:])
    return left[1], right[0]


@inline
def _store_split(
    data: CartData, nodes: NodeBuffers, node: int, entries: RecordArray, n_left: int, split: Record
) -> None:
    """Write `split` to `nodes`, with a numeric threshold in the units of the feature."""
    column_info = data.bin_mapper.columns[split.column]
    tables = data.bin_mapper.search_tables
    missing_left = split.missing_left
    nodes.feature[node] = column_info.feature
    nodes.missing_left[node] = missing_left
    if column_info.first_category != NUMERIC:
        # The categories of a high-cardinality split are read from its left child's entries later.
        has_bitset = not _is_high_cardinality(data, column_info.feature)
        for word in range(4):
            nodes.left_bitset[node, word] = split.left_bitset[word] if has_bitset else 0
    elif split.first_right_bin == 0:  # only missing values go right
        nodes.threshold[node] = np.inf
    else:
        low, high = _find_split_ranks(data, column_info.feature, entries, n_left, split)
        first_column = data.bin_mapper.first_column[column_info.feature]
        value = split.random_threshold
        if value != value:  # NaN: use the midpoint of the empty range between the children
            value = (
                get_threshold(tables, first_column, low) / 2
                + get_threshold(tables, first_column, high - 1) / 2
            )
        rank = find_nearest_threshold(tables, first_column, low, high - 1, value)
        nodes.threshold[node] = get_threshold(tables, first_column, rank)
        nodes.split_ranks[node, 0] = low
        nodes.split_ranks[node, 1] = high


@inline
def _push_children(
    tasks: RecordArray, index: int, left_node: int, n_left: int, monotonic_cst: int, split: Record
) -> None:
    """Replace `tasks[index]` by the tasks of its children, with the smaller child on top."""
    copy_record(tasks[index + 1], tasks[index])
    is_left_smaller = 2 * n_left <= tasks[index].stop - tasks[index].start
    left = tasks[index + is_left_smaller]
    right = tasks[index + 1 - is_left_smaller]
    left.node = left_node
    right.node = left_node + 1
    left.stop = right.start = left.start + n_left
    left.depth = right.depth = left.depth + 1
    parent_seed = left.seed
    left.seed = int(draw_uniform(parent_seed, 2**40) * 2**53)
    right.seed = int(draw_uniform(parent_seed, 2**41) * 2**53)
    midpoint = split.left_mean / 2 + split.right_mean / 2
    if monotonic_cst > 0:
        left.upper_bound = right.lower_bound = midpoint
    elif monotonic_cst < 0:
        left.lower_bound = right.upper_bound = midpoint


@kernel
def build_nodes(
    data: CartData,
    params: SplitterParams,
    buffers: EntryBuffers,
    workspace: Workspace,
    nodes: NodeBuffers,
    n_tasks: int,
    next_node: int,
    work_budget: int,
) -> tuple[int, int]:
    """Process the stack `workspace.tasks[:n_tasks]` until it is empty or `work_budget` is spent.

    `work_budget` counts row visits; with 0, exactly one task is processed. New nodes get indices
    from `next_node` on. Return the updated `n_tasks` and `next_node`.
    """
    while n_tasks and work_budget >= 0:
        n_tasks -= 1
        task = workspace.tasks[n_tasks]
        node = np.uint64(task.node)
        entries = buffers.entries[task.start : task.stop]
        stats = compute_node_stats(data, params.criterion, entries, workspace)
        nodes.feature[node] = nodes.left[node] = -1
        nodes.threshold[node] = np.nan
        nodes.missing_left[node] = False
        nodes.gain[node] = 0.0
        nodes.value[node] = min(max(stats.value, task.lower_bound), task.upper_bound)
        nodes.count[node] = len(entries)
        nodes.weight[node] = stats.weight
        nodes.first_entry[node] = task.start
        nodes.impurity[node] = stats.impurity
        work_budget -= len(entries)
        if (
            stats.is_pure
            or len(entries) < params.min_samples_split
            or task.depth >= params.max_depth
        ):
            continue
        best_index, n_searched = _find_best_split(data, params, stats, task, entries, workspace)
        work_budget -= n_searched * (len(entries) + COLUMN_SEARCH_COST * stats.width)
        split = workspace.candidates[best_index]
        gain = split.gain * stats.gain_scale
        if split.penalized_gain < 0 or gain * GAIN_TOLERANCE < params.min_gain:
            continue
        n_left = _partition_entries(data, stats, buffers, workspace, task.start, task.stop, split)
        _store_split(data, nodes, task.node, entries, n_left, split)
        nodes.left[node] = next_node
        nodes.gain[node] = gain
        monotonic_cst = data.monotonic_cst[nodes.feature[node]]
        _push_children(workspace.tasks, n_tasks, next_node, n_left, monotonic_cst, split)
        n_tasks += 2
        next_node += 2
    return n_tasks, next_node
