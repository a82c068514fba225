"""SIMD loops over residuals and leaf indices. Row counts are multiples of ROWS_PER_CHUNK."""

import numpy as np

from fasttrees.kernels.bart.state import BITSET_BYTES, SUM, WEIGHT
from fasttrees.kernels.common.simd import (
    SimdVector,
    convert,
    count_bits,
    count_trailing_zeros,
    full,
    get_item,
    load,
    lookup_lanes,
    make_lane_indices,
    pack_mask,
    reduce_sum,
    store,
    view_as_bytes,
    where,
)
from fasttrees.kernels.runtime import inline, kernel, subroutine
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, UInt8Array

# A lookup in a table of this many float32 values compiles to one shuffle instruction.
LOOKUP_WIDTH = 8
# Rows per iteration. Independent accumulators hide the latency of floating-point addition.
ROW_BATCH_SIZE = 32


@subroutine
def add_leaf_deltas(
    residuals: Float32Array,
    weights: Float32Array,
    leaf_indices: UInt8Array,
    leaf_deltas: Float32Array,
    leaf_index_stop: int,
) -> None:
    """Add `weights * leaf_deltas[leaf_indices]` to `residuals`.

    All leaf indices are below `leaf_index_stop`. `leaf_indices` and `weights` may be longer than
    `residuals`, and empty `weights` mean 1.
    """
    for table_start in range(0, leaf_index_stop, LOOKUP_WIDTH):
        table = load(leaf_deltas, table_start, LOOKUP_WIDTH)
        for row in range(0, len(residuals), ROW_BATCH_SIZE):
            row_leaves = convert(load(leaf_indices, row, ROW_BATCH_SIZE), np.int32)
            deltas = lookup_lanes(table, row_leaves)
            if leaf_index_stop > LOOKUP_WIDTH:
                deltas = where(row_leaves & -LOOKUP_WIDTH == table_start, deltas, 0)
            if len(weights):
                deltas = deltas * load(weights, row, ROW_BATCH_SIZE)
            store(residuals, row, load(residuals, row, ROW_BATCH_SIZE) + deltas)


@subroutine
def sum_leaf_rows(values: Float32Array, leaf_indices: UInt8Array, leaf_index: int) -> float:
    """Sum `values` over the rows of one leaf, or over all rows if `leaf_index` is 0."""
    sums = full(0, np.float32, ROW_BATCH_SIZE)
    for row in range(0, len(values), ROW_BATCH_SIZE):
        row_values = load(values, row, ROW_BATCH_SIZE)
        if leaf_index:
            row_leaves = convert(load(leaf_indices, row, ROW_BATCH_SIZE), np.int32)
            row_values = where(row_leaves == leaf_index, row_values, 0)
        sums = sums + row_values
    return np.float64(reduce_sum(sums))


@inline
def _is_outside_bitset(bins: SimdVector, bitset: SimdVector) -> SimdVector:
    """Return the mask of the lanes whose bin is not in `bitset`."""
    bit_masks = full(1, np.uint8, BITSET_BYTES) << (make_lane_indices(np.uint8, BITSET_BYTES) & 7)
    return lookup_lanes(bitset, bins >> 3) & lookup_lanes(bit_masks, bins & 7) == 0


@subroutine
def reassign_leaf_indices(
    leaf_indices: UInt8Array,
    bins: UInt8Array,
    left_bins: Int64Array,
    source_leaves: tuple[int, int],
    target_leaves: tuple[int, int],
    out: UInt8Array,
) -> tuple[int, int]:
    """Copy `leaf_indices` to `out`, applying a split rule to the rows of two leaves.

    A row of `source_leaves[i]` whose bin is not in `left_bins` moves to `target_leaves[i]`.
    Return the number of rows moved from each source leaf.
    """
    bitset = view_as_bytes(load(left_bins, 0, 4))
    n_first = 0
    n_second = 0
    for row in range(0, len(leaf_indices), BITSET_BYTES):
        row_leaves = load(leaf_indices, row, BITSET_BYTES)
        is_right = _is_outside_bitset(load(bins, row, BITSET_BYTES), bitset)
        is_first = is_right & (row_leaves == source_leaves[0])
        is_second = is_right & (row_leaves == source_leaves[1])
        row_leaves = where(is_second, target_leaves[1], row_leaves)
        store(out, row, where(is_first, target_leaves[0], row_leaves))
        n_first += count_bits(pack_mask(is_first))
        n_second += count_bits(pack_mask(is_second))
    return n_first, n_second


@subroutine
def replace_leaf_index(leaf_indices: UInt8Array, old_index: int, new_index: int) -> None:
    for row in range(0, len(leaf_indices), 64):
        row_leaves = load(leaf_indices, row, 64)
        store(leaf_indices, row, where(row_leaves == old_index, new_index, row_leaves))


@subroutine
def accumulate_leaf_histogram(
    residuals: Float32Array,
    weights: Float32Array,
    leaf_indices: UInt8Array,
    leaf_index: int,
    leaf_value: float,
    bins: UInt8Array,
    histogram: Float64Array,
) -> None:
    """Add the weights and the partial residuals of one leaf's rows to `histogram`, by bin.

    A partial residual excludes this tree, so `leaf_value` is added back.
    """
    for start in range(0, len(residuals), 64):
        row_mask = pack_mask(load(leaf_indices, start, 64) == leaf_index)
        while row_mask:
            row = start + count_trailing_zeros(row_mask)
            row_mask = row_mask & row_mask - 1
            weight = get_item(weights, row) if len(weights) else np.float32(1)
            bin_index = get_item(bins, row)
            histogram[WEIGHT, bin_index] += weight
            histogram[SUM, bin_index] += get_item(residuals, row) + weight * leaf_value


@kernel
def sum_squared_residuals(residuals: Float32Array, weights: Float32Array) -> float:
    """Return the weighted sum of squares. `residuals` are already multiplied by `weights`."""
    sums = full(0, np.float64, 16)
    for row in range(0, len(residuals), 16):
        squares = convert(load(residuals, row, 16), np.float64)
        squares = squares * squares
        if len(weights):
            row_weights = convert(load(weights, row, 16), np.float64)
            squares = where(row_weights > 0, squares / row_weights, 0)
        sums = sums + squares
    return reduce_sum(sums)
