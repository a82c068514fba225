"""The binned columns of one boosting fit: the dataset's, plus those of derived features."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fasttrees.data.binning.bin_mapper import build_bin_mapper, map_to_dense_bins
from fasttrees.data.binning.binned_matrix import BinnedMatrix, select_columns
from fasttrees.data.binning.fit_bin_mapper import SUBSAMPLE_SIZE
from fasttrees.data.binning.thresholds import compute_bin_thresholds
from fasttrees.data.feature_matrix import ColumnarFeatureMatrix
from fasttrees.kernels.binning.layout import MAX_THRESHOLDS, BinMapper
from fasttrees.kernels.common.memory import copy_aligned
from fasttrees.model.derived_inputs import CalendarField, DerivedInput
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array, Int64Array

# More bins would separate the folds of one category, and so leak the targets of its rows.
MAX_ENCODING_BINS = 32


class DerivedColumn(NamedTuple):
    derived: DerivedInput
    row_values: Float64Array  # cross-fitted for training rows, and from `derived` for the others


class TrainingColumns(NamedTuple):
    """A source is a feature or a pair of features. Splits sample and constrain sources."""

    bins: BinnedMatrix
    bin_mapper: BinMapper  # its "features" are the sources that have a column
    source_features: Int64Array  # (n_sources, 2) schema indices; equal unless the source is a pair
    inputs: Int64Array  # (n_columns,) the model input that a split on each column reads
    design_effects: Float64Array  # (n_columns,) see `FeatureConstraints`
    feature_transform: FeatureTransform


def _fit_thresholds(column: DerivedColumn, rows: Int64Array) -> Float64Array:
    values = column.row_values[rows[:: 1 + len(rows) // SUBSAMPLE_SIZE]]
    value_counts = np.unique(values[values == values], return_counts=True)
    is_calendar = isinstance(column.derived, CalendarField)
    max_bins = MAX_THRESHOLDS + 1 if is_calendar else MAX_ENCODING_BINS
    return compute_bin_thresholds([value_counts], max_bins)[0]


def build_training_columns(
    data: TrainingData,
    transform: FeatureTransform,
    derived_columns: Sequence[DerivedColumn] = (),
    design_effects: Mapping[int, float] | None = None,
    excluded_features: Sequence[int] = (),
) -> TrainingColumns:
    """Drop the columns of offsets and `excluded_features`, and add `derived_columns`.

    `transform` holds the exposure and offset, and the derived inputs of a continued model. The
    categorical gains of the features in `design_effects` are shrunk.
    """
    n_features = len(data.schema)
    feature_effects = np.zeros(n_features)
    for feature, design_effect in (design_effects or {}).items():
        feature_effects[feature] = design_effect
    column_features = data.bin_mapper.columns["feature"]
    excluded = [*excluded_features, *transform.offset_features]
    if not excluded and not derived_columns:
        return TrainingColumns(
            bins=data.bins,
            bin_mapper=data.bin_mapper,
            source_features=np.arange(n_features).repeat(2).reshape(-1, 2),
            inputs=column_features,
            design_effects=feature_effects[column_features],
            feature_transform=transform,
        )

    kept_columns = np.flatnonzero(~np.isin(column_features, excluded))
    inputs = column_features[kept_columns].tolist()
    column_sources = [(feature, feature) for feature in inputs]
    for column in derived_columns:
        transform, index = transform.add_input(column.derived)
        inputs.append(n_features + index)
        column_sources.append((column.derived.features[0], column.derived.features[-1]))
    if not inputs:  # the kernels require at least one column, so keep a constant one
        inputs = excluded[:1]
        column_sources = [(excluded[0], excluded[0])]
    rows = data.get_training_rows()
    thresholds = [_fit_thresholds(column, rows) for column in derived_columns]
    added_mapper = build_bin_mapper([*thresholds] or [np.zeros(0)])
    added_values = [column.row_values for column in derived_columns] or [np.zeros(len(data.y))]
    added_bins = map_to_dense_bins(ColumnarFeatureMatrix([*added_values]), added_mapper, 1)

    # The kernels require the columns of a source to be adjacent.
    source_features, source_indices = np.unique(column_sources, axis=0, return_inverse=True)
    source_indices = source_indices.ravel()
    order = np.argsort(source_indices, kind="stable")
    added_columns = data.bins.shape[0] + np.arange(len(inputs) - len(kept_columns))
    selected = np.append(kept_columns, added_columns)[order]

    columns = np.concatenate([data.bin_mapper.columns, added_mapper.columns])[selected]
    columns["feature"] = source_indices[order]
    search_tables = np.concatenate([data.bin_mapper.search_tables, added_mapper.search_tables])
    first_column = np.searchsorted(columns["feature"], np.arange(len(source_features) + 1))
    return TrainingColumns(
        bins=select_columns(data.bins, added_bins, selected),
        bin_mapper=BinMapper(columns, copy_aligned(search_tables[selected]), first_column),
        source_features=source_features,
        inputs=np.array(inputs, np.int64)[order],
        design_effects=feature_effects[source_features[columns["feature"], 0]],
        feature_transform=transform,
    )
