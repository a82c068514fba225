"""CSR and CSC storage of bins, which omits the entries equal to their column's zero bin."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.simd import full, get_item, set_item, store
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import Int64Array, UInt8Array


class CompressedBins(NamedTuple):
    """The nonzeros of a binned matrix in CSR or CSC format."""

    indptr: Int64Array  # (n_rows + 1,) for CSR, (n_columns + 1,) for CSC
    indices: NDArray[np.int32]  # (n_nonzeros,) column or row indices, sorted within each slice
    codes: UInt8Array  # (n_nonzeros,) bin ^ zero_bin


EMPTY_COMPRESSED_BINS = CompressedBins(
    indptr=np.zeros(0, np.int64), indices=np.zeros(0, np.int32), codes=np.zeros(0, np.uint8)
)


class ColumnMajorBins(NamedTuple):
    """The column-major copy of the bins, which is used to partition rows."""

    dense: UInt8Array  # (n_columns, n_padded_rows); for a sparse matrix, a buffer for one column
    csc: CompressedBins  # EMPTY_COMPRESSED_BINS for a dense matrix
    zero_bins: UInt8Array  # (n_columns,)


@inline
def find_first_nonzero(bins: CompressedBins, major_index: int, min_index: int) -> int:
    """Return the offset of the first nonzero of slice `major_index` with index >= `min_index`."""
    low = get_item(bins.indptr, major_index)
    high = get_item(bins.indptr, major_index + 1)
    while low < high:
        middle = (low + high) >> 1
        is_before = get_item(bins.indices, middle) < min_index
        low, high = (middle + 1, high) if is_before else (low, middle)
    return low


@inline
def densify_column(
    column_major: ColumnMajorBins, column: int, first_word: int, n_words: int
) -> int:
    """Return the index into `column_major.dense` of the bins of `column`.

    A sparse column is expanded into `dense[0]`, but only for `n_words` words from `first_word`.
    """
    csc = column_major.csc
    if len(csc.indptr) == 0:
        return column
    bins = column_major.dense[0]
    zero_bin = column_major.zero_bins[column]
    start = first_word * ROWS_PER_WORD
    stop = min((first_word + n_words) * ROWS_PER_WORD, len(bins))
    for row in range(start, stop, ROWS_PER_WORD):
        store(bins, row, full(zero_bin, np.uint8, ROWS_PER_WORD))
    first_entry = find_first_nonzero(csc, column, start)
    stop_entry = find_first_nonzero(csc, column, stop)
    for entry in range(first_entry, stop_entry):
        set_item(bins, get_item(csc.indices, entry), get_item(csc.codes, entry) ^ zero_bin)
    return 0
