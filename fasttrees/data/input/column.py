"""Read one column of any supported library, as numbers or as codes into its unique values."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.arrow import (
    has_polars_pandas_extension,
    to_scalars,
    unify_dictionaries,
)
from fasttrees.data.input.scalars import FeatureKind, to_seconds

_FLOAT_CONVERTIBLE_TYPES = {float, int, bool, np.float64, np.float32, type(None)}
_NESTED_VALUES_MESSAGE = "it contains lists or structs; unpack them into separate columns"


class Column(NamedTuple):
    """A numeric column, or a dictionary-encoded one if `unique_values` is not None."""

    kind: FeatureKind | None  # None if the dtype does not determine it, as for strings and objects
    values: Array  # numbers, or indices into `unique_values` with -1 for a null
    unique_values: list[Any] | None = None
    # Of an ordered dtype: its categories in increasing order, once for each Arrow dictionary.
    orderings: Sequence[list[Any]] = ()
    has_time_zone: bool = False  # of a datetime dtype

    def is_all_nan(self) -> bool:
        """Return whether every value of a numeric column is missing."""
        return bool(np.isnan(self.values[0]) and np.isnan(self.values).all())

    def factorize(self) -> tuple[Array, list[Any]]:
        """Return the codes and the unique values, also for a numeric column."""
        if self.unique_values is not None:
            return self.values, self.unique_values
        unique_values = np.unique(self.values)
        return np.searchsorted(unique_values, self.values), unique_values.tolist()


def make_missing_values(n_rows: int) -> Array:
    """Return a read-only array of NaN that takes no memory."""
    return np.broadcast_to(np.float32("nan"), n_rows)


def make_ignored_column(n_rows: int) -> Column:
    """Return the column that replaces a saved row index."""
    return Column(FeatureKind.IGNORED, make_missing_values(n_rows))


def _read_object_column(objects: list[Any], as_categorical: bool) -> Column:
    types = set(map(type, objects))
    if types <= _FLOAT_CONVERTIBLE_TYPES and not as_categorical:
        return Column(FeatureKind.NUMBER, np.array(objects, np.float64))
    if types & {list, set, np.ndarray}:
        raise TypeError(_NESTED_VALUES_MESSAGE)
    # scikit-learn's estimator checks require that dict entries are accepted.
    if not all(issubclass(item_type, Hashable) for item_type in types):
        objects = [item if isinstance(item, Hashable) else str(item) for item in objects]
    code_by_value = {item: code for code, item in enumerate(dict.fromkeys(objects))}
    codes = np.fromiter(map(code_by_value.__getitem__, objects), np.int64, len(objects))
    return Column(None, codes, list(code_by_value))


def read_array_column(array: Array, as_categorical: bool) -> Column:
    """Read a 1d array. With `as_categorical`, integer and boolean objects keep their type."""
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported; pass real and imaginary parts as columns")
    if array.dtype.kind in "biuf":
        return Column(FeatureKind.NUMBER, array)
    if array.dtype.kind == "M":
        return Column(FeatureKind.DATETIME, to_seconds(array))
    if array.dtype.kind == "m":
        return Column(FeatureKind.DURATION, to_seconds(array))
    return _read_object_column(array.tolist(), as_categorical)


def _factorize_series(series: nw.Series[Any]) -> tuple[Array, list[Any]]:
    """Return codes and unique values from the library's own routine, 10x faster than a dict."""
    native = series.to_native()
    if series.implementation.is_polars():
        import polars

        if series.dtype != nw.Enum:
            native = native.cast(polars.Enum(native.unique().drop_nulls().cast(polars.String)))
        codes = native.to_physical().cast(polars.Int32).fill_null(-1)
        return codes.to_numpy(), native.dtype.categories.to_list()
    if series.implementation.is_pyarrow():
        encoded = native.dictionary_encode().unify_dictionaries().combine_chunks()
        codes = encoded.indices.cast("int64").fill_null(-1)
        return codes.to_numpy(), encoded.dictionary.to_pylist()
    if hasattr(native.dtype, "categories"):
        return native.cat.codes.to_numpy(), native.cat.categories.tolist()
    codes, unique_values = native.factorize()
    return codes, unique_values.tolist()


def _read_categorical_series(series: nw.Series[Any]) -> Column:
    if series.implementation.is_pyarrow():
        codes, unique_values, orderings = unify_dictionaries(series.to_native())
    else:
        codes, unique_values = _factorize_series(series)
        orderings = [unique_values]
    if series.dtype == nw.Enum or (
        not series.implementation.is_polars() and nw.is_ordered_categorical(series)
    ):
        return Column(FeatureKind.ORDERED, codes, unique_values, orderings)
    return Column(FeatureKind.CATEGORY, codes, unique_values)


def _to_scalars(series: nw.Series[Any]) -> list[Any]:
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return to_scalars(native)
    if has_polars_pandas_extension(native):
        return to_scalars(native.to_arrow())
    return series.to_list()


def _read_integer_categories(series: nw.Series[Any]) -> Column:
    """Read nullable integers or booleans, whose precision or type a cast to float would lose."""
    non_null = Column(FeatureKind.NUMBER, series.drop_nulls().to_numpy())
    non_null_codes, unique_values = non_null.factorize()
    codes = np.full(len(series), -1)
    codes[~series.is_null().to_numpy()] = non_null_codes
    return Column(None, codes, unique_values)


def read_series_column(series: nw.Series[Any], as_categorical: bool) -> Column:
    """Read a narwhals series. With `as_categorical`, integers and booleans keep their type."""
    native = series.to_native()
    if series.implementation.is_pandas_like() and isinstance(native.dtype, np.dtype):
        # narwhals infers the dtype of an object column from only a sample of its values.
        return read_array_column(native.to_numpy(), as_categorical)
    dtype = series.dtype
    is_arrow_backed = hasattr(getattr(native, "dtype", None), "pyarrow_dtype")
    if is_arrow_backed and dtype in (nw.Categorical, nw.Unknown):
        arrow_series = nw.from_native(native.array.__arrow_array__(), series_only=True)
        return read_series_column(arrow_series, as_categorical)
    if dtype.is_nested():
        raise TypeError(_NESTED_VALUES_MESSAGE)
    if dtype in (nw.Categorical, nw.Enum):
        return _read_categorical_series(series)
    if dtype == nw.String:
        return Column(None, *_factorize_series(series))
    is_integral = dtype == nw.Boolean or (
        dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    )
    if is_integral and as_categorical:
        return _read_integer_categories(series)
    if dtype == nw.Boolean:
        series = series.cast(nw.UInt8)
    if is_integral or dtype.is_float() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        column = read_array_column(series.to_numpy(), as_categorical)
        return column._replace(has_time_zone=getattr(dtype, "time_zone", None) is not None)
    # Decimals are read as objects, because libraries round them to floats differently.
    return _read_object_column(_to_scalars(series), as_categorical)
