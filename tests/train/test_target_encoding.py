"""High-cardinality categorical features in boosting."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fasttrees
from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from tests import oracles
from tests.helpers import (
    assert_same_model,
    compute_model_loss,
    make_regression_data,
)


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("n_categories", [2000, 6000])
def test_a_column_of_random_labels_does_no_harm(n_categories, is_binary):
    estimator_class = GradientBoostingClassifier if is_binary else GradientBoostingRegressor
    loss_ratios = []
    for seed in [0, 1, 2, 4107]:
        X, y = make_regression_data(14_000, seed=seed)
        y = y > 0 if is_binary else y
        noisy = np.c_[X, np.random.default_rng([seed, 1]).integers(n_categories, size=14_000)]
        clean = estimator_class().fit(X[:8000], y[:8000])
        model = estimator_class(categorical_features=[4]).fit(noisy[:8000], y[:8000])
        assert model.feature_importances_[4] < 0.02
        clean_loss = compute_model_loss(clean, X[8000:], y[8000:])
        loss_ratios.append(compute_model_loss(model, noisy[8000:], y[8000:]) / clean_loss)
    # The selected max_leaf_nodes alone changes one ratio by up to 2.5%, in either direction.
    assert np.mean(loss_ratios) < 1.01


def make_shop_data(n_rows=9000, n_categories=1500):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(n_categories, size=n_rows), rng.normal(size=n_rows)
    names = np.where(codes < 30, None, np.char.add("shop ", codes.astype(str)))
    y = (
        x
        + np.where(codes < 30, 0.5, rng.normal(size=n_categories)[codes])
        + rng.normal(size=n_rows) / 2
    )
    return pd.DataFrame({"shop": names, "x": x}), y


def test_rare_categories_are_learned_without_leakage():
    X, y = make_shop_data()
    model = GradientBoostingRegressor().fit(X[:6000], y[:6000])
    test_loss = compute_model_loss(model, X[6000:], y[6000:])
    assert test_loss < 0.6  # 1.25 without the shops, and 0.53 with their best shrunk means
    assert -model.validation_score_[-1] == pytest.approx(test_loss, rel=0.25)
    assert model.feature_importances_[0] > 0.3


def test_target_encodings_are_exposed_as_category_sets(tmp_path):
    X, y = make_shop_data()
    model = GradientBoostingRegressor(n_estimators=4).fit(X, y)
    ensemble, predicted = model.ensemble_, model.predict(X)
    assert len(ensemble._feature_transform.derived_inputs) == 1
    assert set(ensemble.to_frame().feature.dropna()) == {"shop", "x"}
    rows = X[:200].to_numpy(object, na_value=np.nan)
    assert_array_equal(oracles.predict_raw(ensemble, rows).ravel(), predicted[:200])
    assert_array_equal(model.predict(X[:5].to_dict("records")), predicted[:5])
    assert model.predict({"shop": "new", "x": 0}) == model.predict({"shop": None, "x": 0})
    model.save(tmp_path / "model")
    assert_array_equal(fasttrees.load(tmp_path / "model").predict(X), predicted)
    dataset = Dataset(X, y)
    assert_array_equal(
        GradientBoostingRegressor(n_estimators=4).fit(dataset).predict(dataset), predicted
    )


def test_target_encodings_with_warm_start_and_validation_rows():
    X, y = make_shop_data()
    expected_model = GradientBoostingRegressor(n_estimators=30).fit(X[:6000], y[:6000])
    model = GradientBoostingRegressor(n_estimators=9, warm_start=True, early_stopping=False)
    for n_rounds in (9, 30):
        model.set_params(n_estimators=n_rounds).fit(
            X[:6000], y[:6000], X_val=X[6000:], y_val=y[6000:]
        )
    assert_same_model(model, expected_model)
    assert -model.validation_score_[-1] == pytest.approx(
        compute_model_loss(model, X[6000:], y[6000:])
    )
    model.set_params(n_estimators=60).fit(X[6000:], y[6000:])
    assert compute_model_loss(model, X[6000:], y[6000:]) < compute_model_loss(
        expected_model, X[6000:], y[6000:]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("n_categories", "missing"), [(60, 0), (400, 0), (60, 0.6)])
def test_categories_with_only_an_interaction_effect_are_used(n_categories, missing):
    rng = np.random.default_rng(0)
    codes, X = rng.integers(0, n_categories, 12_000), rng.normal(size=(12_000, 3))
    table = pd.DataFrame(X, columns=list("abc")).assign(shop=[f"shop {k}" for k in codes])
    y = np.where(codes % 2, 1, -1) * X[:, 1] + 0.3 * rng.normal(size=12_000)
    is_missing = rng.random(12_000) < missing
    table, y = table.assign(b=table.b.mask(is_missing)), np.where(is_missing, 0, y)
    model = GradientBoostingRegressor().fit(table[:8000], y[:8000])
    assert model.score(table[8000:], y[8000:]) > 0.8
