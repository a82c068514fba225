"""Pruning, out-of-bag and learning curves, and the MCMC trace."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingRegressor

import fasttrees
from fasttrees import plot
from tests.helpers import fit_estimator, make_class_labels, make_regression_data
from tests.plot.helpers import render_text


@pytest.mark.parametrize(
    ("estimator_class", "params", "y_label", "has_training_curve"),
    [
        (fasttrees.DecisionTreeRegressor, {}, "mean squared error", True),
        (fasttrees.DecisionTreeRegressor, {"criterion": "poisson"}, "mean squared error", False),
        (fasttrees.DecisionTreeClassifier, {}, "error rate", False),
        (fasttrees.DecisionTreeClassifier, {"pruning": "error_complexity"}, "error rate", True),
    ],
)
def test_pruning_curve_has_one_quantity(estimator_class, params, y_label, has_training_curve):
    X, y = make_regression_data()
    model = fit_estimator(estimator_class, X, y + 20, **{"pruning": "cost_complexity"} | params)
    ax = plot.pruning(model)
    rendered_text = render_text(ax)
    assert f"selected: {model.get_n_leaves()} leaves" in rendered_text
    assert ax.get_ylabel() == y_label
    assert ("training" in rendered_text) == has_training_curve
    assert_array_equal(ax.lines[0].get_ydata(), model.pruning_table_["cv_error"])


@pytest.mark.parametrize("n_classes", [None, 2, 3])
def test_oob_curve_matches_forests_of_each_size(n_classes):
    X, y = make_regression_data()
    if n_classes is None:
        model = fasttrees.RandomForestRegressor(oob_score=lambda a, b: np.mean((a - b) ** 2))
    else:
        model = fasttrees.RandomForestClassifier(oob_score=lambda a, b: np.mean(a != b))
        y = make_class_labels(y, n_classes)
    expected = [clone(model).set_params(n_estimators=n).fit(X, y).oob_score_ for n in range(1, 6)]
    model.set_params(n_estimators=5, oob_score=False).fit(X, y)
    assert_allclose(plot.oob_curve(model, X, y).lines[0].get_xydata().T, [range(1, 6), expected])
    with pytest.raises(ValueError, match="oob_errors requires X, y"):
        plot.oob_curve(model, X[::-1], y[::-1])


def test_learning_curve_shows_every_set_past_the_selected_round():
    X, y = make_regression_data()
    model = fasttrees.GradientBoostingRegressor(learning_rate=0.8, eval_metrics=["r2"])
    model.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:], eval_sets={"_$a$": (X, y)})
    ax = plot.learning_curve(model)
    *curves, marker = ax.lines
    assert ax.get_ylabel() == "mean squared error"
    assert "_$a$" in render_text(ax)
    for curve, scores in zip(curves, model.evals_result_.values(), strict=True):
        assert_array_equal(-curve.get_ydata(), scores["neg_mean_squared_error"])
    rounds, losses = curves[1].get_data()
    assert marker.get_xdata()[0] == model.n_estimators_ < rounds[-1]
    assert losses[rounds == model.n_estimators_] == -model.validation_score_[-1]
    r2_curve = plot.learning_curve(model, metric="r2").lines[1]
    assert_array_equal(r2_curve.get_ydata(), model.evals_result_["validation"]["r2"])
    with pytest.raises(ValueError, match="metric must be"):
        plot.learning_curve(model, metric="accuracy")


def test_learning_curve_without_evals_result_uses_the_score_attributes():
    model = fit_estimator(fasttrees.GradientBoostingRegressor, *make_regression_data())
    model.evals_result_ = {}
    ax = plot.learning_curve(model)
    assert ax.get_ylabel() == "mean squared error"
    assert_array_equal(ax.lines[1].get_ydata(), -model.validation_score_[1:])


def test_learning_curve_of_an_imported_model_is_an_error():
    source = GradientBoostingRegressor(n_estimators=2).fit(*make_regression_data())
    with pytest.raises(ValueError, match="no recorded scores"):
        plot.learning_curve(fasttrees.import_model(source))


def test_regressor_trace_plots_sigma():
    model = fit_estimator(fasttrees.BARTRegressor, *make_regression_data())
    assert_array_equal(plot.trace(model).lines[1].get_ydata(), model.sigma_[1])


def test_classifier_trace_plots_leaf_counts():
    model = fit_estimator(fasttrees.BARTClassifier, *make_regression_data())
    assert "leaves" in render_text(plot.trace(model))


@pytest.mark.parametrize(
    ("plot_function", "estimator_class"),
    [
        (plot.pruning, fasttrees.BARTRegressor),
        (plot.learning_curve, fasttrees.DecisionTreeRegressor),
        (lambda model: plot.oob_curve(model, None), fasttrees.DecisionTreeRegressor),
        (plot.trace, fasttrees.GradientBoostingRegressor),
    ],
)
def test_other_estimator_family_is_rejected(plot_function, estimator_class):
    model = fit_estimator(estimator_class, *make_regression_data())
    with pytest.raises(ValueError, match="model must be"):
        plot_function(model)
