"""Converts TreeArrays to the memory layout of each prediction kernel."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.data.binning.bin_mapper import FeatureBinSpec, build_bin_mapper
from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.binning.layout import (
    CATEGORIES_PER_COLUMN,
    FIRST_CATEGORY_BIN,
    MAX_THRESHOLDS,
    MISSING_BIN,
    BinMapper,
)
from fasttrees.kernels.common.memory import round_up
from fasttrees.kernels.predict.block_traversal import (
    CATEGORICAL_TEST,
    COLUMN_SHIFT,
    LEAF_TEST,
    LEFT_SHIFT,
    MAX_COLUMNS,
    MAX_TREE_NODES,
    WIDTH_SHIFT,
    PackedTrees,
)
from fasttrees.kernels.predict.branchless import (
    MAX_BRANCHLESS_LEAVES,
    STEP_DTYPE,
    TREE_BATCH_SIZE,
    BranchlessTrees,
)
from fasttrees.kernels.predict.row_traversal import TRAVERSAL_NODE_DTYPE, UNROLL_FACTOR
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets, count_leaves
from fasttrees.utils.limits import check_limit
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray


class TraversalTrees(NamedTuple):
    """The leading arguments of `predict_rows`."""

    nodes: RecordArray  # TRAVERSAL_NODE_DTYPE
    categories: NDArray[np.int32]
    values: Float64Array
    trees: Int64Array  # (n_padded_trees, 2): root node and output


class _BinRanges(NamedTuple):
    """Inclusive ranges of bins that go left, each at one node and in one byte column."""

    nodes: Int64Array
    columns: Int64Array
    low: Int64Array
    high: Int64Array


def compile_traversal_trees(trees: TreeArrays) -> TraversalTrees:
    """Return the layout for row traversal.

    One extra leaf of value 0 is the root of the trees that pad the count to UNROLL_FACTOR.
    """
    n_nodes = len(trees.feature)
    nodes = np.zeros(n_nodes + 1, TRAVERSAL_NODE_DTYPE)
    nodes["threshold"] = np.inf
    nodes["left"] = np.arange(n_nodes + 1)
    split_fields: dict[str, Array] = {
        "threshold": trees.threshold,
        "feature": trees.feature,
        "left": trees.map_nodes_to_roots() + trees.left,
        "first_category": compute_start_offsets(trees.n_levels),
        "n_categories": trees.n_levels,
        "missing_right": ~trees.missing_left,
    }
    is_split = trees.feature != LEAF
    for name, values in split_fields.items():
        np.copyto(nodes[name][:-1], values, casting="unsafe", where=is_split)
    roots_and_outputs = np.full((round_up(len(trees), UNROLL_FACTOR), 2), (n_nodes, 0), np.int64)
    roots_and_outputs[: len(trees), 0] = trees.compute_root_indices()
    roots_and_outputs[: len(trees), 1] = trees.output
    return TraversalTrees(
        nodes=nodes,
        categories=trees.levels.copy(),
        values=np.append(trees.value, 0.0),
        trees=roots_and_outputs,
    )


def _find_multi_column_splits(trees: TreeArrays) -> NDArray[np.bool_]:
    """Return the mask of the nodes whose categories span several byte columns."""
    has_categories = trees.n_levels > 0
    counts = trees.n_levels[has_categories]
    starts = compute_start_offsets(counts)
    first_columns = trees.levels[starts] // CATEGORIES_PER_COLUMN
    last_columns = trees.levels[starts + counts - 1] // CATEGORIES_PER_COLUMN
    is_multi_column = np.zeros_like(has_categories)
    is_multi_column[has_categories] = first_columns != last_columns
    return is_multi_column


def supports_branchless(trees: TreeArrays) -> bool:
    """Return whether every tree has at most MAX_BRANCHLESS_LEAVES leaves.

    A split on several byte columns is excluded too, as it can take thousands of steps.
    """
    has_small_trees = trees.size.max(initial=1) < 2 * MAX_BRANCHLESS_LEAVES
    return bool(has_small_trees and not _find_multi_column_splits(trees).any())


def _build_split_bin_mapper(trees: TreeArrays, n_inputs: int) -> tuple[BinMapper, Int64Array]:
    """Return a BinMapper whose thresholds are those of the splits.

    Also return the rank of each node's threshold among the distinct thresholds of its feature.
    """
    splits = np.flatnonzero(trees.feature != LEAF)
    split_features = trees.feature[splits].astype(np.min_scalar_type(n_inputs))  # sorts faster
    sorted_splits = splits[np.argsort(split_features, kind="stable")]
    split_counts = np.bincount(split_features)
    used_features = np.flatnonzero(split_counts)
    starts = compute_start_offsets(split_counts)[used_features]
    splits_by_feature = np.split(sorted_splits, starts)[1:]
    n_categories = np.zeros(n_inputs, np.int64)
    category_features = np.repeat(trees.feature, trees.n_levels)
    np.maximum.at(n_categories, category_features, trees.levels + np.int64(1))

    bin_specs: list[FeatureBinSpec] = [None] * n_inputs
    threshold_ranks = np.zeros(len(trees.feature), np.int64)
    for feature, nodes in zip(used_features, splits_by_feature, strict=True):
        if np.isnan(trees.threshold[nodes[0]]):
            bin_specs[feature] = int(n_categories[feature])
        else:
            thresholds, ranks = np.unique(trees.threshold[nodes], return_inverse=True)
            bin_specs[feature] = thresholds
            threshold_ranks[nodes] = ranks
    return build_bin_mapper(bin_specs), threshold_ranks


def _compute_numeric_ranges(
    trees: TreeArrays, bin_mapper: BinMapper, threshold_ranks: Int64Array
) -> _BinRanges:
    """Return one range per numeric split."""
    nodes = np.flatnonzero(~np.isnan(trees.threshold))
    columns, ranks_in_column = np.divmod(threshold_ranks[nodes], MAX_THRESHOLDS)
    columns += bin_mapper.first_column[trees.feature[nodes]]
    low = np.where(trees.missing_left[nodes], MISSING_BIN, 1)
    return _BinRanges(nodes=nodes, columns=columns, low=low, high=ranks_in_column + 1)


def _compute_category_ranges(trees: TreeArrays, bin_mapper: BinMapper) -> _BinRanges:
    """Return one range per run of consecutive category codes that go left."""
    nodes = np.repeat(np.arange(len(trees.feature)), trees.n_levels)
    columns, codes = np.divmod(trees.levels.astype(np.int64), CATEGORIES_PER_COLUMN)
    columns += bin_mapper.first_column[trees.feature[nodes]]
    is_boundary = np.ones(len(nodes) + 1, np.bool_)
    is_boundary[1:-1] = (np.diff(nodes) != 0) | (np.diff(columns) != 0) | (np.diff(codes) != 1)
    is_first = is_boundary[:-1]
    is_last = is_boundary[1:]
    bins = codes + FIRST_CATEGORY_BIN
    return _BinRanges(
        nodes=nodes[is_first], columns=columns[is_first], low=bins[is_first], high=bins[is_last]
    )


def _compute_missing_category_ranges(trees: TreeArrays, bin_mapper: BinMapper) -> _BinRanges:
    """Return one range per categorical split that sends missing values left."""
    nodes = np.flatnonzero(trees.find_categorical_splits() & trees.missing_left)
    columns = bin_mapper.first_column[trees.feature[nodes]]
    bins = np.full(len(nodes), MISSING_BIN)
    return _BinRanges(nodes=nodes, columns=columns, low=bins, high=bins)


def assign_leaf_indices(trees: TreeArrays) -> tuple[Int64Array, Int64Array]:
    """Return the branchless kernel's leaf index of the rows in each node and in its left child.

    The k-th split of a tree assigns index k to its left child, and its right child inherits the
    index of the split. The second array is meaningful only at splits.
    """
    is_split = trees.feature != LEAF
    roots = trees.map_nodes_to_roots()
    cumulative_splits = np.cumsum(is_split)
    left_child_indices = cumulative_splits - (cumulative_splits - is_split)[roots]
    splits = np.flatnonzero(is_split)
    left_children = roots[splits] + trees.left[splits]
    leaf_indices = np.zeros(len(roots), np.int64)
    leaf_indices[left_children] = left_child_indices[splits]
    inherits_from = np.arange(len(roots))
    inherits_from[left_children + 1] = splits
    for _ in range(MAX_BRANCHLESS_LEAVES.bit_length()):  # pointer jumping doubles the distance
        inherits_from = inherits_from[inherits_from]
    return leaf_indices[inherits_from], left_child_indices


def _assign_tree_slots(trees: TreeArrays) -> tuple[Int64Array, Int64Array]:
    """Group the trees into batches by output. Return each tree's slot and each batch's output."""
    tree_counts = np.bincount(trees.output)
    batch_counts = -(-tree_counts // TREE_BATCH_SIZE)
    first_slots = TREE_BATCH_SIZE * compute_start_offsets(batch_counts)
    padding = first_slots - compute_start_offsets(tree_counts)
    sorted_indices = np.empty(len(trees), np.int64)
    sorted_indices[np.argsort(trees.output, kind="stable")] = np.arange(len(trees))
    batch_outputs = np.repeat(np.arange(len(tree_counts)), batch_counts)
    return sorted_indices + padding[trees.output], batch_outputs


def compile_branchless_trees(trees: TreeArrays, n_inputs: int) -> BranchlessTrees:
    """Return the layout for the branchless kernel. Requires `supports_branchless(trees)`."""
    bin_mapper, threshold_ranks = _build_split_bin_mapper(trees, n_inputs)
    ranges_by_kind = (
        _compute_numeric_ranges(trees, bin_mapper, threshold_ranks),
        _compute_category_ranges(trees, bin_mapper),
        _compute_missing_category_ranges(trees, bin_mapper),
    )
    ranges = _BinRanges(*map(np.concatenate, zip(*ranges_by_kind, strict=True)))
    leaf_indices, left_child_indices = assign_leaf_indices(trees)
    tree_slots, batch_outputs = _assign_tree_slots(trees)
    node_slots = np.repeat(tree_slots, trees.size)
    n_slots = TREE_BATCH_SIZE * len(batch_outputs)

    steps = np.empty(len(ranges.nodes), STEP_DTYPE)
    steps["column"] = ranges.columns
    steps["low"] = ranges.low
    steps["width"] = ranges.high - ranges.low
    steps["leaf_index"] = leaf_indices[ranges.nodes]
    steps["new_leaf_index"] = left_child_indices[ranges.nodes]
    step_slots = node_slots[ranges.nodes]
    step_order = np.lexsort((ranges.nodes, step_slots))

    leaf_counts = np.ones(n_slots, np.int64)  # a padding tree has one leaf of value 0
    leaf_counts[tree_slots] = count_leaves(trees.size)
    first_leaf = compute_start_offsets(leaf_counts)
    is_leaf = trees.feature == LEAF
    leaf_offsets = (first_leaf[node_slots] + leaf_indices)[is_leaf]
    leaf_values = np.zeros(leaf_counts.sum())
    leaf_values[leaf_offsets] = trees.value[is_leaf]
    leaf_nodes = np.zeros(len(leaf_values), np.int32)
    leaf_nodes[leaf_offsets] = trees.compute_local_node_indices()[is_leaf]

    tree_indices = np.full(n_slots, -1)
    tree_indices[tree_slots] = np.arange(len(trees))
    return BranchlessTrees(
        bin_mapper=bin_mapper,
        steps=steps[step_order],
        first_step=np.searchsorted(step_slots[step_order], np.arange(n_slots + 1)),
        leaf_values=leaf_values,
        leaf_nodes=leaf_nodes,
        first_leaf=first_leaf,
        tree_indices=tree_indices,
        outputs=batch_outputs,
    )


def _build_category_bitsets(
    trees: TreeArrays, bin_mapper: BinMapper, nodes: Int64Array, is_included: NDArray[np.bool_]
) -> tuple[Int64Array, Int64Array]:
    """Return the byte column and the bitset of left bins of each categorical split in `nodes`.

    A split that is not in the mask `is_included` gets its feature's first column and no categories.
    """
    counts = trees.n_levels[nodes]
    split_indices = np.repeat(np.arange(len(nodes)), counts * is_included)
    categories = trees.levels[np.repeat(is_included, counts)]
    column_offsets, codes = np.divmod(categories, CATEGORIES_PER_COLUMN)
    columns = np.zeros_like(nodes)
    columns[split_indices] = column_offsets
    columns += bin_mapper.first_column[trees.feature[nodes]]
    goes_left = np.zeros((len(nodes), 256), np.bool_)
    goes_left[split_indices, codes + FIRST_CATEGORY_BIN] = True
    goes_left[:, MISSING_BIN] = trees.missing_left[nodes]
    return columns, np.packbits(goes_left, axis=1, bitorder="little").view(np.int64)


def compile_packed_trees(trees: TreeArrays, n_inputs: int) -> PackedTrees:
    """Return the layout for block traversal and TreeSHAP."""
    bin_mapper, threshold_ranks = _build_split_bin_mapper(trees, n_inputs)
    check_limit(len(bin_mapper.columns), MAX_COLUMNS, "byte columns in a model")
    check_limit(int(trees.size.max()), MAX_TREE_NODES, "nodes in a tree")
    n_nodes = len(trees.feature)
    left_children = np.where(trees.left == LEAF, trees.compute_local_node_indices(), trees.left)

    tests = np.full(n_nodes, LEAF_TEST)
    ranges = _compute_numeric_ranges(trees, bin_mapper, threshold_ranks)
    widths = ranges.high - ranges.low
    tests[ranges.nodes] = ranges.columns << COLUMN_SHIFT | widths << WIDTH_SHIFT | ranges.low

    categorical_nodes = np.flatnonzero(trees.find_categorical_splits())
    is_multi_column = _find_multi_column_splits(trees)[categorical_nodes]
    columns, category_bitsets = _build_category_bitsets(
        trees, bin_mapper, categorical_nodes, ~is_multi_column
    )
    counts = trees.n_levels[categorical_nodes]
    lengths = counts * is_multi_column
    tests[categorical_nodes] = columns << COLUMN_SHIFT | CATEGORICAL_TEST
    bitset_indices = np.zeros(n_nodes if len(categorical_nodes) else 0, np.int32)
    bitset_indices[categorical_nodes] = np.arange(len(categorical_nodes))

    return PackedTrees(
        bin_mapper=bin_mapper,
        nodes=left_children << LEFT_SHIFT | tests,
        values=trees.value.copy(),
        bitset_indices=bitset_indices,
        category_bitsets=category_bitsets,
        category_ranges=np.stack([compute_start_offsets(lengths), lengths], axis=1),
        categories=trees.levels[np.repeat(is_multi_column, counts)],
        trees=np.stack([trees.compute_root_indices(), trees.output], axis=1),
    )
