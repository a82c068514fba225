"""Map feature values to bin indices."""

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.binning.layout import (
    SEARCH_TABLE_FANOUT,
    SEARCH_TABLE_OFFSETS,
    SEARCH_TABLE_SIZE,
    THRESHOLDS_OFFSET,
    BinMapper,
)
from fasttrees.kernels.binning.strided_input import (
    CSR_DATA,
    CSR_INDICES,
    CSR_INDPTR,
    ArrayDescriptor,
    read_as_float64,
)
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, allocate_aligned_zeros
from fasttrees.kernels.common.simd import (
    convert,
    count_bits,
    full,
    get_item,
    load,
    make_lane_indices,
    pack_mask,
    set_item,
    store,
    where,
)
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel, subroutine
from fasttrees.utils.typing import Float64Array, UInt8Array

BUFFER_SIZE = 4 * ROWS_PER_CHUNK
# Up to this many entries of a search table, a vectorized linear scan beats descending the tree.
MAX_LINEAR_SCAN_ENTRIES = 15


def allocate_binning_buffers(threads: ThreadContext) -> Float64Array:
    """Return one scratch buffer per thread for `map_chunk_to_bins`."""
    return allocate_aligned_zeros((threads.n_threads, BUFFER_SIZE), np.float64)


@inline
def _find_child(search_tables: Float64Array, depth_offset: int, node: int, value: float) -> int:
    """Return the child of `node` that contains `value`. One compare fits any CPU's vectors."""
    keys = load(search_tables, depth_offset + SEARCH_TABLE_FANOUT * node, SEARCH_TABLE_FANOUT)
    return SEARCH_TABLE_FANOUT * node + count_bits(pack_mask(keys < value))


@inline
def _count_thresholds_below(search_tables: Float64Array, table_start: int, value: float) -> int:
    """Return how many thresholds of the table at flat index `table_start` are below `value`."""
    count = 0
    for depth_offset in SEARCH_TABLE_OFFSETS:
        count = _find_child(search_tables, table_start + depth_offset, count, value)
    return count


@subroutine
def map_chunk_to_bins(
    source: ArrayDescriptor,
    bin_mapper: BinMapper,
    first_row: int,
    buffer: Float64Array,
    out: UInt8Array,
    out_offset: int,
) -> None:
    """Write the bins of ROWS_PER_CHUNK rows from `first_row` to `out[:, out_offset:]`."""
    n_rows = min(ROWS_PER_CHUNK, source.n_rows - first_row)
    search_tables = bin_mapper.search_tables
    for column in range(len(bin_mapper.columns)):
        out_start = column * out.shape[1] + out_offset
        if source.is_sparse:
            zero_bin = bin_mapper.columns[column].zero_bin
            store(out, out_start, full(zero_bin, np.uint8, ROWS_PER_CHUNK))
            continue
        feature = bin_mapper.columns[column].feature
        read_as_float64(source.arrays, feature, first_row, buffer[:n_rows])
        store(out, out_start, full(0, np.uint8, ROWS_PER_CHUNK))

        # Start with a linear scan of the deepest depth that has few enough entries.
        n_entries = bin_mapper.columns[column].n_bins - 2
        scan_depth = len(SEARCH_TABLE_OFFSETS) - 1
        while n_entries > MAX_LINEAR_SCAN_ENTRIES:
            n_entries //= SEARCH_TABLE_FANOUT
            scan_depth -= 1
        table = search_tables[column, SEARCH_TABLE_OFFSETS[scan_depth] :]
        for row in range(0, n_rows, 16):
            values = load(buffer, row, 16)
            n_below = full(0, np.int64, 16)
            for entry in range(n_entries):
                n_below = where(values > get_item(table, entry), n_below + 1, n_below)
            store(out, out_start + row, convert(n_below, np.uint8))

        # Rows are the inner loop, so that no compare depends on the preceding one.
        for depth in range(scan_depth + 1, len(SEARCH_TABLE_OFFSETS)):
            table = search_tables[column, SEARCH_TABLE_OFFSETS[depth] :]
            for row in range(n_rows):
                child = _find_child(table, 0, get_item(out, out_start + row), get_item(buffer, row))
                set_item(out, out_start + row, child)

        # Turn threshold counts into bins. NaN and padding rows get MISSING_BIN.
        for row in range(0, n_rows, 32):
            inputs = load(buffer, row, 32)
            counts = load(out, out_start + row, 32)
            is_present = (inputs == inputs) & (make_lane_indices(np.int16, 32) < n_rows - row)
            store(out, out_start + row, where(is_present, counts + 1, 0))
    if not source.is_sparse:
        return

    # Every entry holds its column's zero bin. Overwrite those of the stored values.
    features = buffer[:ROWS_PER_CHUNK]
    values = buffer[ROWS_PER_CHUNK : 2 * ROWS_PER_CHUNK]
    indptr = buffer[2 * ROWS_PER_CHUNK : 2 * ROWS_PER_CHUNK + n_rows + 1]
    read_as_float64(source.arrays, np.int64(CSR_INDPTR), first_row, indptr)
    row = 0
    stop = int(indptr[n_rows])
    for start in range(int(indptr[0]), stop, ROWS_PER_CHUNK):
        count = min(ROWS_PER_CHUNK, stop - start)
        read_as_float64(source.arrays, np.int64(CSR_INDICES), start, features[:count])
        read_as_float64(source.arrays, np.int64(CSR_DATA), start, values[:count])
        for entry in range(count):
            while indptr[row + 1] <= start + entry:
                row += 1
            feature = int(features[entry])
            value = values[entry]
            first_column = bin_mapper.first_column
            for column in range(first_column[feature], first_column[feature + 1]):
                n_below = _count_thresholds_below(search_tables, column * SEARCH_TABLE_SIZE, value)
                out[column, out_offset + row] = (value == value) + n_below


@parallel
def _map_chunk_task(
    worker: int,
    item: int,
    source: ArrayDescriptor,
    bin_mapper: BinMapper,
    first_chunk: int,
    buffers: Float64Array,
    out: UInt8Array,
) -> None:
    first_row = (first_chunk + item) * ROWS_PER_CHUNK
    map_chunk_to_bins(source, bin_mapper, first_row, buffers[worker], out, first_row)


@kernel
def map_chunks_to_bins(
    threads: ThreadContext,
    source: ArrayDescriptor,
    bin_mapper: BinMapper,
    first_chunk: int,
    stop_chunk: int,
    buffers: Float64Array,
    out: UInt8Array,
) -> None:
    """Bin chunks [first_chunk, stop_chunk) into `out`, of shape (n_columns, n_padded_rows)."""
    arguments = (source, bin_mapper, first_chunk, buffers, out)
    _map_chunk_task(threads.driver_address, threads.n_threads, stop_chunk - first_chunk, arguments)


@kernel
def map_nonzeros_to_bins(
    source: ArrayDescriptor, bin_mapper: BinMapper, buffer: Float64Array, out: UInt8Array
) -> None:
    """Write `bin ^ zero_bin` to `out` for each stored value of a CSR matrix.

    Every feature must occupy exactly one column. `buffer` has shape (2, ROWS_PER_CHUNK).
    """
    for start in range(0, len(out), ROWS_PER_CHUNK):
        count = min(ROWS_PER_CHUNK, len(out) - start)
        read_as_float64(source.arrays, np.int64(CSR_INDICES), start, buffer[0, :count])
        read_as_float64(source.arrays, np.int64(CSR_DATA), start, buffer[1, :count])
        for entry in range(count):
            column = int(buffer[0, entry])
            value = buffer[1, entry]
            table_start = column * SEARCH_TABLE_SIZE
            n_below = _count_thresholds_below(bin_mapper.search_tables, table_start, value)
            bin_index = (value == value) + n_below
            out[start + entry] = bin_index ^ bin_mapper.columns[column].zero_bin


@kernel
def flag_unsampled_values(
    source: ArrayDescriptor,
    sampled_values: Float64Array,
    bounds: Float64Array,
    buffer: Float64Array,
    flags: NDArray[np.bool_],
) -> None:
    """Set `flags[chunk, feature]` where a dense matrix may hold a value that its subsample lacks.

    That is a value outside `bounds[feature] = (low, high)` or, if those are NaN, a value absent
    from the search table `sampled_values[feature]`.
    """
    for chunk in range(len(flags)):
        first_row = chunk * ROWS_PER_CHUNK
        values = buffer[: min(ROWS_PER_CHUNK, source.n_rows - first_row)]
        for feature in range(len(sampled_values)):
            read_as_float64(source.arrays, feature, first_row, values)
            low = bounds[feature, 0]
            high = bounds[feature, 1]
            table_start = feature * SEARCH_TABLE_SIZE
            has_unsampled = False
            if low <= high:
                for row in range(len(values)):
                    has_unsampled |= (values[row] < low) | (values[row] > high)
            else:
                for row in range(len(values)):
                    value = values[row]
                    rank = _count_thresholds_below(sampled_values, table_start, value)
                    successor = get_item(sampled_values, table_start + THRESHOLDS_OFFSET + rank)
                    # Infinity always matches the table's padding, so it is always flagged.
                    has_unsampled |= (value == value) & ((value != successor) | (value == np.inf))
            flags[chunk, feature] = has_unsampled
