"""Evaluation sets, checkpoints, truncation and logging in boosting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.base import is_classifier

import fasttrees
from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import (
    assert_same_model,
    compute_model_loss,
    make_deterministic_booster,
    make_regression_data,
)


def test_eval_sets_are_recorded_and_select_nothing(task, tmp_path):
    estimator_class, X, y = task
    is_classification = is_classifier(estimator_class())
    metric = "accuracy" if is_classification else "r2"
    loss_name = "neg_log_loss" if is_classification else "neg_mean_squared_error"
    weights = 1.0 + np.arange(200) % 3
    params = {"n_estimators": 300, "learning_rate": 0.4, "n_iter_no_change": 4}
    validation = {"X_val": X[600:800], "y_val": y[600:800]}
    reports = []
    model = estimator_class(**params, eval_metrics=[metric], callbacks=[reports.append])
    model.fit(X[:600], y[:600], **validation, eval_sets={"test": (X[800:], y[800:], weights)})
    assert_same_model(model, estimator_class(**params).fit(X[:600], y[:600], **validation))

    results = model.evals_result_
    best = model.n_estimators_ - 1
    assert list(results) == ["train", "validation", "test"]
    assert len(results["test"][metric]) == len(reports) > model.n_estimators_
    assert results["validation"][loss_name][: best + 1] == model.validation_score_[1:].tolist()
    assert results["train"][metric][best] == pytest.approx(model.score(X[:600], y[:600]))
    assert results["test"][metric][best] == pytest.approx(model.score(X[800:], y[800:], weights))
    expected_loss = compute_model_loss(model, X[800:], y[800:], weights)
    assert -results["test"][loss_name][best] == pytest.approx(expected_loss, rel=1e-5)
    assert reports[best].metrics["test"][metric] == results["test"][metric][best]
    model.save(tmp_path / "model")
    assert fasttrees.load(tmp_path / "model").evals_result_ == results


def test_eval_sets_follow_the_model_of_a_cross_validated_fit():
    X, y = make_regression_data()
    X_test, y_test = make_regression_data(seed=1)
    scorer = metrics.make_scorer(metrics.max_error)
    model = GradientBoostingRegressor(eval_metrics={"max": scorer}, learning_rate=0.3)
    model.fit(X, y, eval_sets={"test": (X_test, y_test)})
    expected = [metrics.max_error(y_test, stage) for stage in model.staged_predict(X_test)]
    assert_allclose(model.evals_result_["test"]["max"][: len(expected)], expected)


@pytest.mark.parametrize(
    "eval_sets", [[([[0] * 4], [0])], {"train": ([[0] * 4], [0])}, {"test": [[0] * 4]}]
)
def test_invalid_eval_sets(eval_sets):
    with pytest.raises((TypeError, ValueError), match="eval_sets"):
        GradientBoostingRegressor().fit(*make_regression_data(), eval_sets=eval_sets)


@pytest.mark.parametrize(
    ("params", "has_x_val"),
    [({"n_estimators": 20}, False), ({}, True), ({"validation_fraction": 0.2}, False), ({}, False)],
)
def test_checkpoint_resumes_to_the_uninterrupted_model(params, has_x_val, tmp_path):
    X, y = make_regression_data()
    X_val, y_val = make_regression_data(seed=1)
    fit_params = {"X_val": X_val, "y_val": y_val} if has_x_val else {}

    def save_and_interrupt(progress):
        if progress.round == 9:
            progress.get_model().save(tmp_path / "checkpoint")
            raise KeyboardInterrupt

    params = params | {"learning_rate": 0.2}
    with pytest.raises(KeyboardInterrupt):
        GradientBoostingRegressor(**params, callbacks=[save_and_interrupt]).fit(X, y, **fit_params)
    expected = GradientBoostingRegressor(**params).fit(X, y, **fit_params)
    resumed = fasttrees.load(tmp_path / "checkpoint")
    assert_array_equal(resumed.predict(X), expected.truncate(9).predict(X))
    assert_same_model(resumed.fit(X, y, **fit_params), expected)
    assert resumed.evals_result_ == expected.evals_result_


def test_truncate_equals_a_shorter_fit(task, tmp_path):
    estimator_class, X, y = task
    model = estimator_class(n_estimators=9).fit(X, y)
    model.truncate(4).save(tmp_path / "model")
    truncated = fasttrees.load(tmp_path / "model")
    expected = estimator_class(n_estimators=4).fit(X, y)
    assert_same_model(truncated, expected)
    assert_array_equal(truncated.train_score_, expected.train_score_)
    assert truncated.resolved_params_ == expected.resolved_params_
    assert model.n_estimators_ == 9
    for n_estimators in (0, 10, 2.5):
        with pytest.raises(ValueError, match="n_estimators"):
            model.truncate(n_estimators)


def test_integer_verbose_logs_every_nth_round(capsys):
    model = GradientBoostingRegressor(n_estimators=7, verbose=3).fit(*make_regression_data())
    assert capsys.readouterr().out.splitlines() == [
        f"[{index}]  train neg_mean_squared_error: {model.train_score_[index]:.6g}"
        for index in (3, 6)
    ]


def test_l1_shrinks_the_gradient_sums():
    X, y = make_regression_data()
    params = {"n_estimators": 1, "learning_rate": 1.0, "max_leaf_nodes": 4}
    model = make_deterministic_booster(GradientBoostingRegressor, l1_regularization=20, **params)
    leaves = model.fit(X, y).apply(X)[:, 0]
    tree = model.ensemble_[0]
    sums = np.bincount(leaves, y - y.mean())[leaves]
    counts = np.bincount(leaves)[leaves]
    shrunk_sums = np.sign(sums) * np.maximum(np.abs(sums) - 20, 0)
    assert_allclose(tree.value[leaves], shrunk_sums / counts, atol=1e-6)
    assert tree.gain.sum() == pytest.approx(np.sum((shrunk_sums / counts) ** 2), rel=1e-5)
    assert len(model.set_params(l1_regularization=1e4).fit(X, y).ensemble_[0].value) == 1


def test_lightgbm_and_xgboost_names_are_translated():
    with pytest.raises(TypeError, match="instead of num_leaves, use max_leaf_nodes"):
        GradientBoostingClassifier(num_leaves=31)
    with pytest.raises(ValueError, match="instead of reg_alpha, use l1_regularization"):
        GradientBoostingRegressor().set_params(reg_alpha=1)
    with pytest.raises(TypeError, match="instead of eval_set, use X_val"):
        GradientBoostingRegressor().fit([[0]], [0], eval_set=[])
    with pytest.raises(TypeError, match="unexpected keyword argument 'weights'"):
        GradientBoostingRegressor().fit([[0]], [0], weights=[1])


def test_log_loss_scorer_with_a_class_absent_from_the_validation_rows():
    X, signal = make_regression_data()
    y = np.where(np.arange(400) == 0, 2, signal > 0)
    params = {"n_estimators": 10, "cv": 3}
    model = GradientBoostingClassifier(scoring="neg_log_loss", **params).fit(X, y)
    expected = GradientBoostingClassifier(**params).fit(X, y)
    assert_allclose(model.validation_score_, expected.validation_score_, rtol=1e-5)


def test_scorer_without_weights_is_named():
    def score_without_weights(estimator, X, y):
        return 0.0

    model = GradientBoostingRegressor(scoring=score_without_weights, n_estimators=2)
    with pytest.raises(ValueError, match="score_without_weights does not accept sample_weight"):
        model.fit(*make_regression_data(), sample_weight=np.arange(1, 401))


def test_checkpoints_with_scoring_keep_the_best_round():
    X, y = make_regression_data()
    X_val, y_val = make_regression_data(seed=1)
    checkpoints = []
    params = {"scoring": "accuracy", "n_iter_no_change": 8, "n_estimators": 200}
    model = GradientBoostingClassifier(
        **params, callbacks=[lambda progress: checkpoints.append(progress.get_model())]
    )
    model.fit(X, y > 0, X_val=X_val, y_val=y_val > 0)
    for checkpoint in checkpoints[5::12]:
        checkpoint.set_params(callbacks=None).fit(X, y > 0, X_val=X_val, y_val=y_val > 0)
        assert_same_model(checkpoint, model)


def test_metrics_keep_distinct_names(tmp_path):
    X, y = make_regression_data()
    model = GradientBoostingRegressor(n_estimators=2, eval_metrics=[lambda *_: 1, lambda *_: 2])
    assert list(model.fit(X, y).evals_result_["train"].values())[1:] == [[1, 1], [2, 2]]
    model.set_params(eval_metrics={"fit": "r2", "one": lambda *_: 1}).fit(X, y)
    model.save(tmp_path / "model")
    assert fasttrees.load(tmp_path / "model").eval_metrics == {"fit": "r2"}
