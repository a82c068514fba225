"""Applying scikit-learn scorers to the raw predictions of a fit in progress.

A scorer takes (estimator, X, y). Here the estimator is a proxy whose X is the raw predictions.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import check_scoring

from fasttrees.data.feature_matrix import Array
from fasttrees.estimators.boosting import outputs
from fasttrees.kernels.runtime import guard_user_code
from fasttrees.model.links import Link, compute_class_probabilities
from fasttrees.train.boosting.losses import LogLoss, Loss
from fasttrees.train.boosting.params import Scorer
from fasttrees.utils.typing import Float64Array


@dataclass(eq=False)
class _ProxyRegressor(RegressorMixin, BaseEstimator):
    link: Link

    def predict(self, raw: Float64Array) -> Float64Array:
        return outputs.convert_to_targets(self.link, raw)


@dataclass(eq=False)
class _ProxyClassifier(ClassifierMixin, BaseEstimator):
    link: Link
    classes_: Array

    def predict(self, raw: Float64Array) -> Array:
        return outputs.convert_to_labels(self.link, self.classes_, raw)

    def decision_function(self, raw: Float64Array) -> Float64Array:
        return outputs.convert_to_decisions(self.classes_, raw)

    def predict_proba(self, raw: Float64Array) -> Float64Array:
        return compute_class_probabilities(self.link, raw)


def _decode_targets(y: Array, loss: Loss, classes: Array | None) -> Array:
    """Convert the targets that `loss` is trained on back to the user's labels."""
    if classes is None:
        return y
    if y.ndim > 1:
        return y.astype(np.int64)
    if isinstance(loss, LogLoss):
        return classes[loss.present_classes][y]
    return classes[y]


def make_raw_scorer(
    scoring: str | Callable[..., float], loss: Loss, classes: Array | None
) -> Scorer:
    """Return a function that evaluates `scoring`. `classes` is None for regression."""
    proxy = _ProxyRegressor(loss.link) if classes is None else _ProxyClassifier(loss.link, classes)
    scorer = check_scoring(scoring=scoring)

    guard = guard_user_code if callable(scoring) else contextlib.nullcontext

    def call_scorer(raw: Float64Array, y: Array, weights: Float64Array | None) -> float:
        keywords = {} if weights is None else {"sample_weight": weights}
        try:
            with guard():
                return float(scorer(proxy, raw, _decode_targets(y, loss, classes), **keywords))
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
            raise ValueError(
                f"The scorer {get_scorer_name(scoring)} does not accept sample_weight, but the "
                "rows have weights from sample_weight or class_weight. Use one that accepts it."
            ) from error

    def score_raw(raw: Float64Array, y: Array, weights: Float64Array | None) -> float:
        try:
            return call_scorer(raw, y, weights)
        except ValueError:
            if classes is None or y.ndim > 1:
                raise
        # Metrics such as the log loss require every class, which a row of zero weight provides.
        n_classes = len(loss.present_classes if isinstance(loss, LogLoss) else classes)
        absent_classes = np.setdiff1d(np.arange(n_classes), y)
        n_absent = len(absent_classes)
        if n_absent:
            weights = np.append(np.ones(len(y)) if weights is None else weights, np.zeros(n_absent))
            raw = np.vstack([raw, raw[[0] * n_absent]])
            y = np.append(y, absent_classes)
        return call_scorer(raw, y, weights)

    return score_raw


def get_scorer_name(scoring: str | Callable[..., float]) -> str:
    """Return the name under which the results of `scoring` are recorded."""
    if isinstance(scoring, str):
        return scoring
    return getattr(scoring, "__name__", None) or repr(scoring)
