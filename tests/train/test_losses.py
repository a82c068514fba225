"""The built-in boosting losses, for one and several outputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics

import fasttrees
from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.training_data import build_training_data
from fasttrees.kernels.runtime import SINGLE_THREAD
from fasttrees.train.boosting import losses
from fasttrees.train.boosting.score_tracker import ScoreTracker
from fasttrees.train.training_data import Targets
from tests.helpers import (
    make_deterministic_booster,
    make_regression_data,
)

pytestmark = pytest.mark.bounds_checked


def make_half_deviance(power):
    def compute_loss(y, raw):
        pairs = zip(y, np.exp(raw[:, 0]), strict=True)
        return np.array(
            [metrics.mean_tweedie_deviance([a], [b], power=power) / 2 for a, b in pairs]
        )

    return compute_loss


def compute_softmax_loss(y, raw):
    return special.logsumexp(raw, axis=1) - raw[np.arange(len(y)), y]


# The loss, its formula for each row, and the surrogate for its hessian, if any.
CASES = {
    "squared": (losses.SquaredError, lambda y, raw: (raw[:, 0] - y) ** 2 / 2, None),
    "huber": (
        lambda targets: losses.Huber(0.7, targets),
        lambda y, raw: special.huber(0.7, raw[:, 0] - y),
        lambda y, raw, true: np.where(abs(raw - y) < 0.7, true, 0.7 / abs(raw - y)),
    ),
    "quantile": (
        lambda targets: losses.Pinball(0.3),
        lambda y, raw: np.maximum(0.3 * (y - raw[:, 0]), 0.7 * (raw[:, 0] - y)),
        lambda y, raw, true: 1 + true,
    ),
    "poisson": (lambda targets: losses.Tweedie(1.0, targets), make_half_deviance(1), None),
    "tweedie": (lambda targets: losses.Tweedie(1.3, targets), make_half_deviance(1.3), None),
    "gamma": (lambda targets: losses.Tweedie(2.0, targets), make_half_deviance(2), None),
    "binary": (
        lambda targets: losses.LogLoss(np.arange(2), 2),
        lambda y, raw: np.logaddexp(0, raw[:, 0]) - y * raw[:, 0],
        None,
    ),
    "multiclass": (
        lambda targets: losses.LogLoss(np.arange(3), 3),
        compute_softmax_loss,
        lambda y, raw, true: true * 3 / 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_agree_with_finite_differences(name):
    (make_loss, compute_loss, surrogate_hessian), rng = CASES[name], np.random.default_rng(0)
    n_classes = {"binary": 2, "multiclass": 3}.get(name)
    y = rng.integers(n_classes, size=40).astype(np.uint16) if n_classes else rng.lognormal(1, 1, 40)
    loss = make_loss(Targets(y))
    raw = rng.normal(1, 2, (40, len(loss.outputs)))
    data = build_training_data(GradientBoostingRegressor(), make_constant_input(y), None)._replace(
        init_raw_predictions=raw
    )
    tracker = ScoreTracker(data, loss, raw[0])
    loss.compute_gradients(SINGLE_THREAD, tracker.buffers, tracker.y)
    for score, scaling in enumerate(loss.scalings):
        below, at, above = (
            compute_loss(y, raw + k * 1e-3 * np.eye(raw.shape[1])[score]) for k in (-1, 0, 1)
        )
        gradients, hessians = (
            tracker.buffers.grad_hess[score, :80].reshape(40, 2).T * scaling.hessian_scale
        )
        second = (above - 2 * at + below) / 1e-6
        assert_allclose(
            gradients * scaling.score_scale, (above - below) / 2e-3, rtol=1e-4, atol=1e-7
        )
        expected = surrogate_hessian(y, raw[:, 0], second) if surrogate_hessian else second
        assert_allclose(hessians, expected, rtol=1e-4, atol=1e-7)


def make_constant_input(y):
    return FitInput(Dataset(np.zeros((len(y), 1))), y, None)


METRICS = {
    "squared_error": metrics.mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "quantile": lambda y, p, **k: metrics.mean_pinball_loss(y, p, alpha=0.8, **k),
    "huber": lambda y, p, sample_weight: np.average(special.huber(2, y - p), weights=sample_weight),
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
    "tweedie": lambda y, p, **k: metrics.mean_tweedie_deviance(y, p, power=1.2, **k),
}
OPTIONS = {"quantile": 0.8, "huber_delta": 2, "tweedie_power": 1.2}


@pytest.mark.parametrize("loss", METRICS)
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_each_loss_is_lowered_and_reported(loss, n_outputs, tmp_path):
    X, signal = make_regression_data(1500)
    y = np.exp(np.c_[signal / 2, 3 + X[:, 2]][:, :n_outputs].squeeze())
    weights = 1.0 + np.arange(1500) % 3
    model = GradientBoostingRegressor(loss=loss, n_estimators=60, **OPTIONS)
    model.fit(X[:999], y[:999], weights[:999], X_val=X[999:], y_val=y[999:]).save(tmp_path / "m")
    pairs = zip(np.atleast_2d(y[999:].T), np.atleast_2d(model.predict(X[999:]).T), strict=True)
    expected = np.mean([METRICS[loss](*pair, sample_weight=None) for pair in pairs])
    assert -model.validation_score_[-1] == pytest.approx(expected, rel=1e-5)
    assert expected < -0.5 * model.validation_score_[0]
    assert_array_equal(fasttrees.load(tmp_path / "m").predict(X), model.predict(X))
    assert_array_equal(list(model.staged_predict(X))[-1], model.predict(X))


@pytest.mark.parametrize("loss", METRICS)
@pytest.mark.parametrize("factor", [2.0**-200, 2.0**200])
def test_the_unit_of_the_target_does_not_matter(loss, factor):
    X, signal = make_regression_data(2000)
    y = np.exp(signal / 2)
    fits = [
        GradientBoostingRegressor(loss=loss, n_estimators=50).fit(X, y * k) for k in (1, factor)
    ]
    assert fits[1].score(X, y * factor) == pytest.approx(fits[0].score(X, y), abs=0.01)


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_robust_losses_ignore_outliers(loss):
    X, y = make_regression_data(2000)
    contaminated = np.where(np.arange(2000) % 50 == 0, 1e9, y)
    assert (
        GradientBoostingRegressor(loss=loss)
        .fit(X, contaminated)
        .score(*make_regression_data(seed=1))
        > 0.9
    )


@pytest.mark.slow
def test_several_quantiles_cover_and_never_cross():
    rng = np.random.default_rng(0)
    X = rng.random((12_000, 2))
    y, quantiles = X[:, 0] + X[:, 1] * rng.normal(size=12_000), [0.1, 0.5, 0.51, 0.9]
    model = GradientBoostingRegressor(loss="quantile", quantile=quantiles).fit(X[:4000], y[:4000])
    predicted = model.predict(X[4000:])
    assert (np.diff(predicted) >= 0).all()
    assert (np.diff(model.ensemble_.predict_raw(X)) < 0).any()
    assert_allclose((y[4000:, None] <= predicted).mean(axis=0), quantiles, atol=0.025)
    assert 0.1 < model.score(X, y) < 0.5


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"loss": "poisson"}, [-1, 2], "at or above 0"),
        ({"loss": "tweedie"}, [0, 0], "some y above 0"),
        ({"loss": "gamma"}, [0, 2], "every y above 0"),
        ({"loss": "tweedie", "tweedie_power": 3}, [1, 2], "tweedie_power"),
        ({"loss": "quantile", "quantile": [0.9, 0.1]}, [1, 2], "increasing"),
        ({"loss": "quantile", "quantile": []}, [1, 2], "quantile must be"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, [[1, 2], [3, 4]], "single target"),
        ({"loss": "l1"}, [1, 2], "absolute_error"),
        ({"exposure": 0}, [1, 2], "log link"),
        ({"loss": "poisson", "exposure": 0}, [1, 2], "exposure is zero"),
        ({"loss": "poisson", "exposure": 1}, [1, 2], "negative"),
        ({"loss": "poisson", "exposure": [1, 1]}, [1, 2], "names a column"),
        ({"offset": 2}, [1, 2], "'x2' contains NaN"),
        ({"offset": "age"}, [1, 2], "not a column"),
    ],
)
def test_invalid_targets_and_params(params, y, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(**params).fit([[0, -1, np.nan], [1, 1, 1]], y)


def test_several_targets_and_labels_are_each_fitted_as_if_alone(tmp_path):
    X, signal = make_regression_data()
    targets = np.c_[signal, 1e6 * X[:, 2]]
    for estimator_class, y in (
        (GradientBoostingRegressor, targets),
        (GradientBoostingClassifier, targets > 0),
    ):
        joint_model = make_deterministic_booster(estimator_class, n_estimators=9).fit(X, y)
        separate_predictions = [
            make_deterministic_booster(estimator_class, n_estimators=9).fit(X, column).predict(X)
            for column in y.T
        ]
        joint_model.save(tmp_path / "model")
        assert_allclose(
            fasttrees.load(tmp_path / "model").predict(X), np.column_stack(separate_predictions)
        )
    assert_array_equal(joint_model.predict_proba(X) > 0.5, joint_model.predict(X))
    with pytest.raises(ValueError, match="only 0 and 1"):
        GradientBoostingClassifier().fit(X, targets.astype(int))
