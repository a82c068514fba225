"""The "auto" parameters that boosting selects from the data."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import assert_same_model, make_regression_data


@pytest.mark.slow
def test_additive_target_gets_small_trees():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 10))
    model = GradientBoostingRegressor().fit(X, X.sum(axis=1) + rng.normal(size=3000))
    assert model.resolved_params_["max_leaf_nodes"] == 6


@pytest.mark.slow
def test_fine_structure_gets_large_trees():
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(20_000, 5))
    y = rng.normal(size=5**5)[X @ 5 ** np.arange(5)] + rng.normal(0, 0.1, 20_000)
    model = GradientBoostingRegressor(callbacks=[lambda progress: True]).fit(X, y)
    assert model.resolved_params_["max_leaf_nodes"] > 100


def test_search_on_a_subset_of_the_rows_is_reproducible(monkeypatch):
    monkeypatch.setattr("fasttrees.estimators.boosting.auto_params.HOLDOUT_ROW_THRESHOLD", 1000)
    monkeypatch.setattr("fasttrees.estimators.boosting.search.MAX_TRAINING_ROWS", 500)
    X, y = make_regression_data(2000)
    model = GradientBoostingRegressor().fit(X, y)
    assert_same_model(GradientBoostingRegressor(**model.resolved_params_).fit(X, y), model)
    assert model.score(*make_regression_data(seed=1)) > 0.88


@pytest.mark.slow
def test_absolute_error_fits_a_large_step():
    rng = np.random.default_rng(0)
    X = rng.random((8000, 5))
    y = 3.0 * (X[:, 0] > 0.3) + 100 * (X[:, 0] > 0.7) + rng.exponential(size=8000)
    model = GradientBoostingRegressor(loss="absolute_error").fit(X[:4000], y[:4000])
    assert metrics.mean_absolute_error(y[4000:], model.predict(X[4000:])) < 0.95


def test_huber_delta_follows_the_residuals_of_each_target():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 3))
    y = 40 * X[:, :2] + rng.normal(size=(3000, 2)) * [1, 5]
    y[::25] += 500
    model = GradientBoostingRegressor(loss="huber", n_estimators=5).fit(X, y)
    assert model.resolved_params_["huber_delta"] == pytest.approx([1.4, 7], rel=0.25)
    assert_same_model(GradientBoostingRegressor(**model.resolved_params_).fit(X, y), model)
    with pytest.raises(ValueError, match="huber_delta has 3 values"):
        model.set_params(huber_delta=[1, 2, 3]).fit(X, y)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_unit_of_one_target_does_not_affect_another(loss):
    X, signal = make_regression_data(1000)
    y = np.exp(np.c_[signal, np.random.default_rng(1).normal(size=1000)] / 2)
    model = GradientBoostingRegressor(loss=loss, learning_rate=0.2)
    expected = model.fit(X, y).predict(X)[:, 0]
    assert metrics.r2_score(expected, model.fit(X, y * [1, 2.0**20]).predict(X)[:, 0]) > 0.999


@pytest.mark.parametrize("scoring", ["f1", "accuracy"])
def test_flat_metric_falls_back_to_the_loss(scoring):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    y = rng.random(3000) < special.expit(0.4 * X.sum(axis=1) - 3.3)
    model = GradientBoostingClassifier(scoring=scoring, learning_rate=0.1).fit(X, y)
    assert model.n_estimators_ > 5


def test_constant_label_does_not_prolong_a_multilabel_fit():
    X, signal = make_regression_data(1000)
    label = signal + 3 * np.random.default_rng(1).normal(size=1000) > 0
    model = GradientBoostingClassifier().fit(X, np.c_[label, np.zeros(1000, bool)])
    assert model.n_estimators_ < 2 * GradientBoostingClassifier().fit(X, label).n_estimators_
