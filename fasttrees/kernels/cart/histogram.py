"""Build a node's histograms from dense bins, for the sampled columns only.

Each column of a batch has a *slot* in `workspace.histograms`. Occupancy flags let a small node
visit and clear only its non-empty bins.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.cart.criterion import get_target
from fasttrees.kernels.cart.structs import (
    BIT_SCAN_BATCH_SIZE,
    FIRST_STAT,
    HISTOGRAM_PADDING,
    ROW_COUNT,
    VECTOR_LANES,
    CartData,
    NodeStats,
    Workspace,
)
from fasttrees.kernels.common.simd import (
    SimdVector,
    count_bits,
    count_trailing_zeros,
    full,
    get_item,
    get_lane,
    get_lower_half,
    load,
    make_lane_indices,
    pack_mask,
    prefetch,
    set_item,
    store,
    where,
)
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray

PREFETCH_DISTANCE = 24  # in entries
# A node with up to this many rows sets occupancy flags while accumulating. For a larger node it is
# faster to scan the histogram afterwards.
MAX_ROWS_FOR_INLINE_FLAGS = 400


class HistogramUpdate(NamedTuple):
    """The contribution of one entry to a histogram bin, for one output."""

    row_offset: int  # of the row in `data.row_major`
    sums: SimdVector  # a narrow sum vector
    stat_lane: int  # destination of its first statistic in a wide sum vector


@inline
def get_slot_stride(stats: NodeStats) -> int:
    """Return the number of lanes from one column's histogram to the next."""
    return 256 * stats.width + HISTOGRAM_PADDING


@inline
def make_histogram_update(
    data: CartData,
    entries: RecordArray,
    index: int,
    output: int,
    stats: NodeStats,
    workspace: Workspace,
) -> HistogramUpdate:
    """Return the update for `entries[index]`. It is zero if `index` is past the last entry."""
    upcoming_entry = entries[np.uint64(min(index + PREFETCH_DISTANCE, len(entries) - 1))]
    prefetch(data.row_major, np.int64(upcoming_entry.row) * data.row_stride)
    entry = entries[np.uint64(min(index, len(entries) - 1))]
    lanes = make_lane_indices(np.int64, VECTOR_LANES)
    target = get_target(data, entry, output)
    stat = output
    targets = full(target, np.float64, VECTOR_LANES)
    ones = full(1, np.float64, VECTOR_LANES)
    if not data.n_classes:
        unweighted = where(
            lanes == FIRST_STAT,
            targets - get_item(workspace.target_shifts, output),
            where(lanes < FIRST_STAT, ones, 0),
        )
    elif stats.is_narrow:
        # The class of entries[0] is the second statistic.
        unweighted = where(
            targets == entries[0].target,
            where(lanes == FIRST_STAT, 0, ones),
            where(lanes > FIRST_STAT, 0, ones),
        )
    else:
        unweighted = ones
        stat = get_item(workspace.class_to_stat, int(target))
    sums = where(lanes == ROW_COUNT, 1, unweighted * np.float64(entry.weight))
    if index >= len(entries):
        sums = full(0, np.float64, VECTOR_LANES)
    return HistogramUpdate(int(entry.row) * data.row_stride, sums, FIRST_STAT + stat)


@inline
def add_to_bin(
    histograms: Float64Array,
    slot_offset: int,
    bin_index: int,
    update: HistogramUpdate,
    width: int,
    output: int,
) -> None:
    """Add `update` to one bin. `width=0` selects the single-vector path for narrow sums."""
    if not width:
        narrow_offset = slot_offset + VECTOR_LANES * bin_index
        sums = load(histograms, narrow_offset, VECTOR_LANES) + update.sums
        store(histograms, narrow_offset, sums)
        return
    offset = slot_offset + width * bin_index
    if output == 0:  # WEIGHT and ROW_COUNT are shared by all outputs
        totals = load(histograms, offset, FIRST_STAT) + get_lower_half(update.sums)
        store(histograms, offset, totals)
    stat_offset = offset + update.stat_lane
    stat_sum = get_item(histograms, stat_offset) + get_lane(update.sums, FIRST_STAT)
    set_item(histograms, stat_offset, stat_sum)


@inline
def _accumulate_output(
    data: CartData,
    entries: RecordArray,
    columns: Int64Array,
    stats: NodeStats,
    workspace: Workspace,
    width: int,
    output: int,
) -> None:
    """Add all entries to the histograms of `columns`, for one output.

    The bins of four rows are loaded before any store, for CPUs that do not speculate loads past
    stores. Columns are the inner loop, so that rows in the same bin form no dependency chain.
    """
    bins = data.row_major
    histograms = workspace.histograms
    slot_stride = get_slot_stride(stats)
    for index in range(0, len(entries), 4):
        update0 = make_histogram_update(data, entries, index, output, stats, workspace)
        update1 = make_histogram_update(data, entries, index + 1, output, stats, workspace)
        update2 = make_histogram_update(data, entries, index + 2, output, stats, workspace)
        update3 = make_histogram_update(data, entries, index + 3, output, stats, workspace)
        for slot in range(len(columns)):
            column = get_item(columns, slot)
            slot_offset = slot * slot_stride
            bin_indices = (
                np.int64(get_item(bins, update0.row_offset + column)),
                np.int64(get_item(bins, update1.row_offset + column)),
                np.int64(get_item(bins, update2.row_offset + column)),
                np.int64(get_item(bins, update3.row_offset + column)),
            )
            add_to_bin(histograms, slot_offset, bin_indices[0], update0, width, output)
            add_to_bin(histograms, slot_offset, bin_indices[1], update1, width, output)
            add_to_bin(histograms, slot_offset, bin_indices[2], update2, width, output)
            add_to_bin(histograms, slot_offset, bin_indices[3], update3, width, output)
            if len(entries) <= MAX_ROWS_FOR_INLINE_FLAGS:
                for bin_index in bin_indices:
                    set_item(workspace.is_occupied, 256 * slot + bin_index, 1)
            if data.row_stride > 64:  # each column may be on a different cache line
                for next_index in range(index + 4, index + 8):
                    row = np.int64(entries[np.uint64(min(next_index, len(entries) - 1))].row)
                    prefetch(bins, row * data.row_stride + column)


@inline
def build_histograms(
    data: CartData,
    entries: RecordArray,
    columns: Int64Array,
    stats: NodeStats,
    workspace: Workspace,
) -> None:
    """Build the histogram and occupancy flags of `columns[slot]` in each slot."""
    if stats.is_narrow:
        _accumulate_output(data, entries, columns, stats, workspace, np.int64(0), np.int64(0))
    for output in range(0 if stats.is_narrow else len(workspace.target_shifts)):
        _accumulate_output(data, entries, columns, stats, workspace, stats.width, output)
    for slot in range(len(columns) if len(entries) > MAX_ROWS_FOR_INLINE_FLAGS else 0):
        for bin_index in range(data.bin_mapper.columns[columns[slot]].n_bins):
            offset = slot * get_slot_stride(stats) + bin_index * stats.width
            n_rows = get_item(workspace.histograms, offset + ROW_COUNT)
            set_item(workspace.is_occupied, 256 * slot + bin_index, n_rows > 0)


@inline
def _list_occupied_bins(slot: int, workspace: Workspace) -> int:
    """Convert a slot's flags to `workspace.occupied_bins` and clear them. Return the count.

    Bits are extracted in batches, because a loop over single bits mispredicts its exit in every
    word.
    """
    n_occupied = 0
    for first_bin in range(0, 256, 64):
        bits = pack_mask(load(workspace.is_occupied, 256 * slot + first_bin, 64) != 0)
        index = n_occupied
        store(workspace.is_occupied, 256 * slot + first_bin, full(0, np.uint8, 64))
        n_occupied += count_bits(bits)
        while True:
            for _ in range(BIT_SCAN_BATCH_SIZE):
                set_item(workspace.occupied_bins, index, first_bin + count_trailing_zeros(bits))
                bits &= bits - 1
                index += 1
            if not bits:
                break
    return n_occupied


@inline
def flush_histogram(slot: int, stats: NodeStats, workspace: Workspace) -> int:
    """Move a slot's histogram to `workspace.occupied_bins` and `workspace.cumulative_sums`.

    The slot is left all zero. Return the number of occupied bins.
    """
    histogram = workspace.histograms[slot * get_slot_stride(stats) :]
    width = stats.width
    n_occupied = _list_occupied_bins(slot, workspace)
    zeros = full(0.0, np.float64, VECTOR_LANES)
    for first_lane in range(0, width, VECTOR_LANES):
        running_sum = zeros
        store(workspace.cumulative_sums, first_lane, zeros)
        for index in range(n_occupied):
            offset = get_item(workspace.occupied_bins, index) * width + first_lane
            running_sum = running_sum + load(histogram, offset, VECTOR_LANES)
            store(workspace.cumulative_sums, (index + 1) * width + first_lane, running_sum)
            store(histogram, offset, zeros)
    return n_occupied
