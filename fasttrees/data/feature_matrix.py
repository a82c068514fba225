"""Encoded numeric matrices that keep the dtype and memory layout of the input.

Categories are stored as their codes, and missing values as NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fasttrees.kernels.binning.strided_input import SUPPORTED_DTYPES, ArrayDescriptor
from fasttrees.utils.typing import Float64Array, Int64Array

Array = NDArray[Any]
Result = TypeVar("Result")

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(SUPPORTED_DTYPES)}


def _to_supported_dtype(values: Array) -> Array:
    """Return `values` in one of SUPPORTED_DTYPES. Only rare dtypes, such as float16, are copied."""
    if values.dtype in _DTYPE_CODES:
        return values
    if values.dtype.kind == "b":
        return values.view(np.uint8)
    return values.astype(np.float32 if values.dtype.itemsize < 4 else np.float64)


def _describe_arrays(arrays: Sequence[Array]) -> Int64Array:
    """Return one row of (address, stride, dtype code) for each array."""
    rows = [(array.ctypes.data, array.strides[0], _DTYPE_CODES[array.dtype]) for array in arrays]
    return np.array(rows, np.int64)


def to_checked_csr(matrix: sparse.sparray) -> sparse.csr_array:
    """Convert `matrix` to CSR. Neither SciPy's conversions nor the kernels check index bounds."""
    # Each branch wraps the same buffers in a new object, because the checks modify their matrix.
    try:
        if matrix.format == "coo":
            return sparse.coo_array((matrix.data, (matrix.row, matrix.col)), matrix.shape).tocsr()
        if not hasattr(matrix, "indptr"):
            matrix = matrix.tocsr()
        wrapper = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
        wrapper.check_format()
        if (np.diff(wrapper.indptr) < 0).any():  # check_format skips this if indptr ends with 0
            raise ValueError("indptr must be non-decreasing")
    except ValueError as error:
        raise ValueError(f"The sparse matrix has invalid indices: {error}.") from None
    return wrapper.tocsr()


class PartitionedMatrix(Protocol):
    """An encoded matrix that is processed in partitions of consecutive rows."""

    n_rows: int

    def map_partitions(self, function: Callable[["FeatureMatrix", int], Result]) -> list[Result]:
        """Return `function(partition, first_row)` for each nonempty partition, in row order."""


class _InMemoryMatrix:
    """A `PartitionedMatrix` with a single partition."""

    def map_partitions(self, function: Callable[["FeatureMatrix", int], Result]) -> list[Result]:
        return [function(cast("FeatureMatrix", self), 0)]


class ArrayFeatureMatrix(_InMemoryMatrix):
    """A feature matrix backed by one array of shape (n_rows, n_features)."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = _to_supported_dtype(matrix)
        self.n_rows, self.n_features = matrix.shape

    def get_descriptor(self) -> ArrayDescriptor:
        arrays = _describe_arrays([self.matrix]).repeat(self.n_features, axis=0)
        arrays[:, 0] += np.arange(self.n_features) * self.matrix.strides[1]
        return ArrayDescriptor(arrays, self.n_rows, is_sparse=False)

    def get_column(self, feature: int) -> Array:
        return self.matrix[:, feature]

    def select_features(self, features: list[int]) -> "ArrayFeatureMatrix":
        """Return a view of `features`, which must be consecutive indices."""
        return ArrayFeatureMatrix(self.matrix[:, features[0] : features[-1] + 1])

    def extract_columns(self, rows: Int64Array | None) -> list[Array]:
        """Return each feature's values in `rows`, or in all rows if `rows` is None."""
        # Copying the rows first reads each cache line of a wide matrix only once.
        return list((self.matrix.copy(order="K") if rows is None else self.matrix[rows]).T)

    def take_rows(self, rows: Int64Array) -> "ArrayFeatureMatrix":
        return ArrayFeatureMatrix(self.matrix[rows])

    def to_float64(self) -> Float64Array:
        return np.array(self.matrix, np.float64, order="C")


class ColumnarFeatureMatrix(_InMemoryMatrix):
    """A feature matrix backed by one array per feature."""

    def __init__(self, columns: list[Array]) -> None:
        self.columns = [_to_supported_dtype(column) for column in columns]
        self.n_rows = len(columns[0])
        self.n_features = len(columns)

    def get_descriptor(self) -> ArrayDescriptor:
        return ArrayDescriptor(_describe_arrays(self.columns), self.n_rows, is_sparse=False)

    def get_column(self, feature: int) -> Array:
        return self.columns[feature]

    def select_features(self, features: list[int]) -> "ColumnarFeatureMatrix":
        return ColumnarFeatureMatrix([self.columns[feature] for feature in features])

    def extract_columns(self, rows: Int64Array | None) -> list[Array]:
        """Return each feature's values in `rows`, or in all rows if `rows` is None."""
        return self.columns if rows is None else self.take_rows(rows).columns

    def take_rows(self, rows: Int64Array) -> "ColumnarFeatureMatrix":
        return ColumnarFeatureMatrix([column[rows] for column in self.columns])

    def to_float64(self) -> Float64Array:
        return np.array(self.columns, np.float64).T.copy()


class SparseFeatureMatrix(_InMemoryMatrix):
    """A feature matrix backed by a SciPy CSR matrix. Entries that are not stored are zero."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self.matrix = to_checked_csr(matrix)
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.matrix.data = _to_supported_dtype(self.matrix.data)
        self.n_rows, self.n_features = matrix.shape

    def get_descriptor(self) -> ArrayDescriptor:
        arrays = [self.matrix.indptr, self.matrix.indices, self.matrix.data]
        return ArrayDescriptor(_describe_arrays(arrays), self.n_rows, is_sparse=True)

    @functools.cached_property
    def _csc_matrix(self) -> sparse.csc_array:
        return self.matrix.tocsc()

    def get_explicit_entries(self, feature: int) -> Array:
        csc = self._csc_matrix
        return csc.data[csc.indptr[feature] : csc.indptr[feature + 1]]

    def get_column(self, feature: int) -> Array:
        return np.ravel(self._csc_matrix[:, [feature]].toarray())

    def extract_columns(self, rows: Int64Array | None) -> list[Array]:
        """Return each feature's explicit entries in `rows`, or in all rows if `rows` is None."""
        subset = self if rows is None else self.take_rows(rows)
        return [subset.get_explicit_entries(feature) for feature in range(self.n_features)]

    def take_rows(self, rows: Int64Array) -> "SparseFeatureMatrix":
        return SparseFeatureMatrix(self.matrix[rows])

    def to_float64(self) -> Float64Array:
        return np.array(self.matrix.toarray(), np.float64, order="C")


DenseFeatureMatrix: TypeAlias = ArrayFeatureMatrix | ColumnarFeatureMatrix
FeatureMatrix: TypeAlias = DenseFeatureMatrix | SparseFeatureMatrix


def get_stored_values(matrix: FeatureMatrix, feature: int) -> Array:
    """Return the values of `feature`. The implicit zeros of a sparse matrix appear only once."""
    if not isinstance(matrix, SparseFeatureMatrix):
        return matrix.get_column(feature)
    entries = matrix.get_explicit_entries(feature)
    n_zeros = 1 if len(entries) < matrix.n_rows else 0
    return np.append(entries, np.zeros(n_zeros, entries.dtype))


def replace_columns(matrix: FeatureMatrix | None, columns: dict[int, Array]) -> FeatureMatrix:
    """Return `matrix` with `columns`, keyed by feature index, replaced or appended.

    If `matrix` is None, the result consists of `columns` in insertion order.
    """
    if matrix is None:
        return ColumnarFeatureMatrix(list(columns.values()))
    if not columns:
        return matrix
    features = range(max(matrix.n_features, max(columns) + 1))
    if not isinstance(matrix, SparseFeatureMatrix):
        return ColumnarFeatureMatrix(
            [columns[index] if index in columns else matrix.get_column(index) for index in features]
        )
    new_columns = sparse.csr_array(np.column_stack(list(columns.values())))
    order = np.array(features)
    order[list(columns)] = matrix.n_features + np.arange(len(columns))
    stacked = sparse.hstack([matrix.matrix, new_columns], "csr", np.float64)
    return SparseFeatureMatrix(stacked[:, order])
