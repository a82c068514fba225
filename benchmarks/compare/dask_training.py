"""Boosting on a local Dask cluster of two single-threaded workers on the loopback address."""

import time
from unittest import mock

import dask.array as da
import lightgbm
import numpy as np
import xgboost
import xgboost.dask
from distributed import Client, LocalCluster, wait

from benchmarks.asv.datasets import FIXED_PARAMS
from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.process import FitResult
from benchmarks.compare.tasks import make_dense_task
from fasttrees import GradientBoostingClassifier
from fasttrees.distributed.actor_group import ActorGroup

HOST = "127.0.0.1"
WORKER_COUNT = 2
ROUND_COUNT = 100
TRAFFIC_ROUND_COUNT = 20
WARMUP_ROW_COUNT = 100_000


def _fit_fasttrees(client, X, y, round_count):
    model = GradientBoostingClassifier(**FIXED_PARAMS | {"n_estimators": round_count})
    return model.fit(X, y).predict_proba


def _fit_xgboost(client, X, y, round_count):
    params = {
        "objective": "binary:logistic",
        "eta": 0.1,
        "grow_policy": "lossguide",
        "lambda": 0,
        "max_leaves": 31,
        "max_depth": 0,
        "max_bin": 255,
        "min_child_weight": 5,
    }
    matrix = xgboost.dask.DaskQuantileDMatrix(client, X, y, max_bin=255)
    config = xgboost.collective.Config(tracker_host_ip=HOST)
    booster = xgboost.dask.train(client, params, matrix, round_count, coll_cfg=config)["booster"]

    def predict_proba(X_test):
        probabilities = booster.inplace_predict(X_test)
        return np.column_stack([1 - probabilities, probabilities])

    return predict_proba


def _fit_lightgbm(client, X, y, round_count):
    model = lightgbm.DaskLGBMClassifier(client=client, n_estimators=round_count, verbose=-1)
    return model.fit(X, y).to_local().predict_proba


# Each function returns the fitted model's `predict_proba`.
FIT_FUNCTIONS = {
    "xgboost.dask": _fit_xgboost,
    "lightgbm.dask": _fit_lightgbm,
    FASTTREES: _fit_fasttrees,
}


def _scatter_rows(client, array):
    """Return `array` as a persisted Dask array with one chunk on each worker."""
    assignments = zip(np.array_split(array, WORKER_COUNT), sorted(client.nthreads()), strict=True)
    chunks = [
        da.from_delayed(client.scatter(chunk, [worker], hash=False), chunk.shape, chunk.dtype)
        for chunk, worker in assignments
    ]
    dask_array = da.concatenate(chunks).persist()
    wait(dask_array)
    return dask_array


def _measure_traffic(client, X, y):
    """Describe the round trips per tree, and the histogram bytes that each worker sends."""
    response_bytes = []
    call_all = ActorGroup.call_all

    def record_call(actor_group, *arguments):
        responses = call_all(actor_group, *arguments)
        response_bytes.append(getattr(responses[0], "nbytes", 0))
        return responses

    with mock.patch.object(ActorGroup, "call_all", record_call):
        _fit_fasttrees(client, X, y, TRAFFIC_ROUND_COUNT)
    round_trips = len(response_bytes) / TRAFFIC_ROUND_COUNT
    megabytes = sum(response_bytes) / TRAFFIC_ROUND_COUNT / 1e6
    return f"{round_trips:.1f} round trips and {megabytes:.1f} MB from each worker"


def compare_dask_training(data_directory, row_filter):
    yield ["Library", "Seconds", "Log loss", "Ratio", "Per tree"]
    task = make_dense_task(2_000_000)
    results = {}
    options = {"threads_per_worker": 1, "processes": True, "host": HOST, "dashboard_address": None}
    with LocalCluster(n_workers=WORKER_COUNT, **options) as cluster, Client(cluster) as client:
        X = _scatter_rows(client, task.X)
        y = _scatter_rows(client, task.y)
        X_warmup = _scatter_rows(client, task.X[:WARMUP_ROW_COUNT])
        y_warmup = _scatter_rows(client, task.y[:WARMUP_ROW_COUNT])
        for library, fit_model in FIT_FUNCTIONS.items():
            if library == FASTTREES or row_filter in library:
                fit_model(client, X_warmup, y_warmup, 2)
                start_time = time.perf_counter()
                predict_proba = fit_model(client, X, y, ROUND_COUNT)
                seconds = time.perf_counter() - start_time
                results[library] = FitResult(seconds, task.compute_loss(predict_proba(task.X_test)))
        traffic = _measure_traffic(client, X, y)
    seconds, loss = results.pop(FASTTREES)
    for library, result in results.items():
        yield [library, f"{result.seconds:.3g}", f"{result.loss:.4f}", "", ""]
    peer_seconds = min((result.seconds for result in results.values()), default=np.nan)
    yield [
        FASTTREES,
        f"{seconds:.3g}",
        f"{loss:.4f}",
        f"**{peer_seconds / seconds:.2f}x**",
        traffic,
    ]
