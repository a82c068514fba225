"""Build a `BinMapper` from bin thresholds, and apply it to a feature matrix.

Bin indices are stored in uint8 columns. A feature with more bins than fit in one column spans
several consecutive columns.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.binning.layout import (
    CATEGORIES_PER_COLUMN,
    COLUMN_DTYPE,
    MAX_THRESHOLDS,
    NUMERIC,
    SEARCH_TABLE_FANOUT,
    SEARCH_TABLE_OFFSETS,
    SEARCH_TABLE_SIZE,
    THRESHOLDS_OFFSET,
    BinMapper,
)
from fasttrees.kernels.binning.map_to_bins import allocate_binning_buffers, map_chunks_to_bins
from fasttrees.kernels.common.memory import (
    ROWS_PER_CHUNK,
    allocate_aligned_zeros,
    copy_aligned,
    round_up,
)
from fasttrees.kernels.runtime import acquire_threads
from fasttrees.utils.typing import Float64Array, UInt8Array

MAX_ENTRIES_PER_CALL = 2**26  # about 0.1 s in a kernel, after which Python can handle Ctrl-C
MIN_ENTRIES_PER_THREAD = 2**15
MIN_CHUNKS_PER_CALL = 16
_THRESHOLD_SLOTS = SEARCH_TABLE_SIZE - THRESHOLDS_OFFSET

# The thresholds of a numeric feature, the number of categories that get a bin, or None for a
# feature that gets no column.
FeatureBinSpec: TypeAlias = Float64Array | int | None


def build_search_tables(column_thresholds: list[Float64Array]) -> Float64Array:
    """Return a search tree for each column, in the format of `BinMapper.search_tables`."""
    tables = allocate_aligned_zeros((len(column_thresholds), SEARCH_TABLE_SIZE), np.float64)
    tables += np.inf
    threshold_counts = np.array([*map(len, column_thresholds)], np.int64)
    is_threshold = np.arange(_THRESHOLD_SLOTS) < threshold_counts[:, None]
    tables[:, THRESHOLDS_OFFSET:][is_threshold] = np.concatenate([*column_thresholds, []])
    for depth, offset in enumerate(SEARCH_TABLE_OFFSETS[:-1], 1):
        n_keys = SEARCH_TABLE_FANOUT**depth
        step = _THRESHOLD_SLOTS // n_keys
        tables[:, offset : offset + n_keys] = tables[:, THRESHOLDS_OFFSET + step - 1 :: step]
    return tables


def _iter_feature_columns(spec: FeatureBinSpec) -> Iterator[tuple[int, Float64Array]]:
    """Yield (first category code or NUMERIC, thresholds) for each column of one feature."""
    if isinstance(spec, int):
        for start in range(0, max(spec, 1), CATEGORIES_PER_COLUMN):
            stop = min(spec, start + CATEGORIES_PER_COLUMN)
            yield start, np.arange(start, stop + 1, dtype=float) - 0.5
    elif spec is not None:
        for start in range(0, max(len(spec), 1), MAX_THRESHOLDS):
            yield NUMERIC, spec[start : start + MAX_THRESHOLDS]


def build_bin_mapper(specs: list[FeatureBinSpec]) -> BinMapper:
    """Lay out the columns of the features, given one entry of `specs` per feature."""
    column_records = []
    column_thresholds = []
    for feature, spec in enumerate(specs):
        for first_category, thresholds in _iter_feature_columns(spec):
            n_bins = len(thresholds) + 2  # includes the missing bin
            column_records.append((feature, n_bins, first_category, 0))
            column_thresholds.append(thresholds)
    columns = np.array(column_records, COLUMN_DTYPE)
    search_tables = build_search_tables(column_thresholds)
    columns["zero_bin"] = 1 + np.count_nonzero(search_tables[:, THRESHOLDS_OFFSET:] < 0, axis=1)
    first_column = np.searchsorted(columns["feature"], np.arange(len(specs) + 1))
    return BinMapper(columns, search_tables, first_column)


def ensure_writable(array: Array) -> Array:
    """Return `array`, or an aligned copy if it is read-only."""
    return array if array.flags.writeable else copy_aligned(array)


def ensure_writable_bin_mapper(bin_mapper: BinMapper) -> BinMapper:
    return BinMapper(*map(ensure_writable, bin_mapper))


def get_bin_upper_bounds(bin_mapper: BinMapper) -> Float64Array:
    """Return the largest value of each (column, bin). The entry of the missing bin is arbitrary."""
    return bin_mapper.search_tables[:, THRESHOLDS_OFFSET - 1 :]


def allocate_bins(n_columns: int, n_rows: int) -> UInt8Array:
    return allocate_aligned_zeros((n_columns, round_up(n_rows, ROWS_PER_CHUNK)), np.uint8)


def iter_chunk_ranges(n_rows: int, entries_per_row: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) chunk indices that cover about MAX_ENTRIES_PER_CALL entries each."""
    n_chunks = -(-n_rows // ROWS_PER_CHUNK)
    entries_per_chunk = ROWS_PER_CHUNK * max(1, entries_per_row)
    step = max(MIN_CHUNKS_PER_CALL, MAX_ENTRIES_PER_CALL // entries_per_chunk)
    for start in range(0, n_chunks, step):
        yield start, min(start + step, n_chunks)


def limit_thread_count(n_entries: int, n_threads: int) -> int:
    return max(1, min(n_threads, n_entries // MIN_ENTRIES_PER_THREAD))


def map_to_dense_bins(matrix: FeatureMatrix, bin_mapper: BinMapper, n_threads: int) -> UInt8Array:
    """Return the bin indices of `matrix`, of shape (n_columns, n_padded_rows)."""
    bins = allocate_bins(len(bin_mapper.columns), matrix.n_rows)
    descriptor = matrix.get_descriptor()
    with acquire_threads(limit_thread_count(bins.size, n_threads)) as threads:
        buffers = allocate_binning_buffers(threads)
        for start, stop in iter_chunk_ranges(matrix.n_rows, len(bins)):
            map_chunks_to_bins(threads, descriptor, bin_mapper, start, stop, buffers, bins)
    return bins


def find_high_cardinality_features(schema: Schema) -> list[int]:
    """Return the categorical features in which some categories may have no bin of their own."""
    return [
        index
        for index, feature in enumerate(schema)
        if feature.kind is FeatureKind.CATEGORY and len(feature.levels) > CATEGORIES_PER_COLUMN
    ]
