"""Partial dependence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import inspection

import fasttrees
from fasttrees.explain import dependence, partial_dependence
from tests.helpers import (
    fit_estimator,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    predict_scores,
)


def replace_first_column(X, value):
    return np.column_stack([np.full(len(X), value), X[:, 1:]])


@pytest.mark.parametrize("features", [[1], [0, 2]])
def test_matches_scikit_learn_brute_force(estimator, features, monkeypatch):
    monkeypatch.setattr(dependence, "ENTRY_BATCH_SIZE", 0)
    X, y = make_regression_data(300)
    X = X.round()
    weights = np.arange(300) % 3
    model = fit_estimator(estimator, X, y)
    actual = partial_dependence(model, X, features, individual=True, sample_weight=weights)
    expected = inspection.partial_dependence(model, X, features, kind="both", sample_weight=weights)
    assert_allclose(np.concatenate(actual.grid_values), np.concatenate(expected.grid_values))
    assert_allclose(actual.average, expected.average, atol=1e-6)
    assert_allclose(actual.individual, expected.individual, atol=1e-6)


def test_multiclass_average_spans_row_batches(multiclass, monkeypatch):
    monkeypatch.setattr(dependence, "ENTRY_BATCH_SIZE", 0)
    X, y = make_regression_data(1500)
    model = make_estimator(multiclass, n_estimators=5).fit(X, np.digitize(y, [-1, 1]))
    result = partial_dependence(model, X, 0, grid_resolution=3)
    (grid,) = result.grid_values
    assert_allclose(grid[[0, -1]], np.percentile(X[:, 0], [0, 100]))
    expected = [model.predict_proba(replace_first_column(X, value)).mean(axis=0) for value in grid]
    assert_allclose(result.average.T, expected)


def test_grids_contain_categories_and_datetimes(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal)
    result = partial_dependence(model, frame, ["city", "day"], grid_resolution=4)
    city = result.grid_values[0][1]
    day = result.grid_values[1][2]
    assert city == "Oslo"
    assert day.dtype.kind == "M"
    expected = predict_scores(model, frame.assign(city=city, day=day)).mean()
    assert result.average[0, 1, 2] == pytest.approx(expected, abs=1e-6)


def test_bart_band_matches_quantiles_of_draws():
    X, y = make_regression_data()
    model = fit_estimator(fasttrees.BARTRegressor, X, y)
    result = partial_dependence(model, X, "x0", grid_resolution=2, level=0.8)
    draws = model.predict_draws(replace_first_column(X, result.grid_values[0][1]))
    assert_allclose(result.band[0, :, 1], np.quantile(draws.mean(axis=1), [0.1, 0.9]))


@pytest.mark.parametrize("features", ["age", [0, 0], [0, 1, 2], []])
def test_invalid_features_are_rejected(features):
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="features"):
        partial_dependence(fasttrees.DecisionTreeRegressor().fit(X, y), X, features)


def test_grid_spans_an_outlier_and_still_resolves_the_other_rows():
    X, y = make_regression_data()
    X[0, 0] = 1e6
    model = fasttrees.DecisionTreeRegressor(max_depth=3).fit(X, y)
    (grid,) = partial_dependence(model, X, 0).grid_values
    assert_allclose(grid[[0, -1]], [X[:, 0].min(), 1e6])
    assert len(np.unique(grid)) == 100
    assert np.count_nonzero(grid < 10) == 50
    (grid,) = partial_dependence(model, X, 0, percentiles=(0.05, 0.95)).grid_values
    assert_allclose(grid[[0, -1]], np.percentile(X[:, 0], [5, 95]))


@pytest.fixture(scope="module")
def mixed_model():
    frame, signal = make_mixed_frame()
    return fasttrees.DecisionTreeRegressor().fit(frame, signal), frame


def test_custom_values_are_used_in_their_order(mixed_model):
    model, frame = mixed_model
    custom_values = {
        "city": ["Oslo", None],
        "price": np.array([1e3, -5, np.nan], np.float32),
        "day": frame["day"].dropna()[:3],
    }
    for name, values in custom_values.items():
        result = partial_dependence(model, frame, name, custom_values={name: values})
        expected = [model.predict(frame.assign(**{name: value})).mean() for value in values]
        assert_allclose(result.average[0], expected)
    result = partial_dependence(model, frame, ["city", "price"], custom_values={0: ["Oslo"]})
    assert result.n_omitted_categories == [frame["city"].nunique() - 1, 0]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"custom_values": ["Oslo"]}, "must be a dict"),
        ({"custom_values": {"city": "Oslo"}}, "non-empty sequence"),
        ({"custom_values": {"city": ["Atlantis"]}}, "'Atlantis'"),
        ({"custom_values": {"price": [1]}}, "not in features"),
        ({"percentiles": (5, 95)}, "percentiles must be"),
    ],
)
def test_invalid_grid_params_are_rejected(mixed_model, params, message):
    with pytest.raises(ValueError, match=message):
        partial_dependence(*mixed_model, "city", **params)
