"""The scores and parameters that `summary` reports."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, mean_poisson_deviance, mean_squared_error

import fasttrees
from tests.helpers import fit_estimator, make_mixed_frame, make_regression_data


def get_section(model, heading):
    return dict(model.summary().sections[heading])


def test_task_comes_first_and_features_are_sorted_by_importance(estimator):
    model = fit_estimator(estimator, *make_mixed_frame(), n_estimators=3)
    sections = model.summary().sections
    task = "classification, 2 classes: 0, 1" if hasattr(model, "classes_") else "regression"
    assert sections["Model"][0] == ("task", task)
    importances = [float(row[2]) for row in sections["Features"][1:]]
    assert importances == sorted(importances, reverse=True)


@pytest.mark.parametrize(
    ("estimator_class", "oob_score", "metric"),
    [
        (fasttrees.RandomForestRegressor, True, "R^2"),
        (fasttrees.RandomForestClassifier, True, "accuracy"),
        (fasttrees.RandomForestClassifier, f1_score, "f1_score"),
    ],
)
def test_saved_forest_names_its_metric(estimator_class, oob_score, metric, tmp_path):
    model = fit_estimator(estimator_class, *make_regression_data(), oob_score=oob_score)
    model.save(tmp_path / "model")
    rows = get_section(fasttrees.load(tmp_path / "model"), "Model")
    assert rows[f"out-of-bag {metric}"] == f"{model.oob_score_:.6g}"


@pytest.mark.parametrize(
    ("criterion", "metric", "compute_error"),
    [
        ("gini", "error rate", lambda y, predictions: np.mean(y != predictions)),
        ("squared_error", "mean squared error", mean_squared_error),
        ("poisson", "half Poisson deviance", lambda *arrays: mean_poisson_deviance(*arrays) / 2),
    ],
)
def test_tree_reports_its_training_error(criterion, metric, compute_error):
    X, signal = make_regression_data()
    y = np.digitize(signal, [-1, 1]) + 1
    task = "Classifier" if criterion == "gini" else "Regressor"
    model = getattr(fasttrees, f"DecisionTree{task}")(criterion=criterion, max_depth=2).fit(X, y)
    actual = float(get_section(model, "Model")[f"training {metric}"])
    assert actual == pytest.approx(compute_error(y, model.predict(X)), rel=1e-5)


@pytest.mark.parametrize(
    ("estimator_class", "params", "listed", "omitted"),
    [
        (fasttrees.DecisionTreeClassifier, {}, "criterion", "cv one_se confidence m max_depth"),
        (fasttrees.DecisionTreeClassifier, {"pruning": "error_based"}, "confidence", "cv n_jobs"),
        (fasttrees.DecisionTreeRegressor, {"pruning": "cost_complexity"}, "cv", "handle_unknown"),
        (
            fasttrees.GradientBoostingRegressor,
            {"loss": "quantile", "n_estimators": 2, "max_leaf_nodes": None},
            "quantile max_leaf_nodes",
            "huber_delta tweedie_power validation_fraction tol category_pairs exposure",
        ),
    ],
)
def test_only_applicable_params_are_listed(estimator_class, params, listed, omitted):
    model = fit_estimator(estimator_class, *make_regression_data(), **params)
    names = set(get_section(model, "Parameters"))
    assert set(listed.split()) <= names
    assert set(omitted.split()) <= set(model.resolved_params_) - names
