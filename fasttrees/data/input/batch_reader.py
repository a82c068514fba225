"""Read a table in batches over several passes, and verify that every pass yields the same rows."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fasttrees.data.feature_matrix import Array, Result
from fasttrees.data.input.column import Column, make_ignored_column, read_array_column
from fasttrees.data.input.frame import (
    ColumnName,
    Frame,
    add_column_context,
    get_column_names,
    normalize_column_name,
    open_frame,
)
from fasttrees.data.input.targets import validate_numeric, validate_vector
from fasttrees.data.schema.feature_selection import (
    CategoricalFeatures,
    resolve_categorical_features,
)
from fasttrees.utils.limits import MAX_ROWS, check_limit
from fasttrees.utils.progress_bar import open_progress_bar
from fasttrees.utils.typing import Float64Array

_REPEATABILITY_HINT = (
    "Batches are read several times, so every iterator must yield the same batches in order."
)


class BatchColumns(NamedTuple):
    """The names of the feature, target and weight columns of a batch."""

    features: Sequence[ColumnName] | None  # None selects every column that is not reserved
    target: ColumnName | Sequence[ColumnName] | None
    weight: ColumnName | None

    @property
    def targets(self) -> list[Any]:
        if self.target is None:
            return []
        return list(self.target) if isinstance(self.target, list | tuple) else [self.target]

    @property
    def reserved(self) -> list[ColumnName]:
        """The target and weight columns."""
        return self.targets if self.weight is None else [*self.targets, self.weight]


class BatchSource(NamedTuple):
    """A repeatable sequence of batches."""

    # Yields (label for error messages, batch). A batch is X, (X, y) or (X, y, sample_weight).
    make_iterator: Callable[[], Iterable[tuple[str, Any]]]
    columns: BatchColumns


class Batch(NamedTuple):
    frame: Frame  # has the feature columns of the first batch, in the same order
    y: Array | None
    weights: Float64Array | None


def _is_empty(X: Any) -> bool:
    if isinstance(X, Mapping) and not sparse.issparse(X):
        return not any(map(len, X.values()))
    return (X.shape[0] if hasattr(X, "shape") else len(X)) == 0


def _unpack_batch(item: Any) -> tuple[Any, Any, Any]:
    """Return (X, y, sample_weight), with None for those that `item` omits."""
    if not isinstance(item, tuple):
        return item, None, None
    if len(item) not in (2, 3):
        raise ValueError(
            f"It must be X, (X, y) or (X, y, sample_weight); got a tuple of length {len(item)}."
        )
    return item[0], item[1], item[2] if len(item) == 3 else None


def _copy_targets(y: Array) -> Array:
    """Copy `y`. Equal labels are interned, because each Python object takes 50 bytes or more."""
    if y.dtype != object:
        return y.copy()
    codes, unique_values = read_array_column(y.ravel(), as_categorical=True).factorize()
    return np.array(unique_values, object)[codes].reshape(y.shape)


def _iter_checksum_arrays(batch: Batch) -> Iterator[Array | None]:
    frame = batch.frame
    if frame.numeric_matrix is None:
        for index in range(frame.n_columns):
            column = frame.read_column(index, False)
            if column.unique_values is None:
                yield column.values
            else:  # hash the values, because libraries may assign other codes on each pass
                yield np.array([*map(hash, map(str, column.unique_values)), 0])[column.values]
    else:
        matrix: Any = frame.numeric_matrix.matrix
        if sparse.issparse(matrix):
            yield from (matrix.indptr, matrix.indices, matrix.data)
        else:
            yield matrix
    yield batch.y
    yield batch.weights


def _compute_checksum(batch: Batch) -> int:
    checksum = 0
    for values in _iter_checksum_arrays(batch):
        if values is None:
            continue
        if values.dtype == object:
            values = np.fromiter(map(hash, map(str, values.ravel())), np.int64)
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    return checksum


class BatchReader:
    """Runs passes over a `BatchSource`.

    The first batch sets `names`, `n_columns` and `categorical_indices`. The first pass sets
    `n_rows`. A batch may lack the features in `ignored_names`; None selects the saved index
    columns of the first batch.
    """

    def __init__(
        self,
        source: BatchSource,
        categorical_features: CategoricalFeatures,
        ignored_names: set[str] | None,
        verbose: bool | str,
    ) -> None:
        self._ignored_names = ignored_names
        self._source = source
        self._categorical_features = categorical_features
        self._verbose = verbose
        self._expected_checksums: list[int] = []
        self.names: list[ColumnName] | None = None
        self.categorical_indices: set[int] = set()
        self.n_rows = 0
        self.n_columns = 0

    def _find_named_columns(self, frame: Frame, frame_names: list[ColumnName]) -> list[int | None]:
        """Match the columns by name, compared as strings, because Parquet stores them so."""
        columns = self._source.columns
        index_by_name = {str(name): index for index, name in enumerate(frame_names)}
        reserved = list(map(str, columns.reserved))
        requested = frame_names
        if columns.features is not None:
            requested = list(map(normalize_column_name, columns.features))
        index_names = {str(frame_names[index]) for index in frame.index_columns}
        if not self.n_columns:
            self.names = [name for name in dict.fromkeys(requested) if str(name) not in reserved]
            if self._ignored_names is None:
                self._ignored_names = index_names
        names = list(map(str, self.names or []))
        ignored_names = self._ignored_names or set()
        required = [name for name in names if name not in ignored_names]
        if missing := [name for name in required + reserved if name not in index_by_name]:
            raise ValueError(f"It lacks the column {missing[0]!r}.")
        if unexpected := set(map(str, requested)).difference(names, reserved, index_names):
            raise ValueError(
                f"It has the column {unexpected.pop()!r}, which the first lacks. "
                "Select the features with the columns parameter."
            )
        if not required:
            raise ValueError("It has no feature column.")
        return [None if name in ignored_names else index_by_name[name] for name in names]

    def _find_feature_columns(self, frame: Frame) -> Sequence[int | None]:
        """Return the column index in `frame` of each feature, or None for an ignored one."""
        if frame.names is not None:
            return self._find_named_columns(frame, frame.names)
        columns = self._source.columns
        if columns.reserved or columns.features is not None or self.names is not None:
            raise ValueError("Its columns have no names. Pass each batch as (X, y).")
        if self.n_columns not in (0, frame.n_columns):
            raise ValueError(
                f"It has {frame.n_columns} columns, but the first batch has {self.n_columns}."
            )
        return range(frame.n_columns)

    def _read_features(self, frame: Frame, column_indices: Sequence[int | None]) -> Frame:
        """Read each feature column once, for both the checksum and the pass."""
        names = get_column_names(self.names, self.n_columns)
        columns: list[Column] = []
        for feature, index in enumerate(column_indices):
            with add_column_context(names[feature]):
                if index is None:
                    columns.append(make_ignored_column(frame.n_rows))
                else:
                    columns.append(frame.read_column(index, feature in self.categorical_indices))
        return Frame(self.names, frame.n_rows, len(names), lambda index, _: columns[index])

    def _read_batch(self, X: Any, y: Any, weights: Any) -> Batch:
        frame = open_frame(X)
        column_indices = self._find_feature_columns(frame)
        if not self.n_columns:
            self.n_columns = len(column_indices)
            self.categorical_indices = resolve_categorical_features(
                self._categorical_features, get_column_names(self.names, self.n_columns)
            )

        key_by_name = {str(key): key for key in frame.keys}
        if targets := self._source.columns.targets:
            y = np.column_stack(
                [
                    validate_vector(X[key_by_name[str(name)]], f"y ({name})", frame.n_rows)
                    for name in targets
                ]
            )
        if self._source.columns.weight is not None:
            weights = X[key_by_name[str(self._source.columns.weight)]]
        if y is not None:
            y = _copy_targets(validate_vector(y, "y", frame.n_rows, allow_2d=True))
        if weights is not None:
            weights = validate_vector(weights, "sample_weight", frame.n_rows)
            weights = validate_numeric(weights, "sample_weight").copy()

        if frame.numeric_matrix is None:
            frame = self._read_features(frame, column_indices)
        return Batch(frame, y, weights)

    def _verify_checksum(self, batch_index: int, checksum: int) -> None:
        expected = self._expected_checksums
        if expected and (batch_index >= len(expected) or checksum != expected[batch_index]):
            raise ValueError(
                f"It holds different rows than on the first pass. {_REPEATABILITY_HINT}"
            )

    def map_batches(self, function: Callable[[Batch], Result]) -> Iterator[Result]:
        """Run one pass, and yield `function(batch)` for each nonempty batch."""
        checksums: list[int] = []
        n_rows = 0
        with open_progress_bar(self._verbose, self.n_rows or None, "row") as update_progress:
            for label, item in self._source.make_iterator():
                try:
                    X, y, weights = _unpack_batch(item)
                    if _is_empty(X):
                        continue
                    batch = self._read_batch(X, y, weights)
                    checksum = _compute_checksum(batch)
                    self._verify_checksum(len(checksums), checksum)
                    checksums.append(checksum)
                    n_rows += batch.frame.n_rows
                    check_limit(n_rows, MAX_ROWS, "rows")
                    result = function(batch)
                except (TypeError, ValueError) as error:
                    error_type = TypeError if isinstance(error, TypeError) else ValueError
                    raise error_type(f"{label}: {error}") from None
                update_progress(batch.frame.n_rows)
                yield result
        if self._expected_checksums and n_rows != self.n_rows:
            raise ValueError(
                f"A later pass gave {n_rows:,} rows, but the first gave {self.n_rows:,}. "
                f"{_REPEATABILITY_HINT}"
            )
        if not n_rows:
            raise ValueError("The batches contain no rows, but a Dataset requires at least one.")
        self.n_rows = n_rows
        self._expected_checksums = checksums
