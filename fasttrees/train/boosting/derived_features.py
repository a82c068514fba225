"""The derived features of one set of training rows: encodings, pairs and calendar fields."""

import functools

import numpy as np

from fasttrees.data.input.scalars import FeatureKind
from fasttrees.model.derived_inputs import SECONDS_PER_DAY, CalendarField
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.pilot import predict_with_pilot
from fasttrees.train.boosting.target_encoding import (
    TargetEncoder,
    compute_signals,
    find_categorical_features,
    find_encoded_features,
)
from fasttrees.train.boosting.training_columns import (
    DerivedColumn,
    TrainingColumns,
    build_training_columns,
)
from fasttrees.train.training_data import TrainingData

# A field whose cycle does not repeat in the training rows only duplicates the datetime itself.
CALENDAR_CYCLE_DAYS = {"hour": 1, "weekday": 7, "day": 31, "day_of_year": 366}
MIN_CYCLES = 1.25


class DerivedFeatures:
    """Computes each kind of derived feature on first use, so that several fits can share them."""

    def __init__(self, data: TrainingData, loss: Loss, params: BoostingParams) -> None:
        self.data = data
        self.loss = loss
        self._params = params

    @functools.cached_property
    def calendar_columns(self) -> list[DerivedColumn]:
        data = self.data
        signs = self._params.monotonic_signs
        columns = []
        for feature, feature_info in enumerate(data.schema):
            is_monotonic = signs is not None and signs[feature] != 0
            is_offset = feature in self._params.feature_transform.offset_features
            if feature_info.kind is not FeatureKind.DATETIME or is_monotonic or is_offset:
                continue
            rows = data.get_training_rows()
            seconds = data.get_column(feature)[rows]
            rows = rows[np.isfinite(seconds)]
            span_days = np.ptp(seconds[np.isfinite(seconds)]) / SECONDS_PER_DAY if len(rows) else 0
            for field, cycle_days in CALENDAR_CYCLE_DAYS.items():
                if span_days >= MIN_CYCLES * cycle_days:
                    derived = CalendarField(feature, field)
                    values = derived.compute(data)
                    if np.ptp(values[rows]) > 0:
                        columns.append(DerivedColumn(derived, values))
        return columns

    @functools.cached_property
    def _encoder(self) -> TargetEncoder:
        data = self.data
        calendar = [column.derived for column in self.calendar_columns]
        encoded_features = find_encoded_features(data.schema)
        raw = predict_with_pilot(data, self.loss, self._params, calendar, encoded_features)
        signals = compute_signals(data, self.loss, raw, self._params.seed)
        return TargetEncoder(data, signals, self._params.seed)

    @functools.cached_property
    def _encoded_columns(self) -> list[DerivedColumn]:
        return self._encoder.encode_features(is_ordered=False)

    @functools.cached_property
    def _ordered_columns(self) -> list[DerivedColumn]:
        return self._encoder.encode_features(is_ordered=True)

    def _may_interact(self, first: int, second: int) -> bool:
        interactions = self._params.interactions
        if interactions is None:
            return True
        # The kernel would count a pair as one feature of a path.
        is_counted = interactions.max_path_features > 0
        return not is_counted and bool(interactions.groups[:, [first, second]].all(axis=1).any())

    @functools.cached_property
    def pair_columns(self) -> list[DerivedColumn]:
        """The encodings of category pairs, and the counts of categories and pairs."""
        schema = self.data.schema
        if len(find_categorical_features(schema, 2)) < 2 and not find_encoded_features(schema):
            return []
        return self._encoder.encode_counts() + self._encoder.encode_pairs(self._may_interact)

    def _uses_encodings(self, params: BoostingParams) -> bool:
        return params.use_target_encoding and bool(find_encoded_features(self.data.schema))

    def select_columns(self, params: BoostingParams) -> list[DerivedColumn]:
        """Return the kinds of derived feature that `params` enables."""
        columns = []
        if self._uses_encodings(params):
            columns += self._ordered_columns if params.use_category_pairs else self._encoded_columns
        if params.use_calendar_features:
            columns += self.calendar_columns
        if params.use_category_pairs:
            columns += self.pair_columns
        return columns

    def build_training_columns(self, params: BoostingParams) -> TrainingColumns:
        design_effects = dict.fromkeys(find_encoded_features(self.data.schema), 1.0)
        if design_effects and self.data.groups is not None:
            design_effects = self._encoder.design_effects
        columns = self.select_columns(params)
        return build_training_columns(self.data, params.feature_transform, columns, design_effects)
