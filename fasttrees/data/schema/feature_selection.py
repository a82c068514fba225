"""Resolve parameters that select features by name, index or boolean mask."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from fasttrees.data.input.frame import ColumnName, normalize_column_name

CategoricalFeatures: TypeAlias = str | Collection[ColumnName | bool] | None


def resolve_feature_indices(
    entries: Iterable[Any], names: list[ColumnName], param_name: str
) -> list[int]:
    """Return the feature index of each of `entries`, which are column names or indices."""
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = []
    for entry in entries:
        is_valid_index = isinstance(entry, Integral) and 0 <= int(entry) < len(names)
        named_index = None
        if isinstance(entry, str | Integral):
            named_index = index_by_name.get(normalize_column_name(entry))
        if named_index is None and not is_valid_index:
            raise ValueError(f"{param_name} lists {entry!r}, which is not a column of X.")
        if is_valid_index and named_index not in (None, entry):
            raise ValueError(
                f"{param_name} lists {entry}, which is the name of one column and the index of "
                "another. Use strings as column names."
            )
        indices.append(int(entry) if named_index is None else named_index)
    return indices


def resolve_categorical_features(
    categorical_features: CategoricalFeatures, names: list[ColumnName]
) -> set[int]:
    """Return the indices of the features that `categorical_features` selects explicitly."""
    if categorical_features is None:
        return set()
    if isinstance(categorical_features, str) and categorical_features == "from_dtype":
        return set()
    if isinstance(categorical_features, str) or not isinstance(categorical_features, Collection):
        raise ValueError(
            "categorical_features must be 'from_dtype' or a list of names, indices or "
            f"booleans; got {categorical_features!r}."
        )
    entries = list(categorical_features)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != len(names):
            raise ValueError(
                f"categorical_features is a mask of length {len(entries)}, "
                f"but X has {len(names)} columns."
            )
        return {index for index, is_selected in enumerate(entries) if is_selected}
    return set(resolve_feature_indices(entries, names, "categorical_features"))
