"""Predict every posterior draw of a sum of trees.

A tree's structure rarely changes between draws, so leaf indices are recomputed only when it does.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.bart.residuals import LOOKUP_WIDTH, ROW_BATCH_SIZE
from fasttrees.kernels.binning.map_to_bins import map_chunk_to_bins
from fasttrees.kernels.binning.strided_input import ArrayDescriptor
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK
from fasttrees.kernels.common.simd import (
    SimdVector,
    convert,
    full,
    get_item,
    load,
    lookup_lanes,
    store,
    where,
)
from fasttrees.kernels.predict.branchless import BranchlessTrees, compute_leaf_indices
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, UInt8Array


class DrawLayout(NamedTuple):
    """The structure and the leaf values of each tree in each draw."""

    tree_indices: NDArray[np.int32]  # (n_draws, n_trees) indices into BranchlessTrees
    value_offsets: Int64Array  # (n_draws * n_trees + 1,) offsets into leaf_values
    leaf_values: Float32Array  # by leaf index, with LOOKUP_WIDTH values of padding at the end


@inline
def _lookup_leaf_values(
    layout: DrawLayout, flat_tree_index: int, leaf_indices: UInt8Array, offset: int
) -> SimdVector:
    """Return one tree's values for the ROW_BATCH_SIZE leaf indices that start at `offset`."""
    row_leaves = convert(load(leaf_indices, offset, ROW_BATCH_SIZE), np.int32)
    leaf_values = layout.leaf_values
    start = get_item(layout.value_offsets, flat_tree_index)
    stop = get_item(layout.value_offsets, flat_tree_index + 1)
    row_values = lookup_lanes(load(leaf_values, start, LOOKUP_WIDTH), row_leaves)
    table_start = LOOKUP_WIDTH
    while start + table_start < stop:
        is_in_table = row_leaves >= table_start
        table = load(leaf_values, start + table_start, LOOKUP_WIDTH)
        row_values = where(is_in_table, lookup_lanes(table, row_leaves), row_values)
        table_start += LOOKUP_WIDTH
    return row_values


@parallel
def _predict_chunk(
    worker: int,
    chunk: int,
    source: ArrayDescriptor,
    trees: BranchlessTrees,
    layout: DrawLayout,
    first_chunk: int,
    binning_buffers: Float64Array,
    scratch: UInt8Array,
    out: Float32Array,
) -> None:
    tree_indices = layout.tree_indices
    start = (first_chunk + chunk) * ROWS_PER_CHUNK
    n_draws, n_trees = tree_indices.shape
    leaf_indices = scratch[worker, :n_trees]
    bins = scratch[worker, n_trees:]
    map_chunk_to_bins(source, trees.bin_mapper, start, binning_buffers[worker], bins, np.int64(0))
    for draw in range(n_draws):
        for tree in range(n_trees):
            if draw == 0 or tree_indices[draw, tree] != tree_indices[draw - 1, tree]:
                tree_index = np.int64(tree_indices[draw, tree])
                compute_leaf_indices(trees, tree_index, bins, leaf_indices, tree * ROWS_PER_CHUNK)
        for row in range(0, min(ROWS_PER_CHUNK, source.n_rows - start), ROW_BATCH_SIZE):
            sums = full(0, np.float32, ROW_BATCH_SIZE)
            for tree in range(n_trees):
                sums = sums + _lookup_leaf_values(
                    layout, draw * n_trees + tree, leaf_indices, tree * ROWS_PER_CHUNK + row
                )
            store(out, draw * out.shape[1] + chunk * ROWS_PER_CHUNK + row, sums)


@kernel
def predict_draws(
    threads: ThreadContext,
    source: ArrayDescriptor,
    trees: BranchlessTrees,
    layout: DrawLayout,
    first_chunk: int,
    binning_buffers: Float64Array,
    scratch: UInt8Array,
    out: Float32Array,
) -> None:
    """Write the sum of trees of each draw to `out`, for the row chunks from `first_chunk` on.

    `out` has shape (n_draws, n_chunks * ROWS_PER_CHUNK), and `scratch` has shape
    (n_threads, n_trees + n_columns, ROWS_PER_CHUNK).
    """
    n_chunks = out.shape[1] // ROWS_PER_CHUNK
    arguments = (source, trees, layout, first_chunk, binning_buffers, scratch, out)
    _predict_chunk(threads.driver_address, min(threads.n_threads, n_chunks), n_chunks, arguments)
