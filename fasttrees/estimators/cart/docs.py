"""numpydoc text that decision trees and forests share. Each parameter is described once."""

import inspect
from typing import TypeVar

from sklearn.base import ClassifierMixin

from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.utils.docstrings import fill_docstring

Estimator = TypeVar("Estimator")

# `<default>` is replaced with the default value in the signature of the documented class.
_PARAMETERS = {
    "max_depth": """
        max_depth : int or None, default=<default>
            Maximum depth of a tree, at least 1. None is unlimited.
        """,
    "max_leaf_nodes": """
        max_leaf_nodes : int or None, default=<default>
            Maximum number of leaves of a tree, at least 2. With a limit, the tree is built best
            first, in order of impurity decrease. None is unlimited.
        """,
    "min_samples_split": """
        min_samples_split : int or float, default=<default>
            Minimum number of distinct rows that a node needs to be split. A float is a fraction of
            the training rows.
        """,
    "min_samples_leaf": """
        min_samples_leaf : int or float, default=<default>
            Minimum number of distinct rows in a leaf. A float is a fraction of the training rows.
        """,
    "min_weight_fraction_leaf": """
        min_weight_fraction_leaf : float, default=<default>
            Minimum fraction of a tree's total sample weight in a leaf, in [0, 0.5].
        """,
    "min_impurity_decrease": """
        min_impurity_decrease : float, default=<default>
            Minimum impurity decrease of a split, multiplied by the node's fraction of the total
            sample weight.
        """,
    "max_features": """
        max_features : int, float, {"sqrt", "log2"} or None, default=<default>
            Number of features sampled for each split: a count, a fraction of all features, a
            function of their number, or None for all. More are sampled until one has a valid split.
        """,
    "ccp_alpha": """
        ccp_alpha : float, default=<default>
            Complexity parameter of minimal cost-complexity pruning. A subtree is pruned if it
            decreases the weighted impurity by at most `ccp_alpha` per additional leaf. 0 disables
            this step.
        """,
    "splitter": """
        splitter : {"best", "random"}, default=<default>
            Whether to search all thresholds of each sampled feature, or one random threshold.
        """,
    "cv": """
        cv : int, cross-validation splitter or list of index pairs, default=<default>
            Folds that select `ccp_alpha_` if `pruning` is "cost_complexity" or "error_complexity".
            An integer gives shuffled folds, which are stratified for classification.
        """,
    "one_se": """
        one_se : bool, default=<default>
            Whether cross-validation selects the smallest subtree within one standard error of the
            minimum error, instead of the subtree with the minimum error.
        """,
    "validation_fraction": """
        validation_fraction : float, default=<default>
            Fraction of the rows, in (0, 1), that `pruning="reduced_error"` uses for validation if
            `fit` receives no `X_val`.
        """,
    "confidence": """
        confidence : float, default=<default>
            Confidence factor of `pruning="error_based"`, in (0, 1). Smaller values prune more.
        """,
    "m": """
        m : float or None, default=<default>
            Weight of the class prior in the m-estimate of `pruning="minimum_error"`. None uses
            Laplace's estimate.
        """,
    "class_weight": """
        class_weight : dict, list of dicts, "balanced" or None, default=<default>
            Weight of each class label, which multiplies `sample_weight`. A list has one dict per
            target. "balanced" gives all classes the same total weight. A forest with
            `bootstrap=True` instead samples rows in proportion to their class weight. Forests also
            accept "balanced_subsample", which samples uniformly and reweights each tree's sample.
        """,
    "n_estimators": """
        n_estimators : int, default=<default>
            Number of trees.
        """,
    "bootstrap": """
        bootstrap : bool, default=<default>
            Whether the rows of each tree are sampled with replacement.
        """,
    "max_samples": """
        max_samples : int, float or None, default=<default>
            Number of rows sampled for each tree. A float is a fraction of the training rows, and
            None is their number. It also applies if `bootstrap=False`.
        """,
    "oob_score": """
        oob_score : bool or callable, default=<default>
            Whether to predict each training row with the trees that did not sample it, and compute
            `oob_score_`. A callable `metric(y_true, y_pred)` replaces accuracy or R squared.
            Requires `bootstrap=True`, or `max_samples` below the number of rows.
        """,
    "warm_start": """
        warm_start : bool, default=<default>
            Whether `fit` adds trees to the fitted model, up to a total of `n_estimators`.
        """,
    "keep_quantiles": """
        keep_quantiles : bool, default=<default>
            Whether to store the training targets and the rows of each leaf, which
            `predict_quantiles` and `predict_interval` need. Requires a single target.
        """,
    "voting": """
        voting : {"soft", "hard"}, default=<default>
            Whether the forest averages the class probabilities of its trees, or one vote per tree.
            It takes effect in `fit`.
        """,
}

_REGRESSOR_PARAMETERS = {
    "criterion": """
        criterion : {"squared_error", "friedman_mse", "poisson"}, default=<default>
            Impurity measure. "friedman_mse" is equivalent to "squared_error". "poisson" requires
            non-negative targets.
        """,
    "pruning": """
        pruning : {"cost_complexity", "error_complexity", "reduced_error"} or None, default=None
            Pruning method. "cost_complexity" selects a subtree of the weakest-link sequence by
            cross-validation, and "error_complexity" is equivalent for regression. "reduced_error"
            prunes bottom-up against validation rows.
        """,
}

_CLASSIFIER_PARAMETERS = {
    "criterion": """
        criterion : str, default=<default>
            Impurity measure: "gini", "entropy" (or "log_loss"), "misclassification", or
            "gain_ratio", which is entropy with C4.5's selection among the features.
        """,
    "pruning": """
        pruning : str or None, default=None
            Pruning method. "cost_complexity" selects a subtree of the weakest-link sequence of the
            impurity by cross-validation, and "error_complexity" does so with the error rate.
            "reduced_error" prunes bottom-up against validation rows, "error_based" by C4.5's upper
            confidence limit on the error rate, and "minimum_error" by the expected error rate.
        """,
}

_ATTRIBUTES = {
    "cart_attributes": SHARED_DOCS["common_attributes"]
    + """
        n_outputs_ : int
            Number of targets seen during `fit`.
        """,
    "class_attributes": """
        classes_ : ndarray of shape (n_classes,) or list of ndarray
            The sorted class labels; one array per target if there are several.
        n_classes_ : int or ndarray of shape (n_outputs_,)
            Number of classes of each target.
        """,
    "tree_attributes": """
        tree_ : SklearnTree
            The node arrays, with the attribute names of scikit-learn's `tree_`.
        ccp_alpha_ : float
            The selected complexity parameter. Defined only after "cost_complexity" or
            "error_complexity" pruning.
        pruning_table_ : structured ndarray of shape (n_subtrees,)
            The `alpha`, `cp`, `n_leaves`, `train_error`, `cv_error` and `cv_se` of each subtree.
            Defined only if `fit` selected `ccp_alpha_` by cross-validation.
        """,
    "forest_attributes": """
        estimators_ : list of DecisionTreeRegressor or DecisionTreeClassifier
            One fitted estimator per tree. The list is rebuilt on each access.
        oob_score_ : float
            Unweighted score of the out-of-bag predictions. Defined only if `oob_score` is set.
        """,
    "oob_prediction_": """
        oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs_)
            Out-of-bag prediction of each training row, or NaN if the row was never out of bag or
            has zero weight. Defined only if `oob_score` is set.
        """,
    "oob_decision_function_": """
        oob_decision_function_ : ndarray of shape (n_samples, n_classes) or list of ndarray
            Out-of-bag class probabilities of each training row, or NaN if the row was never out of
            bag or has zero weight. Defined only if `oob_score` is set.
        """,
}


def _format_default(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def fill_estimator_docstring(estimator_class: type[Estimator]) -> type[Estimator]:
    """Fill a class docstring. ``$parameters`` becomes one item per parameter of its signature."""
    is_classifier = issubclass(estimator_class, ClassifierMixin)
    task_parameters = _CLASSIFIER_PARAMETERS if is_classifier else _REGRESSOR_PARAMETERS
    texts = SHARED_DOCS | _PARAMETERS | task_parameters
    items = [
        texts[name].rstrip().replace("<default>", _format_default(parameter.default))
        for name, parameter in inspect.signature(estimator_class.__init__).parameters.items()
        if name != "self"
    ]
    return fill_docstring(parameters="".join(items), **_ATTRIBUTES)(estimator_class)
