"""Validate targets, class labels and sample weights.

In every function, `name` is the parameter name that error messages show.
"""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from fasttrees.data.feature_matrix import Array, to_checked_csr
from fasttrees.data.input.arrow import (
    get_pandas_index_names,
    has_polars_pandas_extension,
    is_pandas_extension,
    to_scalars,
    unify_dictionaries,
)
from fasttrees.data.input.column import read_array_column
from fasttrees.data.input.scalars import (
    FeatureKind,
    infer_scalar_kind,
    is_pandas_scalar,
    to_category,
)
from fasttrees.utils.limits import MAX_CLASSES, MAX_MAGNITUDE, check_limit
from fasttrees.utils.typing import Float64Array, Int64Array


def _make_non_finite_error(name: str) -> ValueError:
    return ValueError(f"{name} contains NaN, a null or infinity. Drop or impute those rows.")


def _convert_arrow_column(values: Any) -> Array:
    """Convert an Arrow array. np.asarray loses extension types, also inside a dictionary."""
    if is_pandas_extension(values.type):
        return _convert_list(to_scalars(values))
    if not (len(values) and hasattr(values.type, "index_type")):
        return np.asarray(values)
    codes, unique_values, _ = unify_dictionaries(values)
    return _convert_list(unique_values)[codes]


def _convert_list(values: Sequence[Any]) -> Array:
    array = np.asarray(values)
    # A string dtype would convert NaN to "nan".
    return np.array(values, object) if array.dtype.kind == "U" else array


def _convert_to_array(values: Any, name: str) -> Array:
    if np.ma.is_masked(values):
        raise _make_non_finite_error(name)
    if isinstance(values, list | tuple):
        return _convert_list(values)
    if sparse.issparse(values):
        return to_checked_csr(values.reshape(values.shape[0], -1)).toarray()
    if has_polars_pandas_extension(values):
        values = values.to_arrow()
    if not type(values).__module__.startswith("pyarrow"):
        return np.asarray(values)
    if hasattr(values, "columns"):
        index_names = get_pandas_index_names(values.schema)
        named_columns = zip(values.schema.names, values.columns, strict=True)
        columns = [column for key, column in named_columns if key not in index_names]
        return np.column_stack(
            [_convert_to_array(column, name) for column in columns or values.columns]
        )
    if values.null_count:
        raise _make_non_finite_error(name)
    return _convert_arrow_column(values)


def validate_vector(values: Any, name: str, n_rows: int, allow_2d: bool = False) -> Array:
    """Return an array of shape (n_rows,) or, with `allow_2d`, possibly (n_rows, n_outputs)."""
    vector = _convert_to_array(values, name)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1 and not (allow_2d and vector.ndim == 2 and vector.shape[1]):
        raise ValueError(f"{name} should be a 1d array, but has shape {vector.shape}.")
    if len(vector) != n_rows:
        raise ValueError(f"{name} has {len(vector)} values, but its table has {n_rows} rows.")
    if vector.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    return vector


def validate_numeric(vector: Array, name: str) -> Float64Array:
    """Return `vector` as float64. Its values must be finite and at most MAX_MAGNITUDE."""
    if vector.dtype.kind not in "biuf":
        for value in vector:
            kind = infer_scalar_kind(value)
            if kind is FeatureKind.EMPTY:
                raise _make_non_finite_error(name)
            if kind is not FeatureKind.NUMBER:
                raise ValueError(f"{name} must be numeric, but contains {value!r}. Convert it.")
    values = np.asarray(vector, np.float64)
    magnitude = float(np.maximum(values.max(), -values.min()))
    if not np.isfinite(magnitude):
        raise _make_non_finite_error(name)
    check_limit(magnitude, MAX_MAGNITUDE, f"as a magnitude in {name}")
    return values


def validate_weights(values: Any, name: str, n_rows: int) -> Float64Array | None:
    """Return non-negative weights of shape (n_rows,), or None if all of them equal 1."""
    if values is None:
        return None
    if np.isscalar(values):
        values = np.full(n_rows, values)
    weights = validate_numeric(validate_vector(values, name, n_rows), name)
    min_weight = weights.min()
    max_weight = weights.max()
    if min_weight < 0:
        raise ValueError(f"{name} holds the negative weight {min_weight}. Weights must be >= 0.")
    if max_weight == 0:
        raise ValueError(f"{name} is zero for every row. At least one weight must be positive.")
    return None if min_weight == max_weight == 1 else weights


def find_nonzero_weight_rows(weights: Float64Array | None) -> Int64Array | None:
    """Return the indices of the rows with nonzero weight, or None if that is every row."""
    return None if weights is None or weights.all() else np.flatnonzero(weights)


def normalize_label(label: object) -> object:
    """Convert an interval, as `pandas.cut` returns, to its string. Other labels are unchanged."""
    return str(label) if is_pandas_scalar(label, "Interval") else label


def encode_labels(vector: Array, name: str) -> tuple[Array, NDArray[np.uint16]]:
    """Return the sorted classes, and the class index of each row."""
    if vector.dtype.kind in "MmSV":
        raise ValueError(f"Unknown label type: {name} has dtype {vector.dtype}. Convert it to str.")
    codes, unique_values = read_array_column(vector, as_categorical=True).factorize()
    unique_values = list(map(normalize_label, unique_values))
    labels = [to_category(value) for value in unique_values]
    if None in labels or np.inf in labels or -np.inf in labels:
        raise _make_non_finite_error(name)
    if any(isinstance(label, float) for label in labels):
        raise ValueError(
            f"Unknown label type: continuous. {name} contains non-integer numbers, but labels "
            "must be strings, booleans or integers. Use a regressor, or convert the labels to str."
        )
    check_limit(len(labels), MAX_CLASSES, f"classes in {name}")
    has_strings = any(isinstance(value, str) for value in unique_values)
    expected_type = str if has_strings else Real | Decimal | np.bool_
    if invalid := [value for value in unique_values if not isinstance(value, expected_type)]:
        raise ValueError(
            f"Unknown label type: {name} contains {invalid[0]!r}, but labels must be all strings "
            "or all numbers. Convert them with .astype(str)."
        )
    stripped_counts = Counter(label.strip() for label in labels if isinstance(label, str))
    if duplicates := [label for label, count in stripped_counts.items() if count > 1]:
        raise ValueError(
            f"{name} holds the label {duplicates[0]!r} with different leading or trailing spaces. "
            "Strip them."
        )
    dtype: DTypeLike | None
    if vector.dtype.kind not in "OT":
        dtype = vector.dtype
    elif has_strings:
        dtype = object
    else:
        dtype = bool if isinstance(vector[0], bool) else None
    classes, class_indices = np.unique(np.array(labels, dtype), return_inverse=True)
    return classes, class_indices.astype(np.uint16).take(codes)
