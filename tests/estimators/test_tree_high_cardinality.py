"""Trees and forests on categorical features with more categories than one byte column holds."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import brier_score_loss, mean_squared_error

import fasttrees
from fasttrees import (
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.helpers import assert_same_model

pytestmark = pytest.mark.bounds_checked


def make_store_frame(n_categories, rows_per_category, n_numeric=2):
    """Return a shuffled frame, and the standard normal effect of each row's "store"."""
    rng = np.random.default_rng(0)
    codes = rng.permutation(n_categories * rows_per_category) % n_categories
    frame = pd.DataFrame(rng.normal(size=(len(codes), n_numeric))).add_prefix("x")
    frame["store"] = pd.Categorical([f"store {code}" for code in codes])
    return frame, rng.normal(size=n_categories)[codes]


def draw_noise(frame):
    return np.random.default_rng(1).normal(size=len(frame))


def compute_error_ratio(model, frame, y, n_copies=1):
    """Return the test error with "store" divided by that without. A quarter of the rows test."""
    n_train = len(y) * 3 // 4
    rows = np.arange(n_train).repeat(n_copies)
    y = np.asarray(y)
    errors = []
    for X in (frame, frame.drop(columns="store")):
        model.fit(X.iloc[rows], y[rows])
        if y.dtype == bool:
            errors.append(brier_score_loss(y[n_train:], model.predict_proba(X[n_train:])[:, 1]))
        else:
            errors.append(mean_squared_error(y[n_train:], model.predict(X[n_train:])))
    return errors[0] / errors[1]


@pytest.mark.parametrize(("n_categories", "rows_per_category"), [(254, 8), (5000, 3)])
@pytest.mark.parametrize(
    "model",
    [DecisionTreeRegressor(), RandomForestRegressor(20), ExtraTreesRegressor(5)],
    ids=lambda model: type(model).__name__,
)
def test_small_categories_are_learned_alone(model, n_categories, rows_per_category):
    frame, effects = make_store_frame(n_categories, rows_per_category, n_numeric=0)
    assert model.fit(frame, effects).score(frame, effects) > 0.97


@pytest.mark.parametrize("model", [DecisionTreeRegressor(), RandomForestRegressor(20)], ids=str)
def test_one_extreme_target_does_not_hide_the_other_categories(model):
    frame, effects = make_store_frame(400, 8, n_numeric=0)
    y = effects.copy()
    y[0] = 1e12
    errors = model.fit(frame, y).predict(frame) - effects
    assert np.mean(np.abs(errors) < 0.3) > 0.95


@pytest.mark.parametrize("criterion", ["gini", "entropy", "gain_ratio", "misclassification"])
def test_small_categories_determine_classes_of_two_targets(criterion):
    frame, effects = make_store_frame(400, 6, n_numeric=1)
    y = np.column_stack([np.digitize(effects, [-1, 0, 1]), np.abs(effects) > 0.5])
    model = DecisionTreeClassifier(criterion=criterion).fit(frame, y)
    assert np.mean(model.predict(frame.assign(x0=draw_noise(frame))) == y) > 0.97


def test_small_categories_are_learned_beside_dominant_feature():
    frame, effects = make_store_frame(500, 10)
    y = 5 * frame.x0 + effects + 0.3 * draw_noise(frame)
    assert compute_error_ratio(RandomForestRegressor(20), frame, y) < 0.7


def test_small_categories_are_learned_in_interaction():
    frame, effects = make_store_frame(500, 10)
    y = effects * frame.x0 + 0.3 * draw_noise(frame)  # neither feature has a marginal effect
    assert compute_error_ratio(RandomForestRegressor(20), frame, y) < 0.8
    y = np.sign(effects) * frame.x0.gt(0) + 2 * frame.x0.gt(0) + 0.3 * draw_noise(frame)
    assert compute_error_ratio(RandomForestRegressor(20), frame, y) < 0.5


@pytest.mark.filterwarnings("ignore:Most values of column")
@pytest.mark.parametrize("n_copies", [1, 3])
@pytest.mark.parametrize("rows_per_category", [1, 8])
def test_uninformative_categories_cost_little_accuracy(rows_per_category, n_copies):
    frame, _ = make_store_frame(2400 // rows_per_category, rows_per_category)
    y = frame.x0 + draw_noise(frame)
    model = RandomForestRegressor(20, max_features=None)
    assert compute_error_ratio(model, frame, y, n_copies) < 1.03


def test_random_labels_do_not_change_bins_or_feature_sampling():
    frame, _ = make_store_frame(500, 8, n_numeric=1)
    assert (
        compute_error_ratio(RandomForestRegressor(20), frame, frame.x0 + draw_noise(frame)) < 1.03
    )

    frame, _ = make_store_frame(500, 8, n_numeric=2)
    model = RandomForestRegressor(20, max_features=2, max_depth=1).fit(frame, frame.x0)
    assert {tree.feature[0] for tree in model.ensemble_} == {0}


def test_random_labels_do_not_split_pruned_tree_or_exhausted_leaves():
    frame, _ = make_store_frame(500, 6)
    frame[["x0", "x1"]] = frame[["x0", "x1"]] > 0
    y = frame.x0 + draw_noise(frame)
    for pruning in (None, "reduced_error"):
        assert DecisionTreeRegressor(pruning=pruning).fit(frame, y).feature_importances_[-1] == 0


def test_class_weights_do_not_make_random_labels_informative():
    frame, _ = make_store_frame(500, 8)
    y = frame.x0 + draw_noise(frame) > 2.3
    model = RandomForestClassifier(20, class_weight="balanced", max_features=None)
    assert compute_error_ratio(model, frame, y) < 1.05


def test_splits_respect_leaf_size_and_monotonic_constraint():
    frame, effects = make_store_frame(400, 8, n_numeric=1)
    model = DecisionTreeRegressor(min_samples_leaf=50, monotonic_cst={"x0": 1})
    model.fit(frame, effects + np.sin(2 * frame.x0))
    assert model.feature_importances_.min() > 0
    assert model.ensemble_[0].count.min() >= 50
    assert (model.predict(frame.assign(x0=frame.x0 + 0.5)) >= model.predict(frame)).all()


@pytest.mark.parametrize("params", [{}, {"max_leaf_nodes": 12}], ids=str)
def test_training_rows_reach_the_leaves_that_counted_them(params):
    frame, effects = make_store_frame(1100, 4)
    frame.loc[::9, "store"] = None
    frame["region"] = np.where(frame.x1 > 0, "north", "south")
    y = effects + frame.x0 + (frame.region == "north") + 2 * frame.store.isna()
    model = DecisionTreeRegressor(**params).fit(frame, y)
    tree = model.ensemble_[0]
    assert max(map(len, tree.levels)) > 253
    leaves = model.apply(frame)
    expected_counts = np.where(tree.left < 0, tree.count, 0)
    assert_array_equal(np.bincount(leaves, minlength=len(tree.left)), expected_counts)
    assert_array_equal(model.apply(frame[:16]), leaves[:16])  # small batches are not binned


def test_model_is_independent_of_threads_and_input_format(tmp_path):
    frame, effects = make_store_frame(4000, 5, n_numeric=5)
    y = effects + frame.x0
    model = DecisionTreeRegressor(max_depth=8, n_jobs=2).fit(frame, y)
    dataset = Dataset(frame, y)
    assert_same_model(model, DecisionTreeRegressor(max_depth=8, n_jobs=1).fit(frame, y))
    model.fit(dataset).save(tmp_path / "tree")
    assert_array_equal(fasttrees.load(tmp_path / "tree").predict(dataset), model.predict(frame))


def test_shap_values_and_onnx_export_match_predictions():
    frame, effects = make_store_frame(700, 5, n_numeric=1)
    model = RandomForestRegressor(3, max_depth=4).fit(frame, effects + frame.x0)
    assert model.feature_importances_[-1] > 0.2
    rows = frame[:80].astype({"store": object})
    rows.loc[0, "store"] = "unknown"
    explanation = fasttrees.explain.shap_values(model, rows)
    totals = explanation.values.sum(axis=1) + explanation.base_values
    assert_allclose(totals, model.predict(rows), atol=1e-9)
    session = onnxruntime.InferenceSession(fasttrees.export.to_onnx(model).SerializeToString())
    inputs = {name: rows[[name]].to_numpy() for name in rows}
    assert_allclose(session.run(None, inputs)[0].ravel(), model.predict(rows), atol=1e-5)
