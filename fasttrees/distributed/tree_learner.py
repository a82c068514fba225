"""Data-parallel gradient boosting, with the rows sharded across Dask workers.

The ordinary grower kernel runs on the client, on a shard without rows. It requests each histogram
through a callback, which adds up the workers' integer histograms.
"""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from fasttrees.data.binning.bin_mapper import allocate_bins
from fasttrees.distributed.actor_group import ActorGroup, slice_shard_data
from fasttrees.kernels.boosting.gradients import TRAINING
from fasttrees.kernels.boosting.grower import ROW_COUNT, GrowerState
from fasttrees.kernels.boosting.nodes import NONE, GrowerParams
from fasttrees.kernels.boosting.row_sampling import (
    SamplingCoefficients,
    select_probe_rows,
)
from fasttrees.kernels.boosting.split_node import REQUEST_HISTOGRAM, REQUEST_NODE_STATS
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, pack_row_mask
from fasttrees.kernels.common.random import RANDOM_LANES
from fasttrees.kernels.runtime import SINGLE_THREAD, ThreadContext
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.shard import (
    GradientProbes,
    Shard,
    ShardData,
    ShardInterface,
    arrange_bins_by_row,
)
from fasttrees.train.boosting.tree_learner import HISTOGRAM_POOL_BYTES, TreeLearner
from fasttrees.utils.parallel import CancellationToken
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray, UInt8Array

# Memory limit for histograms that were fetched speculatively and are not yet used.
MAX_PREFETCH_BYTES = 2**26
# Arguments: the request type and the node index.
_HistogramCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class _HistogramProvider:
    """Serves the grower's requests during one tree.

    A round trip takes milliseconds, so each one also splits, speculatively, the leaves with the
    highest gains. The workers' leaf indices therefore differ from the client's until the finished
    tree is replayed.
    """

    def __init__(self, actors: ActorGroup, grower: GrowerState) -> None:
        self._actors = actors
        self._grower = grower
        self._worker_leaf_indices = {0: 0}  # by node index
        self._n_worker_leaves = 1
        # By parent node index: the worker leaf index and the histogram of the smaller child.
        self._prefetched: dict[int, tuple[int, Int64Array]] = {}
        self.error: BaseException | None = None

    def _make_worker_nodes(self, node_indices: list[int]) -> RecordArray:
        """Return copies of the nodes, with the workers' leaf indices."""
        nodes = self._grower.tree.nodes[node_indices]
        nodes["leaf"] = [self._worker_leaf_indices[index] for index in node_indices]
        return nodes

    def _fetch_histograms(self, node_indices: list[int], new_leaves: Sequence[int]) -> Int64Array:
        nodes = self._make_worker_nodes(node_indices)
        splits = self._grower.tree.splits[node_indices]
        by_shard = self._actors.call_all("build_histograms", nodes, splits, np.array(new_leaves))
        return functools.reduce(np.add, by_shard)

    def _prefetch_child_histograms(self, parent: int) -> None:
        """Split `parent` on the workers, and also the leaves that are likely to be split next."""
        node_buffer = self._grower.tree.nodes
        nodes = node_buffer[: node_buffer["left"][parent] + 2]
        gains = np.where(nodes["left"] == 0, nodes["gain"], 0)
        n_remaining_splits = (len(node_buffer) - len(nodes)) // 2
        n_candidates = min(n_remaining_splits, np.count_nonzero(gains))
        best_leaves = np.argsort(-gains, kind="stable")[:n_candidates].tolist()
        candidates = [index for index in best_leaves if index not in self._prefetched]
        histogram_bytes = self._grower.workspace.histogram_pool[0].nbytes
        capacity = max(MAX_PREFETCH_BYTES // histogram_bytes - len(self._prefetched), 0)
        node_indices = [parent, *candidates[:capacity]]
        new_leaves = range(self._n_worker_leaves, self._n_worker_leaves + len(node_indices))
        self._n_worker_leaves = new_leaves.stop
        histograms = self._fetch_histograms(node_indices, new_leaves)
        for index, new_leaf, histogram in zip(node_indices, new_leaves, histograms, strict=True):
            self._prefetched[index] = (new_leaf, histogram)

    def _provide_node_stats(self, node_index: int) -> None:
        nodes = self._make_worker_nodes([node_index])
        by_shard = np.array(self._actors.call_all("compute_node_stats", nodes))
        node_stats = self._grower.node_stats[0]
        node_stats[:ROW_COUNT] = by_shard[:, :ROW_COUNT].max(axis=0)  # gradient and hessian
        node_stats[ROW_COUNT] = by_shard[:, ROW_COUNT].sum()

    def _provide_histogram(self, node_index: int) -> None:
        slot = self._grower.tree.nodes["slot"][node_index]
        histogram = self._fetch_histograms([node_index], [NONE])[0]
        self._grower.workspace.histogram_pool[slot] = histogram

    def _provide_child_histogram(self, smaller_child: int) -> None:
        nodes = self._grower.tree.nodes
        parent = int(nodes["parent"][smaller_child])
        if parent not in self._prefetched:
            self._prefetch_child_histograms(parent)
        new_leaf, histogram = self._prefetched.pop(parent)
        larger_child = 2 * int(nodes["left"][parent]) + 1 - smaller_child
        self._worker_leaf_indices[larger_child] = self._worker_leaf_indices[parent]
        self._worker_leaf_indices[smaller_child] = new_leaf
        slot = nodes["slot"][smaller_child]
        if slot != NONE:
            self._grower.workspace.histogram_pool[slot] = histogram

    def handle_request(self, request: int, node_index: int) -> None:
        """Serve one request of the grower kernel.

        An exception cannot propagate through compiled code, so it is stored in `error`. From then
        on all histograms are zero, and the grower returns because it finds no split.
        """
        if self.error is None:
            try:
                if request == REQUEST_NODE_STATS:
                    self._provide_node_stats(node_index)
                elif request == REQUEST_HISTOGRAM:
                    self._provide_histogram(node_index)
                else:
                    self._provide_child_histogram(node_index)
            except BaseException as error:
                self.error = error
        if self.error is not None:
            self._grower.workspace.histogram_pool[:] = 0


def _create_empty_shard(data: ShardData, max_leaves: int) -> Shard:
    """Return a shard with the columns of `data` and one chunk of padding rows."""
    empty_data = slice_shard_data(data, 0, ROWS_PER_CHUNK)
    scores = empty_data.scores._replace(
        grad_hess=np.zeros((1, 2 * ROWS_PER_CHUNK), np.float32),
        subset_masks=np.zeros_like(empty_data.scores.subset_masks),
    )
    bins = allocate_bins(data.bins.shape[0], ROWS_PER_CHUNK)
    empty_data = empty_data._replace(bins=bins, scores=scores)
    row_major = arrange_bins_by_row(SINGLE_THREAD, empty_data)
    words_per_block = scores.subset_masks.shape[1]
    return Shard(
        SINGLE_THREAD, empty_data, row_major, max_leaves, words_per_block, HISTOGRAM_POOL_BYTES
    )


class DistributedShards:
    """Implements ShardInterface by calling every worker's shard and combining the results."""

    threads = SINGLE_THREAD

    def __init__(
        self, data: ShardData, loss: Loss, params: GrowerParams, n_jobs: int | None
    ) -> None:
        self._actors = ActorGroup(data, loss, params, n_jobs)
        self._client_shard = _create_empty_shard(data, params.max_leaves)
        # Each round fetches the gradients of some groups of RANDOM_LANES consecutive rows.
        training_mask = data.scores.subset_masks[TRAINING]
        probe_rows = select_probe_rows(training_mask)
        self._probe_rows = np.array(probe_rows, np.int64)
        mask_bytes = training_mask.view(np.uint8).reshape(-1, RANDOM_LANES // 8)
        probe_bytes = mask_bytes[self._probe_rows // RANDOM_LANES]
        is_training = np.unpackbits(probe_bytes, bitorder="little").view(np.bool_)
        self._probe_training_mask = pack_row_mask(is_training)

    def compute_gradients(self) -> Float64Array:
        """Update the workers' gradients, and return the losses of each block of rows."""
        by_shard = self._actors.call_all("compute_gradients", self._probe_rows)
        losses, probe_grad_hess = zip(*by_shard, strict=True)
        self._probe_grad_hess = np.concatenate(probe_grad_hess, axis=1)
        return np.concatenate(losses)

    def get_raw_scores(self, rows: Int64Array) -> Float64Array:
        return np.concatenate(self._actors.call_all("get_raw_scores", rows), axis=1)

    @functools.cached_property
    def has_missing(self) -> UInt8Array:
        return np.max(self._actors.call_all("get_missing_flags"), axis=0)

    def get_gradient_probes(self, score_index: int) -> GradientProbes:
        grad_hess = self._probe_grad_hess[score_index].ravel()
        n_rows = len(grad_hess) // 2
        return GradientProbes(grad_hess, self._probe_training_mask, n_rows, RANDOM_LANES)

    def sample_rows(
        self, score_index: int, seed: int, coefficients: SamplingCoefficients | None
    ) -> None:
        self._actors.enqueue_call("sample_rows", score_index, seed, coefficients)

    def grow_tree(
        self, params: GrowerParams, seed: int, cancellation: CancellationToken
    ) -> tuple[RecordArray, RecordArray]:
        shard = self._client_shard
        provider = _HistogramProvider(self._actors, shard.grower)
        callback = _HistogramCallback(provider.handle_request)  # must outlive shard.grow_tree
        callback_address = ctypes.cast(callback, ctypes.c_void_p).value or 0
        workspace = shard.grower.workspace._replace(histogram_callback=callback_address)
        shard.grower = shard.grower._replace(workspace=workspace)
        nodes, splits = shard.grow_tree(params, seed, cancellation)
        if provider.error is not None:
            raise provider.error
        self.replay_splits(nodes, splits)
        return nodes, splits

    def replay_splits(self, nodes: RecordArray, splits: RecordArray) -> None:
        self._actors.enqueue_call("replay_splits", nodes.copy(), splits.copy())

    def sum_leaves(self, n_leaves: int) -> Float64Array:
        return np.concatenate(self._actors.call_all("sum_leaves", n_leaves))

    def sum_leaf_weights(self, n_nodes: int, use_all_rows: bool) -> Int64Array:
        return np.concatenate(self._actors.call_all("sum_leaf_weights", n_nodes, use_all_rows))

    def list_residuals(self, n_leaves: int) -> tuple[Float64Array, Int64Array]:
        results = self._actors.call_all("list_residuals", n_leaves)
        by_shard = [np.split(residuals, np.cumsum(sizes)[:-1]) for residuals, sizes in results]
        by_leaf = [leaves[leaf] for leaf in range(n_leaves) for leaves in by_shard]
        leaf_sizes = np.sum([sizes for _, sizes in results], axis=0)
        return np.concatenate(by_leaf), leaf_sizes

    def add_leaf_values(self, values: Float64Array) -> None:
        self._actors.enqueue_call("add_leaf_values", values)


class DataParallelTreeLearner(TreeLearner):
    """A TreeLearner whose rows are on Dask workers. The client uses one thread."""

    def __init__(
        self,
        threads: ThreadContext,
        data: ShardData,
        grower_params: list[GrowerParams],
        loss: Loss,
        n_jobs: int | None,
    ) -> None:
        self._distributed_shards = DistributedShards(data, loss, grower_params[0], n_jobs)
        super().__init__(SINGLE_THREAD, data, grower_params, loss)

    def _create_shards(self, threads: ThreadContext) -> list[ShardInterface]:
        return [self._distributed_shards]

    def compute_gradients(self) -> Float64Array:
        return self._distributed_shards.compute_gradients()

    def get_raw_scores(self, rows: Int64Array) -> Float64Array:
        return self._distributed_shards.get_raw_scores(rows)
