"""Tree growth, scores and staged predictions of the boosting estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from fasttrees.model.links import compute_class_probabilities
from tests.helpers import (
    compute_model_loss,
    make_deterministic_booster,
    make_regression_data,
)

pytestmark = pytest.mark.bounds_checked


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "published_mse"), [(0.001, 14.48), (0.2, 14.50)])
def test_boston_matches_an_introduction_to_statistical_learning(boston, rate, published_mse):
    X, y, X_test, y_test = boston
    # The lab's splits are exact, so every value gets a bin.
    model = make_deterministic_booster(
        GradientBoostingRegressor,
        n_estimators=5000,
        learning_rate=rate,
        max_depth=3,
        min_samples_leaf=1,
        max_bins=506,
    ).fit(X, y)
    assert compute_model_loss(model, X_test, y_test) == pytest.approx(published_mse, rel=0.05)


def test_digits():
    X, y = load_digits(return_X_y=True)
    assert (
        make_deterministic_booster(GradientBoostingClassifier)
        .fit(X[::2], y[::2])
        .score(X[1::2], y[1::2])
        > 0.94
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_first_round_takes_newton_steps_from_the_log_odds(n_classes):
    X, signal = make_regression_data()
    y, weights = np.digitize(signal, [0.5, -0.5][: n_classes - 1]), 1.0 + np.arange(400) % 3
    model = make_deterministic_booster(
        GradientBoostingClassifier, n_estimators=1, learning_rate=0.3, l2_regularization=2.0
    )
    leaves = model.fit(X, y, weights).apply(X)[:, 0]
    class_fractions = np.bincount(y, weights) / weights.sum()
    assert_allclose(
        compute_class_probabilities(model.ensemble_.link, model.ensemble_.base[None])[0],
        class_fractions,
    )
    for tree, nodes in zip(model.ensemble_, leaves.T, strict=True):
        label, factor = (1, 1) if n_classes == 2 else (tree.output, 3 / 2)
        p = class_fractions[label]
        gradients = np.bincount(nodes, weights * (p - (y == label)))
        hessians = np.bincount(nodes, weights * p * (1 - p) * factor)
        assert_allclose(tree.value[nodes], (-0.3 * gradients / (hessians + 2))[nodes], atol=1e-6)


def test_growth_limits():
    X, y = make_regression_data(2000)

    def fit_tree(**params):
        return (
            make_deterministic_booster(GradientBoostingRegressor, n_estimators=1, **params)
            .fit(X, y)
            .ensemble_[0]
        )

    assert len(fit_tree().value) == 61
    assert len(fit_tree(max_leaf_nodes=5).value) == 9
    assert len(fit_tree(max_leaf_nodes=None, max_depth=3).value) == 15
    assert fit_tree(min_samples_leaf=300).count.min() >= 300
    gains = fit_tree(min_split_gain=20.0).gain
    assert 20 < gains[gains > 0].min() < 100


def test_rows_and_features_are_sampled():
    X, y = make_regression_data(10_000)
    model = make_deterministic_booster(
        GradientBoostingRegressor, subsample=0.3, max_features=1, learning_rate=0.001
    ).fit(X, y)
    counts = [tree.count[0] for tree in model.ensemble_]
    assert np.mean(counts) == pytest.approx(3000, rel=0.01)
    assert np.std(counts) == pytest.approx(np.sqrt(10_000 * 0.3 * 0.7), rel=0.3)
    assert np.bincount([tree.feature[0] for tree in model.ensemble_], minlength=4).min() > 10


def test_round_with_an_empty_row_sample():
    X, y = make_regression_data(20)
    assert np.isfinite(
        make_deterministic_booster(GradientBoostingRegressor, subsample=0.01).fit(X, y).predict(X)
    ).all()


@pytest.mark.parametrize(
    ("subsample", "sampling"), [(1.0, "uniform"), (0.5, "uniform"), (0.2, "gradient")]
)
def test_scores_are_the_losses_of_the_model(task, subsample, sampling):
    estimator_class, X, y = task
    weights = np.random.default_rng(0).lognormal(0, 2, 1000)
    X = X.assign(items=X["items"].where(np.arange(1000) % 7 * (np.arange(1000) >= 700) != 1))
    validation = {"X_val": X[700:], "y_val": y[700:], "sample_weight_val": weights[700:]}
    model = make_deterministic_booster(
        estimator_class,
        n_estimators=20,
        subsample=subsample,
        sampling=sampling,
        early_stopping=False,
    )
    model.fit(X[:700], y[:700], weights[:700], **validation)
    assert len(model.train_score_) == len(model.validation_score_) == 21
    for score, rows in [
        (model.train_score_, slice(700)),
        (model.validation_score_, slice(700, None)),
    ]:
        assert -score[-1] == pytest.approx(
            compute_model_loss(model, X[rows], y[rows], weights[rows]), rel=1e-5
        )


def test_stages_are_the_shorter_models(task, monkeypatch):
    monkeypatch.setattr("fasttrees.model.ensemble.STAGED_LEAF_BATCH_SIZE", 4000)
    estimator_class, X, y = task
    long, short = (
        make_deterministic_booster(estimator_class, n_estimators=n).fit(X, y) for n in (9, 6)
    )
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(long, method):
            stages = list(getattr(long, f"staged_{method}")(X))
            assert len(stages) == 9
            assert_array_equal(stages[5], getattr(short, method)(X))


def test_a_diverging_rate_is_an_error():
    with pytest.raises(ValueError, match="learning_rate"):
        make_deterministic_booster(GradientBoostingRegressor, learning_rate=50).fit(
            *make_regression_data()
        )


def test_prediction_routes_rows_as_training_did_when_gains_are_near_rounding():
    X = np.c_[[0, 0, 1, 1, 2, 2, np.nan, 1] * 2, [0] * 8 + [1] * 8]
    y = np.r_[1 + np.array([5, 2, 2, 3, 4, 5, 1, 1]) * 2.0**-23, -np.ones(8)]
    model = make_deterministic_booster(
        GradientBoostingRegressor, n_estimators=1, min_samples_leaf=1
    ).fit(X, y)
    tree = model.ensemble_[0]
    counts = np.bincount(model.apply(X)[:, 0], minlength=len(tree.count))
    assert_array_equal(counts, np.where(tree.left < 0, tree.count, 0))


@pytest.mark.parametrize(
    ("n_categories", "n_rows", "min_samples_leaf"), [(9, 81, 20), (250, 20_000, 1600)]
)
def test_categories_smaller_than_min_samples_leaf_are_split(n_categories, n_rows, min_samples_leaf):
    X = np.arange(n_rows)[:, None] % n_categories
    model = make_deterministic_booster(
        GradientBoostingRegressor, min_samples_leaf=min_samples_leaf, categorical_features=[0]
    )
    assert model.fit(X, X[:, 0] % 2).score(X, X[:, 0] % 2) > 0.99


def test_node_weights_are_exact_across_magnitudes():
    sizes, weights = [100_000, 60, 40], [1e6, 1e-6, 1.6e-6]
    X = np.repeat([0.0, 1, 2], sizes)[:, None]
    model = make_deterministic_booster(GradientBoostingRegressor, n_estimators=1).fit(
        X, X[:, 0], np.repeat(weights, sizes)
    )
    tree = model.ensemble_[0]
    assert_allclose(np.sort(tree.weight[tree.left < 0]), [6e-5, 6.4e-5, 1e11], rtol=1e-6)
