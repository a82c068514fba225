"""The row-major copy of the bins, from which histograms are built.

A dense matrix is cut into tiles of at most TILE_COLUMNS columns, each stored row by row. A mostly
zero matrix is stored like CSR, with the accumulator index of each nonzero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.binning.sparse import CompressedBins
from fasttrees.kernels.common.memory import (
    CACHE_LINE_BYTES,
    ROWS_PER_CHUNK,
    ROWS_PER_WORD,
    allocate_aligned_zeros,
    round_up,
)
from fasttrees.kernels.common.simd import count_trailing_zeros, load, pack_mask, set_item, store
from fasttrees.kernels.runtime import ThreadContext, kernel, parallel
from fasttrees.utils.typing import Int64Array, RecordArray, UInt8Array

TILE_COLUMNS = 32  # the accumulators of one tile take 140 kB, which fits in the L2 cache
UNROLL_FACTOR = 4  # the bins of a row are accumulated in groups of this size
# Accumulators per column of a tile. It is slightly above 256, so that the low bins of adjacent
# columns map to different cache sets.
TILE_COLUMN_STRIDE = 276
BIN_GROUP_SIZE = 8  # histogram bins per vector load
# Sparse rows are padded to a positive multiple of UNROLL_FACTOR with this index, which is never
# read.
PADDING_BIN_INDEX = 0
# Up to this many rows each thread gets whole tiles, because moving accumulators between cores
# would dominate the run time.
TILE_PARALLEL_ROW_THRESHOLD = 30_000
MAX_SPARSE_DENSITY = 0.2  # below this fraction of nonzeros, the sparse layout is faster than tiles


class RowMajorBins(NamedTuple):
    """Bins in row-major order, as dense tiles or in the sparse layout."""

    tiles: UInt8Array  # (n_tiles, n_padded_rows * tile_width); empty if sparse
    tile_width: int  # 0 if sparse
    indptr: Int64Array  # (n_padded_rows + 1,) offsets into bin_indices, if sparse
    bin_indices: NDArray[np.uint32]  # column_offsets[column] + bin of each nonzero, if sparse
    column_offsets: Int64Array  # (n_columns + 1,) index of each column's first accumulator


def build_row_major_bins(
    threads: ThreadContext, bins: UInt8Array, columns: RecordArray
) -> RowMajorBins:
    """Convert the column-major `bins` to the faster layout. Both give the same histograms."""
    n_columns, n_rows = bins.shape
    zero_bins = columns["zero_bin"][:, None].astype(np.uint8)
    estimated_density = (bins[:, :: n_rows // ROWS_PER_CHUNK] != zero_bins).mean()
    if n_columns * (MAX_SPARSE_DENSITY - estimated_density) > 1:
        return _build_sparse_layout(threads, bins, columns)
    n_tiles = -(-n_columns // TILE_COLUMNS)
    if n_rows <= TILE_PARALLEL_ROW_THRESHOLD and n_columns > 2 * UNROLL_FACTOR * threads.n_threads:
        n_tiles = round_up(n_tiles, threads.n_threads)
    tile_width = round_up(-(-n_columns // n_tiles), UNROLL_FACTOR)
    n_tiles = -(-n_columns // tile_width)
    # Every load reads TILE_COLUMNS bytes whatever tile_width is, so the last row needs padding.
    tiles = allocate_aligned_zeros((n_tiles, n_rows * tile_width + CACHE_LINE_BYTES), np.uint8)
    _transpose_bins(threads, bins, tile_width, tiles)
    return RowMajorBins(
        tiles=tiles,
        tile_width=tile_width,
        indptr=np.zeros(1, np.int64),
        bin_indices=np.zeros(0, np.uint32),
        column_offsets=np.arange(n_tiles * tile_width + 1) * TILE_COLUMN_STRIDE,
    )


def build_single_tile(threads: ThreadContext, bins: UInt8Array) -> tuple[UInt8Array, int]:
    """Return all columns of `bins` as one flat tile, and its width.

    A width up to a cache line is rounded up to a power of two, so that no row spans two lines.
    """
    n_columns, n_rows = bins.shape
    tile_width = 1 << (n_columns - 1).bit_length() if n_columns <= CACHE_LINE_BYTES else n_columns
    tiles = allocate_aligned_zeros((1, n_rows * tile_width), np.uint8)
    _transpose_bins(threads, bins, tile_width, tiles)
    return tiles[0], tile_width


def compute_histogram_offsets(columns: RecordArray) -> Int64Array:
    """Return the n_columns + 1 offsets of columns padded to a multiple of BIN_GROUP_SIZE bins."""
    padded_sizes = -(-columns["n_bins"] // BIN_GROUP_SIZE) * BIN_GROUP_SIZE
    return np.concatenate([[0], np.cumsum(padded_sizes)])


def _allocate_sparse_layout(nonzero_counts: Int64Array, columns: RecordArray) -> RowMajorBins:
    padded_counts = np.maximum(-(-nonzero_counts // UNROLL_FACTOR), 1) * UNROLL_FACTOR
    indptr = np.concatenate([[0], np.cumsum(padded_counts)])
    return RowMajorBins(
        tiles=np.zeros((0, 0), np.uint8),
        tile_width=0,
        indptr=indptr,
        bin_indices=np.full(indptr[-1] + 2 * UNROLL_FACTOR, PADDING_BIN_INDEX, np.uint32),
        # The first group of accumulators is reserved for the padding and the sum over all rows.
        column_offsets=BIN_GROUP_SIZE + compute_histogram_offsets(columns),
    )


def _build_sparse_layout(
    threads: ThreadContext, bins: UInt8Array, columns: RecordArray
) -> RowMajorBins:
    nonzero_counts = np.zeros(bins.shape[1], np.int64)
    no_offsets = np.zeros(0, np.int64)
    _scan_nonzeros(threads, bins, columns, no_offsets, nonzero_counts, np.zeros(0, np.uint32))
    row_major = _allocate_sparse_layout(nonzero_counts, columns)
    cursors = row_major.indptr.copy()
    _scan_nonzeros(threads, bins, columns, row_major.column_offsets, cursors, row_major.bin_indices)
    return row_major


def build_row_major_from_csr(csr: CompressedBins, columns: RecordArray) -> RowMajorBins:
    """Convert `csr` to the sparse layout."""
    row_major = _allocate_sparse_layout(np.diff(csr.indptr), columns)
    _copy_nonzeros(csr, columns, row_major)
    return row_major


@kernel
def _copy_nonzeros(csr: CompressedBins, columns: RecordArray, row_major: RowMajorBins) -> None:
    for row in range(len(csr.indptr) - 1):
        shift = row_major.indptr[row] - csr.indptr[row]
        for entry in range(csr.indptr[row], csr.indptr[row + 1]):
            column = csr.indices[entry]
            bin_index = csr.codes[entry] ^ columns[column].zero_bin
            row_major.bin_indices[entry + shift] = row_major.column_offsets[column] + bin_index


@parallel
def _transpose_chunk(
    worker: int, chunk: int, bins: UInt8Array, tile_width: int, tiles: UInt8Array
) -> None:
    n_columns, n_rows = bins.shape
    for column in range(n_columns):
        offset = column // tile_width * tiles.shape[1] + column % tile_width
        for row in range(chunk * ROWS_PER_CHUNK, (chunk + 1) * ROWS_PER_CHUNK):
            store(tiles, offset + row * tile_width, load(bins, column * n_rows + row, 1))


@kernel
def _transpose_bins(
    threads: ThreadContext, bins: UInt8Array, tile_width: int, tiles: UInt8Array
) -> None:
    n_chunks = bins.shape[1] // ROWS_PER_CHUNK
    _transpose_chunk(threads.driver_address, threads.n_threads, n_chunks, (bins, tile_width, tiles))


@parallel
def _scan_chunk_nonzeros(
    worker: int,
    chunk: int,
    bins: UInt8Array,
    columns: RecordArray,
    column_offsets: Int64Array,
    cursors: Int64Array,
    bin_indices: NDArray[np.uint32],
) -> None:
    for column in range(len(columns)):
        column_bins = bins[column]
        for start in range(chunk * ROWS_PER_CHUNK, (chunk + 1) * ROWS_PER_CHUNK, ROWS_PER_WORD):
            nonzeros = pack_mask(
                load(column_bins, start, ROWS_PER_WORD) != columns[column].zero_bin
            )
            while nonzeros:
                row = start + count_trailing_zeros(nonzeros)
                nonzeros &= nonzeros - 1
                if len(bin_indices):
                    set_item(bin_indices, cursors[row], column_offsets[column] + column_bins[row])
                cursors[row] += 1


@kernel
def _scan_nonzeros(
    threads: ThreadContext,
    bins: UInt8Array,
    columns: RecordArray,
    column_offsets: Int64Array,
    cursors: Int64Array,
    bin_indices: NDArray[np.uint32],
) -> None:
    """Write each nonzero to `bin_indices[cursors[row]]` and increment the cursor.

    If `bin_indices` is empty, only the cursors are incremented, which counts the nonzeros.
    """
    arguments = (bins, columns, column_offsets, cursors, bin_indices)
    n_chunks = bins.shape[1] // ROWS_PER_CHUNK
    _scan_chunk_nonzeros(threads.driver_address, threads.n_threads, n_chunks, arguments)
