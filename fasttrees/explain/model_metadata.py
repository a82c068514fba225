"""Access to a fitted model's ensemble, output names and original feature values."""

from typing import Protocol

import numpy as np

from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Feature
from fasttrees.model.ensemble import Ensemble

MAX_DATETIME_SECONDS = 9e12  # larger magnitudes overflow datetime64[us]


class FittedEstimator(Protocol):
    """An estimator after `fit`. This layer cannot import the estimator classes."""

    @property
    def ensemble_(self) -> Ensemble: ...


FittedModel = FittedEstimator | Ensemble


def get_ensemble(model: FittedModel) -> Ensemble:
    """Return the ensemble of `model`, or raise TypeError if it is not a fitted model."""
    ensemble = model if isinstance(model, Ensemble) else getattr(model, "ensemble_", None)
    if ensemble is None:
        raise TypeError(f"model must be a fitted fasttrees estimator or Ensemble; got {model!r}.")
    return ensemble


def get_classes(model: FittedModel) -> Array | list[Array] | None:
    """Return `classes_`, which is a list for multi-output trees, or None if it is absent."""
    return getattr(model, "classes_", None)


def encode_input(model: FittedModel, X: object) -> FeatureMatrix:
    """Encode `X` with the schema and the `handle_unknown` parameter of `model`."""
    return get_ensemble(model)._encode_input(X, getattr(model, "handle_unknown", "missing"))


def get_output_names(model: FittedModel) -> list[str]:
    """Return one display name per column of the raw predictions."""
    ensemble = get_ensemble(model)
    classes = get_classes(model)
    n_outputs = len(ensemble.base)
    if isinstance(classes, list):
        return [
            f"target {target_index}: {label}"
            for target_index, labels in enumerate(classes)
            for label in labels
        ]
    if classes is not None:  # the single output of a binary classifier is its second class
        return [str(label) for label in classes[-n_outputs:]]
    resolved_params = getattr(model, "resolved_params_", None)
    if ensemble.link.is_quantile and resolved_params is not None:
        return [f"quantile {quantile}" for quantile in resolved_params["quantile"]]
    if n_outputs == 1:
        return ["prediction"]
    return [f"output {output_index}" for output_index in range(n_outputs)]


def decode_values(feature: Feature, values: Array) -> Array:
    """Convert category codes to categories (None if missing), and seconds to datetimes."""
    if feature.levels:
        categories = np.array([None, *feature.levels], object)
        return categories[np.fmax(values, -1).astype(np.intp) + 1]  # fmax maps NaN to -1
    if feature.kind is not FeatureKind.DATETIME or (np.abs(values) > MAX_DATETIME_SECONDS).any():
        return values
    datetimes = np.round(np.nan_to_num(values) * 1e6).astype(np.int64).view("M8[us]")
    return np.where(np.isnan(values), np.datetime64("NaT", "us"), datetimes)
