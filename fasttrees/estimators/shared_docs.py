"""numpydoc text that several estimator families share.

Decorate a class or method with ``@fill_docstring(**SHARED_DOCS)`` and write ``$name`` on its own
line. Each entry is a complete numpydoc item: the name, the type and the description.
"""

_PARAMETERS = {
    "categorical_features": """
        categorical_features : "from_dtype" or array-like, default="from_dtype"
            Additional columns to treat as categorical, given as names, indices or a boolean
            mask. String and categorical columns are always categorical.
        """,
    "handle_unknown": """
        handle_unknown : {"missing", "error"}, default="missing"
            How prediction handles a category that was not seen in training: treat it as a
            missing value, or raise a ValueError.
        """,
    "max_bins": """
        max_bins : "auto" or int, default="auto"
            Maximum number of bins of a numeric feature, at least 2. "auto" is 255, except that a
            single tree on up to 5,000 rows gets one bin per distinct value, and a forest with
            few features gets up to 4,000 bins.
        """,
    "n_jobs": """
        n_jobs : int or None, default=None
            Number of threads for fitting and prediction. None and -1 use all available cores,
            -2 all but one, and so on. The fitted model does not depend on it.
        """,
    "random_state": """
        random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=0
            Seed in [0, 2**32 - 1], or a generator from which `fit` samples one seed. None uses
            NumPy's global random state.
        """,
    "verbose": """
        verbose : "auto" or bool, default="auto"
            Whether `fit` shows a progress bar. "auto" shows it after two seconds, and only in a
            terminal or notebook.
        """,
    "monotonic_cst": """
        monotonic_cst : array-like of shape (n_features,), dict or None, default=None
            Monotonic constraint of each feature: 1 for increasing, -1 for decreasing and 0 for
            none. A dict maps feature names or indices to constraints. Requires one numeric
            target or two classes, and does not apply to unordered categorical features.
        """,
}

_METHOD_ARGUMENTS = {
    "X_fit": """
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            Training data: a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table,
            a dict of columns, a Dask collection or a `Dataset`. It may contain missing values
            and categorical columns.
        """,
    "X_predict": """
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            Input rows, in any format that `fit` accepts, or one row as a dict, or a list of such
            dicts. Columns are matched by name if both `X` and the training data have column
            names, and by position otherwise.
        """,
    "y": """
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Target values or class labels. None uses the targets stored in `X`, which must then
            be a `Dataset`.
        """,
    "y_single_output": """
        y : array-like of shape (n_samples,), default=None
            Target values or class labels. None uses the targets stored in `X`, which must then
            be a `Dataset`.
        """,
    "sample_weight": """
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None uses the weights stored in `X` if it is a
            `Dataset` that has them, and equal weights otherwise.
        """,
    "X_val": """
        X_val : array-like, sparse matrix, dataframe or Dataset, default=None
            Validation data with the same features as `X`. A `Dataset` must share the bins of the
            training data: build it with ``reference=`` set to the training `Dataset`.
        """,
    "y_val": """
        y_val : array-like of shape (n_val_samples,) or (n_val_samples, n_outputs), default=None
            Targets of `X_val`. None uses those stored in `X_val`, which must then be a `Dataset`.
        """,
    "sample_weight_val": """
        sample_weight_val : array-like of shape (n_val_samples,), default=None
            Non-negative weight of each row of `X_val`.
        """,
    "groups": """
        groups : array-like of shape (n_samples,), default=None
            Group label of each row. When `X` is split for validation, all rows of a group are
            assigned to the same side of the split.
        """,
}

_ATTRIBUTES = {
    "ensemble_": """
        ensemble_ : Ensemble
            The fitted trees.
        """,
    "schema_": """
        schema_ : Schema
            The `names`, `kinds` and `levels` (categories) of the features.
        """,
    "n_features_in_": """
        n_features_in_ : int
            Number of features seen during `fit`.
        """,
    "feature_names_in_": """
        feature_names_in_ : ndarray of shape (n_features_in_,)
            Feature names seen during `fit`. Defined only if all column names are strings.
        """,
    "feature_importances_": """
        feature_importances_ : ndarray of shape (n_features_in_,)
            Each feature's fraction of the total gain of all splits; in BART, its fraction of
            the number of splits.
        """,
    "resolved_params_": """
        resolved_params_ : dict
            The parameter values that `fit` used, including the seed and the values that it
            selected for "auto".
        """,
}

_CLASSIFIER_ATTRIBUTES = {
    "classes_": """
        classes_ : ndarray of shape (n_classes,)
            The sorted class labels.
        """,
}

_RETURN_VALUES = {
    "returns_self": """
        self : object
            The fitted estimator. If `fit` raises an exception, the estimator is unchanged.
        """,
    "returns_predictions": """
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predicted values.
        """,
    "returns_labels": """
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The most probable class of each row.
        """,
    "returns_probabilities": """
        probabilities : ndarray of shape (n_samples, n_classes)
            The probability of each class, in the order of `classes_`.
        """,
}


def _join_items(*items: str) -> str:
    return "".join(item.rstrip() for item in items)


_BASE_PARAMETER_NAMES = (
    "categorical_features",
    "handle_unknown",
    "max_bins",
    "n_jobs",
    "random_state",
    "verbose",
)

SHARED_DOCS: dict[str, str] = {
    **_PARAMETERS,
    **_METHOD_ARGUMENTS,
    **_ATTRIBUTES,
    **_CLASSIFIER_ATTRIBUTES,
    **_RETURN_VALUES,
    # The parameters of BaseTreeEstimator, in the order of its signature.
    "common_parameters": _join_items(*(_PARAMETERS[name] for name in _BASE_PARAMETER_NAMES)),
    # The fitted attributes that every estimator has.
    "common_attributes": _join_items(*_ATTRIBUTES.values()),
}
