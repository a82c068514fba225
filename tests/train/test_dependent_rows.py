"""Detection of duplicated and time-ordered rows, and default fits on them."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, special
from sklearn.base import is_classifier

from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import assert_same_model, compute_model_loss, make_regression_data

SEEDS = range(3)


def describe_validation(X, y):
    """Return the summary of a fit that is stopped after its first round."""
    estimator_class = (
        GradientBoostingRegressor if y.dtype.kind == "f" else GradientBoostingClassifier
    )
    model = estimator_class(n_estimators=1, early_stopping=True, category_pairs=False)
    assert is_classifier(model) == (y.dtype.kind != "f")
    return str(model.fit(X, y).summary())


def sample_series(rng, shape, correlation):
    innovations = np.sqrt(1 - correlation**2) * rng.normal(size=shape)
    return signal.lfilter([1], [1, -correlation], innovations, axis=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("copy_count", [2, 7])
def test_copies_are_detected(seed, is_binary, copy_count):
    X, y = make_regression_data(500, seed=seed)
    rows = np.random.default_rng(seed).permutation(np.arange(500).repeat(copy_count))
    assert "duplicates" in describe_validation(X[rows], (y > 0 if is_binary else y)[rows])


@pytest.mark.parametrize("change", ["jitter", "row number", "discrete", "empty rows", "flips"])
def test_imperfect_copies_do_not_leak(change):
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(600, 6)) if change == "discrete" else rng.normal(size=(600, 6))
    rows = rng.permutation(np.arange(600).repeat(3))
    X = X[rows].astype(float)
    y = (rng.random(600) < 0.5)[rows]
    if change == "jitter":
        X = rng.normal(X, 0.01)
    elif change == "row number":
        X = np.c_[X, rng.permutation(1800)]
    elif change == "empty rows":
        X = np.r_[X, np.full((500, 6), np.nan)]
        y = np.r_[y, rng.random(500) < 0.5]
    elif change == "flips":
        y ^= rng.random(1800) < 0.08
    model = GradientBoostingClassifier(learning_rate=0.2).fit(X, y)
    assert -model.validation_score_[-1] > 0.65  # the labels are random


def test_copies_in_different_groups_do_not_leak():
    X, y = make_regression_data(300)
    groups = np.arange(600) // 2
    model = GradientBoostingRegressor().fit(np.tile(X, (2, 1)), np.tile(y[::-1], 2), groups=groups)
    assert model.n_estimators_ < 50


@pytest.mark.parametrize("feature_count", [2, 5, 30])
def test_independent_rows_have_no_copies(feature_count):
    X, y = make_regression_data(5000, feature_count)
    assert "duplicates" not in describe_validation(X, y)
    assert "duplicates" not in describe_validation(X, X[:, 0] > 0)


def test_time_order_shows_in_any_target():
    rng = np.random.default_rng(0)
    X = sample_series(rng, (2000, 4), 0.95)
    y = np.c_[rng.normal(size=2000), sample_series(rng, 2000, 0.9)]
    assert "time order" in describe_validation(X, y)
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=2000)})
    assert "time order" in describe_validation(days, rng.random(2000).cumsum())


def test_time_order_does_not_hide_categories_from_a_fit_without_validation():
    rng = np.random.default_rng(0)
    batches = np.arange(3000) // 10
    X = pd.DataFrame(
        {"time": pd.date_range("2020-01-01", periods=3000), "batch": batches.astype(str)}
    )
    y = rng.normal(size=300)[batches] + rng.normal(0, 0.3, 3000)
    assert (
        GradientBoostingRegressor(n_estimators=60).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.8
    )


@pytest.mark.parametrize("noise", [0, 0.3, 3])
def test_coincidences_of_discrete_features_are_not_copies(noise):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(3000, 4))
    y = rng.normal(size=256)[X @ 4 ** np.arange(4)] + noise * rng.normal(size=3000)
    assert "duplicates" not in describe_validation(X, y)
    assert "duplicates" not in describe_validation(X, y > 0)


def test_copies_fit_like_weights():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 6))
    y = rng.random(6000) < special.expit(X[:, 0] + X[:, 1])
    rows = rng.permutation(np.arange(800).repeat(4))
    copied = GradientBoostingClassifier().fit(X[rows], y[rows])
    weighted = GradientBoostingClassifier().fit(X[:800], y[:800], np.full(800, 4))
    expected = compute_model_loss(weighted, X[800:], y[800:])
    assert compute_model_loss(copied, X[800:], y[800:]) < 1.03 * expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("row_count", [600, 5000])
@pytest.mark.parametrize("has_time_index", [False, True])
def test_autocorrelated_rows_are_detected(seed, row_count, has_time_index):
    rng = np.random.default_rng(seed)
    X = sample_series(rng, (row_count, 4), 0.95)
    y = X[:, 0] + sample_series(rng, row_count, 0.9)
    if has_time_index:
        X = np.c_[X, np.arange(row_count)]
    assert "time order" in describe_validation(X, y)
    assert "time order" in describe_validation(X, y > 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "keys", [["y"], ["label"], ["a"], ["store"], ["store", "a"], ["label", "a"], ["size"]], ids=str
)
def test_sorted_rows_are_not_in_time_order(seed, keys):
    rng = np.random.default_rng(seed)
    store = rng.integers(40, size=3000)
    a = rng.normal(size=3000)
    frame = pd.DataFrame({"a": a, "b": a + rng.normal(size=3000), "store": store.astype(str)})
    frame["size"] = rng.permutation(40)[store]
    frame["y"] = np.sin(9 * a) + frame.b + rng.normal(size=40)[store] + rng.normal(0, 0.2, 3000)
    frame["label"] = frame.y > 0
    frame = frame.sort_values(keys)
    X = frame.drop(columns=["y", "label"])
    target = frame.label if "label" in keys else frame.y
    assert "time order" not in describe_validation(X, target.to_numpy())


@pytest.mark.parametrize("keys", [["day", "store"], ["store", "day"]], ids=str)
def test_panel_with_dates_is_in_time_order(keys):
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=200)
    frame = pd.MultiIndex.from_product([days, list("abcde")], names=["day", "store"]).to_frame(
        False
    )
    assert "time order" in describe_validation(frame.sort_values(keys), rng.normal(size=1000))


def test_validation_score_of_a_time_series_holds_for_later_rows():
    rng = np.random.default_rng(3)
    X = sample_series(rng, (9000, 6), 0.97)
    y = 0.5 * X[:, 0] + sample_series(rng, 9000, 0.95)
    model = GradientBoostingRegressor().fit(X[:3000], y[:3000])
    test_loss = compute_model_loss(model, X[3000:], y[3000:])
    assert test_loss < y[3000:].var()
    assert -model.validation_score_[-1] == pytest.approx(test_loss, rel=0.25)
    assert_same_model(GradientBoostingRegressor().fit(Dataset(X[:3000], y[:3000])), model)
