"""Converts features, and trees with any node numbering, as other tools describe them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.frame import ColumnName
from fasttrees.data.input.scalars import FeatureKind, to_category
from fasttrees.data.schema.schema import Feature
from fasttrees.kernels.predict.tree_structure import sum_children
from fasttrees.model.tree_arrays import LEAF, TreeArrays, concatenate_trees, make_tree_arrays
from fasttrees.utils.typing import Float64Array, Int64Array

MIN_WEIGHT_FRACTION = 1e-15  # of a tree's heaviest leaf; node values divide by the weights


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainTree:
    """One unvalidated tree whose root is node 0. A scalar field applies to every node.

    `value`, `count` and `weight` are read only in leaves, and the fields of a split only in splits.
    """

    feature: ArrayLike
    left: ArrayLike  # negative in a leaf
    right: ArrayLike
    threshold: ArrayLike  # ignored at the nodes in `left_codes`
    value: Float64Array  # (n_nodes,) or (n_nodes, n_outputs)
    missing_left: ArrayLike = False
    left_codes: Mapping[int, ArrayLike] = field(default_factory=dict)  # by categorical split
    count: ArrayLike = 0
    weight: ArrayLike = 1.0
    gain: ArrayLike = 0.0
    impurity: ArrayLike | None = None
    output: int = 0


def make_feature(name: ColumnName, kind: FeatureKind, values: Iterable[object]) -> Feature:
    """Return a feature whose categories are `values`. A categorical one without any is EMPTY."""
    categories = tuple(category for category in map(to_category, values) if category is not None)
    is_empty = kind is not FeatureKind.NUMBER and not categories
    return Feature(name, FeatureKind.EMPTY if is_empty else kind, categories)


def _read_field(tree: PlainTree, name: str, dtype: type) -> Array:
    """Return a per-node field with shape (n_nodes,)."""
    values = np.asarray(getattr(tree, name))
    n_nodes = len(tree.value)
    if values.shape not in ((), (n_nodes,)):
        raise ValueError(f"{name} has shape {values.shape}, but value has {n_nodes} nodes")
    with np.errstate(invalid="ignore"):
        converted: Array = values.astype(dtype)
    if dtype is not np.float64 and (converted != values).any():
        raise ValueError(f"{name} has a value that {dtype.__name__} cannot represent")
    return np.broadcast_to(converted, n_nodes)


def _order_breadth_first(left: Array, right: Array) -> Int64Array:
    """Return the nodes that the root reaches, with each left child just before its sibling."""
    frontier = np.zeros(1, np.int64)
    frontiers = []
    n_parents = np.zeros(len(left), np.int64)
    while len(frontier):
        if frontier.min() < 0 or frontier.max() >= len(left):
            raise ValueError(f"a node index is outside the range of the {len(left)} nodes")
        np.add.at(n_parents, frontier, 1)
        if n_parents[frontier].max() > 1:
            raise ValueError("left and right do not form a tree: a node is reached twice")
        frontiers.append(frontier)
        splits = frontier[left[frontier] >= 0]
        frontier = np.column_stack([left[splits], right[splits]]).ravel()
    return np.concatenate(frontiers)


def _convert_tree(tree: PlainTree) -> TreeArrays:
    old_left = _read_field(tree, "left", np.int32)
    order = _order_breadth_first(old_left, _read_field(tree, "right", np.int32))
    is_split = old_left[order] >= 0
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, LEAF).astype(np.int32)

    def read_splits(name: str, dtype: type, leaf_value: float) -> Array:
        return np.where(is_split, _read_field(tree, name, dtype)[order], leaf_value)

    threshold = read_splits("threshold", np.float64, np.nan)
    n_levels = np.zeros(len(order), np.int32)
    codes = [np.zeros(0, np.int64)]
    for node in np.flatnonzero(is_split & np.isin(order, list(tree.left_codes))):
        codes.append(np.unique(np.asarray(tree.left_codes[order[node]], np.int64)))
        n_levels[node] = len(codes[-1])
        threshold[node] = np.nan

    totals = np.column_stack([_read_field(tree, name, np.float64) for name in ("count", "weight")])
    totals = np.where(is_split[:, None], 0.0, totals[order])
    if not (np.isfinite(totals) & (totals >= 0)).all():
        raise ValueError("count and weight must be finite and non-negative")
    totals[:, 1] = np.maximum(totals[:, 1], MIN_WEIGHT_FRACTION * totals[:, 1].max() or 1.0)
    sum_children(left, totals)

    arrays = make_tree_arrays(
        size=[len(order)],
        output=[tree.output],
        group=[0],
        feature=read_splits("feature", np.int64, LEAF).clip(LEAF - 1, np.iinfo(np.int32).max),
        left=left,
        threshold=threshold,
        n_levels=n_levels,
        levels=np.concatenate(codes),
        missing_left=read_splits("missing_left", np.bool_, False),
        value=np.zeros(len(order)),
        count=totals[:, 0],
        weight=totals[:, 1],
        gain=read_splits("gain", np.float64, 0.0),
        impurity=() if tree.impurity is None else _read_field(tree, "impurity", np.float64)[order],
    )
    values = tree.value[order]
    values[is_split] = 0.0
    if not np.isfinite(values).all():
        raise ValueError("value must be finite in every leaf")
    if values.ndim > 1:
        return arrays.replace_leaf_vectors(sparse.csr_array(values))
    return dataclasses.replace(arrays, value=values).fill_split_values()


def convert_plain_trees(trees: Sequence[PlainTree]) -> TreeArrays:
    """Renumber the nodes breadth-first and concatenate the trees, for `check_ensemble` to check.

    A new group starts at each tree whose output is not above that of the previous tree.
    """
    if not trees:
        raise ValueError("an ensemble requires at least one tree")
    parts = []
    for index, tree in enumerate(trees):
        try:
            parts.append(_convert_tree(tree))
        except ValueError as error:
            raise ValueError(f"tree {index}: {error}") from None
    arrays = concatenate_trees(parts, len(parts))
    groups = np.append(0, np.cumsum(np.diff(arrays.output) <= 0))
    return dataclasses.replace(arrays, group=groups.astype(np.int32))
