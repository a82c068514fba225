"""Time to predict probabilities, with 100 trees of 31 leaves or 10 fully grown trees."""

import functools
import itertools
import json
import pickle
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.compare.adapters import FASTTREES, FOREST_ADAPTERS, fit_library
from benchmarks.compare.tasks import as_forest_task, load_real_task, make_dense_task

LIBRARIES = (FASTTREES, "oneDAL", "CatBoost", "XGBoost", "LightGBM", "scikit-learn")
REPEAT_COUNT = 5
MAX_BATCH_COUNT = 1000


def _create_predictors(task):
    """Return each library's fastest function for probabilities, in the order of `LIBRARIES`."""
    from daal4py import gbt_classification_prediction, mb

    lightgbm_model = fit_library("LightGBM", task).model.booster_
    onedal_model = mb.convert_model(lightgbm_model).daal_model_

    @functools.cache
    def get_onedal_algorithm(row_count):  # Each instance keeps an output buffer of one size.
        return gbt_classification_prediction(
            nClasses=2, resultsToEvaluate="computeClassProbabilities", fptype="float"
        )

    return [
        fit_library(FASTTREES, task).model.predict_proba,
        lambda X: get_onedal_algorithm(len(X)).compute(X, onedal_model).probabilities,
        fit_library("CatBoost", task).model.predict_proba,
        fit_library("XGBoost", task).model.get_booster().inplace_predict,
        lightgbm_model.predict,
        fit_library("scikit-learn", task).model.predict_proba,
    ]


def _format_duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.4g} ms"


def _measure_row(label, predictors, batches):
    """Time `predictors`, of which the first is fasttrees', and return a table row.

    Repeats are interleaved, so that a temporary slowdown of the machine affects every library.
    Each call gets the next batch, so that the branch predictor cannot learn one batch.
    """
    batches = itertools.cycle(batches)
    timers = [
        timeit.Timer(lambda predict=predict: predict(next(batches))) for predict in predictors
    ]
    for timer in timers:
        timer.timeit(1)
    call_counts = [timer.autorange()[0] for timer in timers]
    durations = [
        [timer.timeit(count) / count for timer, count in zip(timers, call_counts, strict=True)]
        for _ in range(REPEAT_COUNT)
    ]
    seconds = np.min(durations, axis=0)
    return [label, f"**{min(seconds[1:]) / seconds[0]:.2f}x**", *map(_format_duration, seconds)]


def _format_batch_label(row_count):
    return "1 NumPy row" if row_count == 1 else f"{row_count:,} NumPy rows"


def _split_into_batches(X, row_count):
    return np.split(X, len(X) // row_count)[:MAX_BATCH_COUNT]


def compare_boosting(data_directory, row_filter):
    yield ["Input", "Ratio", *LIBRARIES]
    task = make_dense_task(200_000)
    predictors = _create_predictors(task)
    for row_count in (200_000, 10_000, 1_000, 100, 10, 1):
        label = _format_batch_label(row_count)
        if row_filter in label:
            yield _measure_row(label, predictors, _split_into_batches(task.X_test, row_count))
    label = "1 dict with strings (adult)"
    if row_filter in label:
        task = load_real_task(data_directory, "adult")
        lightgbm_adapter = fit_library("LightGBM", task)
        predictors = [
            fit_library(FASTTREES, task).model.predict_proba,
            lambda record: lightgbm_adapter.predict(pd.DataFrame([record])),
        ]
        records = json.loads(task.X_test[:MAX_BATCH_COUNT].to_json(orient="records"))
        *cells, lightgbm_cell = _measure_row(label, predictors, records)
        yield [*cells, *(lightgbm_cell if peer == "LightGBM" else "" for peer in LIBRARIES[1:])]


def compare_forests(data_directory, row_filter):
    yield ["Input", "Ratio", *FOREST_ADAPTERS]
    task = as_forest_task(make_dense_task(1_000_000), 10)
    models = {library: fit_library(library, task).model for library in FOREST_ADAPTERS}
    predictors = [model.predict_proba for model in models.values()]
    for row_count in (200_000, 1_000, 1):
        batches = _split_into_batches(task.X_test, row_count)
        yield _measure_row(_format_batch_label(row_count), predictors, batches)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "forest")
        models[FASTTREES].save(path)
        fasttrees_megabytes = path.stat().st_size / 1e6
    sklearn_megabytes = len(pickle.dumps(models["scikit-learn"])) / 1e6
    yield [
        "Saved size",
        f"**{sklearn_megabytes / fasttrees_megabytes:.2f}x**",
        f"{fasttrees_megabytes:.0f} MB",
        "",
        f"{sklearn_megabytes:.0f} MB",
    ]
