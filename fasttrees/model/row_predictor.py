"""Selects the algorithm of `Ensemble.compile_predictor`, and builds its tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.common.memory import round_up
from fasttrees.kernels.predict.row_predictor import (
    LeafMasks,
    LeafVectorMatrix,
    TreeSum,
    make_mask_sum,
    make_row_predictor,
    make_traversal_sum,
)
from fasttrees.model.compile_trees import compile_traversal_trees
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.tree_arrays import (
    LEAF,
    TreeArrays,
    compute_indptr,
    compute_start_offsets,
    concatenate_ranges,
    count_leaves,
)
from fasttrees.utils.typing import Float64Array, Int64Array

MAX_MASK_LEAVES = 64
MAX_TILE_SIZE = 128  # a tile's tables grow with the square of its number of trees
TILE_ALIGNMENT = 8  # masks per vector
MAX_MASK_COUNT = 2**25  # of all tiles; a larger model is traversed


def _number_leaves(trees: TreeArrays) -> tuple[Int64Array, Int64Array]:
    """Return for each node its leftmost leaf, and for each split the bits of its left leaves."""
    splits = np.flatnonzero(trees.left != LEAF)
    left_children = (trees.left + trees.map_nodes_to_roots())[splits]
    pairs = list(zip(splits.tolist(), left_children.tolist(), strict=True))
    leaf_counts = [1] * len(trees.left)
    for node, left in reversed(pairs):
        leaf_counts[node] = leaf_counts[left] + leaf_counts[left + 1]
    first_leaves = [0] * len(trees.left)
    left_bits = [0] * len(trees.left)
    for node, left in pairs:
        first_leaves[left] = first_leaves[node]
        first_leaves[left + 1] = first_leaves[node] + leaf_counts[left]
        left_bits[node] = ((1 << leaf_counts[left]) - 1) << first_leaves[node]
    return np.array(first_leaves), np.array(left_bits, np.int64)  # bit 63 is never a left leaf


def _evaluate_splits(
    trees: TreeArrays, nodes: Int64Array, code_starts: Int64Array
) -> tuple[Float64Array, Array]:
    """Return the intervals of the splits `nodes` on one feature, and where each goes left.

    The results are a segment of `upper_bounds`, and a mask of shape (n_intervals, n_nodes).
    """
    thresholds = trees.threshold[nodes]
    codes = trees.levels[concatenate_ranges(code_starts[nodes], trees.n_levels[nodes])]
    # The bounds code - 1 and code give each category an interval of its own.
    bounds = np.unique(np.concatenate([thresholds, codes - 1, codes, [np.inf, np.nan]]))
    goes_left = bounds[:, None] <= thresholds
    code_columns = np.repeat(np.arange(len(nodes)), trees.n_levels[nodes])
    goes_left[np.searchsorted(bounds, codes), code_columns] = True
    goes_left[-1] = trees.missing_left[nodes]
    return bounds, goes_left


def _build_leaf_masks(trees: TreeArrays, tile_size: int) -> LeafMasks:
    n_bits = 32 if count_leaves(trees.size).max() <= 32 else 64
    mask_dtype = np.dtype(f"int{n_bits}")
    first_leaves, left_bits = _number_leaves(trees)
    node_trees = trees.map_nodes_to_trees()
    is_leaf = trees.left == LEAF
    leaf_values = np.zeros((len(trees), n_bits))
    leaf_values[node_trees[is_leaf], first_leaves[is_leaf]] = trees.value[is_leaf]

    code_starts = compute_start_offsets(trees.n_levels)
    segment_counts = []
    features: list[int] = []
    upper_bounds = []
    masks = []
    for first_tree in range(0, len(trees), tile_size):
        members = node_trees - first_tree
        splits = np.flatnonzero(~is_leaf & (members >= 0) & (members < tile_size))
        tile_features = np.unique(trees.feature[splits]).tolist()
        for feature in tile_features:
            nodes = splits[trees.feature[splits] == feature]
            bounds, goes_left = _evaluate_splits(trees, nodes, code_starts)
            segment_masks = np.full((tile_size, len(bounds)), -1, mask_dtype)
            for node, node_goes_left in zip(nodes, goes_left.T, strict=True):
                segment_masks[members[node], ~node_goes_left] &= ~int(left_bits[node])
            upper_bounds.append(bounds)
            masks.append(segment_masks.T)
        features += tile_features
        segment_counts.append(len(tile_features))
    return LeafMasks(
        tile_indptr=compute_indptr(np.array(segment_counts)),
        segment_features=np.array(features, np.int64),
        segment_indptr=compute_indptr(np.array([len(bounds) for bounds in upper_bounds])),
        upper_bounds=np.concatenate(upper_bounds),
        masks=np.ascontiguousarray(np.concatenate(masks)),
        leaf_values=leaf_values,
        outputs=trees.output.astype(np.int64),
    )


def _make_tree_sum(trees: TreeArrays) -> TreeSum:
    tile_size = min(round_up(len(trees), TILE_ALIGNMENT), MAX_TILE_SIZE)
    n_splits = np.count_nonzero(trees.left != LEAF)
    estimated_mask_count = (n_splits + 2 * len(trees.levels)) * tile_size
    has_small_trees = count_leaves(trees.size).max() <= MAX_MASK_LEAVES and not trees.has_vectors
    if has_small_trees and 0 < estimated_mask_count <= MAX_MASK_COUNT:
        return make_mask_sum(_build_leaf_masks(trees, tile_size))
    vectors = LeafVectorMatrix(
        roots=trees.compute_root_indices()[: len(trees) if trees.has_vectors else 0],
        indptr=compute_indptr(trees.n_entries),
        outputs=trees.entry_output.copy(),
        values=trees.entry_value.copy(),
    )
    return make_traversal_sum(tuple(compile_traversal_trees(trees)), vectors)


def build_row_predictor(
    trees: TreeArrays,
    base: Float64Array,
    is_average: bool,
    transform: FeatureTransform,
    n_inputs: int,
) -> Callable[[Float64Array], Any]:
    """Return a Numba function from one row of `n_inputs` values to its raw prediction."""
    return make_row_predictor(
        _make_tree_sum(trees),
        n_inputs,
        base=np.array(base, np.float64),
        divisor=float(len(trees) if is_average else 1),
        offset=-1 if transform.offset is None else transform.offset,
        exposure=-1 if transform.exposure is None else transform.exposure,
    )
