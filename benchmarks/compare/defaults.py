"""Fit time and test loss of every library's default boosting on the real tables."""

import statistics

import joblib
import numpy as np

from benchmarks.compare.accuracy import DIVERGENCE_RATIO, iter_real_splits
from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.process import FitResult, open_processes

LIBRARIES = (FASTTREES, "CatBoost", "LightGBM", "XGBoost", "scikit-learn")
TIMEOUT_SECONDS = 60


def _measure_mean_result(process, tasks, task_path):
    """Return the mean `FitResult` of `tasks`, or None if any fit times out."""
    results = []
    for task in tasks:
        joblib.dump(task._replace(use_defaults=True), task_path)
        result = process.measure_fit(task_path, TIMEOUT_SECONDS)
        if result is None:
            return None
        results.append(result)
    return FitResult(*np.mean(results, axis=0))


def _format_result(result):
    if result is None:
        return f"over {TIMEOUT_SECONDS} s"
    return f"{result.loss:.4g} in {result.seconds:.2g} s"


def compare_defaults(data_directory, row_filter):
    yield ["Table", "Speedup over CatBoost", *LIBRARIES]
    speedups = []
    loss_ratios = {library: [] for library in LIBRARIES}
    with open_processes(LIBRARIES, "boosting") as (processes, task_path):
        for name, tasks in iter_real_splits(data_directory, row_filter):
            results = [_measure_mean_result(process, tasks, task_path) for process in processes]
            fasttrees_result, catboost_result = results[:2]
            cells = [_format_result(result) for result in results]
            if fasttrees_result is None or catboost_result is None:
                yield [name, "", *cells]
                continue
            for library, result in zip(LIBRARIES, results, strict=True):
                if result is not None and result.loss < DIVERGENCE_RATIO * catboost_result.loss:
                    loss_ratios[library].append(result.loss / catboost_result.loss)
            speedups.append(catboost_result.seconds / fasttrees_result.seconds)
            cells[0] += f" (**{fasttrees_result.loss / catboost_result.loss:.3f}**)"
            yield [name, f"{speedups[-1]:.1f}x", *cells]
    if not speedups:
        return
    aggregates = {"Geometric mean": statistics.geometric_mean, "Median": statistics.median}
    for label, aggregate in aggregates.items():
        cells = [
            f"**{aggregate(ratios):.3f}**" if ratios else "" for ratios in loss_ratios.values()
        ]
        yield [f"{label}, relative to CatBoost", f"**{aggregate(speedups):.1f}x**", *cells]
