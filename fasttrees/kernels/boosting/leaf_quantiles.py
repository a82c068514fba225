"""Leaf values that are weighted quantiles of the residuals, for losses whose hessian is zero.

`residuals` has shape (n_rows, 2), with the columns VALUE and WEIGHT, and is grouped by leaf.
"""

import math

import numpy as np

from fasttrees.kernels.boosting.histogram import COUNT
from fasttrees.kernels.boosting.partition import DataPartition, list_in_bag_rows
from fasttrees.kernels.boosting.split_node import choose_worker_count
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import get_item, get_lane, load, set_item, store
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel, subroutine
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, RecordArray

OFFSET = 3  # leaf_sums[block, leaf, OFFSET] is the index in residuals of the first such row
VALUE, WEIGHT = range(2)


@inline
def _partition_residuals(
    residuals: Float64Array, start: int, stop: int, pivot: float
) -> tuple[int, float]:
    """Move the values below `pivot` to the front, without branches. Return their end and weight."""
    end = start
    weight = 0.0
    for index in range(start, stop):
        entry = load(residuals, 2 * index, 2)
        store(residuals, 2 * index, load(residuals, 2 * end, 2))
        store(residuals, 2 * end, entry)
        is_below = get_lane(entry, VALUE) < pivot
        end += is_below
        weight += is_below * get_lane(entry, WEIGHT)
    return end, weight


@subroutine
def _select_weighted_quantile(residuals: Float64Array, quantile: float) -> float:
    """Return the `quantile` by quickselect; the midpoint if it falls exactly between two values."""
    target_weight = 0.0
    start = 0
    stop = len(residuals)
    next_value = math.inf  # the smallest known value after residuals[start:stop]
    for index in range(stop):
        target_weight += get_item(residuals, 2 * index + WEIGHT)
    target_weight *= quantile
    while True:
        pivot = residuals[start + int(draw_uniform(start, stop) * (stop - start)), VALUE]
        end, weight = _partition_residuals(residuals, start, stop, pivot)
        if end == start:  # the pivot is the minimum, so separate the values equal to it
            end, weight = _partition_residuals(
                residuals, start, stop, np.nextafter(pivot, math.inf)
            )
            if weight >= target_weight or not start < end < stop:
                for index in range(end, stop):
                    next_value = min(next_value, residuals[index, VALUE])
                if weight == target_weight and next_value < math.inf:
                    return (pivot + next_value) / 2
                return pivot
        if weight >= target_weight:
            stop = end
            next_value = pivot
        else:
            start = end
            target_weight -= weight


@parallel
def _gather_block_residuals(
    worker: int,
    block: int,
    n_leaves: int,
    partition: DataPartition,
    y: Float64Array,
    raw: Float64Array,
    weights: Float32Array,
    leaf_sums: Float64Array,
    residuals: Float64Array,
) -> None:
    rows = partition.row_indices[worker]
    for leaf in range(n_leaves):
        start = int(leaf_sums[block, leaf, OFFSET])
        for index in range(list_in_bag_rows(partition, worker, block, np.int32(leaf))):
            row = get_item(rows, index)
            offset = 2 * (start + index)
            set_item(residuals, offset + VALUE, get_item(y, row) - get_item(raw, row))
            set_item(residuals, offset + WEIGHT, get_item(weights, row) if len(weights) else 1.0)


@kernel
def gather_leaf_residuals(
    threads: ThreadContext,
    n_leaves: int,
    partition: DataPartition,
    y: Float64Array,
    raw: Float64Array,
    weights: Float32Array,
    leaf_sums: Float64Array,
    residuals: Float64Array,
) -> None:
    """Fill `residuals` for the in-bag rows. `leaf_sums` must hold the counts by block and leaf."""
    n_blocks = len(partition.spans)
    offset = 0.0
    for leaf in range(n_leaves):
        for block in range(n_blocks):
            leaf_sums[block, leaf, OFFSET] = offset
            offset += leaf_sums[block, leaf, COUNT]
    arguments = (n_leaves, partition, y, raw, weights, leaf_sums, residuals)
    n_workers = choose_worker_count(threads, 4 * len(y), n_blocks)
    _gather_block_residuals(threads.driver_address, n_workers, n_blocks, arguments)


@parallel
def _fit_leaf_quantile(
    worker: int,
    node_index: int,
    nodes: RecordArray,
    quantile: float,
    leaf_ends: Int64Array,
    residuals: Float64Array,
) -> None:
    node = nodes[node_index]
    if node.left == 0 and node.count > 0:
        end = leaf_ends[node.leaf]
        node.value = _select_weighted_quantile(residuals[end - node.count : end], quantile)


@kernel
def fit_leaf_quantiles(
    threads: ThreadContext,
    nodes: RecordArray,
    quantile: float,
    leaf_ends: Int64Array,
    residuals: Float64Array,
) -> None:
    """Set each leaf to the `quantile` of its residuals, which end at `leaf_ends[leaf]`.

    An internal node gets the weighted mean of its children.
    """
    n_workers = choose_worker_count(threads, 16 * len(residuals), len(leaf_ends))
    arguments = (nodes, quantile, leaf_ends, residuals)
    _fit_leaf_quantile(threads.driver_address, n_workers, len(nodes), arguments)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left = nodes[node.left]
            right = nodes[node.left + 1]
            node.value = (left.value * left.weight + right.value * right.weight) / node.weight
