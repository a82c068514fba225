"""Time from a raw table to a fitted model."""

import statistics

import joblib
from sklearn.metrics import root_mean_squared_error

from benchmarks.compare import tasks
from benchmarks.compare.adapters import (
    BOOSTING_ADAPTERS,
    FASTTREES,
    FOREST_ADAPTERS,
    ROW_SAMPLING_ADAPTERS,
    FastTreesAdapter,
)
from benchmarks.compare.process import open_processes
from benchmarks.compare.regression_tasks import get_loss_tasks

MAX_TIMEOUT_SECONDS = 600
# A peer's timeout is the fastest peer's time so far, but at least this.
MIN_TIMEOUT_SECONDS = 5
# The minimum when regression losses are compared, since a slow peer may have the lowest loss.
MIN_LOSS_TIMEOUT_SECONDS = 20


def _is_supported(library, task):
    if task.regression_metric is not root_mean_squared_error:
        return library.removesuffix(" quantized") in task.library_params
    return not (library == "oneDAL" and task.family == "tree")


def compare_fit_times(processes, task, task_path, max_timeout=MAX_TIMEOUT_SECONDS):
    """Return the fastest peer's time over fasttrees', and one table cell for each process.

    If every peer times out, the ratio is a lower bound.
    """
    joblib.dump(task, task_path)
    min_timeout = MIN_LOSS_TIMEOUT_SECONDS if task.library_params else MIN_TIMEOUT_SECONDS
    cells = []
    peer_times = []
    for process in processes:
        if not _is_supported(process.library, task):
            cells.append("")
            continue
        timeout = max(min_timeout, min(peer_times)) if peer_times else max_timeout
        result = process.measure_fit(task_path, timeout)
        if result is None:
            cells.append(f"over {timeout:.0f} s")
            continue
        cells.append(f"{result.seconds:.3g} s ({result.loss:.4f})")
        if process.library == FASTTREES:
            fasttrees_seconds = result.seconds
        else:
            peer_times.append(result.seconds)
    return min(peer_times, default=max_timeout) / fasttrees_seconds, cells


def _compare_tasks(family, task_factories, row_filter, mean_label, excluded_labels=()):
    """Yield a row for each task, then the mean ratio of those not in `excluded_labels`."""
    libraries = BOOSTING_ADAPTERS if family == "boosting" else FOREST_ADAPTERS
    yield ["Shape", "Ratio", *libraries]
    ratios = []
    with open_processes(libraries, family) as (processes, task_path):
        for label, make_task in task_factories.items():
            if row_filter in label:
                ratio, cells = compare_fit_times(processes, make_task(), task_path)
                if label not in excluded_labels:
                    ratios.append(ratio)
                yield [label, f"**{ratio:.2f}x**", *cells]
    if ratios:
        yield [mean_label, f"**{statistics.geometric_mean(ratios):.2f}x**", *[""] * len(libraries)]


def compare_boosting(data_directory, row_filter):
    primary_tasks = tasks.get_primary_boosting_tasks()
    return _compare_tasks(
        "boosting",
        primary_tasks | tasks.get_secondary_boosting_tasks(data_directory),
        row_filter,
        mean_label=f"Geometric mean after the first {len(primary_tasks)}",
        excluded_labels=primary_tasks,
    )


def compare_forests(data_directory, row_filter):
    primary_tasks = tasks.get_primary_forest_tasks()
    return _compare_tasks(
        "forest",
        primary_tasks | tasks.get_secondary_forest_tasks(data_directory),
        row_filter,
        mean_label=f"Geometric mean after the first {len(primary_tasks)}, without fallbacks",
        excluded_labels=[
            *primary_tasks,
            tasks.WEIGHTED_FOREST_LABEL,
            tasks.MISSING_VALUE_FOREST_LABEL,
        ],
    )


def compare_losses(data_directory, row_filter):
    return _compare_tasks("boosting", get_loss_tasks(), row_filter, mean_label="Geometric mean")


def _find_round_count(task, target_loss):
    """Return the first round at which fasttrees' test loss is at most `target_loss`."""
    model = FastTreesAdapter(task._replace(estimator_count=200)).model
    losses = map(task.compute_loss, model.staged_predict_proba(task.X_test))
    return next(count for count, loss in enumerate(losses, 1) if loss <= target_loss)


def compare_row_sampling(data_directory, row_filter):
    """Time fasttrees to the lowest loss of any peer's 100 rounds, and with its defaults."""
    yield ["Fit", "Rounds", "Seconds", "Log loss", "Ratio"]
    task = tasks.make_dense_task(2_000_000)
    peers = ["LightGBM quantized", "LightGBM", *ROW_SAMPLING_ADAPTERS]
    with open_processes([FASTTREES, *peers], "boosting") as (processes, task_path):
        fasttrees_process, *peer_processes = processes
        joblib.dump(task, task_path)
        results = [
            process.measure_fit(task_path, MAX_TIMEOUT_SECONDS) for process in peer_processes
        ]
        for peer, result in zip(peers, results, strict=True):
            yield [peer, "100", f"{result.seconds:.3g}", f"{result.loss:.4f}", ""]
        peer_seconds = min(result.seconds for result in results)

        sampling_params = {"subsample": 0.1, "sampling": "gradient", "split_noise": 0}
        sampled_task = task._replace(library_params={FASTTREES: sampling_params})
        round_count = _find_round_count(sampled_task, min(result.loss for result in results))
        sampled_task = sampled_task._replace(estimator_count=round_count)
        for label, round_cell, fasttrees_task in (
            ("fasttrees, 10% by gradient", str(round_count), sampled_task),
            ("fasttrees, defaults", "auto", task._replace(use_defaults=True)),
        ):
            joblib.dump(fasttrees_task, task_path)
            seconds, loss = fasttrees_process.measure_fit(task_path, MAX_TIMEOUT_SECONDS)
            ratio_cell = f"**{peer_seconds / seconds:.2f}x**"
            yield [label, round_cell, f"{seconds:.3g}", f"{loss:.4f}", ratio_cell]
