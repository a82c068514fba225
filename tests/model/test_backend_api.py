"""`encode_features`, `Ensemble.from_trees`, slicing and `compile_predictor`."""

import dask.array
import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasttrees
from fasttrees import Ensemble, explain
from tests.helpers import fit_estimator, make_class_labels, make_mixed_frame, make_regression_data
from tests.importers.helpers import add_boundary_rows

STUMP = {
    "feature": [0, -1, -1],
    "left": [2, -1, -1],
    "right": [1, -1, -1],
    "threshold": [0.5, 0, 0],
    "value": [0, 1.0, -1.0],
}


def fit_multiclass(estimator, **params):
    X, signal = make_mixed_frame()
    X = X.drop(columns="day")
    return estimator(**params).fit(X, make_class_labels(signal, 3)), X


def test_encode_features_keeps_a_numeric_table(representative_estimator):
    X, signal = make_regression_data()
    model = fit_estimator(representative_estimator, X, signal, n_estimators=2)
    assert_array_equal(model.encode_features(X), X)
    assert_array_equal(model.encode_features(sparse.csr_array(X)), X)
    assert_array_equal(model.encode_features(dask.array.from_array(X, 150)).compute(), X)


def test_encode_features_gives_codes_and_then_derived_features():
    X, signal = make_mixed_frame()
    X["store"] = (np.arange(len(X)) % 150).astype(str)
    signal = signal + np.arange(len(X)) % 150 / 20
    model = fasttrees.GradientBoostingRegressor(n_estimators=5).fit(X, signal)
    inputs = model.encode_features(X)
    assert inputs.shape[1] == model.ensemble_._n_inputs > X.shape[1]
    is_known = X["city"].notna()
    cities = np.take(model.schema_.levels["city"], inputs[is_known, 0].astype(int))
    assert_array_equal(cities, X["city"][is_known])
    assert np.isnan(inputs[~is_known, 0]).all()
    assert_array_equal(model.ensemble_.encode_features(X.iloc[0].to_dict()), inputs[:1])


@pytest.mark.parametrize(
    "estimator", [fasttrees.GradientBoostingClassifier, fasttrees.RandomForestClassifier]
)
def test_from_trees_rebuilds_a_fitted_ensemble(estimator):
    model, X = fit_multiclass(estimator, n_estimators=3)
    source = model.ensemble_
    rebuilt = Ensemble.from_trees(
        source,
        source.schema,
        base=source.base,
        transform=source.transform,
        is_average=source.is_average,
    )
    assert_array_equal(rebuilt.predict_raw(X), source.predict_raw(X))
    assert [tree.group for tree in rebuilt] == [tree.group for tree in source]
    values, expected = (explain.shap_values(item, X[:20]).values for item in (rebuilt, source))
    assert_allclose(values, expected, atol=1e-12)


def test_from_trees_accepts_any_numbering_and_categories():
    categorical = STUMP | {"feature": [1, -1, -1], "levels": [["b"], [], []], "missing_left": True}
    ensemble = Ensemble.from_trees([STUMP, categorical], ["x", "c"], levels={"c": "abc"}, base=10)
    rows = [{"x": 0.5, "c": "b"}, {"x": 0.6, "c": "a"}, {"x": None, "c": None}]
    assert ensemble.predict_raw(rows).tolist() == [8, 12, 10]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"left": [0, -1, -1]}, "tree 0: left and right do not form a tree"),
        ({"right": [3, -1, -1]}, "outside the range"),
        ({"right": [1.5, -1, -1]}, "right has a value"),
        ({"threshold": [0.5]}, "threshold has shape"),
        ({"threshold": [np.nan] * 3}, "thresholds"),
        ({"feature": [1, -1, -1]}, "feature indices"),
        ({"feature": [-1, -1, -1]}, "child indices"),
        ({"value": [0, np.inf, 0]}, "value must be finite"),
        ({"weight": [0, -1, 1]}, "non-negative"),
        ({"levels": [["a"], [], []]}, "not a category"),
        ({"weights": [2, 1, 1]}, "'weights' is not a field"),
    ],
)
def test_from_trees_rejects_invalid_arrays(fields, message):
    with pytest.raises(ValueError, match=message):
        Ensemble.from_trees([STUMP | fields], 1)


def test_slices_of_a_boosted_ensemble_add_up():
    model, X = fit_multiclass(fasttrees.GradientBoostingClassifier, n_estimators=4)
    ensemble = model.ensemble_
    assert_array_equal(ensemble[:6].predict_raw(X), list(model.staged_decision_function(X))[1])
    for first, second in [(ensemble[:5], ensemble[5:]), (ensemble[::2], ensemble[::-2])]:
        total = first.predict_raw(X) + second.predict_raw(X) - ensemble.base
        assert_allclose(total, ensemble.predict_raw(X), atol=1e-12)
        assert second[0].group == 0
    with pytest.raises(ValueError, match="none of the 12 trees"):
        ensemble[12:]


def test_a_slice_of_a_forest_averages_its_own_trees():
    model, X = fit_multiclass(fasttrees.RandomForestClassifier, n_estimators=4)
    expected = np.mean([tree.predict_proba(X) for tree in model.estimators_[1:3]], axis=0)
    assert_allclose(model.ensemble_[1:3].predict_raw(X), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (
            fasttrees.GradientBoostingRegressor(n_estimators=5, loss="poisson", exposure="items"),
            None,
        ),
        (fasttrees.GradientBoostingClassifier(n_estimators=50, max_leaf_nodes=32), 3),  # two tiles
        (fasttrees.RandomForestRegressor(5, max_leaf_nodes=64), None),  # 64-bit masks
        (fasttrees.RandomForestRegressor(5), None),  # traversal
        (fasttrees.RandomForestClassifier(5), 3),  # vector leaves
    ],
)
def test_the_compiled_predictor_runs_in_user_code(model, n_classes):
    X, signal = make_mixed_frame()
    y = np.abs(signal) if n_classes is None else make_class_labels(signal, n_classes)
    model.fit(X, y)
    X = add_boundary_rows(X, model.ensemble_).assign(items=3)
    predict_row = model.ensemble_.compile_predictor()

    @numba.njit
    def fill_predictions(rows, out):
        for index in range(len(rows)):
            out[index] = predict_row(rows[index])

    expected = model.ensemble_.predict_raw(X)
    predictions = np.empty_like(expected)
    inputs = model.encode_features(X)
    fill_predictions(inputs, predictions)
    assert_allclose(predictions, expected, rtol=1e-14)
    with pytest.raises(ValueError, match="one row of encode_features"):
        predict_row(inputs[0, 1:])
