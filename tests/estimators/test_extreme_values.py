"""Extreme feature values, target scales and input shapes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fasttrees import DecisionTreeRegressor, ExtraTreesRegressor
from tests.helpers import (
    REGRESSORS,
    assert_separates,
    fit_estimator,
    get_family,
    get_supported_weights,
    is_bart,
    make_estimator,
    make_regression_data,
    make_target,
    predict_scores,
)

FLOAT64_MAX = np.finfo(float).max


@pytest.mark.bounds_checked
@pytest.mark.parametrize(
    "values",
    [
        (0, 1e-9),
        (0, 5e-324),
        (20240130, 20240131),
        (1_700_000_000, 1_700_000_001),
        (1.0, np.nextafter(1, 2)),
        (-np.inf, np.inf),
        (1e308, np.inf),
        (-np.inf, -FLOAT64_MAX),
        (1e308, FLOAT64_MAX),
        (3.0, np.nan),
        (np.inf, np.nan),
    ],
    ids=str,
)
def test_any_two_values_are_separated(representative_estimator, values):
    X = np.tile(values, 50)[:, None]
    is_high = np.tile([0, 1], 50)
    model = fit_estimator(representative_estimator, X, is_high)
    assert not model.ensemble_._trees.find_categorical_splits().any()
    assert_separates(model, X, is_high)
    assert_separates(model, X[:2], is_high[:2])


@pytest.mark.bounds_checked
def test_negative_zero_equals_zero(estimator):
    model = fit_estimator(estimator, np.tile([-0.0, 0.0], 50)[:, None], np.tile([0, 1], 50))
    assert model.feature_importances_ == 0


@pytest.mark.bounds_checked
def test_infinite_values_in_adjacent_features_keep_separate_thresholds():
    X = np.array([[0, -np.inf], [np.inf, 0]] * 5)
    model = DecisionTreeRegressor(max_features=1).fit(X, X[:, 0] > 0)
    assert model.predict(X[:2]).tolist() == [0, 1]


@pytest.mark.bounds_checked
@pytest.mark.parametrize(("n_values", "max_bins"), [(255, "auto"), (1000, 1000)])
def test_splits_are_exact_up_to_max_bins_values(representative_estimator, n_values, max_bins):
    X = 1.7e9 + np.repeat(np.arange(n_values), 20)[:, None]
    for last_left_index in (0, 253, n_values - 2):
        threshold = 1.7e9 + last_left_index + 0.5
        is_high = X[:, 0] > threshold
        model = fit_estimator(
            representative_estimator, X, is_high, max_bins=max_bins, init="greedy"
        )
        assert threshold in model.ensemble_._trees.threshold
        assert_separates(model, X, is_high)


@pytest.mark.bounds_checked
def test_value_equal_to_the_threshold_goes_left(estimator):
    X, _ = make_regression_data(n_columns=2)
    model = fit_estimator(estimator, X[:, :1], X[:, 0] > 0.3, n_estimators=5, max_depth=1)
    stump_index = model.ensemble_._trees.size.tolist().index(3)
    stump = model.ensemble_[stump_index]
    values = np.nextafter(stump.threshold[0], [-np.inf, stump.threshold[0], np.inf])
    for n_repeats in (1, 100):  # Small and large batches use different prediction kernels.
        leaves = model.apply(np.tile(values, n_repeats)[:, None]).reshape(3 * n_repeats, -1)
        expected = [stump.left[0], stump.left[0], stump.right[0]] * n_repeats
        assert leaves[:, stump_index].tolist() == expected


@pytest.mark.bounds_checked
@pytest.mark.parametrize("majority", [0, 1])
@pytest.mark.parametrize("values", [[0.0, 1.0], ["a", "b"]], ids=["numeric", "categorical"])
def test_unseen_missing_value_goes_to_the_heavier_child(representative_estimator, majority, values):
    minority = 1 - majority
    codes = np.repeat([majority, minority], [200, 50])
    X = {"x": np.array(values)[codes]}
    model = fit_estimator(representative_estimator, X, codes)
    assert predict_scores(model, {"x": None}) == predict_scores(model, {"x": values[majority]})

    weights = get_supported_weights(representative_estimator, np.repeat([1, 10], [200, 50]))
    if weights is not None:
        model = fit_estimator(representative_estimator, X, codes, weights)
        assert predict_scores(model, {"x": None}) == predict_scores(model, {"x": values[minority]})


@pytest.mark.slow
def test_indicator_set_in_30_of_two_million_rows_is_learned(estimator):
    X = np.zeros((2_000_000, 2), np.float32)
    X[:, 0] = np.arange(len(X))
    X[1_234_567:1_234_597, 1] = 1
    assert_separates(fit_estimator(estimator, X, X[:, 1], n_estimators=30), X, X[:, 1])


@pytest.mark.slow
def test_sorting_the_rows_does_not_reduce_accuracy(estimator):
    X, signal = make_regression_data(120_000)
    y = make_target(estimator, signal)
    n_train = 100_000

    def compute_test_score(row_order):
        model = make_estimator(estimator, n_estimators=30, min_samples_leaf=200)
        return model.fit(X[row_order], y[row_order]).score(X[n_train:], y[n_train:])

    unsorted_score = compute_test_score(np.arange(n_train))
    for sort_key in (X[:n_train, 0], signal[:n_train]):
        assert compute_test_score(np.argsort(sort_key)) > unsorted_score - 0.003


def make_sentinel_sampler(sentinel, fraction):
    def sample_values(rng, shape):
        return np.where(rng.random(shape) < fraction, sentinel, rng.normal(size=shape))

    return sample_values


HEAVY_TAILED_SAMPLERS = {
    "log-normal": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "Pareto": lambda rng, shape: rng.pareto(2, shape),
    "-999999": make_sentinel_sampler(-999999, 0.05),
    "1e30": make_sentinel_sampler(1e30, 0.001),
}


@pytest.mark.slow
@pytest.mark.parametrize("distribution", HEAVY_TAILED_SAMPLERS)
def test_binning_heavy_tails_is_nearly_as_accurate_as_exact_splits(regressor, distribution):
    rng = np.random.default_rng(0)
    X = HEAVY_TAILED_SAMPLERS[distribution](rng, (40_000, 2))
    y = np.where(np.abs(X) > 1e5, 0, X).sum(axis=1) + 0.3 * rng.normal(size=len(X))
    n_train = 20_000
    # A few outliers dominate a short BART chain's mean error, which varies tenfold between seeds.
    aggregate = np.median if is_bart(regressor) else np.mean
    # Outliers in the validation rows affect early stopping more than max_bins affects the error.
    is_booster = get_family(regressor) == "GradientBoosting"
    params = {"n_estimators": 60, "early_stopping": False} if is_booster else {}

    def compute_test_error(max_bins):
        model = make_estimator(regressor, max_bins=max_bins, **params)
        model.fit(X[:n_train], y[:n_train])
        return aggregate((model.predict(X[n_train:]) - y[n_train:]) ** 2)

    assert compute_test_error("auto") < 1.05 * compute_test_error(n_train)


@pytest.mark.bounds_checked
@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9), (1e-60, 0), (1e60, 0)])
def test_predictions_are_equivariant_to_scaling_and_shifting_y(regressor, scale, shift):
    X, y = make_regression_data()
    expected = make_estimator(regressor).fit(X, y).predict(X)
    predictions = make_estimator(regressor).fit(X, y * scale + shift).predict(X)
    assert_allclose((predictions - shift) / scale, expected, atol=1e-4)


@pytest.mark.bounds_checked
@pytest.mark.signature_checked
def test_degenerate_inputs_give_constant_predictions(estimator):
    X, signal = make_regression_data()
    assert make_estimator(estimator).fit(X[:1], [3]).predict(X).tolist() == [3] * 400
    assert make_estimator(estimator).fit(X, np.full(400, 7)).predict(X).tolist() == [7] * 400
    for constant_X in (np.ones((400, 3)), np.full((400, 1), np.nan)):
        model = fit_estimator(estimator, constant_X, signal)
        assert np.ptp(predict_scores(model, X[:, : constant_X.shape[1]])) == 0


@pytest.mark.slow
def test_twenty_thousand_columns(estimator):
    X = np.random.default_rng(0).integers(0, 4, (100, 20_000), np.uint8)
    is_high = X[:, -1] > 1
    model = fit_estimator(estimator, X, is_high, n_estimators=20, max_features=1.0)
    assert_separates(model, X, is_high)


# BART is excluded because its prior keeps trees shallow.
@pytest.mark.bounds_checked
@pytest.mark.parametrize("regressor", [cls for cls in REGRESSORS if not is_bart(cls)])
def test_tree_depth_above_2000(regressor):
    X = np.arange(2500.0)[:, None]
    y = np.arange(2500) % 2
    model = make_estimator(
        regressor,
        n_estimators=1,
        learning_rate=1,
        max_leaf_nodes=None,
        min_samples_leaf=1,
        max_bins=2500,
        bootstrap=False,
        subsample=1.0,
        l2_regularization=0,
    ).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-6)
    if regressor is not ExtraTreesRegressor:  # Random thresholds give roughly balanced trees.
        tree = model.ensemble_[0]
        depths = np.zeros(len(tree.left), int)
        for node in np.flatnonzero(tree.left > 0):
            depths[[tree.left[node], tree.right[node]]] = depths[node] + 1
        assert depths.max() > 2000
