"""Parameters, attributes and methods that every estimator has."""

import io
import json
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fasttrees
from fasttrees import Dataset, Ensemble
from fasttrees.utils import progress_bar
from tests.helpers import (
    ESTIMATORS,
    UNSUPPORTED_PARAMS,
    assert_same_model,
    fit_estimator,
    get_family,
    is_bart,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    make_target,
    predict_scores,
)


def test_make_estimator_omits_only_unsupported_params(estimator):
    assert UNSUPPORTED_PARAMS[get_family(estimator)].isdisjoint(estimator().get_params())
    with pytest.raises(TypeError, match="max_dept"):
        make_estimator(estimator, max_dept=3)


@pytest.mark.parametrize(
    "estimator",
    [pytest.param(cls, marks=pytest.mark.slow) if is_bart(cls) else cls for cls in ESTIMATORS],
)
def test_default_params(estimator, tmp_path):
    frame, signal = make_mixed_frame(300)
    y = make_target(estimator, signal)
    model = estimator().fit(frame[:200], y[:200])
    assert model.score(frame[200:], y[200:]) > 0.6
    assert_same_model(model, estimator(n_jobs=1).fit(frame[:200], y[:200]))
    model.save(tmp_path / "model")
    loaded = fasttrees.load(tmp_path / "model")
    assert_array_equal(predict_scores(loaded, frame), predict_scores(model, frame))


@pytest.mark.signature_checked
def test_input_formats_smoke(estimator):
    """The detailed tests of input handling are in tests/data."""
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal)
    assert_same_model(model, fit_estimator(estimator, pl.from_pandas(frame), signal))
    expected = predict_scores(model, frame)
    for X in (frame[frame.columns[::-1]], frame.to_numpy(), frame.to_dict("records")):
        assert_array_equal(predict_scores(model, X), expected)
    assert_array_equal(predict_scores(model, frame[:1]), expected[:1])

    dataset = Dataset(frame, make_target(estimator, signal))
    model = make_estimator(estimator).fit(dataset)
    assert_array_equal(predict_scores(model, dataset), predict_scores(model, frame))


def test_fitted_attributes(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame.assign(constant=1), signal)
    assert isinstance(model.ensemble_, Ensemble)
    assert model.n_features_in_ == 6
    assert model.feature_names_in_.tolist() == model.schema_.names == [*frame, "constant"]
    assert model.schema_.kinds == ["category", "number", "number", "number", "datetime", "number"]
    assert model.schema_.levels == {"city": ("Lima", "Oslo", "Zürich", "東京")}
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert (model.feature_importances_ > 0).tolist() == [True] * 5 + [False]

    unnamed, _ = make_regression_data()
    model.fit(unnamed, np.arange(400) % 2)
    assert not hasattr(model, "feature_names_in_")


def test_unfitted_estimator_raises(estimator, tmp_path):
    model = estimator()
    with pytest.raises(NotFittedError):
        model.summary()
    with pytest.raises(NotFittedError):
        model.apply([[1]])
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model")


def test_leaves_from_apply_reproduce_the_raw_prediction(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal, n_estimators=7)
    ensemble = model.ensemble_
    leaves = model.apply(frame).reshape(600, len(ensemble))
    leaf_values = [tree.value[nodes] for tree, nodes in zip(ensemble, leaves.T, strict=True)]
    aggregate = np.mean if ensemble.is_average else np.sum
    assert_allclose(ensemble.base + aggregate(leaf_values, axis=0), ensemble.predict_raw(frame))


def test_summary_lists_the_schema_and_model_size(estimator):
    model = fit_estimator(estimator, *make_mixed_frame(), n_estimators=7)
    text = " ".join(str(model.summary()).split())
    expected_size = "trees per draw 7" if is_bart(estimator) else f"trees {len(model.ensemble_)}"
    assert expected_size in text
    for phrase in ("city category", "day datetime", "'Oslo'", "max_bins"):
        assert phrase in text
    assert "datetime</td>" in model.summary()._repr_html_()


def test_special_characters_in_column_names(representative_estimator, tmp_path):
    names = ["a,b", "[c]", "\"d\" 'e'", " $f$ ", "<b>g</b>", "größe 体重", 7]
    X, signal = make_regression_data(n_columns=len(names))
    frame = pd.DataFrame(X, columns=names).assign(tag="<script>")
    fit_estimator(representative_estimator, frame, signal).save(tmp_path / "model")
    model = fasttrees.load(tmp_path / "model")
    assert model.schema_.names == [*names, "tag"]
    assert all(str(name) in str(model.summary()) for name in names)
    html = model.summary()._repr_html_()
    assert "&lt;b&gt;g" in html
    assert "<b>" not in html
    assert "<script>" not in html
    record = json.loads(json.dumps(frame.to_dict("records")[0]))
    assert predict_scores(model, record) == predict_scores(model, frame)[0]


@pytest.mark.parametrize(("max_bins", "min_thresholds"), [(2, 1), (16, 12), (2000, 256)])
def test_max_bins_limits_the_threshold_count(representative_estimator, max_bins, min_thresholds):
    X, signal = make_regression_data(5000, 2)
    signal = signal + np.random.default_rng(1).normal(size=5000)
    model = fit_estimator(representative_estimator, X, signal, max_bins=max_bins, n_estimators=100)
    trees = model.ensemble_._trees
    assert min_thresholds <= len(set(trees.threshold[trees.feature == 0])) < max_bins


def test_random_state(estimator):
    X, signal = make_regression_data()

    def fit_predict(**params):
        model = fit_estimator(estimator, X, signal, max_features=0.5, **params)
        return predict_scores(model, X + 0.1).tolist()

    assert fit_predict() == fit_predict(random_state=0) != fit_predict(random_state=1)
    assert fit_predict(random_state=None) != fit_predict(random_state=None)
    for make_generator in (np.random.default_rng, np.random.RandomState):
        generator = make_generator(0)
        first_predictions = fit_predict(random_state=generator)
        assert fit_predict(random_state=make_generator(0)) == first_predictions
        assert fit_predict(random_state=generator) != first_predictions


def test_resolved_params_reproduce_the_model(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal, max_features=0.5, random_state=None)
    assert_same_model(model, fit_estimator(estimator, frame, signal, **model.resolved_params_))


def test_every_param_is_validated(estimator):
    X, signal = make_regression_data()
    for name in estimator().get_params():
        for invalid_value in ("nonsense", -1.5, np.nan):
            with pytest.raises(ValueError, match=name):
                fit_estimator(estimator, X, signal, **{name: invalid_value})


@pytest.mark.signature_checked
def test_pickle_and_clone(estimator):
    frame, signal = make_mixed_frame()
    model = fit_estimator(estimator, frame, signal)
    size_before_predict = len(pickle.dumps(model))
    expected = predict_scores(model, frame)
    # The tree layouts that predict caches must not be pickled.
    assert len(pickle.dumps(model)) <= size_before_predict * 1.01
    assert_array_equal(predict_scores(pickle.loads(pickle.dumps(model)), frame), expected)
    assert clone(model).get_params() == model.get_params()


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("verbose", "stream_class", "delay_seconds", "n_joblib_workers", "is_shown"),
    [
        (True, io.StringIO, 60, 1, True),
        (False, FakeTerminal, 0, 1, False),
        ("auto", FakeTerminal, 0, 1, True),
        ("auto", FakeTerminal, 60, 1, False),
        ("auto", FakeTerminal, 0, 2, False),
        ("auto", io.StringIO, 0, 1, False),
    ],
)
def test_progress_bar(
    representative_estimator,
    monkeypatch,
    verbose,
    stream_class,
    delay_seconds,
    n_joblib_workers,
    is_shown,
):
    stderr = stream_class()
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(progress_bar, "DISPLAY_DELAY_SECONDS", delay_seconds)
    X, signal = make_regression_data()
    job = joblib.delayed(fit_estimator)(representative_estimator, X, signal, verbose=verbose)
    joblib.Parallel(n_joblib_workers, backend="threading")([job])
    assert ("%|" in stderr.getvalue()) == is_shown
    if verbose == "auto" and is_shown:
        assert stderr.getvalue().endswith(" \r")  # The bar is erased when the fit ends.
