"""Conversion of raw predictions, with shape (n_samples, n_outputs), to estimator outputs."""

from fasttrees.data.feature_matrix import Array
from fasttrees.model.links import Link
from fasttrees.utils.typing import Float64Array


def convert_to_targets(link: Link, raw: Float64Array) -> Float64Array:
    """Return the result of a regressor's `predict`."""
    predictions = link(raw)
    return predictions.ravel() if raw.shape[1] == 1 else predictions


def convert_to_decisions(classes: Array, raw: Float64Array) -> Float64Array:
    """Return the result of `decision_function`, which is 1-D for two classes."""
    return raw.ravel() if raw.shape[1] < len(classes) else raw


def convert_to_labels(link: Link, classes: Array, raw: Float64Array) -> Array:
    """Return the most probable class, or a 0/1 indicator for each label of a multilabel model."""
    if link.is_multiclass:
        return classes.take(raw.argmax(axis=1))
    if raw.shape[1] == 1:
        return classes.take(raw.ravel() > 0)
    return (raw > 0).astype(int)
