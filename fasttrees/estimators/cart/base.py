"""Base classes of decision trees and forests: tree parameters, and one or several targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.targets import encode_labels, validate_numeric
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.base import (
    MAX_FEATURES,
    NON_NEGATIVE,
    BaseTreeEstimator,
    resolve_max_features,
)
from fasttrees.estimators.class_labels import (
    apply_class_weights,
    compute_class_weights,
    encode_known_labels,
    export_classes,
    import_classes,
)
from fasttrees.estimators.constraints import parse_monotonic_constraints
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.mixins import TreeClassifierMixin, TreeRegressorMixin
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.model.validation import check_invariant
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.cart.tree_builder import TreeParams
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array

ClassWeight = str | Mapping[Any, float] | Sequence[Mapping[Any, float]] | None


class TargetInfo(NamedTuple):
    """What `fit` infers from `y`."""

    outputs: OutputLayout
    classes: Sequence[Array] = ()  # the sorted labels of each target; empty for regression

    @classmethod
    def from_classes(cls, classes: Sequence[Array]) -> "TargetInfo":
        return cls(OutputLayout(len(classes), tuple(map(len, classes))), classes)

    def decode_targets(self, encoded: Array) -> Array:
        """Convert numbers or class codes of shape (n_rows, n_targets) to the format of `y`."""
        if not self.outputs.is_classification:
            return encoded.ravel() if encoded.shape[1] == 1 else encoded
        pairs = zip(self.classes, encoded.T, strict=True)
        columns = [labels.take(codes) for labels, codes in pairs]
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def to_attributes(self) -> dict[str, object]:
        """Return the estimator attributes from which `BaseCart._target_info` restores this."""
        if not self.outputs.is_classification:
            return {"_outputs": self.outputs}
        classes = list(self.classes) if len(self.classes) > 1 else self.classes[0]
        return {"_outputs": self.outputs, "classes_": classes}


def _resolve_row_count(count_or_fraction: float, n_rows: int) -> int:
    if isinstance(count_or_fraction, Integral):
        return int(count_or_fraction)
    return math.ceil(count_or_fraction * n_rows)


def _split_target_columns(y: Array, name: str, n_targets: int | None = None) -> Array:
    """Return `y` with shape (n_targets, n_rows), and check `n_targets` unless it is None."""
    columns = y.reshape(len(y), -1).T
    if n_targets is not None and len(columns) != n_targets:
        raise ValueError(
            f"{name} has {len(columns)} columns, but the model has n_outputs_={n_targets}."
        )
    return columns


@dataclass(kw_only=True, eq=False, repr=False)
class BaseCart(BaseTreeEstimator):
    """Base class of decision trees and forests."""

    criterion: str = ""
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_features: float | str | None = None
    monotonic_cst: ArrayLike | Mapping[str | int, int] | None = None
    ccp_alpha: float = 0.0

    _outputs: OutputLayout = field(init=False)
    _supports_multi_output: ClassVar[bool] = True
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "max_depth": ParamConstraint(choices=(None,), min_integer=1),
        "max_leaf_nodes": ParamConstraint(choices=(None,), min_integer=2),
        "min_samples_split": ParamConstraint(min_integer=2, real_interval=(0, 1), brackets="(]"),
        "min_samples_leaf": ParamConstraint(min_integer=1, real_interval=(0, 1), brackets="()"),
        "min_weight_fraction_leaf": ParamConstraint(real_interval=(0, 0.5)),
        "min_impurity_decrease": NON_NEGATIVE,
        "max_features": MAX_FEATURES,
        "ccp_alpha": NON_NEGATIVE,
    }

    @property
    def n_outputs_(self) -> int:
        """Number of targets seen during `fit`."""
        self._check_fitted()
        return self._outputs.n_targets

    @property
    def _target_info(self) -> TargetInfo:
        return TargetInfo(self._outputs)

    def _make_tree_params(
        self, data: TrainingData, outputs: OutputLayout, is_random: bool
    ) -> TreeParams:
        n_rows = len(data.y)
        supports_monotonic_cst = not outputs.has_vectors
        return TreeParams(
            criterion=self.criterion,
            is_random=is_random,
            n_sampled_features=resolve_max_features(
                self.max_features, len(data.schema), math.floor
            ),
            max_depth=None if self.max_depth is None else int(self.max_depth),
            max_leaf_nodes=None if self.max_leaf_nodes is None else int(self.max_leaf_nodes),
            min_samples_split=_resolve_row_count(self.min_samples_split, n_rows),
            min_samples_leaf=_resolve_row_count(self.min_samples_leaf, n_rows),
            min_weight_fraction_leaf=float(self.min_weight_fraction_leaf),
            min_impurity_decrease=float(self.min_impurity_decrease),
            monotonic_cst=parse_monotonic_constraints(
                self.monotonic_cst, data.schema, supports_monotonic_cst
            ),
        )

    def _fit_targets(self, fit_input: FitInput) -> tuple[FitInput, TargetInfo]:
        """Infer the `TargetInfo`, and encode `fit_input` as `_encode_targets` does."""
        raise NotImplementedError

    def _encode_targets(self, fit_input: FitInput, target_info: TargetInfo, name: str) -> FitInput:
        """Encode `y` with shape (n_rows, n_targets), and multiply the weights by class weights.

        `name` is the name of `y` in error messages.
        """
        raise NotImplementedError

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def predict(self, X: Any) -> Array:
        """Predict the target value or class of each row.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predicted values of a regressor, or the most probable classes of a classifier.
        """
        raw = self._predict_raw(X)
        return self._target_info.decode_targets(self._outputs.compute_predictions(raw))

    def _restore_target_info(self, target_info: TargetInfo) -> None:
        """Check `target_info` against the ensemble from a model file, and store it."""
        ensemble = self.ensemble_
        outputs = target_info.outputs
        has_impurities = len(ensemble._trees.impurity) > 0
        check_invariant(len(ensemble) > 0 and has_impurities and ensemble.is_average, "trees")
        check_invariant(ensemble.transform == outputs.link.name, "outputs")
        check_invariant(len(ensemble.base) == outputs.width, "outputs")
        check_invariant(ensemble._trees.has_vectors == outputs.has_vectors, "leaves")
        self.__dict__.update(target_info.to_attributes())


@dataclass(kw_only=True, eq=False, repr=False)
class BaseCartRegressor(TreeRegressorMixin, BaseCart):
    """Target handling of regression trees and forests."""

    criterion: str = "squared_error"

    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "criterion": ParamConstraint(choices=("squared_error", "friedman_mse", "poisson"))
    }

    def _validate_target_columns(self, columns: Array, name: str) -> Array:
        y = np.stack([validate_numeric(column, name) for column in columns], axis=1)
        if self.criterion == "poisson" and y.min() < 0:
            raise ValueError(
                f"criterion='poisson' requires non-negative {name}; got a minimum of {y.min():g}."
            )
        return y

    def _fit_targets(self, fit_input: FitInput) -> tuple[FitInput, TargetInfo]:
        y = self._validate_target_columns(_split_target_columns(fit_input.y, "y"), "y")
        if self.criterion == "poisson" and not y.any():
            raise ValueError(
                "criterion='poisson' requires non-negative y with a positive sum; got only zeros."
            )
        return fit_input._replace(y=y), TargetInfo(OutputLayout(y.shape[1]))

    def _encode_targets(self, fit_input: FitInput, target_info: TargetInfo, name: str) -> FitInput:
        columns = _split_target_columns(fit_input.y, name, target_info.outputs.n_targets)
        return fit_input._replace(y=self._validate_target_columns(columns, name))

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        self._restore_target_info(TargetInfo(OutputLayout(len(self.ensemble_.base))))


@dataclass(kw_only=True, eq=False, repr=False)
class BaseCartClassifier(TreeClassifierMixin, BaseCart):
    """Target handling of classification trees and forests."""

    criterion: str = "gini"
    class_weight: ClassWeight = None

    classes_: Array | list[Array] = field(init=False)
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "criterion": ParamConstraint(
            choices=("gini", "entropy", "log_loss", "gain_ratio", "misclassification")
        )
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def n_classes_(self) -> int | Array:
        """Number of classes; an array with one element per target if there are several."""
        self._check_fitted()
        counts = self._outputs.class_counts
        return counts[0] if len(counts) == 1 else np.array(counts)

    @property
    def _target_info(self) -> TargetInfo:
        classes = self.classes_ if isinstance(self.classes_, list) else [self.classes_]
        return TargetInfo(self._outputs, classes)

    def _get_global_class_weight(self) -> ClassWeight:
        """Return the `class_weight` that is applied once to all training rows."""
        return self.class_weight

    def _apply_class_weight(
        self, fit_input: FitInput, codes: list[Array], classes: Sequence[Array]
    ) -> FitInput:
        """Return `fit_input` with `codes` as `y`, and the class weights of all targets applied."""
        class_weight = self._get_global_class_weight()
        n_targets = len(codes)
        if isinstance(class_weight, list):
            class_weights = class_weight
        elif isinstance(class_weight, Mapping):
            class_weights = [class_weight]
        else:
            class_weights = [class_weight] * n_targets
        if len(class_weights) != n_targets:
            raise ValueError(
                f"class_weight must be a list of {n_targets} dicts, one per target; "
                f"got {len(class_weights)}."
            )
        sample_weight = fit_input.weights
        for target_class_weight, labels, y in zip(class_weights, classes, codes, strict=True):
            weight_by_class = compute_class_weights(target_class_weight, labels, y, sample_weight)
            fit_input = apply_class_weights(fit_input._replace(y=y), weight_by_class)
        return fit_input._replace(y=np.stack(codes, axis=1))

    def _fit_targets(self, fit_input: FitInput) -> tuple[FitInput, TargetInfo]:
        encoded = [encode_labels(column, "y") for column in _split_target_columns(fit_input.y, "y")]
        classes = [labels for labels, _ in encoded]
        codes = [target_codes for _, target_codes in encoded]
        return self._apply_class_weight(fit_input, codes, classes), TargetInfo.from_classes(classes)

    def _encode_targets(self, fit_input: FitInput, target_info: TargetInfo, name: str) -> FitInput:
        columns = _split_target_columns(fit_input.y, name, target_info.outputs.n_targets)
        codes = [
            encode_known_labels(column, name, labels)
            for column, labels in zip(columns, target_info.classes, strict=True)
        ]
        return self._apply_class_weight(fit_input, codes, target_info.classes)

    def _format_probabilities(self, raw: Float64Array) -> Float64Array | list[Float64Array]:
        probabilities = self._outputs.split_probabilities(raw)
        return probabilities[0] if len(probabilities) == 1 else probabilities

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def predict_proba(self, X: Any) -> Float64Array | list[Float64Array]:
        """Predict the class probabilities of each row.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes) or list of ndarray
            The probability of each class, in the order of `classes_`; one array per target if
            there are several.
        """
        return self._format_probabilities(self._predict_raw(X))

    def _export_fitted_state(self) -> dict[str, Any]:
        classes = [export_classes(labels) for labels in self._target_info.classes]
        return super()._export_fitted_state() | {"classes": classes}

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        classes = [import_classes(saved, len(saved["labels"])) for saved in state["classes"]]
        check_invariant(len(classes) > 0 and all(map(len, classes)), "classes")
        self._restore_target_info(TargetInfo.from_classes(classes))
