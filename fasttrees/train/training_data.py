"""The input of every trainer: a `Dataset` with encoded targets, weights and a validation mask."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.data.binning.binned_matrix import BinnedMatrix, concatenate_rows, decode_feature_bins
from fasttrees.data.dataset import Dataset
from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.train.validation_split import (
    Fold,
    sample_validation_groups,
    sample_validation_rows,
    shuffle_within_strata,
)
from fasttrees.utils.typing import Float64Array, Int64Array

MIN_RELATIVE_WEIGHT = 2.0**-60  # relative to the largest, so that float32 products do not underflow


def find_next_power_of_two(magnitude: float) -> float:
    """Return the smallest power of two that is greater than a positive `magnitude`."""
    return math.ldexp(1.0, math.frexp(magnitude)[1])


def scale_weights(weights: Float64Array) -> tuple[Float64Array, float]:
    """Return `weights / scale`, clipped to [MIN_RELATIVE_WEIGHT, 1], and the power of two scale."""
    scale = find_next_power_of_two(weights.max())
    return np.maximum(weights / scale, MIN_RELATIVE_WEIGHT), scale


def _take_optional(values: Array | None, rows: Array) -> Array | None:
    return None if values is None else values[rows]


def _concatenate_optional(first: Array | None, second: Array | None) -> Array | None:
    return None if first is None or second is None else np.concatenate([first, second])


class Targets(NamedTuple):
    """The per-row inputs of a loss."""

    y: Array
    weights: Float64Array | None = None
    offsets: Float64Array | None = None

    def select_output(self, output: int) -> "Targets":
        """Return the targets of one output. A 1d `y` is shared by all outputs."""
        return self if self.y.ndim == 1 else self._replace(y=self.y[:, output])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingData:
    """The training and validation rows of one fit. Rows with zero weight are excluded."""

    dataset: Dataset  # only its features are used, not its y and sample_weight
    y: Array  # float targets or class indices
    weights: Float64Array | None  # positive, with class weights applied; None if all are 1
    feature_matrix: FeatureMatrix | None  # the unbinned features, if they are available
    input_rows: Int64Array | None  # the index in X of each row; None if no row was excluded
    validation_mask: NDArray[np.bool_] | None = None
    offsets: Float64Array | None = None
    init_raw_predictions: Float64Array | None = None  # (n_rows, n_outputs), for a warm start
    groups: Int64Array | None = None  # rows of one group are dependent, and are never separated

    @property
    def schema(self) -> Schema:
        return self.dataset.schema

    @property
    def bin_mapper(self) -> BinMapper:
        return self.dataset.bin_mapper

    @property
    def bins(self) -> BinnedMatrix:
        return self.dataset.bins

    @property
    def max_bins(self) -> int:
        return self.dataset.max_bins

    @property
    def exact_values(self) -> dict[int, Array]:
        return self.dataset.exact_values

    def _replace(self, **changes: Any) -> "TrainingData":
        """Return a copy with some fields replaced. `bins` replaces the storage of the dataset."""
        if "bins" in changes:
            bins = changes.pop("bins")
            changes["dataset"] = self.dataset._replace_rows(len(self.y), bins, self.exact_values)
        return dataclasses.replace(self, **changes)

    def to_feature_matrix(self, rows: Int64Array | None = None) -> FeatureMatrix:
        """Return the features of `rows` (None for all), decoded from the bins if necessary."""
        if self.feature_matrix is not None:
            return self.feature_matrix if rows is None else self.feature_matrix.take_rows(rows)
        dataset = self.dataset if rows is None else self.dataset._take_features(rows)
        return dataset.to_feature_matrix()

    def get_column(self, feature: int) -> Array:
        """Return one column of `to_feature_matrix()`."""
        if self.feature_matrix is not None:
            return self.feature_matrix.get_column(feature)
        if feature in self.exact_values:
            return self.exact_values[feature]
        return decode_feature_bins(self.bins, len(self.y), self.bin_mapper, feature)

    def get_training_rows(self) -> Int64Array:
        """Return the indices of the rows outside `validation_mask`."""
        if self.validation_mask is None:
            return np.arange(len(self.y))
        return np.flatnonzero(~self.validation_mask)

    def get_training_targets(self) -> Targets:
        """Return the targets of the rows outside `validation_mask`."""
        if self.validation_mask is None:
            return Targets(self.y, self.weights, self.offsets)
        is_training = ~self.validation_mask
        return Targets(
            y=self.y[is_training],
            weights=_take_optional(self.weights, is_training),
            offsets=_take_optional(self.offsets, is_training),
        )

    def select_fold(self, fold: Fold) -> "TrainingData":
        """Return the training rows of `fold`, followed by its test rows as validation rows."""
        rows = np.concatenate(fold)
        return self._replace(
            dataset=self.dataset._take_features(rows),
            y=self.y[rows],
            weights=_take_optional(self.weights, rows),
            feature_matrix=None,
            validation_mask=np.arange(len(rows)) >= len(fold[0]),
            offsets=_take_optional(self.offsets, rows),
            init_raw_predictions=_take_optional(self.init_raw_predictions, rows),
            groups=_take_optional(self.groups, rows),
        )

    def append_validation_data(self, validation: "TrainingData") -> "TrainingData":
        """Return these rows, followed by those of `validation` as validation rows."""
        parts = (self, validation)
        n_rows = len(self.y) + len(validation.y)
        bins = concatenate_rows([(part.bins, len(part.y)) for part in parts], n_rows)
        exact_values = {
            feature: np.append(values, validation.get_column(feature))
            for feature, values in self.exact_values.items()
        }
        weights = None
        if self.weights is not None or validation.weights is not None:
            weights = np.concatenate(
                [np.ones(len(part.y)) if part.weights is None else part.weights for part in parts]
            )
        groups = self.groups
        if groups is not None:
            groups = np.append(groups, np.full(len(validation.y), groups.max() + 1))
        return self._replace(
            dataset=self.dataset._replace_rows(n_rows, bins, exact_values),
            y=np.concatenate([self.y, validation.y]),
            weights=weights,
            feature_matrix=None,
            validation_mask=np.arange(n_rows) >= len(self.y),
            offsets=_concatenate_optional(self.offsets, validation.offsets),
            groups=groups,
            init_raw_predictions=_concatenate_optional(
                self.init_raw_predictions, validation.init_raw_predictions
            ),
        )

    def _get_strata(self, stratify: bool) -> Array:
        """Return the class indices of the first output if `stratify`, and otherwise zeros."""
        n_rows = len(self.y)
        return self.y.reshape(n_rows, -1)[:, 0] if stratify else np.zeros(n_rows, np.uint8)

    def shuffle_row_indices(self, stratify: bool, seed: int) -> Int64Array:
        """Return the row indices in random order, grouped by class if `stratify`."""
        return shuffle_within_strata(self._get_strata(stratify), seed)

    def split_validation_rows(self, fraction: float, stratify: bool, seed: int) -> "TrainingData":
        """Mark a random `fraction` of the rows for validation. The mask is None if it is empty."""
        mask = sample_validation_rows(self._get_strata(stratify), fraction, seed)
        return self._replace(validation_mask=mask if mask.any() else None)

    def split_validation_groups(
        self, groups: Int64Array, fraction: float, seed: int
    ) -> "TrainingData":
        """Mark random `groups` for validation, until they cover `fraction` of the rows."""
        return self._replace(validation_mask=sample_validation_groups(groups, fraction, seed))
