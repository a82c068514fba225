"""Grow one tree leaf-wise: always split the leaf with the highest gain."""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.binning.layout import NUMERIC, BinMapper
from fasttrees.kernels.binning.row_major import RowMajorBins
from fasttrees.kernels.binning.sparse import ColumnMajorBins
from fasttrees.kernels.boosting.histogram import (
    COUNT,
    compute_fixed_point_scales,
    get_cumulative_sums,
)
from fasttrees.kernels.boosting.interaction_constraints import is_feature_allowed
from fasttrees.kernels.boosting.nodes import (
    NONE,
    GrowerParams,
    GrowingTree,
    is_left_child_smaller,
    update_queue,
)
from fasttrees.kernels.boosting.partition import LENGTH, START, DataPartition, reset_block
from fasttrees.kernels.boosting.split_node import (
    REQUEST_NODE_STATS,
    GrowerWorkspace,
    SplitTask,
    choose_worker_count,
    run_split_task,
)
from fasttrees.kernels.boosting.splitting import center_bin_threshold, write_bin_ranges
from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import (
    copy_record,
    count_bits,
    deinterleave,
    full,
    load,
    maximum,
    reduce_max,
    unpack_mask,
    where,
)
from fasttrees.kernels.runtime import (
    ThreadContext,
    call_function_pointer,
    inline,
    kernel,
    parallel,
    subroutine,
)
from fasttrees.utils.typing import Float32Array, Float64Array, Record, UInt8Array

# Accumulator updates per call of grow_leaf_wise: about 0.1 s, after which Python can handle Ctrl-C.
WORK_BUDGET = 200_000_000
# A node whose mean hessian is below this many fixed-point units is rescaled and summed again.
MIN_HESSIAN_UNITS = 64
# A node is not split if sum_hessians + abs(sum_gradients) is at most this fraction of
# min_sum_hessians, because its rows are already fitted.
MIN_GRADIENT_FRACTION = 0.02
MAX_ABS_GRADIENT, MAX_ABS_HESSIAN, ROW_COUNT = range(3)  # columns of GrowerState.node_stats


class GrowerState(NamedTuple):
    """The binned matrix and all buffers needed to grow trees on it."""

    column_major: ColumnMajorBins
    bin_mapper: BinMapper
    row_major: RowMajorBins
    partition: DataPartition
    workspace: GrowerWorkspace
    tree: GrowingTree
    node_stats: Float64Array  # (n_workers, one cache line) partial results of compute_node_stats
    interaction_groups: UInt8Array  # (n_groups, n_features) membership; empty if unconstrained


@parallel
def _accumulate_block_stats(
    worker: int,
    block: int,
    leaf: int,
    is_root: bool,
    partition: DataPartition,
    grad_hess: Float32Array,
    node_stats: Float64Array,
) -> None:
    if is_root:
        reset_block(partition, block)
    start = partition.spans[block, leaf, START]
    n_rows = 0
    max_gradients = max_hessians = full(0.0, np.float32, 16)
    for entry in range(start, start + partition.spans[block, leaf, LENGTH]):
        word = block * partition.words_per_block + partition.words[block, entry]
        mask = partition.masks[block, entry] & partition.in_bag[word]
        n_rows += count_bits(mask)
        for bit in range(0, ROWS_PER_WORD, 16):
            interleaved = load(grad_hess, 2 * (word * ROWS_PER_WORD + bit), 32)
            magnitudes = maximum(interleaved, 0 - interleaved)
            is_in_node = unpack_mask(mask >> bit, 16)
            max_gradients = maximum(
                max_gradients, where(is_in_node, deinterleave(magnitudes, 0), 0)
            )
            max_hessians = maximum(max_hessians, where(is_in_node, deinterleave(magnitudes, 1), 0))
    node_stats[worker, MAX_ABS_GRADIENT] = max(
        node_stats[worker, MAX_ABS_GRADIENT], reduce_max(max_gradients)
    )
    node_stats[worker, MAX_ABS_HESSIAN] = max(
        node_stats[worker, MAX_ABS_HESSIAN], reduce_max(max_hessians)
    )
    node_stats[worker, ROW_COUNT] += n_rows


@inline
def compute_node_stats(
    threads: ThreadContext,
    partition: DataPartition,
    node_stats: Float64Array,
    node: Record,
    grad_hess: Float32Array,
) -> tuple[float, float, float]:
    """Return the maximum absolute gradient and hessian and the count of the in-bag rows of `node`.

    Unlike float sums, maxima do not depend on the order of the rows. For the root, this also
    resets `partition`.
    """
    is_root = node.depth == 0
    n_blocks = len(partition.spans)
    cost = 16 * len(partition.in_bag) if is_root else node.count
    n_workers = choose_worker_count(threads, cost, n_blocks)
    arguments = (np.int64(node.leaf), is_root, partition, grad_hess, node_stats)
    _accumulate_block_stats(threads.driver_address, n_workers, n_blocks, arguments)
    max_gradient = max_hessian = n_rows = 0.0
    for worker in range(n_workers):
        stats = node_stats[worker]
        max_gradient = max(max_gradient, stats[MAX_ABS_GRADIENT])
        max_hessian = max(max_hessian, stats[MAX_ABS_HESSIAN])
        n_rows += stats[ROW_COUNT]
        stats[MAX_ABS_GRADIENT] = stats[MAX_ABS_HESSIAN] = stats[ROW_COUNT] = 0.0
    return max_gradient, max_hessian, n_rows


@inline
def _assign_histogram_slot(
    tree: GrowingTree, workspace: GrowerWorkspace, node_index: int, pinned_node: int
) -> None:
    """Assign a free slot to `node_index`, or evict the lowest-gain leaf except `pinned_node`."""
    owners = workspace.slot_owners
    slot = 0
    min_gain = np.inf
    for candidate in range(len(owners)):
        owner = owners[candidate]
        if owner == NONE:
            slot = candidate
            break
        if owner != pinned_node and tree.nodes[owner].gain < min_gain:
            slot = candidate
            min_gain = tree.nodes[owner].gain
    if owners[slot] != NONE:
        tree.nodes[owners[slot]].slot = NONE
    owners[slot] = node_index
    tree.nodes[node_index].slot = slot


@inline
def _can_split(node: Record, params: GrowerParams) -> bool:
    has_enough_rows = node.count >= 2 * params.min_samples_leaf
    magnitude = node.hessian / node.hessian_scale + abs(node.gradient) / node.gradient_scale
    return bool(
        node.depth < params.max_depth
        and has_enough_rows
        and magnitude > MIN_GRADIENT_FRACTION * params.min_sum_hessians
    )


@inline
def _sample_features(is_sampled: UInt8Array, n_to_sample: int, node_index: int, seed: int) -> None:
    """Flag `n_to_sample` features by selection sampling. If that is all of them, do nothing."""
    n_features = len(is_sampled)
    for feature in range(n_features if n_to_sample < n_features else 0):
        rank = draw_uniform(seed, node_index * n_features + feature) * (n_features - feature)
        is_sampled[feature] = rank < n_to_sample
        n_to_sample -= rank < n_to_sample


@subroutine
def _select_best_split(
    tree: GrowingTree,
    bin_mapper: BinMapper,
    workspace: GrowerWorkspace,
    interaction_groups: UInt8Array,
    params: GrowerParams,
    node_index: int,
    side: int,
) -> None:
    """Enqueue `node_index` with the best of `candidates[side]`. The first column wins a tie."""
    node = tree.nodes[node_index]
    candidates = workspace.candidates[side]
    columns = bin_mapper.columns
    best_column = NONE
    best_gain = 0.0
    for column in range(len(candidates)):
        feature = columns[column].feature
        if candidates[column].gain > best_gain and is_feature_allowed(
            tree.nodes, columns, interaction_groups, params.max_path_features, node_index, feature
        ):
            best_column = column
            best_gain = candidates[column].gain
    if best_column == NONE:
        return
    # Remove the noise, and convert from fixed-point units.
    gain = best_gain / candidates[best_column].gain_noise
    gain = gain * node.hessian_scale / node.gradient_scale / node.gradient_scale
    if not gain > params.min_gain:
        return

    node.gain = gain
    node.column = best_column
    copy_record(tree.splits[node_index], candidates[best_column])
    split = tree.splits[node_index]
    column_info = columns[best_column]
    histogram = workspace.histogram_pool[node.slot]
    start = workspace.histogram_offsets[best_column]
    node.has_missing = histogram[COUNT, start] > 0
    if not node.has_missing:
        split.missing_left = 2 * split.count > node.count
    if column_info.first_category == NUMERIC:
        search_tables = bin_mapper.search_tables
        split.bin_threshold = center_bin_threshold(
            histogram, start, column_info.n_bins, search_tables, best_column, split.bin_threshold
        )
    update_queue(tree, node_index, np.bool_(True))


@inline
def add_children(tree: GrowingTree, parent: int, left: int) -> tuple[int, int]:
    """Create nodes `left` and `left + 1` under `parent`. Return the smaller and the larger."""
    node = tree.nodes[parent]
    split = tree.splits[parent]
    update_queue(tree, parent, np.bool_(False))
    for index in range(left, left + 2):
        tree.nodes[index] = node
        child = tree.nodes[index]
        child_depth = node.depth + 1
        child.parent = parent
        child.depth = child_depth
        child.gain = 0.0
        child.gradient = split.gradient if index == left else node.gradient - split.gradient
        child.hessian = split.hessian if index == left else node.hessian - split.hessian
        child.count = split.count if index == left else node.count - split.count
    node.left = left
    smaller, larger = (left, left + 1) if is_left_child_smaller(tree, parent) else (left + 1, left)
    tree.nodes[smaller].leaf = (left + 1) // 2
    tree.nodes[smaller].slot = NONE
    return smaller, larger


@inline
def _prepare_split_task(
    state: GrowerState, params: GrowerParams, parent: int, left: int, is_last_split: bool, seed: int
) -> SplitTask:
    """Create the children of `parent`, assign their histogram slots, and return their task."""
    tree = state.tree
    workspace = state.workspace
    smaller, larger = add_children(tree, parent, left)
    parent_slot = tree.nodes[parent].slot
    column = tree.nodes[parent].column
    can_subtract = parent_slot != NONE and not is_last_split
    search_smaller = can_subtract and _can_split(tree.nodes[smaller], params)
    search_larger = can_subtract and _can_split(tree.nodes[larger], params)
    if parent_slot != NONE:
        workspace.slot_owners[parent_slot] = larger
    if search_smaller or search_larger:
        _assign_histogram_slot(tree, workspace, smaller, larger)
    is_numeric = state.bin_mapper.columns[column].first_category == NUMERIC
    split = tree.splits[parent]
    n_range_bytes = write_bin_ranges(split, is_numeric, smaller == left, workspace.bin_ranges)
    return SplitTask(
        node=smaller,
        sibling=larger,
        column=column,
        n_range_bytes=n_range_bytes,
        search_node=search_smaller,
        search_sibling=search_larger,
        seed=seed,
    )


@kernel
def grow_leaf_wise(
    threads: ThreadContext,
    state: GrowerState,
    params: GrowerParams,
    grad_hess: Float32Array,
    seed: int,
    n_nodes: int,
) -> tuple[int, bool]:
    """Continue growing `state.tree` from `n_nodes` nodes, or start a new tree if `n_nodes` is 0.

    Return the node count and whether the tree is complete. An incomplete tree has used up
    WORK_BUDGET, and the caller resumes it with the returned count.
    """
    column_major, bin_mapper, row_major, partition, workspace, tree, node_stats, groups = state
    nodes = tree.nodes
    work_done = 0
    # Nodes from next_unchecked onwards are new. Each is checked for whether its histogram must be
    # built from its rows: it is the root, it needs new scales, or its parent's was evicted.
    next_unchecked = n_nodes
    parent_had_histogram = False
    if n_nodes == 0:
        for position in range(len(tree.queue)):
            tree.queue[position] = NONE
        for slot in range(len(workspace.slot_owners)):
            workspace.slot_owners[slot] = NONE
        root = nodes[0]
        n_nodes = 1
        root.left = root.depth = root.leaf = 0
        root.slot = NONE

    while True:
        is_full = n_nodes == len(nodes)
        if next_unchecked < n_nodes:
            index = next_unchecked
            node = nodes[index]
            next_unchecked += 1
            needs_scales = index == 0 or node.hessian < MIN_HESSIAN_UNITS * node.count
            if not needs_scales and (
                parent_had_histogram or is_full or not _can_split(node, params)
            ):
                continue
            update_queue(tree, index, np.bool_(False))
            node.gain = 0.0
            if needs_scales:
                if workspace.histogram_callback:
                    call_function_pointer(workspace.histogram_callback, REQUEST_NODE_STATS, index)
                max_gradient, max_hessian, n_rows = compute_node_stats(
                    threads, partition, node_stats, node, grad_hess
                )
                node.count = int(n_rows)
                scales = compute_fixed_point_scales(node.count, max_gradient, max_hessian)
                node.gradient_scale, node.hessian_scale = scales
            if node.slot == NONE:
                _assign_histogram_slot(tree, workspace, index, index)
            task = SplitTask(
                node=index,
                sibling=NONE,
                column=NONE,
                n_range_bytes=0,
                search_node=node.count > 0,
                search_sibling=False,
                seed=seed,
            )
        else:
            parent = tree.queue[1]
            if is_full or parent == NONE or work_done > WORK_BUDGET:
                return n_nodes, is_full or parent == NONE
            parent_had_histogram = nodes[parent].slot != NONE
            is_last_split = n_nodes + 2 == len(nodes)
            task = _prepare_split_task(state, params, parent, n_nodes, is_last_split, seed)
            n_nodes += 2

        for side in range(1 + task.search_sibling):
            index = task.sibling if side else task.node
            is_sampled = workspace.is_feature_sampled[side]
            _sample_features(is_sampled, params.n_sampled_features, index, seed)
        work_done += run_split_task(
            threads,
            task,
            nodes,
            column_major,
            bin_mapper,
            row_major,
            partition,
            grad_hess,
            workspace,
            params,
        )
        node = nodes[task.node]
        if task.sibling == NONE:
            # The last cumulative sum of the first column is the node's total.
            histogram = workspace.histogram_pool[node.slot]
            last_bin = workspace.histogram_offsets[1] - 1
            node.gradient, node.hessian, _ = get_cumulative_sums(histogram, last_bin)
        for side in range(2):
            index = task.sibling if side else task.node
            if task.search_sibling if side else (task.search_node and _can_split(node, params)):
                _select_best_split(tree, bin_mapper, workspace, groups, params, index, side)
