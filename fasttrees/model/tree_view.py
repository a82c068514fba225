"""The public view of fitted trees, in terms of the input's features and categories."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from fasttrees.data.input.scalars import Category
from fasttrees.data.schema.schema import Schema
from fasttrees.model.derived_inputs import (
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    split_pair_keys,
)
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets
from fasttrees.utils.typing import Float64Array, Int64Array

CategoryPair: TypeAlias = tuple[Category | None, Category | None]


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree of an `Ensemble`. Each array has one entry per node, and node 0 is the root.

    Attributes
    ----------
    output : int
        Index of the raw prediction that the tree adds to.
    group : int
        The boosting iteration, the index in a forest, or the BART chain.
    feature : ndarray of int32
        Index of the feature that the node splits on; -1 in a leaf. For a split on a pair of
        categorical features it is the first of them.
    left : ndarray of int32
        The left child; -1 in a leaf.
    right : ndarray of int32
        The right child; -1 in a leaf.
    threshold : ndarray of float64
        Rows with ``value <= threshold`` go left. NaN in a leaf or a categorical split. For an
        ordered feature it refers to the index in ``schema.levels``, and in a calendar split to the
        value of `calendar_field`.
    levels : list of tuple
        The categories that go left, including in a split on a target encoding or a count. In a
        pair split, the pairs of categories (None if missing) that go to the other side than
        unseen pairs.
    missing_left : ndarray of bool
        Whether missing values go left. In a pair split, whether every pair that is not in `levels`
        goes left.
    value : ndarray of float64
        What the node adds as a leaf, including the learning rate. In a tree with several
        outputs, a row of class fractions or of means.
    count : ndarray of int64
        Number of training rows in the node.
    weight : ndarray of float64
        Total weight of the training rows in the node.
    gain : ndarray of float64
        Gain of the split; in BART, the fraction of draws that contain it.
    impurity : ndarray of float64
        Impurity of the node; NaN in boosting and BART.
    second_feature : ndarray of int32
        Index of the second feature of a pair split; -1 in any other node.
    calendar_field : list of str or None
        In a calendar split, the field of the datetime `feature` in UTC: "hour", "weekday" (0 is
        Monday), "day" or "day_of_year". None in any other node.
    """

    output: int
    group: int
    feature: NDArray[np.int32]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    threshold: Float64Array
    levels: list[tuple[Category | CategoryPair, ...]]
    missing_left: NDArray[np.bool_]
    value: Float64Array
    count: Int64Array
    weight: Float64Array
    gain: Float64Array
    impurity: Float64Array
    second_feature: NDArray[np.int32]
    calendar_field: list[str | None]


@dataclass(frozen=True, eq=False)
class TreeDecoder:
    """Converts the TreeArrays of one model to `Tree` objects or to a dataframe."""

    schema: Schema
    feature_transform: FeatureTransform
    n_outputs: int

    def decode_tree(self, tree: TreeArrays) -> Tree:
        """Return the public view of `tree`, which holds exactly one tree."""
        node_fields = self._decode_nodes(tree)
        return Tree(output=int(tree.output[0]), group=int(tree.group[0]), **node_fields)

    def build_node_frame(self, trees: TreeArrays, backend: str) -> Any:
        """Return a dataframe of the library `backend` with one row per node."""
        node_fields = self._decode_nodes(trees)
        names = [*map(str, self.schema.names), None]  # index LEAF selects None
        for field in ("feature", "second_feature"):
            node_fields[field] = [names[feature] for feature in node_fields[field]]
        # Equal splits share one tuple, which can be long, so each object is converted only once.
        node_categories = node_fields["levels"]
        distinct_tuples = {id(categories): categories for categories in node_categories}
        texts = {key: list(map(str, categories)) for key, categories in distinct_tuples.items()}
        node_fields["levels"] = [texts[id(categories)].copy() for categories in node_categories]
        if trees.has_vectors:
            node_fields["value"] = node_fields["value"].tolist()
        tree_indices = trees.map_nodes_to_trees()
        columns = {
            "tree": tree_indices,
            "node": trees.compute_local_node_indices(),
            "output": trees.output[tree_indices],
            "group": trees.group[tree_indices],
            **node_fields,
        }
        return nw.from_dict(columns, backend=backend).to_native()  # type: ignore[arg-type]

    def _decode_nodes(self, trees: TreeArrays) -> dict[str, Any]:
        """Return copies of the per-node fields of `Tree`, by name."""
        n_nodes = len(trees.feature)
        if trees.has_vectors:
            values = trees.compute_node_values(self.n_outputs)
        else:
            values = trees.value.copy()
        node_fields = {
            "feature": trees.feature.copy(),
            "left": trees.left.copy(),
            "right": np.where(trees.left == LEAF, LEAF, trees.left + 1),
            "threshold": trees.threshold.copy(),
            "levels": self._decode_categories(trees),
            "missing_left": trees.missing_left.copy(),
            "value": values,
            "count": trees.count.copy(),
            "weight": trees.weight.copy(),
            "gain": trees.gain.copy(),
            "impurity": trees.impurity.copy() if len(trees.impurity) else np.full(n_nodes, np.nan),
            "second_feature": np.full(n_nodes, LEAF, np.int32),
            "calendar_field": [None] * n_nodes,
        }
        self._decode_derived_splits(trees, node_fields)
        return node_fields

    def _decode_categories(self, trees: TreeArrays) -> list[tuple[Category, ...]]:
        """Return the categories that go left at each node."""
        left_categories: list[tuple[Category, ...]] = [()] * len(trees.feature)
        starts = compute_start_offsets(trees.n_levels)
        for node in np.flatnonzero(trees.n_levels):
            categories = self.schema[trees.feature[node]].levels
            codes = trees.levels[starts[node] : starts[node] + trees.n_levels[node]]
            left_categories[node] = tuple(categories[code] for code in codes)
        return left_categories

    def _decode_derived_splits(self, trees: TreeArrays, node_fields: dict[str, Any]) -> None:
        """Rewrite each split on a derived input in terms of its source features."""
        n_features = len(self.schema)
        decode_split = functools.cache(self._decode_derived_split)
        for node in np.flatnonzero(trees.feature >= n_features):
            split_fields = decode_split(trees.feature[node] - n_features, trees.threshold[node])
            for name, value in split_fields.items():
                node_fields[name][node] = value

    def _decode_derived_split(self, index: int, threshold: float) -> dict[str, Any]:
        """Return the fields of `Tree` that change for a split on the derived input `index`."""
        derived = self.feature_transform.derived_inputs[index]
        match derived:
            case CalendarField():
                return {"feature": derived.feature, "calendar_field": derived.field}
            case CategoryTable():
                goes_left = (derived.values <= threshold).tolist()
                categories = itertools.compress(self.schema[derived.feature].levels, goes_left[1:])
                return {
                    "feature": derived.feature,
                    "threshold": np.nan,
                    "levels": tuple(categories),
                    "missing_left": goes_left[0],
                }
            case CategoryPairTable():
                default_left = derived.default <= threshold
                keys = derived.keys[(derived.values <= threshold) != default_left]
                first_indices, second_indices = split_pair_keys(keys)
                first_categories = self._list_categories(derived.first)[first_indices]
                second_categories = self._list_categories(derived.second)[second_indices]
                return {
                    "feature": derived.first,
                    "second_feature": derived.second,
                    "threshold": np.nan,
                    "levels": tuple(zip(first_categories, second_categories, strict=True)),
                    "missing_left": default_left,
                }

    def _list_categories(self, feature: int) -> NDArray[np.object_]:
        """Return None for a missing value, followed by the categories of `feature`."""
        return np.array([None, *self.schema[feature].levels], object)
