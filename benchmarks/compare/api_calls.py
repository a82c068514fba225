"""Every public call of fasttrees, with its equivalent in each peer."""

import functools
import importlib
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import inspection
from sklearn.model_selection import GridSearchCV

import fasttrees
from benchmarks.compare import api_tasks, bart
from benchmarks.compare.adapters import FASTTREES, fit_library
from benchmarks.compare.api_tasks import make_array_task, make_frame_task, make_regression_task
from fasttrees import explain

MODEL_ROW_COUNT = 20_000  # Training rows of the models whose methods are timed.
BOOSTING_PEERS = ("LightGBM", "XGBoost", "CatBoost")
LIGHTGBM_AND_XGBOOST = ("LightGBM", "XGBoost")
FOREST_PEERS = ("oneDAL", "scikit-learn")
SKLEARN = ("scikit-learn",)


class ApiCall(NamedTuple):
    prepare: Callable  # Takes (library, row_count) and returns the function to time.
    peers: tuple[str, ...]
    max_row_count: int = sys.maxsize


def _make_task_factory(make_data, family, params=None, **fields):
    """Return a function from a row count to a task. The largest tables get fewer trees."""

    def make_task(row_count):
        if row_count > MODEL_ROW_COUNT:
            estimator_count = 5 if family == "boosting" else 2
        else:
            estimator_count = 100 if family == "boosting" else 20
        return make_data(row_count)._replace(
            family=family,
            estimator_count=estimator_count,
            library_params=dict.fromkeys((FASTTREES, *SKLEARN), params or {}),
            **fields,
        )

    return make_task


def _make_fit_call(make_task, peers, max_row_count=sys.maxsize):
    def prepare_fit(library, row_count):
        return functools.partial(fit_library, library, make_task(row_count))

    return ApiCall(prepare_fit, peers, max_row_count)


def _make_model_call(
    make_task, peers, use_model, max_row_count=sys.maxsize, make_input=None, overrides=None
):
    """Time `use_model(model, X, y)`, including the peer's conversion of `X`.

    `overrides` maps a library to its replacement for `use_model`. `make_input` supplies `X` and
    `y` if their format differs from the training data's.
    """
    get_adapter = functools.cache(lambda library: fit_library(library, make_task(MODEL_ROW_COUNT)))

    def prepare_call(library, row_count):
        adapter = get_adapter(library)
        task = (make_input or make_task)(row_count)
        function = (overrides or {}).get(library, use_model)
        return lambda: function(adapter.model, adapter.convert_input(task.X), task.y)

    return ApiCall(prepare_call, peers, max_row_count)


def _make_method_caller(method_name):
    return lambda model, X, y: getattr(model, method_name)(X)


def _consume_staged_predictions(model, X, y):
    deque(model.staged_predict_proba(X), 0)


def _compute_sklearn_dependence(model, X, y):
    """The faster method="recursion" returns log-odds over the training rows, a different result."""
    return inspection.partial_dependence(model, X, [2], method="brute")


def _compute_xgboost_shap_values(model, X, y):
    matrix = importlib.import_module("xgboost").DMatrix(X)
    return model.get_booster().predict(matrix, pred_contribs=True)


def _make_persistence_call(make_task, peers, operation):
    """Time "save" or "load". Peers use pickle, which wraps their binary formats."""

    def prepare_operation(library, row_count):
        model = fit_library(library, make_task(row_count)).model
        directory = tempfile.TemporaryDirectory()  # The closures keep it from being deleted.

        def save_model():
            path = Path(directory.name, "model")
            if library == FASTTREES:
                model.save(path)
            else:
                path.write_bytes(pickle.dumps(model))

        def load_model():
            path = Path(directory.name, "model")
            return fasttrees.load(path) if library == FASTTREES else pickle.loads(path.read_bytes())

        save_model()
        return load_model if operation == "load" else save_model

    return ApiCall(prepare_operation, peers, MODEL_ROW_COUNT)


def _create_decision_tree(library, **params):
    module = importlib.import_module(FASTTREES if library == FASTTREES else "sklearn.tree")
    return module.DecisionTreeClassifier(**params)


def _prepare_pruning(library, row_count):
    """scikit-learn searches only five values of `ccp_alpha`."""
    task = make_array_task(row_count)
    if library == FASTTREES:
        estimator = _create_decision_tree(library, pruning="cost_complexity")
    else:
        grid = {"ccp_alpha": np.geomspace(1e-4, 1e-2, 5)}
        estimator = GridSearchCV(_create_decision_tree(library), grid, cv=10, n_jobs=-1)
    return functools.partial(estimator.fit, task.X, task.y)


def _prepare_pruning_path(library, row_count):
    task = make_array_task(row_count)
    tree = _create_decision_tree(library)
    return functools.partial(tree.cost_complexity_pruning_path, task.X, task.y)


def _prepare_importances(library, row_count):
    task = _make_task_factory(make_array_task, "forest")(row_count)
    model = fit_library(library, task).model
    if library == FASTTREES:
        return lambda: model.oob_importances(task.X, task.y)
    return lambda: inspection.permutation_importance(model, task.X, task.y, n_repeats=1)


def _fit_quantile_forest(library, task):
    params = {"n_estimators": 20, "min_samples_leaf": 5, "max_features": 0.5, "n_jobs": -1}
    if library == FASTTREES:
        return fasttrees.RandomForestRegressor(keep_quantiles=True, **params).fit(task.X, task.y)
    estimator_class = importlib.import_module("quantile_forest").RandomForestQuantileRegressor
    return estimator_class(max_samples_leaf=None, **params).fit(task.X, task.y)


def _prepare_quantile_fit(library, row_count):
    return functools.partial(_fit_quantile_forest, library, make_regression_task(row_count))


def _prepare_quantile_prediction(library, row_count):
    model = _fit_quantile_forest(library, make_regression_task(MODEL_ROW_COUNT))
    predict_quantiles = model.predict_quantiles if library == FASTTREES else model.predict
    return functools.partial(predict_quantiles, make_regression_task(row_count).X, [0.9])


def _prepare_binning(library, row_count):
    task = make_array_task(row_count)
    module = importlib.import_module(library.lower())
    return {
        FASTTREES: lambda: module.Dataset(task.X, task.y),
        "LightGBM": lambda: module.Dataset(task.X, task.y, params={"verbose": -1}).construct(),
        "XGBoost": lambda: module.QuantileDMatrix(task.X, task.y),
    }[library]


def _make_bart_call(class_count):
    def prepare_sampler(library, row_count):
        task = make_array_task(row_count, class_count)
        task = task._replace(X_test=task.X[:200])
        draw_count = 50 if row_count <= MODEL_ROW_COUNT else 3
        return functools.partial(bart.SAMPLERS[library], task, draw_count)

    return ApiCall(prepare_sampler, ("dbarts",))


def _make_subprocess_call(statement):
    """Time a new interpreter that imports a classifier as `Model` and runs `statement`."""
    imports = {
        FASTTREES: "from fasttrees import GradientBoostingClassifier as Model",
        "LightGBM": "from lightgbm import LGBMClassifier as Model",
        "XGBoost": "from xgboost import XGBClassifier as Model",
    }

    def prepare_subprocess(library, row_count):
        code = f"{imports[library]}; import numpy as np; row_count = {row_count}; {statement}"
        command = [sys.executable, "-c", code]
        return functools.partial(subprocess.run, command, check=True, capture_output=True)

    return ApiCall(prepare_subprocess, LIGHTGBM_AND_XGBOOST, max_row_count=200)


def _build_input_format_calls():
    """Return the fit and predict calls of boosting and forests on every kind of input."""
    data_factories = {
        "array": make_array_task,
        "regression": make_regression_task,
        "10 classes": functools.partial(make_array_task, class_count=10),
        "weights": api_tasks.make_weighted_task,
        "1,000 columns": api_tasks.make_wide_task,
        "sparse": api_tasks.make_sparse_task,
        "pandas with strings": make_frame_task,
        "Polars with strings": functools.partial(make_frame_task, table_format="polars"),
        "Arrow with strings": functools.partial(make_frame_task, table_format="arrow"),
    }
    calls = {}
    for family, peers in (("boosting", BOOSTING_PEERS), ("forest", FOREST_PEERS)):
        title = family.capitalize()
        for label, make_data in data_factories.items():
            make_task = _make_task_factory(make_data, family)
            is_slow = label == "1,000 columns" or (label == "sparse" and family == "forest")
            max_row_count = MODEL_ROW_COUNT if is_slow else sys.maxsize
            calls[f"{title} fit, {label}"] = _make_fit_call(make_task, peers, max_row_count)
            if label != "weights":
                predict = _make_method_caller(
                    "predict" if label == "regression" else "predict_proba"
                )
                calls[f"{title} predict, {label}"] = _make_model_call(
                    make_task, peers, predict, max_row_count
                )
    return calls


def _build_boosting_calls():
    make_task = _make_task_factory(make_array_task, "boosting")
    return {
        "Boosting predict, dicts": _make_model_call(
            _make_task_factory(make_frame_task, "boosting"),
            LIGHTGBM_AND_XGBOOST,
            _make_method_caller("predict_proba"),
            MODEL_ROW_COUNT,
            make_input=functools.partial(make_frame_task, table_format="records"),
        ),
        "Boosting score": _make_model_call(
            make_task, LIGHTGBM_AND_XGBOOST, lambda model, X, y: model.score(X, y)
        ),
        "Boosting stages": _make_model_call(
            make_task, ("CatBoost", *SKLEARN), _consume_staged_predictions
        ),
        "Boosting apply": _make_model_call(
            make_task,
            ("XGBoost", "CatBoost"),
            _make_method_caller("apply"),
            overrides={"CatBoost": _make_method_caller("calc_leaf_indexes")},
        ),
        "Boosting save": _make_persistence_call(make_task, BOOSTING_PEERS, "save"),
        "Boosting load": _make_persistence_call(make_task, BOOSTING_PEERS, "load"),
        "Boosting SHAP values": _make_model_call(
            make_task,
            ("XGBoost",),
            lambda model, X, y: explain.shap_values(model, X),
            MODEL_ROW_COUNT,
            overrides={"XGBoost": _compute_xgboost_shap_values},
        ),
        "Boosting partial dependence": _make_model_call(
            make_task,
            SKLEARN,
            lambda model, X, y: explain.partial_dependence(model, X, [2]),
            MODEL_ROW_COUNT,
            overrides={"scikit-learn": _compute_sklearn_dependence},
        ),
        "Dataset": ApiCall(_prepare_binning, LIGHTGBM_AND_XGBOOST),
    }


def _build_forest_calls():
    make_task = _make_task_factory(make_array_task, "forest")
    return {
        "Forest fit, out-of-bag score": _make_fit_call(
            _make_task_factory(make_array_task, "forest", {"oob_score": True}), FOREST_PEERS
        ),
        "Forest out-of-bag importances": ApiCall(_prepare_importances, SKLEARN, MODEL_ROW_COUNT),
        "Forest fit, quantiles": ApiCall(
            _prepare_quantile_fit, ("quantile-forest",), MODEL_ROW_COUNT
        ),
        "Forest quantiles": ApiCall(
            _prepare_quantile_prediction, ("quantile-forest",), MODEL_ROW_COUNT
        ),
        "Forest apply": _make_model_call(make_task, SKLEARN, _make_method_caller("apply")),
        "Forest decision paths": _make_model_call(
            make_task, SKLEARN, _make_method_caller("decision_path"), MODEL_ROW_COUNT
        ),
        "Forest save": _make_persistence_call(make_task, FOREST_PEERS, "save"),
        "Forest load": _make_persistence_call(make_task, FOREST_PEERS, "load"),
        "Extra trees fit": _make_fit_call(
            _make_task_factory(make_array_task, "extra trees"), FOREST_PEERS
        ),
        "Extra trees fit, regression": _make_fit_call(
            _make_task_factory(make_regression_task, "extra trees"), FOREST_PEERS
        ),
        "Bagging fit": _make_fit_call(
            _make_task_factory(make_array_task, "forest", max_features=1.0), FOREST_PEERS
        ),
    }


def _build_tree_calls():
    make_task = _make_task_factory(make_array_task, "tree")
    return {
        "Tree fit": _make_fit_call(make_task, SKLEARN),
        "Tree fit, regression": _make_fit_call(
            _make_task_factory(make_regression_task, "tree"), SKLEARN
        ),
        "Tree fit, depth 4": _make_fit_call(
            _make_task_factory(make_array_task, "tree", {"max_depth": 4}), SKLEARN
        ),
        "Tree predict": _make_model_call(make_task, SKLEARN, _make_method_caller("predict")),
        "Tree decision paths": _make_model_call(
            make_task, SKLEARN, _make_method_caller("decision_path")
        ),
        "Tree pruning path": ApiCall(_prepare_pruning_path, SKLEARN, MODEL_ROW_COUNT),
        "Tree pruned by cross-validation": ApiCall(_prepare_pruning, SKLEARN, MODEL_ROW_COUNT),
    }


def build_api_calls():
    """Return every `ApiCall`, by its label in the table."""
    return {
        **_build_input_format_calls(),
        **_build_boosting_calls(),
        **_build_forest_calls(),
        **_build_tree_calls(),
        "BART fit and draws, regression": _make_bart_call(class_count=0),
        "BART fit and draws, two classes": _make_bart_call(class_count=2),
        "Import": _make_subprocess_call(""),
        "Import and first fit": _make_subprocess_call(
            "X = np.random.rand(row_count, 9); "
            "Model(n_estimators=100).fit(X, X[:, 0] > 0.5).predict(X)"
        ),
    }
