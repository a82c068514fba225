"""`score` and `predict_log_proba`. Targets are validated as in `fit`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.targets import encode_labels, validate_numeric
from fasttrees.distributed.alignment import call_with_aligned_rows
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.fit_input import validate_targets
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.typing import Float64Array


def _predict_with_targets(
    estimator: Any,
    X: Any,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    is_quantile: bool = False,
) -> tuple[Array, Array, Float64Array | None]:
    """Return the predictions for `X`, and the validated `y` and `weights`, in one row order."""
    arguments = {"X": estimator.predict(X), "y": y, "sample_weight": weights}
    values = call_with_aligned_rows(dict, arguments)
    predictions = np.asarray(values["X"])
    multi_output = predictions.ndim > 1 and not is_quantile
    targets, sample_weight = validate_targets(
        X, len(predictions), values["y"], values["sample_weight"], multi_output=multi_output
    )
    return predictions, targets, sample_weight


class TreeRegressorMixin(RegressorMixin):
    """Scoring for all regressors."""

    _compute_metric = staticmethod(r2_score)

    @fill_docstring(**SHARED_DOCS)
    def score(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the coefficient of determination, R^2, of the predictions.

        Parameters
        ----------
        $X_predict
        $y
        $sample_weight

        Returns
        -------
        float
            The weighted R^2, averaged over outputs.
        """
        predictions, targets, weights = _predict_with_targets(self, X, y, sample_weight)
        targets = validate_numeric(targets.ravel(), "y").reshape(targets.shape)
        return self._compute_metric(targets, predictions, sample_weight=weights)

    def _score_quantiles(
        self,
        X: Any,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        quantiles: Iterable[float],
    ) -> float:
        """Return the mean over `quantiles` of the fraction of pinball loss explained (D^2)."""
        predictions, targets, weights = _predict_with_targets(
            self, X, y, sample_weight, is_quantile=True
        )
        targets = validate_numeric(targets, "y")
        scores = [
            d2_pinball_score(targets, column, sample_weight=weights, alpha=quantile)
            for column, quantile in zip(predictions.T, quantiles, strict=True)
        ]
        return np.mean(scores)


class TreeClassifierMixin(ClassifierMixin):
    """Scoring and log probabilities for all classifiers."""

    @staticmethod
    def _compute_metric(
        y: Array, predictions: Array, sample_weight: Float64Array | None = None
    ) -> float:
        """Return the weighted fraction of rows in which every output is correct."""
        if isinstance(y.flat[0], str) != isinstance(predictions.flat[0], str):
            raise ValueError(
                f"y contains the label {y.item(0)!r}, whose type differs from that of the "
                f"model's labels, such as {predictions.item(0)!r}."
            )
        is_correct = (y == predictions).reshape(len(y), -1).all(axis=1)
        return float(np.average(is_correct, weights=sample_weight))

    @fill_docstring(**SHARED_DOCS)
    def score(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the accuracy of the predictions.

        Parameters
        ----------
        $X_predict
        $y
        $sample_weight

        Returns
        -------
        float
            The weighted fraction of rows in which every output is predicted correctly.
        """
        predictions, labels, weights = _predict_with_targets(self, X, y, sample_weight)
        if labels.ndim == 1:  # normalize the labels as fit does
            classes, codes = encode_labels(labels, "y")
            labels = np.take(classes, codes)
        return self._compute_metric(labels, predictions, weights)

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def predict_log_proba(self, X: Any) -> Float64Array | list[Float64Array]:
        """Predict the natural logarithm of the class probabilities.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or list of ndarray
            The logarithm of the result of `predict_proba`; -inf where a probability is 0.
        """
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            if isinstance(probabilities, list):
                return [np.log(output) for output in probabilities]
            return np.log(probabilities)
