"""Monotonic and interaction constraints in boosting."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import (
    make_regression_data,
    predict_scores,
)

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
LOSSES = ["log_loss", "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma"]


def make_nonlinear_data(rng, n_rows=500):
    X = rng.normal(size=(n_rows, 5))
    y = np.sin(3 * X[:, 0]) * X[:, 2] + np.cos(2 * X[:, 1]) + X[:, 0] - X[:, 1] + X[:, 3] * X[:, 4]
    X[:, 4] = rng.integers(0, 40, n_rows)
    X[rng.random(X.shape) < rng.choice([0, 0.2], 5)] = np.nan
    return X, np.exp((y + np.nan_to_num(X[:, 4]) % 3) / 3)


def make_random_booster(rng, loss, **params):
    estimator_class = (
        GradientBoostingClassifier if loss == "log_loss" else GradientBoostingRegressor
    )
    return estimator_class(
        loss=loss,
        n_estimators=15,
        learning_rate=0.5,
        subsample=rng.choice([0.3, 1]),
        sampling=rng.choice(["uniform", "gradient"]),
        max_bins=rng.choice([255, 600]),
        categorical_features=[4],
        **params,
        **({"quantile": [0.2, 0.6]} if loss == "quantile" else {}),
    )


@given(generators, st.sampled_from([*LOSSES, "tweedie"]))
def test_a_monotonic_constraint_holds_everywhere(rng, loss):
    X, y = make_nonlinear_data(rng)
    model = make_random_booster(rng, loss, monotonic_cst={0: 1, 1: -1})
    model.fit(X, y > 1.5 if loss == "log_loss" else y, rng.lognormal(size=500) ** rng.integers(2))
    grid = np.r_[-np.inf, np.linspace(-3, 3, 98), np.inf]
    for feature, direction in ((0, 1), (1, -1)):
        rows = make_nonlinear_data(rng, 30)[0].repeat(100, axis=0)
        rows[:, feature] = np.tile(grid, 30)
        steps = direction * np.diff(predict_scores(model, rows).reshape(30, 100, -1), axis=1)
        assert steps.min() >= 0
        assert steps.max() > 0


def iter_path_features(model):
    for tree in model.ensemble_:
        above = {0: frozenset()}
        for node in np.flatnonzero(tree.left >= 0):
            above[tree.left[node]] = above[tree.right[node]] = above[node] | {tree.feature[node]}
        yield from above.values()


@given(generators, st.sampled_from(LOSSES[:3]))
def test_every_path_stays_within_one_interaction_group(rng, loss):
    X, y = make_nonlinear_data(rng)
    groups = [set(rng.choice(5, rng.integers(1, 4)).tolist()) for _ in range(rng.integers(1, 4))]
    model = make_random_booster(rng, loss, interaction_cst=groups).fit(
        X, y > 1.5 if loss == "log_loss" else y
    )
    groups.append(set(range(5)).difference(*groups))
    assert all(any(path <= group for group in groups) for path in iter_path_features(model))


@pytest.mark.parametrize(
    ("interaction_cst", "max_path_features"),
    [("no_interactions", 1), ("pairwise", 2), ([["a", "b", 2]], 3)],
)
def test_named_interaction_constraints_reach_their_limit(interaction_cst, max_path_features):
    X, y = make_regression_data()
    model = GradientBoostingRegressor(interaction_cst=interaction_cst).fit(
        pd.DataFrame(X, columns=list("abcd")), y
    )
    assert max(map(len, iter_path_features(model))) == max_path_features


def test_correct_monotonic_constraint_keeps_the_accuracy():
    (X, y), test = make_regression_data(2000), make_regression_data(2000, seed=1)
    unconstrained, constrained = (
        GradientBoostingRegressor(monotonic_cst=c).fit(X, y) for c in (None, {"x0": 1})
    )
    assert constrained.score(*test) > unconstrained.score(*test) - 0.003


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotonic_cst": [1, 0, 0, 0]}, "two classes"),
        ({"monotonic_cst": {"age": 1}}, "not a column"),
        ({"interaction_cst": [0, 1]}, "list of lists"),
        ({"interaction_cst": [[9]]}, "not a column"),
    ],
)
def test_invalid_constraints(params, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingClassifier(**params).fit(make_regression_data()[0], np.arange(400) % 3)
