"""Base class of bagging, random forests and extra trees."""

import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils import Bunch

from fasttrees.data.binning.bin_mapper import find_high_cardinality_features
from fasttrees.data.binning.fit_bin_mapper import DEFAULT_MAX_BINS
from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.schema.schema import Schema
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.distributed.task_runner import run_tasks
from fasttrees.estimators.cart.base import BaseCart, TargetInfo
from fasttrees.estimators.fit_input import (
    FitInput,
    compute_dask_arguments,
    distribute_dask_arguments,
    validate_fit_input,
    validate_targets,
)
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.estimators.summary import SummaryRows
from fasttrees.estimators.training_data import build_training_data
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.quantile_forest import QuantileForest
from fasttrees.model.tree_arrays import make_tree_arrays
from fasttrees.model.tree_structure import build_decision_paths
from fasttrees.model.validation import check_invariant
from fasttrees.train.cart.forest import (
    BYTES_PER_ROW,
    ForestOptions,
    ForestResult,
    RowSampler,
    build_tree_batches,
    concatenate_batches,
    matches_root_weights,
)
from fasttrees.train.cart.out_of_bag import OutOfBagEvaluator
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.limits import MAX_MAGNITUDE, MAX_ROWS
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.progress_bar import open_progress_bar
from fasttrees.utils.typing import Float64Array, Int64Array

# A grid cell is a combination of one bin of each feature. max_bins="auto" is increased until there
# are TARGET_CELLS_PER_ROW cells per row, unless the mean number of rows per cell is at least
# MAX_ROWS_PER_CELL, in which case their noise averages out.
TARGET_CELLS_PER_ROW = 128
MAX_ROWS_PER_CELL = 4
MAX_AUTO_BINS = 4000
# Rows whose leaves are part of the checksum. Model files store the checksum, so this is fixed.
N_CHECKSUM_ROWS = 16
TRAINING_DATA_DOCS = """
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            The rows that were passed to `fit`, in the same order.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets that were passed to `fit`. None uses those stored in `X`, which must then be
            a `Dataset`.
        """


class TrainingRows(NamedTuple):
    """Identifies the rows that a forest was fitted on, for warm starts and out-of-bag results."""

    sampler: RowSampler | None  # None after a warm start with different rows or sampling
    input_rows: Int64Array | None  # indices of the rows of X with positive weight; None for all
    n_input_rows: int
    checksum: str


def _compute_checksum(
    ensemble: Ensemble, take_rows: Callable[[Int64Array], FeatureMatrix], y: Array
) -> str:
    """Hash `y`, and the leaves of evenly spaced rows in the first tree. Row order matters."""
    matrix = take_rows(np.linspace(0, len(y) - 1, N_CHECKSUM_ROWS).astype(np.int64))
    first_tree = ensemble._replace_trees(ensemble._trees.slice_trees(0, 1))
    leaves = first_tree._find_leaves(matrix, 1)
    return hashlib.sha256(leaves.astype("<i4").tobytes() + y.astype("<f8").tobytes()).hexdigest()


def _import_row_sampler(state: dict[str, Any], n_rows: int) -> RowSampler | None:
    """Validate and restore the sampler in the fitted state of a model file."""
    if state["bags"] is None:
        return None
    check_invariant(list(map(type, state["bags"])) == [int, int, int, bool], "row sampling")
    weights = state.get("sampling_weights")
    sampler = RowSampler(*state["bags"])._replace(sampling_weights=weights)
    check_invariant(0 < sampler.n_samples <= sampler.n_rows == n_rows, "row sampling")
    if weights is not None:
        check_invariant(weights.shape == (n_rows,) and sampler.with_replacement, "sampling_weights")
        check_invariant((weights > 0) & (weights <= MAX_MAGNITUDE), "sampling_weights")
    return sampler


@dataclass(eq=False, repr=False)
class BaseForest(BaseCart):
    """Base class of the estimators that average CART trees."""

    n_estimators: int = 100
    bootstrap: bool = field(default=True, kw_only=True)
    max_samples: float | None = field(default=None, kw_only=True)
    oob_score: bool | Callable[..., float] = field(default=False, kw_only=True)
    warm_start: bool = field(default=False, kw_only=True)

    _training_rows: TrainingRows = field(init=False)
    _oob_raw_predictions: Float64Array | None = field(init=False)  # of the rows of positive weight
    _oob_metric_name: str = field(init=False)
    _quantile_forest: QuantileForest | None = field(init=False)
    _splitter: ClassVar[str] = "best"
    _tree_class: ClassVar[type[BaseCart]]
    # Parameters of the scikit-learn class of the same name, each with the alternative to use.
    _unsupported_params: ClassVar[dict[str, str]] = {}
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "n_estimators": ParamConstraint(min_integer=1),
        "bootstrap": ParamConstraint(choices=(True, False)),
        "max_samples": ParamConstraint(
            choices=(None,), min_integer=1, real_interval=(0, 1), brackets="(]"
        ),
        "warm_start": ParamConstraint(choices=(True, False)),
    }

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        names = set(kwargs)
        if any(hasattr(argument, "fit") for argument in args):
            names.add("estimator")
        for name, alternative in cls._unsupported_params.items():
            if name in names:
                raise TypeError(f"{cls.__name__} has no parameter {name!r}. {alternative}")
        return super().__new__(cls)

    def _check_params(self) -> None:
        super()._check_params()
        if not callable(self.oob_score):
            ParamConstraint(choices=(True, False)).check("oob_score", self.oob_score)

    def _refine_auto_max_bins(
        self, schema: Schema, bin_mapper: BinMapper, n_rows: int
    ) -> int | None:
        """Return a larger `max_bins` if the grid of bins is too coarse, and otherwise None.

        With few features, a new row can fall in the same grid cell as one or two training rows.
        Every tree then predicts their noise, whereas unbinned trees would differ and average it.
        """
        # Trees do not use the bins of these features, which may never be split on.
        is_unused = np.isin(bin_mapper.columns["feature"], find_high_cardinality_features(schema))
        n_bins = bin_mapper.columns["n_bins"][~is_unused] - 1
        log_rows_per_cell = math.log(n_rows) - np.log(n_bins).sum()
        is_too_coarse = (
            -math.log(TARGET_CELLS_PER_ROW) < log_rows_per_cell < math.log(MAX_ROWS_PER_CELL)
        )
        n_saturated_columns = np.count_nonzero(n_bins > 0.9 * DEFAULT_MAX_BINS)
        if not is_too_coarse or n_saturated_columns == 0:
            return None
        factor = (TARGET_CELLS_PER_ROW * math.exp(log_rows_per_cell)) ** (1 / n_saturated_columns)
        return min(int(DEFAULT_MAX_BINS * factor), MAX_AUTO_BINS)

    def _make_row_sampler(self, y: Array, target_info: TargetInfo, seed: int) -> RowSampler:
        n_rows = len(y)
        if self.max_samples is None:
            n_samples = n_rows
        elif isinstance(self.max_samples, Integral):
            n_samples = int(self.max_samples)
        else:
            n_samples = max(1, round(self.max_samples * n_rows))
        if n_samples > n_rows:
            raise ValueError(
                f"max_samples={self.max_samples} exceeds the number of training rows, {n_rows}."
            )
        sampling_weights = (
            self._compute_sampling_weights(y, target_info) if self.bootstrap else None
        )
        return RowSampler(seed, n_rows, n_samples, bool(self.bootstrap), sampling_weights)

    def _compute_sampling_weights(self, y: Array, target_info: TargetInfo) -> Float64Array | None:
        """Return None for uniform sampling. Classifiers override this for `class_weight`."""
        return None

    def _check_quantile_support(self, outputs: OutputLayout, is_warm_start: bool) -> None:
        """Do nothing. Regressors override this for `keep_quantiles=True`."""

    def _make_forest_options(self) -> ForestOptions:
        raise NotImplementedError

    @distribute_dask_arguments
    @fill_docstring(**SHARED_DOCS)
    def fit(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Build the trees of the forest.

        Parameters
        ----------
        $X_fit
        $y
        $sample_weight

        Returns
        -------
        $returns_self
        """
        self._check_params()
        init_model = self._get_init_model()
        seed = self._resolve_seed() if init_model is None else self._seed
        fit_input = validate_fit_input(X, y, sample_weight, multi_output=True)
        if init_model is None:
            fit_input, target_info = self._fit_targets(fit_input)
        else:
            target_info = self._target_info
            fit_input = self._encode_targets(fit_input, target_info, "y")
        outputs = target_info.outputs
        self._check_quantile_support(outputs, is_warm_start=init_model is not None)
        data = build_training_data(self, fit_input, init_model)
        sampler = self._make_row_sampler(data.y, target_info, seed)
        previous_sampler = self._find_reusable_sampler(init_model, data, sampler)
        has_one_sampler = init_model is None or previous_sampler is not None
        sampler = previous_sampler or sampler
        self._check_out_of_bag_support(init_model, data, sampler, has_one_sampler)

        trees, leaf_weights = self._build_forest(data, outputs, sampler, init_model)
        ensemble = outputs.build_ensemble(data.schema, trees)

        oob_raw_predictions = None
        oob_score = None
        if self.oob_score:
            evaluator = OutOfBagEvaluator(ensemble, sampler, resolve_n_threads(self.n_jobs))
            leaf_values = ensemble._trees.build_leaf_matrix(outputs.width)
            oob_raw_predictions = evaluator.compute_means(data.to_feature_matrix(), leaf_values)
            oob_score = self._compute_oob_score(target_info, data.y, oob_raw_predictions)
        training_rows = TrainingRows(
            sampler=sampler if has_one_sampler else None,
            input_rows=data.input_rows,
            n_input_rows=len(fit_input.y),
            checksum=_compute_checksum(ensemble, data.to_feature_matrix, data.y),
        )
        quantile_forest = self._build_quantile_forest(
            ensemble, data, sampler, leaf_weights, is_warm_start=init_model is not None
        )

        attributes = target_info.to_attributes() | {
            "_training_rows": training_rows,
            "_oob_raw_predictions": oob_raw_predictions,
            "_oob_metric_name": self._get_oob_metric_name(),
            "_quantile_forest": quantile_forest,
        }
        self._set_fitted_state(ensemble, seed, attributes, max_bins=data.max_bins)
        if oob_score is None:
            self.__dict__.pop("oob_score_", None)
        else:
            self.oob_score_ = oob_score
        return self

    def _find_reusable_sampler(
        self, init_model: Ensemble | None, data: TrainingData, sampler: RowSampler
    ) -> RowSampler | None:
        """Return the previous fit's sampler if a warm start has its checksum and parameters."""
        if init_model is None:
            return None
        previous = self._training_rows.sampler
        if previous is None or previous.scalar_fields != sampler.scalar_fields:
            return None
        is_uniform = previous.sampling_weights is None and sampler.sampling_weights is None
        class_weight = getattr(self, "class_weight", None)
        if not is_uniform and class_weight != self.resolved_params_["class_weight"]:
            return None
        checksum = _compute_checksum(init_model, data.to_feature_matrix, data.y)
        return previous if checksum == self._training_rows.checksum else None

    def _matches_weights(self, sampler: RowSampler, y: Array, weights: Float64Array | None) -> bool:
        options = self._make_forest_options()
        return matches_root_weights(self.ensemble_._trees, sampler, options, y, weights)

    def _check_out_of_bag_support(
        self,
        init_model: Ensemble | None,
        data: TrainingData,
        sampler: RowSampler,
        has_one_sampler: bool,
    ) -> None:
        keep_quantiles = self._make_forest_options().return_leaf_weights
        if init_model is not None and (self.oob_score or keep_quantiles):
            evaluator = OutOfBagEvaluator(init_model, sampler, self.n_jobs)
            if not (
                has_one_sampler
                and self._matches_weights(sampler, data.y, data.weights)
                and evaluator.matches_leaf_counts(data.to_feature_matrix())
            ):
                raise ValueError(
                    "With oob_score or keep_quantiles, a warm start requires the same X, y, "
                    "sample_weight, class_weight, bootstrap and max_samples as every previous fit. "
                    "Set warm_start=False."
                )
        if self.oob_score and not sampler.has_out_of_bag_rows:
            raise ValueError(
                "oob_score requires out-of-bag rows: set bootstrap=True, or max_samples below "
                f"{sampler.n_rows} rows; got bootstrap=False, max_samples={self.max_samples}."
            )

    def _build_forest(
        self,
        data: TrainingData,
        outputs: OutputLayout,
        sampler: RowSampler,
        init_model: Ensemble | None,
    ) -> ForestResult:
        """Add trees to those of `init_model` until there are `n_estimators`."""
        params = self._make_tree_params(data, outputs, is_random=self._splitter == "random")
        options = self._make_forest_options()
        task = functools.partial(build_tree_batches, outputs, params, sampler, options)
        init_trees = make_tree_arrays() if init_model is None else init_model._trees
        tree_indices = range(len(init_trees), self.n_estimators)
        with open_progress_bar(self.verbose, len(tree_indices), "tree") as update_progress:
            batches = run_tasks(
                task, data, tree_indices, self.n_jobs, BYTES_PER_ROW, update_progress
            )
            with contextlib.closing(batches):
                return concatenate_batches(init_trees, batches, self.n_estimators)

    def _build_quantile_forest(
        self,
        ensemble: Ensemble,
        data: TrainingData,
        sampler: RowSampler,
        leaf_weights: list[sparse.csr_array],
        is_warm_start: bool,
    ) -> QuantileForest | None:
        """Return None. Regressors override this for `keep_quantiles=True`."""
        return None

    def _compute_oob_score(self, target_info: TargetInfo, y: Array, raw: Float64Array) -> float:
        """Score the rows that were out of bag at least once; NaN if there are none."""
        has_prediction = ~np.isnan(raw[:, 0])
        if not has_prediction.any():
            return np.nan
        predictions = target_info.outputs.compute_predictions(raw[has_prediction])
        y_true = target_info.decode_targets(y[has_prediction])
        y_pred = target_info.decode_targets(predictions)
        metric = self.oob_score if callable(self.oob_score) else self._compute_metric
        return float(metric(y_true, y_pred))

    def _get_oob_raw_predictions(self) -> Float64Array:
        """Return one row per row of `X` in `fit`; NaN if never out of bag or of zero weight."""
        self._check_fitted()
        if self._oob_raw_predictions is None:
            raise AttributeError(
                "Out-of-bag predictions require a fit with oob_score=True; truncate removes them."
            )
        input_rows = self._training_rows.input_rows
        raw = np.full((self._training_rows.n_input_rows, self._outputs.width), np.nan)
        raw[slice(None) if input_rows is None else input_rows] = self._oob_raw_predictions
        return raw

    def _validate_training_rows(
        self, X: Any, y: ArrayLike | None, method_name: str
    ) -> tuple[OutOfBagEvaluator, FeatureMatrix, Array]:
        """Check that `X` and `y` are the training data, and encode the rows of positive weight."""
        matrix = self._encode_input(X)
        sampler, input_rows, n_input_rows, checksum = self._training_rows
        if sampler is None or not sampler.has_out_of_bag_rows:
            raise ValueError(
                f"{method_name} requires out-of-bag rows (bootstrap=True, or max_samples below "
                "the number of rows), and the same rows and sampling in every warm start."
            )
        targets, weights = validate_targets(X, matrix.n_rows, y, None, multi_output=True)
        has_weights = weights is not None  # only a Dataset has them
        encoded = self._encode_targets(FitInput(X, targets, weights), self._target_info, "y")
        targets = encoded.y
        weights = encoded.weights
        has_same_length = matrix.n_rows == n_input_rows
        if has_same_length and input_rows is not None:
            matrix = matrix.take_rows(input_rows)
            targets = targets[input_rows]
            weights = None if weights is None else weights[input_rows]
        evaluator = OutOfBagEvaluator(self.ensemble_, sampler, self.n_jobs)
        if not (
            has_same_length
            and _compute_checksum(self.ensemble_, matrix.take_rows, targets) == checksum
            and (not has_weights or self._matches_weights(sampler, targets, weights))
            and evaluator.matches_leaf_counts(matrix)
        ):
            raise ValueError(
                f"{method_name} requires X, y and any sample_weight of a Dataset to be those of "
                "the training rows, in the same order. For other rows, use score or "
                "sklearn.inspection.permutation_importance."
            )
        return evaluator, matrix, targets

    @compute_dask_arguments
    @fill_docstring(training_data=TRAINING_DATA_DOCS)
    def oob_errors(self, X: Any, y: ArrayLike | None = None) -> Float64Array:
        """Compute the out-of-bag error of the first 1, 2, ... trees, which `plot.oob_curve` shows.

        Parameters
        ----------
        $training_data

        Returns
        -------
        errors : ndarray of shape (n_estimators,)
            The unweighted error rate or mean squared error, averaged over the targets. Each entry
            covers the rows that are out of bag in at least one of its trees; NaN if there are none.
        """
        evaluator, matrix, targets = self._validate_training_rows(X, y, "oob_errors")
        return evaluator.compute_staged_losses(matrix, targets, self._outputs)

    @compute_dask_arguments
    @fill_docstring(training_data=TRAINING_DATA_DOCS)
    def oob_importances(self, X: Any, y: ArrayLike | None = None) -> Bunch:
        """Compute permutation importances on the out-of-bag rows of each tree.

        The importance of a feature in a tree is the increase in the tree's out-of-bag error rate or
        mean squared error when the feature is permuted.

        Parameters
        ----------
        $training_data

        Returns
        -------
        result : sklearn.utils.Bunch
            `feature_names`, and the arrays `importances_mean` and `importances_std` of shape
            (n_features,), which are the mean and standard deviation over the trees.
        """
        evaluator, matrix, targets = self._validate_training_rows(X, y, "oob_importances")
        importances = evaluator.compute_permutation_importances(
            matrix, targets, self._outputs, self._seed
        )
        return Bunch(
            feature_names=self.schema_.names,
            importances_mean=importances.mean(axis=1),
            importances_std=importances.std(axis=1),
        )

    def truncate(self, n_estimators: int) -> Self:
        """Return a copy of the fitted forest with only its first trees.

        The copy predicts as a forest that was fitted with this `n_estimators`. If trees are
        removed, it has no `oob_score_`, out-of-bag predictions or `predict_interval`, because those
        are computed from the training rows. A `fit` with `warm_start=True` restores them.

        Parameters
        ----------
        n_estimators : int
            Number of trees to keep, from 1 to the number of fitted trees.

        Returns
        -------
        truncated : object
            A fitted estimator of the same class. This estimator is unchanged.
        """
        ensemble = self._fitted_ensemble
        ParamConstraint(min_integer=1).check("n_estimators", n_estimators)
        if n_estimators > len(ensemble):
            raise ValueError(
                f"n_estimators={n_estimators} exceeds the {len(ensemble)} fitted trees."
            )
        truncated = copy.copy(self)
        params = {"n_estimators": int(n_estimators)}
        truncated.set_params(**params)
        truncated.resolved_params_ = self.resolved_params_ | params
        truncated._fit_params = self._fit_params | params
        if n_estimators == len(ensemble):
            return truncated
        # Views would keep the removed trees in memory.
        trees = copy.deepcopy(ensemble._trees.slice_trees(0, n_estimators))
        truncated.ensemble_ = ensemble._replace_trees(trees)
        truncated._oob_raw_predictions = None
        truncated.__dict__.pop("oob_score_", None)
        if self._quantile_forest is not None:
            truncated._quantile_forest = QuantileForest(
                y=self._quantile_forest.y,
                leaf_weights=self._quantile_forest.leaf_weights[: len(trees.left)],
                scaled_residuals=np.zeros(0),
                std_floor=0.0,
            )
        return truncated

    @property
    def estimators_(self) -> list[BaseCart]:
        """One fitted estimator per tree. The list is rebuilt on each access."""
        ensemble = self._fitted_ensemble
        names = self._tree_class().get_params()
        params = {name: value for name, value in self.resolved_params_.items() if name in names}
        params["splitter"] = self._splitter
        if params.get("class_weight") == "balanced_subsample":
            params["class_weight"] = "balanced"
        attributes = self._target_info.to_attributes()
        estimators = []
        for tree in ensemble._trees.iter_trees():
            estimator = self._tree_class(**params)
            model = self._outputs.build_ensemble(ensemble.schema, tree)
            estimator._set_fitted_state(model, self._seed, attributes)
            estimators.append(estimator)
        return estimators

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def apply(self, X: Any) -> Array:
        """Return the leaf that each row reaches in each tree.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        leaves : ndarray of shape (n_samples, n_estimators)
            Node indices within each tree.
        """
        return self._fitted_ensemble._find_leaves(self._encode_input(X), self.n_jobs)

    @fill_docstring(**SHARED_DOCS)
    def decision_path(self, X: Any) -> tuple[sparse.csr_matrix, Int64Array]:
        """Return the nodes that each row visits in each tree.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        indicator : scipy.sparse.csr_matrix of shape (n_samples, n_nodes)
            1 for each node on one of the row's paths. The nodes of all trees are concatenated.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Tree `i` has the columns `n_nodes_ptr[i]:n_nodes_ptr[i + 1]`.
        """
        leaves_by_tree = self.apply(X).T
        trees = self.ensemble_._trees
        paths = [
            build_decision_paths(tree.left, leaves)
            for tree, leaves in zip(trees.iter_trees(), leaves_by_tree, strict=True)
        ]
        return sparse.hstack(paths, "csr"), np.append(0, np.cumsum(trees.size))

    def _get_oob_metric_name(self) -> str:
        if callable(self.oob_score):
            return getattr(self.oob_score, "__name__", "custom score")
        return "accuracy" if is_classifier(self) else "R^2"

    def _describe_fit(self) -> SummaryRows:
        if hasattr(self, "oob_score_"):
            return [(f"out-of-bag {self._oob_metric_name}", f"{self.oob_score_:.6g}")]
        sampler = self._training_rows.sampler
        has_rows = sampler is not None and sampler.has_out_of_bag_rows
        reason = "fit with oob_score=True" if has_rows else "there are no out-of-bag rows"
        return [("out-of-bag score", f"not measured; {reason}")]

    def _get_serializable_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return params | {"oob_score": bool(params["oob_score"])}  # a callable cannot be saved

    def _export_fitted_state(self) -> dict[str, Any]:
        sampler = self._training_rows.sampler
        return super()._export_fitted_state() | {
            "bags": None if sampler is None else sampler.scalar_fields,
            "sampling_weights": None if sampler is None else sampler.sampling_weights,
            "kept": self._training_rows.input_rows,
            "oob_scores": self._oob_raw_predictions,
            "rows_hash": self._training_rows.checksum,
            "n_given": self._training_rows.n_input_rows,
            "oob_score": vars(self).get("oob_score_"),
            "oob_metric": self._oob_metric_name,
        }

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        super()._import_fitted_state(state)
        input_rows = state["kept"]
        n_input_rows = int(state["n_given"])
        n_rows = n_input_rows if input_rows is None else len(input_rows)
        check_invariant(0 < n_rows <= n_input_rows <= MAX_ROWS, "number of rows")
        if input_rows is not None:
            steps = np.diff(input_rows, prepend=-1, append=n_input_rows)
            is_increasing = steps.dtype == np.int64 and steps.ndim == 1 and steps.min() > 0
            check_invariant(is_increasing, "indices of weighted rows")
        self._training_rows = TrainingRows(
            sampler=_import_row_sampler(state, n_rows),
            input_rows=input_rows,
            n_input_rows=n_input_rows,
            checksum=str(state["rows_hash"]),
        )
        self._quantile_forest = None
        self._oob_metric_name = str(state.get("oob_metric", "score"))  # absent in format version 1
        self._oob_raw_predictions = state["oob_scores"]
        if self._oob_raw_predictions is not None:
            has_valid_shape = self._oob_raw_predictions.shape == (n_rows, self._outputs.width)
            check_invariant(has_valid_shape, "out-of-bag predictions")
            self.oob_score_ = float(state["oob_score"])
