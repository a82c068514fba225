"""Bagging, random forests and extra trees, which differ only in their defaults and splitter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fasttrees.data.feature_matrix import Array
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.cart.base import (
    BaseCart,
    BaseCartClassifier,
    BaseCartRegressor,
    ClassWeight,
    TargetInfo,
)
from fasttrees.estimators.cart.base_forest import BaseForest
from fasttrees.estimators.cart.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from fasttrees.estimators.cart.docs import fill_estimator_docstring
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.quantile_forest import QuantileForest
from fasttrees.model.tree_arrays import LEAF
from fasttrees.model.validation import check_invariant
from fasttrees.train.cart.forest import ForestOptions, RowSampler
from fasttrees.train.cart.out_of_bag import OutOfBagEvaluator
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.limits import MAX_MAGNITUDE
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array

_UNSUPPORTED_BAGGING_PARAMS = {
    "estimator": "Pass tree parameters, such as max_depth, to the ensemble itself.",
    "bootstrap_features": "Use max_features, which samples features for each split.",
}


@dataclass(kw_only=True, eq=False, repr=False)
class BaseForestRegressor(BaseForest, BaseCartRegressor):
    """Base class of regression forests, with quantile and interval prediction."""

    criterion: str = "squared_error"
    keep_quantiles: bool = False

    _tree_class: ClassVar[type[BaseCart]] = DecisionTreeRegressor
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "keep_quantiles": ParamConstraint(choices=(True, False))
    }

    def _make_forest_options(self) -> ForestOptions:
        return ForestOptions(self.ccp_alpha, return_leaf_weights=bool(self.keep_quantiles))

    def _check_quantile_support(self, outputs: OutputLayout, is_warm_start: bool) -> None:
        if not self.keep_quantiles:
            return
        if outputs.n_targets > 1:
            raise ValueError(
                f"keep_quantiles=True requires one target; y has {outputs.n_targets} columns."
            )
        if is_warm_start and self._quantile_forest is None:
            raise ValueError(
                "keep_quantiles=True in a warm start requires keep_quantiles=True in the "
                "previous fit. Set warm_start=False."
            )

    def _build_quantile_forest(
        self,
        ensemble: Ensemble,
        data: TrainingData,
        sampler: RowSampler,
        leaf_weights: list[sparse.csr_array],
        is_warm_start: bool,
    ) -> QuantileForest | None:
        if not self.keep_quantiles:
            return None
        y = data.y[:, 0]
        if is_warm_start:
            # The stored columns are sorted by target. Restore the order of the training rows.
            target_ranks = np.argsort(np.argsort(y, kind="stable"))
            leaf_weights = [
                self._get_quantile_forest().leaf_weights[:, target_ranks],
                *leaf_weights,
            ]
        stacked_weights = sparse.csr_array(sparse.vstack(leaf_weights, "csr"))
        quantile_forest = QuantileForest.from_leaf_weights(y, stacked_weights)
        if not sampler.has_out_of_bag_rows:
            return quantile_forest
        node_values = np.column_stack([ensemble._trees.value, quantile_forest.moments])
        evaluator = OutOfBagEvaluator(ensemble, sampler, self.n_jobs)
        means = evaluator.compute_means(data.to_feature_matrix(), sparse.csr_array(node_values))
        residuals = y - means[:, 0]
        return quantile_forest.calibrate_intervals(residuals, means[:, 1:])

    @property
    def oob_prediction_(self) -> Float64Array:
        """Out-of-bag prediction of each training row, or NaN if it has none."""
        raw = self._get_oob_raw_predictions()
        return self._target_info.decode_targets(raw)

    def _get_quantile_forest(self) -> QuantileForest:
        self._check_fitted()
        if self._quantile_forest is None:
            raise ValueError(
                "predict_quantiles and predict_interval require a fit with keep_quantiles=True."
            )
        return self._quantile_forest

    def _iter_leaf_batches(self, X: Any) -> Iterator[Array]:
        """Yield the leaf indices among all nodes, with shape (n_batch_rows, n_estimators)."""
        for _, leaves in self.ensemble_._iter_leaf_indices(self._encode_input(X), self.n_jobs):
            yield leaves

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def predict_quantiles(self, X: Any, quantiles: ArrayLike) -> Float64Array:
        """Predict conditional quantiles, as in Meinshausen's quantile regression forests.

        Each training target is weighted by how often its row is in the same leaf as the input row.
        The quantiles are not calibrated. Requires a fit with `keep_quantiles=True`.

        Parameters
        ----------
        $X_predict
        quantiles : float or array-like of shape (n_quantiles,)
            Probabilities in [0, 1].

        Returns
        -------
        y : ndarray of shape (n_samples, n_quantiles)
            The predicted quantiles.
        """
        quantile_forest = self._get_quantile_forest()
        probabilities = np.ravel(quantiles)
        for probability in probabilities:
            ParamConstraint(real_interval=(0, 1)).check("Each element of quantiles", probability)
        batches = [
            quantile_forest.predict_quantiles(leaves, probabilities)
            for leaves in self._iter_leaf_batches(X)
        ]
        return np.concatenate(batches)

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def predict_interval(self, X: Any, level: float = 0.9) -> Float64Array:
        """Predict intervals that are calibrated on the out-of-bag residuals.

        Coverage holds on average over rows from the training distribution, not for each row.
        Requires a fit with `keep_quantiles=True` and out-of-bag rows.

        Parameters
        ----------
        $X_predict
        level : float, default=0.9
            Coverage probability, in (0, 1).

        Returns
        -------
        intervals : ndarray of shape (n_samples, 2)
            Lower and upper bounds. They are infinite if there are too few training rows for
            `level`.
        """
        ParamConstraint(real_interval=(0, 1), brackets="()").check("level", level)
        quantile_forest = self._get_quantile_forest()
        if len(quantile_forest.scaled_residuals) == 0:
            raise ValueError(
                "predict_interval requires out-of-bag rows. Fit with bootstrap=True, or with "
                "max_samples below the number of rows. After truncate, fit with warm_start=True."
            )
        node_values = self.ensemble_._trees.value
        batches = [
            quantile_forest.predict_intervals(leaves, node_values[leaves].mean(axis=1), level)
            for leaves in self._iter_leaf_batches(X)
        ]
        return np.concatenate(batches)

    def _export_fitted_state(self) -> dict[str, Any]:
        state = super()._export_fitted_state()
        quantile_forest = self._quantile_forest
        if quantile_forest is None:
            return state
        return state | {
            "shares_data": quantile_forest.leaf_weights.data,
            "shares_indices": quantile_forest.leaf_weights.indices,
            "shares_indptr": quantile_forest.leaf_weights.indptr,
            "y": quantile_forest.y,
            "errors": quantile_forest.scaled_residuals,
            "floor": quantile_forest.std_floor,
        }

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        super()._import_fitted_state(state)
        if "y" not in state:
            return
        y = state["y"]
        scaled_residuals = state["errors"]
        std_floor = state["floor"]
        is_leaf = self.ensemble_._trees.left == LEAF
        leaf_weights = sparse.csr_array(
            (state["shares_data"], state["shares_indices"], state["shares_indptr"]),
            shape=(len(is_leaf), len(y)),
        )
        leaf_weights.check_format()
        check_invariant((np.diff(leaf_weights.indptr) > 0) == is_leaf, "leaf weights")
        check_invariant((leaf_weights.data > 0) & (leaf_weights.data <= 1), "leaf weights")
        check_invariant(np.abs(y) <= MAX_MAGNITUDE, "targets")
        check_invariant(y.ndim == scaled_residuals.ndim == 1, "targets")
        check_invariant(np.isfinite(np.append(scaled_residuals, std_floor)), "residuals")
        self._quantile_forest = QuantileForest(y, leaf_weights, scaled_residuals, float(std_floor))


@dataclass(kw_only=True, eq=False, repr=False)
class BaseForestClassifier(BaseForest, BaseCartClassifier):
    """Base class of classification forests."""

    criterion: str = "gini"
    voting: str = "soft"

    _tree_class: ClassVar[type[BaseCart]] = DecisionTreeClassifier
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "voting": ParamConstraint(choices=("soft", "hard"))
    }

    def _uses_balanced_subsample(self) -> bool:
        return isinstance(self.class_weight, str) and self.class_weight == "balanced_subsample"

    def _get_global_class_weight(self) -> ClassWeight:
        return None if self._uses_balanced_subsample() else self.class_weight

    def _compute_sampling_weights(self, y: Array, target_info: TargetInfo) -> Float64Array | None:
        """Return each row's class weight, computed without `sample_weight`; None if all are equal.

        A fully grown tree has pure leaves, on which weights have no effect, so `class_weight` must
        act through the sample. `sample_weight` must not, or regions of low weight go unsampled.
        """
        unweighted_input = FitInput(None, y, None)
        weights = self._apply_class_weight(unweighted_input, list(y.T), target_info.classes).weights
        return None if weights is None or np.ptp(weights) == 0 else weights

    def _make_forest_options(self) -> ForestOptions:
        return ForestOptions(
            self.ccp_alpha,
            balance_classes=self._uses_balanced_subsample(),
            hard_voting=self.voting == "hard",
        )

    @property
    def oob_decision_function_(self) -> Float64Array | list[Float64Array]:
        """Out-of-bag class probabilities of each training row, or NaN if it has none."""
        return self._format_probabilities(self._get_oob_raw_predictions())


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class BaggingRegressor(BaseForestRegressor):
    """An average of regression trees, each built on a bootstrap sample of the rows.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $forest_attributes
    $oob_prediction_

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fasttrees import BaggingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = BaggingRegressor(oob_score=True).fit(X, y)
    >>> model.oob_prediction_.shape
    (442,)
    """

    _unsupported_params: ClassVar[dict[str, str]] = _UNSUPPORTED_BAGGING_PARAMS


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class BaggingClassifier(BaseForestClassifier):
    """An average of classification trees, each built on a bootstrap sample of the rows.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $class_attributes
    $forest_attributes
    $oob_decision_function_

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fasttrees import BaggingClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BaggingClassifier(voting="hard").fit(X, y)
    >>> model.predict(X[::50]).tolist()
    [0, 1, 2]
    """

    _unsupported_params: ClassVar[dict[str, str]] = _UNSUPPORTED_BAGGING_PARAMS


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestRegressor(BaseForestRegressor):
    """A random forest: bagged regression trees that sample the features for each split.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $forest_attributes
    $oob_prediction_

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fasttrees import RandomForestRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = RandomForestRegressor(keep_quantiles=True).fit(X, y)
    >>> model.predict_interval(X[:3], level=0.9).shape
    (3, 2)
    """

    max_features: float | str | None = 0.7


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestClassifier(BaseForestClassifier):
    """A random forest: bagged classification trees that sample the features for each split.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $class_attributes
    $forest_attributes
    $oob_decision_function_

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fasttrees import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = RandomForestClassifier(oob_score=True).fit(X, y)
    >>> model.oob_score_ > 0.9
    True
    """

    max_features: float | str | None = "sqrt"


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class ExtraTreesRegressor(RandomForestRegressor):
    """Extremely randomized regression trees, which try one random threshold per feature.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $forest_attributes
    $oob_prediction_

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fasttrees import ExtraTreesRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ExtraTreesRegressor(min_samples_leaf=5).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    bootstrap: bool = False

    _splitter: ClassVar[str] = "random"


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class ExtraTreesClassifier(RandomForestClassifier):
    """Extremely randomized classification trees, which try one random threshold per feature.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $class_attributes
    $forest_attributes
    $oob_decision_function_

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fasttrees import ExtraTreesClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ExtraTreesClassifier(n_estimators=50).fit(X, y)
    >>> model.predict_proba(X[:1]).tolist()
    [[1.0, 0.0, 0.0]]
    """

    bootstrap: bool = False

    _splitter: ClassVar[str] = "random"
