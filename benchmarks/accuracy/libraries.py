"""Each library's default fit: only the objective, the seed and the thread count are set.

Every function takes a `Problem` and returns predictions for its test rows, or None if the library
lacks the objective. Libraries are imported on use, so a run of fasttrees alone needs no peer.
"""

import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.problem import TWEEDIE_POWER

FASTTREES = "fasttrees"
DEFAULT_PEERS = ("catboost", "lightgbm", "scikit-learn")
REGULARIZED_LIGHTGBM = "lightgbm-regularized"
SKLEARN_MAX_CATEGORIES = 255
CALENDAR_FIELDS = ("hour", "day_of_week", "day", "day_of_year")


def encode_for_peers(X):
    """Convert strings to pandas categories, and datetimes to seconds and calendar features.

    No peer accepts datetime columns, so they get the features that a user would derive.
    """
    columns = {}
    for name, column in X.items():
        if pd.api.types.is_datetime64_any_dtype(column):
            columns[name] = (column - column.min()).dt.total_seconds()
            for field in CALENDAR_FIELDS:
                columns[f"{name}_{field}"] = getattr(column.dt, field)
        elif pd.api.types.is_numeric_dtype(column):
            columns[name] = column
        else:
            columns[name] = column.astype("category")
    # LightGBM rejects punctuation in feature names.
    return pd.DataFrame({f"x{index}": column for index, column in enumerate(columns.values())})


def _get_categorical_names(X):
    return list(X.select_dtypes("category"))


def _replace_with_codes(X, names):
    return X.assign(**{name: X[name].cat.codes for name in names})


def _fit_model(model, X, problem, **fit_parameters):
    return model.fit(
        problem.select_train_rows(X),
        problem.select_train_rows(problem.y),
        sample_weight=problem.select_train_rows(problem.sample_weight),
        **fit_parameters,
    )


def _predict_test_rows(model, X, problem):
    X_test = problem.select_test_rows(X)
    return model.predict_proba(X_test) if problem.is_classification else model.predict(X_test)


def run_fasttrees(problem, thread_count, **parameters):
    from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor

    if problem.is_classification:
        model = GradientBoostingClassifier()
    else:
        model = GradientBoostingRegressor(loss=problem.objective)
    if problem.objective == "quantile":
        model.set_params(quantile=problem.quantile)
    if problem.objective == "tweedie":
        model.set_params(tweedie_power=TWEEDIE_POWER)
    model.set_params(**{"n_jobs": thread_count, "random_state": 0} | parameters)
    _fit_model(model, problem.X, problem, groups=problem.select_train_rows(problem.groups))
    return _predict_test_rows(model, problem.X, problem)


def _create_lightgbm_model(problem, thread_count):
    from lightgbm import LGBMClassifier, LGBMRegressor

    parameters = {"n_jobs": thread_count, "random_state": 0, "verbose": -1}
    if problem.is_classification:
        return LGBMClassifier(**parameters)
    if problem.objective == "quantile":
        parameters["alpha"] = problem.quantile
    if problem.objective == "tweedie":
        parameters["tweedie_variance_power"] = TWEEDIE_POWER
    aliases = {"squared_error": "l2", "absolute_error": "l1"}
    return LGBMRegressor(objective=aliases.get(problem.objective, problem.objective), **parameters)


def run_lightgbm(problem, thread_count):
    X = encode_for_peers(problem.X)
    model = _fit_model(_create_lightgbm_model(problem, thread_count), X, problem)
    return _predict_test_rows(model, X, problem)


def run_regularized_lightgbm(problem, thread_count):
    """Choose `cat_smooth` and the round count on the last fifth of the training rows; refit."""
    import lightgbm

    X = encode_for_peers(problem.X)
    model = _create_lightgbm_model(problem, thread_count).set_params(
        learning_rate=0.03,
        n_estimators=3000,
        min_child_samples=50,
        reg_lambda=10,
        colsample_bytree=0.5,
        subsample=0.8,
        subsample_freq=1,
    )
    fit_rows = slice(problem.train_count * 4 // 5)
    validation_rows = slice(fit_rows.stop, problem.train_count)
    weights = problem.sample_weight
    candidates = []
    for cat_smooth in (10, 50, 200):
        model.set_params(cat_smooth=cat_smooth, cat_l2=cat_smooth).fit(
            X[fit_rows],
            problem.y[fit_rows],
            sample_weight=None if weights is None else weights[fit_rows],
            eval_X=(X[validation_rows],),
            eval_y=(problem.y[validation_rows],),
            eval_sample_weight=None if weights is None else [weights[validation_rows]],
            callbacks=[lightgbm.early_stopping(100, verbose=False)],
        )
        (validation_loss,) = model.best_score_["valid_0"].values()
        candidates.append((validation_loss, cat_smooth, model.best_iteration_))
    _, cat_smooth, round_count = min(candidates)
    model.set_params(cat_smooth=cat_smooth, cat_l2=cat_smooth, n_estimators=round_count)
    return _predict_test_rows(_fit_model(model, X, problem), X, problem)


def run_catboost(problem, thread_count):
    from catboost import CatBoostClassifier, CatBoostRegressor

    loss_functions = {
        "squared_error": "RMSE",
        "absolute_error": "MAE",
        "quantile": f"Quantile:alpha={problem.quantile}",
        "poisson": "Poisson",
        "tweedie": f"Tweedie:variance_power={TWEEDIE_POWER}",
    }
    parameters = {"thread_count": thread_count, "verbose": False, "allow_writing_files": False}
    if problem.is_classification:
        model = CatBoostClassifier(**parameters)
    elif problem.objective in loss_functions:
        model = CatBoostRegressor(loss_function=loss_functions[problem.objective], **parameters)
    else:
        return None
    X = encode_for_peers(problem.X)
    categorical_names = _get_categorical_names(X)
    X = _replace_with_codes(X, categorical_names)  # CatBoost rejects missing categories.
    _fit_model(model, X, problem, cat_features=categorical_names)
    return _predict_test_rows(model, X, problem)


def run_sklearn(problem, thread_count):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    if problem.objective == "tweedie":
        return None
    if problem.is_classification:
        model = HistGradientBoostingClassifier(random_state=0)
    else:
        model = HistGradientBoostingRegressor(
            loss=problem.objective, quantile=problem.quantile, random_state=0
        )
    X = encode_for_peers(problem.X)
    high_cardinality_names = [
        name
        for name in _get_categorical_names(X)
        if problem.select_train_rows(X[name]).nunique() > SKLEARN_MAX_CATEGORIES
    ]
    X = _replace_with_codes(X, high_cardinality_names)
    with threadpool_limits(thread_count, "openmp"):
        return _predict_test_rows(_fit_model(model, X, problem), X, problem)


LIBRARIES = {
    FASTTREES: run_fasttrees,
    "catboost": run_catboost,
    "lightgbm": run_lightgbm,
    "scikit-learn": run_sklearn,
    REGULARIZED_LIGHTGBM: run_regularized_lightgbm,
}
