"""Trees as ONNX TreeEnsemble operators.

A categorical split is exported as a numeric split on an indicator column, which a table lookup
computes beforehand. TreeEnsemble supports set membership, but onnxruntime copies a subtree for
each member of a set, which takes exponential time and memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.schema.schema import Schema
from fasttrees.export.onnx_graph import ML_DOMAIN, GraphBuilder
from fasttrees.export.onnx_inputs import EncodedInputs
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets, concatenate_ranges
from fasttrees.utils.typing import Float64Array, Int64Array

# Approximate maximum of indicator columns per operator, because each row stores all of them.
INDICATOR_BATCH_SIZE = 256
# A sparser indicator table is stored as a hash map, which is slower but takes 16 bytes per key.
MAX_DENSE_ENTRIES_PER_KEY = 128
BRANCH_LEQ = 0  # TreeEnsemble's node mode for "value <= threshold"
# onnxruntime before 1.24 misreads a root whose leaf child and branch child have the same index.
# With this many unused leaves first, the index of the leaf child is always the larger.
N_UNUSED_LEAVES = 2


class CategoricalSplit(NamedTuple):
    """A hashable categorical split. Equal splits use the same indicator column."""

    feature: int
    missing_left: bool
    left_codes: bytes  # int32 codes of the categories that go left


class TreeBatch(NamedTuple):
    """The concatenated nodes of the trees of one operator, with only numeric splits."""

    tree_sizes: Array
    left: Array
    feature: Array
    threshold: Float64Array
    missing_left: Array
    value: Float64Array


def _find_categorical_splits(trees: TreeArrays) -> dict[int, CategoricalSplit]:
    """Return the categorical splits by node index."""
    offsets = np.append(0, np.cumsum(trees.n_levels))
    return {
        node: CategoricalSplit(
            feature=int(trees.feature[node]),
            missing_left=bool(trees.missing_left[node]),
            left_codes=trees.levels[offsets[node] : offsets[node + 1]].tobytes(),
        )
        for node in np.flatnonzero(trees.find_categorical_splits()).tolist()
    }


def _iter_tree_batches(
    trees: TreeArrays, tree_indices: Int64Array, splits_by_node: dict[int, CategoricalSplit]
) -> Iterator[tuple[slice, list[CategoricalSplit]]]:
    """Yield consecutive slices of `tree_indices`, each with its distinct categorical splits."""
    node_to_tree = trees.map_nodes_to_trees()
    splits_by_tree: dict[int, set[CategoricalSplit]] = {}
    for node, split in splits_by_node.items():
        splits_by_tree.setdefault(int(node_to_tree[node]), set()).add(split)
    start = 0
    batch_splits: set[CategoricalSplit] = set()
    for position, tree_index in enumerate(tree_indices.tolist()):
        if len(batch_splits) > INDICATOR_BATCH_SIZE:
            yield slice(start, position), sorted(batch_splits)
            start = position
            batch_splits = set()
        batch_splits.update(splits_by_tree.get(tree_index, ()))
    yield slice(start, len(tree_indices)), sorted(batch_splits)


def _add_feature_indicators(
    graph: GraphBuilder, lookup_indices: str, n_categories: int, splits: list[CategoricalSplit]
) -> str:
    """Add the indicators of the `splits` of one feature, with shape (n_rows, len(splits))."""
    # The table has row 0 for missing values, row code + 1 for each category, and one column per
    # split. These are the flat indices of its entries that go left.
    left_entries = []
    for column, split in enumerate(splits):
        rows = np.frombuffer(split.left_codes, np.int32).astype(np.int64) + 1
        if split.missing_left:
            rows = np.append(0, rows)
        left_entries.append(rows * len(splits) + column)
    keys = np.concatenate(left_entries)
    table_size = (n_categories + 1) * len(splits)
    if not len(keys) or table_size <= MAX_DENSE_ENTRIES_PER_KEY * len(keys):
        table = np.ones(table_size, np.uint8)
        table[keys] = 0
        return graph.add_node("Gather", table.reshape(-1, len(splits)), lookup_indices)
    row_starts = graph.add_node(
        "Unsqueeze", graph.add_node("Mul", lookup_indices, len(splits)), [1]
    )
    return graph.add_node(
        "LabelEncoder",
        graph.add_node("Add", row_starts, np.arange(len(splits))),
        domain=ML_DOMAIN,
        keys_tensor=keys,
        values_tensor=np.zeros(len(keys), np.int64),
        default_tensor=np.ones(1, np.int64),
    )


def _append_indicators(
    graph: GraphBuilder, inputs: EncodedInputs, schema: Schema, splits: list[CategoricalSplit]
) -> str:
    """Append to the input matrix one column per sorted split: 0 to go left, 1 to go right."""
    if not splits:
        return inputs.matrix
    indicator_blocks = []
    for feature in sorted({split.feature for split in splits}):
        feature_splits = [split for split in splits if split.feature == feature]
        indicators = _add_feature_indicators(
            graph, inputs.lookup_indices[feature], len(schema[feature].levels), feature_splits
        )
        indicator_blocks.append(graph.add_cast(indicators, np.float64))
    return graph.add_node("Concat", inputs.matrix, *indicator_blocks, axis=1)


def _add_tree_ensemble(
    graph: GraphBuilder, matrix: str, batch: TreeBatch, targets: Array, n_targets: int
) -> str:
    """Add a TreeEnsemble node in which tree i contributes to the column `targets[i]`.

    The operator numbers branch nodes and leaves separately. It requires each root to be a branch,
    so a single-leaf tree becomes a branch to two copies of that leaf. onnxruntime 1.21 to 1.29
    misreads a branch whose children are the same leaf.
    """
    roots = compute_start_offsets(batch.tree_sizes)
    is_leaf = batch.left == LEAF
    is_branch = ~is_leaf
    is_branch[roots] = True
    is_single_leaf = is_leaf & is_branch
    leaf_copies = is_leaf.astype(np.int64) + is_single_leaf
    branch_ids = np.cumsum(is_branch) - 1
    leaf_ids = N_UNUSED_LEAVES + compute_start_offsets(leaf_copies)
    child_ids = np.where(is_leaf, leaf_ids, branch_ids)
    left_children = (np.repeat(roots, batch.tree_sizes) + np.maximum(batch.left, 0))[is_branch]
    right_children = np.where(is_leaf[is_branch], left_children, left_children + 1)

    def select_leaves(node_values: Array) -> Array:
        return np.pad(node_values.repeat(leaf_copies), (N_UNUSED_LEAVES, 0))

    integer_attributes = {
        "tree_roots": branch_ids[roots],
        "nodes_featureids": np.maximum(batch.feature, 0)[is_branch],
        "nodes_missing_value_tracks_true": batch.missing_left[is_branch],
        "nodes_truenodeids": child_ids[left_children],
        "nodes_trueleafs": is_leaf[left_children],
        "nodes_falsenodeids": child_ids[right_children] + is_single_leaf[is_branch],
        "nodes_falseleafs": is_leaf[right_children],
        "leaf_targetids": select_leaves(np.repeat(targets, batch.tree_sizes)),
    }
    return graph.add_node(
        "TreeEnsemble",
        matrix,
        domain=ML_DOMAIN,
        n_targets=n_targets,
        nodes_modes=np.full(len(left_children), BRANCH_LEQ, np.uint8),
        nodes_splits=np.where(is_leaf, 0.0, batch.threshold)[is_branch],
        leaf_weights=select_leaves(batch.value),
        **{name: values.astype(np.int64).tolist() for name, values in integer_attributes.items()},
    )


def _add_vector_leaf_trees(
    graph: GraphBuilder, matrix: str, batch: TreeBatch, leaf_vectors: Float64Array
) -> str:
    """Add the sum of trees whose leaves hold the rows of `leaf_vectors`.

    A TreeEnsemble leaf contributes to only one target. Each tree therefore outputs the index of
    its leaf, and a Gather node looks up the vector.
    """
    n_trees = len(batch.tree_sizes)
    indexed_batch = batch._replace(value=np.cumsum(batch.left == LEAF) - 1.0)
    leaf_indices = _add_tree_ensemble(graph, matrix, indexed_batch, np.arange(n_trees), n_trees)
    vectors = graph.add_node("Gather", leaf_vectors, graph.add_cast(leaf_indices, np.int64))
    return graph.add_node("ReduceSum", vectors, [1], keepdims=0)


def add_trees(
    graph: GraphBuilder, inputs: EncodedInputs, ensemble: Ensemble, per_draw: bool
) -> str:
    """Add the sum of the trees, with one column per output, or per BART draw if `per_draw`."""
    trees = ensemble._trees
    draws = ensemble._draws if per_draw else None
    if draws is None:
        tree_indices = np.arange(len(trees))
        targets = trees.output.astype(np.int64)
        n_targets = len(ensemble.base)
    else:
        tree_indices = draws.tree_indices.ravel().astype(np.int64)
        targets = np.arange(len(tree_indices)) // draws.tree_indices.shape[1]
        n_targets = len(draws)
    tree_sizes = trees.size[tree_indices]
    node_offsets = np.append(0, np.cumsum(tree_sizes))
    node_indices = concatenate_ranges(trees.compute_root_indices()[tree_indices], tree_sizes)
    node_values: Float64Array = trees.value[node_indices]
    if draws is not None:
        is_leaf = trees.left[node_indices] == LEAF
        node_values[is_leaf] = draws.leaf_values.astype(np.float64) * draws.value_scale

    splits_by_node = _find_categorical_splits(trees)
    total = None
    for tree_slice, splits in _iter_tree_batches(trees, tree_indices, splits_by_node):
        node_slice = slice(node_offsets[tree_slice.start], node_offsets[tree_slice.stop])
        nodes = node_indices[node_slice]
        batch = TreeBatch(
            tree_sizes=tree_sizes[tree_slice],
            left=trees.left[nodes],
            feature=trees.feature[nodes],
            threshold=trees.threshold[nodes],
            missing_left=trees.missing_left[nodes],
            value=node_values[node_slice],
        )
        # Redirect each categorical split to its indicator column.
        indicator_columns = {
            split: column for column, split in enumerate(splits, ensemble._n_inputs)
        }
        is_categorical = (batch.left != LEAF) & np.isnan(batch.threshold)
        batch.feature[is_categorical] = [
            indicator_columns[splits_by_node[node]] for node in nodes[is_categorical].tolist()
        ]
        batch.threshold[is_categorical] = 0.5

        matrix = _append_indicators(graph, inputs, ensemble.schema, splits)
        if trees.has_vectors:
            leaf_vectors = trees.build_leaf_matrix(n_targets)[nodes[batch.left == LEAF]].toarray()
            batch_sum = _add_vector_leaf_trees(graph, matrix, batch, leaf_vectors)
        else:
            batch_sum = _add_tree_ensemble(graph, matrix, batch, targets[tree_slice], n_targets)
        total = batch_sum if total is None else graph.add_node("Add", total, batch_sum)
    assert total is not None
    return total
