"""Open any supported `X` as a `Frame`."""

import contextlib
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from fasttrees.data.feature_matrix import Array, ArrayFeatureMatrix, SparseFeatureMatrix
from fasttrees.data.input.arrow import get_pandas_index_names
from fasttrees.data.input.column import Column, read_array_column, read_series_column
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.utils.limits import MAX_FEATURES, MAX_ROWS, check_limit

ColumnName: TypeAlias = str | int

# The column names that an unnamed index has after Arrow, Dask or a CSV file has stored it.
_INDEX_COLUMN_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?|")


class Frame(NamedTuple):
    """An input table whose columns are read on demand."""

    names: list[ColumnName] | None
    n_rows: int
    n_columns: int
    read_column: Callable[[int, bool], Column]  # takes (column index, as_categorical)
    numeric_matrix: ArrayFeatureMatrix | SparseFeatureMatrix | None = None  # if X is one
    index_columns: frozenset[int] = frozenset()  # the columns that hold a saved row index
    keys: Sequence[Any] = ()  # the column labels in X, before they were normalized to `names`


@contextlib.contextmanager
def add_column_context(name: ColumnName) -> Iterator[None]:
    """Prefix conversion errors raised in the block with the column's `name`."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise make_column_error(name, error) from None


def make_column_error(name: ColumnName, cause: Exception) -> Exception:
    error_type = TypeError if isinstance(cause, TypeError) else ValueError
    return error_type(f"Cannot read column {name!r}: {str(cause).rstrip('.')}.")


def normalize_column_name(name: object) -> ColumnName:
    return int(name) if isinstance(name, Integral) else str(name)


def get_column_names(names: list[ColumnName] | None, n_columns: int) -> list[ColumnName]:
    """Return `names`, or x0, x1, ... for unnamed columns."""
    return names or [f"x{index}" for index in range(n_columns)]


def _validate_column_names(keys: Iterable[object]) -> list[ColumnName]:
    names = [normalize_column_name(key) for key in keys]
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise ValueError(
                f"X has {count} columns named {name!r}. Rename or drop the duplicates."
            )
    return names


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be 2-dimensional, but has shape {shape}. Reshape your data "
            "with X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        )
    for size, unit in zip(shape, ("sample(s)", "feature(s)"), strict=True):
        if size == 0:
            raise ValueError(f"X has 0 {unit} (shape={shape}) while a minimum of 1 is required.")
    check_limit(shape[0], MAX_ROWS, "rows")
    check_limit(shape[1], MAX_FEATURES, "columns")


def _to_array(values: object) -> Array:
    """Convert to an array. Numbers among strings stay numbers, and masked entries become null."""
    if isinstance(values, np.ma.MaskedArray):
        null = np.nan if values.dtype.kind in "biuf" else None
        return np.where(np.ma.getmaskarray(values), null, np.asarray(values))  # type: ignore[arg-type]
    array = np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind in "US":
        return np.array(values, object)
    return array


def _open_column(values: Any) -> tuple[tuple[int, ...], Callable[[bool], Column]]:
    """Return the shape of a series or list, and a reader that takes `as_categorical`."""
    if hasattr(values, "buffers"):  # narwhals accepts only chunked Arrow arrays
        import pyarrow

        values = pyarrow.chunked_array([values])
    elif hasattr(values, "factorize") and not hasattr(values, "iloc"):
        import pandas

        values = pandas.Series(values)  # NumPy would lose the order of a Categorical
    if nw.dependencies.is_into_series(values):
        series = nw.from_native(values, series_only=True)
        return series.shape, functools.partial(read_series_column, series)
    array = _to_array(values)
    return array.shape, functools.partial(read_array_column, array)


def _find_index_columns(
    names: list[ColumnName], declared_names: Collection[str] = ()
) -> frozenset[int]:
    """Return the indices of the columns that hold a saved row index, unless all of them do.

    A saved index follows the file's row order, so it leaks the target if the file is sorted by it.
    """
    indices = frozenset(
        index
        for index, name in enumerate(names)
        if name in declared_names or _INDEX_COLUMN_PATTERN.fullmatch(str(name))
    )
    return indices if len(indices) < len(names) else frozenset()


def _open_mapping(columns: Mapping[Any, Any]) -> Frame:
    keys = list(columns)
    opened_columns = [_open_column(columns[key]) for key in keys]
    shapes = list({shape for shape, _ in opened_columns})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise ValueError(
            "If X is a dict, its values must be 1d sequences of equal length; "
            f"got shapes {sorted(shapes)}."
        )
    n_rows = shapes[0][0]
    _check_shape((n_rows, len(keys)))
    readers = [reader for _, reader in opened_columns]
    names = _validate_column_names(keys)
    return Frame(
        names=names,
        n_rows=n_rows,
        n_columns=len(keys),
        read_column=lambda index, as_categorical: readers[index](as_categorical),
        index_columns=_find_index_columns(names),
        keys=keys,
    )


def _open_dataframe(native: Any) -> Frame:
    is_arrow = nw.dependencies.is_pyarrow_table(native)
    keys = list(native.column_names if is_arrow else native.columns)
    n_rows = native.shape[0]
    _check_shape((n_rows, len(keys)))
    names = _validate_column_names(keys)
    dataframe = nw.from_native(native, eager_only=True)

    def read_column(index: int, as_categorical: bool) -> Column:
        return read_series_column(dataframe.get_column(keys[index]), as_categorical)

    declared_names = get_pandas_index_names(native.schema) if is_arrow else []
    index_columns = _find_index_columns(names, declared_names)
    return Frame(names, n_rows, len(keys), read_column, index_columns=index_columns, keys=keys)


def _open_matrix(X: Array | sparse.sparray) -> Frame:
    _check_shape(X.shape)
    n_rows, n_columns = X.shape
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    if X.dtype.kind not in "biuf":
        return Frame(
            names=None,
            n_rows=n_rows,
            n_columns=n_columns,
            read_column=lambda index, as_categorical: read_array_column(
                X[:, index], as_categorical
            ),
        )
    matrix = SparseFeatureMatrix(X) if sparse.issparse(X) else ArrayFeatureMatrix(X)
    return Frame(
        names=None,
        n_rows=n_rows,
        n_columns=n_columns,
        read_column=lambda index, _: Column(FeatureKind.NUMBER, matrix.get_column(index)),
        numeric_matrix=matrix,
    )


def is_dask_collection(X: object) -> bool:
    # A NumPy-backed xarray object also has __dask_graph__, even if Dask is not installed.
    if not hasattr(type(X), "__dask_graph__") or "dask" not in sys.modules:
        return False
    return sys.modules["dask"].is_dask_collection(X)


def open_frame(X: Any) -> Frame:
    """Validate the shape and column names of an in-memory `X`, without reading its columns."""
    if is_dask_collection(X):
        raise TypeError(
            "X is a Dask collection, which only fit and the prediction methods accept. "
            "Call X.compute() first."
        )
    if sparse.issparse(X):
        return _open_matrix(X)
    if isinstance(X, Mapping):
        return _open_mapping(X)
    if type(X).__name__ == "RecordBatch":
        import pyarrow

        X = pyarrow.Table.from_batches([X])
    if nw.dependencies.is_polars_lazyframe(X):
        raise TypeError("X is a LazyFrame. Call X.collect() first.")
    if not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X):
        return _open_dataframe(X.to_native() if isinstance(X, nw.DataFrame) else X)
    if isinstance(X, list | tuple) and not X:
        raise ValueError("X is an empty list. Pass at least one row.")
    if isinstance(X, list | tuple) and isinstance(X[0], Mapping):
        raise TypeError(
            "X is a list of dicts, which is accepted only for prediction. "
            "Train on pandas.DataFrame(X)."
        )
    array = _to_array(X)
    if array.dtype.names and array.ndim == 1:
        return _open_mapping({name: array[name] for name in array.dtype.names})
    return _open_matrix(array)
