"""User-defined boosting losses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fasttrees
from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import (
    make_deterministic_booster,
    make_regression_data,
    run_python,
)
from tests.train.test_losses import compute_softmax_loss


class Squared:
    def loss(self, y, raw):
        return (raw - y) ** 2

    def gradients(self, y, raw):
        return 2 * (raw - y), np.full(raw.shape, 2.0)


class Poisson:
    link = "log"

    def loss(self, y, raw):
        return 2 * (special.xlogy(y, y) - y * raw - y + np.exp(raw))

    def gradients(self, y, raw):
        return np.exp(raw) - y, np.exp(raw)


class Softmax:
    loss = staticmethod(compute_softmax_loss)

    def gradients(self, y, raw):
        probabilities = special.softmax(raw, axis=1)
        return probabilities - np.eye(3)[y], 1.5 * probabilities * (1 - probabilities)


@pytest.mark.parametrize(
    ("custom", "name"),
    [(Squared(), "squared_error"), (Poisson(), "poisson"), (Softmax(), "log_loss")],
)
def test_custom_loss_equals_the_builtin_loss(custom, name):
    X, signal = make_regression_data()
    estimator_class = (
        GradientBoostingClassifier if name == "log_loss" else GradientBoostingRegressor
    )
    y = np.digitize(signal, [-1, 1]) if name == "log_loss" else np.exp(signal)
    fit_params = {"sample_weight": 1.0 + np.arange(300) % 3, "X_val": X[300:], "y_val": y[300:]}
    custom_model, builtin_model = (
        make_deterministic_booster(estimator_class, loss=k, n_estimators=9).fit(
            X[:300], y[:300], **fit_params
        )
        for k in (custom, name)
    )
    assert isinstance(custom, fasttrees.CustomLoss)
    assert_allclose(
        custom_model.ensemble_.predict_raw(X), builtin_model.ensemble_.predict_raw(X), atol=1e-5
    )
    assert_allclose(custom_model.validation_score_, builtin_model.validation_score_, rtol=1e-5)


@pytest.mark.slow
def test_model_with_custom_loss_loads_without_its_class(tmp_path):
    X, signal = make_regression_data()
    model = GradientBoostingRegressor(loss=Poisson(), callbacks=[repr]).fit(X, np.exp(signal))
    model.save(tmp_path / "model")
    code = "import sys, fasttrees; print(fasttrees.load(sys.argv[1]).predict([[0, 0, 0, 0]])[0])"
    assert float(run_python(code, tmp_path / "model")) == model.predict([[0, 0, 0, 0]])[0]
    with pytest.raises(ValueError, match="holds no code"):
        fasttrees.load(tmp_path / "model").fit(X, signal)


@pytest.mark.parametrize(
    ("hessian", "message"),
    [
        (np.ones(3), "shape"),
        (np.full(400, np.nan), "NaN"),
        (-np.ones(400), "negative"),
        (np.zeros(400), "zero"),
    ],
)
def test_invalid_hessians_raise(hessian, message):
    custom = Squared()
    custom.gradients = lambda y, raw: (raw - y, hessian)
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(loss=custom).fit(*make_regression_data())


class RowCheckingLoss:
    """Squared error that verifies `y` against its own copy of the targets."""

    def __init__(self, targets):
        self.targets = targets
        self.seen_rows = set()

    def loss(self, y, raw):
        return (raw - y) ** 2

    def gradients(self, y, raw, rows):
        np.testing.assert_array_equal(y, self.targets[rows])
        self.seen_rows.update(rows.tolist())
        return 2 * (raw - y), np.full(raw.shape, 2.0)


@pytest.mark.parametrize("has_x_val", [False, True])
def test_custom_loss_receives_the_row_indices(has_x_val):
    X, y = make_regression_data()
    X[:, 3] = np.arange(400) % 20
    weights = np.arange(300) % 3
    fit_params = {"X_val": X[300:], "y_val": y[300:]} if has_x_val else {}
    loss = RowCheckingLoss(y)
    model = GradientBoostingRegressor(loss=loss, learning_rate=0.3, categorical_features=[3])
    model.fit(X[:300], y[:300], weights, **fit_params)
    validation_rows = range(300, 400) if has_x_val else ()
    assert loss.seen_rows == {*np.flatnonzero(weights).tolist(), *validation_rows}


def test_negative_loss_of_several_targets_selects_the_rounds():
    custom = Squared()
    custom.loss = lambda y, raw: ((raw - y) ** 2).sum(axis=1) - 100
    X, y = make_regression_data()
    targets = np.c_[y, -y]
    assert GradientBoostingRegressor(loss=custom).fit(X, targets).score(X, targets) > 0.8
