"""Models imported from scikit-learn, and sources that are no model."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, linear_model, tree
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

import fasttrees
from fasttrees import import_model
from fasttrees.estimators.importers.conversion import round_thresholds_as_float32
from tests.importers.helpers import (
    assert_same_predictions,
    make_frame,
    make_numeric_data,
    make_targets,
)


def fit_sklearn(estimator, X, signal, n_classes=3):
    y = make_targets(signal, n_classes if is_classifier(estimator) else None)
    return clone(estimator).set_params(random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (tree.DecisionTreeRegressor(criterion="poisson"), None),
        (tree.DecisionTreeClassifier(), 3),
        (ensemble.RandomForestClassifier(3), 2),
        (ensemble.RandomForestRegressor(3), None),
        (ensemble.ExtraTreesClassifier(3, class_weight="balanced"), 4),
        (ensemble.BaggingClassifier(n_estimators=3, max_features=0.7), 3),
    ],
)
def test_trees_and_forests_keep_their_class_when_saved(estimator, n_classes, tmp_path):
    X, signal = make_numeric_data()
    source = fit_sklearn(estimator, X, signal, n_classes)
    import_model(source).save(tmp_path / "model")
    model = fasttrees.load(tmp_path / "model")
    assert type(model).__name__ == type(source).__name__
    assert_same_predictions(model, source, X)


def test_tree_statistics_are_kept():
    X, signal = make_numeric_data()
    source = fit_sklearn(tree.DecisionTreeClassifier(max_depth=4), X, signal)
    model = import_model(source)
    assert_allclose(model.feature_importances_, source.feature_importances_)
    assert (model.get_depth(), model.get_n_leaves()) == (4, source.get_n_leaves())


def test_forests_with_several_targets():
    X, signal = make_numeric_data()
    y = np.column_stack([make_targets(signal, 2), make_targets(-signal, 3)])
    classifier = ensemble.RandomForestClassifier(3, random_state=0).fit(X, y)
    assert_allclose(
        np.hstack(import_model(classifier).predict_proba(X)), np.hstack(classifier.predict_proba(X))
    )
    regressor = ensemble.RandomForestRegressor(3, random_state=0).fit(X, y)
    assert_same_predictions(import_model(regressor), regressor, X)


def test_a_warm_start_adds_trees_to_an_imported_forest():
    X, signal = make_numeric_data()
    source = fit_sklearn(ensemble.RandomForestRegressor(3), X, signal)
    model = import_model(source).set_params(warm_start=True, n_estimators=5).fit(X, signal)
    assert len(model.ensemble_) == 5
    assert_allclose(model.ensemble_[:3].predict_raw(X), source.predict(X))


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (ensemble.GradientBoostingRegressor(loss="quantile"), None),
        (ensemble.GradientBoostingRegressor(init="zero"), None),
        (ensemble.GradientBoostingClassifier(loss="exponential"), 2),
        (ensemble.GradientBoostingClassifier(), 3),
    ],
)
def test_gradient_boosting(estimator, n_classes):
    X, signal = make_numeric_data()
    X = np.nan_to_num(X)
    source = fit_sklearn(clone(estimator).set_params(n_estimators=4), X, signal, n_classes)
    assert_same_predictions(import_model(source), source, X, with_missing=False)


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (ensemble.HistGradientBoostingRegressor(max_iter=3, loss="poisson"), None),
        (ensemble.HistGradientBoostingClassifier(max_iter=3), 2),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), 3),
    ],
)
def test_histogram_boosting_with_categories(estimator, n_classes):
    X, signal = make_frame()
    source = fit_sklearn(estimator, X, signal, n_classes)
    X = X.assign(city=X["city"].cat.rename_categories({"c1": "unseen"}))
    assert_same_predictions(import_model(source), source, X)


@pytest.mark.skipif(
    "categorical_features" not in tree.DecisionTreeRegressor().get_params(),
    reason="scikit-learn's trees have categorical splits from version 1.10",
)
@pytest.mark.parametrize("forest", [ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor])
def test_forests_with_categories(forest):
    X, signal = make_frame()
    source = fit_sklearn(forest(3, categorical_features="from_dtype"), X, signal)
    assert_same_predictions(import_model(source), source, X)


def test_rounded_thresholds_are_the_last_doubles_that_go_left():
    rng = np.random.default_rng(0)
    thresholds = rng.normal(size=1000) * 10.0 ** rng.integers(-46, 37, 1000)
    thresholds = np.concatenate([thresholds, thresholds.astype(np.float32), [0.0]])
    rounded = round_thresholds_as_float32(thresholds)
    assert (rounded.astype(np.float32) <= thresholds).all()
    assert (np.nextafter(rounded, np.inf).astype(np.float32) > thresholds).all()
    assert_array_equal(round_thresholds_as_float32([np.inf, -np.inf]), [np.inf, -np.inf])


def test_unsupported_sources_are_named(tmp_path):
    X, signal = make_numeric_data()
    X = np.nan_to_num(X)
    linear = linear_model.LinearRegression()
    with pytest.raises(TypeError, match="got LinearRegression"):
        import_model(linear)
    with pytest.raises(NotFittedError):
        import_model(ensemble.RandomForestRegressor())
    with pytest.raises(ValueError, match="Bagging of LinearRegression"):
        import_model(ensemble.BaggingRegressor(linear, n_estimators=1).fit(X, signal))
    with pytest.raises(ValueError, match="init=LinearRegression"):
        import_model(ensemble.GradientBoostingRegressor(init=linear, n_estimators=1).fit(X, signal))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(linear))
    with pytest.raises(ValueError, match="is not in LightGBM's text format"):
        import_model(tmp_path / "model.pkl")
