"""Batched method calls to all shard actors of one boosting fit."""

import contextlib
from concurrent.futures import CancelledError
from typing import Any, cast

import numpy as np

from fasttrees.data.binning.binned_matrix import LazyBinnedMatrix
from fasttrees.distributed.client import (
    DaskFuture,
    get_client,
    get_worker_threads,
    split_by_threads,
    submit_value,
    use_direct_connections,
)
from fasttrees.distributed.shard_actor import CallBatch, CallFailure, ShardActor, ShardConfig
from fasttrees.exceptions import WorkerLostError
from fasttrees.kernels.boosting.gradients import LOSS_BLOCK_ROWS
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.common.memory import ROWS_PER_WORD
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.shard import ShardData, choose_words_per_block
from fasttrees.utils.optional_imports import import_optional

# Interval between checks that no worker was lost, while waiting for a result.
POLL_TIMEOUT_SECONDS = 0.5


def slice_shard_data(data: ShardData, start: int, stop: int) -> ShardData:
    """Return the rows `start:stop`, without bins and grad_hess. `start` is a block boundary."""
    scores = data.scores._replace(
        raw=data.scores.raw[:, start:stop],
        grad_hess=data.scores.grad_hess[:, :0],
        weights=data.scores.weights[start:stop],
        subset_masks=data.scores.subset_masks[:, start // ROWS_PER_WORD : stop // ROWS_PER_WORD],
        losses=data.scores.losses[start // LOSS_BLOCK_ROWS : -(-stop // LOSS_BLOCK_ROWS)],
    )
    no_bins = np.zeros((0, 0), np.uint8)
    return data._replace(bins=no_bins, scores=scores, y=data.y[..., start:stop], first_row=start)


class ActorGroup:
    """One ShardActor per worker. Every actor receives the same calls.

    Calls without a result are queued, and sent in one round trip with the next `call_all`.
    """

    def __init__(
        self, data: ShardData, loss: Loss, grower_params: GrowerParams, n_jobs: int | None
    ) -> None:
        self._client = get_client()
        self._batch = CallBatch(sequence_number=0, calls=[])
        worker_threads = get_worker_threads(self._client)
        # Floating-point sums are computed per block, so shards must start on the block boundaries
        # of a local fit to give the same model.
        words_per_block = None
        rows_per_block = LOSS_BLOCK_ROWS
        if data.row_sampling.by_gradient:
            words_per_block = choose_words_per_block(data, 1)
            rows_per_block = words_per_block * ROWS_PER_WORD
        ranges = split_by_threads(data.bins.shape[1], list(worker_threads.values()), rows_per_block)
        self._addresses: set[str] = set()
        self._actor_futures: list[DaskFuture] = []  # Dask deletes an actor with its last future
        for (address, n_threads), (start, stop) in zip(worker_threads.items(), ranges, strict=True):
            if start == stop:
                continue
            config = ShardConfig(
                data=slice_shard_data(data, start, stop),
                loss=loss.select_rows(slice(start, stop)),
                grower_params=grower_params,
                words_per_block=words_per_block,
                n_worker_threads=n_threads,
                n_jobs=n_jobs,
            )
            bins_future = self._client.compute(cast(LazyBinnedMatrix, data.bins)[:, start:stop])
            config_future = submit_value(self._client, config)
            actor_future = self._client.submit(
                ShardActor, bins_future, config_future, actor=True, workers=[address], pure=False
            )
            self._addresses.add(address)
            self._actor_futures.append(actor_future)
        try:
            self._actors = [self._wait_for_result(future) for future in self._actor_futures]
        except Exception as error:
            # The scheduler reports these errors, so it already knows of a lost worker.
            is_killed = isinstance(error, import_optional("distributed").KilledWorker)
            if is_killed or self._find_lost_workers():
                raise WorkerLostError from error
            raise

    def _find_lost_workers(self) -> set[str]:
        return self._addresses - set(self._client.nthreads())

    def _wait_for_result(self, future: DaskFuture) -> Any:
        """Poll `future`, because Dask waits indefinitely for an actor on a lost worker."""
        while True:
            with contextlib.suppress(TimeoutError):
                return future.result(POLL_TIMEOUT_SECONDS)
            if lost_workers := sorted(self._find_lost_workers()):
                raise ConnectionError(f"Workers {lost_workers} left the cluster.")
            for actor_future in self._actor_futures:
                if actor_future.status == "error":  # also if a worker restarted at its address
                    actor_future.result()

    def enqueue_call(self, method_name: str, *args: object) -> None:
        """Queue a call of a ShardActor method, whose result is discarded."""
        self._batch.calls.append((method_name, args))

    def call_all(self, method_name: str, *args: object) -> list[Any]:
        """Send the queued calls and this one. Return each shard's result, in row order."""
        self.enqueue_call(method_name, *args)
        batch = self._batch
        self._batch = CallBatch(sequence_number=batch.sequence_number + 1, calls=[])
        try:
            with use_direct_connections(self._client):
                futures = [actor.run_batch(batch) for actor in self._actors]
                results = [self._wait_for_result(future) for future in futures]
        except (OSError, RuntimeError, CancelledError) as error:
            # A connection can fail before the scheduler has removed the worker.
            raise WorkerLostError from error
        for result in results:
            if isinstance(result, CallFailure):
                raise result.error
        return results
