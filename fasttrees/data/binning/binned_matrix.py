"""Dense, sparse and lazy storage of bin indices.

Every format has shape (n_columns, n_padded_rows): rows are padded to a multiple of ROWS_PER_CHUNK.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from scipy import sparse

from fasttrees.data.binning.bin_mapper import (
    allocate_bins,
    ensure_writable,
    get_bin_upper_bounds,
    map_to_dense_bins,
)
from fasttrees.data.feature_matrix import (
    Array,
    ColumnarFeatureMatrix,
    FeatureMatrix,
    SparseFeatureMatrix,
    get_stored_values,
    replace_columns,
)
from fasttrees.kernels.binning.layout import MAX_THRESHOLDS, MISSING_BIN, NUMERIC, BinMapper
from fasttrees.kernels.binning.map_to_bins import map_nonzeros_to_bins
from fasttrees.kernels.binning.sparse import CompressedBins
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, round_up
from fasttrees.utils.limits import MAX_DENSIFIED_ENTRIES, check_limit
from fasttrees.utils.typing import Float64Array, Int64Array, UInt8Array

MAX_SPARSE_DENSITY = 0.01  # largest fraction of entries outside the zero bin for sparse storage
SPARSE_COLUMN_THRESHOLD = 200  # up to this many columns, dense storage is cheap and always used


def _to_compressed_bins(matrix: sparse.csr_array | sparse.csc_array) -> CompressedBins:
    return CompressedBins(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data
    )


@dataclass(frozen=True, eq=False)
class SparseBinnedMatrix:
    """Stores only the entries outside each column's zero bin, the bin that contains 0.0."""

    matrix: sparse.csr_array  # (n_padded_rows, n_columns): bin index XOR the column's zero bin
    zero_bins: UInt8Array  # (n_columns,)

    def __reduce__(self) -> tuple[Any, ...]:
        # This omits the cached entries, which joblib would pass on as read-only arrays.
        return SparseBinnedMatrix, (self.matrix, self.zero_bins)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[::-1]

    @property
    def size(self) -> int:
        """The cost of one pass, comparable to the `size` of a dense array."""
        return self.matrix.nnz + sum(self.shape)

    @functools.cached_property
    def csr_entries(self) -> CompressedBins:
        return _to_compressed_bins(self.matrix)

    @functools.cached_property
    def csc_entries(self) -> CompressedBins:
        return _to_compressed_bins(self.matrix.tocsc())


class LazyBinnedMatrix(Protocol):
    """A uint8 array that is stored elsewhere, such as on the workers of a cluster.

    Indexing and `np.concatenate` return lazy arrays, and `np.asarray` fetches the values.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int: ...

    def __getitem__(self, key: Any, /) -> "LazyBinnedMatrix": ...

    def __array__(self) -> UInt8Array: ...


BinnedMatrix: TypeAlias = UInt8Array | SparseBinnedMatrix | LazyBinnedMatrix


def check_densified_size(n_entries: int) -> None:
    check_limit(n_entries, MAX_DENSIFIED_ENTRIES, "sparse matrix entries to store densely")


def _count_max_unique_values(matrix: SparseFeatureMatrix) -> int:
    """Return the largest number of unique values in a feature that may exceed one column."""
    entry_counts = np.bincount(matrix.matrix.indices)
    value_counts = [
        np.count_nonzero(~np.isnan(np.unique(get_stored_values(matrix, feature))))
        for feature in np.flatnonzero(entry_counts > MAX_THRESHOLDS).tolist()
    ]
    return int(max(value_counts, default=0))


def requires_dense_bins(matrix: SparseFeatureMatrix, max_bins: int) -> bool:
    """Return whether the bins of numeric features are certain to need dense storage.

    Unlike `build_binned_matrix`, this decides without fitting a `BinMapper`.
    """
    if matrix.n_features <= SPARSE_COLUMN_THRESHOLD:
        return True
    if matrix.matrix.nnz > MAX_SPARSE_DENSITY * matrix.n_rows * matrix.n_features:
        return True
    max_column_bins = MAX_THRESHOLDS + 1
    return max_bins > max_column_bins and _count_max_unique_values(matrix) > max_column_bins


def _compute_max_sparse_entries(bin_mapper: BinMapper, n_rows: int) -> float:
    """Return the largest entry count for sparse storage, or -1 if `bin_mapper` rules it out."""
    columns = bin_mapper.columns
    has_one_column_per_feature = len(columns) == len(bin_mapper.first_column) - 1
    if (
        len(columns) > SPARSE_COLUMN_THRESHOLD
        and has_one_column_per_feature
        and (columns["first_category"] == NUMERIC).all()
    ):
        return MAX_SPARSE_DENSITY * n_rows * len(columns)
    return -1


def _get_zero_bins(bin_mapper: BinMapper) -> UInt8Array:
    return bin_mapper.columns["zero_bin"].astype(np.uint8)


def _pad_sparse_rows(matrix: sparse.csr_array, zero_bins: UInt8Array) -> SparseBinnedMatrix:
    """Pad the rows of `matrix` in place, and wrap it."""
    matrix.resize(round_up(matrix.shape[0], ROWS_PER_CHUNK), matrix.shape[1])
    return SparseBinnedMatrix(matrix, zero_bins)


def build_binned_matrix(
    matrix: FeatureMatrix, bin_mapper: BinMapper, n_threads: int
) -> UInt8Array | SparseBinnedMatrix:
    """Bin `matrix`. The result is sparse only for sparse input within MAX_SPARSE_DENSITY."""
    if not isinstance(matrix, SparseFeatureMatrix):
        return map_to_dense_bins(matrix, bin_mapper, n_threads)
    csr = matrix.matrix
    if csr.nnz > _compute_max_sparse_entries(bin_mapper, matrix.n_rows):
        check_densified_size(matrix.n_rows * matrix.n_features)
        return map_to_dense_bins(matrix, bin_mapper, n_threads)
    entries = np.empty(csr.nnz, np.uint8)
    map_nonzeros_to_bins(
        matrix.get_descriptor(), bin_mapper, np.empty((2, ROWS_PER_CHUNK)), entries
    )
    binned = sparse.csr_array((entries, csr.indices.copy(), csr.indptr.copy()), csr.shape)
    binned.eliminate_zeros()
    return _pad_sparse_rows(binned, _get_zero_bins(bin_mapper))


def select_bin_storage(
    bins: BinnedMatrix, n_rows: int, bin_mapper: BinMapper
) -> UInt8Array | SparseBinnedMatrix:
    """Convert `bins` to sparse or dense storage by their density, whatever the input format was."""
    max_entries = _compute_max_sparse_entries(bin_mapper, n_rows)
    if isinstance(bins, SparseBinnedMatrix):
        return bins if bins.matrix.nnz <= max_entries else to_dense_bins(bins)
    dense = to_dense_bins(bins)
    if max_entries < 0:
        return dense
    zero_bins = _get_zero_bins(bin_mapper)
    indptr = [0]
    row_indices = []
    entries = []
    for column, zero_bin in zip(dense, zero_bins.tolist(), strict=True):
        column_entries = column[:n_rows] ^ zero_bin
        indptr.append(indptr[-1] + int(np.count_nonzero(column_entries)))
        if indptr[-1] > max_entries:
            return dense
        rows = np.flatnonzero(column_entries)
        row_indices.append(rows)
        entries.append(column_entries[rows])
    csc = sparse.csc_array(
        (np.concatenate(entries), np.concatenate(row_indices), np.array(indptr)),
        (n_rows, len(dense)),
    )
    return _pad_sparse_rows(csc.tocsr(), zero_bins)


def to_dense_bins(bins: BinnedMatrix) -> UInt8Array:
    """Return `bins` as an aligned in-memory array. A dense array is not copied."""
    if isinstance(bins, np.ndarray):
        return bins
    if isinstance(bins, SparseBinnedMatrix):
        check_densified_size(bins.shape[0] * bins.shape[1])
        dense = bins.matrix.T.toarray(out=allocate_bins(*bins.shape))
        return np.bitwise_xor(dense, bins.zero_bins[:, None], out=dense)
    dense = allocate_bins(*bins.shape)
    dense[:] = np.asarray(bins)
    return dense


def ensure_writable_bins(bins: BinnedMatrix) -> BinnedMatrix:
    """Return `bins`, or a copy if it is in read-only memory."""
    if isinstance(bins, np.ndarray):
        return ensure_writable(bins)
    if isinstance(bins, SparseBinnedMatrix):
        arrays = [bins.matrix.data, bins.matrix.indices, bins.matrix.indptr, bins.zero_bins]
        if not all(array.flags.writeable for array in arrays):
            return SparseBinnedMatrix(bins.matrix.copy(), bins.zero_bins.copy())
    return bins


def fetch_bins(bins: BinnedMatrix) -> UInt8Array | SparseBinnedMatrix:
    """Return `bins` in the memory of this process. Sparse bins stay sparse."""
    return bins if isinstance(bins, SparseBinnedMatrix) else to_dense_bins(bins)


def concatenate_lazy_rows(parts: list[LazyBinnedMatrix]) -> LazyBinnedMatrix:
    """Concatenate unpadded `parts` along the rows, and pad. At least one part must be lazy."""
    n_padding_rows = -sum(part.shape[1] for part in parts) % ROWS_PER_CHUNK
    padding = np.zeros((parts[0].shape[0], n_padding_rows), np.uint8)
    return np.concatenate([*parts, padding], axis=1)


def take_rows(bins: BinnedMatrix, rows: Int64Array) -> BinnedMatrix:
    if isinstance(bins, SparseBinnedMatrix):
        return _pad_sparse_rows(bins.matrix[rows], bins.zero_bins)
    if not isinstance(bins, np.ndarray):
        return concatenate_lazy_rows([bins[:, rows]])
    subset = allocate_bins(len(bins), len(rows))
    for source, destination in zip(bins, subset, strict=True):
        source.take(rows, out=destination[: len(rows)], mode="clip")
    return subset


def concatenate_rows(parts: Iterable[tuple[BinnedMatrix, int]], n_rows: int) -> BinnedMatrix:
    """Concatenate (bins, row count) pairs of `n_rows` in total, in the format of the first.

    Dense parts are consumed one at a time, so a generator keeps the peak memory near the result's.
    """
    parts = iter(parts)
    first, n_first_rows = next(parts)
    if isinstance(first, SparseBinnedMatrix):
        matrices = [first.matrix[:n_first_rows]]
        for bins, row_count in parts:
            if isinstance(bins, SparseBinnedMatrix):
                entries = bins.matrix
            else:
                entries = to_dense_bins(bins).T ^ first.zero_bins
            matrices.append(sparse.csr_array(entries[:row_count]))
        return _pad_sparse_rows(sparse.vstack(matrices, "csr"), first.zero_bins)
    if not isinstance(first, np.ndarray):
        unpadded = [first[:, :n_first_rows]]
        for bins, row_count in parts:
            array = to_dense_bins(bins) if isinstance(bins, SparseBinnedMatrix) else bins
            unpadded.append(array[:, :row_count])
        return concatenate_lazy_rows(unpadded)
    result = allocate_bins(len(first), n_rows)
    result[:, :n_first_rows] = first[:, :n_first_rows]
    offset = n_first_rows
    for bins, row_count in parts:
        result[:, offset : offset + row_count] = to_dense_bins(bins)[:, :row_count]
        offset += row_count
    return result


def select_columns(
    bins: BinnedMatrix, extra_bins: UInt8Array, column_indices: Int64Array
) -> BinnedMatrix:
    """Select `column_indices` from the columns of `bins` followed by those of `extra_bins`."""
    if isinstance(bins, SparseBinnedMatrix) and column_indices.max() < bins.shape[0]:
        return SparseBinnedMatrix(bins.matrix[:, column_indices], bins.zero_bins[column_indices])
    if not isinstance(bins, np.ndarray | SparseBinnedMatrix):
        return np.concatenate([bins, extra_bins])[column_indices]
    columns = [*to_dense_bins(bins), *extra_bins]
    result = allocate_bins(len(column_indices), bins.shape[1])
    return np.stack([columns[index] for index in column_indices], out=result)


def find_columns_with_missing(bins: BinnedMatrix, n_rows: int) -> UInt8Array:
    """Return a flag for each column: 1 if it has a missing value."""
    if not isinstance(bins, SparseBinnedMatrix):
        min_bins = np.min(bins[:, :n_rows], axis=1)  # lazy bins are reduced where they are stored
        return (np.asarray(min_bins) == MISSING_BIN).view(np.uint8)
    columns = bins.matrix.indices
    flags = np.zeros(bins.shape[0], np.uint8)
    flags[columns[bins.matrix.data == bins.zero_bins[columns] ^ MISSING_BIN]] = 1
    return flags


def decode_feature_bins(
    bins: BinnedMatrix, n_rows: int, bin_mapper: BinMapper, feature: int
) -> Float64Array:
    """Return a value in each row's bin: the bin's upper bound, or the category code."""
    start, stop = bin_mapper.first_column[feature : feature + 2].tolist()
    if isinstance(bins, SparseBinnedMatrix):
        columns = bins.matrix[:n_rows, start:stop].T.toarray() ^ bins.zero_bins[start:stop, None]
    else:
        columns = np.asarray(bins[start:stop, :n_rows])
    upper_bounds = get_bin_upper_bounds(bin_mapper)[start:stop]
    values = np.min(
        [bounds.take(column) for bounds, column in zip(upper_bounds, columns, strict=True)], axis=0
    )
    values[columns[0] == MISSING_BIN] = np.nan
    return values if bin_mapper.columns[start]["first_category"] == NUMERIC else values - 0.5


def decode_bins(
    bins: BinnedMatrix, n_rows: int, bin_mapper: BinMapper, exact_values: dict[int, Array]
) -> FeatureMatrix:
    """Decode every feature, except that the features in `exact_values` take those values."""
    if isinstance(bins, SparseBinnedMatrix):
        csr = bins.matrix[:n_rows]
        bin_indices = csr.data ^ bins.zero_bins[csr.indices]
        upper_bounds = get_bin_upper_bounds(bin_mapper)[csr.indices, bin_indices]
        values = np.where(bin_indices == MISSING_BIN, np.nan, upper_bounds)
        decoded = sparse.csr_array((values, csr.indices, csr.indptr), csr.shape)
        return replace_columns(SparseFeatureMatrix(decoded), exact_values)
    columns = []
    for feature in range(len(bin_mapper.first_column) - 1):
        if feature in exact_values:
            columns.append(exact_values[feature])
        else:
            columns.append(decode_feature_bins(bins, n_rows, bin_mapper, feature))
    return ColumnarFeatureMatrix(columns)
