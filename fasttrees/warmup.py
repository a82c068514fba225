"""Ahead-of-time compilation of every kernel, by running small fits and predictions."""

import numpy as np
from scipy import sparse

from fasttrees import (
    BARTRegressor,
    DecisionTreeClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    explain,
)
from fasttrees.data.binning.fit_bin_mapper import SUBSAMPLE_SIZE
from fasttrees.data.feature_matrix import ArrayFeatureMatrix
from fasttrees.kernels.boosting.grower import grow_leaf_wise
from fasttrees.kernels.boosting.shard_histograms import (
    build_shard_histogram,
    compute_shard_node_stats,
)
from fasttrees.kernels.runtime.parallel_for import add_to_launch_state, get_driver_address
from fasttrees.model.derived_inputs import CalendarField

N_SMALL_ROWS = 2000


def _compile_classification_kernels() -> None:
    """Compile subsampled binning, the log losses, and batch and single-row prediction."""
    row_indices = np.arange(SUBSAMPLE_SIZE + 1)
    X = row_indices[:, None] % 5
    for n_classes in (2, 3):
        model = GradientBoostingClassifier(n_estimators=1).fit(X, row_indices % 5 % n_classes)
        model.predict_proba(X)
        model.predict_proba(X[:1])


def _compile_regression_kernels() -> None:
    """Compile the regression losses, row sampling, categories and both sparse bin layouts."""
    # One-hot data selects the sparse row-major layout. The large weights of the rare rows change
    # the default direction of some splits, which moves out-of-bag rows with missing values.
    category_codes = np.arange(N_SMALL_ROWS) % 32
    X = np.eye(32)[category_codes]
    X[1::97] = np.nan
    is_rare = category_codes == 0
    sample_weight = np.where(is_rare, 100, 1)
    for loss in ("squared_error", "huber", "quantile", "poisson"):
        model = GradientBoostingRegressor(
            loss=loss, n_estimators=9, subsample=0.2, sampling="uniform", min_samples_leaf=1
        )
        model.fit(X, is_rare, sample_weight)
    X_categories = category_codes[:, None]
    GradientBoostingRegressor(n_estimators=1, categorical_features=[0]).fit(X_categories, is_rare)
    X_sparse = sparse.eye_array(300, format="csr")
    GradientBoostingRegressor(n_estimators=1).fit(X_sparse, np.arange(300))


def _compile_shard_kernels() -> None:
    """Compile the worker-side kernels without Dask, from the local grower's argument types."""
    thread_context, grower, grower_params, grad_hess, integer = grow_leaf_wise.signatures[0][:5]
    compute_shard_node_stats.compile((thread_context, grower, grad_hess))
    build_shard_histogram.compile((thread_context, grower, grower_params, grad_hess, integer))


def _compile_cart_and_bart_kernels() -> None:
    """Compile tree growth, large-tree prediction, TreeSHAP, pruning and the BART sampler."""
    X = np.random.default_rng(0).random((N_SMALL_ROWS, 2))
    # Labels that are independent of X produce a tree too large for branchless prediction.
    forest = RandomForestClassifier(n_estimators=1).fit(X, np.arange(N_SMALL_ROWS) % 3)
    forest.predict(X)
    forest.decision_path(X)
    explain.shap_values(forest, X[:1])
    y = (X[:, 1] * 3).astype(int)
    RandomForestClassifier(n_estimators=1, class_weight={0: 2, 1: 1, 2: 1}).fit(X, y)
    DecisionTreeClassifier(pruning="cost_complexity").fit(X, y).prune("error_based")
    BARTRegressor(n_burn=0, n_draws=1, n_chains=1, sparse=True).fit(X, y)


def warm_up() -> None:
    """Compile every kernel and write it to the on-disk cache."""
    get_driver_address()
    add_to_launch_state(0)
    CalendarField(0, "hour").compute(ArrayFeatureMatrix(np.zeros((1, 1))))
    _compile_classification_kernels()
    _compile_regression_kernels()
    _compile_shard_kernels()  # requires grow_leaf_wise to be compiled
    _compile_cart_and_bart_kernels()
