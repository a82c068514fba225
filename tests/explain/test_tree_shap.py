"""SHAP values and SHAP interaction values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasttrees
from benchmarks.asv.shap_format import convert_to_shap_model
from fasttrees.explain import shap_interactions, shap_values
from tests import oracles
from tests.helpers import (
    CLASSIFIERS,
    REGRESSORS,
    fit_estimator,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
)

# BARTClassifier supports neither three classes nor sample weights.
WEIGHTED_ESTIMATORS = [
    estimator for estimator in REGRESSORS + CLASSIFIERS if estimator is not fasttrees.BARTClassifier
]


def assert_sums_to_raw_predictions(explanation, model, X):
    totals = explanation.values.sum(axis=1) + explanation.base_values
    assert_allclose(totals, model.ensemble_.predict_raw(X), atol=1e-9)


@pytest.mark.bounds_checked
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32 - 1), estimator_class=st.sampled_from(WEIGHTED_ESTIMATORS))
def test_values_and_interactions_match_oracle(seed, estimator_class):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, [3, 12, 30, 2], (150, 4)).astype(float)
    y = (X[:, 0] * X[:, 3] + X[:, 1] % 3 + (X[:, 2] > 9)).astype(int) % rng.choice([2, 3])
    X[rng.random(X.shape) < 0.05] = np.nan
    model = make_estimator(estimator_class, n_estimators=2, max_depth=5, categorical_features=[1])
    if estimator_class is fasttrees.BARTRegressor:
        model.set_params(n_burn=30, n_draws=2, n_chains=1)
    model.fit(X, y, rng.lognormal(size=150))
    explanation = shap_values(model, X[:70])
    interactions = shap_interactions(model, X[:70])
    for row in (0, 69):
        expected_base, expected_values, expected_interactions = oracles.compute_shap_values(
            model.ensemble_, X[row]
        )
        assert_allclose(explanation.base_values[row], expected_base.squeeze(), atol=1e-12)
        assert_allclose(explanation.values[row], expected_values.squeeze(), atol=1e-12)
        assert_allclose(interactions.values[row], expected_interactions.squeeze(), atol=1e-12)


def test_values_are_additive_on_mixed_frame(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal)
    explanation = shap_values(model, frame)
    assert_sums_to_raw_predictions(explanation, model, frame)
    assert explanation.values.shape == (600, 5)
    assert explanation.feature_names == list(frame)
    expected_cities_and_days = [[None, frame.day[0]], [frame.city[1], frame.day[1]]]
    assert explanation.data[:2, ::4].tolist() == expected_cities_and_days
    assert_array_equal(shap_values(model, frame.iloc[7].to_dict()).values[0], explanation.values[7])
    assert_array_equal(shap_values(model.set_params(n_jobs=1), frame).values, explanation.values)


@pytest.mark.bounds_checked
def test_values_are_additive_at_depth_sixty():
    X = np.r_[np.eye(70), np.zeros((1, 70))]
    model = fasttrees.DecisionTreeRegressor().fit(X, np.r_[1.1 ** np.arange(70), 0])
    assert model.get_depth() >= 60
    X_test = np.r_[X, np.random.default_rng(0).random((50, 70)) < 0.05]
    explanation = shap_values(model, X_test)
    assert_sums_to_raw_predictions(explanation, model, X_test)
    assert_array_equal(shap_values(model, sparse.csr_array(X_test)).values, explanation.values)


@pytest.mark.bounds_checked
def test_values_with_target_encoding_exposure_and_multiple_outputs():
    X, signal = make_regression_data(3000)
    X[:, 2] = np.arange(3000) % 300
    X[:, 3] = np.exp(X[:, 3])
    y = np.exp(np.c_[signal + X[:, 2] % 2, signal] / 2) * X[:, 3:]
    model = fasttrees.GradientBoostingRegressor(
        loss="poisson", exposure=3, n_estimators=9, categorical_features=[2]
    ).fit(X, y)
    explanation = shap_values(model, X)
    assert_sums_to_raw_predictions(explanation, model, X)
    assert explanation.values.shape == (3000, 4, 2)
    assert explanation.values[:, 2, 0].any()
    assert not explanation.values[:, 3].any()


@pytest.mark.parametrize(
    "estimator_class", [fasttrees.GradientBoostingRegressor, fasttrees.RandomForestRegressor]
)
def test_values_match_shap_package(estimator_class):
    import shap

    X, y = make_regression_data(500, 6)
    # shap compares in float32, so the offset keeps values away from the thresholds.
    X = X.round(1) + 2.0**-10
    X[::9, 1] = np.nan
    model = estimator_class(n_estimators=5).fit(X, y)
    reference = shap.TreeExplainer(convert_to_shap_model(model.ensemble_))
    assert_allclose(shap_values(model, X).values, reference.shap_values(X), atol=1e-9)
    expected_interactions = reference.shap_interaction_values(X[:9])
    assert_allclose(shap_interactions(model, X[:9]).values, expected_interactions, atol=1e-9)


def test_result_above_size_limit_is_rejected():
    X = sparse.eye_array(2000, format="csr")
    model = fasttrees.DecisionTreeRegressor(max_depth=2).fit(X, np.arange(2000))
    with pytest.raises(ValueError, match="SHAP values in one call"):
        shap_interactions(model, X)


def test_unfitted_model_is_rejected():
    with pytest.raises(TypeError, match="fitted"):
        shap_values(fasttrees.DecisionTreeRegressor(), np.eye(2))
