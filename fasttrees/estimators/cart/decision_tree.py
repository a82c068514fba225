"""DecisionTreeRegressor and DecisionTreeClassifier."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import Bunch

from fasttrees.data.binning.fit_bin_mapper import DEFAULT_MAX_BINS
from fasttrees.data.feature_matrix import Array
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.base import NON_NEGATIVE
from fasttrees.estimators.cart.base import (
    BaseCart,
    BaseCartClassifier,
    BaseCartRegressor,
    TargetInfo,
)
from fasttrees.estimators.cart.docs import fill_estimator_docstring
from fasttrees.estimators.cart.sklearn_tree import SklearnTree, build_sklearn_tree
from fasttrees.estimators.cross_validation import check_cv_param, make_folds, serialize_cv_param
from fasttrees.estimators.fit_input import (
    FitInput,
    compute_dask_arguments,
    validate_fit_input,
    validate_targets,
)
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.estimators.summary import SummaryRows
from fasttrees.estimators.training_data import build_training_data
from fasttrees.kernels.predict.tree_structure import NodeMask
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF, TreeArrays
from fasttrees.model.tree_structure import build_decision_paths, collapse_splits
from fasttrees.model.validation import check_invariant
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.cart.pruning import (
    PruningPath,
    ValidationSet,
    compute_error_based_costs,
    compute_minimum_error_costs,
    compute_node_risks,
    compute_pruning_path,
    find_nodes_to_prune,
    select_smallest_subtree,
)
from fasttrees.train.cart.pruning_cv import PRUNING_TABLE_DTYPE, compute_pruning_table, select_alpha
from fasttrees.train.cart.tree_builder import TreeBuilder, TreeSample
from fasttrees.train.validation_split import Fold
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.progress_bar import ProgressCallback, open_progress_bar
from fasttrees.utils.typing import Float64Array, RecordArray

MAX_EXACT_ROWS = 5000  # up to this many rows, max_bins="auto" gives one bin per distinct value
WEAKEST_LINK_METHODS = ("cost_complexity", "error_complexity")
# The arguments of `prune` that select the subtree, for each method. At most one may be passed.
_PRUNE_ARGUMENTS = {
    "cost_complexity": ["alpha", "n_leaves", "X"],
    "error_complexity": ["alpha", "n_leaves", "X"],
    "reduced_error": ["X"],
    "error_based": ["confidence"],
    "minimum_error": ["m"],
}
# Caches `tree_` outside the estimator, so that reading it does not change the estimator's state.
_SKLEARN_TREES: "weakref.WeakKeyDictionary[Ensemble, SklearnTree]" = weakref.WeakKeyDictionary()


class _PruningResult(NamedTuple):
    """The splits to prune and, for a weakest-link method, how they were selected."""

    is_pruned: NodeMask | None = None  # None leaves the tree unchanged
    alpha: float | None = None
    table: RecordArray | None = None


def _apply_pruning(model: Ensemble, outputs: OutputLayout, result: _PruningResult) -> Ensemble:
    if result.is_pruned is None:
        return model
    tree = collapse_splits(model._trees, result.is_pruned, outputs.width)
    return outputs.build_ensemble(model.schema, tree)


def _prune_by_reduced_error(
    tree: TreeArrays, outputs: OutputLayout, validation: ValidationSet
) -> _PruningResult:
    losses, _ = validation.compute_node_losses(tree, outputs)
    return _PruningResult(find_nodes_to_prune(tree, losses))


def _select_alpha_by_size(path: PruningPath, n_leaves: int) -> float:
    ParamConstraint(min_integer=1).check("n_leaves", n_leaves)
    return path.alphas[np.argmax(path.count_leaves() <= n_leaves)]


def _select_alpha_by_loss(path: PruningPath, node_losses: Float64Array) -> float:
    errors = path.sum_leaf_costs(node_losses, path.alphas)
    return path.alphas[select_smallest_subtree(errors, errors.min())]


@dataclass(kw_only=True, eq=False, repr=False)
class BaseDecisionTree(BaseCart):
    """Base class of single decision trees."""

    splitter: str = "best"
    pruning: str | None = None
    cv: object = 10
    one_se: bool = False
    validation_fraction: float = 0.25

    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "splitter": ParamConstraint(choices=("best", "random")),
        "pruning": ParamConstraint(choices=(None, *WEAKEST_LINK_METHODS, "reduced_error")),
        "one_se": ParamConstraint(choices=(True, False)),
        "validation_fraction": ParamConstraint(real_interval=(0, 1), brackets="()"),
    }

    def _check_params(self) -> None:
        super()._check_params()
        check_cv_param(self.cv)

    def _get_auto_max_bins(self, n_rows: int) -> int:
        return max(n_rows, DEFAULT_MAX_BINS) if n_rows <= MAX_EXACT_ROWS else DEFAULT_MAX_BINS

    @compute_dask_arguments
    @fill_docstring(**SHARED_DOCS)
    def fit(
        self,
        X: Any,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Build the tree, and prune it according to `ccp_alpha` and `pruning`.

        Parameters
        ----------
        $X_fit
        $y
        $sample_weight
        X_val : array-like, sparse matrix, dataframe or Dataset, default=None
            Validation data with the same features as `X`. Requires `pruning="reduced_error"`.
        $y_val
        $sample_weight_val
        groups : array-like of shape (n_samples,), default=None
            Group label of each row. All rows of a group are in the same fold of `cv`. Requires
            `pruning="cost_complexity"` or `pruning="error_complexity"`.

        Returns
        -------
        $returns_self
        """
        self._check_params()
        self._check_pruning_arguments(X_val, y_val, sample_weight_val, groups)
        seed = self._resolve_seed()
        fit_input = validate_fit_input(X, y, sample_weight, multi_output=True)
        fit_input, target_info = self._fit_targets(fit_input)
        outputs = target_info.outputs
        data = build_training_data(self, fit_input, None)
        stratify = outputs.is_classification
        if self.pruning == "reduced_error" and X_val is None:
            data = data.split_validation_rows(self.validation_fraction, stratify, seed)
        params = self._make_tree_params(data, outputs, is_random=self.splitter == "random")
        n_threads = resolve_n_threads(self.n_jobs)
        builder = TreeBuilder(
            data, outputs, params, n_threads, exact_thresholds=not params.is_random
        )
        folds = []
        if self.pruning in WEAKEST_LINK_METHODS:
            folds = make_folds(self.cv, fit_input, data, groups, stratify, seed)

        with open_progress_bar(self.verbose, 1 + len(folds), "tree") as update_progress:
            tree = self._build_tree(builder, seed)
            update_progress(1)
            model = outputs.build_ensemble(data.schema, tree)
            if self.pruning in WEAKEST_LINK_METHODS:
                result = self._prune_by_cv(tree, builder, folds, seed, update_progress)
            elif X_val is not None:
                validation = self._make_validation_set(
                    model, target_info, X_val, y_val, sample_weight_val, suffix="_val"
                )
                result = _prune_by_reduced_error(tree, outputs, validation)
            elif data.validation_mask is not None:
                rows = np.flatnonzero(data.validation_mask)
                validation = ValidationSet.from_training_data(model, data, rows, self.n_jobs)
                result = _prune_by_reduced_error(tree, outputs, validation)
            elif self.pruning in ("error_based", "minimum_error"):
                result = self._prune_by_error_estimate(tree, outputs, self.pruning, {})
            else:  # pruning=None, or too few rows to split off a validation set
                result = _PruningResult()

        model = _apply_pruning(model, outputs, result)
        self._set_fitted_state(model, seed, target_info.to_attributes(), max_bins=data.max_bins)
        self._set_pruning_attributes(result)
        return self

    def _check_pruning_arguments(
        self, X_val: object, y_val: object, sample_weight_val: object, groups: object
    ) -> None:
        if X_val is None and (y_val is not None or sample_weight_val is not None):
            raise ValueError("y_val and sample_weight_val require X_val; got X_val=None.")
        if X_val is not None and self.pruning != "reduced_error":
            raise ValueError(
                f"X_val requires pruning='reduced_error'; got pruning={self.pruning!r}."
            )
        if groups is not None and self.pruning not in WEAKEST_LINK_METHODS:
            raise ValueError(
                "groups is used only for the folds of cv. It requires pruning='cost_complexity' "
                f"or 'error_complexity'; got pruning={self.pruning!r}."
            )

    def _build_tree(self, builder: TreeBuilder, seed: int) -> TreeArrays:
        """Build the tree on all but the validation rows, and apply `ccp_alpha`."""
        data = builder.data
        counts = np.ones(len(data.y), np.uint32)
        if data.validation_mask is not None:
            counts[data.validation_mask] = 0
        tree = builder.build_trees([TreeSample(counts, seed)], use_all_threads=True).trees
        if not self.ccp_alpha:
            return tree
        is_pruned = compute_pruning_path(tree, builder.outputs).find_nodes_to_prune(self.ccp_alpha)
        return collapse_splits(tree, is_pruned, builder.outputs.width)

    def _prune_by_cv(
        self,
        tree: TreeArrays,
        builder: TreeBuilder,
        folds: list[Fold],
        seed: int,
        update_progress: ProgressCallback,
    ) -> _PruningResult:
        use_error_rate = self.pruning == "error_complexity"
        path = compute_pruning_path(tree, builder.outputs, use_error_rate)
        table = compute_pruning_table(builder, path, use_error_rate, folds, seed, update_progress)
        alpha = select_alpha(table, self.one_se)
        return _PruningResult(path.find_nodes_to_prune(alpha), alpha, table)

    def _prune_by_error_estimate(
        self, tree: TreeArrays, outputs: OutputLayout, method: str, options: dict[str, float | None]
    ) -> _PruningResult:
        """Apply "error_based" or "minimum_error", which only the classifier supports."""
        raise NotImplementedError

    def _make_validation_set(
        self,
        model: Ensemble,
        target_info: TargetInfo,
        X: Any,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        suffix: str,
    ) -> ValidationSet:
        """Validate user-supplied rows. `suffix` completes the argument names in error messages."""
        leaves = model._find_leaves(model._encode_input(X, self.handle_unknown), self.n_jobs)[:, 0]
        targets, weights = validate_targets(
            X, len(leaves), y, sample_weight, suffix, multi_output=True
        )
        encoded = self._encode_targets(FitInput(X, targets, weights), target_info, f"y{suffix}")
        return ValidationSet(leaves, encoded.y, encoded.weights)

    def _set_pruning_attributes(self, result: _PruningResult) -> None:
        """Set `ccp_alpha_` and `pruning_table_`, or delete them if `result` has none."""
        self.__dict__.pop("ccp_alpha_", None)
        self.__dict__.pop("pruning_table_", None)
        if result.alpha is not None:
            self.ccp_alpha_ = result.alpha
        if result.table is not None:
            self.pruning_table_ = result.table

    @compute_dask_arguments
    @fill_docstring(**SHARED_DOCS)
    def prune(
        self,
        method: str = "cost_complexity",
        X: Any = None,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        alpha: float | None = None,
        n_leaves: int | None = None,
        **options: float | None,
    ) -> Self:
        """Return a pruned copy of the fitted tree, without refitting.

        Parameters
        ----------
        method : str, default="cost_complexity"
            A value of the `pruning` parameter. "cost_complexity" and "error_complexity" require
            exactly one of `alpha`, `n_leaves` and `X`. "reduced_error" requires `X`.
        X : array-like, sparse matrix, dataframe or Dataset, default=None
            Validation data. The smallest subtree with the minimum error on it is selected.
        $y
        $sample_weight
        alpha : float, default=None
            Complexity parameter of the subtree in the weakest-link sequence.
        n_leaves : int, default=None
            Selects the largest subtree of that sequence with at most this many leaves.
        **options : float or None
            `confidence` for "error_based", or `m` for "minimum_error". The default is the
            estimator's parameter of the same name.

        Returns
        -------
        pruned : object
            A fitted estimator of the same class. This estimator is unchanged.
        """
        model = self._fitted_ensemble
        tree = model._trees
        outputs = self._outputs
        self._check_prune_arguments(
            method, {"X": X, "alpha": alpha, "n_leaves": n_leaves} | options
        )
        if X is not None:
            validation = self._make_validation_set(
                model, self._target_info, X, y, sample_weight, suffix=""
            )
        if method in WEAKEST_LINK_METHODS:
            path = compute_pruning_path(tree, outputs, use_error_rate=method == "error_complexity")
            if n_leaves is not None:
                alpha = _select_alpha_by_size(path, n_leaves)
            elif alpha is None:
                losses, _ = validation.compute_node_losses(tree, outputs)
                alpha = _select_alpha_by_loss(path, losses)
            NON_NEGATIVE.check("alpha", alpha)
            result = _PruningResult(path.find_nodes_to_prune(alpha), float(alpha))
        elif method == "reduced_error":
            result = _prune_by_reduced_error(tree, outputs, validation)
        else:
            result = self._prune_by_error_estimate(tree, outputs, method, options)
        pruned = copy.copy(self)
        pruned.ensemble_ = _apply_pruning(model, outputs, result)
        pruned._set_pruning_attributes(result)
        return pruned

    def _check_prune_arguments(self, method: str, arguments: dict[str, object]) -> None:
        choices = self._collect_param_constraints()["pruning"].choices
        methods = tuple(choice for choice in choices if choice is not None)
        ParamConstraint(choices=methods).check("method", method)
        accepted = _PRUNE_ARGUMENTS[method]
        passed = sorted(name for name, value in arguments.items() if value is not None)
        has_default = "X" not in accepted
        is_valid = (len(passed) == 1 and passed[0] in accepted) or (not passed and has_default)
        if not is_valid:
            raise ValueError(f"prune(method={method!r}) takes one of {accepted}; got {passed}.")

    @fill_docstring(**SHARED_DOCS)
    def cost_complexity_pruning_path(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Bunch:
        """Fit an unpruned clone of this estimator, and return its weakest-link sequence.

        Parameters
        ----------
        $X_fit
        $y
        $sample_weight

        Returns
        -------
        path : sklearn.utils.Bunch
            `ccp_alphas` holds the distinct complexity parameters at which splits are pruned, in
            increasing order. `impurities` holds the weighted leaf impurity of each subtree.
        """
        unpruned = clone(self).set_params(ccp_alpha=0.0, pruning=None).fit(X, y, sample_weight)
        path = compute_pruning_path(unpruned.ensemble_._trees, unpruned._outputs)
        return Bunch(ccp_alphas=path.alphas, impurities=path.compute_subtree_risks())

    @property
    def tree_(self) -> SklearnTree:
        """The node arrays, with the attribute names of scikit-learn's `tree_`."""
        ensemble = self._fitted_ensemble
        if ensemble not in _SKLEARN_TREES:
            _SKLEARN_TREES[ensemble] = build_sklearn_tree(ensemble, self._outputs)
        return _SKLEARN_TREES[ensemble]

    def get_depth(self) -> int:
        """Return the depth of the tree.

        Returns
        -------
        int
            The maximum number of splits between the root and a leaf.
        """
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """Return the size of the tree.

        Returns
        -------
        int
            The number of leaves.
        """
        return self._fitted_ensemble._n_leaves

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def apply(self, X: Any) -> Array:
        """Return the leaf that each row reaches.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        leaves : ndarray of shape (n_samples,)
            Node indices into the arrays of `tree_`.
        """
        return self._fitted_ensemble._find_leaves(self._encode_input(X), self.n_jobs)[:, 0]

    @fill_docstring(**SHARED_DOCS)
    def decision_path(self, X: Any) -> sparse.csr_matrix:
        """Return the nodes that each row visits.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        indicator : scipy.sparse.csr_matrix of shape (n_samples, n_nodes)
            1 for each node on the path from the root to the row's leaf.
        """
        return build_decision_paths(self._fitted_ensemble._trees.left, self.apply(X))

    def _describe_size(self) -> SummaryRows:
        rows = [*super()._describe_size(), ("depth", str(self.get_depth()))]
        if hasattr(self, "ccp_alpha_"):
            rows.append(("pruned at alpha", f"{self.ccp_alpha_:.6g}"))
        return rows

    def _describe_fit(self) -> SummaryRows:
        metric = "error rate" if self._outputs.is_classification else "mean squared error"
        rows: SummaryRows = []
        if hasattr(self, "pruning_table_"):
            (selected,) = self.pruning_table_[self.pruning_table_["alpha"] == self.ccp_alpha_]
            error = f"{selected['cv_error']:.6g} (standard error: {selected['cv_se']:.2g})"
            rows.append((f"cross-validated {metric}", error))
        tree = self.ensemble_._trees
        risks = compute_node_risks(tree, self._outputs, use_error_rate=True)
        if self.resolved_params_["criterion"] == "poisson":
            metric = "half Poisson deviance"
        return [*rows, (f"training {metric}", f"{risks[tree.left == LEAF].sum():.6g}")]

    def _get_serializable_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return params | {"cv": serialize_cv_param(params["cv"])}

    def _export_fitted_state(self) -> dict[str, Any]:
        state = super()._export_fitted_state()
        if hasattr(self, "ccp_alpha_"):
            state["ccp_alpha_"] = self.ccp_alpha_
        if hasattr(self, "pruning_table_"):
            state["pruning_table_"] = self.pruning_table_.tolist()
        return state

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        super()._import_fitted_state(state)
        check_invariant(len(self.ensemble_) == 1, "number of trees")
        if "ccp_alpha_" in state:
            self.ccp_alpha_ = float(state["ccp_alpha_"])
        if "pruning_table_" in state:
            records = [tuple(record) for record in state["pruning_table_"]]
            self.pruning_table_ = np.array(records, PRUNING_TABLE_DTYPE)
            check_invariant(np.sum(self.pruning_table_["alpha"] == self.ccp_alpha_) == 1, "alpha")


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class DecisionTreeRegressor(BaseDecisionTree, BaseCartRegressor):
    """A CART regression tree, for one or several targets.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $tree_attributes

    Examples
    --------
    >>> from fasttrees import DecisionTreeRegressor
    >>> model = DecisionTreeRegressor(max_depth=1).fit([[0], [1], [2], [3]], [1, 2, 7, 8])
    >>> model.predict([[0], [3]]).tolist()
    [1.5, 7.5]
    """

    criterion: str = "squared_error"


@fill_estimator_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class DecisionTreeClassifier(BaseDecisionTree, BaseCartClassifier):
    """A CART classification tree, for one or several targets.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $cart_attributes
    $class_attributes
    $tree_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fasttrees import DecisionTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DecisionTreeClassifier().fit(X, y).prune(n_leaves=3)
    >>> model.score(X, y)
    0.96
    """

    criterion: str = "gini"
    confidence: float = 0.25
    m: float | None = None

    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "pruning": ParamConstraint(choices=(None, *_PRUNE_ARGUMENTS)),
        "confidence": ParamConstraint(real_interval=(0, 1), brackets="()"),
        "m": NON_NEGATIVE._replace(choices=(None,)),
    }

    def _prune_by_error_estimate(
        self, tree: TreeArrays, outputs: OutputLayout, method: str, options: dict[str, float | None]
    ) -> _PruningResult:
        if method == "error_based":
            confidence = options.get("confidence", self.confidence)
            self._param_constraints["confidence"].check("confidence", confidence)
            assert confidence is not None
            costs = compute_error_based_costs(tree, outputs, confidence)
        else:
            m = options.get("m", self.m)
            self._param_constraints["m"].check("m", m)
            costs = compute_minimum_error_costs(tree, outputs, m)
        return _PruningResult(find_nodes_to_prune(tree, costs))
