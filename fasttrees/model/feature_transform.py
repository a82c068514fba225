"""Values that a model computes from the features: derived inputs, offset and exposure."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from fasttrees.data.feature_matrix import Array, ArrayFeatureMatrix, FeatureMatrix, replace_columns
from fasttrees.data.schema.schema import Schema
from fasttrees.model.derived_inputs import ColumnSource, DerivedInput, PackedLookups
from fasttrees.model.predictor import ROW_TRAVERSAL_THRESHOLD
from fasttrees.model.tree_arrays import LEAF
from fasttrees.utils.limits import MAX_MAGNITUDE
from fasttrees.utils.typing import Float64Array, Int64Array


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """The offset columns and derived inputs of a boosted model.

    The trees' inputs are the schema's features, followed by `derived_inputs`. Gains and SHAP values
    are attributed to sources, which are the schema's features followed by `feature_pairs`.
    """

    exposure: int | None = None  # the feature whose logarithm is added to every raw prediction
    offset: int | None = None  # the feature that is added to every raw prediction
    derived_inputs: tuple[DerivedInput, ...] = ()

    def __reduce__(self) -> tuple[type["FeatureTransform"], tuple[object, ...]]:
        """Pickle the fields only, without the cached lookups."""
        return FeatureTransform, (self.exposure, self.offset, self.derived_inputs)

    @property
    def offset_features(self) -> list[int]:
        """The indices of the exposure and offset features that are set."""
        return [feature for feature in (self.exposure, self.offset) if feature is not None]

    @functools.cached_property
    def feature_pairs(self) -> list[tuple[int, ...]]:
        """The distinct unordered pairs of features that derived inputs read."""
        sources = {tuple(sorted(derived.features)) for derived in self.derived_inputs}
        return sorted(features for features in sources if len(features) == 2)

    def add_input(self, derived: DerivedInput) -> tuple["FeatureTransform", int]:
        """Return a transform that includes `derived`, and its index in `derived_inputs`.

        An equal input is reused.
        """
        if derived in self.derived_inputs:
            return self, self.derived_inputs.index(derived)
        extended = dataclasses.replace(self, derived_inputs=(*self.derived_inputs, derived))
        return extended, len(self.derived_inputs)

    def map_inputs_to_sources(self, n_features: int) -> Int64Array:
        """Return the source index of each input. An extra last entry maps LEAF (-1) to itself."""
        pair_sources = {pair: index for index, pair in enumerate(self.feature_pairs, n_features)}
        derived_sources = [
            pair_sources.get(tuple(sorted(derived.features)), derived.features[0])
            for derived in self.derived_inputs
        ]
        return np.array([*range(n_features), *derived_sources, LEAF])

    def distribute_to_features(self, values: Float64Array, axis: int = 0) -> Float64Array:
        """Convert `axis` of `values` from sources to features, by halving each pair's values."""
        if not self.feature_pairs:
            return values
        by_source = np.moveaxis(values, axis, 0)
        n_features = len(by_source) - len(self.feature_pairs)
        by_feature = by_source[:n_features].copy(order="K")
        for pair, pair_values in zip(self.feature_pairs, by_source[n_features:], strict=True):
            by_feature[list(pair)] += pair_values / 2
        return np.moveaxis(by_feature, 0, axis)

    @functools.cached_property
    def _packed_lookups(self) -> PackedLookups:
        lookups = [derived.build_lookup() for derived in self.derived_inputs]
        return PackedLookups(lookups, [derived.features for derived in self.derived_inputs])

    def append_encoded_columns(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return `matrix` with one additional column per derived input."""
        if not self.derived_inputs:
            return matrix
        n_features = matrix.n_features
        if matrix.n_rows > ROW_TRAVERSAL_THRESHOLD:
            columns = [derived.compute(matrix) for derived in self.derived_inputs]
            return replace_columns(matrix, dict(enumerate(columns, n_features)))
        # The latency of a small batch is call overhead, so one kernel call computes all inputs.
        inputs = np.empty((n_features + len(self.derived_inputs), matrix.n_rows))
        inputs[:n_features] = matrix.to_float64().T
        self._packed_lookups.fill_values(inputs, inputs[n_features:])
        return ArrayFeatureMatrix(inputs.T)

    def compute_offset_terms(self, matrix: ColumnSource, schema: Schema) -> dict[int, Float64Array]:
        """Return each row's offset and log(exposure), by feature. An exposure of 0 gives -inf."""
        terms: dict[int, Float64Array] = {}
        if self.offset is not None:
            description = f"offset {schema[self.offset].name!r}"
            terms[self.offset] = _validate_finite(matrix.get_column(self.offset), description)
        if self.exposure is not None:
            description = f"exposure {schema[self.exposure].name!r}"
            exposures = _validate_finite(matrix.get_column(self.exposure), description)
            if exposures.min() < 0:
                raise ValueError(
                    f"The {description} contains the negative value {exposures.min()}. "
                    "Exposures must be >= 0."
                )
            with np.errstate(divide="ignore"):
                terms[self.exposure] = terms.get(self.exposure, 0.0) + np.log(exposures)
        return terms

    def compute_offsets(self, matrix: ColumnSource, schema: Schema) -> Float64Array | None:
        """Return offset + log(exposure) for each row, or None if neither feature is set."""
        if self.exposure is None and self.offset is None:
            return None
        return functools.reduce(np.add, self.compute_offset_terms(matrix, schema).values())


def _validate_finite(column: Array, description: str) -> Float64Array:
    values = column.astype(np.float64)
    if not np.abs(values).max() <= MAX_MAGNITUDE:  # also true for NaN
        raise ValueError(
            f"The {description} contains NaN, a null, infinity or a magnitude above "
            f"{MAX_MAGNITUDE:g}. Impute those values or drop the rows."
        )
    return values
