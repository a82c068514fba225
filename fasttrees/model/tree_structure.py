"""Parents, depths, decision paths and pruned copies of one tree."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fasttrees.kernels.predict.tree_structure import (
    ChildIndices,
    NodeMask,
    fill_decision_paths,
    fill_parents_and_depths,
    list_reachable_nodes,
)
from fasttrees.model.tree_arrays import (
    LEAF,
    LEAF_FIELD_VALUES,
    LENGTH_FIELDS,
    PER_TREE_FIELDS,
    TreeArrays,
    compute_start_offsets,
    concatenate_ranges,
    make_tree_arrays,
)
from fasttrees.utils.typing import Int64Array


def compute_parents_and_depths(left: ChildIndices) -> tuple[Int64Array, Int64Array]:
    """Return the parent and the depth of each node. The root has parent -1 and depth 0."""
    parents = np.empty(len(left), np.int64)
    depths = np.empty(len(left), np.int64)
    fill_parents_and_depths(left.copy(), parents, depths)
    return parents, depths


def build_decision_paths(left: ChildIndices, nodes: NDArray[np.integer]) -> sparse.csr_matrix:
    """Return a matrix of shape (len(nodes), n_nodes) that is 1 at each node and its ancestors."""
    parents, depths = compute_parents_and_depths(left)
    path_ends = np.cumsum(depths[nodes] + 1)
    path_nodes = np.empty(path_ends[-1], np.int32)
    fill_decision_paths(parents, nodes.astype(np.int64), path_ends, path_nodes)
    csr_arrays = (np.ones(len(path_nodes), np.int64), path_nodes, np.append(0, path_ends))
    return sparse.csr_matrix(csr_arrays, (len(nodes), len(left)))


def find_reachable_nodes(
    left: ChildIndices, is_pruned: NodeMask
) -> tuple[Int64Array, ChildIndices]:
    """Return the nodes that remain when those in `is_pruned` become leaves, and their `left`.

    The nodes are in breadth-first order, and the returned `left` is renumbered to match.
    """
    order = np.empty(len(left), np.int64)
    new_left = np.empty(len(left), np.int32)
    n_nodes = list_reachable_nodes(left, is_pruned, order, new_left)
    return order[:n_nodes], new_left[:n_nodes]


def collapse_splits(tree: TreeArrays, is_pruned: NodeMask, n_outputs: int) -> TreeArrays:
    """Return a copy of `tree` in which the nodes in `is_pruned` are leaves."""
    order, left = find_reachable_nodes(tree.left.copy(), is_pruned)
    is_leaf = left == LEAF
    arrays = {
        name: array[order]
        for name, array in tree.to_dict().items()
        if name not in PER_TREE_FIELDS and name not in LENGTH_FIELDS and len(array)
    }
    for name, leaf_value in (LEAF_FIELD_VALUES | {"n_levels": 0}).items():
        arrays[name][is_leaf] = leaf_value
    category_starts = compute_start_offsets(tree.n_levels)[order]
    arrays["levels"] = tree.levels[concatenate_ranges(category_starts, arrays["n_levels"])]
    arrays["left"] = left
    pruned = make_tree_arrays(size=[len(order)], output=tree.output, group=tree.group, **arrays)
    if not tree.has_vectors:
        return pruned
    leaf_vectors = tree.compute_node_values(n_outputs)[order] * is_leaf[:, None]
    return pruned.replace_leaf_vectors(sparse.csr_array(leaf_vectors))
