"""The Dask actor that holds one worker's shard of a boosting fit."""

import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttrees.distributed.client import resolve_worker_threads
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.boosting.gradients import ScoreBuffers
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.boosting.row_sampling import GRAD_HESS_LANES
from fasttrees.kernels.boosting.shard_histograms import (
    build_shard_histogram,
    compute_shard_node_stats,
)
from fasttrees.kernels.common.memory import allocate_aligned_zeros, copy_aligned
from fasttrees.kernels.runtime import acquire_threads
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.shard import (
    FeatureConstraints,
    Shard,
    ShardData,
    arrange_bins_by_row,
    choose_words_per_block,
)
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, RecordArray, UInt8Array


@dataclass(frozen=True)
class CallBatch:
    """The method calls of one round trip. Dask pickles this object as a whole, not item by item."""

    sequence_number: int
    calls: list[tuple[str, tuple[Any, ...]]]  # method names and arguments


@dataclass(frozen=True)
class CallFailure:
    """An exception from a call. It is returned, to distinguish it from a communication failure."""

    error: Exception


@dataclass(frozen=True)
class ShardConfig:
    """Everything but the bins that a worker needs to create its shard."""

    data: ShardData  # without bins and grad_hess
    loss: Loss
    grower_params: GrowerParams
    words_per_block: int | None  # None lets the worker choose
    n_worker_threads: int
    n_jobs: int | None


def _copy_if_array(value: Any) -> Any:
    """Copy a deserialized array, because kernels need writable, aligned memory."""
    return copy_aligned(value) if isinstance(value, np.ndarray) else value


class ShardActor(Shard):
    """A Shard on a Dask worker. The client calls its methods through `run_batch`."""

    def __init__(self, bins: UInt8Array, config: ShardConfig) -> None:
        self._loss = config.loss
        self._grower_params = config.grower_params
        data = config.data
        grad_hess = allocate_aligned_zeros((len(data.scores.raw), 2 * bins.shape[1]), np.float32)
        data = data._replace(
            bins=_copy_if_array(bins),
            bin_mapper=BinMapper(*map(_copy_if_array, data.bin_mapper)),
            constraints=FeatureConstraints(*map(_copy_if_array, data.constraints)),
            scores=ScoreBuffers(*map(_copy_if_array, data.scores))._replace(grad_hess=grad_hess),
            y=_copy_if_array(data.y),
        )
        # Each leaf may be split once speculatively, which doubles the leaf count.
        leaf_capacity = 2 * config.grower_params.max_leaves
        pool_bytes = 0  # the client keeps the histograms
        n_threads = resolve_worker_threads(config.n_worker_threads, config.n_jobs)
        with acquire_threads(n_threads) as threads:
            row_major = arrange_bins_by_row(threads, data)
            words_per_block = config.words_per_block
            if words_per_block is None:
                words_per_block = choose_words_per_block(data, threads.n_threads)
            super().__init__(threads, data, row_major, leaf_capacity, words_per_block, pool_bytes)
        self._n_threads = threads.n_threads
        self._n_batches = 0

    def run_batch(self, batch: CallBatch) -> Any:
        """Run the calls of `batch` in order, and return the last result or a `CallFailure`."""
        if batch.sequence_number != self._n_batches:
            raise ConnectionError(
                f"Expected call batch {self._n_batches}, got {batch.sequence_number}: the worker "
                "was restarted and has lost its raw predictions."
            )
        self._n_batches += 1
        try:
            with acquire_threads(self._n_threads) as self.threads:
                results = [
                    getattr(self, method_name)(*map(_copy_if_array, args))
                    for method_name, args in batch.calls
                ]
        except Exception as error:
            error.add_note(f"On a Dask worker:\n{traceback.format_exc()}")
            return CallFailure(error)
        return results[-1]

    def get_missing_flags(self) -> UInt8Array:
        return self.has_missing

    def _select_local_rows(self, rows: Int64Array) -> Int64Array:
        """Return the local indices of those global `rows` that are in this shard."""
        local_rows = rows - self.data.first_row
        return local_rows[(local_rows >= 0) & (local_rows < self.data.bins.shape[1])]

    def compute_gradients(self, probe_rows: Int64Array) -> tuple[Float64Array, Float32Array]:
        """Update grad_hess, and return the loss of each block and a sample of grad_hess.

        The sample has one vector of GRAD_HESS_LANES values per score and local probe row.
        """
        scores = self.data.scores
        self._loss.compute_gradients(self.threads, scores, self.data.y)
        vectors = scores.grad_hess.reshape(len(scores.grad_hess), -1, GRAD_HESS_LANES)
        probe_indices = 2 * self._select_local_rows(probe_rows) // GRAD_HESS_LANES
        return scores.losses.copy(), vectors[:, probe_indices]

    def get_raw_scores(self, rows: Int64Array) -> Float64Array:
        return self.data.scores.raw[:, self._select_local_rows(rows)]

    def compute_node_stats(self, nodes: RecordArray) -> tuple[float, float, float]:
        """Return the maximum absolute gradient and hessian, and the row count, of `nodes[0]`."""
        self.grower.tree.nodes[:1] = nodes
        return compute_shard_node_stats(self.threads, self.grower, self.sampled_grad_hess)

    def build_histograms(
        self, nodes: RecordArray, splits: RecordArray, new_leaves: Int64Array
    ) -> Int64Array:
        """Return one histogram per node.

        If `new_leaves[i]` is NONE, it is that of `nodes[i]`. Otherwise `splits[i]` is applied, and
        it is that of the smaller child, whose leaf index becomes `new_leaves[i]`.
        """
        tree = self.grower.tree
        pool = self.grower.workspace.histogram_pool
        histograms = np.empty((len(nodes), *pool.shape[1:]), np.int64)
        for index, new_leaf in enumerate(new_leaves.tolist()):
            tree.nodes[0] = nodes[index]
            tree.splits[0] = splits[index]
            build_shard_histogram(
                self.threads, self.grower, self._grower_params, self.sampled_grad_hess, new_leaf
            )
            histograms[index] = pool[0]
        return histograms
