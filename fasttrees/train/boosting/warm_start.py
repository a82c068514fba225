"""The raw predictions of a fitted model for training data, from which boosting continues."""

from collections.abc import Sequence

import numpy as np

from fasttrees.data.feature_matrix import FeatureMatrix, replace_columns
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.boosting.training_columns import DerivedColumn
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array


def predict_raw(
    model: Ensemble, data: TrainingData, input_overrides: dict[int, Float64Array], n_threads: int
) -> Float64Array:
    """Return the raw predictions of `model` for `data`, including its offsets.

    `input_overrides` maps a model input index to values that replace the model's own.
    """
    all_offsets = data.offsets  # predict_partition may be pickled, so it must not capture `data`

    def predict_partition(matrix: FeatureMatrix, first_row: int) -> Float64Array:
        rows = slice(first_row, first_row + matrix.n_rows)
        inputs = model._feature_transform.append_encoded_columns(matrix)
        overrides = {index: values[rows] for index, values in input_overrides.items()}
        offsets = None if all_offsets is None else all_offsets[rows]
        return model._sum_trees(replace_columns(inputs, overrides), offsets, n_threads)

    return np.concatenate(data.to_feature_matrix().map_partitions(predict_partition))


def predict_training_raw(
    model: Ensemble, data: TrainingData, derived_columns: Sequence[DerivedColumn], n_threads: int
) -> Float64Array:
    """Return the raw predictions that `model` had for `data` during training.

    Training rows see cross-fitted encodings. If one of `derived_columns` reproduces an input of
    `model`, `data` holds the same rows, and the cross-fitted values are used again.
    """
    model_inputs = model._feature_transform.derived_inputs
    cross_fitted = {
        len(data.schema) + model_inputs.index(column.derived): column.row_values
        for column in derived_columns
        if column.derived in model_inputs
    }
    return predict_raw(model, data, cross_fitted, n_threads)
