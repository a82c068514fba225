"""Structural checks of a loaded ensemble. Kernels check no bounds, so they rely on these."""

import numpy as np

from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.model.compile_trees import supports_branchless
from fasttrees.model.derived_inputs import (
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    DerivedInput,
    split_pair_keys,
)
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.links import LINKS
from fasttrees.model.posterior_draws import PosteriorDraws
from fasttrees.model.tree_arrays import (
    LEAF,
    LENGTH_FIELDS,
    OPTIONAL_FIELDS,
    PER_TREE_FIELDS,
    TreeArrays,
    count_leaves,
)


def check_invariant(condition: object, subject: str) -> None:
    """Raise a ValueError that names `subject` unless every element of `condition` is true."""
    if not np.all(condition):  # type: ignore[call-overload]
        raise ValueError(f"invalid {subject}")


def _check_schema(schema: Schema) -> None:
    check_invariant(len(schema) > 0, "number of features")
    check_invariant(all(type(name) in (str, int) for name in schema.names), "feature names")
    check_invariant(len(set(map(str, schema.names))) == len(schema), "feature names")
    with_missing = schema.features_with_missing or ()
    is_index = [type(index) is int and 0 <= index < len(schema) for index in with_missing]
    check_invariant(is_index, "features_with_missing")
    for feature in schema:
        categories = feature.levels
        is_categorical = feature.kind in (FeatureKind.CATEGORY, FeatureKind.ORDERED)
        check_invariant(bool(categories) == is_categorical, "number of categories")
        check_invariant(set(map(type, categories)) <= {str, int, float, bool}, "category types")
        distinct_categories = set(categories)
        check_invariant(len(distinct_categories) == len(categories), "duplicate categories")
        stripped_categories = {text.strip() for text in feature.padded_categories}
        check_invariant(stripped_categories <= distinct_categories, "padded categories")
        check_invariant(isinstance(feature.has_time_zone, bool | None), "has_time_zone")


def _check_array_lengths(trees: TreeArrays) -> None:
    check_invariant(trees.size > 0, "tree sizes")
    arrays = trees.to_dict()
    expected_lengths = dict.fromkeys(arrays, int(trees.size.sum(dtype=np.int64)))
    expected_lengths |= dict.fromkeys(PER_TREE_FIELDS, len(trees))
    for name, length_field in LENGTH_FIELDS.items():
        check_invariant(arrays[length_field] >= 0, length_field)
        expected_lengths[name] = int(arrays[length_field].sum(dtype=np.int64))
    for name, array in arrays.items():
        is_omitted = name in OPTIONAL_FIELDS and len(array) == 0
        check_invariant(is_omitted or len(array) == expected_lengths[name], f"length of {name}")


def _check_child_indices(trees: TreeArrays) -> None:
    """Check that children follow their parent in its tree, and that no node has two parents."""
    is_split = trees.feature != LEAF
    check_invariant(trees.left[~is_split] == LEAF, "child indices of leaves")
    roots = trees.map_nodes_to_roots()
    left_children = (roots + trees.left)[is_split]
    tree_stops = (roots + np.repeat(trees.size, trees.size))[is_split]
    check_invariant(left_children > np.flatnonzero(is_split), "child indices")
    check_invariant(left_children + 1 < tree_stops, "child indices")
    referenced = np.concatenate([trees.compute_root_indices(), left_children, left_children + 1])
    check_invariant(np.bincount(referenced, minlength=len(roots)) == 1, "number of parents")


def _check_pair_keys(table: CategoryPairTable, schema: Schema) -> None:
    keys = table.keys
    check_invariant(table.first != table.second, "features of a category pair")
    check_invariant(keys.dtype == np.int64 and keys.ndim == 1, "dtype or shape of pair keys")
    check_invariant(keys[1:] > keys[:-1], "order of pair keys")
    for feature, indices in zip(table.features, split_pair_keys(keys), strict=True):
        is_in_range = (indices >= 0) & (indices <= len(schema[feature].levels))
        check_invariant(is_in_range, "category codes in pair keys")


def _check_derived_input(derived: DerivedInput, schema: Schema) -> None:
    kinds = {schema[index].kind for index in derived.features}
    if isinstance(derived, CalendarField):
        check_invariant(kinds == {FeatureKind.DATETIME}, "feature kind of a calendar field")
        return
    is_categorical = kinds <= {FeatureKind.CATEGORY, FeatureKind.ORDERED}
    check_invariant(is_categorical, "feature kind of a category table")
    if isinstance(derived, CategoryTable):
        n_values = len(schema[derived.feature].levels) + 1
    else:
        _check_pair_keys(derived, schema)
        check_invariant(np.isfinite(derived.default), "default of a category pair table")
        n_values = len(derived.keys)
    values = derived.values
    check_invariant(values.shape == (n_values,), "shape of a category table")
    check_invariant(values.dtype.kind == "f" and np.isfinite(values), "values of a category table")


def _check_feature_transform(transform: FeatureTransform, schema: Schema) -> None:
    source_features = [index for derived in transform.derived_inputs for index in derived.features]
    for index in (*transform.offset_features, *source_features):
        is_valid = type(index) is int and 0 <= index < len(schema)
        check_invariant(is_valid, "feature index in exposure, offset or derived_inputs")
    for index in transform.offset_features:
        check_invariant(schema[index].kind is FeatureKind.NUMBER, "kind of offset feature")
    for derived in transform.derived_inputs:
        _check_derived_input(derived, schema)


def _check_splits(trees: TreeArrays, schema: Schema, n_inputs: int) -> None:
    check_invariant((trees.feature >= LEAF) & (trees.feature < n_inputs), "feature indices")
    categories_per_input = np.zeros(n_inputs + 1, np.int64)  # index LEAF selects the last entry
    for index, feature in enumerate(schema):
        if feature.kind is FeatureKind.CATEGORY:
            categories_per_input[index] = len(feature.levels)
    n_categories = categories_per_input[trees.feature]
    check_invariant(trees.n_levels <= n_categories, "n_levels")
    has_no_threshold = (trees.feature == LEAF) | (n_categories > 0)
    check_invariant(np.isnan(trees.threshold) == has_no_threshold, "thresholds")

    codes = trees.levels
    code_nodes = np.repeat(np.arange(len(n_categories)), trees.n_levels)
    check_invariant((codes >= 0) & (codes < n_categories[code_nodes]), "category codes")
    starts_new_node = np.diff(code_nodes) > 0
    check_invariant((np.diff(codes) > 0) | starts_new_node, "order of category codes")
    check_invariant(trees.missing_left.view(np.uint8) <= 1, "missing_left")


def _check_draws(draws: PosteriorDraws, trees: TreeArrays) -> None:
    indices = draws.tree_indices
    check_invariant(indices.ndim == 2 and indices.size > 0, "shape of draw_shapes")
    check_invariant(supports_branchless(trees) and not trees.has_vectors, "trees for draws")
    check_invariant((indices >= 0) & (indices < len(trees)), "tree indices in draw_shapes")
    n_leaves = count_leaves(trees.size[indices]).sum()
    check_invariant(draws.leaf_values.shape == (n_leaves,), "length of draw_values")
    check_invariant(np.isfinite(draws.leaf_values), "draw_values")
    check_invariant(np.isfinite(draws.value_scale), "draw_unit")


def check_ensemble(ensemble: Ensemble) -> None:
    """Raise a ValueError that names the first violated invariant."""
    trees = ensemble._trees
    transform = ensemble._feature_transform
    n_outputs = len(ensemble.base)
    is_boosted = not ensemble.is_average and ensemble._draws is None
    _check_schema(ensemble.schema)
    _check_array_lengths(trees)
    _check_child_indices(trees)
    _check_feature_transform(transform, ensemble.schema)
    if transform.derived_inputs or transform.offset_features:
        check_invariant(is_boosted, "model type for exposure, offset or derived_inputs")
    _check_splits(trees, ensemble.schema, ensemble._n_inputs)
    if ensemble._draws is not None:
        check_invariant(n_outputs == 1 and not ensemble.is_average, "model type for draws")
        _check_draws(ensemble._draws, trees)
    check_invariant(ensemble.transform in LINKS, "transform")
    check_invariant(ensemble.base.ndim == 1 and n_outputs >= 1, "shape of base")
    check_invariant(n_outputs == 1 or is_boosted or trees.has_vectors, "number of outputs")
    check_invariant(ensemble.is_average or not trees.has_vectors, "model type for leaf vectors")
    check_invariant((trees.entry_output >= 0) & (trees.entry_output < n_outputs), "entry_output")
    check_invariant((trees.output >= 0) & (trees.output < n_outputs), "output indices")
    group_increments = np.diff(trees.group, prepend=-1)
    check_invariant(np.isin(group_increments, (0, 1)) & (trees.group >= 0), "group indices")
    check_invariant(np.isfinite(ensemble.base), "base")
    for name in ("value", "weight", "gain", "entry_value"):
        check_invariant(np.isfinite(getattr(trees, name)), name)
