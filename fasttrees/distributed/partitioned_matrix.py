"""A Dask collection as a `DataSource` whose partitions stay on the workers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from fasttrees.data.binning.bin_mapper import map_to_dense_bins
from fasttrees.data.binning.binned_matrix import LazyBinnedMatrix, concatenate_lazy_rows
from fasttrees.data.feature_matrix import (
    Array,
    ColumnarFeatureMatrix,
    FeatureMatrix,
    Result,
    SparseFeatureMatrix,
)
from fasttrees.data.input.frame import ColumnName, get_column_names, open_frame
from fasttrees.data.schema.encoding import encode_frame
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
from fasttrees.distributed.client import submit_value
from fasttrees.exceptions import PartitionChangedError
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.binning.strided_input import ArrayDescriptor
from fasttrees.utils.limits import MAX_ROWS, check_limit
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.typing import Float64Array, Int64Array

if TYPE_CHECKING:
    from distributed import Client, Future


class _FingerprintedPartition(NamedTuple):
    partition: Any
    fingerprint: str  # a hash of the rows and their order


def fingerprint_partition(partition: Any) -> _FingerprintedPartition:
    return _FingerprintedPartition(partition, import_optional("dask.base").tokenize(partition))


def _describe_partition(item: _FingerprintedPartition) -> tuple[tuple[int, ...], str]:
    return item.partition.shape, item.fingerprint


def _verify_partition(item: _FingerprintedPartition, expected_fingerprint: str) -> Any:
    """Return the partition, unless Dask has recomputed it with other rows or in another order."""
    if item.fingerprint != expected_fingerprint:
        raise PartitionChangedError
    return item.partition


def _call_function(function: Callable[..., Result], *args: object) -> Result:
    return function(*args)


class _RemotePartitions:
    """Futures of the nonempty row partitions of a table."""

    def __init__(self, futures: list["Future[Any]"], row_counts: list[int]) -> None:
        self.n_rows = sum(row_counts)
        self._futures = list(itertools.compress(futures, row_counts))
        self._row_counts = [count for count in row_counts if count]
        self._row_offsets = np.cumsum([0, *self._row_counts])

    @property
    def client(self) -> "Client":
        """The client of the futures. It is not stored, because it cannot be pickled."""
        return self._futures[0].client

    def _submit_tasks(self, function: Callable[..., object], *args: Sequence[object]) -> Any:
        """Submit `function(partitions[i], args[0][i], ...)` for each i, and return the futures."""
        functions = [submit_value(self.client, function)] * len(self._futures)
        return self.client.map(_call_function, functions, self._futures, *args, pure=False)

    def _run_tasks(self, function: Callable[..., Result], *args: Sequence[object]) -> list[Result]:
        futures = self._submit_tasks(function, *args)
        return self.client.gather(futures)  # type: ignore[no-untyped-call]

    def _split_rows(self, rows: Int64Array) -> list[Int64Array]:
        """Convert increasing global row indices to the local indices of each partition."""
        parts = np.split(rows, rows.searchsorted(self._row_offsets[1:-1]))
        return [part - offset for part, offset in zip(parts, self._row_offsets[:-1], strict=True)]


class DaskSource(_RemotePartitions):
    """A `DataSource` for a Dask DataFrame or Array.

    `futures` hold the results of `fingerprint_partition`. `name` is the table's parameter name.
    """

    def __init__(self, client: "Client", futures: list["Future[Any]"], name: str) -> None:
        descriptions = client.map(_describe_partition, futures, pure=False)
        shapes, fingerprints = zip(*client.gather(descriptions), strict=True)  # type: ignore[no-untyped-call]
        if len(shapes[0]) != 2:
            raise ValueError(f"{name} must be 2-dimensional, but has {len(shapes[0])} dimensions.")
        verified = client.map(_verify_partition, futures, fingerprints, pure=False)
        super().__init__(verified, [shape[0] for shape in shapes])
        if not self.n_rows:
            raise ValueError(f"{name} has 0 sample(s), while a minimum of 1 is required.")
        check_limit(self.n_rows, MAX_ROWS, "rows")

    def __dask_graph__(self) -> dict[Any, "Future[Any]"]:
        """Return the partitions by key. This makes `is_dask_collection` true for the source."""
        return {future.key: future for future in self._futures}

    def _submit_rows(self, rows: Int64Array | None) -> list["Future[Any] | None"]:
        if rows is None:
            return [None] * len(self._futures)
        return [submit_value(self.client, local_rows) for local_rows in self._split_rows(rows)]

    def infer_schema(
        self, categorical_features: CategoricalFeatures, rows: Int64Array | None
    ) -> Schema:
        def scan_partition(
            partition: object, local_rows: Int64Array | None
        ) -> tuple[list[ColumnName] | None, int, FrameStats]:
            frame = open_frame(partition)
            names = get_column_names(frame.names, frame.n_columns)
            categorical_indices = resolve_categorical_features(categorical_features, names)
            stats, _ = scan_columns(frame, categorical_indices, local_rows)
            return frame.names, frame.n_columns, stats

        results = self._run_tasks(scan_partition, self._submit_rows(rows))
        names, n_columns, total_stats = results[0]
        for _, _, partition_stats in results[1:]:
            merge_frame_stats(total_stats, partition_stats)
        return build_schema(total_stats, names, n_columns)

    def encode_rows(
        self, schema: Schema, allow_unknown: bool, owner_name: str, rows: Int64Array | None
    ) -> "PartitionedFeatureMatrix":
        def encode_partition(partition: object, local_rows: Int64Array | None) -> FeatureMatrix:
            matrix = encode_frame(schema, open_frame(partition), allow_unknown, owner_name)
            if local_rows is None or not len(local_rows):  # a partition without rows is discarded
                return matrix
            return matrix.take_rows(local_rows)

        futures = self._submit_tasks(encode_partition, self._submit_rows(rows))
        row_counts = self._row_counts if rows is None else list(map(len, self._split_rows(rows)))
        return PartitionedFeatureMatrix(futures, row_counts, len(schema))


class PartitionedFeatureMatrix(_RemotePartitions):
    """An `ExternalMatrix` on Dask workers.

    It also has the read methods of a `FeatureMatrix`, which fetch only the requested values.
    """

    def __init__(
        self, futures: list["Future[Any]"], row_counts: list[int], n_features: int
    ) -> None:
        super().__init__(futures, row_counts)
        self.n_features = n_features

    def map_partitions(self, function: Callable[[FeatureMatrix, int], Result]) -> list[Result]:
        return self._run_tasks(function, self._row_offsets[:-1].tolist())

    def get_column(self, feature: int) -> Array:
        return np.concatenate(self._run_tasks(lambda partition: partition.get_column(feature)))

    def take_rows(self, rows: Int64Array) -> FeatureMatrix:
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        local_rows = self._split_rows(unique_rows)

        def take_local_rows(partition: FeatureMatrix, index: int) -> FeatureMatrix | None:
            return partition.take_rows(local_rows[index]) if len(local_rows[index]) else None

        results = self._run_tasks(take_local_rows, list(range(len(local_rows))))
        parts = [part for part in results if part is not None]
        matrices = [part.matrix for part in parts if isinstance(part, SparseFeatureMatrix)]
        if len(matrices) == len(parts):
            return SparseFeatureMatrix(sparse.vstack(matrices)).take_rows(inverse)
        columns = [
            np.concatenate([part.get_column(feature) for part in parts])[inverse]
            for feature in range(self.n_features)
        ]
        return ColumnarFeatureMatrix(columns)

    @functools.cached_property
    def _local_matrix(self) -> FeatureMatrix:
        return self.take_rows(np.arange(self.n_rows))

    def get_descriptor(self) -> ArrayDescriptor:
        return self._local_matrix.get_descriptor()

    def to_float64(self) -> Float64Array:
        return self._local_matrix.to_float64()

    def bin_rows(
        self, bin_mapper: BinMapper, exact_features: list[int], n_threads: int
    ) -> tuple[LazyBinnedMatrix, dict[int, Array]]:
        """Return the bins as a Dask array. Each task uses one thread, whatever `n_threads` is."""
        dask_array = import_optional("dask.array")
        futures = self._submit_tasks(
            lambda partition: map_to_dense_bins(partition, bin_mapper, 1)[:, : partition.n_rows]
        )
        parts = [
            dask_array.from_delayed(future, (len(bin_mapper.columns), row_count), np.uint8)
            for future, row_count in zip(futures, self._row_counts, strict=True)
        ]
        exact_values = {feature: self.get_column(feature) for feature in exact_features}
        return concatenate_lazy_rows(parts), exact_values
