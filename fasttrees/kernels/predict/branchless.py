"""Prediction with small trees: each split is applied to a whole chunk of binned rows at once.

A tree is compiled to a list of steps that update a one-byte leaf index per row. Every row starts
with leaf index 0. A step assigns `new_leaf_index` to the rows that have `leaf_index` and a bin in
[low, low + width], which are the rows that go left; rows that go right keep their index. After
the last step, the index identifies the row's leaf.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.binning.map_to_bins import map_chunk_to_bins
from fasttrees.kernels.binning.strided_input import ArrayDescriptor
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK
from fasttrees.kernels.common.simd import (
    SimdVector,
    full,
    get_item,
    get_lane,
    load,
    set_item,
    store,
    where,
)
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel
from fasttrees.utils.typing import (
    Float64Array,
    Int64Array,
    LeafIndexArray,
    Record,
    RecordArray,
    UInt8Array,
)

MAX_BRANCHLESS_LEAVES = 256  # a leaf index is one byte
ROWS_PER_VECTOR = ROWS_PER_CHUNK // 4
TREE_BATCH_SIZE = 8  # trees whose leaf values are added between one load and one store of a sum

STEP_DTYPE = np.dtype(
    [
        ("column", np.int32),
        ("low", np.uint8),
        ("width", np.uint8),
        ("leaf_index", np.uint8),
        ("new_leaf_index", np.uint8),
    ],
    align=True,
)


class BranchlessTrees(NamedTuple):
    """Trees in batches of TREE_BATCH_SIZE slots that share an output, padded with empty trees."""

    bin_mapper: BinMapper  # its thresholds are those of the trees' splits
    steps: RecordArray  # STEP_DTYPE
    first_step: Int64Array  # (n_slots + 1,) offsets into steps
    leaf_values: Float64Array  # by slot, then by leaf index
    leaf_nodes: NDArray[np.int32]  # the node number of each entry of leaf_values
    first_leaf: Int64Array  # (n_slots,) offsets into leaf_values and leaf_nodes
    tree_indices: Int64Array  # (n_slots,) index of the tree in the model, or -1 for padding
    outputs: Int64Array  # (n_batches,)


@inline
def _apply_step(step: Record, bins: UInt8Array, start: int, indices: SimdVector) -> SimdVector:
    row_bins = load(bins, start, ROWS_PER_VECTOR)
    goes_left = (row_bins - step.low <= step.width) & (indices == step.leaf_index)
    return where(goes_left, step.new_leaf_index, indices)


@inline
def compute_leaf_indices(
    trees: BranchlessTrees, slot: int, bins: UInt8Array, out: UInt8Array, out_offset: int
) -> None:
    """Write the leaf index of each row of one chunk, for the tree in `slot`, to `out`.

    The chunk is held in four vectors, because one long vector would spill from narrow registers.
    """
    part_0 = part_1 = part_2 = part_3 = full(0, np.uint8, ROWS_PER_VECTOR)
    for step in trees.steps[trees.first_step[slot] : trees.first_step[slot + 1]]:
        start = step.column * ROWS_PER_CHUNK
        part_0 = _apply_step(step, bins, start, part_0)
        part_1 = _apply_step(step, bins, start + ROWS_PER_VECTOR, part_1)
        part_2 = _apply_step(step, bins, start + 2 * ROWS_PER_VECTOR, part_2)
        part_3 = _apply_step(step, bins, start + 3 * ROWS_PER_VECTOR, part_3)
    for part, indices in enumerate((part_0, part_1, part_2, part_3)):
        store(out, out_offset + part * ROWS_PER_VECTOR, indices)


@parallel
def _predict_chunk(
    worker: int,
    chunk_offset: int,
    source: ArrayDescriptor,
    trees: BranchlessTrees,
    first_chunk: int,
    binning_buffers: Float64Array,
    workspaces: UInt8Array,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    start = (first_chunk + chunk_offset) * ROWS_PER_CHUNK
    leaf_indices = workspaces[worker, :TREE_BATCH_SIZE]
    bins = workspaces[worker, TREE_BATCH_SIZE:]
    n_outputs = out.shape[1]
    map_chunk_to_bins(source, trees.bin_mapper, start, binning_buffers[worker], bins, np.int64(0))
    n_rows = min(ROWS_PER_CHUNK, source.n_rows - start)
    for batch in range(len(trees.outputs)):
        for member in range(TREE_BATCH_SIZE):
            slot = batch * TREE_BATCH_SIZE + member
            compute_leaf_indices(trees, slot, bins, leaf_indices, member * ROWS_PER_CHUNK)
            if len(out_leaves) and trees.tree_indices[slot] >= 0:
                leaf_nodes = trees.leaf_nodes[trees.first_leaf[slot] :]
                row_leaves = out_leaves[trees.tree_indices[slot]]
                for row in range(n_rows):
                    leaf_index = get_item(leaf_indices, member * ROWS_PER_CHUNK + row)
                    set_item(row_leaves, start + row, get_item(leaf_nodes, leaf_index))
        first_leaves = load(trees.first_leaf, batch * TREE_BATCH_SIZE, TREE_BATCH_SIZE)
        out_offset = start * n_outputs + trees.outputs[batch]
        for row in range(n_rows if len(out) else 0):
            score = get_item(out, out_offset + row * n_outputs)
            for member in range(TREE_BATCH_SIZE):
                leaf_index = get_item(leaf_indices, member * ROWS_PER_CHUNK + row)
                score += get_item(trees.leaf_values, get_lane(first_leaves, member) + leaf_index)
            set_item(out, out_offset + row * n_outputs, score)


@kernel
def predict_branchless(
    threads: ThreadContext,
    source: ArrayDescriptor,
    trees: BranchlessTrees,
    first_chunk: int,
    stop_chunk: int,
    binning_buffers: Float64Array,
    workspaces: UInt8Array,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    """Add leaf values to `out`, or write leaf nodes to `out_leaves`, for a range of chunks.

    `out` has shape (n_rows, n_outputs) and `out_leaves` (n_trees, n_rows); the unused one is
    empty. `workspaces` has shape (n_threads, TREE_BATCH_SIZE + n_columns, ROWS_PER_CHUNK).
    """
    n_chunks = stop_chunk - first_chunk
    arguments = (source, trees, first_chunk, binning_buffers, workspaces, out, out_leaves)
    _predict_chunk(threads.driver_address, min(threads.n_threads, n_chunks), n_chunks, arguments)
