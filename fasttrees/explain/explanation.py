"""The result of a SHAP computation, and its conversion for plotting."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.explain.model_metadata import decode_values
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.typing import Float64Array

if TYPE_CHECKING:
    import shap

EPOCH_YEAR = 1970
SECONDS_PER_YEAR = 365.2425 * 86_400


@dataclass(frozen=True, eq=False)
class Explanation:
    """SHAP values. A row's `values` and its `base_values` sum to its raw prediction.

    Parameters
    ----------
    values : ndarray
        Shape (n_samples, n_features), or (n_samples, n_features, n_features) for interaction
        values. A model with multiple outputs adds a last axis of length n_outputs.
    base_values : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        The mean raw prediction, plus each row's offset and log exposure.
    data : ndarray of shape (n_samples, n_features)
        The input rows, with their original categories and datetimes.
    feature_names : list of str
        One name per feature.
    output_names : list of str
        One name per output.
    _schema, _encoded_rows, _offset_terms : object
        Private storage, which may change in any release.
    """

    values: Float64Array
    base_values: Float64Array
    data: Array
    feature_names: list[str]
    output_names: list[str]
    _schema: Schema = field(repr=False)
    _encoded_rows: Float64Array = field(repr=False)
    _offset_terms: dict[int, Float64Array] = field(repr=False)  # by feature; part of base_values

    def to_shap(self) -> "shap.Explanation":
        """Convert to the class that the plots of the `shap` package accept.

        Returns
        -------
        shap.Explanation
            Its `data` holds numbers: category codes (-1 if missing), and datetimes as fractional
            years. Its `display_data` holds the labels. An offset or a log exposure is moved from
            the base value to the value of its column.
        """
        values, base_values = self._attribute_offsets()
        numbers = self._encoded_rows.copy()
        labels = self.data.copy()
        for index, feature in enumerate(self._schema):
            if feature.levels:
                # shap labels an axis only if every label is a string with a finite position.
                numbers[:, index] = np.fmax(numbers[:, index], -1)
                labels[:, index] = [
                    "missing" if label is None else str(label) for label in labels[:, index]
                ]
            elif feature.kind is FeatureKind.DATETIME:
                numbers[:, index] = EPOCH_YEAR + numbers[:, index] / SECONDS_PER_YEAR
        return import_optional("shap").Explanation(
            values=values,
            base_values=base_values,
            data=numbers,
            display_data=None if self._schema.is_numeric else labels,
            feature_names=self.feature_names,
            output_names=self.output_names if base_values.ndim > 1 else None,
        )

    def _attribute_offsets(self) -> tuple[Float64Array, Float64Array]:
        """Return `values` and `base_values`, with each offset term moved to its feature's value.

        The term -inf of a zero exposure stays in the base value, so that the values are finite.
        """
        values = self.values.copy()
        base_values = self.base_values.copy()
        n_feature_axes = values.ndim - base_values.ndim  # 2 for interaction values
        for feature, terms in self._offset_terms.items():
            finite_terms = np.where(np.isfinite(terms), terms, 0.0)
            if base_values.ndim > 1:
                finite_terms = finite_terms[:, None]
            values[(slice(None),) + (feature,) * n_feature_axes] += finite_terms
            base_values -= finite_terms
        return values, base_values


def decode_rows(encoded_rows: Float64Array, schema: Schema) -> Array:
    """Return the rows with their original categories and datetimes."""
    if schema.is_numeric:
        return encoded_rows
    columns = [
        decode_values(feature, column).astype(object)
        for feature, column in zip(schema, encoded_rows.T, strict=True)
    ]
    return np.column_stack(columns)
