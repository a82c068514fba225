"""Path-dependent TreeSHAP, for ROWS_PER_WORD rows at a time.

For one feature on the path to a leaf, let z (the zero fraction) be the fraction of the training
weight that passes the path's splits on that feature, and let o (the one fraction) be 1 if the row
passes them all and 0 otherwise. With F = z (1 - t) + o t, a leaf of value v contributes to that
feature the integral over t in [0, 1] of v (o - z) / F times the product of every feature's F. The
integrand is a polynomial, so Gauss-Legendre quadrature is exact with half as many points as there
are distinct features on the path.

One depth-first traversal serves all leaves. Descending an edge updates the product. Ascending it
adds to the edge's feature the sum over the leaves below, times the edge's change to (o - z) / F.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.kernels.common.simd import (
    SimdVector,
    full,
    get_item,
    load,
    store,
    unpack_mask,
    where,
)
from fasttrees.kernels.predict.block_traversal import PackedTrees, compute_left_mask
from fasttrees.kernels.runtime import ThreadContext, inline, kernel, parallel, subroutine
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray, UInt8Array

# A node, and the edge that leads to it.
EDGE_DTYPE = np.dtype(
    [
        ("left", np.int64),  # index among the nodes of all trees; negative in a leaf
        ("feature", np.int64),  # the feature that the node splits on
        ("weight_fraction", np.float64),  # the node's fraction of its parent's weight
        ("parent", np.int64),
        ("depth", np.int64),
        ("previous_depth", np.int64),  # of the nearest edge above with the same feature, or 0
        ("n_features", np.int64),  # distinct features on the path from the root
        ("previous_z", np.float64),  # z of this edge's feature, before this edge
        ("reach", np.float64),  # the node's fraction of the root's weight
    ],
    align=True,
)
POINT_BATCH_SIZE = 8  # quadrature points evaluated in one traversal
VECTOR_WIDTH = 16

# Offsets into the float64 workspace of one depth. First, three arrays of shape (points, rows):
_PLANE_SIZE = POINT_BATCH_SIZE * ROWS_PER_WORD
PRODUCT = 0  # the quadrature weight times the product of F along the path
SUBTREE_SUM = _PLANE_SIZE  # the sum of value * product over the leaves below
DELTA = 2 * _PLANE_SIZE  # the edge's change to (o - z) / F; only for interaction values
# Then four arrays of shape (points,), for rows that had o = 1 before this edge. Each FAIL array
# directly follows its PASS array.
PASS_FACTOR = 3 * _PLANE_SIZE  # the edge's factor in the product, if the row passes it
FAIL_FACTOR = PASS_FACTOR + POINT_BATCH_SIZE
PASS_DELTA = FAIL_FACTOR + POINT_BATCH_SIZE  # the change to (o - z) / F, if the row passes it
FAIL_DELTA = PASS_DELTA + POINT_BATCH_SIZE
SHAP_WORKSPACE_SIZE = FAIL_DELTA + POINT_BATCH_SIZE

# Entries of the int64 state of one depth. A mask has one bit per row.
LEFT_MASK = 0  # rows that go left at the node
PASS_MASK = 1  # rows with o = 1 for the edge's feature, after this edge
PREVIOUS_PASS_MASK = 2  # the same before this edge
FEATURE = 3  # the edge's feature


class ShapPaths(NamedTuple):
    """The inputs of TreeSHAP that do not depend on the rows."""

    edges: RecordArray  # (n_nodes,) EDGE_DTYPE
    node_values: Float64Array  # (n_nodes, 2): leaf value, and sum of |leaf value| in the subtree
    trees: Int64Array  # (n_trees, 4): root, output, first quadrature point, number of points
    # (2, n_points): abscissas and weights. Each rule is padded to a multiple of POINT_BATCH_SIZE.
    quadrature: Float64Array


@kernel
def fill_path_statistics(edges: RecordArray) -> None:
    """Compute the fields of EDGE_DTYPE after the first three. They must be zero on entry."""
    for node_index in range(len(edges)):
        node = edges[node_index]
        if node.depth == 0:
            node.reach = 1.0
        if node.left < 0:
            continue
        previous = node
        while previous.depth and edges[previous.parent].feature != node.feature:
            previous = edges[previous.parent]
        for side in range(2):
            child = edges[node.left + side]
            child.parent = node_index
            child.depth = node.depth + 1
            child.previous_depth = previous.depth
            child.n_features = node.n_features + (previous.depth == 0)
            child.previous_z = (
                previous.previous_z * previous.weight_fraction if previous.depth else 1.0
            )
            child.reach = node.reach * child.weight_fraction


@inline
def _store_edge_terms(
    workspace: Float64Array, previous_z: float, weight_fraction: float, t: SimdVector
) -> None:
    """Store the PASS and FAIL terms of one edge at the quadrature points `t`."""
    z = previous_z * weight_fraction
    one_minus_t = 1 - t
    inverse_previous_f = 1 / (previous_z * one_minus_t + t)
    pass_f = z * one_minus_t + t
    previous_ratio = (1 - previous_z) * inverse_previous_f
    store(workspace, PASS_FACTOR, pass_f * inverse_previous_f)
    store(workspace, FAIL_FACTOR, z * one_minus_t * inverse_previous_f)
    store(workspace, PASS_DELTA, (1 - z) / pass_f - previous_ratio)
    store(workspace, FAIL_DELTA, -1 / one_minus_t - previous_ratio)


@inline
def _select_row_terms(
    workspace: Float64Array, pass_offset: int, state: Int64Array, first_row: int, default: float
) -> SimdVector:
    """Return each row's PASS or FAIL term, or `default` if it had o = 0 before this edge."""
    fail_term = full(get_item(workspace, pass_offset + POINT_BATCH_SIZE), np.float64, VECTOR_WIDTH)
    passed_before = unpack_mask(get_item(state, PREVIOUS_PASS_MASK) >> first_row, VECTOR_WIDTH)
    other_terms = where(passed_before, fail_term, default)
    passes = unpack_mask(get_item(state, PASS_MASK) >> first_row, VECTOR_WIDTH)
    return where(passes, get_item(workspace, pass_offset), other_terms)


@inline
def _add_vector(target: Float64Array, offset: int, values: SimdVector) -> None:
    store(target, offset, load(target, offset, VECTOR_WIDTH) + values)


@subroutine
def _add_interactions(
    workspaces: Float64Array, states: Int64Array, depth: int, n_points: int, out: Float64Array
) -> None:
    """Add to `out[feature]` the interaction of each feature above `depth` with that edge's."""
    workspace = workspaces[depth]
    for ancestor in range(1, depth):
        feature = states[ancestor, FEATURE]
        n_rows = ROWS_PER_WORD * (feature != states[depth, FEATURE])
        for first_row in range(0, n_rows, VECTOR_WIDTH):
            interaction = full(0, np.float64, VECTOR_WIDTH)
            for offset in range(first_row, n_points * ROWS_PER_WORD, ROWS_PER_WORD):
                subtree_sum = load(workspace, SUBTREE_SUM + offset, VECTOR_WIDTH)
                effect = subtree_sum * load(workspace, DELTA + offset, VECTOR_WIDTH)
                ancestor_delta = load(workspaces[ancestor], DELTA + offset, VECTOR_WIDTH)
                interaction = interaction + effect * ancestor_delta
            _add_vector(out, feature * ROWS_PER_WORD + first_row, interaction)


@inline
def _descend_edge(
    workspace: Float64Array,
    parent_workspace: Float64Array,
    state: Int64Array,
    weight_fraction: float,
    n_points: int,
    destination: int,
    scale: float,
) -> None:
    """Store the parent's product, times this edge's factor and `scale`, at `destination`."""
    for first_row in range(0, ROWS_PER_WORD, VECTOR_WIDTH):
        for point in range(n_points):
            offset = point * ROWS_PER_WORD + first_row
            factors = _select_row_terms(
                workspace, PASS_FACTOR + point, state, first_row, weight_fraction
            )
            product = load(parent_workspace, PRODUCT + offset, VECTOR_WIDTH)
            store(workspace, destination + offset, product * factors * scale)


@inline
def _ascend_edge(
    workspace: Float64Array,
    parent_workspace: Float64Array,
    state: Int64Array,
    n_points: int,
    out: Float64Array,
) -> None:
    """Add this edge's contribution to `out`, and its subtree sum to the parent's."""
    for first_row in range(0, ROWS_PER_WORD, VECTOR_WIDTH):
        contribution = full(0, np.float64, VECTOR_WIDTH)
        for point in range(n_points):
            offset = SUBTREE_SUM + point * ROWS_PER_WORD + first_row
            subtree_sum = load(workspace, offset, VECTOR_WIDTH)
            delta = _select_row_terms(workspace, PASS_DELTA + point, state, first_row, 0.0)
            contribution = contribution + subtree_sum * delta
            _add_vector(parent_workspace, offset, subtree_sum)
        _add_vector(out, first_row, contribution)


@subroutine
def _traverse_tree(
    packed: PackedTrees,
    paths: ShapPaths,
    root: int,
    first_point: int,
    n_points: int,
    bins: UInt8Array,
    first_row: int,
    workspaces: Float64Array,
    states: Int64Array,
    out: Float64Array,
) -> None:
    """Add one tree's contributions at one batch of quadrature points to `out`.

    `out` has shape (n_features, 1 or 1 + n_features, ROWS_PER_WORD): SHAP values, followed by
    interaction values if requested. Subtrees whose leaf values are all zero are skipped.
    """
    edges = paths.edges
    t = load(paths.quadrature, first_point, POINT_BATCH_SIZE)
    has_interactions = out.shape[1] > 1
    for offset in range(0, n_points * ROWS_PER_WORD, VECTOR_WIDTH):
        weight = paths.quadrature[1, first_point + offset // ROWS_PER_WORD]
        store(workspaces, PRODUCT + offset, full(weight, np.float64, VECTOR_WIDTH))
    states[0, PASS_MASK] = -1
    node = root
    while True:
        edge = edges[node]
        depth = edge.depth
        is_nonzero = paths.node_values[node, 1] > 0
        workspace = workspaces[depth]
        state = states[depth]
        if depth and is_nonzero:
            parent = edges[edge.parent]
            left_mask = states[depth - 1, LEFT_MASK]
            state[PREVIOUS_PASS_MASK] = states[edge.previous_depth, PASS_MASK]
            state[FEATURE] = parent.feature
            side_mask = left_mask if node == parent.left else ~left_mask
            state[PASS_MASK] = state[PREVIOUS_PASS_MASK] & side_mask
            _store_edge_terms(workspace, edge.previous_z, edge.weight_fraction, t)
            destination, scale = (
                (SUBTREE_SUM, paths.node_values[node, 0]) if edge.left < 0 else (PRODUCT, 1.0)
            )
            _descend_edge(
                workspace,
                workspaces[depth - 1],
                state,
                edge.weight_fraction,
                n_points,
                destination,
                scale,
            )
            for offset in range(0, n_points * ROWS_PER_WORD * has_interactions, VECTOR_WIDTH):
                pass_offset = PASS_DELTA + offset // ROWS_PER_WORD
                row = offset % ROWS_PER_WORD
                delta = _select_row_terms(workspace, pass_offset, state, row, 0.0)
                store(workspace, DELTA + offset, delta)
        if edge.left >= 0 and is_nonzero:
            state[LEFT_MASK] = compute_left_mask(packed, node, bins, first_row)
            for offset in range(0, n_points * ROWS_PER_WORD, VECTOR_WIDTH):
                store(workspace, SUBTREE_SUM + offset, full(0, np.float64, VECTOR_WIDTH))
            node = edge.left
            continue
        # Ascend until the node is a left child, then continue with its sibling.
        while depth:
            if is_nonzero:
                feature = states[depth, FEATURE]
                _ascend_edge(
                    workspaces[depth],
                    workspaces[depth - 1],
                    states[depth],
                    n_points,
                    out[feature, 0],
                )
                if has_interactions:
                    _add_interactions(workspaces, states, depth, n_points, out[feature, 1:])
            if node == edges[edges[node].parent].left:
                break
            node = edges[node].parent
            depth -= 1
            is_nonzero = True
        if depth == 0:
            return
        node += 1


@parallel
def _accumulate_word(
    worker: int,
    word: int,
    packed: PackedTrees,
    paths: ShapPaths,
    bins: UInt8Array,
    workspaces: Float64Array,
    states: Int64Array,
    out: Float64Array,
) -> None:
    for tree in range(len(paths.trees)):
        root = paths.trees[tree, 0]
        output = paths.trees[tree, 1]
        first_point = paths.trees[tree, 2]
        n_points = paths.trees[tree, 3]
        for point_offset in range(0, n_points, POINT_BATCH_SIZE):
            _traverse_tree(
                packed,
                paths,
                root,
                first_point + point_offset,
                min(POINT_BATCH_SIZE, n_points - point_offset),
                bins,
                word * ROWS_PER_WORD,
                workspaces[worker],
                states[worker],
                out[word, output],
            )


@kernel
def accumulate_shap_values(
    threads: ThreadContext,
    packed: PackedTrees,
    paths: ShapPaths,
    bins: UInt8Array,
    workspaces: Float64Array,
    states: Int64Array,
    out: Float64Array,
) -> None:
    """Add the SHAP values of the rows in `bins` to `out`.

    `out` has shape (n_words, n_outputs, n_features, 1 or 1 + n_features, ROWS_PER_WORD),
    `workspaces` (n_threads, max_depth + 1, SHAP_WORKSPACE_SIZE) and `states`
    (n_threads, max_depth + 1, 8).
    """
    arguments = (packed, paths, bins, workspaces, states, out)
    _accumulate_word(threads.driver_address, min(threads.n_threads, len(out)), len(out), arguments)
