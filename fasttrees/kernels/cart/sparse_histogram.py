"""Build a node's histograms, and read one column's bins, from sparse bins.

A small node iterates over the nonzeros of its rows (CSR), and a large node over those of the
columns (CSC). A stored code is the bin index XOR the column's `zero_bin`.
"""

import numpy as np

from fasttrees.kernels.binning.sparse import CompressedBins, find_first_nonzero
from fasttrees.kernels.cart.histogram import (
    HistogramUpdate,
    add_to_bin,
    get_slot_stride,
    make_histogram_update,
)
from fasttrees.kernels.cart.structs import ROW_COUNT, CartData, NodeStats, Workspace
from fasttrees.kernels.common.simd import get_item, set_item
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Int64Array, RecordArray, UInt8Array

# Cost of a binary search within one CSR row, relative to visiting one nonzero.
BINARY_SEARCH_COST = 8


@inline
def _get_nonzero_range(matrix: CompressedBins, major_index: int) -> range:
    """Return the indices of the nonzeros of one CSR row or CSC column."""
    return range(get_item(matrix.indptr, major_index), get_item(matrix.indptr, major_index + 1))


@inline
def _find_entry_index(row: int, entries: RecordArray, workspace: Workspace) -> int:
    """Return the index of `row` in `entries`, or -1. Stale indices of other nodes give -1."""
    index = np.int64(get_item(workspace.row_to_entry, row))
    return int(index) if index < len(entries) and entries[np.uint64(index)].row == row else -1


@subroutine
def index_node_rows(
    data: CartData, entries: RecordArray, n_sampled_features: int, workspace: Workspace
) -> int:
    """Fill `workspace.row_to_entry`. In a small node, also stamp the columns with a nonzero.

    Return the minimum stamp of a column that can split the node, which is 0 without stamping.
    """
    for index in range(len(entries)):
        set_item(workspace.row_to_entry, entries[index].row, index)
    n_columns = len(workspace.column_to_slot)
    if len(entries) * n_columns > n_sampled_features * len(workspace.row_to_entry):
        return 0
    workspace.column_stamps[-1] += 1
    stamp = workspace.column_stamps[-1]
    for index in range(len(entries)):
        for nonzero in _get_nonzero_range(data.csr, np.int64(entries[index].row)):
            set_item(workspace.column_stamps, get_item(data.csr.indices, nonzero), stamp)
    return stamp


@subroutine
def _move_from_zero_bin(
    data: CartData,
    entries: RecordArray,
    index: int,
    slot: int,
    zero_bin: int,
    code: int,
    stats: NodeStats,
    workspace: Workspace,
) -> None:
    """Move the sums of `entries[index]` from `zero_bin` to the bin that `code` encodes."""
    slot_offset = slot * get_slot_stride(stats)
    width = 0 if stats.is_narrow else stats.width
    for output in range(len(workspace.target_shifts)):
        update = make_histogram_update(data, entries, index, output, stats, workspace)
        add_to_bin(workspace.histograms, slot_offset, code ^ zero_bin, update, width, output)
        negated = HistogramUpdate(0, 0 - update.sums, update.stat_lane)
        add_to_bin(workspace.histograms, slot_offset, zero_bin, negated, width, output)
    set_item(workspace.is_occupied, 256 * slot + (code ^ zero_bin), 1)


@subroutine
def build_sparse_histograms(
    data: CartData,
    entries: RecordArray,
    columns: Int64Array,
    stats: NodeStats,
    workspace: Workspace,
) -> None:
    """Build the histogram and occupancy flags of `columns[slot]` in each slot.

    All entries start in the column's `zero_bin`, and those with a nonzero are moved out of it.
    """
    csr = data.csr
    csc = data.csc
    column_info = data.bin_mapper.columns
    n_nonzeros = 0
    for slot in range(len(columns)):
        column = columns[slot]
        offset = slot * get_slot_stride(stats) + column_info[column].zero_bin * stats.width
        workspace.column_to_slot[column] = slot
        for lane in range(stats.width):
            set_item(workspace.histograms, offset + lane, get_item(workspace.node_sums, lane))
        n_nonzeros += csc.indptr[column + 1] - csc.indptr[column]
    use_csr = len(entries) * len(csr.codes) < n_nonzeros * len(workspace.row_to_entry)
    for index in range(len(entries) * use_csr):
        for nonzero in _get_nonzero_range(csr, np.int64(entries[index].row)):
            column = np.int64(get_item(csr.indices, nonzero))
            if get_item(workspace.column_to_slot, column) >= 0:
                column_slot = np.int64(get_item(workspace.column_to_slot, column))
                code = np.int64(get_item(csr.codes, nonzero))
                zero_bin = column_info[column].zero_bin
                _move_from_zero_bin(
                    data, entries, index, column_slot, zero_bin, code, stats, workspace
                )
    for slot in range(len(columns)):
        column = columns[slot]
        zero_bin = column_info[column].zero_bin
        workspace.column_to_slot[column] = -1
        if not use_csr:
            for nonzero in _get_nonzero_range(csc, column):
                index = _find_entry_index(get_item(csc.indices, nonzero), entries, workspace)
                code = np.int64(get_item(csc.codes, nonzero))
                if index >= 0:
                    _move_from_zero_bin(
                        data, entries, index, slot, zero_bin, code, stats, workspace
                    )
        offset = slot * get_slot_stride(stats) + zero_bin * stats.width
        is_occupied = get_item(workspace.histograms, offset + ROW_COUNT) > 0
        set_item(workspace.is_occupied, 256 * slot + zero_bin, is_occupied)
        for lane in range(0 if is_occupied else stats.width):  # clear the rounding residue
            set_item(workspace.histograms, offset + lane, 0.0)


@subroutine
def read_sparse_column(
    data: CartData, entries: RecordArray, column: int, workspace: Workspace, out: UInt8Array
) -> None:
    """Write the bin index of each entry in `column` to `out`."""
    csr = data.csr
    csc = data.csc
    zero_bin = data.bin_mapper.columns[column].zero_bin
    for index in range(len(entries)):
        set_item(out, index, zero_bin)
    if BINARY_SEARCH_COST * len(entries) > csc.indptr[column + 1] - csc.indptr[column]:
        for nonzero in _get_nonzero_range(csc, column):
            index = _find_entry_index(get_item(csc.indices, nonzero), entries, workspace)
            if index >= 0:
                set_item(out, index, get_item(csc.codes, nonzero) ^ zero_bin)
        return
    for index in range(len(entries)):
        row = np.int64(entries[index].row)
        nonzero = find_first_nonzero(csr, row, column)
        if nonzero < csr.indptr[row + 1] and csr.indices[nonzero] == column:
            set_item(out, index, csr.codes[nonzero] ^ zero_bin)
