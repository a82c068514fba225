"""Prediction with large trees: a chunk of binned rows descends a tree together, without branches.

A node is packed into one int64:

    bits 36-62  index of the left child within the tree; the right child is the next node
    bits 16-35  byte column that the split reads
    bits  8-15  width of the range of bins that go left
    bits  0-7   lowest bin that goes left

The low 16 bits are the node's "test". A leaf sends every bin left, to itself.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.binning.layout import FIRST_CATEGORY_BIN, MISSING_BIN, BinMapper
from fasttrees.kernels.binning.map_to_bins import map_chunk_to_bins
from fasttrees.kernels.binning.strided_input import ArrayDescriptor
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, ROWS_PER_WORD
from fasttrees.kernels.common.simd import get_item, load, pack_mask, prefetch, set_item
from fasttrees.kernels.predict.row_traversal import contains_category
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import Float64Array, Int64Array, LeafIndexArray, UInt8Array

WIDTH_SHIFT = 8
COLUMN_SHIFT = 16
LEFT_SHIFT = 36
MAX_COLUMNS = 2 ** (LEFT_SHIFT - COLUMN_SHIFT)
MAX_TREE_NODES = 2 ** (63 - LEFT_SHIFT)

TEST_MASK = 0xFFFF
LEAF_TEST = 0xFF00  # bins 0 to 255 go left
CATEGORICAL_TEST = 0xFFFF  # the node's category bitset decides

# Depth levels to descend before rows that have reached a leaf are removed from the active rows.
INITIAL_COMPACTION_INTERVAL = 12
COMPACTION_INTERVAL = 4

# The traversal state of one thread is four int64 arrays in one buffer, at these offsets.
_STATE_STRIDE = ROWS_PER_CHUNK + 8
# Offset 0: the current node of each active row.
ACTIVE_ROWS = _STATE_STRIDE  # the index in the chunk of each active row
IS_AT_SPLIT = 2 * _STATE_STRIDE  # whether each active row has yet to reach a leaf
ROW_LEAVES = 3 * _STATE_STRIDE  # the result: the leaf of each row of the chunk
TRAVERSAL_STATE_SIZE = 4 * _STATE_STRIDE


class PackedTrees(NamedTuple):
    """Trees with one packed int64 per node."""

    bin_mapper: BinMapper  # its thresholds are those of the trees' splits
    nodes: Int64Array
    values: Float64Array  # (n_nodes,)
    bitset_indices: NDArray[np.int32]  # row of category_bitsets by node; empty if no split has one
    category_bitsets: Int64Array  # (n_categorical_splits, 4): 256 bits, set if the bin goes left
    # A split whose categories span several byte columns has only MISSING_BIN in its bitset. Its
    # row of category_ranges is its start and length in `categories`. Other rows have length 0.
    category_ranges: Int64Array  # (n_categorical_splits, 2)
    categories: NDArray[np.int32]
    trees: Int64Array  # (n_trees, 2): root node and output


@inline
def _decode_category(bin_mapper: BinMapper, column: int, bins: UInt8Array, row: int) -> int:
    """Return the code of a row's category, by binary search from its feature's first `column`."""
    count = bin_mapper.first_column[bin_mapper.columns[column].feature + 1] - column
    while count > 1:
        half = count >> 1
        column += half * (bins[column + half, row] >= FIRST_CATEGORY_BIN)
        count -= half
    offset = np.int64(bins[column, row]) - FIRST_CATEGORY_BIN
    return bin_mapper.columns[column].first_category + offset


@inline
def _get_category_bit(packed: PackedTrees, node_index: int, bins: UInt8Array, row: int) -> int:
    """Return 1 if `row` of `bins` goes left at a categorical split, and otherwise 0."""
    column = get_item(packed.nodes, node_index) >> COLUMN_SHIFT & MAX_COLUMNS - 1
    bin_index = np.int64(get_item(bins, column * bins.shape[1] + row))
    split = np.int64(get_item(packed.bitset_indices, node_index))
    if len(packed.categories) and packed.category_ranges[split, 1] and bin_index != MISSING_BIN:
        code = _decode_category(packed.bin_mapper, column, bins, row)
        start = packed.category_ranges[split, 0]
        count = packed.category_ranges[split, 1]
        return int(contains_category(packed.categories, start, count, float(code)))
    return get_item(packed.category_bitsets, 4 * split + (bin_index >> 6)) >> (bin_index & 63) & 1


@inline
def compute_left_mask(
    packed: PackedTrees, node_index: int, bins: UInt8Array, first_row: int
) -> int:
    """Return one bit for each of ROWS_PER_WORD rows, set if the row goes left at the node.

    `bins` has shape (n_columns, n_rows).
    """
    node = packed.nodes[node_index]
    start = (node >> COLUMN_SHIFT & MAX_COLUMNS - 1) * bins.shape[1] + first_row
    if node & TEST_MASK != CATEGORICAL_TEST:
        # The scalars are truncated to uint8, so this is bin - low <= width with wraparound.
        return pack_mask(load(bins, start, ROWS_PER_WORD) - node <= node >> WIDTH_SHIFT)
    mask = 0
    for row in range(ROWS_PER_WORD):
        mask |= _get_category_bit(packed, node_index, bins, first_row + row) << row
    return mask


@inline
def _advance_rows(
    packed: PackedTrees,
    root: int,
    bins: UInt8Array,
    n_active: int,
    state: Int64Array,
    has_categorical_splits: bool,
) -> None:
    """Move each active row to a child of its current node."""
    nodes = packed.nodes[root:]
    for slot in range(n_active):
        node = get_item(nodes, get_item(state, slot))
        start = (node >> COLUMN_SHIFT & MAX_COLUMNS - 1) * ROWS_PER_CHUNK
        bin_index = np.int64(get_item(bins, start + get_item(state, ACTIVE_ROWS + slot)))
        goes_right = np.int64(np.uint8(bin_index - node) > np.uint8(node >> WIDTH_SHIFT))
        if has_categorical_splits and node & TEST_MASK == CATEGORICAL_TEST:
            row = get_item(state, ACTIVE_ROWS + slot)
            goes_right = 1 - _get_category_bit(packed, root + get_item(state, slot), bins, row)
        child = (node >> LEFT_SHIFT) + goes_right
        prefetch(nodes, child)
        set_item(state, slot, child)


@inline
def _traverse_tree(
    packed: PackedTrees, root: int, bins: UInt8Array, n_rows: int, state: Int64Array
) -> None:
    """Write the leaf of each row of one chunk to `state[ROW_LEAVES:]`."""
    nodes = packed.nodes[root:]
    n_active = n_rows
    n_steps = INITIAL_COMPACTION_INTERVAL
    for row in range(n_rows):
        set_item(state, row, 0)
        set_item(state, ACTIVE_ROWS + row, row)
    while n_active:
        for _ in range(n_steps):
            # The constant argument removes the categorical test from the loop when it is unused.
            if len(packed.bitset_indices):
                _advance_rows(packed, root, bins, n_active, state, np.bool_(True))
            else:
                _advance_rows(packed, root, bins, n_active, state, np.bool_(False))
        for slot in range(n_active):  # a separate loop, because these loads may miss the cache
            is_split = get_item(nodes, get_item(state, slot)) & TEST_MASK != LEAF_TEST
            set_item(state, IS_AT_SPLIT + slot, is_split)
        n_remaining = 0
        for slot in range(n_active):
            node_index = get_item(state, slot)
            row = get_item(state, ACTIVE_ROWS + slot)
            set_item(state, ROW_LEAVES + row, node_index)
            set_item(state, n_remaining, node_index)
            set_item(state, ACTIVE_ROWS + n_remaining, row)
            n_remaining += get_item(state, IS_AT_SPLIT + slot)
        n_active = n_remaining
        n_steps = COMPACTION_INTERVAL


@parallel
def _predict_block(
    worker: int,
    block: int,
    source: ArrayDescriptor,
    packed: PackedTrees,
    first_chunk: int,
    stop_chunk: int,
    binning_buffers: Float64Array,
    block_bins: UInt8Array,
    states: Int64Array,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    first_chunk += block * block_bins.shape[1]
    stop_chunk = min(stop_chunk, first_chunk + block_bins.shape[1])
    state = states[worker]
    for chunk in range(first_chunk, stop_chunk):
        bins = block_bins[worker, chunk - first_chunk]
        start = chunk * ROWS_PER_CHUNK
        map_chunk_to_bins(
            source, packed.bin_mapper, start, binning_buffers[worker], bins, np.int64(0)
        )
    for tree in range(len(packed.trees)):
        root = packed.trees[tree, 0]
        output = packed.trees[tree, 1]
        for chunk in range(first_chunk, stop_chunk):
            start = chunk * ROWS_PER_CHUNK
            n_rows = min(ROWS_PER_CHUNK, source.n_rows - start)
            _traverse_tree(packed, root, block_bins[worker, chunk - first_chunk], n_rows, state)
            for row in range(n_rows if len(out_leaves) else 0):
                leaf = get_item(state, ROW_LEAVES + row)
                set_item(out_leaves, tree * out_leaves.shape[1] + start + row, leaf)
            for row in range(n_rows if len(out) else 0):
                index = (start + row) * out.shape[1] + output
                value = get_item(packed.values, root + get_item(state, ROW_LEAVES + row))
                set_item(out, index, get_item(out, index) + value)


@kernel
def predict_blocks(
    threads: ThreadContext,
    source: ArrayDescriptor,
    packed: PackedTrees,
    first_chunk: int,
    stop_chunk: int,
    binning_buffers: Float64Array,
    block_bins: UInt8Array,
    states: Int64Array,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    """Add leaf values to `out`, or write leaf indices to `out_leaves`, for a range of chunks.

    `out` has shape (n_rows, n_outputs) and `out_leaves` (n_trees, n_rows); the unused one is
    empty. `block_bins` has shape (n_threads, chunks_per_block, n_columns, ROWS_PER_CHUNK): a tree
    processes a whole block while it is in cache. `states` has shape
    (n_threads, TRAVERSAL_STATE_SIZE).
    """
    n_blocks = -(-(stop_chunk - first_chunk) // block_bins.shape[1])
    arguments = (
        source,
        packed,
        first_chunk,
        stop_chunk,
        binning_buffers,
        block_bins,
        states,
        out,
        out_leaves,
    )
    _predict_block(threads.driver_address, min(threads.n_threads, n_blocks), n_blocks, arguments)


class LeafVectors(NamedTuple):
    """The sparse output vector of each leaf, as a CSR matrix of shape (n_nodes, n_outputs)."""

    roots: Int64Array  # (n_trees,)
    indptr: Int64Array  # (n_nodes + 1,)
    outputs: NDArray[np.int32]
    values: Float64Array


@parallel
def _add_chunk_vectors(
    worker: int, chunk: int, leaves: LeafIndexArray, vectors: LeafVectors, out: Float64Array
) -> None:
    start = chunk * ROWS_PER_CHUNK
    stop = min((chunk + 1) * ROWS_PER_CHUNK, len(out))
    for tree in range(len(leaves)):
        indptr = vectors.indptr[vectors.roots[tree] :]
        row_leaves = leaves[tree]
        for row in range(start, stop):
            prefetch(indptr, get_item(row_leaves, row))
        for row in range(start, stop):
            prefetch(vectors.outputs, get_item(indptr, get_item(row_leaves, row)))
            prefetch(vectors.values, get_item(indptr, get_item(row_leaves, row)))
        for row in range(start, stop):
            leaf = get_item(row_leaves, row)
            for entry in range(get_item(indptr, leaf), get_item(indptr, leaf + 1)):
                index = row * out.shape[1] + get_item(vectors.outputs, entry)
                set_item(out, index, get_item(out, index) + get_item(vectors.values, entry))


@kernel
def add_leaf_vectors(
    threads: ThreadContext, leaves: LeafIndexArray, vectors: LeafVectors, out: Float64Array
) -> None:
    """Add to each row of `out` the vector of that row's leaf in every tree."""
    n_chunks = -(-len(out) // ROWS_PER_CHUNK)
    n_workers = min(threads.n_threads, n_chunks)
    _add_chunk_vectors(threads.driver_address, n_workers, n_chunks, (leaves, vectors, out))
