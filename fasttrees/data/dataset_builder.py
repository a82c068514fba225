"""The one path from a `DataSource` to the contents of a `Dataset`.

`Dataset(X)`, `Dataset.from_batches`, `Dataset.from_parquet` and `fit(X)` all call
`build_dataset_contents`, so equal rows give equal bins whatever their source.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fasttrees.data.binning.bin_mapper import find_high_cardinality_features
from fasttrees.data.binning.binned_matrix import (
    BinnedMatrix,
    build_binned_matrix,
    check_densified_size,
    find_columns_with_missing,
    requires_dense_bins,
)
from fasttrees.data.binning.fit_bin_mapper import fit_bin_mapper
from fasttrees.data.feature_matrix import Array, FeatureMatrix, SparseFeatureMatrix
from fasttrees.data.input.frame import ColumnName, Frame, get_column_names
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.input.targets import find_nonzero_weight_rows
from fasttrees.data.schema.feature_selection import (
    CategoricalFeatures,
    resolve_categorical_features,
    resolve_feature_indices,
)
from fasttrees.data.schema.schema import Schema
from fasttrees.data.sources import DataSource, ExternalMatrix, FrameSource
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.utils.limits import MAX_DENSIFIED_ENTRIES
from fasttrees.utils.typing import Float64Array

ExactColumns: TypeAlias = ColumnName | Iterable[ColumnName]


@dataclass(frozen=True, kw_only=True)
class DatasetParams:
    """Validated parameters of `build_dataset_contents`."""

    categorical_features: CategoricalFeatures
    max_bins: int
    handle_unknown: str  # applies only with `schema`
    n_threads: int
    owner_name: str = "the Dataset"  # in error messages
    schema: Schema | None = None  # inferred if None
    bin_mapper: BinMapper | None = None  # fitted if None
    exact_columns: ExactColumns = ()
    reference_exact_features: tuple[int, ...] = ()
    drop_zero_weight_rows: bool = False
    requires_dense_bins: bool = False  # whether the trainer cannot use sparse storage
    # Returns a larger max_bins with which to refit the BinMapper, or None.
    refine_max_bins: Callable[[Schema, BinMapper], int | None] | None = None


class DatasetContents(NamedTuple):
    """The attributes of a `Dataset` that derive from `X`."""

    schema: Schema
    bin_mapper: BinMapper
    max_bins: int
    n_rows: int
    bins: BinnedMatrix
    exact_values: dict[int, Array]


def _resolve_exact_features(schema: Schema, params: DatasetParams) -> list[int]:
    """Return the indices of the features whose unbinned values are stored."""
    columns = params.exact_columns
    entries = [columns] if isinstance(columns, str | int) else columns
    features = resolve_feature_indices(entries, schema.names, "exact_columns")
    features += find_high_cardinality_features(schema)
    # Calendar features, such as the weekday, cannot be derived from bins.
    features += [index for index, kind in enumerate(schema.kinds) if kind is FeatureKind.DATETIME]
    return sorted({*features, *params.reference_exact_features})


def _check_sparse_size(frame: Frame, n_rows: int, params: DatasetParams) -> None:
    """Raise before any work if `frame` is sparse, needs dense bins, and is too large for them."""
    matrix = frame.numeric_matrix
    n_entries = n_rows * frame.n_columns
    if not isinstance(matrix, SparseFeatureMatrix) or n_entries <= MAX_DENSIFIED_ENTRIES:
        return
    names = get_column_names(None, frame.n_columns)
    if params.schema is None:
        has_categories = bool(resolve_categorical_features(params.categorical_features, names))
    else:
        has_categories = FeatureKind.CATEGORY in params.schema.kinds
    if params.requires_dense_bins or has_categories or requires_dense_bins(matrix, params.max_bins):
        check_densified_size(n_entries)


def _bin_rows(
    matrix: FeatureMatrix | ExternalMatrix,
    bin_mapper: BinMapper,
    exact_features: list[int],
    n_threads: int,
) -> tuple[BinnedMatrix, dict[int, Array]]:
    if not isinstance(matrix, FeatureMatrix):
        return matrix.bin_rows(bin_mapper, exact_features, n_threads)
    bins = build_binned_matrix(matrix, bin_mapper, n_threads)
    return bins, {feature: matrix.get_column(feature).copy() for feature in exact_features}


def _find_features_with_missing(
    bins: BinnedMatrix, n_rows: int, bin_mapper: BinMapper
) -> frozenset[int]:
    has_missing = find_columns_with_missing(bins, n_rows).view(bool)
    return frozenset(bin_mapper.columns["feature"][has_missing].tolist())


def build_dataset_contents(
    source: DataSource, weights: Float64Array | None, params: DatasetParams
) -> tuple[DatasetContents, FeatureMatrix | ExternalMatrix]:
    """Infer the schema, fit the bin mapper and bin the rows. Also return the encoded rows.

    Rows with zero weight affect neither the schema nor the bin mapper.
    """
    weighted_rows = find_nonzero_weight_rows(weights)
    stored_rows = weighted_rows if params.drop_zero_weight_rows else None
    if isinstance(source, FrameSource):
        n_rows = source.frame.n_rows if stored_rows is None else len(stored_rows)
        _check_sparse_size(source.frame, n_rows, params)

    schema = params.schema
    if schema is None:
        schema = source.infer_schema(params.categorical_features, weighted_rows)
    exact_features = _resolve_exact_features(schema, params)
    # An inferred schema lacks the categories that occur only in rows with zero weight.
    allow_unknown = params.schema is None or params.handle_unknown == "missing"
    encode_rows = functools.partial(source.encode_rows, schema, allow_unknown, params.owner_name)

    max_bins = params.max_bins
    bin_mapper = params.bin_mapper
    if bin_mapper is None:
        matrix = encode_rows(weighted_rows)
        bin_mapper = fit_bin_mapper(matrix, schema, max_bins, params.n_threads)
        refined_max_bins = params.refine_max_bins and params.refine_max_bins(schema, bin_mapper)
        if refined_max_bins:
            max_bins = refined_max_bins
            bin_mapper = fit_bin_mapper(matrix, schema, max_bins, params.n_threads)
        if stored_rows is not weighted_rows:
            matrix = encode_rows(stored_rows)
    else:
        matrix = encode_rows(stored_rows)

    bins, exact_values = _bin_rows(matrix, bin_mapper, exact_features, params.n_threads)
    # A reused schema also describes earlier rows, whose missing values may not have been recorded.
    previous = frozenset[int]() if params.schema is None else schema.features_with_missing
    if previous is not None:
        current = _find_features_with_missing(bins, matrix.n_rows, bin_mapper)
        schema = replace(schema, features_with_missing=previous | current)
    contents = DatasetContents(
        schema=schema,
        bin_mapper=bin_mapper,
        max_bins=max_bins,
        n_rows=matrix.n_rows,
        bins=bins,
        exact_values=exact_values,
    )
    return contents, matrix
