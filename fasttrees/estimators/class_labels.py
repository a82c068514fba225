"""Class labels and class weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.targets import encode_labels, normalize_label, validate_weights
from fasttrees.estimators.fit_input import FitInput
from fasttrees.model.validation import check_invariant
from fasttrees.train.class_weights import compute_balanced_class_weights
from fasttrees.utils.typing import Float64Array, Int64Array

_LABEL_DTYPE_KINDS = "biufUO"
_MAX_LABEL_ITEMSIZE = 16  # bytes; it stops a model file from declaring a huge string dtype
_MAX_LABELS_IN_MESSAGE = 20


def compute_class_weights(
    class_weight: object, classes: Array, y: Array, sample_weight: Float64Array | None
) -> Float64Array | None:
    """Return one weight per class, or None if `class_weight` is None. `y` holds class indices."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str) and class_weight == "balanced":
        return compute_balanced_class_weights(y, sample_weight, len(classes))
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")
    labels = classes.tolist()
    class_weight = {normalize_label(key): weight for key, weight in class_weight.items()}
    unknown_keys = [key for key in class_weight if key not in labels]
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    if unknown_keys and any(label not in class_weight for label in labels):
        raise ValueError(
            f"class_weight has the key {unknown_keys[0]!r}, but the classes are "
            f"{labels[:_MAX_LABELS_IN_MESSAGE]}."
        )
    weights = [class_weight.get(label, 1) for label in labels]
    return validate_weights(weights, "class_weight", len(labels))


def apply_class_weights(fit_input: FitInput, class_weights: Float64Array | None) -> FitInput:
    """Return `fit_input` with each row's weight multiplied by the weight of its class."""
    if class_weights is None:
        return fit_input
    weights = class_weights[fit_input.y]
    if fit_input.weights is not None:
        weights = weights * fit_input.weights
    name = "class_weight times sample_weight"
    return fit_input._replace(weights=validate_weights(weights, name, len(weights)))


def remap_to_present_classes(
    present_classes: Int64Array, classes: Array, fit_input: FitInput, name: str
) -> FitInput:
    """Renumber `fit_input.y` as indices into `present_classes`, those with training weight.

    `name` is the name of the target argument in error messages.
    """
    if len(present_classes) == len(classes):
        return fit_input
    y = fit_input.y
    weighted_y = y if fit_input.weights is None else y[fit_input.weights > 0]
    absent_classes = np.setdiff1d(weighted_y, present_classes)
    if len(absent_classes):
        raise _make_unknown_label_error(name, classes.tolist()[absent_classes[0]])
    return fit_input._replace(y=np.searchsorted(present_classes, y).astype(np.uint16))


def validate_multilabel_targets(fit_input: FitInput, name: str) -> FitInput:
    """Check that the two-dimensional `fit_input.y` is a 0/1 indicator matrix, and convert it."""
    y = fit_input.y
    if y.dtype.kind not in "biufO" or not ((y == 0) | (y == 1)).all():
        raise ValueError(
            f"Unknown label type: {name} has several columns, so it must contain only 0 and 1. "
            "For multiclass-multioutput targets, use sklearn.multioutput.MultiOutputClassifier."
        )
    return fit_input._replace(y=y.astype(np.uint16))


def encode_known_labels(y: Array, name: str, classes: Array) -> Array:
    """Return the index in `classes` of each label in `y`, or raise if one is absent."""
    distinct_labels, codes = encode_labels(y, name)
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    class_indices = []
    for label in distinct_labels.tolist():
        if label not in index_by_label:
            raise _make_unknown_label_error(name, label)
        class_indices.append(index_by_label[label])
    return np.array(class_indices, np.uint16)[codes]


def _make_unknown_label_error(name: str, label: object) -> ValueError:
    return ValueError(
        f"{name} holds the label {label!r}, which the model has no training rows for. "
        "Drop the rows with that label, or fit a new model on data that includes it."
    )


def export_classes(classes: Array) -> dict[str, Any]:
    """Return `classes` as JSON values for a model file."""
    dtype = "U" if classes.dtype.kind == "U" else classes.dtype.str
    return {"labels": classes.tolist(), "dtype": dtype}


def import_classes(exported: dict[str, Any], n_classes: int) -> Array:
    """Invert `export_classes`, and check that there are `n_classes` distinct labels."""
    dtype = np.dtype(str(exported["dtype"]))
    is_supported = dtype.kind in _LABEL_DTYPE_KINDS and dtype.itemsize <= _MAX_LABEL_ITEMSIZE
    check_invariant(is_supported, "dtype of class labels")
    classes = np.array(exported["labels"], dtype)
    check_invariant(classes.shape == (n_classes,), "number of classes")
    check_invariant(len(np.unique(classes)) == n_classes, "duplicate class labels")
    return classes
