"""Compute the node values of a grown tree, and add the leaf values to the raw predictions."""

import math

import numpy as np

from fasttrees.kernels.boosting.histogram import COUNT, GRADIENT, HESSIAN
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.boosting.partition import (
    LENGTH,
    START,
    DataPartition,
    list_in_bag_rows,
    write_leaf_indices,
)
from fasttrees.kernels.boosting.split_node import choose_worker_count
from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.simd import (
    convert,
    count_bits,
    count_trailing_zeros,
    full,
    get_item,
    get_lane,
    load,
    set_item,
    store,
    unpack_mask,
    where,
)
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, RecordArray

SUM_WIDTH = 4  # the GRADIENT, HESSIAN and COUNT of a leaf, padded to a vector
OUT_OF_BAG_LEAF = 255  # a dummy leaf index that collects the rows that are not in-bag


def allocate_leaf_sums(partition: DataPartition) -> Float64Array:
    """Return an uninitialized array of shape (n_blocks, at least 256 leaves, SUM_WIDTH)."""
    n_blocks, max_leaves, _ = partition.spans.shape
    return np.empty((n_blocks, max(max_leaves, OUT_OF_BAG_LEAF + 1), SUM_WIDTH))


@inline
def _compute_newton_step(gradient: float, hessian: float, params: GrowerParams) -> float:
    gradient -= min(max(gradient, -params.l1), params.l1)
    step = -gradient / max(max(hessian, 1e-300) + params.l2, params.min_sum_hessians)
    return min(max(step, -params.max_delta_step), params.max_delta_step)


@inline
def _add_row_to_leaf(sums: Float64Array, leaf: int, grad_hess: Float32Array, row: int) -> None:
    addend = convert(load(grad_hess, 2 * row, 2), np.float64)
    store(sums, SUM_WIDTH * leaf, load(sums, SUM_WIDTH * leaf, 2) + addend)


@parallel
def _sum_block_gradients(
    worker: int,
    block: int,
    n_leaves: int,
    partition: DataPartition,
    grad_hess: Float32Array,
    leaf_sums: Float64Array,
) -> None:
    sums = leaf_sums[block]
    first_word = block * partition.words_per_block
    masks = partition.masks[block]
    words = partition.words[block]
    for leaf in range(n_leaves):
        store(sums, SUM_WIDTH * leaf, full(0, np.float64, SUM_WIDTH))
        start = partition.spans[block, leaf, START]
        n_leaf_rows = 0
        for entry in range(start, start + partition.spans[block, leaf, LENGTH]):
            mask = get_item(masks, entry)
            word = first_word + get_item(words, entry)
            n_leaf_rows += count_bits(mask & get_item(partition.in_bag, word))
        sums[leaf, COUNT] = n_leaf_rows

    if n_leaves > OUT_OF_BAG_LEAF:  # leaf indices do not fit in a byte, so go leaf by leaf
        for leaf in range(n_leaves):
            for index in range(list_in_bag_rows(partition, worker, block, np.int32(leaf))):
                row = get_item(partition.row_indices[worker], index)
                _add_row_to_leaf(sums, leaf, grad_hess, row)
        return

    leaf_indices = partition.leaf_indices[worker]
    n_rows = write_leaf_indices(partition, worker, block, n_leaves)
    for offset in range(0, n_rows, ROWS_PER_WORD):
        is_in_bag = unpack_mask(partition.in_bag[first_word + (offset >> 6)], ROWS_PER_WORD)
        word_leaves = load(leaf_indices, offset, ROWS_PER_WORD)
        store(leaf_indices, offset, where(is_in_bag, word_leaves, OUT_OF_BAG_LEAF))
    block_grad_hess = grad_hess[2 * first_word * ROWS_PER_WORD :]
    for offset in range(0, n_rows, 8):
        leaves = load(leaf_indices, offset, 8)
        for lane in range(8):
            _add_row_to_leaf(sums, np.int64(get_lane(leaves, lane)), block_grad_hess, offset + lane)


@kernel
def sum_leaf_gradients(
    threads: ThreadContext,
    n_leaves: int,
    partition: DataPartition,
    grad_hess: Float32Array,
    leaf_sums: Float64Array,
) -> None:
    """Write the float64 sums over the in-bag rows to `leaf_sums[block, leaf]`."""
    n_blocks = len(leaf_sums)
    n_workers = choose_worker_count(threads, len(grad_hess), n_blocks)
    arguments = (n_leaves, partition, grad_hess, leaf_sums)
    _sum_block_gradients(threads.driver_address, n_workers, n_blocks, arguments)


@kernel
def refit_node_values(nodes: RecordArray, leaf_sums: Float64Array, params: GrowerParams) -> None:
    """Set the count, weight and Newton step of each node from `leaf_sums`, which is modified."""
    n_blocks = len(leaf_sums)
    totals = leaf_sums[0]
    # Children precede their parent, which then overwrites the entry of its larger child in totals.
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        sums = full(0, np.float64, SUM_WIDTH)
        for block in range(n_blocks * (node.left == 0)):  # leaves only
            sums = sums + load(leaf_sums[block], SUM_WIDTH * node.leaf, SUM_WIDTH)
        for child in range(node.left, node.left + 2 * (node.left > 0)):  # internal nodes only
            sums = sums + load(totals, SUM_WIDTH * nodes[child].leaf, SUM_WIDTH)
        store(totals, SUM_WIDTH * node.leaf, sums)
        node.weight = node.count = int(get_lane(sums, COUNT))
        node.value = _compute_newton_step(get_lane(sums, GRADIENT), get_lane(sums, HESSIAN), params)


@parallel
def _add_block_leaf_values(
    worker: int,
    block: int,
    n_leaves: int,
    leaf_values: Float64Array,
    partition: DataPartition,
    raw: Float64Array,
) -> None:
    first_row = block * partition.words_per_block * ROWS_PER_WORD
    leaf_indices = partition.leaf_indices[worker]
    if n_leaves <= 256:  # sequential access to raw is three times as fast as going leaf by leaf
        for offset in range(write_leaf_indices(partition, worker, block, n_leaves)):
            row = first_row + offset
            previous = get_item(raw, row)
            set_item(raw, row, previous + get_item(leaf_values, get_item(leaf_indices, offset)))
        return
    for leaf in range(n_leaves):
        start = partition.spans[block, leaf, START]
        for entry in range(start, start + partition.spans[block, leaf, LENGTH]):
            mask = partition.masks[block, entry]
            while mask:
                word_start = first_row + partition.words[block, entry] * ROWS_PER_WORD
                raw[word_start + count_trailing_zeros(mask)] += leaf_values[leaf]
                mask &= mask - 1


@kernel
def add_leaf_values(
    threads: ThreadContext, leaf_values: Float64Array, partition: DataPartition, raw: Float64Array
) -> None:
    """Add the value of its leaf to `raw` for all rows, including out-of-bag and validation rows."""
    n_blocks = len(partition.spans)
    arguments = (len(leaf_values), leaf_values, partition, raw)
    n_workers = choose_worker_count(threads, 2 * len(raw), n_blocks)
    _add_block_leaf_values(threads.driver_address, n_workers, n_blocks, arguments)


@kernel
def finalize_node_values(
    nodes: RecordArray,
    splits: RecordArray,
    columns: RecordArray,
    monotonic_cst: Int64Array,
    params: GrowerParams,
    is_refitted: bool,
    leaf_values: Float64Array,
) -> None:
    """Apply monotonic bounds and shrinkage to every node's value, and fill `leaf_values`.

    Unless `is_refitted`, the values are first computed from the nodes' fixed-point sums.
    """
    for index in range(len(nodes) * (not is_refitted)):
        node = nodes[index]
        hessian = max(node.hessian, 1) / node.hessian_scale
        node.value = _compute_newton_step(node.gradient / node.gradient_scale, hessian, params)
    nodes[0].lower_bound = -math.inf
    nodes[0].upper_bound = math.inf
    for index in range(len(nodes)):
        node = nodes[index]
        node.value = params.shrinkage * min(max(node.value, node.lower_bound), node.upper_bound)
        leaf_values[node.leaf] = node.value  # overwritten later if the node has children
        if node.left == 0:
            continue
        low_child = nodes[node.left]
        high_child = nodes[node.left + 1]
        low_child.lower_bound = high_child.lower_bound = node.lower_bound
        low_child.upper_bound = high_child.upper_bound = node.upper_bound
        # A threshold at the last bin only separates missing values, which are unordered.
        column = node.column
        if monotonic_cst[column] and splits[index].bin_threshold < columns[column].n_bins - 1:
            if monotonic_cst[column] < 0:
                low_child, high_child = high_child, low_child
            midpoint = (low_child.value + high_child.value) / 2
            midpoint = min(max(midpoint, node.lower_bound), node.upper_bound)
            low_child.upper_bound = high_child.lower_bound = midpoint
