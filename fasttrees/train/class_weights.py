"""Balanced class weights, for a whole training set or for one bootstrap sample."""

import numpy as np
from numpy.typing import NDArray

from fasttrees.utils.typing import Float64Array


def compute_balanced_class_weights(
    labels: NDArray[np.integer], sample_weight: Float64Array | None, n_classes: int = 0
) -> Float64Array:
    """Return the factor for each class that gives all classes the same total weight.

    `labels` holds class indices. The result has at least `n_classes` entries, and is 0 for a
    class whose total weight is 0.
    """
    class_totals = np.bincount(labels, sample_weight, n_classes)
    mean_total = class_totals.sum() / np.count_nonzero(class_totals)
    return mean_total / np.where(class_totals > 0, class_totals, np.inf)
