"""Node weights, and the default direction of splits that saw no missing value in training."""

from fasttrees.kernels.binning.layout import NUMERIC
from fasttrees.kernels.binning.sparse import ColumnMajorBins, densify_column
from fasttrees.kernels.boosting.nodes import GrowingTree
from fasttrees.kernels.boosting.partition import (
    DataPartition,
    list_in_bag_rows,
    partition_leaf,
    reset_block,
)
from fasttrees.kernels.boosting.split_node import choose_worker_count
from fasttrees.kernels.boosting.splitting import write_bin_ranges
from fasttrees.kernels.common.simd import get_item
from fasttrees.kernels.runtime import ThreadContext, kernel, parallel
from fasttrees.utils.typing import Float32Array, Int64Array, RecordArray, UInt8Array

WEIGHT_SCALE = 2.0**32  # fixed-point units per unit of weight; 2**31 rows fit in an int64


@parallel
def _sum_block_weights(
    worker: int,
    block: int,
    nodes: RecordArray,
    partition: DataPartition,
    weights: Float32Array,
    weight_sums: Int64Array,
) -> None:
    rows = partition.row_indices[worker]
    for node_index in range(len(nodes)):
        if nodes[node_index].left == 0:
            high = low = 0
            for index in range(list_in_bag_rows(partition, worker, block, nodes[node_index].leaf)):
                scaled = get_item(weights, get_item(rows, index)) * WEIGHT_SCALE
                high += int(scaled)
                low += int((scaled - int(scaled)) * WEIGHT_SCALE)
            weight_sums[worker, node_index, 0] += high
            weight_sums[worker, node_index, 1] += low


@kernel
def sum_leaf_weights(
    threads: ThreadContext,
    nodes: RecordArray,
    partition: DataPartition,
    weights: Float32Array,
    weight_sums: Int64Array,
) -> None:
    """Add the `weights`, each at most 1, of every leaf's in-bag rows to `weight_sums`.

    `weight_sums` starts as zeros of shape (n_workers, n_nodes, 2). Integer sums do not depend on
    the order of the rows, and a high and a low word keep the precision of very small weights.
    """
    n_blocks = len(partition.spans)
    n_workers = choose_worker_count(threads, 2 * len(weights), n_blocks)
    arguments = (nodes, partition, weights, weight_sums)
    _sum_block_weights(threads.driver_address, n_workers, n_blocks, arguments)


@kernel
def set_node_weights(nodes: RecordArray, weight_sums: Int64Array) -> None:
    """Set the weight of every node from the `weight_sums` of the leaves."""
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        left = node.left
        high = low = 0
        for worker in range(len(weight_sums)):
            high += weight_sums[worker, index, 0]
            low += weight_sums[worker, index, 1]
        node.weight = (high + low / WEIGHT_SCALE) / WEIGHT_SCALE
        if left:
            node.weight = nodes[left].weight + nodes[left + 1].weight


@kernel
def set_default_directions(
    nodes: RecordArray, splits: RecordArray, column_has_missing: UInt8Array
) -> bool:
    """Send missing values to the child of larger weight wherever no in-bag row was missing.

    Return whether a direction changed on a column flagged in `column_has_missing`, in which case
    the rows must be repartitioned.
    """
    needs_repartition = False
    for index in range(len(nodes)):
        node = nodes[index]
        left = node.left
        if left and not node.has_missing:
            missing_left = nodes[left].weight > nodes[left + 1].weight
            needs_repartition |= (
                missing_left != splits[index].missing_left and column_has_missing[node.column] > 0
            )
            splits[index].missing_left = missing_left
    return needs_repartition


@parallel
def _repartition_block(
    worker: int,
    block: int,
    tree: GrowingTree,
    n_nodes: int,
    column_major: ColumnMajorBins,
    columns: RecordArray,
    partition: DataPartition,
    scratch: UInt8Array,
) -> None:
    reset_block(partition, block)
    for left in range(1, n_nodes, 2):
        parent = tree.nodes[left].parent
        node = tree.nodes[parent]
        is_left_moved = tree.nodes[left].leaf != node.leaf
        is_numeric = columns[node.column].first_category == NUMERIC
        n_bytes = write_bin_ranges(tree.splits[parent], is_numeric, is_left_moved, scratch[worker])
        bin_ranges = scratch[worker, :n_bytes]
        new_leaf = tree.nodes[left if is_left_moved else left + 1].leaf
        n_words = partition.words_per_block
        dense_index = densify_column(column_major, node.column, block * n_words, n_words)
        bins = column_major.dense[dense_index]
        partition_leaf(partition, worker, block, node.leaf, new_leaf, bins, bin_ranges)


@kernel
def repartition_rows(
    threads: ThreadContext,
    tree: GrowingTree,
    n_nodes: int,
    column_major: ColumnMajorBins,
    columns: RecordArray,
    partition: DataPartition,
    scratch: UInt8Array,
) -> None:
    """Rebuild `partition` from the splits of `tree`. `scratch` has shape (n_workers, 256)."""
    arguments = (tree, n_nodes, column_major, columns, partition, scratch)
    n_blocks = len(partition.spans)
    _repartition_block(
        threads.driver_address, min(threads.n_threads, n_blocks), n_blocks, arguments
    )
