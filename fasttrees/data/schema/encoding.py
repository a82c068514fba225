"""Encode tables and records as a `FeatureMatrix`, according to a schema.

`allow_unknown` encodes an unknown category as missing instead of raising. `owner_name` is what
error messages call the estimator or Dataset that the schema belongs to.
"""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fasttrees.data.feature_matrix import Array, ArrayFeatureMatrix, FeatureMatrix, replace_columns
from fasttrees.data.input.column import Column, make_missing_values
from fasttrees.data.input.frame import (
    ColumnName,
    Frame,
    add_column_context,
    make_column_error,
    open_frame,
)
from fasttrees.data.input.scalars import FeatureKind, to_category
from fasttrees.data.schema.category_index import normalize_spelling
from fasttrees.data.schema.schema import Feature, Schema, make_kind_error

MAX_EXACT_FLOAT32_INTEGER = 2**24
COLUMNAR_RECORD_THRESHOLD = 64  # this many records or more are faster to encode by column
MAX_NAMES_IN_MESSAGE = 5
MIN_UNKNOWN_ROWS_FOR_WARNING = 10  # fewer may be the majority of a small batch by chance


def _warn_if_mostly_unknown(
    name: ColumnName, unique_values: list[Any], row_counts: Array, lookup_table: Array
) -> None:
    """Warn if most non-null rows are encoded as missing. The arrays are indexed by value code."""
    is_missing = np.isnan(lookup_table)
    unknown_codes = [
        code
        for code in np.flatnonzero(is_missing & (row_counts > 0)).tolist()
        if to_category(unique_values[code]) is not None
    ]
    n_unknown_rows = row_counts[unknown_codes].sum()
    n_known_rows = row_counts[~is_missing].sum()
    if n_unknown_rows >= MIN_UNKNOWN_ROWS_FOR_WARNING and n_unknown_rows > n_known_rows:
        warnings.warn(
            f"Most values of column {name!r}, such as {unique_values[unknown_codes[0]]!r}, are "
            "categories that were not seen in training, and are treated as missing. Check that "
            "the column has the format of the training data.",
            UserWarning,
            stacklevel=2,
        )


def encode_column(feature: Feature, column: Column, allow_unknown: bool) -> Array:
    if feature.is_always_missing:
        return make_missing_values(len(column.values))
    if column.unique_values is None and not feature.levels:
        if not column.is_all_nan():
            if column.kind is not feature.kind:
                raise make_kind_error(feature.kind, f"{column.kind}s")
            feature._check_time_zone(column.has_time_zone)
        return column.values
    codes, unique_values = column.factorize()
    is_used = np.zeros(len(unique_values) + 1, np.bool_)  # the null code -1 indexes the last entry
    is_used[codes] = True
    used_codes = np.flatnonzero(is_used[:-1]).tolist()
    dtype = np.float32 if 0 < len(feature.levels) <= MAX_EXACT_FLOAT32_INTEGER else np.float64
    lookup_table = np.full(len(is_used), np.nan, dtype)
    encoded_values = [
        feature.encode_value(unique_values[code], allow_unknown) for code in used_codes
    ]
    lookup_table[used_codes] = encoded_values
    if feature.levels and any(map(math.isnan, encoded_values)):
        row_counts = np.bincount(codes[codes >= 0], minlength=len(unique_values))
        _warn_if_mostly_unknown(feature.name, unique_values, row_counts, lookup_table[:-1])
    return lookup_table.take(codes)


def _make_missing_columns_error(names: list[ColumnName], input_names: Iterable[Any]) -> ValueError:
    listing = ", ".join(map(repr, names[:MAX_NAMES_IN_MESSAGE]))
    if len(names) > MAX_NAMES_IN_MESSAGE:
        listing += ", ..."
    advice = "Add them, with nulls for missing values."
    name_by_spelling = {"".join(normalize_spelling(name).split()): name for name in names}
    for input_name in input_names:
        name = name_by_spelling.get("".join(normalize_spelling(input_name).split()))
        if name is not None:
            advice = f"X has the similar column {input_name!r}; rename it to {name!r}."
            break
    return ValueError(f"X lacks columns that the model was trained on: {listing}. {advice}")


def _match_names(schema: Schema, names: Sequence[Any]) -> dict[int, int]:
    """Return the index in `names` of each required feature. Names are compared as strings."""
    index_by_name = {str(name): index for index, name in enumerate(names)}
    required_names = {index: schema[index].name for index in schema.required_indices}
    # LightGBM stores the name "a b" as "a_b", so an imported schema has that spelling.
    for spaced_name in sorted(index_by_name.keys() - map(str, required_names.values())):
        index_by_name.setdefault(spaced_name.replace(" ", "_"), index_by_name[spaced_name])
    if missing := [name for name in required_names.values() if str(name) not in index_by_name]:
        raise _make_missing_columns_error(missing, names)
    return {feature: index_by_name[str(name)] for feature, name in required_names.items()}


def _match_columns(schema: Schema, frame: Frame, owner_name: str) -> Mapping[int, int] | range:
    """Return the column index in `frame` of each required feature, by feature index."""
    if schema.is_named and frame.names is not None:
        return _match_names(schema, frame.names)
    column_indices: Mapping[int, int] | range = range(len(schema))
    n_columns = frame.n_columns - len(frame.index_columns)
    if n_columns not in (len(schema), len(schema.required_indices)):
        raise ValueError(
            f"X has {n_columns} features, but {owner_name} is expecting {len(schema)} "
            "features as input."
        )
    if frame.n_columns != len(schema):  # only one of `frame` and `schema` has index columns
        data_columns = sorted(set(range(frame.n_columns)) - frame.index_columns)
        column_indices = dict(zip(schema.required_indices, data_columns, strict=True))
    if schema.has_string_names:
        # This is the wording of scikit-learn, so the same warning filters apply.
        warnings.warn(
            f"X does not have valid feature names, but {owner_name} was fitted with feature names",
            UserWarning,
            stacklevel=2,
        )
    return column_indices


def encode_frame(
    schema: Schema, frame: Frame, allow_unknown: bool, owner_name: str
) -> FeatureMatrix:
    column_indices = _match_columns(schema, frame, owner_name)
    numeric_matrix = frame.numeric_matrix if frame.n_columns == len(schema) else None
    if numeric_matrix is not None and schema.is_numeric:
        return numeric_matrix
    encoded_columns = {}
    for index, feature in enumerate(schema):
        if feature.is_always_missing:
            encoded_columns[index] = make_missing_values(frame.n_rows)
        elif numeric_matrix is None or feature.kind is not FeatureKind.NUMBER:
            with add_column_context(feature.name):
                column = frame.read_column(column_indices[index], bool(feature.levels))
                encoded_columns[index] = encode_column(feature, column, allow_unknown)
    return replace_columns(numeric_matrix, encoded_columns)


def _match_record_keys(schema: Schema, record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return `record` with the names of the required features among its keys."""
    if schema.required_names <= record.keys():
        return record
    # Compare the keys as strings: JSON converts integer names, and fit converts tuples.
    keys = list(record)
    key_indices = _match_names(schema, keys)
    return {schema[feature].name: record[keys[index]] for feature, index in key_indices.items()}


def _encode_record(schema: Schema, record: Mapping[Any, Any], allow_unknown: bool) -> list[float]:
    row = []
    for feature in schema.features:
        try:
            row.append(feature.encode_value(record.get(feature.name), allow_unknown))
        except (TypeError, ValueError, OverflowError) as error:
            raise make_column_error(feature.name, error) from None
    return row


def _is_record(schema: Schema, X: object) -> bool:
    """Return whether `X` maps feature names to scalars rather than to columns."""
    if not isinstance(X, Mapping) or hasattr(X, "tocsr"):  # a SciPy DOK matrix is also a dict
        return False
    name = schema.features[schema.required_indices[0]].name
    value = X[name] if name in X else next(iter(X.values()), None)
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _is_pandas_row(schema: Schema, X: Any) -> bool:
    """Return whether `X` is a pandas Series that is indexed by the feature names."""
    if not (schema.is_named and nw.dependencies.is_pandas_series(X)):
        return False
    return str(schema[schema.required_indices[0]].name) in map(str, X.index)


def _encode_records(
    schema: Schema, records: Sequence[Mapping[Any, Any]], allow_unknown: bool, owner_name: str
) -> FeatureMatrix:
    records = [_match_record_keys(schema, record) for record in records]
    if len(records) < COLUMNAR_RECORD_THRESHOLD:
        rows = [_encode_record(schema, record, allow_unknown) for record in records]
        return ArrayFeatureMatrix(np.array(rows, np.float64))
    columns = {
        name: np.fromiter((record.get(name) for record in records), object) for name in schema.names
    }
    return encode_frame(schema, open_frame(columns), allow_unknown, owner_name)


def encode_input(
    schema: Schema, X: Any, allow_unknown: bool, owner_name: str = "the model"
) -> FeatureMatrix:
    """Encode a table, a record or a list of records."""
    if type(X) is np.ndarray:
        is_numeric_row = X.shape == (1, len(schema.features)) and X.dtype.kind == "f"
        if is_numeric_row and schema.is_numeric and not schema.has_string_names:
            return ArrayFeatureMatrix(X)  # fast path: validation dominates the latency of one row
    elif _is_record(schema, X):
        return _encode_records(schema, [X], allow_unknown, owner_name)
    elif _is_pandas_row(schema, X):
        return _encode_records(schema, [X.to_dict()], allow_unknown, owner_name)
    elif isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return _encode_records(schema, X, allow_unknown, owner_name)
    return encode_frame(schema, open_frame(X), allow_unknown, owner_name)
