"""The parallel step for one node: partition its rows, build its histogram and search each column.

A narrow matrix is divided by rows: each worker fills its private accumulators, and a second launch
reduces them column by column. A wide matrix is divided by tiles, so that accumulators are flushed
while they are still in the cache.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.binning.layout import NUMERIC, BinMapper
from fasttrees.kernels.binning.row_major import RowMajorBins, compute_histogram_offsets
from fasttrees.kernels.binning.sparse import ColumnMajorBins, densify_column
from fasttrees.kernels.boosting.histogram import (
    COUNT,
    MAX_ROWS_PER_FLUSH,
    TOTAL_OFFSET,
    accumulate_sparse_rows,
    accumulate_tile,
    flush_histogram,
    restore_zero_bin,
    subtract_histogram,
)
from fasttrees.kernels.boosting.nodes import NONE, GrowerParams, make_split_params
from fasttrees.kernels.boosting.partition import DataPartition, list_in_bag_rows, partition_leaf
from fasttrees.kernels.boosting.splitting import (
    N_SCRATCH_PLANES,
    PADDED_BIN_COUNT,
    SPLIT_DTYPE,
    find_categorical_split,
    find_numeric_split,
)
from fasttrees.kernels.common.memory import ROWS_PER_WORD, allocate_aligned_zeros
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.common.simd import full, interleave, store
from fasttrees.kernels.runtime import (
    ThreadContext,
    call_function_pointer,
    inline,
    parallel,
    subroutine,
)
from fasttrees.utils.typing import (
    Float32Array,
    Float64Array,
    Int64Array,
    Record,
    RecordArray,
    UInt8Array,
)

MAX_HISTOGRAM_SLOTS = 1024
# The minimum work that justifies another worker: accumulator updates, or histogram bins to search.
MIN_UPDATES_PER_WORKER = 20_000
MIN_BINS_PER_WORKER = 2_000
PARTITIONED_ROWS_PER_UPDATE = 2  # partitioning this many rows costs as much as one update
# At least TILE_COLUMNS. Small items balance the load, because sparse columns differ in size.
MAX_COLUMNS_PER_ITEM = 64

# In a distributed fit the grower runs on the client without rows, and obtains all sums by calling
# the C function `void histogram_callback(int64 request, int64 node_index)`. The callback cannot
# raise. It writes its result to the grower's arrays, depending on `request`:
# - REQUEST_NODE_STATS: the node's maximum magnitudes and row count, to GrowerState.node_stats[0].
# - REQUEST_HISTOGRAM: the node's histogram, to its slot in the pool.
# - REQUEST_CHILD_HISTOGRAM: the node is a smaller child. The shards partition its parent first,
#   and the histogram is written only if the node has a slot.
REQUEST_NODE_STATS, REQUEST_HISTOGRAM, REQUEST_CHILD_HISTOGRAM = range(3)


class GrowerWorkspace(NamedTuple):
    """Buffers for histograms and the split search. Side 0 is a task's node, side 1 its sibling."""

    accumulators: Int64Array  # (n_workers, 2 * n_bins) of all columns, or of one tile if by_tiles
    by_tiles: bool  # whether work is divided by tiles rather than by rows
    histogram_pool: Int64Array  # (n_slots, 3, n_total_bins)
    slot_owners: Int64Array  # (n_slots,) node index, or NONE if the slot is free
    histogram_offsets: Int64Array  # (n_columns + 1,) first bin of each column in a histogram
    scratch: Int64Array  # (n_workers, N_SCRATCH_PLANES, PADDED_BIN_COUNT) for one column
    candidates: RecordArray  # (2, n_columns) of SPLIT_DTYPE: the best split by side and column
    is_feature_sampled: UInt8Array  # (2, n_features) by side
    bin_ranges: UInt8Array  # (256,) the bins of the smaller child, from write_bin_ranges
    monotonic_cst: Int64Array  # (n_columns,) -1, 0 or 1
    design_effects: Float64Array  # (n_columns,) factors for GrowerParams.gradient_variance
    gain_noise: Float64Array  # factors for gains; each search reads a slice at a random offset
    histogram_callback: int = 0  # function address in a distributed fit, else 0


class SplitTask(NamedTuple):
    """The work to do for one node and, by histogram subtraction, for its sibling."""

    node: int  # its histogram is built from its rows, if it has a slot
    sibling: int  # starts with the parent's rows and histogram and keeps the remainder; or NONE
    column: int  # of the parent's split
    n_range_bytes: int  # the length in use of GrowerWorkspace.bin_ranges
    search_node: bool
    search_sibling: bool
    seed: int


class BlockBatch(NamedTuple):
    """Consecutive blocks with at most MAX_ROWS_PER_FLUSH of the node's rows."""

    first_block: int
    stop_block: int
    n_row_workers: int  # workers that partition rows and fill accumulators
    columns_per_item: int  # in the parallel loop over columns


def allocate_grower_workspace(
    row_major: RowMajorBins,
    columns: RecordArray,
    monotonic_cst: Int64Array,
    design_effects: Float64Array,
    gain_noise: Float64Array,
    max_leaves: int,
    n_workers: int,
    pool_bytes: int,
) -> GrowerWorkspace:
    """Allocate a workspace whose pool has at most `pool_bytes` bytes, but at least 2 histograms."""
    n_tiles = len(row_major.tiles)
    by_tiles = n_tiles > 1 and (n_tiles % n_workers == 0 or n_tiles > 4 * n_workers)
    n_accumulators = row_major.column_offsets[row_major.tile_width if by_tiles else -1]
    histogram_offsets = compute_histogram_offsets(columns)
    n_total_bins = int(histogram_offsets[-1])
    histogram_bytes = 3 * n_total_bins * np.dtype(np.int64).itemsize
    n_slots = max(2, min(max_leaves, MAX_HISTOGRAM_SLOTS, pool_bytes // histogram_bytes))
    return GrowerWorkspace(
        accumulators=allocate_aligned_zeros((n_workers, 2 * n_accumulators), np.int64),
        by_tiles=by_tiles,
        histogram_pool=allocate_aligned_zeros((n_slots, 3, n_total_bins), np.int64),
        slot_owners=np.empty(n_slots, np.int64),
        histogram_offsets=histogram_offsets,
        scratch=allocate_aligned_zeros((n_workers, N_SCRATCH_PLANES, PADDED_BIN_COUNT), np.int64),
        candidates=np.zeros((2, len(columns)), SPLIT_DTYPE),
        is_feature_sampled=np.ones((2, columns["feature"][-1] + 1), np.uint8),
        bin_ranges=np.zeros(256, np.uint8),
        monotonic_cst=monotonic_cst,
        design_effects=design_effects,
        gain_noise=gain_noise,
    )


@subroutine
def _accumulate_block(
    worker: int,
    block: int,
    first_tile: int,
    stop_tile: int,
    node: Record,
    row_major: RowMajorBins,
    partition: DataPartition,
    grad_hess: Float32Array,
    accumulators: Int64Array,
) -> None:
    """Add the in-bag rows of `node` in `block` to `accumulators`, which start at `first_tile`."""
    n_rows = list_in_bag_rows(partition, worker, block, node.leaf)
    rows = partition.row_indices[worker]
    scales = interleave(
        full(node.gradient_scale, np.float64, 1), full(node.hessian_scale, np.float64, 1)
    )
    width = row_major.tile_width
    if width == 0:
        accumulate_sparse_rows(row_major, rows, n_rows, grad_hess, scales, accumulators)
    for tile in range(first_tile, stop_tile):
        offset = 2 * row_major.column_offsets[(tile - first_tile) * width]
        accumulate_tile(
            row_major.tiles[tile], width, rows, n_rows, grad_hess, scales, accumulators[offset:]
        )


@parallel
def _partition_and_accumulate(
    worker: int,
    item: int,
    task: SplitTask,
    batch: BlockBatch,
    nodes: RecordArray,
    column_major: ColumnMajorBins,
    row_major: RowMajorBins,
    partition: DataPartition,
    grad_hess: Float32Array,
    workspace: GrowerWorkspace,
) -> None:
    """Partition one block, and accumulate it unless the work is divided by tiles."""
    block = batch.first_block + item
    node = nodes[task.node]
    if task.sibling != NONE:
        bin_ranges = workspace.bin_ranges[: task.n_range_bytes]
        parent_leaf = nodes[task.sibling].leaf
        n_words = partition.words_per_block
        dense_index = densify_column(column_major, task.column, block * n_words, n_words)
        bins = column_major.dense[dense_index]
        partition_leaf(partition, worker, block, parent_leaf, node.leaf, bins, bin_ranges)
    if node.slot != NONE and not workspace.by_tiles:
        accumulators = workspace.accumulators[worker]
        n_tiles = len(row_major.tiles)
        _accumulate_block(
            worker, block, np.int64(0), n_tiles, node, row_major, partition, grad_hess, accumulators
        )


@parallel
def _flush_and_search_columns(
    worker: int,
    item: int,
    task: SplitTask,
    batch: BlockBatch,
    nodes: RecordArray,
    columns: RecordArray,
    row_major: RowMajorBins,
    partition: DataPartition,
    grad_hess: Float32Array,
    workspace: GrowerWorkspace,
    params: GrowerParams,
) -> None:
    """Flush the columns of one item and, after the last batch, find their best splits."""
    node = nodes[task.node]
    first_column = item * batch.columns_per_item
    accumulators = workspace.accumulators[: batch.n_row_workers]
    base_column = 0  # the column of the first accumulator
    if workspace.by_tiles:
        accumulators = workspace.accumulators[worker : worker + 1]
        base_column = first_column
        for block in range(batch.first_block, batch.stop_block):
            _accumulate_block(
                worker,
                block,
                item,
                item + 1,
                node,
                row_major,
                partition,
                grad_hess,
                accumulators[0],
            )
        # The padding columns of the last tile are never flushed, so reset them here.
        for padding_column in range(len(columns) - first_column, row_major.tile_width):
            store(accumulators, 2 * row_major.column_offsets[padding_column], full(0, np.int64, 2))

    add_to_existing = batch.first_block > 0 or workspace.histogram_callback != 0
    may_discard = (
        task.search_sibling and batch.stop_block == len(partition.spans) and not add_to_existing
    )
    for column in range(first_column, min(first_column + batch.columns_per_item, len(columns))):
        start = workspace.histogram_offsets[column]
        stop = workspace.histogram_offsets[column + 1]
        column_info = columns[column]
        first_bin = row_major.column_offsets[column - base_column]
        histogram = workspace.histogram_pool[node.slot]
        n_separable_rows = node.count
        flush_start = start
        if row_major.tile_width == 0:
            n_separable_rows = restore_zero_bin(
                accumulators, first_bin, column_info.n_bins, column_info.zero_bin
            )
        # A column that can split neither the node nor its descendants is needed only for the
        # subtraction. It is flushed to the scratch buffer, which stays in the cache, and a total
        # count of 0 marks it as invalid in the node's histogram.
        is_discarded = may_discard and not (
            task.search_node and n_separable_rows >= params.min_samples_leaf
        )
        if is_discarded:
            histogram[COUNT, stop - 1] = 0
            histogram = workspace.scratch[worker]
            flush_start = 0
        flush_stop = flush_start + stop - start
        flush_histogram(
            accumulators, first_bin, histogram, flush_start, flush_stop, add_to_existing
        )
        if batch.stop_block < len(partition.spans):
            continue

        for side in range(1 + task.search_sibling):
            best = workspace.candidates[side, column]
            best.gain = 0.0
            if side:
                child_histogram = histogram
                histogram = workspace.histogram_pool[nodes[task.sibling].slot]
                if histogram[COUNT, stop - 1] == 0:
                    continue
                subtract_histogram(histogram, start, stop, child_histogram, flush_start)
            elif is_discarded or not task.search_node:
                continue
            if not workspace.is_feature_sampled[side, column_info.feature]:
                continue
            # Negative counters keep this stream disjoint from that of the feature sampling.
            node_index = task.sibling if side else task.node
            uniform = draw_uniform(task.seed, ~(node_index * len(columns) + column))
            noise_offset = int(uniform * (len(workspace.gain_noise) - PADDED_BIN_COUNT))
            gain_noise = workspace.gain_noise[noise_offset:]
            split_params = make_split_params(
                node,
                params,
                workspace.monotonic_cst[column],
                workspace.design_effects[column],
                gain_noise,
            )
            if column_info.first_category == NUMERIC:
                find_numeric_split(histogram, start, stop, split_params, best)
            else:
                n_bins = column_info.n_bins
                scratch = workspace.scratch[worker]
                find_categorical_split(histogram, start, n_bins, split_params, scratch, best)


@inline
def choose_worker_count(threads: ThreadContext, n_updates: int, n_items: int) -> int:
    """Return the worker count for `n_items` items that cost `n_updates` accumulator updates."""
    return max(1, min(threads.n_threads, n_items, n_updates // MIN_UPDATES_PER_WORKER))


@subroutine
def run_split_task(
    threads: ThreadContext,
    task: SplitTask,
    nodes: RecordArray,
    column_major: ColumnMajorBins,
    bin_mapper: BinMapper,
    row_major: RowMajorBins,
    partition: DataPartition,
    grad_hess: Float32Array,
    workspace: GrowerWorkspace,
    params: GrowerParams,
) -> int:
    """Run `task`, and write the best split of each column to `workspace.candidates`.

    Return the estimated cost, in accumulator updates.
    """
    node = nodes[task.node]
    columns = bin_mapper.columns
    n_blocks = len(partition.spans)

    if row_major.tile_width:
        updates_per_row = len(columns)
    else:
        updates_per_row = 1 + len(row_major.bin_indices) // len(row_major.indptr)
    n_updates = node.count * updates_per_row if node.slot != NONE else 0
    n_partitioned_rows = (node.count + nodes[task.sibling].count) * (task.sibling != NONE)
    row_cost = n_partitioned_rows // PARTITIONED_ROWS_PER_UPDATE
    row_cost += 0 if workspace.by_tiles else n_updates

    n_total_bins = workspace.histogram_offsets[len(columns)]
    n_column_workers = max(1, min(threads.n_threads, n_total_bins // MIN_BINS_PER_WORKER))
    if workspace.by_tiles:
        columns_per_item = row_major.tile_width
    else:
        columns_per_item = -(-len(columns) // n_column_workers)
    columns_per_item = min(columns_per_item, MAX_COLUMNS_PER_ITEM)
    n_items = -(-len(columns) // columns_per_item)
    n_column_workers = min(threads.n_threads, n_items)

    if node.count <= MAX_ROWS_PER_FLUSH:
        blocks_per_batch = n_blocks
    else:
        blocks_per_batch = MAX_ROWS_PER_FLUSH // (partition.words_per_block * ROWS_PER_WORD)
    if workspace.histogram_callback:
        request = REQUEST_HISTOGRAM if task.sibling == NONE else REQUEST_CHILD_HISTOGRAM
        call_function_pointer(workspace.histogram_callback, request, task.node)

    for first_block in range(0, n_blocks, blocks_per_batch):
        n_batch_blocks = min(blocks_per_batch, n_blocks - first_block)
        batch = BlockBatch(
            first_block=first_block,
            stop_block=first_block + n_batch_blocks,
            n_row_workers=choose_worker_count(threads, row_cost, n_batch_blocks),
            columns_per_item=columns_per_item,
        )
        _partition_and_accumulate(
            threads.driver_address,
            batch.n_row_workers,
            n_batch_blocks,
            (task, batch, nodes, column_major, row_major, partition, grad_hess, workspace),
        )
        if node.slot == NONE:
            continue
        _flush_and_search_columns(
            threads.driver_address,
            n_column_workers,
            n_items,
            (task, batch, nodes, columns, row_major, partition, grad_hess, workspace, params),
        )
        # In the sparse layout, reset the sum over all rows, which no column flushes.
        for worker in range(batch.n_row_workers * (row_major.tile_width == 0)):
            workspace.accumulators[worker, TOTAL_OFFSET] = 0
            workspace.accumulators[worker, TOTAL_OFFSET + 1] = 0
    n_slots = len(workspace.slot_owners)
    return int(n_updates + n_partitioned_rows + 8 * n_total_bins + 4 * n_slots + 500 * n_blocks)
