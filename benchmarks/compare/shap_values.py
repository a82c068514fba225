"""Time to compute SHAP values and SHAP interaction values."""

import functools

import xgboost
from shap import TreeExplainer

from benchmarks.asv.shap_format import convert_to_shap_model
from benchmarks.compare.adapters import FASTTREES, fit_library
from benchmarks.compare.process import measure_min_time
from benchmarks.compare.tasks import as_forest_task, make_dense_task
from fasttrees.explain import shap_interactions, shap_values

PEERS = ("XGBoost", "LightGBM", "shap")


def _measure_row(label, X, fasttrees_explainer, **peer_explainers):
    seconds = {}
    for library, explain_rows in ({FASTTREES: fasttrees_explainer} | peer_explainers).items():
        explain_rows(X[:64])
        seconds[library], _ = measure_min_time(functools.partial(explain_rows, X))
    ratio = min(seconds[peer] for peer in peer_explainers) / seconds[FASTTREES]
    cells = [f"{seconds[name]:.3g} s" if name in seconds else "" for name in (FASTTREES, *PEERS)]
    return [label, f"**{ratio:.1f}x**", *cells]


def compare_shap(data_directory, row_filter):
    yield ["Model and rows", "Ratio", FASTTREES, *PEERS]
    task = make_dense_task(200_000, test_count=20_000)
    model = fit_library(FASTTREES, task).model
    xgboost_model = fit_library("XGBoost", task).model.get_booster()
    lightgbm_model = fit_library("LightGBM", task).model
    for row_count in (20_000, 100):
        yield _measure_row(
            f"Boosting, {row_count:,} rows",
            task.X_test[:row_count],
            lambda X: shap_values(model, X),
            XGBoost=lambda X: xgboost_model.predict(xgboost.DMatrix(X), pred_contribs=True),
            LightGBM=lambda X: lightgbm_model.predict(X, pred_contrib=True),
        )
    yield _measure_row(
        "Boosting, interactions of 1,000 rows",
        task.X_test[:1000],
        lambda X: shap_interactions(model, X),
        XGBoost=lambda X: xgboost_model.predict(xgboost.DMatrix(X), pred_interactions=True),
    )
    forest = fit_library(FASTTREES, as_forest_task(make_dense_task(20_000), 10)).model
    tree_explainer = TreeExplainer(convert_to_shap_model(forest.ensemble_))
    yield _measure_row(
        "10 full trees of 20,000 rows, 500 rows",
        task.X_test[:500],
        lambda X: shap_values(forest, X),
        shap=lambda X: tree_explainer.shap_values(X, check_additivity=False),
    )
