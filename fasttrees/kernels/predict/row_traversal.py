"""Prediction for small batches: each row traverses each tree on its unbinned values."""

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.simd import get_item
from fasttrees.kernels.runtime import inline, kernel
from fasttrees.utils.typing import Float64Array, Int64Array, LeafIndexArray, RecordArray

# A leaf has an infinite threshold and is its own left child, so trees of different depths can be
# traversed in lockstep.
TRAVERSAL_NODE_DTYPE = np.dtype(
    [
        ("threshold", np.float64),  # NaN in a categorical split
        ("feature", np.uint32),
        ("left", np.uint32),  # index among the nodes of all trees
        ("first_category", np.uint32),  # offset of the sorted category codes that go left
        ("n_categories", np.uint32),
        ("missing_right", np.bool_),
    ],
    align=True,
)
# Trees traversed in lockstep. Independent branch-free traversals overlap their memory latency.
UNROLL_FACTOR = 4


@inline
def contains_category(categories: NDArray[np.int32], start: int, count: int, code: float) -> bool:
    """Binary search for `code` in `categories[start : start + count]`."""
    while count > 1:
        half = count >> 1
        start += half * (get_item(categories, start + half) <= code)
        count -= half
    return bool(count > 0 and get_item(categories, start) == code)


@inline
def _find_child(
    nodes: RecordArray, categories: NDArray[np.int32], row: Float64Array, node_index: int
) -> int:
    node = nodes[np.uint64(node_index)]
    value = row[node.feature]
    goes_right = value > node.threshold
    if node.threshold != node.threshold:  # NaN
        start = np.int64(node.first_category)
        count = np.int64(node.n_categories)
        goes_right = (value == value) & (not contains_category(categories, start, count, value))
    return np.int64(node.left) + (goes_right | ((value != value) & node.missing_right))


@kernel
def predict_rows(
    nodes: RecordArray,
    categories: NDArray[np.int32],
    values: Float64Array,
    trees: Int64Array,
    rows: Float64Array,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    """Add leaf values to `out` or, if `out` is empty, write leaf indices to `out_leaves`.

    `trees` holds the root node and the output of each tree, and its length is a multiple of
    UNROLL_FACTOR. `out` has shape (n_rows, n_outputs) and `out_leaves` (n_trees, n_rows).
    """
    for tree in range(0, len(trees), UNROLL_FACTOR):
        for row_index in range(len(rows)):
            row = rows[row_index]
            current = (trees[tree, 0], trees[tree + 1, 0], trees[tree + 2, 0], trees[tree + 3, 0])
            # A child's index exceeds its parent's, so the sum is constant only at four leaves.
            previous_sum = -1
            while current[0] + current[1] + current[2] + current[3] != previous_sum:
                previous_sum = current[0] + current[1] + current[2] + current[3]
                current = (
                    _find_child(nodes, categories, row, current[0]),
                    _find_child(nodes, categories, row, current[1]),
                    _find_child(nodes, categories, row, current[2]),
                    _find_child(nodes, categories, row, current[3]),
                )
            for member in range(UNROLL_FACTOR):
                if len(out):
                    out[row_index, trees[tree + member, 1]] += values[current[member]]
                elif tree + member < len(out_leaves):
                    out_leaves[tree + member, row_index] = current[member] - trees[tree + member, 0]
