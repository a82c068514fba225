"""Fits on a cluster of local processes, one of which is killed."""

import os
import signal
import threading
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import wait
from numpy.testing import assert_array_equal

from fasttrees import (
    BARTRegressor,
    GradientBoostingRegressor,
    RandomForestRegressor,
    WorkerLostError,
)
from fasttrees.distributed import task_runner
from tests.distributed.helpers import partition_frame
from tests.helpers import assert_same_model, make_estimator, make_mixed_frame

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]
N_ROWS = 13_000  # four row blocks, so that there can be several shards


@pytest.fixture
def worker_pids(client):
    """The process IDs of all workers by address, after any earlier restart has finished."""
    client.wait_for_workers(len(client.cluster.workers))
    return client.run(os.getpid)


def get_actors(client):
    """Return the worker address and the key of each actor in the cluster."""
    keys_by_address = client.run(lambda dask_worker: list(dask_worker.state.actors))
    return {(address, key) for address, keys in keys_by_address.items() for key in keys}


def kill_worker(client, worker_pids, address=None):
    """Kill a worker of the test's cluster, and wait until the scheduler has removed it."""
    address = address or min(worker_pids)
    os.kill(worker_pids.pop(address), signal.SIGKILL)
    while address in client.nthreads():
        time.sleep(0.01)


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": 9},
        {"validation_fraction": 0.2, "learning_rate": 0.8, "n_iter_no_change": 3},
    ],
)
def test_boosting_resumes_after_a_worker_is_lost(client, worker_pids, params):
    X, signal_values = make_mixed_frame(N_ROWS)
    y = signal_values + np.random.default_rng(1).normal(size=N_ROWS)
    existing_actors = get_actors(client)
    killed_pids = []

    def kill_worker_once(progress):
        if progress.round == 4 and not killed_pids:
            # A worker without a shard has no actor, and the fit does not depend on it.
            address, _ = min(get_actors(client) - existing_actors)
            killed_pids.append(worker_pids[address])
            os.kill(killed_pids[0], signal.SIGKILL)  # the scheduler may not notice in time

    model = GradientBoostingRegressor(max_depth=3, callbacks=[kill_worker_once], **params)
    with pytest.raises(WorkerLostError, match="4 finished rounds") as error_info:
        model.fit(partition_frame(X), y)
    resumed = error_info.value.model.fit(partition_frame(X), y)
    assert_same_model(resumed, GradientBoostingRegressor(max_depth=3, **params).fit(X, y))


@pytest.mark.parametrize("error_type", [OSError, ConnectionError, TimeoutError])
def test_error_of_a_custom_loss_is_not_a_lost_worker(client, error_type):
    client_pid = os.getpid()

    class FailingLoss:
        def loss(self, y, raw):
            return (raw - y) ** 2

        def gradients(self, y, raw):
            if os.getpid() != client_pid:
                raise error_type("raised by the loss")
            return 2 * (raw - y), np.full_like(raw, 2)

    X, y = make_mixed_frame(200)
    with pytest.raises(error_type, match="raised by the loss"):
        GradientBoostingRegressor(n_estimators=2, loss=FailingLoss()).fit(partition_frame(X), y)


def test_lost_trees_and_chains_are_recomputed(client, worker_pids, monkeypatch):
    X, y = make_mixed_frame(800)
    submit_value = task_runner.submit_value

    def submit_and_kill_holder(client, value):
        future = submit_value(client, value)
        if hasattr(value, "bins"):  # the training data
            wait(future)
            (address,) = client.who_has([future])[future.key]
            kill_worker(client, client.run(os.getpid, workers=[address]))
        return future

    monkeypatch.setattr(task_runner, "submit_value", submit_and_kill_holder)
    for estimator in [RandomForestRegressor, BARTRegressor]:
        model = make_estimator(estimator).fit(partition_frame(X), y)
        assert_same_model(model, make_estimator(estimator).fit(X, y))


def test_partition_recomputed_in_another_order_restarts_the_fit(client, worker_pids, monkeypatch):
    frame = pd.DataFrame({"x": np.arange(600.0), "y": np.arange(600.0)})
    table = dd.from_pandas(frame, 6).map_partitions(lambda rows: rows.sample(frac=1), meta=frame)
    check_memory = task_runner._check_worker_memory
    attempts = []

    def kill_holder_once(*args):
        if not attempts:
            holders = client.who_has()
            key = next(key for key in holders if "verify_partition" in str(key) and holders[key])
            kill_worker(client, worker_pids, holders[key][0])
        attempts.append(args)
        check_memory(*args)

    monkeypatch.setattr(task_runner, "_check_worker_memory", kill_holder_once)
    forest = RandomForestRegressor(n_estimators=10, oob_score=True).fit(table[["x"]], table["y"])
    assert len(attempts) == 2
    assert forest.oob_score_ > 0.99


def test_kill_at_a_random_time_gives_the_local_model(client, worker_pids):
    X, y = make_mixed_frame(N_ROWS)
    rng = np.random.default_rng(0)
    for estimator in [GradientBoostingRegressor, RandomForestRegressor, BARTRegressor]:
        model = make_estimator(estimator, n_estimators=6, max_depth=4)
        expected = make_estimator(estimator, n_estimators=6, max_depth=4).fit(X, y)
        client.wait_for_workers(2)
        timer = threading.Timer(rng.uniform(0, 1), kill_worker, (client, client.run(os.getpid)))
        timer.start()
        try:
            model.fit(partition_frame(X), y)
        except WorkerLostError as error:
            assert estimator is GradientBoostingRegressor
            model = (error.model or model).fit(partition_frame(X), y)
        finally:
            timer.join()
        assert_array_equal(model.predict(X), expected.predict(X))
