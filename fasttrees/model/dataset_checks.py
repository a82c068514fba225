"""Checks that a model can predict from the bins of a Dataset."""

import numpy as np

from fasttrees.data.binning.bin_mapper import get_bin_upper_bounds
from fasttrees.data.dataset import Dataset
from fasttrees.data.input.frame import add_column_context
from fasttrees.data.schema.schema import Schema
from fasttrees.model.tree_arrays import TreeArrays


def check_dataset_bins(dataset: Dataset, schema: Schema, trees: TreeArrays) -> None:
    """Raise a ValueError unless the bins of `dataset` determine the outcome of every split."""
    if dataset.schema != schema or not _has_bins_for_splits(dataset, trees, len(schema)):
        raise ValueError(
            "The Dataset's features or bin thresholds differ from those of the model's training "
            "data. Pass the unbinned data, or build the Dataset with reference= set to the "
            "training Dataset."
        )
    for feature, dataset_feature in zip(schema, dataset.schema, strict=True):
        if dataset_feature.has_time_zone is not None:
            with add_column_context(feature.name):
                feature._check_time_zone(dataset_feature.has_time_zone)


def _has_bins_for_splits(dataset: Dataset, trees: TreeArrays, n_features: int) -> bool:
    """Return whether each threshold, and each category that goes left, ends a bin."""
    features = np.concatenate([trees.feature, np.repeat(trees.feature, trees.n_levels)])
    thresholds = np.concatenate([trees.threshold, trees.levels + 0.5])
    # This excludes leaves (NaN), splits on missingness alone (inf) and derived inputs.
    needs_bin = (thresholds < np.inf) & (features < n_features)
    needs_bin &= ~np.isin(features, list(dataset.exact_values))
    features = features[needs_bin]
    thresholds = thresholds[needs_bin]
    upper_bounds = get_bin_upper_bounds(dataset.bin_mapper)
    first_column = dataset.bin_mapper.first_column
    for feature in np.unique(features):
        feature_bounds = upper_bounds[first_column[feature] : first_column[feature + 1]]
        if not np.isin(thresholds[features == feature], feature_bounds).all():
            return False
    return True
