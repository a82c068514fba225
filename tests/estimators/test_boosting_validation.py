"""How boosting selects its number of rounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold, TimeSeriesSplit

import fasttrees
from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import (
    assert_same_model,
    make_deterministic_booster,
    make_regression_data,
)


def test_validation_rows_do_not_affect_the_trees(task):
    estimator_class, X, y = task
    with_validation = make_deterministic_booster(estimator_class, early_stopping=False).fit(
        X[:700], y[:700], X_val=X[700:], y_val=y[700:]
    )
    assert_same_model(
        with_validation, make_deterministic_booster(estimator_class).fit(X[:700], y[:700])
    )


def test_early_stopping_keeps_the_best_round(task):
    estimator_class, X, y = task
    validation = {"X_val": X[700:], "y_val": y[700:]}
    full = make_deterministic_booster(estimator_class, early_stopping=False).fit(
        X[:700], y[:700], **validation
    )
    stopped = make_deterministic_booster(estimator_class, n_estimators=10_000).fit(
        X[:700], y[:700], **validation
    )
    assert stopped.n_estimators_ == np.argmax(full.validation_score_[: stopped.n_estimators_ + 21])
    assert stopped.n_estimators_ < 90
    assert_same_model(
        stopped,
        make_deterministic_booster(estimator_class, n_estimators=stopped.n_estimators_).fit(
            X[:700], y[:700]
        ),
    )
    assert f"{-stopped.validation_score_[-1]:.6g}" in str(stopped.summary())
    assert (
        make_deterministic_booster(estimator_class, tol=0.5, n_iter_no_change=3)
        .fit(X[:700], y[:700], **validation)
        .n_estimators_
        == 3
    )


def test_early_stopping_uses_validation_fraction(task):
    estimator_class, X, y = task
    model = make_deterministic_booster(
        estimator_class, n_estimators=10_000, early_stopping=True, validation_fraction=0.25
    ).fit(X, y)
    assert 5 < model.n_estimators_ < 200
    assert model.ensemble_[0].count[0] == pytest.approx(750, abs=3)


@pytest.mark.parametrize("y", [[0], [0] * 50, [0] + [1] * 49, [0, 1] + [2] * 48, [0, 1, 2]])
def test_early_stopping_with_single_row_classes(y):
    X = np.arange(len(y))[:, None]
    model = make_deterministic_booster(
        GradientBoostingClassifier, early_stopping=True, validation_fraction=0.9
    ).fit(X, y)
    assert (model.predict_proba(X) > 0).all()
    assert len(model.apply(X)) == len(y)


def test_invalid_validation_arguments():
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="X_val"):
        make_deterministic_booster(GradientBoostingRegressor).fit(X, y, y_val=y)
    with pytest.raises(ValueError, match="y_val"):
        make_deterministic_booster(GradientBoostingRegressor).fit(X, y, X_val=X)
    with pytest.raises(ValueError, match="y_val holds the label 2"):
        make_deterministic_booster(GradientBoostingClassifier).fit(
            X, y > 0, X_val=X, y_val=2 * (y > 0)
        )


def test_one_huge_validation_target_does_not_hide_progress():
    X, y = make_regression_data()
    y_val = y + 1e9 * (y == y.max())
    assert (
        make_deterministic_booster(GradientBoostingRegressor, tol=0)
        .fit(X, y, X_val=X, y_val=y_val)
        .n_estimators_
        > 10
    )


@pytest.mark.parametrize("validation_method", ["folds", "hold-out", "X_val", "cv", "fixed"])
def test_resolved_params_reproduce_the_model(task, validation_method, monkeypatch):
    estimator_class, X, y = task
    if validation_method == "hold-out":
        monkeypatch.setattr("fasttrees.estimators.boosting.auto_params.HOLDOUT_ROW_THRESHOLD", 500)
    fit_params = {"X_val": X[700:], "y_val": y[700:]} if validation_method == "X_val" else {}
    params = {"cv": {"cv": 3}, "fixed": {"n_estimators": 7}}.get(validation_method, {})
    model = estimator_class(random_state=None, **params).fit(X[:700], y[:700], **fit_params)
    assert_same_model(estimator_class(**model.resolved_params_).fit(X[:700], y[:700]), model)
    assert {k for k, v in model.resolved_params_.items() if v == "auto"} <= {
        "verbose",
        "huber_delta",
    }
    assert model.ensemble_[0].count[0] == pytest.approx(
        630 if validation_method == "hold-out" else 700, abs=2
    )
    assert len(model.validation_score_) == (validation_method != "fixed") * (
        model.n_estimators_ + 1
    )


def test_rounds_follow_the_signal():
    X, y = make_regression_data(2000)
    assert GradientBoostingRegressor().fit(X, y).n_estimators_ > 100
    assert 1 <= GradientBoostingRegressor().fit(X, y[::-1]).n_estimators_ < 15


def test_cv_keeps_the_best_mean_round_and_fits_all_rows(task):
    estimator_class, X, y = task
    folds = list(KFold(4).split(X))
    dataset, fixed = Dataset(X, y), {"n_estimators": 150, "early_stopping": False}
    model = make_deterministic_booster(estimator_class, n_estimators=150, cv=folds, tol=0).fit(
        dataset
    )
    curves = [
        make_deterministic_booster(estimator_class, **fixed)
        .fit(dataset[a], X_val=dataset[b])
        .validation_score_
        for a, b in folds
    ]
    mean = np.mean(curves, axis=0)
    assert_allclose(model.validation_score_, mean[: mean.argmax() + 1])
    assert_same_model(
        model,
        make_deterministic_booster(estimator_class, n_estimators=int(mean.argmax())).fit(X, y),
    )


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"cv": 5}, {"validation_fraction": 0.3}])
def test_groups_keep_copies_of_a_row_from_leaking(params):
    X, y = make_regression_data(200)
    X, noise, groups = X.repeat(10, axis=0), y[::-1].repeat(10), np.arange(2000) // 10
    # Shuffled and with distinct targets, these rows are neither duplicates nor in time order.
    order = np.random.default_rng(0).permutation(2000)
    X, noise, groups = X[order], noise[order] + 1e-6 * order, groups[order]
    model = GradientBoostingRegressor(**params)
    assert model.fit(X, noise, groups=[f"g{k}" for k in groups]).n_estimators_ < 30
    assert model.set_params(learning_rate=0.3).fit(X, noise).n_estimators_ > 60


@pytest.mark.slow
def test_time_ordered_folds_do_not_see_the_future():
    days, walk = np.arange(1000)[:, None], np.random.default_rng(0).normal(size=1000).cumsum()
    ordered, shuffled = (
        GradientBoostingRegressor(cv=cv).fit(days, walk) for cv in (TimeSeriesSplit(), 5)
    )
    assert ordered.validation_score_[-1] < 10 * shuffled.validation_score_[-1]


@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy", "neg_brier_score", "f1_macro"])
def test_any_scorer_chooses_the_round(scoring, tmp_path):
    X, signal = make_regression_data(900)
    y, weights = np.where(signal > 0, "up", "down"), 1.0 + np.arange(300) % 4
    scorer = get_scorer(scoring)
    if scoring == "neg_brier_score":
        y = (y == "up") * 1
    model = GradientBoostingClassifier(n_estimators=25, scoring=scorer)
    model.fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:], sample_weight_val=weights)
    expected = scorer(model, X[600:], y[600:], sample_weight=weights)
    assert model.validation_score_[-1] == pytest.approx(expected) == model.validation_score_.max()
    assert model.train_score_[-1] == pytest.approx(scorer(model, X[:600], y[:600]))
    model.save(tmp_path / "model")
    assert f"{expected:.6g}" in str(fasttrees.load(tmp_path / "model").summary())


@pytest.mark.parametrize("n_estimators", ["auto", 50])
def test_callbacks_log_and_stop(n_estimators):
    reports = []
    callbacks = [reports.append, lambda progress: progress.round == 11]
    model = GradientBoostingRegressor(n_estimators=n_estimators, callbacks=callbacks).fit(
        *make_regression_data()
    )
    assert [progress.round for progress in reports] == list(range(1, 12))
    assert model.n_estimators_ == 11
    if n_estimators == "auto":
        assert [progress.validation_score for progress in reports] == model.validation_score_[
            1:
        ].tolist()
    else:
        assert [progress.train_score for progress in reports] == model.train_score_[1:].tolist()


@pytest.mark.parametrize(
    ("params", "fit_params", "message"),
    [
        ({"cv": 3}, {"X_val": [[0] * 4], "y_val": [0]}, "neither X_val"),
        ({"cv": 1}, {}, "cv must be"),
        ({}, {"groups": [0] * 400}, "one group"),
        ({}, {"groups": [0, 1]}, "groups has 2 values"),
        ({"callbacks": print}, {}, "list of functions"),
        ({"scoring": "best"}, {}, "scoring"),
    ],
)
def test_invalid_validation_params(params, fit_params, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(**params).fit(*make_regression_data(), **fit_params)


def test_separable_classes_stop_long_before_the_limit_of_rounds():
    X = np.random.default_rng(0).normal(size=(1000, 5))
    model = GradientBoostingClassifier().fit(X, X[:, 0] > 0)
    assert model.n_estimators_ < 600
    assert model.score(X, X[:, 0] > 0) == 1
