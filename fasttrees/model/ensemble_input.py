"""Reads the arguments of `Ensemble.from_trees`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fasttrees.data.input.frame import ColumnName, get_column_names
from fasttrees.data.input.scalars import FeatureKind, to_category
from fasttrees.data.schema.schema import Schema
from fasttrees.model.plain_trees import PlainTree, convert_plain_trees, make_feature
from fasttrees.model.tree_arrays import TreeArrays
from fasttrees.model.tree_view import Tree

REQUIRED_FIELDS = ("feature", "left", "right", "threshold", "value")
OPTIONAL_FIELDS = ("missing_left", "count", "weight", "gain", "impurity", "output")
OTHER_FIELDS = ("levels", "group", "second_feature", "calendar_field")


def resolve_schema(
    features: int | Sequence[str] | Schema, levels: Mapping[ColumnName, Iterable[Any]] | None
) -> Schema:
    """Return the schema that `features` and `levels` describe."""
    if isinstance(features, Schema):
        if levels is not None:
            raise ValueError("levels must be None if features is a Schema, which has its own.")
        return features
    names: list[ColumnName]
    if isinstance(features, int | Integral):
        names = get_column_names(None, int(features))
    else:
        names = list(map(str, features))
    feature_list = [make_feature(name, FeatureKind.NUMBER, ()) for name in names]
    for key, categories in (levels or {}).items():
        if key not in names and key not in range(len(names)):
            raise ValueError(f"levels has the key {key!r}, which is not a feature.")
        index = names.index(key) if key in names else int(key)
        feature_list[index] = make_feature(names[index], FeatureKind.CATEGORY, categories)
    return Schema(tuple(feature_list), is_named=not isinstance(features, int | Integral))


def _encode_left_categories(
    fields: Mapping[str, Any], codes_by_feature: Mapping[int, Mapping[object, int]]
) -> dict[int, list[int]]:
    """Return the codes that go left at each split on a categorical feature."""
    features = np.ravel(fields["feature"]).tolist()
    node_categories = fields.get("levels", [()] * len(features))
    if len(node_categories) != len(features):
        raise ValueError(f"levels has {len(node_categories)} entries for {len(features)} nodes")
    left_codes = {}
    for node, (feature, categories) in enumerate(zip(features, node_categories, strict=True)):
        codes = codes_by_feature.get(feature, {})
        if unknown := [value for value in categories if to_category(value) not in codes]:
            raise ValueError(f"{unknown[0]!r} in levels is not a category of feature {feature}")
        if codes:
            left_codes[node] = [codes[to_category(value)] for value in categories]
    return left_codes


def _read_tree(
    fields: Mapping[str, Any], codes_by_feature: Mapping[int, Mapping[object, int]]
) -> PlainTree:
    if missing := [name for name in REQUIRED_FIELDS if name not in fields]:
        raise ValueError(f"the field {missing[0]!r} is required")
    if unknown := fields.keys() - {*REQUIRED_FIELDS, *OPTIONAL_FIELDS, *OTHER_FIELDS}:
        raise ValueError(f"{min(unknown)!r} is not a field of a tree")
    if any(fields.get("calendar_field", ())) or np.max(fields.get("second_feature", -1)) >= 0:
        raise ValueError("splits on category pairs or calendar fields are not supported")
    arrays = {name: fields[name] for name in REQUIRED_FIELDS + OPTIONAL_FIELDS if name in fields}
    arrays["value"] = np.array(arrays["value"], np.float64)
    if arrays["value"].ndim not in (1, 2):
        raise ValueError(f"value must have 1 or 2 dimensions; got shape {arrays['value'].shape}")
    arrays.setdefault("weight", arrays.get("count", 1.0))
    return PlainTree(left_codes=_encode_left_categories(fields, codes_by_feature), **arrays)


def build_trees(
    trees: Iterable[Tree | Mapping[str, Any]], schema: Schema
) -> tuple[TreeArrays, int]:
    """Return the trees as unvalidated TreeArrays, and the number of outputs that they use."""
    codes_by_feature: dict[int, dict[object, int]] = {
        index: {category: code for code, category in enumerate(feature.levels)}
        for index, feature in enumerate(schema)
        if feature.kind is FeatureKind.CATEGORY
    }
    plain_trees = []
    for index, tree in enumerate(trees):
        fields = tree if isinstance(tree, Mapping) else vars(tree)
        try:
            plain_trees.append(_read_tree(fields, codes_by_feature))
        except ValueError as error:
            raise ValueError(f"tree {index}: {error}") from None
    arrays = convert_plain_trees(plain_trees)
    vector_sizes = [tree.value.shape[1] for tree in plain_trees if tree.value.ndim > 1]
    return arrays, max([int(arrays.output.max()) + 1, *vector_sizes])
