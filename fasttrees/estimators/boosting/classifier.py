"""GradientBoostingClassifier."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.targets import encode_labels
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators import class_labels
from fasttrees.estimators.boosting.base import BaseGradientBoosting, EncodedTargets, ResolvedLoss
from fasttrees.estimators.boosting.docstrings import BOOSTING_DOCS
from fasttrees.estimators.boosting.outputs import convert_to_decisions, convert_to_labels
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.mixins import TreeClassifierMixin
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import LOGISTIC, SOFTMAX, compute_class_probabilities
from fasttrees.model.validation import check_invariant
from fasttrees.train.boosting.custom_loss import CustomLoss
from fasttrees.train.boosting.losses import LogLoss, combine_losses
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.typing import Float64Array

_DOCS = BOOSTING_DOCS | {
    "returns_decisions": """
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            The log-odds of the second of two classes, or else one score per class or label.
        """
}


@fill_docstring(**_DOCS)
@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingClassifier(TreeClassifierMixin, BaseGradientBoosting):
    """Gradient-boosted trees for binary, multiclass and multilabel classification.

    Parameters
    ----------
    loss : "log_loss" or CustomLoss, default="log_loss"
        The cross-entropy, or a user-defined loss of the log-odds or softmax scores.
    class_weight : dict, "balanced" or None, default=None
        Factor for the weights of each class's training and validation rows. "balanced" gives all
        classes the same total weight.
    $boosting_parameters

    Attributes
    ----------
    $classes_
    $boosting_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from fasttrees import GradientBoostingClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = GradientBoostingClassifier().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    loss: str | CustomLoss = "log_loss"
    class_weight: Mapping[Any, float] | str | None = None

    classes_: Array = field(init=False)
    _loss_descriptions: ClassVar[dict[str, str]] = {"log_loss": "log loss"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _encode_multilabel_targets(
        self, training: FitInput, validation: FitInput | None
    ) -> EncodedTargets:
        n_labels = training.y.shape[1]
        if self.class_weight is not None:
            raise ValueError(
                f"class_weight requires a single target; y has {n_labels} columns. Use "
                "sample_weight."
            )
        if validation is not None:
            validation = class_labels.validate_multilabel_targets(validation, "y_val")
        training = class_labels.validate_multilabel_targets(training, "y")
        return EncodedTargets(training, validation, np.arange(n_labels))

    def _encode_targets(
        self, training: FitInput, validation: FitInput | None, init_model: Ensemble | None
    ) -> EncodedTargets:
        if training.y.ndim > 1:
            return self._encode_multilabel_targets(training, validation)
        if init_model is None:
            classes, y = encode_labels(training.y, "y")
        else:
            classes = self.classes_
            y = class_labels.encode_known_labels(training.y, "y", classes)
        factors = class_labels.compute_class_weights(
            self.class_weight, classes, y, training.weights
        )
        training = class_labels.apply_class_weights(training._replace(y=y), factors)
        if init_model is not None:
            present = LogLoss.find_present_classes(init_model.base, init_model.link)
        elif training.weights is None:
            present = np.arange(len(classes))
        else:
            present = np.flatnonzero(np.bincount(y, training.weights))
        if validation is not None:
            y_val = class_labels.encode_known_labels(validation.y, "y_val", classes)
            validation = class_labels.apply_class_weights(validation._replace(y=y_val), factors)
            validation = class_labels.remap_to_present_classes(
                present, classes, validation, "y_val"
            )
        training = class_labels.remap_to_present_classes(present, classes, training, "y")
        return EncodedTargets(training, validation, classes, present)

    def _make_loss(
        self,
        data: TrainingData,
        targets: EncodedTargets,
        params: Mapping[str, Any],
        pilot_params: BoostingParams,
    ) -> ResolvedLoss:
        assert targets.classes is not None
        n_classes = len(targets.classes)
        if targets.present_classes is None:  # multilabel
            loss = combine_losses([LogLoss(np.arange(2), 2)] * n_classes)
        else:
            loss = LogLoss(targets.present_classes, n_classes)
        if self.offset is not None and loss.link.is_multiclass:
            raise ValueError(
                f"offset is added to the log-odds, so it requires two classes; got {n_classes}."
            )
        present = targets.present_classes
        if not isinstance(self.loss, str) and present is not None and len(present) < n_classes:
            raise ValueError(
                "A user-defined loss requires every class to have a nonzero total weight. Drop the "
                "rows of the other classes."
            )
        return ResolvedLoss(loss, {})

    @dispatch_dask
    @fill_docstring(**_DOCS)
    def decision_function(self, X: Any) -> Float64Array:
        """Compute the raw scores, before the sigmoid or softmax.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        $returns_decisions
        """
        raw = self._predict_raw(X)
        return convert_to_decisions(self.classes_, raw)

    @dispatch_dask
    @fill_docstring(**_DOCS)
    def predict_proba(self, X: Any) -> Float64Array:
        """Predict the probability of each class, or of each label of a multilabel model.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        $returns_probabilities
        """
        raw = self._predict_raw(X)
        return compute_class_probabilities(self.ensemble_.link, raw)

    @dispatch_dask
    @fill_docstring(**_DOCS)
    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        $returns_labels
        """
        raw = self._predict_raw(X)
        return convert_to_labels(self.ensemble_.link, self.classes_, raw)

    @fill_docstring(**_DOCS)
    def staged_decision_function(self, X: Any) -> Iterator[Float64Array]:
        """Yield the result of `decision_function` after each round.

        Parameters
        ----------
        $X_predict

        Yields
        ------
        $returns_decisions
        """
        return (convert_to_decisions(self.classes_, raw.copy()) for raw in self._iter_staged_raw(X))

    @fill_docstring(**_DOCS)
    def staged_predict_proba(self, X: Any) -> Iterator[Float64Array]:
        """Yield the result of `predict_proba` after each round.

        Parameters
        ----------
        $X_predict

        Yields
        ------
        $returns_probabilities
        """
        link = self._fitted_ensemble.link
        return (compute_class_probabilities(link, raw) for raw in self._iter_staged_raw(X))

    @fill_docstring(**_DOCS)
    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Yield the result of `predict` after each round.

        Parameters
        ----------
        $X_predict

        Yields
        ------
        $returns_labels
        """
        link = self._fitted_ensemble.link
        return (convert_to_labels(link, self.classes_, raw) for raw in self._iter_staged_raw(X))

    def _export_fitted_state(self) -> dict[str, Any]:
        classes = class_labels.export_classes(self.classes_)
        return super()._export_fitted_state() | {"classes": classes}

    def _import_fitted_state(self, fitted: dict[str, Any]) -> None:
        super()._import_fitted_state(fitted)
        link = self.ensemble_.link
        n_outputs = len(self.ensemble_.base)
        check_invariant(link is LOGISTIC or (link is SOFTMAX and n_outputs != 2), "transform")
        n_classes = max(n_outputs, 2) if link is LOGISTIC else n_outputs
        self.classes_ = class_labels.import_classes(fitted["classes"], n_classes)
