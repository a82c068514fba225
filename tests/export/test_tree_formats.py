"""Export to LightGBM's text format and to Treelite."""

import importlib

import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import fasttrees
from fasttrees import explain, export
from tests.helpers import SMALL_BART_PARAMS, make_class_labels, make_mixed_frame
from tests.importers.helpers import add_boundary_rows, make_frame

MODELS = {
    "regression": (fasttrees.GradientBoostingRegressor(n_estimators=5), None, 1),
    "poisson": (fasttrees.GradientBoostingRegressor(n_estimators=5, loss="poisson"), None, 1),
    "targets": (fasttrees.GradientBoostingRegressor(n_estimators=5), None, 2),
    "single-leaf": (fasttrees.DecisionTreeRegressor(min_samples_leaf=600), None, 1),
    "binary": (fasttrees.GradientBoostingClassifier(n_estimators=5), 2, 1),
    "multiclass": (fasttrees.GradientBoostingClassifier(n_estimators=5), 3, 1),
    "multilabel": (fasttrees.GradientBoostingClassifier(n_estimators=5), 2, 2),
    "binary-tree": (fasttrees.DecisionTreeClassifier(), 2, 1),
    "multiclass-forest": (fasttrees.RandomForestClassifier(3), 3, 1),
    "targets-forest": (fasttrees.ExtraTreesRegressor(3), None, 2),
    "bart": (fasttrees.BARTRegressor(**SMALL_BART_PARAMS), None, 1),
}


def predict_with_lightgbm(model, inputs):
    return lightgbm.Booster(model_str=export.to_lightgbm(model)).predict(inputs, num_threads=1)


def predict_with_treelite(model, inputs):
    gtil = importlib.import_module("treelite.gtil")
    exported = export.to_treelite(model)
    predictions = gtil.predict(exported, inputs, nthread=1)
    if not model.ensemble_.link.is_multiclass:
        return predictions
    # Treelite's softmax has float32 precision, so return the exact softmax of its raw scores.
    probabilities = softmax(gtil.predict(exported, inputs, nthread=1, pred_margin=True), axis=-1)
    assert_allclose(predictions, probabilities, rtol=1e-6)
    return probabilities


@pytest.fixture(
    params=[predict_with_lightgbm, pytest.param(predict_with_treelite, marks=pytest.mark.slow)]
)
def predict_exported(request):
    return request.param


def assert_exported_predictions(predict_exported, model, X):
    raw = model.ensemble_.predict_raw(X).reshape(len(X), -1)
    predictions = predict_exported(model, model.encode_features(X)).reshape(raw.shape)
    assert_allclose(predictions, model.ensemble_.link(raw), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("model", "n_classes", "n_targets"), MODELS.values(), ids=MODELS)
def test_exported_models_give_the_same_predictions(predict_exported, model, n_classes, n_targets):
    X, signal = make_frame(n_categories=70)
    y = signal if n_targets == 1 else np.column_stack([signal, 1 / signal])
    model.fit(X, y if n_classes is None else make_class_labels(y, n_classes))
    X = X.assign(city=X["city"].cat.rename_categories({"c1": "unseen"}))
    X = add_boundary_rows(X, model.ensemble_)
    amounts = X["amount"].mask(X["amount"].abs() < 1e-34, 0)  # LightGBM reads these as 0
    assert_exported_predictions(predict_exported, model, X.assign(amount=amounts))


def test_infinite_values_and_splits_on_missingness(predict_exported):
    X = np.tile([-np.inf, -1e308, 1.0, np.inf, np.nan], 10)[:, None]
    model = fasttrees.DecisionTreeRegressor().fit(X, np.arange(50) % 5)
    assert_exported_predictions(predict_exported, model, X)


def test_a_class_without_weight_has_no_trees(predict_exported):
    X, signal = make_mixed_frame()
    y = make_class_labels(signal, 4)
    model = fasttrees.GradientBoostingClassifier(n_estimators=3).fit(X, y, y != 1)
    assert_exported_predictions(predict_exported, model, X)


def test_lightgbm_computes_the_same_shap_values_with_weights():
    X, signal = make_frame()
    model = fasttrees.RandomForestRegressor(3, max_depth=5).fit(X, signal, signal / 7)
    booster = lightgbm.Booster(model_str=export.to_lightgbm(model))
    contributions = booster.predict(model.encode_features(X[:50]), pred_contrib=True)
    assert_allclose(contributions[:, :-1], explain.shap_values(model, X[:50]).values, atol=1e-7)


def test_names_are_made_valid_and_distinct_for_lightgbm():
    names = ["a b", "a_b", 'c:"d"\n', "größe"]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=names)
    model = fasttrees.DecisionTreeRegressor(max_depth=2).fit(X, X["a b"])
    text = export.to_lightgbm(model)
    expected = ["a_b", "a_b_1", "c__d__", "größe"]
    assert lightgbm.Booster(model_str=text).dump_model()["feature_names"] == expected
    assert_allclose(
        fasttrees.import_model(text).predict(X.set_axis(expected, axis=1)), model.predict(X)
    )


@pytest.mark.parametrize("function", [export.to_lightgbm, export.to_treelite])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"offset": "amount"}, "exposure or offset"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, "'sorted'"),
    ],
)
def test_unsupported_models_are_named(function, params, message):
    model = fasttrees.GradientBoostingRegressor(n_estimators=1, **params).fit(*make_frame())
    with pytest.raises(ValueError, match=message):
        function(model)
