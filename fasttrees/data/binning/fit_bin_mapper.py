"""Fit a `BinMapper` to a feature matrix, in memory or in partitions, with identical results.

The first pass counts the unique values in a subsample of the rows. A second pass over all rows
adds the rare and extreme values that the subsample missed.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fasttrees.data.binning.bin_mapper import FeatureBinSpec, build_bin_mapper, build_search_tables
from fasttrees.data.binning.thresholds import ValueCounts, compute_bin_thresholds
from fasttrees.data.feature_matrix import (
    Array,
    DenseFeatureMatrix,
    FeatureMatrix,
    PartitionedMatrix,
    SparseFeatureMatrix,
    get_stored_values,
)
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.binning.layout import CATEGORIES_PER_COLUMN, MAX_THRESHOLDS, BinMapper
from fasttrees.kernels.binning.map_to_bins import flag_unsampled_values
from fasttrees.kernels.binning.thresholds import count_distinct_values
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK
from fasttrees.utils.parallel import open_parallel_map
from fasttrees.utils.typing import Float64Array, Int64Array

DEFAULT_MAX_BINS = MAX_THRESHOLDS + 1
SUBSAMPLE_SIZE = 2**16
# In a feature with more than CATEGORIES_PER_COLUMN categories, rarer categories share one bin.
MIN_ROWS_PER_BINNED_CATEGORY = 10
MAX_BINNED_CATEGORIES = 16 * CATEGORIES_PER_COLUMN
MAX_GROUP_ENTRIES = 2**20  # adjacent features share cache lines, so they are processed in groups
MIN_ROWS_FOR_THREADS = 10_000  # with fewer, NumPy calls are too short to gain from threads (GIL)


def resolve_max_bins(max_bins: int | str, auto_max_bins: int = DEFAULT_MAX_BINS) -> int:
    return auto_max_bins if isinstance(max_bins, str) else int(max_bins)


def _sample_rows(n_rows: int, max_bins: int) -> Int64Array | None:
    """Return one random row from each of SUBSAMPLE_SIZE equal ranges, or None to use all rows."""
    if n_rows <= SUBSAMPLE_SIZE or max_bins > DEFAULT_MAX_BINS:
        return None
    bounds = np.arange(SUBSAMPLE_SIZE + 1) * n_rows // SUBSAMPLE_SIZE
    # RandomState, unlike Generator, produces the same stream in every NumPy version.
    offsets = np.random.RandomState(0).random_sample(SUBSAMPLE_SIZE) * np.diff(bounds)
    return bounds[:-1] + offsets.astype(np.int64)


def _count_values(matrix: FeatureMatrix, rows: Int64Array | None) -> list[ValueCounts]:
    """Count each feature's unique values in `rows`. The results are views of two buffers."""
    sorted_columns = [column.copy() for column in matrix.extract_columns(rows)]
    for column in sorted_columns:
        column.sort(kind="stable" if column.itemsize == 1 else None)
    # One kernel call handles all features, because NumPy's call overhead dominates short columns.
    sorted_values = np.concatenate(sorted_columns, dtype=float)
    starts = np.cumsum([0, *map(len, sorted_columns)])
    stops = np.empty(len(sorted_columns), np.int64)
    unique_values = np.empty(starts[-1] + len(stops))
    counts = np.empty(len(unique_values), np.int64)
    n_rows = matrix.n_rows if rows is None else len(rows)
    count_distinct_values(sorted_values, starts, n_rows, unique_values, counts, stops)
    return [
        (unique_values[start:stop], counts[start:stop])
        for start, stop in itertools.pairwise([0, *stops.tolist()])
    ]


def _merge_value_counts(partition_counts: Sequence[ValueCounts]) -> ValueCounts:
    if len(partition_counts) == 1:
        return partition_counts[0]
    values, counts = map(np.concatenate, zip(*partition_counts, strict=True))
    unique_values, inverse = np.unique(values, return_inverse=True)
    return unique_values, np.bincount(inverse, counts).astype(np.int64)


def _select_unsampled_values(sampled_values: Float64Array, values: Array) -> Float64Array:
    """Return the unique `values` that are not in `sampled_values` and can affect the thresholds.

    With more than DEFAULT_MAX_BINS sampled values, those are only the ones outside their range.
    """
    values = values.astype(np.float64)
    if len(sampled_values) > DEFAULT_MAX_BINS:
        return np.unique(values[(values < sampled_values[0]) | (values > sampled_values[-1])])
    successors = np.append(sampled_values, np.nan)[sampled_values.searchsorted(values)]
    is_unsampled = ~np.isnan(values) & (values != successors)
    return np.unique(values[is_unsampled] + 0.0)  # adding 0.0 converts -0.0 to 0.0


def _flag_unsampled_chunks(matrix: DenseFeatureMatrix, sampled_values: list[Float64Array]) -> Array:
    """Return flags of shape (n_chunks, n_features) for the chunks that have unsampled values."""
    searched_values = []
    bounds = np.full((matrix.n_features, 2), np.nan)
    for feature, values in enumerate(sampled_values):
        if len(values) <= DEFAULT_MAX_BINS:
            searched_values.append(values)
        else:
            searched_values.append(values[:0])
            bounds[feature] = values[0], values[-1]
    search_tables = build_search_tables(searched_values)
    flags = np.zeros((-(-matrix.n_rows // ROWS_PER_CHUNK), matrix.n_features), np.bool_)
    flag_unsampled_values(
        matrix.get_descriptor(), search_tables, bounds, np.empty(ROWS_PER_CHUNK), flags
    )
    return flags


def _find_unsampled_values(
    matrix: FeatureMatrix, sampled_values: list[Float64Array]
) -> dict[int, Float64Array]:
    """Return the unsampled values of one partition, by feature index."""
    if isinstance(matrix, SparseFeatureMatrix):
        return {
            feature: _select_unsampled_values(values, get_stored_values(matrix, feature))
            for feature, values in enumerate(sampled_values)
        }
    flags = _flag_unsampled_chunks(matrix, sampled_values)
    unsampled_values = {}
    for feature in np.flatnonzero(flags.any(axis=0)).tolist():
        chunk_starts = np.flatnonzero(flags[:, feature]) * ROWS_PER_CHUNK
        rows = (chunk_starts[:, None] + np.arange(ROWS_PER_CHUNK)).ravel()
        values = matrix.get_column(feature)[np.minimum(rows, matrix.n_rows - 1)]
        unsampled_values[feature] = _select_unsampled_values(sampled_values[feature], values)
    return unsampled_values


def _add_unsampled_values(matrix: PartitionedMatrix, value_counts: list[ValueCounts]) -> None:
    """Run the second pass, and insert each unsampled value into `value_counts` with count 1."""
    # Beyond DEFAULT_MAX_BINS values only the range is used, so send no more to each partition.
    sampled_values = [
        np.append(values[:DEFAULT_MAX_BINS], values[-1])
        if len(values) > DEFAULT_MAX_BINS
        else values
        for values, _ in value_counts
    ]
    parts_by_feature = defaultdict(list)
    for partition_result in matrix.map_partitions(
        lambda partition, _: _find_unsampled_values(partition, sampled_values)
    ):
        for feature, values in partition_result.items():
            parts_by_feature[feature].append(values)
    for feature, parts in parts_by_feature.items():
        new_values = parts[0] if len(parts) == 1 else np.unique(np.concatenate(parts))
        values, counts = value_counts[feature]
        values = np.concatenate([values, new_values])
        counts = np.concatenate([counts, np.ones(len(new_values), np.int64)])
        order = values.argsort(kind="stable")
        value_counts[feature] = values[order], counts[order]


def _count_category_rows(codes: Array, n_categories: int) -> Int64Array:
    """Return the row count of each category that may get a bin; empty if all of them get one."""
    if n_categories <= CATEGORIES_PER_COLUMN:
        return np.zeros(0, np.int64)
    codes = codes[codes < MAX_BINNED_CATEGORIES].astype(np.int64)
    return np.bincount(codes, minlength=MAX_BINNED_CATEGORIES)


def _count_binned_categories(row_counts: Int64Array, n_categories: int) -> int:
    """Return how many categories get a bin. Codes are in order of decreasing frequency."""
    if n_categories <= CATEGORIES_PER_COLUMN:
        return n_categories
    return int(np.flatnonzero(row_counts >= MIN_ROWS_PER_BINNED_CATEGORY).max(initial=-1)) + 1


def _fit_bin_specs(
    matrix: PartitionedMatrix,
    cardinalities: dict[int, int],
    subsample: Int64Array | None,
    max_bins: int,
) -> list[FeatureBinSpec]:
    """Fit every feature of `matrix`. `cardinalities` has the size of each categorical feature."""
    n_rows = matrix.n_rows  # count_partition may be pickled, so it must not capture `matrix`

    def count_partition(
        partition: FeatureMatrix, first_row: int
    ) -> tuple[list[ValueCounts], list[Int64Array]]:
        rows = None
        if subsample is not None:
            start, stop = subsample.searchsorted([first_row, first_row + partition.n_rows])
            rows = subsample[start:stop] - first_row
        value_counts = _count_values(partition, rows)
        if partition.n_rows < n_rows:  # release the buffers before the next partition is read
            value_counts = [(values.copy(), counts.copy()) for values, counts in value_counts]
        category_counts = [
            _count_category_rows(partition.get_column(feature), n_categories)
            for feature, n_categories in cardinalities.items()
        ]
        return value_counts, category_counts

    partition_values, partition_categories = zip(
        *matrix.map_partitions(count_partition), strict=True
    )
    value_counts = list(map(_merge_value_counts, zip(*partition_values, strict=True)))
    if subsample is not None:
        _add_unsampled_values(matrix, value_counts)
    specs: list[FeatureBinSpec] = [*compute_bin_thresholds(value_counts, max_bins)]
    for feature, counts in zip(cardinalities, zip(*partition_categories, strict=True), strict=True):
        specs[feature] = _count_binned_categories(np.sum(counts, axis=0), cardinalities[feature])
    return specs


def _fit_bin_specs_in_threads(
    matrix: DenseFeatureMatrix,
    cardinalities: dict[int, int],
    subsample: Int64Array | None,
    max_bins: int,
    n_threads: int,
) -> list[FeatureBinSpec]:
    """Run `_fit_bin_specs` on groups of numeric features. Categorical ones need no sorting."""
    specs: dict[int, FeatureBinSpec] = {}
    for feature, n_categories in cardinalities.items():
        row_counts = _count_category_rows(matrix.get_column(feature), n_categories)
        specs[feature] = _count_binned_categories(row_counts, n_categories)

    if matrix.n_rows < MIN_ROWS_FOR_THREADS:
        n_threads = 1
    numeric = [feature for feature in range(matrix.n_features) if feature not in cardinalities]
    n_sampled_rows = matrix.n_rows if subsample is None else len(subsample)
    group_size = max(1, min(MAX_GROUP_ENTRIES // n_sampled_rows, -(-len(numeric) // n_threads)))
    groups = [numeric[start : start + group_size] for start in range(0, len(numeric), group_size)]

    def fit_group(features: list[int]) -> list[FeatureBinSpec]:
        return _fit_bin_specs(matrix.select_features(features), {}, subsample, max_bins)

    with open_parallel_map(n_threads) as parallel_map:
        numeric_specs = itertools.chain.from_iterable(parallel_map(fit_group, groups))
        specs.update(zip(numeric, numeric_specs, strict=True))
    return [specs[feature] for feature in range(matrix.n_features)]


def fit_bin_mapper(
    matrix: PartitionedMatrix, schema: Schema, max_bins: int, n_threads: int
) -> BinMapper:
    """Fit the bins of every feature. `n_threads` applies to dense in-memory matrices only."""
    subsample = _sample_rows(matrix.n_rows, max_bins)
    cardinalities = {
        index: len(feature.levels)
        for index, feature in enumerate(schema)
        if feature.kind is FeatureKind.CATEGORY
    }
    if isinstance(matrix, DenseFeatureMatrix):
        specs = _fit_bin_specs_in_threads(matrix, cardinalities, subsample, max_bins, n_threads)
    else:
        specs = _fit_bin_specs(matrix, cardinalities, subsample, max_bins)
    return build_bin_mapper(specs)
