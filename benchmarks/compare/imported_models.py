"""Time to predict and explain with an imported LightGBM model of 100 trees of 31 leaves."""

import statistics
import timeit

import lightgbm
import numba
import numpy as np

from benchmarks.asv.datasets import generate_dense_classification
from fasttrees import import_model
from fasttrees.explain import shap_values

TRAINING_ROW_COUNT = 100_000
TEST_ROW_COUNT = 200_000
SHAP_ROW_COUNT = 2_000
REPEAT_COUNT = 3


def _measure_row(label, row_count, fasttrees_function, lightgbm_function):
    """Check that the results agree, and return a table row of median times per input row."""
    np.testing.assert_allclose(fasttrees_function(), lightgbm_function(), atol=1e-9)
    functions = (fasttrees_function, lightgbm_function)
    durations = [
        [timeit.timeit(function, number=1) for function in functions] for _ in range(REPEAT_COUNT)
    ]
    seconds = [statistics.median(column) for column in zip(*durations, strict=True)]
    cells = [f"{duration / row_count * 1e6:.3g} µs" for duration in seconds]
    return [label, f"**{seconds[1] / seconds[0]:.1f}x**", *cells]


def _compile_row_loop(model):
    predict_row = model.ensemble_.compile_predictor()

    @numba.njit
    def predict_each_row(rows):
        raw = np.empty(len(rows))
        for index in range(len(rows)):
            raw[index] = predict_row(rows[index])
        return raw

    return predict_each_row


def compare_imported_model(data_directory, row_filter):
    yield ["Work", "Ratio", "fasttrees, per row", "LightGBM, per row"]
    X, y = generate_dense_classification(TRAINING_ROW_COUNT + TEST_ROW_COUNT, 28)
    training_set = lightgbm.Dataset(X[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT])
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, training_set, 100)
    model = import_model(booster)
    X_test = X[TRAINING_ROW_COUNT:]
    X_shap = X_test[:SHAP_ROW_COUNT]
    inputs = model.encode_features(X_test)
    predict_each_row = _compile_row_loop(model)
    comparisons = [
        (
            f"Predict {TEST_ROW_COUNT:,} rows",
            TEST_ROW_COUNT,
            lambda: model.predict_proba(X_test)[:, 1],
            lambda: booster.predict(X_test),
        ),
        (
            f"SHAP values of {SHAP_ROW_COUNT:,} rows",
            SHAP_ROW_COUNT,
            lambda: shap_values(model, X_shap).values,
            lambda: booster.predict(X_shap, pred_contrib=True)[:, :-1],
        ),
        (
            "`compile_predictor` in a loop, against a batch on one thread",
            TEST_ROW_COUNT,
            lambda: predict_each_row(inputs),
            lambda: booster.predict(inputs, raw_score=True, num_threads=1),
        ),
    ]
    for label, *arguments in comparisons:
        if row_filter in label:
            yield _measure_row(label, *arguments)
