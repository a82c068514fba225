"""Models imported from LightGBM."""

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fasttrees
from fasttrees import explain, export, import_model, plot
from tests.helpers import compute_model_loss, run_python
from tests.importers.helpers import (
    add_boundary_rows,
    assert_same_predictions,
    count_rejected_mutations,
    make_frame,
    make_numeric_data,
    make_targets,
)

PARAMS = {
    "n_estimators": 5,
    "num_leaves": 8,
    "min_child_samples": 3,
    "min_data_per_group": 1,
    "cat_smooth": 1,
    "n_jobs": 1,
    "verbose": -1,
}


def fit_lightgbm(X, signal, n_classes=None, categorical_feature="auto", **params):
    estimator = lightgbm.LGBMRegressor if n_classes is None else lightgbm.LGBMClassifier
    y = make_targets(signal, n_classes)
    return estimator(**PARAMS | params).fit(X, y, categorical_feature=categorical_feature)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    n_classes=st.sampled_from([None, 2, 4]),
    n_categories=st.sampled_from([3, 12, 70]),
    num_leaves=st.integers(2, 40),
    use_missing=st.booleans(),
)
def test_random_models_predict_explain_and_export_as_lightgbm(
    seed, n_classes, n_categories, num_leaves, use_missing
):
    X, signal = make_frame(seed, n_categories)
    source = fit_lightgbm(X, signal, n_classes, num_leaves=num_leaves, use_missing=use_missing)
    model = import_model(source)
    X = X.assign(city=X["city"].cat.rename_categories({"c1": "unseen"}))
    assert_same_predictions(model, source, X)

    explanation = explain.shap_values(model, X[:50])
    terms = np.concatenate([explanation.values, explanation.base_values[:, None]], axis=1)
    contributions = terms.reshape(50, X.shape[1] + 1, -1).swapaxes(1, 2).reshape(50, -1)
    assert_allclose(contributions, source.predict(X[:50], pred_contrib=True), atol=1e-12)

    X = add_boundary_rows(X, model.ensemble_)
    exported = lightgbm.Booster(model_str=export.to_lightgbm(model))
    predictions = exported.predict(model.encode_features(X), num_threads=1)
    assert_allclose(predictions, source.booster_.predict(X, num_threads=1), atol=1e-12)


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        *((None, {"objective": name}) for name in ("poisson", "gamma", "tweedie", "l1", "mape")),
        (None, {"objective": "quantile", "alpha": 0.2}),
        (None, {"objective": "huber"}),
        (None, {"boosting_type": "dart"}),
        (None, {"min_child_samples": 1000}),
        (2, {"sigmoid": 0.7}),
        (2, {"objective": "multiclass", "num_class": 2}),
        (3, {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ],
)
def test_objectives_and_boosting_types(n_classes, params):
    X, signal = make_frame()
    source = fit_lightgbm(X, signal, n_classes, **params)
    assert_same_predictions(import_model(source), source, X)


def test_splits_on_many_categories_survive_saving(tmp_path):
    X, signal = make_frame(n_categories=700, n_rows=5000)
    source = fit_lightgbm(X, signal, max_bin=1000, max_cat_threshold=400)
    import_model(source).save(tmp_path / "model")
    model = fasttrees.load(tmp_path / "model")
    assert model.ensemble_._trees.n_levels.max() > 253
    assert_same_predictions(model, source, X)
    expected = source.predict(X[:50], pred_contrib=True)[:, :-1]
    assert_allclose(explain.shap_values(model, X[:50]).values, expected, atol=1e-12)


def test_integer_categories_and_unnamed_features():
    X, signal = make_numeric_data()
    X[:, 1] *= 7
    source = fit_lightgbm(X, signal, categorical_feature=[1])
    model = import_model(source)
    assert not model.schema_.is_named
    X[:30, 1] = np.repeat([-3, 1, 10_000], 10)
    assert_allclose(model.predict(X), source.booster_.predict(X), atol=1e-12)


def test_ordered_constant_and_integer_coded_columns_get_their_own_categories():
    X, signal = make_frame()
    X.insert(0, "constant", pd.Categorical(["a"] * len(X)))
    X.insert(2, "store", np.arange(len(X)) % 20 * 3)
    X["size"] = X["size"].cat.as_ordered()
    source = fit_lightgbm(X, signal + X["store"] % 2, categorical_feature=["store", "city"])
    model = import_model(source)
    assert model.schema_.kinds[2:] == ["category", "category", "number", "ordered"]
    assert_same_predictions(model, source, X)


def test_ambiguous_categories_require_the_categories_argument():
    codes = np.arange(200) % 2
    grades = pd.Categorical.from_codes(codes, [20, 10], ordered=True)
    X = pd.DataFrame({"flag": np.arange(200) // 100, "grade": grades})
    source = fit_lightgbm(X, codes + X["flag"])
    with pytest.raises(ValueError, match="Pass categories="):
        import_model(source)
    with pytest.raises(ValueError, match="'grades', which is not a feature"):
        import_model(source, categories={"grades": [20, 10]})
    model = import_model(source, categories={"grade": grades.categories})
    assert_same_predictions(model, source, X)


def test_names_with_spaces_and_padded_categories():
    X, signal = make_frame()
    X["city"] = X["city"].cat.rename_categories({"c1": " c0", "c2": "C0"})
    X = X.rename(columns={"amount": "net amount"})
    source = fit_lightgbm(X, signal)
    model = import_model(source)
    assert_same_predictions(model, source, X)
    assert_allclose(model.predict(X.iloc[0].to_dict()), source.predict(X[:1]))


def test_string_labels_and_best_iteration():
    X, signal = make_frame()
    y = np.array(["no", "yes"])[make_targets(signal, 2)]
    source = lightgbm.LGBMClassifier(**PARAMS).fit(X, y)
    source.booster_.best_iteration = 3
    model = import_model(source)
    assert model.n_estimators_ == 3
    assert_array_equal(model.predict(X), source.predict(X))


@pytest.mark.parametrize("n_classes", [None, 2, 3])
def test_boosting_continues_from_an_imported_model(n_classes):
    X, signal = make_frame()
    y = make_targets(signal, n_classes)
    source = fit_lightgbm(X, signal, n_classes)
    model = import_model(source)
    initial_loss = compute_model_loss(model, X, y)
    model.set_params(warm_start=True, n_estimators=25, learning_rate=0.1).fit(X, y)
    assert compute_model_loss(model, X, y) < 0.8 * initial_loss
    first_rounds = model.ensemble_[: source.booster_.num_trees()]
    assert_allclose(first_rounds.predict_raw(X), source.predict(X, raw_score=True), atol=1e-12)


def test_an_imported_model_is_summarized_plotted_and_exported():
    X, signal = make_numeric_data()
    source = fit_lightgbm(X, signal)
    model = import_model(source)
    gains = source.booster_.feature_importance("gain")
    assert_allclose(model.feature_importances_, gains / gains.sum(), rtol=1e-5)
    assert "rounds" in repr(model.summary())
    assert plot.tree(model, ax=Figure().subplots()).texts
    session = onnxruntime.InferenceSession(export.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, {"X": X})[0], source.booster_.predict(X))


@pytest.mark.parametrize(
    ("n_classes", "params", "message"),
    [
        (None, {"linear_tree": True}, "linear leaves"),
        (None, {"zero_as_missing": True, "num_leaves": 31}, "zero_as_missing"),
        (None, {"reg_sqrt": True}, "regression sqrt"),
        (3, {"objective": "multiclassova"}, "multiclassova"),
    ],
)
def test_unsupported_models_are_named(n_classes, params, message):
    with pytest.raises(ValueError, match=message):
        import_model(fit_lightgbm(*make_numeric_data(), n_classes, **params))


def test_a_damaged_file_raises_value_error(tmp_path):
    X, signal = make_frame()
    text = fit_lightgbm(X, signal, n_estimators=2).booster_.model_to_string()
    path = tmp_path / "model.txt"
    for length in np.linspace(0, len(text) - 5, 20).astype(int):
        path.write_text(text[:length])
        with pytest.raises(ValueError, match=r"model\.txt"):
            import_model(path)
    for field, value in [
        ("left_child", "0"),
        ("right_child", "-99"),
        ("split_feature", "4"),
        ("leaf_value", "nan"),
        ("num_leaves", "99999999999"),
        ("cat_threshold", "4000000000"),
    ]:
        start = text.index(f"\n{field}=") + len(field) + 2
        stop = start + len(text[start:].split(maxsplit=1)[0])
        with pytest.raises(ValueError, match="damaged"):
            import_model(text[:start] + value + text[stop:])


@pytest.mark.bounds_checked
def test_changed_bytes_never_crash():
    X, signal = make_numeric_data()
    booster = fit_lightgbm(X, signal, categorical_feature=[1], n_estimators=2).booster_
    text = booster.model_to_string().partition("parameters:")[0] + "pandas_categorical:null\n"
    assert 0 < count_rejected_mutations(text.encode(), X[:40]) < 150


@pytest.mark.slow
def test_a_file_is_imported_without_lightgbm(tmp_path):
    X, signal = make_numeric_data()
    booster = fit_lightgbm(X, signal).booster_
    booster.save_model(tmp_path / "model.txt")
    code = """
        import sys
        sys.modules["lightgbm"] = None
        import fasttrees
        print(fasttrees.import_model(sys.argv[1]).predict([[1.0, 2.0, 0.5, 1.0]])[0])
    """
    expected = booster.predict([[1.0, 2.0, 0.5, 1.0]])[0]
    assert float(run_python(code, tmp_path / "model.txt")) == pytest.approx(expected)
