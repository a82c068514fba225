"""Models imported from XGBoost, which only the slow suite installs."""

import importlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fasttrees import explain, import_model
from tests.helpers import compute_model_loss
from tests.importers.helpers import (
    assert_same_predictions,
    count_rejected_mutations,
    make_frame,
    make_numeric_data,
    make_targets,
)

pytestmark = pytest.mark.slow
PARAMS = {"n_estimators": 5, "max_depth": 4, "enable_categorical": True, "n_jobs": 1}
TOLERANCE = 1e-5  # XGBoost sums in float32


@pytest.fixture(scope="module")
def xgboost():
    return importlib.import_module("xgboost")


def fit_xgboost(xgboost, X, signal, n_classes=None, **params):
    estimator = xgboost.XGBRegressor if n_classes is None else xgboost.XGBClassifier
    return estimator(**PARAMS | params).fit(X, make_targets(signal, n_classes))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    n_classes=st.sampled_from([None, 2, 4]),
    n_categories=st.sampled_from([2, 12, 400]),
    max_depth=st.integers(1, 8),
)
def test_random_models_predict_and_explain_as_xgboost(
    xgboost, seed, n_classes, n_categories, max_depth
):
    X, signal = make_frame(seed, n_categories)
    source = fit_xgboost(xgboost, X, signal, n_classes, max_depth=max_depth)
    model = import_model(source)
    assert_same_predictions(model, source, X, TOLERANCE)
    matrix = xgboost.DMatrix(X[:50], enable_categorical=True)
    expected = source.get_booster().predict(matrix, pred_contribs=True)[..., :-1]
    values = explain.shap_values(model, X[:50]).values
    assert_allclose(np.moveaxis(values, 1, -1), expected, atol=TOLERANCE)


@pytest.mark.filterwarnings("ignore::UserWarning")  # booster="dart" is deprecated from 3.5
@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        (None, {"objective": "count:poisson"}),
        (None, {"objective": "reg:gamma"}),
        (None, {"objective": "reg:tweedie"}),
        (None, {"objective": "reg:absoluteerror"}),
        (None, {"objective": "reg:pseudohubererror"}),
        (None, {"objective": "reg:squaredlogerror"}),
        (None, {"objective": "survival:cox"}),
        (None, {"objective": "reg:quantileerror", "quantile_alpha": 0.3}),
        (None, {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}),
        (None, {"booster": "dart", "rate_drop": 0.5}),
        (None, {"tree_method": "exact", "gamma": 0.3}),  # pruning leaves deleted nodes
        (2, {"base_score": 0.2}),
        (3, {"num_parallel_tree": 2, "subsample": 0.5}),
        (3, {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_objectives_and_boosters(xgboost, n_classes, params):
    X, signal = make_numeric_data()
    source = fit_xgboost(xgboost, X, signal, n_classes, enable_categorical=False, **params)
    assert_same_predictions(import_model(source), source, X, TOLERANCE)


@pytest.mark.parametrize("objective", ["binary:logitraw", "rank:pairwise", "reg:logistic"])
def test_booster_predictions(xgboost, objective):
    X, signal = make_numeric_data()
    matrix = xgboost.DMatrix(X, make_targets(signal, 5) == 4)
    booster = xgboost.train({"objective": objective, "nthread": 1}, matrix, 3)
    ensemble = import_model(booster).ensemble_
    assert_allclose(ensemble.link(ensemble.predict_raw(X)), booster.predict(matrix), atol=TOLERANCE)


@pytest.mark.parametrize("n_classes", [None, 2])
def test_several_targets(xgboost, n_classes):
    X, signal = make_numeric_data()
    source = fit_xgboost(xgboost, X, np.column_stack([signal, -signal, X[:, 0]]), n_classes)
    model = import_model(source)
    assert_allclose(model.predict(X), source.predict(X), atol=TOLERANCE)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_files_keep_the_best_iteration_and_detect_truncation(xgboost, tmp_path, name):
    X, signal = make_frame()
    source = xgboost.XGBRegressor(**PARAMS | {"n_estimators": 50, "early_stopping_rounds": 3})
    source.fit(X, signal, eval_set=[(X, signal[::-1])], verbose=False)
    path = tmp_path / name
    source.save_model(path)
    assert_same_predictions(import_model(path), source, X, TOLERANCE)
    assert import_model(source).n_estimators_ == source.best_iteration + 1
    assert import_model(source.get_booster()).n_estimators_ == source.best_iteration + 4
    content = path.read_bytes()
    for length in np.linspace(1, len(content) - 1, 20).astype(int):
        with pytest.raises(ValueError, match="damaged"):
            import_model(content[:length])


@pytest.mark.parametrize("file_format", ["json", "ubj"])
def test_changed_bytes_never_crash(xgboost, file_format):
    X, signal = make_frame()
    content = fit_xgboost(xgboost, X, signal, n_estimators=2).get_booster().save_raw(file_format)
    assert 0 < count_rejected_mutations(content, X[:40]) < 150


def test_integer_codes_beyond_those_in_splits_are_not_missing(xgboost):
    X, signal = make_numeric_data()
    source = fit_xgboost(xgboost, X, signal, feature_types=["q", "c", "q", "c"])
    X[:50, 1] = 200
    assert_same_predictions(import_model(source), source, X, TOLERANCE)


def test_categories_that_the_model_lacks_must_be_passed(xgboost):
    X, signal = make_frame()
    source = fit_xgboost(xgboost, X, signal)
    document = json.loads(source.get_booster().save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    content = json.dumps(document | {"version": [2, 1, 0]}).encode()
    with pytest.raises(ValueError, match="categories for 'city'"):
        import_model(content)
    categories = {name: X[name].cat.categories for name in ("city", "size")}
    assert_same_predictions(import_model(content, categories=categories), source, X, TOLERANCE)


def test_boosting_continues_from_an_imported_model(xgboost):
    X, signal = make_frame()
    y = make_targets(signal, 3)
    model = import_model(fit_xgboost(xgboost, X, signal, 3, n_estimators=2))
    initial_loss = compute_model_loss(model, X, y)
    model.set_params(warm_start=True, n_estimators=25, learning_rate=0.1).fit(X, y)
    assert compute_model_loss(model, X, y) < 0.8 * initial_loss


@pytest.mark.filterwarnings("ignore::UserWarning")  # gblinear ignores the tree parameters
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"booster": "gblinear"}, "gblinear"),
        ({"objective": "binary:hinge"}, "binary:hinge"),
        ({"missing": 0.0}, "missing=0.0"),
    ],
)
def test_unsupported_models_are_named(xgboost, params, message):
    X, signal = make_numeric_data()
    with pytest.raises(ValueError, match=message):
        import_model(fit_xgboost(xgboost, np.nan_to_num(X), signal, 2, **params))
