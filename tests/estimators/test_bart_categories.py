"""Tests of BART on features with hundreds of categories of a few rows each."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasttrees import BARTClassifier, BARTRegressor, Dataset

SHORT_CHAIN_PARAMS = {"n_burn": 300, "n_draws": 30, "thin": 3, "n_chains": 1}


def make_store_data(effect_std, noise_seed, n_stores=600, rows_per_store=4):
    """Return X, noisy targets and the true mean. The stores' effects do not depend on the seed."""
    rng = np.random.default_rng(noise_seed)
    stores = rng.permutation(n_stores * rows_per_store) % n_stores
    price, area = rng.normal(size=(2, len(stores)))
    effects = np.random.default_rng(100).normal(0, effect_std, n_stores)
    X = pd.DataFrame({"price": price, "store": [f"s{store}" for store in stores], "area": area})
    true_mean = 2 * price + np.sin(area) + effects[stores]
    return X, true_mean + rng.normal(size=len(stores)), true_mean


def compute_rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.mark.parametrize("init", ["root", "greedy"])
def test_regressor_learns_small_categories_beside_numeric_features(init):
    X, y, _ = make_store_data(effect_std=2, noise_seed=0)
    X_test, _, true_mean = make_store_data(effect_std=2, noise_seed=1)
    model = BARTRegressor(init=init, **SHORT_CHAIN_PARAMS).fit(X, y)
    # The mean of a store's 4 rows has a standard error of 0.5. Ignoring the store gives 2.
    assert compute_rmse(model, X_test, true_mean) < 0.6


def test_classifier_learns_small_categories():
    users = np.arange(2000) % 400
    X = pd.DataFrame({"user": [f"u{user}" for user in users]})
    y = np.random.default_rng(0).integers(2, size=400)[users]
    assert BARTClassifier(**SHORT_CHAIN_PARAMS).fit(X, y).score(X, y) > 0.99


def test_random_labels_barely_change_the_test_error():
    X, y, _ = make_store_data(effect_std=0, noise_seed=0)
    X_test, y_test, _ = make_store_data(effect_std=0, noise_seed=1)
    numeric = ["price", "area"]
    model = BARTRegressor(**SHORT_CHAIN_PARAMS).fit(X, y)
    reference = BARTRegressor(**SHORT_CHAIN_PARAMS).fit(X[numeric], y)
    expected = compute_rmse(reference, X_test[numeric], y_test)
    assert compute_rmse(model, X_test, y_test) < 1.02 * expected


def test_categories_with_one_row_are_not_split():
    X, y, _ = make_store_data(effect_std=2, noise_seed=0, rows_per_store=1)
    model = BARTRegressor(n_estimators=20, **SHORT_CHAIN_PARAMS).fit(X, y)
    assert model.feature_importances_[1] == 0


@pytest.mark.bounds_checked
def test_dataset_and_table_agree_with_missing_values_and_zero_weights():
    X, y, _ = make_store_data(effect_std=2, noise_seed=0)
    X["region"] = X["store"].where(X["price"] < 1)
    weights = np.arange(len(y)) % 7
    params = {"n_estimators": 20, **SHORT_CHAIN_PARAMS}
    dataset = Dataset(X, y, sample_weight=weights)
    table_model = BARTRegressor(**params).fit(X, y, weights)
    dataset_model = BARTRegressor(**params).fit(dataset)
    assert dataset_model.feature_importances_[[1, 3]].all()
    assert_array_equal(dataset_model.predict(dataset), dataset_model.predict(X))
    assert_allclose(dataset_model.predict(X), table_model.predict(X))
