"""One-row predictors that a user's Numba code can call. The model is a compile-time constant.

Unlike kernels, these functions allocate, and they are not cached because each is for one model.

Small trees use bit masks as in QuickScorer (Lucchese et al., 2015), which avoids the dependent
loads of a traversal. A tree's leaves are bits, numbered from left to right. Each split that a row
fails clears the leaves under its left child, and the row's leaf is the lowest bit that remains.
The combined effect of all splits on one feature is precomputed for each interval between their
thresholds, so a feature costs one binary search and one vectorized AND over a tile of trees.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.simd import count_trailing_zeros
from fasttrees.kernels.predict.row_traversal import predict_rows
from fasttrees.utils.typing import Float64Array, Int64Array

TreeSum = Callable[[Float64Array, Float64Array], None]  # adds one row's leaves to its raw scores

_compile = numba.njit(nogil=True, error_model="numpy")


class LeafMasks(NamedTuple):
    """The tables of the mask algorithm. A segment holds the intervals of one feature in a tile."""

    tile_indptr: Int64Array  # the segments of each tile
    segment_features: Int64Array
    segment_indptr: Int64Array  # the entries of `upper_bounds` and rows of `masks` of each segment
    upper_bounds: Float64Array  # inclusive; a segment ends with inf, and NaN for a missing value
    masks: NDArray[np.signedinteger]  # (n_intervals, tile_size)
    leaf_values: Float64Array  # (n_trees, bits per mask)
    outputs: Int64Array  # (n_trees,)


class LeafVectorMatrix(NamedTuple):
    """Vector leaves as a CSR matrix with one row per node. `roots` is empty for scalar leaves."""

    roots: Int64Array
    indptr: Int64Array
    outputs: NDArray[np.int32]
    values: Float64Array


def make_mask_sum(tables: LeafMasks) -> TreeSum:
    """Return a function that adds scalar leaves, which it finds with bit masks."""
    tile_indptr, features, segment_indptr, upper_bounds, masks, leaf_values, outputs = tables
    n_tiles = len(tile_indptr) - 1
    n_trees = len(outputs)
    n_segments = len(features)
    n_search_steps = int(np.diff(segment_indptr).max() - 2).bit_length()
    tile_size = masks.shape[1]
    mask_type = masks.dtype.type
    has_one_output = not outputs.any()

    @_compile
    def add_trees(row: Float64Array, raw: Float64Array) -> None:
        # The binary searches advance in lockstep, so that their loads overlap.
        intervals = np.empty(n_segments, np.int64)
        for segment in range(n_segments):
            is_missing = np.isnan(row[features[segment]])
            intervals[segment] = segment_indptr[segment + is_missing] - is_missing
        for shift in range(n_search_steps - 1, -1, -1):
            for segment in range(n_segments):
                probe = min(intervals[segment] + (1 << shift), segment_indptr[segment + 1]) - 1
                is_above = upper_bounds[np.uint64(probe)] < row[np.uint64(features[segment])]
                intervals[segment] += is_above << shift

        remaining = np.empty(tile_size, mask_type)
        for tile in range(n_tiles):
            for member in range(tile_size):
                remaining[member] = -1
            for segment in range(tile_indptr[tile], tile_indptr[tile + 1]):
                mask_row = np.uint64(intervals[np.uint64(segment)])
                for member in range(tile_size):
                    remaining[member] &= masks[mask_row, member]
            for member in range(min(tile_size, n_trees - tile * tile_size)):
                tree = np.uint64(tile * tile_size + member)
                leaf = np.uint64(count_trailing_zeros(np.int64(remaining[member])))
                raw[0 if has_one_output else outputs[tree]] += leaf_values[tree, leaf]

    return add_trees


def make_traversal_sum(traversal_trees: tuple[Any, ...], vectors: LeafVectorMatrix) -> TreeSum:
    """Return a function for any trees. `traversal_trees` are the arguments of `predict_rows`."""
    roots, indptr, outputs, values = vectors
    n_vector_trees = len(roots)

    @_compile
    def add_trees(row: Float64Array, raw: Float64Array) -> None:
        rows = np.empty((1, len(row)))
        for column in range(len(row)):
            rows[0, column] = row[column]
        out = raw.reshape((1, len(raw)))[: 0 if n_vector_trees else 1]
        leaves = np.empty((n_vector_trees, 1), np.int32)
        predict_rows(*traversal_trees, rows, out, leaves)
        for tree in range(n_vector_trees):
            node = roots[tree] + leaves[tree, 0]
            for entry in range(indptr[node], indptr[node + 1]):
                raw[outputs[entry]] += values[entry]

    return add_trees


def make_row_predictor(
    add_trees: TreeSum,
    n_inputs: int,
    base: Float64Array,
    divisor: float,
    offset: int,
    exposure: int,
) -> Callable[[Float64Array], Any]:
    """Return the predictor. `offset` and `exposure` are feature indices, or -1 if not set."""
    n_outputs = len(base)
    message = f"row must have the {n_inputs} values of one row of encode_features."

    @_compile
    def predict_outputs(row: Float64Array) -> Float64Array:
        if len(row) != n_inputs:
            raise ValueError(message)
        row_offset = row[offset] if offset >= 0 else 0.0
        if exposure >= 0:
            row_offset += np.log(row[exposure])
        raw = np.empty(n_outputs)
        for output in range(n_outputs):
            raw[output] = base[output] + row_offset
        add_trees(row, raw)
        for output in range(n_outputs):
            raw[output] /= divisor
        return raw

    @_compile
    def predict_one_output(row: Float64Array) -> float:
        return predict_outputs(row)[0]

    return predict_outputs if n_outputs > 1 else predict_one_output
