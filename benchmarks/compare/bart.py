"""BART with 200 trees, one chain and the paper's priors. dbarts requires `Rscript` on the PATH.

Each `run_*` function discards `draw_count` burn-in iterations and then keeps as many draws.
"""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.asv.datasets import generate_friedman
from benchmarks.compare.accuracy import compare_test_losses, iter_real_splits
from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.tasks import Task
from fasttrees import BARTClassifier, BARTRegressor
from fasttrees.train.bart.diagnostics import compute_bulk_ess

TIMEOUT_SECONDS = 600


class SamplerResult(NamedTuple):
    fit_seconds: float
    predict_seconds: float
    draws: np.ndarray  # Shape (draw_count, test_row_count).


def _time_sampler(fit_model, predict_draws):
    start_time = time.perf_counter()
    model = fit_model()
    predict_start_time = time.perf_counter()
    draws = np.asarray(predict_draws(model))
    predict_seconds = time.perf_counter() - predict_start_time
    return SamplerResult(predict_start_time - start_time, predict_seconds, draws)


def run_fasttrees(task, draw_count):
    estimator_class = BARTClassifier if task.class_count else BARTRegressor
    estimator = estimator_class(n_burn=draw_count, n_draws=draw_count, thin=1, n_chains=1)
    return _time_sampler(
        lambda: estimator.fit(task.X, task.y), lambda model: model.predict_draws(task.X_test)
    )


def run_bartz(task, draw_count):
    import jax
    from bartz.BART import gbart

    def fit_model():
        model = gbart(
            task.X, task.y, ntree=200, nskip=draw_count, ndpost=draw_count, printevery=None
        )
        jax.block_until_ready(model.sigma)
        return model

    return _time_sampler(fit_model, lambda model: model.predict(task.X_test))


def run_stochtree(task, draw_count):
    from stochtree import BARTModel

    def fit_model():
        model = BARTModel()
        model.sample(task.X, task.y, num_gfr=0, num_burnin=draw_count, num_mcmc=draw_count)
        return model

    return _time_sampler(fit_model, lambda model: model.predict(task.X_test, terms="y_hat").T)


def _encode_as_floats(task):
    """Replace strings with sorted integer codes, and missing numbers with the training median."""
    table = pd.concat(map(pd.DataFrame, (task.X, task.X_test)))
    train_count = len(task.y)
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].astype("category").cat.codes
    matrix = table.astype(float).fillna(table[:train_count].median()).to_numpy()
    return matrix[:train_count], matrix[train_count:]


def run_dbarts(task, draw_count):
    X, X_test = _encode_as_floats(task)
    script_path = Path(__file__).with_name("dbarts.R")
    with tempfile.TemporaryDirectory() as directory:
        for name, values in {"X": X, "X_test": X_test, "y": task.y}.items():
            values.astype(float).T.tofile(Path(directory, name))
        counts = map(str, (X.shape[1], draw_count, draw_count))
        command = ["Rscript", script_path, directory, *counts]
        subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)
        output = np.fromfile(Path(directory, "output"))
    return SamplerResult(output[0], output[1], output[2:].reshape(draw_count, -1))


SAMPLERS = {
    FASTTREES: run_fasttrees,
    "bartz": run_bartz,
    "dbarts": run_dbarts,
    "stochtree": run_stochtree,
}


def _make_friedman_task(row_count, seed=0):
    """The test targets are the noiseless function values."""
    X, y, _ = generate_friedman(row_count, seed=seed)
    X_test, _, true_means = generate_friedman(1000, seed=seed + 100)
    return Task(X, y, X_test, true_means, class_count=0)


def _compute_median_ess(draws):
    return np.median(compute_bulk_ess(draws.T[:, None]))


def compare_speed(data_directory, row_filter):
    yield ["Rows", "Measure", "Ratio", *SAMPLERS]
    for row_count, draw_count in [(1_000, 2_000), (100_000, 150)]:
        if row_filter not in f"{row_count:,} rows":
            continue
        task = _make_friedman_task(row_count)
        # These two compile on their first call.
        run_fasttrees(task, draw_count)
        run_bartz(task, draw_count)
        results = [run_sampler(task, draw_count) for run_sampler in SAMPLERS.values()]
        fit_seconds = np.array([result.fit_seconds for result in results])
        total_seconds = fit_seconds + [result.predict_seconds for result in results]
        sample_sizes = np.array([_compute_median_ess(result.draws) for result in results])
        errors = np.array([task.compute_loss(result.draws.mean(axis=0)) for result in results])
        for label, values, is_higher_better in [
            ("One iteration, ms", 1000 * fit_seconds / (2 * draw_count), False),
            ("Fit and predict, s", total_seconds, False),
            ("Effective draws per second", sample_sizes / total_seconds, True),
            ("RMSE", errors, False),
        ]:
            ratios = values[0] / values[1:] if is_higher_better else values[1:] / values[0]
            cells = [f"{value:.3g}" for value in values]
            yield [f"{row_count:,}", label, f"**{ratios.min():.2f}x**", *cells]


def _compute_test_loss(library, task):
    means = SAMPLERS[library](task, 200).draws.mean(axis=0)
    return task.compute_loss(np.column_stack([1 - means, means]) if task.class_count else means)


def compare_accuracy(data_directory, row_filter):
    tables = {"Friedman, 1,000 rows": [_make_friedman_task(1_000, seed) for seed in range(5)]}
    for name, tasks in iter_real_splits(data_directory, row_filter):
        if tasks[0].class_count <= 2:
            tables[name] = tasks
    return compare_test_losses(tables.items(), "dbarts", _compute_test_loss)
