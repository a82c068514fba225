"""Learning from categorical features. tests/data/test_categories.py tests how they are read."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fasttrees
from tests.helpers import (
    assert_separates,
    fit_estimator,
    make_category_frame,
    make_estimator,
    make_regression_data,
    make_target,
    predict_scores,
)


@pytest.mark.bounds_checked
def test_each_category_and_the_missing_value_have_distinct_predictions(estimator):
    categories = ["NA", "None", "", "nan"]
    model = fit_estimator(estimator, *make_category_frame(categories))
    assert np.diff(predict_scores(model, {"c": [*categories, None]})).min() > 0.1


@pytest.mark.bounds_checked
def test_ordered_categories_are_split_by_threshold(estimator):
    order = ["low", "mid", "high"]
    frame = pd.DataFrame({"c": pd.Categorical(order * 100, order, ordered=True)})
    model = fit_estimator(estimator, frame, frame.c == "mid")
    thresholds = model.ensemble_._trees.threshold
    assert set(thresholds[~np.isnan(thresholds)]) == {0.5, 1.5}
    assert_separates(model, {"c": order}, [0, 1, 0])


def test_padded_categories_match_after_saving_and_onnx_export(representative_estimator, tmp_path):
    towns = np.array(["Lima", " Lima", "Oslo ", "oslo"] * 50, object)
    model = fit_estimator(representative_estimator, {"town": towns}, [0, 0, 1, 0] * 50)
    model.save(tmp_path / "model")
    onnx_model = fasttrees.export.to_onnx(fasttrees.load(tmp_path / "model"))
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
    predictions = session.run(None, {"town": towns[:4, None]})[0]
    assert predictions == pytest.approx(model.predict({"town": towns[:4]}))


@pytest.mark.bounds_checked
def test_1500_categories_are_learned(representative_estimator):
    codes = np.random.default_rng(0).permutation(np.arange(60_000) % 1500)
    frame = pd.DataFrame({"c": [f"store {code}" for code in codes]})
    model = fit_estimator(representative_estimator, frame, codes % 2)
    assert np.mean((predict_scores(model, frame) > 0.5) == codes % 2) > 0.99


@pytest.mark.slow
def test_unique_string_column_does_not_reduce_accuracy(estimator):
    X, signal = make_regression_data(20_000)
    y = make_target(estimator, signal)

    def compute_test_score(frame):
        model = make_estimator(estimator).fit(frame[:15_000], y[:15_000])
        return model.score(frame[15_000:], y[15_000:])

    frame = pd.DataFrame(X)
    frame_with_ids = frame.assign(id=[f"row {row}" for row in range(len(X))])
    assert compute_test_score(frame_with_ids) > compute_test_score(frame) - 0.005
