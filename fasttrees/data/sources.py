"""The inputs of the dataset builder: an in-memory table, or a stream of batches.

`fasttrees.distributed.partitioned_matrix` implements `DataSource` for data on a cluster.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from fasttrees.data.binning.binned_matrix import (
    BinnedMatrix,
    SparseBinnedMatrix,
    build_binned_matrix,
    check_densified_size,
    concatenate_rows,
    requires_dense_bins,
)
from fasttrees.data.binning.fit_bin_mapper import DEFAULT_MAX_BINS
from fasttrees.data.feature_matrix import (
    Array,
    FeatureMatrix,
    PartitionedMatrix,
    Result,
    SparseFeatureMatrix,
    replace_columns,
)
from fasttrees.data.input.batch_reader import Batch, BatchReader, BatchSource
from fasttrees.data.input.column import Column
from fasttrees.data.input.frame import Frame, add_column_context, get_column_names
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.input.targets import find_nonzero_weight_rows, validate_weights
from fasttrees.data.schema.encoding import encode_column, encode_frame
from fasttrees.data.schema.feature_selection import (
    CategoricalFeatures,
    resolve_categorical_features,
)
from fasttrees.data.schema.inference import (
    FrameStats,
    build_schema,
    merge_frame_stats,
    scan_columns,
)
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.utils.typing import Float64Array, Int64Array

FrameEncoder: TypeAlias = Callable[[Frame], FeatureMatrix]


class ExternalMatrix(PartitionedMatrix, Protocol):
    """An encoded matrix that is not in this process's memory, and therefore bins itself."""

    def bin_rows(
        self, bin_mapper: BinMapper, exact_features: list[int], n_threads: int
    ) -> tuple[BinnedMatrix, dict[int, Array]]:
        """Return the bins of all rows, and the unbinned values of `exact_features`."""


class DataSource(Protocol):
    """Raw input rows. In both methods, `rows` is increasing row indices, or None for all rows."""

    def infer_schema(
        self, categorical_features: CategoricalFeatures, rows: Int64Array | None
    ) -> Schema:
        """Infer the schema from `rows`."""

    def encode_rows(
        self, schema: Schema, allow_unknown: bool, owner_name: str, rows: Int64Array | None
    ) -> FeatureMatrix | ExternalMatrix:
        """Encode `rows`. The other parameters are those of `encode_frame`."""


class FrameSource:
    """A `DataSource` for an in-memory table."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        # infer_schema caches the columns that it reads, so that strings are factorized only once.
        self._cached_columns: dict[int, Column] | None = None
        self._cached_rows: Int64Array | None = None

    def infer_schema(
        self, categorical_features: CategoricalFeatures, rows: Int64Array | None
    ) -> Schema:
        frame = self.frame
        names = get_column_names(frame.names, frame.n_columns)
        categorical_indices = resolve_categorical_features(categorical_features, names)
        stats, self._cached_columns = scan_columns(frame, categorical_indices, rows)
        self._cached_rows = rows
        return build_schema(stats, frame.names, frame.n_columns)

    def encode_rows(
        self, schema: Schema, allow_unknown: bool, owner_name: str, rows: Int64Array | None
    ) -> FeatureMatrix:
        columns = self._cached_columns
        self._cached_columns = None
        if columns is None or rows is not self._cached_rows:
            matrix = encode_frame(schema, self.frame, allow_unknown, owner_name)
            return matrix if rows is None else matrix.take_rows(rows)
        encoded_columns = {}
        for index in list(columns):  # popping frees each column as soon as it is encoded
            feature = schema[index]
            with add_column_context(feature.name):
                encoded_columns[index] = encode_column(feature, columns.pop(index), allow_unknown)
        numeric_matrix = self.frame.numeric_matrix
        if numeric_matrix is not None and rows is not None:
            numeric_matrix = numeric_matrix.take_rows(rows)
        return replace_columns(numeric_matrix, encoded_columns)


def _concatenate_batch_values(parts: Sequence[Array | None], name: str) -> Array | None:
    arrays = [part for part in parts if part is not None]
    if not arrays:
        return None
    if len(arrays) < len(parts) or len({array.shape[1:] for array in arrays}) > 1:
        raise ValueError(
            f"{name} must have the same number of columns in every batch, or be absent from all."
        )
    # NumPy would convert numbers to strings when concatenating them with a string dtype.
    has_mixed_dtypes = len({array.dtype.kind in "US" for array in arrays}) > 1
    return np.concatenate(arrays, dtype=object if has_mixed_dtypes else None)


class StreamSource:
    """A `DataSource` for batches, of which only one is in memory at a time.

    The constructor runs the first pass, which reads `y` and `weights`. Unless there is a
    `reference_schema`, that pass also collects the statistics for `infer_schema`.
    """

    def __init__(
        self,
        batches: BatchSource,
        categorical_features: CategoricalFeatures,
        reference_schema: Schema | None,
        verbose: bool | str,
    ) -> None:
        ignored_names = None
        if reference_schema is not None:
            ignored_names = {
                str(feature.name)
                for feature in reference_schema
                if feature.kind is FeatureKind.IGNORED
            }
            categorical_features = [bool(feature.levels) for feature in reference_schema]
            names = reference_schema.names if reference_schema.is_named else None
            batches = batches._replace(columns=batches.columns._replace(features=names))
        self._reader = BatchReader(batches, categorical_features, ignored_names, verbose)
        self._stats: FrameStats = {}
        self._is_densified: bool | None = None
        self._n_scanned_entries = 0

        def scan_batch(batch: Batch) -> tuple[Array | None, Float64Array | None]:
            self._check_sparse_size(batch.frame)
            if reference_schema is None:
                rows = find_nonzero_weight_rows(batch.weights)
                stats, _ = scan_columns(batch.frame, self._reader.categorical_indices, rows)
                merge_frame_stats(self._stats, stats)
            return batch.y, batch.weights

        y_parts, weight_parts = zip(*self._reader.map_batches(scan_batch), strict=True)
        self.y = _concatenate_batch_values(y_parts, "y")
        weights = _concatenate_batch_values(weight_parts, "sample_weight")
        self.weights = validate_weights(weights, "sample_weight", self._reader.n_rows)

    def _check_sparse_size(self, frame: Frame) -> None:
        """Raise in the first pass if sparse batches are too large for the dense bins they need."""
        matrix = frame.numeric_matrix
        if self._is_densified is None:  # the first batch sets the storage format of all
            self._is_densified = isinstance(matrix, SparseFeatureMatrix) and (
                bool(self._reader.categorical_indices)
                or requires_dense_bins(matrix, DEFAULT_MAX_BINS)
            )
        self._n_scanned_entries += frame.n_rows * frame.n_columns
        if self._is_densified:
            check_densified_size(self._n_scanned_entries)

    def infer_schema(
        self, categorical_features: CategoricalFeatures, rows: Int64Array | None
    ) -> Schema:
        """Return the schema from the first pass, which has already applied both arguments."""
        return build_schema(self._stats, self._reader.names, self._reader.n_columns)

    def encode_rows(
        self, schema: Schema, allow_unknown: bool, owner_name: str, rows: Int64Array | None
    ) -> "StreamedFeatureMatrix":
        return StreamedFeatureMatrix(
            self._reader, lambda frame: encode_frame(schema, frame, allow_unknown, owner_name), rows
        )


class StreamedFeatureMatrix:
    """An `ExternalMatrix` that reads and encodes the batches again on every pass."""

    def __init__(self, reader: BatchReader, encoder: FrameEncoder, rows: Int64Array | None) -> None:
        self._reader = reader
        self._encoder = encoder
        self._rows = rows
        self.n_rows = reader.n_rows if rows is None else len(rows)

    def _iter_results(self, function: Callable[[FeatureMatrix, int], Result]) -> Iterator[Result]:
        input_offset = 0

        def process_batch(batch: Batch) -> list[Result]:
            """Return one result, or none if the batch has no selected row."""
            nonlocal input_offset
            partition = self._encoder(batch.frame)
            batch_start = input_offset
            input_offset += partition.n_rows
            if self._rows is None:
                return [function(partition, batch_start)]
            start, stop = self._rows.searchsorted([batch_start, input_offset]).tolist()
            if start == stop:
                return []
            if stop - start < partition.n_rows:
                partition = partition.take_rows(self._rows[start:stop] - batch_start)
            return [function(partition, start)]

        for results in self._reader.map_batches(process_batch):
            yield from results

    def map_partitions(self, function: Callable[[FeatureMatrix, int], Result]) -> list[Result]:
        return list(self._iter_results(function))

    def bin_rows(
        self, bin_mapper: BinMapper, exact_features: list[int], n_threads: int
    ) -> tuple[BinnedMatrix, dict[int, Array]]:
        exact_parts: dict[int, list[Array]] = {feature: [] for feature in exact_features}

        def bin_partition(partition: FeatureMatrix, first_row: int) -> tuple[BinnedMatrix, int]:
            for feature, parts in exact_parts.items():
                parts.append(partition.get_column(feature).copy())
            bins = build_binned_matrix(partition, bin_mapper, n_threads)
            is_densified = isinstance(partition, SparseFeatureMatrix) and not isinstance(
                bins, SparseBinnedMatrix
            )
            if first_row == 0 and is_densified:  # the first batch sets the storage format of all
                check_densified_size(self.n_rows * partition.n_features)
            return bins, partition.n_rows

        bins = concatenate_rows(self._iter_results(bin_partition), self.n_rows)
        return bins, {feature: np.concatenate(parts) for feature, parts in exact_parts.items()}
