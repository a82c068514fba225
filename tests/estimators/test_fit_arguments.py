"""Validation of the arguments of fit, and the supported kinds of class labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_score

from tests.helpers import (
    fit_estimator,
    get_supported_weights,
    is_bart,
    make_estimator,
    make_regression_data,
    make_target,
)

ONES = np.ones(400)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": np.r_[np.nan, ONES[1:]]}, "y contains NaN"),
        ({"y": np.r_[np.inf, ONES[1:]]}, "y contains NaN"),
        ({"y": pd.Series([None, *ONES[1:]], dtype="Int64")}, "y contains NaN"),
        ({"y": pl.Series([None] + [True] * 399)}, "y contains NaN"),
        ({"y": [np.nan] + ["a"] * 399}, "y contains NaN"),
        ({"y": pa.chunked_array([[None, *ONES[1:]]]).dictionary_encode()}, "y contains NaN"),
        ({"y": ONES[1:]}, "y has 399 values"),
        ({"y": np.ones((400, 2, 2))}, "y should be a 1d"),
        ({"y": None}, "y is None"),
        ({"sample_weight": np.r_[np.nan, ONES[1:]]}, "sample_weight contains NaN"),
        ({"sample_weight": np.r_[np.inf, ONES[1:]]}, "sample_weight contains NaN"),
        ({"sample_weight": np.r_[-1, ONES[1:]]}, "sample_weight holds the negative"),
        ({"sample_weight": 0 * ONES}, "sample_weight is zero"),
        ({"sample_weight": ONES[1:]}, "sample_weight has 399"),
        ({"X": np.zeros((0, 4)), "y": []}, "X has 0 sample"),
        ({"X": pd.DataFrame({"a": []}), "y": []}, "X has 0 sample"),
        ({"X": ONES}, "Reshape"),
    ],
)
def test_invalid_argument_raises_and_leaves_the_model_unchanged(
    representative_estimator, overrides, message
):
    estimator = representative_estimator
    if "sample_weight" in overrides and get_supported_weights(estimator, ONES) is None:
        pytest.skip(f"{estimator.__name__}.fit has no sample_weight argument")
    X, signal = make_regression_data()
    model = fit_estimator(estimator, X, signal, n_estimators=3)
    original_attributes = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": make_target(estimator, signal)} | overrides)
    assert vars(model).keys() == original_attributes.keys()
    assert all(vars(model)[name] is value for name, value in original_attributes.items())


@pytest.mark.parametrize(
    "labels", [["no", "yes"], [False, True], [-5, 3, 1000], ["only"], [1.0, 4.0]], ids=str
)
def test_label_types_and_containers(classifier, labels):
    if is_bart(classifier):
        labels = labels[:2]
    X = (np.arange(300) % len(labels))[:, None]
    y = np.array(labels)[X[:, 0]]
    for variant in (y, y.tolist(), y.astype(object), pd.Series(y).astype("category"), pl.Series(y)):
        model = make_estimator(classifier).fit(X, variant)
        assert model.classes_.tolist() == labels
        assert_array_equal(model.predict(X), y)
        assert model.score(X, variant) == 1
        assert model.predict_proba(X).shape == (300, len(labels))


@pytest.mark.bounds_checked
def test_class_with_one_row(multiclass):
    X, signal = make_regression_data()
    y = np.where(signal > 0, "b", "c")
    y[0] = "a"
    model = make_estimator(multiclass)
    assert model.fit(X, y).predict_proba(X).shape == (400, 3)
    assert cross_val_score(model, X, y, cv=KFold(3), error_score="raise").min() > 0.7


@pytest.mark.slow
def test_rare_separable_classes_do_not_diverge(multiclass):
    rng = np.random.default_rng(0)
    y = rng.choice(6, 100_000, p=[0.8, 0.1992, 0.0002, 0.0002, 0.0002, 0.0002])
    X = rng.normal(size=(len(y), 6)) + 9 * np.eye(6)[y]
    model = make_estimator(multiclass).fit(X[:50_000], y[:50_000])
    assert log_loss(y[50_000:], model.predict_proba(X[50_000:])) < 0.002


@pytest.mark.slow
def test_five_hundred_classes(multiclass):
    y = np.arange(10_000) % 500
    X = np.column_stack([y // 25, y % 25])
    assert make_estimator(multiclass, n_estimators=3).fit(X, y).score(X, y) > 0.99
