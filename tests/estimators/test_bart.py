"""Tests of the public interface of BARTRegressor and BARTClassifier."""

import pickle
import tracemalloc
from concurrent.futures import CancelledError

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import fasttrees
from fasttrees import BARTClassifier, BARTRegressor, Dataset
from fasttrees.train.bart import initialization
from fasttrees.utils.parallel import CancellationToken
from tests.helpers import (
    fit_estimator,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    run_python,
)


def make_friedman_data(n_rows, n_features=10, seed=0):
    """Return X, noisy targets and the true mean of Friedman's (1991) function of 5 features."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, n_features))
    x0, x1, x2, x3, x4 = X.T[:5]
    true_mean = 10 * np.sin(np.pi * x0 * x1) + 20 * (x2 - 0.5) ** 2 + 10 * x3 + 5 * x4
    return X, true_mean + rng.normal(size=n_rows), true_mean


def compute_coverage(intervals, values):
    return np.mean((intervals[:, 0] <= values) & (values <= intervals[:, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [1000, 100_000])
def test_default_interval_coverage_on_friedman_data(n_rows):
    X, y, _ = make_friedman_data(n_rows)
    X_test, y_test, true_mean = make_friedman_data(5000, seed=1)
    model = BARTRegressor().fit(X, y)
    assert 0.88 <= compute_coverage(model.predict_interval(X_test), y_test) <= 0.92
    mean_intervals = model.predict_interval(X_test, kind="mean")
    assert compute_coverage(mean_intervals, true_mean) >= 0.8


def test_sparse_prior_selects_the_informative_features():
    X, y, _ = make_friedman_data(500, n_features=100)
    X_test, _, true_mean = make_friedman_data(1000, n_features=100, seed=1)
    uniform_model = BARTRegressor(sparse=False, thin=2, n_chains=2).fit(X, y)
    sparse_model = BARTRegressor(sparse=True, thin=2, n_chains=2).fit(X, y)
    assert set(np.argsort(sparse_model.feature_importances_)[-5:]) == set(range(5))
    assert sparse_model.feature_importances_[:5].sum() > 0.5
    assert uniform_model.feature_importances_[:5].sum() < 0.25
    assert sparse_model.score(X_test, true_mean) > uniform_model.score(X_test, true_mean)


@pytest.mark.bounds_checked
@pytest.mark.parametrize("n_trees", [1, 20])
def test_draws_are_sums_of_trees_and_average_to_the_prediction(n_trees):
    X, y = make_mixed_frame(3000)
    model = BARTRegressor(n_estimators=n_trees, n_burn=1500, n_draws=10, n_chains=3).fit(X, y)
    draws = model.predict_draws(X)
    ensemble = model.ensemble_
    assert draws.shape == (30, 3000)
    assert model.sigma_.shape == (3, 10)
    if n_trees == 1:
        assert ensemble._trees.size.max() > 32  # the leaf values span several SIMD lookup tables
    assert_allclose(draws.mean(axis=0), model.predict(X), atol=1e-5)
    for draw_index in (0, 11, -1):
        assert len(ensemble.draw(draw_index)) == n_trees
        assert_allclose(ensemble.draw(draw_index).predict_raw(X), draws[draw_index], atol=1e-5)
    features = np.concatenate([ensemble.draw(index)._trees.feature for index in range(30)])
    split_counts = np.bincount(features[features >= 0])
    assert_allclose(model.feature_importances_, split_counts / split_counts.sum())


def test_thinning_and_burn_in_select_sweeps_of_the_same_chain():
    X, y = make_regression_data()
    unthinned = BARTRegressor(n_burn=0, n_draws=20, thin=1, n_chains=2).fit(X, y)
    thinned = BARTRegressor(n_burn=8, n_draws=4, thin=3, n_chains=2).fit(X, y)
    assert_array_equal(thinned.sigma_, unthinned.sigma_[:, 10::3])
    assert_array_equal(thinned.predict_draws(X)[:4], unthinned.predict_draws(X)[10:20:3])
    assert unthinned.sigma_[0, -1] != unthinned.sigma_[1, -1]


def test_root_init_starts_from_single_leaves_and_greedy_init_near_convergence():
    X, y, _ = make_friedman_data(20_000)
    one_sweep = {"n_burn": 0, "n_draws": 1, "thin": 1, "n_chains": 1}
    root_model = BARTRegressor(init="root", **one_sweep).fit(X, y)
    greedy_model = BARTRegressor(init="greedy", **one_sweep).fit(X, y)
    assert root_model.ensemble_._trees.size.max() == 3
    assert greedy_model.sigma_ < 1.15 < root_model.sigma_


def test_cancellation_stops_the_greedy_init_after_the_current_round(monkeypatch):
    cancellation = CancellationToken()
    train_booster = initialization.train_booster
    completed_rounds = []

    def train_with_interrupt(data, loss, params, init_model, callback):
        def interrupt_third_round(progress):
            completed_rounds.append(progress)
            if len(completed_rounds) == 3:
                with pytest.raises(KeyboardInterrupt), cancellation.cancel_on_error():
                    raise KeyboardInterrupt
            return callback(progress)

        return train_booster(data, loss, params, init_model, interrupt_third_round)

    monkeypatch.setattr("fasttrees.train.bart.chains.CancellationToken", lambda: cancellation)
    monkeypatch.setattr(initialization, "train_booster", train_with_interrupt)
    with pytest.raises(CancelledError):
        BARTRegressor(init="greedy", n_jobs=1).fit(*make_regression_data())
    assert len(completed_rounds) == 3


def test_prediction_intervals_are_quantiles_of_the_normal_mixture():
    X, y = make_regression_data()
    model = BARTRegressor(n_burn=100, n_draws=50, thin=1).fit(X, y)
    draws = model.predict_draws(X)[:, :, None]
    sigmas = model.sigma_.reshape(-1, 1, 1)
    for level, weight in [(0.5, 1), (0.9, 4), (0.999, 1)]:
        intervals = model.predict_interval(X, level, sample_weight=np.full(400, weight))
        cdf = special.ndtr((intervals - draws) / sigmas * weight**0.5).mean(axis=(0, 1))
        assert_allclose([cdf[0], 1 - cdf[1]], (1 - level) / 2, rtol=0.2)
    assert_array_equal(model.predict_interval(X)[7:8], model.predict_interval(X[7:8]))


@pytest.mark.parametrize(
    ("name", "value"), [("level", 90), ("kind", "credible"), ("sample_weight", np.arange(400))]
)
def test_predict_interval_rejects_invalid_arguments(name, value):
    X, y = make_regression_data()
    model = make_estimator(BARTRegressor).fit(X, y)
    with pytest.raises(ValueError, match=name):
        model.predict_interval(X, **{name: value})


@pytest.mark.slow
def test_weights_are_inverse_variances():
    X, _, true_mean = make_friedman_data(4000)
    noise_std = np.where(np.arange(4000) % 2, 10, 0.5)
    y = true_mean + np.random.default_rng(1).normal(0, noise_std)
    params = {"n_burn": 300, "n_draws": 50, "thin": 1}
    weighted = BARTRegressor(**params).fit(X, y, 9 / noise_std**2)
    unweighted = BARTRegressor(**params).fit(X, y)
    assert weighted.sigma_.mean() == pytest.approx(3, rel=0.1)
    assert np.std(weighted.predict(X) - true_mean) < 0.5 * np.std(unweighted.predict(X) - true_mean)


def test_classifier_draws_and_intervals_are_probabilities():
    X, _ = make_regression_data(3000)
    true_probability = special.ndtr(X[:, 0] - 1)
    y = np.where(np.random.default_rng(1).random(3000) < true_probability, "yes", "no")
    model = BARTClassifier(n_burn=200, n_draws=100, thin=1).fit(X, y)
    assert_allclose(model.predict_draws(X).mean(axis=0), model.predict_proba(X)[:, 1])
    assert np.std(model.predict_proba(X)[:, 1] - true_probability) < 0.05
    assert compute_coverage(model.predict_interval(X), true_probability) > 0.85


def test_classifier_rejects_prediction_intervals_multiclass_targets_and_weights():
    X, signal = make_regression_data()
    model = make_estimator(BARTClassifier).fit(X, signal > 0)
    with pytest.raises(ValueError, match="kind"):
        model.predict_interval(X, kind="prediction")
    with pytest.raises(ValueError, match=r"3 classes.*OneVsRest"):
        model.fit(X, np.digitize(signal, [0, 1]))
    with pytest.raises(ValueError, match="does not support sample weights"):
        model.fit(Dataset(X, signal > 0, sample_weight=1 + signal**2))


def test_diagnostics_report_whether_chains_have_mixed():
    X, y, _ = make_friedman_data(1000)
    unmixed = BARTRegressor(n_burn=0, n_draws=20, thin=1).fit(X, y)
    assert not unmixed.diagnostics_["mixed"]
    assert "have NOT mixed" in str(unmixed.summary())
    assert unmixed.diagnostics_["ess"]["sigma"] < 30
    mixed = BARTRegressor(n_estimators=20).fit(X[:100], np.random.default_rng(0).normal(size=100))
    assert "have mixed" in str(mixed.summary())
    assert mixed.diagnostics_["ess"]["sigma"] > 300
    assert all(0.05 < rate < 0.9 for rate in mixed.diagnostics_["acceptance"].values())


@pytest.mark.parametrize("estimator_class", [BARTRegressor, BARTClassifier])
def test_draws_share_tree_structures_and_round_trip(estimator_class, tmp_path):
    X, signal = make_mixed_frame(5000)
    model = fit_estimator(estimator_class, X, signal, n_draws=100)
    assert len(model.ensemble_) < 0.5 * model.ensemble_._draws.tree_indices.size
    model.save(tmp_path / "model")
    for restored in (fasttrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.predict_interval(X[:50]), model.predict_interval(X[:50]))
        assert restored.diagnostics_ == model.diagnostics_


@pytest.mark.slow
def test_predict_interval_does_not_materialize_all_draws():
    X, y = make_regression_data(50_000)
    model = make_estimator(BARTRegressor, n_estimators=2, n_draws=500).fit(X[:100], y[:100])
    tracemalloc.start()
    model.predict_interval(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    all_draws_bytes = 8 * model.sigma_.size * len(X)
    assert peak_bytes < 0.3 * all_draws_bytes


@pytest.mark.slow
@pytest.mark.parametrize("init", ["root", "greedy"])
def test_one_chain_on_a_million_rows_allocates_under_300_mb(init):
    code = f"""
        import tracemalloc
        from fasttrees import BARTRegressor, Dataset
        from tests.estimators.test_bart import make_friedman_data
        model = BARTRegressor(n_burn=5, n_draws=5, n_chains=1, init={init!r})
        model.fit(*make_friedman_data(1000)[:2])
        dataset = Dataset(*make_friedman_data(1_000_000)[:2])
        tracemalloc.start()
        model.fit(dataset)
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code)) < 300e6
