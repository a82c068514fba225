"""Continuing a boosting fit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fasttrees import GradientBoostingRegressor
from tests.helpers import (
    assert_same_model,
    compute_model_loss,
    make_deterministic_booster,
    make_regression_data,
)


def test_warm_start_equals_one_long_fit(task):
    estimator_class, X, y = task
    params = {"subsample": 0.8, "max_features": 0.6, "sampling": "gradient"}
    model = make_deterministic_booster(
        estimator_class, n_estimators=5, warm_start=True, **params
    ).fit(X, y)
    model.set_params(n_estimators=12).fit(X, y).fit(X, y)
    expected_model = make_deterministic_booster(estimator_class, n_estimators=12, **params).fit(
        X, y
    )
    assert_same_model(model, expected_model)
    assert_array_equal(model.train_score_, expected_model.train_score_)
    with pytest.raises(ValueError, match="n_estimators=3 is below"):
        model.set_params(n_estimators=3).fit(X, y)


def test_warm_start_on_other_rows(task):
    estimator_class, X, y = task
    model = make_deterministic_booster(estimator_class, n_estimators=5, warm_start=True).fit(
        X[:500], y[:500]
    )
    is_new_row = (X.city != "Lima").values
    model.set_params(n_estimators=20).fit(X[is_new_row][X.columns[::-1]], y[is_new_row])
    assert -model.train_score_[-1] == pytest.approx(
        compute_model_loss(model, X[is_new_row], y[is_new_row]), rel=1e-5
    )


def test_warm_start_on_all_zero_targets():
    X, y = make_regression_data()
    model = make_deterministic_booster(
        GradientBoostingRegressor, n_estimators=5, warm_start=True
    ).fit(X, y)
    assert np.abs(model.set_params(n_estimators=100).fit(X, 0 * y).predict(X)).mean() < 0.02


def test_a_warm_start_does_not_validate_on_rows_that_it_has_seen():
    (X, y), (X_val, y_val) = make_regression_data(), make_regression_data(seed=1)
    model = GradientBoostingRegressor(n_estimators=5, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="has seen the rows"):
        model.set_params(n_estimators="auto").fit(X, y)
    assert model.fit(X, y, X_val=X_val, y_val=y_val).n_estimators_ > 20
    with pytest.raises(ValueError, match="number of outputs"):
        model.set_params(n_estimators=999).fit(X, np.c_[y, y])
