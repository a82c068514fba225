"""Category interactions, category pairs and calendar fields in boosting."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import fasttrees
from fasttrees import Dataset, GradientBoostingRegressor, explain
from fasttrees.model.derived_inputs import CalendarField, CategoryPairTable
from tests.helpers import assert_same_model


def to_labels(codes):
    return np.char.add("id", codes.astype(str))


def compute_test_rmse(model, X, y, **fit_params):
    """Fit the first half of the rows, and evaluate the second."""
    half = len(y) // 2
    model.fit(X[:half], y[:half], **fit_params)
    return metrics.root_mean_squared_error(y[half:], model.predict(X[half:]))


def get_input_types(model):
    return {type(derived) for derived in model.ensemble_._feature_transform.derived_inputs}


@pytest.mark.slow
@pytest.mark.parametrize("category_count", [20, 90, 600])
def test_each_category_has_a_slope(category_count):
    rng = np.random.default_rng(category_count)
    codes = rng.integers(category_count, size=16_000)
    x = rng.normal(size=16_000)
    y = rng.normal(size=category_count)[codes] * x + rng.normal(0, 0.3, 16_000)
    X = pd.DataFrame({"x": x, "shop": to_labels(codes)})
    assert compute_test_rmse(GradientBoostingRegressor(learning_rate=0.15), X, y) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
@pytest.mark.parametrize("category_count", [50, 500])
def test_category_is_learned_beside_a_dominant_feature(loss, category_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(category_count, size=8000)
    x = rng.random(8000)
    y = 200 * x + rng.normal(0, 4, category_count)[codes] + rng.normal(size=8000)
    X = pd.DataFrame({"x": x, "shop": to_labels(codes)})
    assert compute_test_rmse(GradientBoostingRegressor(loss=loss, n_estimators=200), X, y) < 2.4


def test_quantile_follows_the_scale_of_each_category():
    rng = np.random.default_rng(0)
    codes = rng.integers(100, size=12_000)
    scales = rng.lognormal(size=100)[codes]
    y = scales * rng.normal(size=12_000)
    X = pd.DataFrame({"shop": to_labels(codes)})
    model = GradientBoostingRegressor(loss="quantile", quantile=0.9).fit(X[:6000], y[:6000])
    loss = metrics.mean_pinball_loss(y[6000:], model.predict(X[6000:]), alpha=0.9)
    assert loss < 1.1 * metrics.mean_pinball_loss(y[6000:], 1.2816 * scales[6000:], alpha=0.9)


def test_identifier_of_the_groups_is_not_memorized():
    rng = np.random.default_rng(0)
    groups = np.arange(8000) // 8
    x = rng.normal(size=1000)
    y = (x + rng.normal(size=1000))[groups]
    X = pd.DataFrame({"x": x[groups], "patient": to_labels(groups)})
    model = GradientBoostingRegressor().fit(X[:4000], y[:4000], groups=groups[:4000])
    assert model.feature_importances_[1] < 0.01
    assert model.score(X[4000:].assign(patient=None), y[4000:]) > 0.35
    refitted = GradientBoostingRegressor(**model.resolved_params_)
    assert_same_model(refitted.fit(X[:4000], y[:4000], groups=groups[:4000]), model)


def make_pair_data():
    rng = np.random.default_rng(0)
    codes = rng.integers(25, size=(3, 8000))
    y = rng.normal(size=(25, 25))[codes[0], codes[1]] + rng.normal(0, 0.5, 8000)
    return pd.DataFrame(dict(zip("abc", to_labels(codes), strict=True))), y


def make_hourly_data():
    times = pd.Series(pd.date_range("2023-05-01", periods=3000, freq="h"))
    noise = np.random.default_rng(0).normal(0, 0.5, 3000)
    y = 2.0 * times.dt.hour.between(8, 17) * (times.dt.day_of_week < 5) + noise
    return pd.DataFrame({"time": times}), y.to_numpy()


@pytest.mark.parametrize(
    ("make_data", "name", "input_type", "max_rmse"),
    [
        (make_pair_data, "category_pairs", CategoryPairTable, 0.65),
        (make_hourly_data, "calendar_features", CalendarField, 0.55),
    ],
)
def test_validation_selects_derived_features(make_data, name, input_type, max_rmse, tmp_path):
    X, y = make_data()
    model = GradientBoostingRegressor()
    assert compute_test_rmse(model, X, y) < max_rmse
    assert model.resolved_params_[name] is True
    assert input_type in get_input_types(model)
    assert len(model.feature_importances_) == X.shape[1]
    disabled = GradientBoostingRegressor(**{name: False}, n_estimators=3).fit(X, y)
    assert input_type not in get_input_types(disabled)

    half = len(y) // 2
    resumed = GradientBoostingRegressor(**model.resolved_params_ | {"warm_start": True})
    resumed.set_params(n_estimators=5).fit(Dataset(X[:half], y[:half])).save(tmp_path / "model")
    resumed = fasttrees.load(tmp_path / "model").set_params(n_estimators=model.n_estimators_)
    assert_array_equal(resumed.fit(X[:half], y[:half]).predict(X), model.predict(X))
    explanation = explain.shap_values(model, X[:20])
    assert_allclose(explanation.base_values + explanation.values.sum(1), model.predict(X[:20]))


@pytest.mark.parametrize("interaction_cst", ["no_interactions", [["a", "c"], ["b", "c"]]])
def test_pairs_honor_interaction_constraints(interaction_cst):
    X, y = make_pair_data()
    params = {"category_pairs": True, "interaction_cst": interaction_cst, "n_estimators": 20}
    model = GradientBoostingRegressor(**params).fit(X, y)
    assert (0, 1) not in model.ensemble_._feature_transform.feature_pairs


def test_monotonic_datetime_has_no_calendar_fields():
    X, y = make_hourly_data()
    model = GradientBoostingRegressor(monotonic_cst=[1], calendar_features=True, n_estimators=20)
    assert np.diff(model.fit(X, y).predict(X)).min() >= 0
