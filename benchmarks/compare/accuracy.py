"""Test loss on real tables against one peer's, with equal parameters."""

import statistics

import numpy as np

from benchmarks.accuracy.real_tables import MAX_ROW_COUNT, get_split_count, load_index
from benchmarks.compare.adapters import FASTTREES, fit_library
from benchmarks.compare.tasks import as_forest_task, load_real_task

DIVERGENCE_RATIO = 3  # A loss above this multiple of the reference loss is excluded from means.


def iter_real_splits(data_directory, row_filter):
    """Yield the name of each table that contains `row_filter`, and one task for each split."""
    for name, metadata in load_index(data_directory).items():
        if row_filter in name:
            seeds = range(get_split_count(metadata["rows"]))
            yield name, [load_real_task(data_directory, name, s, MAX_ROW_COUNT) for s in seeds]


def _compute_test_loss(library, task):
    return task.compute_loss(fit_library(library, task).predict(task.X_test))


def _get_metric_name(task):
    if not task.class_count:
        return "RMSE"
    return "log loss" if task.family == "boosting" else "Brier score"


def compare_test_losses(tables, peer, compute_loss=_compute_test_loss):
    yield ["Table", "Loss", FASTTREES, peer, "Ratio"]
    ratios = []
    for name, tasks in tables:
        fasttrees_loss = np.mean([compute_loss(FASTTREES, task) for task in tasks])
        peer_loss = np.mean([compute_loss(peer, task) for task in tasks])
        if peer_loss > DIVERGENCE_RATIO * fasttrees_loss:
            ratio_cell = f"{peer} diverged"
        else:
            ratios.append(fasttrees_loss / peer_loss)
            ratio_cell = f"{ratios[-1]:.3f}"
        metric_name = _get_metric_name(tasks[0])
        yield [name, metric_name, f"{fasttrees_loss:.5g}", f"{peer_loss:.5g}", ratio_cell]
    if ratios:
        yield ["Geometric mean", "", "", "", f"**{statistics.geometric_mean(ratios):.3f}**"]


def compare_boosting(data_directory, row_filter):
    return compare_test_losses(iter_real_splits(data_directory, row_filter), "LightGBM")


def compare_forests(data_directory, row_filter):
    tables = (
        (name, [as_forest_task(task, 100) for task in tasks])
        for name, tasks in iter_real_splits(data_directory, row_filter)
    )
    return compare_test_losses(tables, "scikit-learn")
