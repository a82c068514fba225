"""Bagging, random forests and extra trees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score, mean_squared_error, r2_score, recall_score

import fasttrees
from fasttrees import (
    BaggingClassifier,
    BaggingRegressor,
    Dataset,
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests import oracles
from tests.helpers import assert_same_model, make_mixed_frame, make_regression_data

pytestmark = pytest.mark.bounds_checked


def get_sample_counts(model):
    """Return how often each tree sampled each row, with shape (n_rows, n_trees)."""
    sampler = model._training_rows.sampler
    return np.array([sampler.sample_rows(tree).counts for tree in range(len(model.ensemble_))]).T


@pytest.mark.parametrize(("max_features", "expected_mse"), [(12, 14.68), (6, 20.0)])
def test_boston_test_error_matches_islr(boston, max_features, expected_mse):
    """The expected values are from the lab in An Introduction to Statistical Learning."""
    X, y, X_test, y_test = boston
    model = RandomForestRegressor(500, max_features=max_features).fit(X, y)
    assert mean_squared_error(y_test, model.predict(X_test)) == pytest.approx(expected_mse, rel=0.1)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_probabilities_and_leaves_match_individual_trees(n_classes, voting):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 600, (8000, 3)).astype(float)
    y = rng.integers(0, n_classes, 8000)
    X[rng.random(X.shape) < 0.1] = np.nan
    params = {"min_samples_leaf": 2, "categorical_features": [0]}
    model = RandomForestClassifier(3, voting=voting, **params).fit(X, y)
    soft_model = RandomForestClassifier(3, **params).fit(X, y)
    tree_probabilities = np.array([tree.predict_proba(X) for tree in soft_model.estimators_])
    if voting == "hard":
        tree_probabilities = np.eye(n_classes)[tree_probabilities.argmax(axis=2)]
    assert_allclose(model.predict_proba(X), tree_probabilities.mean(axis=0), atol=1e-12)

    expected_leaves = [
        [oracles.compute_decision_path(tree, row)[-1] for row in X[:300]]
        for tree in model.ensemble_
    ]
    assert_array_equal(model.apply(X)[:300].T, expected_leaves)
    indicator, tree_offsets = model.decision_path(X[:300])
    assert indicator[np.arange(300), tree_offsets[2] + np.array(expected_leaves[2])].all()


@pytest.mark.parametrize(
    ("params", "n_samples", "n_distinct_rows"),
    [({}, 1000, 632), ({"max_samples": 0.3, "bootstrap": False}, 300, 300)],
)
def test_row_sample_sizes(params, n_samples, n_distinct_rows):
    trees = list(BaggingRegressor(50, **params).fit(*make_regression_data(1000)).ensemble_)
    assert {tree.weight[0] for tree in trees} == {n_samples}
    assert np.mean([tree.count[0] for tree in trees]) == pytest.approx(n_distinct_rows, abs=5)


def test_extra_trees_sample_thresholds_uniformly():
    X, y = make_regression_data(1000, 2)
    model = ExtraTreesRegressor(max_depth=1).fit(X[:, :1], y)
    root_thresholds = [tree.threshold[0] for tree in model.ensemble_]
    assert np.std(root_thresholds) == pytest.approx(np.ptp(X[:, 0]) / 12**0.5, rel=0.25)


def test_oob_score_excludes_rows_that_are_never_out_of_bag():
    X, y = make_regression_data()
    model = RandomForestRegressor(3, oob_score=True).fit(X, y)
    tree_predictions = np.array([tree.predict(X) for tree in model.estimators_]).T
    expected = np.ma.array(tree_predictions, mask=get_sample_counts(model) > 0).mean(axis=1)
    assert 50 < expected.mask.sum() < 150
    assert_allclose(model.oob_prediction_, expected.filled(np.nan))
    assert model.oob_score_ == pytest.approx(r2_score(y[~expected.mask], expected.compressed()))


def test_oob_score_estimates_test_score(tmp_path):
    X, signal = make_regression_data(6000)
    y = np.digitize(signal, [-1, 1])
    weights = np.arange(3000) % 10
    model = RandomForestClassifier(oob_score=True).fit(X[:3000], y[:3000], weights)
    assert model.oob_score_ == pytest.approx(model.score(X[3000:], y[3000:]), abs=0.02)
    model.save(tmp_path / "forest")
    probabilities = fasttrees.load(tmp_path / "forest").oob_decision_function_
    assert_allclose(probabilities.sum(axis=1), np.where(weights > 0, 1, np.nan))


def test_oob_score_accepts_metric_function():
    X, signal = make_regression_data()
    y = signal > 1
    model = RandomForestClassifier(oob_score=f1_score).fit(X, y)
    assert model.oob_score_ == f1_score(y, model.oob_decision_function_[:, 1] > 0.5)


def test_oob_score_requires_out_of_bag_rows():
    with pytest.raises(ValueError, match="bootstrap"):
        ExtraTreesRegressor(oob_score=True).fit(*make_regression_data())


def test_oob_importance_of_noise_feature_is_near_zero():
    X, y = make_mixed_frame()
    X = X.assign(noise=np.random.default_rng(1).random(600))
    model = RandomForestRegressor(30).fit(X, y)
    result = model.oob_importances(X, y)
    assert result.feature_names == list(X)
    assert abs(result.importances_mean[-1]) < 0.05 < result.importances_mean[:-1].min()
    assert (result.importances_std > 0).all()
    for X_other, y_other in [(X[::-1], y[::-1]), (X[::-1], y), (X[:99], y[:99])]:
        with pytest.raises(ValueError, match="training rows"):
            model.oob_importances(X_other, y_other)


def test_warm_start_matches_single_fit():
    X, y = make_regression_data()
    params = {"oob_score": True, "keep_quantiles": True}
    model = RandomForestRegressor(4, warm_start=True, **params).fit(X, y)
    model.set_params(n_estimators=9).fit(X, y)
    expected = RandomForestRegressor(9, **params).fit(X, y)
    assert_same_model(model, expected)
    assert model.oob_score_ == expected.oob_score_
    assert_allclose(model.predict_interval(X), expected.predict_interval(X))
    with pytest.raises(ValueError, match="warm start"):
        model.set_params(n_estimators=12).fit(X[:200], y[:200])


def test_out_of_bag_results_reject_one_altered_row():
    X, y = make_regression_data()
    model = RandomForestRegressor(10, oob_score=True, warm_start=True).fit(X, y)
    X_altered = X.copy()
    X_altered[5, 0] += 3
    with pytest.raises(ValueError, match="training rows"):
        model.oob_importances(X_altered, y)
    with pytest.raises(ValueError, match="same X"):
        model.set_params(n_estimators=20).fit(X_altered, y)
    assert len(model.ensemble_) == 10

    model.set_params(oob_score=False).fit(X_altered, y)
    for X_of_some_trees in (X, X_altered):
        with pytest.raises(ValueError, match="training rows"):
            model.oob_importances(X_of_some_trees, y)


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample", {True: 3}])
def test_out_of_bag_results_reject_altered_weights(class_weight):
    X, signal = make_regression_data()
    y = signal > 1
    weights = np.arange(400) % 7 / 10
    altered_weights = weights.copy()
    altered_weights[[1, 2]] = weights[[2, 1]]
    model = RandomForestClassifier(8, oob_score=True, warm_start=True, class_weight=class_weight)
    model.fit(Dataset(X, y, sample_weight=weights))
    assert model.oob_importances(Dataset(X, y, sample_weight=weights)).importances_mean[0] > 0
    with pytest.raises(ValueError, match="sample_weight"):
        model.oob_importances(Dataset(X, y, sample_weight=altered_weights))
    with pytest.raises(ValueError, match="sample_weight"):
        model.set_params(n_estimators=9).fit(X, y, altered_weights)
    assert len(model.fit(X, y, weights).ensemble_) == 9


def test_keep_quantiles_rejects_two_targets_before_building_trees(monkeypatch):
    X, _ = make_regression_data()
    monkeypatch.setattr(RandomForestRegressor, "_build_forest", None)
    with pytest.raises(ValueError, match="one target"):
        RandomForestRegressor(keep_quantiles=True).fit(X, X[:, :2])


def test_class_weight_sets_sampling_probabilities():
    X, _ = make_regression_data(200)
    y = np.arange(200) % 10 == 0
    weights = 1.0 + np.arange(200) % 3
    model = BaggingClassifier(300, max_depth=1, class_weight={True: 9}).fit(X, y, weights)
    counts = get_sample_counts(model)
    assert (counts.sum(axis=0) == 200).all()
    expected_means = np.where(y, 5, 5 / 9)
    standard_errors = np.sqrt(expected_means / 300)
    assert (np.abs(counts.mean(axis=1) - expected_means) < 4 * standard_errors).all()
    assert_allclose([tree.weight[0] for tree in model.ensemble_], weights @ counts)


def test_equal_class_weights_change_nothing():
    X, signal = make_regression_data()
    model = BaggingClassifier(3, class_weight={False: 1, True: 1}).fit(X, signal > 1)
    assert_same_model(model, BaggingClassifier(3).fit(X, signal > 1))


def test_balanced_class_weight_raises_minority_recall():
    X, _ = make_regression_data(9000)
    y = X[:, 0] + np.random.default_rng(1).normal(size=9000) > 2.5
    recalls = []
    for class_weight in (None, "balanced"):
        model = RandomForestClassifier(30, class_weight=class_weight).fit(X[:3000], y[:3000])
        recalls.append(recall_score(y[3000:], model.predict(X[3000:])))
    assert recalls[1] > 1.5 * recalls[0]


def test_rare_class_with_high_weight_has_out_of_bag_predictions():
    X, _ = make_regression_data(3000)
    y = X[:, 0] > 2
    model = RandomForestClassifier(25, class_weight="balanced", oob_score=recall_score).fit(X, y)
    assert not np.isnan(model.oob_decision_function_[y]).any()
    assert model.oob_score_ > 0.9


def test_warm_start_keeps_uniform_sampling_of_saved_class_weighted_forest(monkeypatch, tmp_path):
    """Files of the first release have `class_weight`, but no sampling weights."""
    X, signal = make_regression_data()
    y = signal > 1
    params = {"oob_score": True, "class_weight": "balanced"}
    with monkeypatch.context() as patch:
        patch.setattr(RandomForestClassifier, "_compute_sampling_weights", lambda *_: None)
        RandomForestClassifier(4, warm_start=True, **params).fit(X, y).save(tmp_path / "forest")
        expected = RandomForestClassifier(9, **params).fit(X, y)
    model = fasttrees.load(tmp_path / "forest").set_params(n_estimators=9).fit(X, y)
    assert_same_model(model, expected)
    assert model.oob_score_ == expected.oob_score_


def test_class_weighted_sampling_survives_save_and_warm_start(tmp_path):
    X, signal = make_regression_data()
    y = signal > 1
    params = {"oob_score": True, "class_weight": "balanced"}
    RandomForestClassifier(4, warm_start=True, **params).fit(X, y).save(tmp_path / "forest")
    model = fasttrees.load(tmp_path / "forest").set_params(n_estimators=9).fit(X, y)
    assert_same_model(model, RandomForestClassifier(9, **params).fit(X, y))
    probabilities = np.array([tree.predict_proba(X)[:, 1] for tree in model.estimators_]).T
    expected = np.ma.array(probabilities, mask=get_sample_counts(model) > 0).mean(axis=1)
    assert_allclose(model.oob_decision_function_[:, 1], expected.filled(np.nan))
    with pytest.raises(ValueError, match="class_weight"):
        model.set_params(n_estimators=10, class_weight=None).fit(X, y)


def test_truncate_matches_smaller_forest(tmp_path):
    X, y = make_mixed_frame()
    params = {"oob_score": True, "keep_quantiles": True}
    model = RandomForestRegressor(9, **params).fit(X, y)
    expected = RandomForestRegressor(4, **params).fit(X, y)
    model.truncate(4).save(tmp_path / "forest")
    truncated = fasttrees.load(tmp_path / "forest")
    assert_same_model(truncated, expected)
    assert truncated.get_params() == expected.get_params()
    assert truncated.resolved_params_ == expected.resolved_params_
    assert_array_equal(truncated.predict_quantiles(X, 0.3), expected.predict_quantiles(X, 0.3))
    importances = truncated.oob_importances(X, y).importances_mean
    assert_array_equal(importances, expected.oob_importances(X, y).importances_mean)
    assert not hasattr(truncated, "oob_score_")
    assert not hasattr(truncated, "oob_prediction_")
    with pytest.raises(ValueError, match="truncate"):
        truncated.predict_interval(X)

    truncated.set_params(warm_start=True).fit(X, y)
    assert truncated.oob_score_ == expected.oob_score_
    assert_allclose(truncated.predict_interval(X), expected.predict_interval(X))
    assert model.n_estimators == len(model.ensemble_) == 9
    assert model.truncate(9).oob_score_ == model.oob_score_


def test_truncate_keeps_class_probabilities_and_checks_n_estimators():
    X, signal = make_regression_data()
    y = np.digitize(signal, [-1, 1])
    model = RandomForestClassifier(5).fit(X, y)
    expected = RandomForestClassifier(2).fit(X, y).predict_proba(X)
    assert_array_equal(model.truncate(2).predict_proba(X), expected)
    for n_estimators in (0, 6, 2.5):
        with pytest.raises(ValueError, match="n_estimators"):
            model.truncate(n_estimators)


def test_balanced_subsample_balances_each_tree():
    X, signal = make_regression_data()
    model = BaggingClassifier(5, class_weight="balanced_subsample").fit(X, signal > 1)
    assert_allclose([tree.value[0] for tree in model.ensemble_], 0.5, rtol=1e-6)


@pytest.mark.parametrize("ccp_alpha", [0, 0.01])
def test_quantiles_weight_training_rows_in_same_leaf(ccp_alpha, tmp_path):
    X, y = make_regression_data(300)
    X_train, X_test = np.split(X, [250])
    y_train = y[:250]
    quantiles = [0, 0.1234, 0.6789, 1]
    model = RandomForestRegressor(7, min_samples_leaf=4, keep_quantiles=True, ccp_alpha=ccp_alpha)
    model.fit(X_train, y_train).save(tmp_path / "forest")

    is_same_leaf = model.apply(X_test)[:, None] == model.apply(X_train)
    counts = is_same_leaf * get_sample_counts(model)  # (n_test_rows, n_train_rows, n_trees)
    weight_matrix = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=2)
    expected = [
        np.quantile(
            y_train[weights > 0], quantiles, weights=weights[weights > 0], method="inverted_cdf"
        )
        for weights in weight_matrix
    ]
    loaded = fasttrees.load(tmp_path / "forest")
    assert_array_equal(loaded.predict_quantiles(X_test, quantiles), expected)
    assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize("is_discrete", [False, True])
def test_interval_coverage_matches_level(is_discrete):
    rng = np.random.default_rng(0)
    X = rng.random((12_000, 3))
    y = rng.poisson(X[:, 0]) if is_discrete else X[:, 1] + rng.normal(0, X[:, 0])
    X_train, X_test = np.split(X, 2)
    y_train, y_test = np.split(y, 2)
    model = RandomForestRegressor(keep_quantiles=True).fit(X_train, y_train)
    lower, upper = model.predict_interval(X_test, level=0.9).T
    coverage = np.mean((lower <= y_test) & (y_test <= upper))
    assert 0.88 <= coverage <= 0.92
    widths = upper - lower
    assert widths[X_test[:, 0] > 0.8].mean() > 2 * widths[X_test[:, 0] < 0.2].mean()


def test_intervals_require_keep_quantiles():
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="keep_quantiles"):
        RandomForestRegressor(2).fit(X, y).predict_interval(X)


def test_multi_output_targets(tmp_path):
    X, signal = make_regression_data()
    binary_labels = np.where(signal > 0, "up", "down")
    ternary_labels = np.digitize(X[:, 2], [-1, 1]).astype(str)
    y = np.column_stack([binary_labels, ternary_labels])
    model = RandomForestClassifier(oob_score=True, class_weight=[{"up": 2}, {}]).fit(X, y)
    model.save(tmp_path / "forest")
    loaded = fasttrees.load(tmp_path / "forest")
    assert [matrix.shape for matrix in loaded.predict_proba(X)] == [(400, 2), (400, 3)]
    assert 0.7 < loaded.oob_score_ < loaded.score(X, y)
    assert RandomForestRegressor().fit(X, X[:, :3]).score(X, X[:, :3]) > 0.95


def test_errors_for_unsupported_params_name_an_alternative():
    with pytest.raises(TypeError, match="max_depth"):
        BaggingRegressor(DecisionTreeRegressor())
    with pytest.raises(TypeError, match="max_depth"):
        BaggingRegressor(estimator=None)
    with pytest.raises(ValueError, match=r"'squared_error'.*'absolute_error'"):
        RandomForestRegressor(criterion="absolute_error").fit(*make_regression_data())
