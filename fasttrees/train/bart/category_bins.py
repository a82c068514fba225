"""Add bins for the small categories that the shared `BinMapper` pools.

Boosting would overfit with splits on such categories. BART's prior shrinks their effects instead.
"""

import itertools

import numpy as np

from fasttrees.data.binning.bin_mapper import (
    FeatureBinSpec,
    allocate_bins,
    build_bin_mapper,
    find_high_cardinality_features,
    map_to_dense_bins,
)
from fasttrees.data.binning.binned_matrix import to_dense_bins
from fasttrees.data.feature_matrix import Array, ColumnarFeatureMatrix
from fasttrees.kernels.binning.layout import CATEGORIES_PER_COLUMN, BinMapper
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import UInt8Array

# The effect of a category with one row cannot be distinguished from noise.
MIN_ROWS_PER_CATEGORY = 2
# A split separates the categories of one column only, and a draw has a few hundred splits.
MAX_CATEGORIES = 64 * CATEGORIES_PER_COLUMN


def _count_binned_categories(codes: Array) -> int:
    """Return how many categories need a bin. Codes are in order of decreasing frequency."""
    row_counts = np.bincount(codes[codes < MAX_CATEGORIES].astype(np.int64))
    return int(np.flatnonzero(row_counts >= MIN_ROWS_PER_CATEGORY).max(initial=-1)) + 1


def bin_small_categories(data: TrainingData) -> tuple[BinMapper, UInt8Array]:
    """Return a bin mapper that extends `data.bin_mapper`, and the dense bins of `data` under it.

    A category that already has a bin keeps its bin index and its column offset in the feature.
    """
    old_mapper = data.bin_mapper
    old_bins = to_dense_bins(data.bins)
    features = []
    specs: list[FeatureBinSpec] = []
    for feature in find_high_cardinality_features(data.schema):
        n_categories = _count_binned_categories(data.exact_values[feature])
        last_column = old_mapper.columns[old_mapper.first_column[feature + 1] - 1]
        # n_bins includes the missing bin and the two pooled bins.
        if n_categories > last_column["first_category"] + last_column["n_bins"] - 3:
            features.append(feature)
            specs.append(n_categories)
    if not features:
        return old_mapper, old_bins

    new_mapper = build_bin_mapper(specs)
    codes = ColumnarFeatureMatrix([data.exact_values[feature] for feature in features])
    new_bins = map_to_dense_bins(codes, new_mapper, n_threads=1)
    new_mapper.columns["feature"] = np.take(features, new_mapper.columns["feature"])

    is_kept = ~np.isin(old_mapper.columns["feature"], features)
    columns = np.concatenate([old_mapper.columns[is_kept], new_mapper.columns])
    search_tables = np.concatenate([old_mapper.search_tables[is_kept], new_mapper.search_tables])
    column_bins = [*itertools.compress(old_bins, is_kept), *new_bins]
    order = np.argsort(columns["feature"], kind="stable")
    first_column = np.searchsorted(columns["feature"][order], np.arange(len(data.schema) + 1))
    bins = allocate_bins(len(order), len(data.y))
    np.stack([column_bins[index] for index in order], out=bins)
    return BinMapper(columns[order], search_tables[order], first_column), bins
