"""Histograms of gradients, hessians and row counts, in exact fixed-point integers.

Rows are first added to accumulators, one per bin, with a single vector add each. An accumulator
has two int64 lanes: the gradient sum, and `hessian_sum << COUNT_BITS | row_count`. After at most
MAX_ROWS_PER_FLUSH rows, the accumulators are flushed into a histogram of shape (3, n_total_bins),
whose GRADIENT, HESSIAN and COUNT planes hold cumulative sums over the bins of each column.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fasttrees.kernels.binning.row_major import (
    BIN_GROUP_SIZE,
    TILE_COLUMN_STRIDE,
    TILE_COLUMNS,
    UNROLL_FACTOR,
    RowMajorBins,
)
from fasttrees.kernels.boosting.partition import PREFETCH_DISTANCE, RowIndexArray
from fasttrees.kernels.common.simd import (
    SimdVector,
    accumulate_pairs,
    ceil,
    convert,
    deinterleave,
    full,
    get_item,
    get_lane,
    interleave,
    load,
    prefetch,
    reinterpret,
    store,
)
from fasttrees.kernels.common.simd_codegen import INT64, Emitter, primitive
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Float32Array, Int64Array, UInt8Array

GRADIENT, HESSIAN, COUNT = range(3)
BinSums = tuple[int, int, int]  # indexed by GRADIENT, HESSIAN and COUNT
MAX_ROWS_PER_FLUSH = 2**20
COUNT_BITS = MAX_ROWS_PER_FLUSH.bit_length()
COUNT_MASK = 2**COUNT_BITS - 1
GROUP_LANES = 2 * BIN_GROUP_SIZE
SPARSE_BATCH_SIZE = 2 * UNROLL_FACTOR  # nonzeros per vector load
# In the sparse layout, the offset of accumulator 1, which holds the sum over all rows.
TOTAL_OFFSET = 2
MAX_SUM = 2.0**61  # leaves headroom for rounding every row up
MAX_PACKED_HESSIAN_SUM = MAX_SUM / 2**COUNT_BITS


@inline
def compute_fixed_point_scales(
    n_rows: int, max_gradient: float, max_hessian: float
) -> tuple[float, float]:
    """Return the largest power-of-two gradient and hessian scales at which no sum overflows."""
    gradient_bound = max(max_gradient, 1e-45) * n_rows / MAX_SUM
    n_flush_rows = min(n_rows, MAX_ROWS_PER_FLUSH)
    hessian_bound = max(max_hessian, 1e-45) * n_flush_rows / MAX_PACKED_HESSIAN_SUM
    return (
        math.ldexp(1.0, -math.frexp(gradient_bound)[1]),
        math.ldexp(1.0, -math.frexp(hessian_bound)[1]),
    )


@inline
def _quantize_row(grad_hess: Float32Array, row: int, scales: SimdVector) -> SimdVector:
    """Return what `row` adds to an accumulator. Rounding up keeps a tiny hessian positive."""
    fixed_point = convert(ceil(convert(load(grad_hess, 2 * row, 2), np.float64) * scales), np.int64)
    zero = full(0, np.int64, 1)
    return (fixed_point << interleave(zero, zero + COUNT_BITS)) | interleave(zero, zero + 1)


@primitive(lambda *argument_types: types.void)
def _add_row_to_tile(
    emitter: Emitter, accumulators: Any, bins: Any, tile_width: Any, addend: Any
) -> None:
    """Add `addend` to one accumulator per column, fully unrolled, with `bins` kept in registers."""
    builder = emitter.builder
    bin_words = builder.bitcast(bins, ir.VectorType(INT64, TILE_COLUMNS // 8))
    exit_block = builder.append_basic_block()
    for column in range(TILE_COLUMNS):
        if column and column % UNROLL_FACTOR == 0:
            next_block = builder.append_basic_block()
            has_more_columns = builder.icmp_signed(">", tile_width, INT64(column))
            builder.cbranch(has_more_columns, next_block, exit_block)
            builder.position_at_end(next_block)
        if column % 8 == 0:
            bin_word = builder.extract_element(bin_words, INT64(column // 8))
        bin_index = builder.and_(builder.lshr(bin_word, INT64(column % 8 * 8)), INT64(255))
        column_offset = INT64(2 * column * TILE_COLUMN_STRIDE)
        offset = builder.add(builder.shl(bin_index, INT64(1)), column_offset)
        pointer = emitter.get_vector_pointer(accumulators, offset, 2)
        builder.store(builder.add(builder.load(pointer, align=16), addend), pointer, align=16)
    builder.branch(exit_block)
    builder.position_at_end(exit_block)


@subroutine
def accumulate_tile(
    tile: UInt8Array,
    tile_width: int,
    rows: RowIndexArray,
    n_rows: int,
    grad_hess: Float32Array,
    scales: SimdVector,
    accumulators: Int64Array,
) -> None:
    """Add `rows[:n_rows]` to the `accumulators` of one tile.

    The loop is software-pipelined: each row is loaded before the stores of the previous row. That
    is a third faster on CPUs that do not speculate past stores, as is common on cloud machines.
    """
    if n_rows == 0:
        return
    for index in range(PREFETCH_DISTANCE):
        prefetch(tile, get_item(rows, index) * tile_width)
        prefetch(grad_hess, get_item(rows, index) * 2)
    row = get_item(rows, 0)
    next_row = get_item(rows, 1)
    bins = load(tile, row * tile_width, TILE_COLUMNS)
    addend = _quantize_row(grad_hess, row, scales)
    for index in range(n_rows):
        prefetch_row = get_item(rows, index + PREFETCH_DISTANCE)
        prefetch(tile, prefetch_row * tile_width)
        prefetch(tile, prefetch_row * tile_width + TILE_COLUMNS - 1)
        prefetch(grad_hess, prefetch_row * 2)
        next_bins = load(tile, next_row * tile_width, TILE_COLUMNS)
        next_addend = _quantize_row(grad_hess, next_row, scales)
        next_row = get_item(rows, index + 2)
        _add_row_to_tile(accumulators, bins, tile_width, addend)
        bins = next_bins
        addend = next_addend


@inline
def _add_to_bins(
    accumulators: Int64Array, bin_indices: SimdVector, first_lane: int, addend: SimdVector
) -> None:
    for lane in range(first_lane, first_lane + UNROLL_FACTOR):
        offset = 2 * get_lane(bin_indices, lane)
        store(accumulators, offset, load(accumulators, offset, 2) + addend)


@subroutine
def accumulate_sparse_rows(
    row_major: RowMajorBins,
    rows: RowIndexArray,
    n_rows: int,
    grad_hess: Float32Array,
    scales: SimdVector,
    accumulators: Int64Array,
) -> None:
    """Add `rows[:n_rows]` to the `accumulators` of their nonzeros and to the one at TOTAL_OFFSET.

    As in `accumulate_tile`, each address is loaded before the stores that precede its use.
    """
    if n_rows == 0:
        return
    indptr = row_major.indptr
    bin_indices = row_major.bin_indices
    total = load(accumulators, TOTAL_OFFSET, 2)
    # A span is the start and stop of one row in bin_indices.
    span = load(indptr, get_item(rows, 0), 2)
    next_span = load(indptr, get_item(rows, 1), 2)
    batch = load(bin_indices, get_lane(span, 0), SPARSE_BATCH_SIZE)
    row_after_next = get_item(rows, 2)
    for index in range(n_rows):
        prefetch_row = get_item(rows, index + PREFETCH_DISTANCE)
        prefetch(indptr, prefetch_row)
        prefetch(grad_hess, prefetch_row * 2)
        prefetch_entry = get_item(indptr, get_item(rows, index + PREFETCH_DISTANCE // 2))
        prefetch(bin_indices, prefetch_entry)
        prefetch(bin_indices, prefetch_entry + 16)
        span_after_next = load(indptr, row_after_next, 2)
        row_after_next = get_item(rows, index + 3)
        addend = _quantize_row(grad_hess, get_item(rows, index), scales)
        entry = get_lane(span, 0)
        stop = get_lane(span, 1)
        total = total + addend
        while entry < stop:
            entry += SPARSE_BATCH_SIZE
            next_entry = entry if entry < stop else get_lane(next_span, 0)
            next_batch = load(bin_indices, next_entry, SPARSE_BATCH_SIZE)
            _add_to_bins(accumulators, batch, np.int64(0), addend)
            if entry <= stop:
                _add_to_bins(accumulators, batch, np.int64(UNROLL_FACTOR), addend)
            batch = next_batch
        span = next_span
        next_span = span_after_next
    store(accumulators, TOTAL_OFFSET, total)


@inline
def restore_zero_bin(accumulators: Int64Array, first_bin: int, n_bins: int, zero_bin: int) -> int:
    """Set the `zero_bin` of a sparse column to the total minus its other bins, for each worker.

    The column's accumulators start at `first_bin`. Return the row count of the other bins.
    """
    n_nonzero_rows = 0
    for worker_accumulators in accumulators:
        nonzero_sums = full(0, np.int64, 2)
        for bin_index in range(first_bin, first_bin + n_bins):
            nonzero_sums = nonzero_sums + load(worker_accumulators, 2 * bin_index, 2)
        zero_offset = 2 * (first_bin + zero_bin)
        total = load(worker_accumulators, TOTAL_OFFSET, 2)
        store(worker_accumulators, zero_offset, total - nonzero_sums)
        n_nonzero_rows += get_lane(nonzero_sums, 1) & COUNT_MASK
    return n_nonzero_rows


@inline
def flush_histogram(
    accumulators: Int64Array,
    first_bin: int,
    histogram: Int64Array,
    start: int,
    stop: int,
    add_to_existing: bool,
) -> None:
    """Write one column's cumulative sums to `histogram[:, start:stop]` and zero its accumulators.

    `accumulators` has one row per worker, in which the column starts at accumulator `first_bin`.
    """
    plane_size = histogram.shape[1]
    cumulative = full(0, np.int64, GROUP_LANES)
    for bin_index in range(start, stop, BIN_GROUP_SIZE):
        group = full(0, np.int64, GROUP_LANES)
        for worker in range(len(accumulators)):
            offset = worker * accumulators.shape[1] + 2 * (first_bin + bin_index - start)
            group = group + load(accumulators, offset, GROUP_LANES)
            store(accumulators, offset, full(0, np.int64, GROUP_LANES))
        cumulative = accumulate_pairs(group, cumulative)
        packed = deinterleave(cumulative, 1)
        hessians = reinterpret(reinterpret(packed, np.uint64) >> COUNT_BITS, np.int64)
        sums = (deinterleave(cumulative, 0), hessians, packed & COUNT_MASK)
        for plane in range(3):
            offset = plane * plane_size + bin_index
            if add_to_existing:
                existing = load(histogram, offset, BIN_GROUP_SIZE)
            else:
                existing = full(0, np.int64, BIN_GROUP_SIZE)
            store(histogram, offset, existing + sums[plane])


@inline
def subtract_histogram(
    parent: Int64Array, start: int, stop: int, child: Int64Array, child_start: int
) -> None:
    """Subtract `child[:, child_start:]` from `parent[:, start:stop]`, which gives the sibling."""
    for bin_index in range(start, stop, BIN_GROUP_SIZE):
        for plane in range(3):
            offset = plane * parent.shape[1] + bin_index
            child_offset = plane * child.shape[1] + child_start + bin_index - start
            child_sums = load(child, child_offset, BIN_GROUP_SIZE)
            store(parent, offset, load(parent, offset, BIN_GROUP_SIZE) - child_sums)


@inline
def get_cumulative_sums(histogram: Int64Array, bin_index: int) -> BinSums:
    """Return `histogram[:, bin_index]`: the sums of a column up to and including that bin."""
    plane_size = histogram.shape[1]
    return (
        get_item(histogram, GRADIENT * plane_size + bin_index),
        get_item(histogram, HESSIAN * plane_size + bin_index),
        get_item(histogram, COUNT * plane_size + bin_index),
    )
