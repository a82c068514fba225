"""Parsing of the parameters that refer to features: constraints, exposure and offset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.feature_selection import resolve_feature_indices
from fasttrees.data.schema.schema import Schema
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.train.boosting.params import InteractionConstraints
from fasttrees.utils.typing import Int64Array

_MAX_PATH_FEATURES = {"no_interactions": 1, "pairwise": 2}


def parse_monotonic_constraints(
    monotonic_cst: Any, schema: Schema, is_supported: bool
) -> Int64Array:
    """Return -1, 0 or 1 for each feature. `is_supported` is whether the target allows nonzeros."""
    n_features = len(schema)
    if monotonic_cst is None:
        return np.zeros(n_features, np.int64)
    values = monotonic_cst
    if isinstance(monotonic_cst, Mapping):
        indices = resolve_feature_indices(monotonic_cst, schema.names, "monotonic_cst")
        value_by_index = dict(zip(indices, monotonic_cst.values(), strict=True))
        values = [value_by_index.get(index, 0) for index in range(n_features)]
    if np.shape(values) != (n_features,) or any(value not in (-1, 0, 1) for value in values):
        raise ValueError(
            f"monotonic_cst must contain -1, 0 or 1 for each of the {n_features} features."
        )
    directions = np.array(values, np.int64)
    if directions.any() and not is_supported:
        raise ValueError("monotonic_cst requires one numeric target or two classes.")
    for index in np.flatnonzero(directions).tolist():
        if schema[index].kind is FeatureKind.CATEGORY:
            raise ValueError(
                f"monotonic_cst constrains the categorical feature {schema[index].name!r}, whose "
                "levels have no order. Remove the constraint, or use an ordered categorical dtype."
            )
    return directions


def _is_non_string_iterable(value: object) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def parse_interaction_constraints(
    interaction_cst: Any, schema: Schema
) -> InteractionConstraints | None:
    """Return the parsed constraints. Features that no group lists form one additional group."""
    if interaction_cst is None:
        return None
    if isinstance(interaction_cst, str) and interaction_cst in _MAX_PATH_FEATURES:
        no_groups = np.zeros((0, len(schema)), np.uint8)
        return InteractionConstraints(no_groups, _MAX_PATH_FEATURES[interaction_cst])
    if not (
        _is_non_string_iterable(interaction_cst)
        and all(map(_is_non_string_iterable, interaction_cst))
    ):
        raise ValueError(
            "interaction_cst must be None, 'pairwise', 'no_interactions' or a list of lists of "
            f"feature names or indices; got {interaction_cst!r}."
        )
    groups = np.zeros((len(interaction_cst) + 1, len(schema)), np.uint8)
    for index, features in enumerate(interaction_cst):
        groups[index, resolve_feature_indices(features, schema.names, "interaction_cst")] = 1
    groups[-1] = ~groups.any(axis=0)
    return InteractionConstraints(groups, max_path_features=0)


def _resolve_numeric_column(column: object, parameter_name: str, schema: Schema) -> int | None:
    if column is None:
        return None
    if _is_non_string_iterable(column):
        raise ValueError(
            f"{parameter_name} names a column of X, by name or index; got a value of type "
            f"{type(column).__name__}. Add the values to X as a column."
        )
    index = resolve_feature_indices([column], schema.names, parameter_name)[0]
    feature = schema[index]
    if feature.kind is not FeatureKind.NUMBER:
        raise ValueError(
            f"The {parameter_name} {feature.name!r} must be a numeric column; its kind is "
            f"'{feature.kind}'."
        )
    return index


def parse_offset_columns(exposure: object, offset: object, schema: Schema) -> FeatureTransform:
    """Return a FeatureTransform with the indices of the `exposure` and `offset` columns."""
    exposure_index = _resolve_numeric_column(exposure, "exposure", schema)
    offset_index = _resolve_numeric_column(offset, "offset", schema)
    if exposure_index is not None and exposure_index == offset_index:
        raise ValueError(
            f"exposure={exposure!r} and offset={offset!r} refer to the same column. "
            "Set only one of them."
        )
    return FeatureTransform(exposure=exposure_index, offset=offset_index)
