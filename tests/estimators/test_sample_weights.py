"""The meaning of sample_weight and class_weight, for every estimator that accepts them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.helpers import (
    assert_same_model,
    assert_separates,
    fit_estimator,
    make_class_labels,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    make_target,
    predict_scores,
)

pytestmark = pytest.mark.bounds_checked


def test_zero_weight_equals_dropping_the_row(weighted_estimator):
    frame, signal = make_mixed_frame()
    y = make_target(weighted_estimator, signal)
    mask = ((frame.city != "Lima") & (frame["items"] != 4)).values
    model = make_estimator(weighted_estimator, subsample=0.7).fit(frame, y, mask.astype(float))
    expected = make_estimator(weighted_estimator, subsample=0.7).fit(frame[mask], y[mask])
    assert_same_model(model, expected)
    assert model.schema_ == expected.schema_


def test_unit_weights_equal_no_weights(weighted_estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(weighted_estimator, frame, signal, np.ones(600))
    assert_same_model(model, fit_estimator(weighted_estimator, frame, signal))


def test_integer_weights_equal_repeated_rows(frequency_weight_estimator):
    X, signal = make_regression_data(200)
    y = make_target(frequency_weight_estimator, signal)
    counts = np.arange(200) % 3
    model = make_estimator(
        frequency_weight_estimator,
        min_samples_leaf=1,
        n_estimators=5,
        max_depth=3,
        bootstrap=False,
        subsample=1.0,
        max_features=1.0,
    )
    expected = predict_scores(model.fit(X.repeat(counts, 0), y.repeat(counts)), X[counts > 0])
    assert_allclose(predict_scores(model.fit(X, y, counts), X[counts > 0]), expected, atol=1e-6)


def test_rows_with_tiny_relative_weight_are_fitted(frequency_weight_estimator):
    X = np.random.default_rng(0).integers(0, 2, (4000, 3)).astype(float)
    has_low_weight = X[:, 0] == 1
    is_high = np.where(has_low_weight, X[:, 1], X[:, 2])
    weights = np.where(has_low_weight, 1e-6, 1e6)
    assert_separates(fit_estimator(frequency_weight_estimator, X, is_high, weights), X, is_high)


@pytest.mark.parametrize(("n_classes", "excluded_class"), [(2, 0), (2, 1), (3, 0), (3, 1), (4, 3)])
def test_class_with_zero_weight_has_zero_probability(multiclass, n_classes, excluded_class):
    X, signal = make_regression_data()
    y = make_class_labels(signal, n_classes)
    mask = y != excluded_class
    model = make_estimator(multiclass).fit(X, y, mask)
    assert model.classes_.tolist() == list(range(n_classes))
    other_probabilities = make_estimator(multiclass).fit(X[mask], y[mask]).predict_proba(X)
    expected = np.insert(other_probabilities, excluded_class, 0, axis=1)
    assert_allclose(model.predict_proba(X), expected, atol=1e-12)


def test_class_weight_multiplies_sample_weight(multiclass):
    X, signal = make_regression_data()
    y = np.where(signal > 1, "rare", "common")
    weights = 1.0 + np.arange(400) % 2
    model = make_estimator(multiclass, class_weight={"rare": 3}, bootstrap=False).fit(X, y, weights)
    expected = make_estimator(multiclass, bootstrap=False)
    expected.fit(X, y, weights * np.where(y == "rare", 3, 1))
    assert_same_model(model, expected)

    balanced = make_estimator(multiclass, class_weight="balanced", bootstrap=False)
    balanced.fit(np.zeros((400, 1)), y, weights)
    assert_allclose(balanced.predict_proba([[0]]), 0.5, atol=1e-6)


@pytest.mark.parametrize("class_weight", [{"unknown": 3}, {"rare": -1}, "even"], ids=str)
def test_invalid_class_weight_raises(multiclass, class_weight):
    X, signal = make_regression_data()
    y = np.where(signal > 1, "rare", "common")
    with pytest.raises(ValueError, match="class_weight"):
        make_estimator(multiclass, class_weight=class_weight).fit(X, y)
