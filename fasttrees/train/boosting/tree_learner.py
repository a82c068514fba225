"""Growing the trees of each boosting round, and converting them to the model's arrays."""

from typing import NamedTuple

import numpy as np

from fasttrees.data.binning.binned_matrix import BinnedMatrix
from fasttrees.kernels.boosting.default_direction import set_default_directions, set_node_weights
from fasttrees.kernels.boosting.gradients import VALIDATION
from fasttrees.kernels.boosting.leaf_quantiles import fit_leaf_quantiles
from fasttrees.kernels.boosting.leaf_values import finalize_node_values, refit_node_values
from fasttrees.kernels.boosting.nodes import NODE_DTYPE, GrowerParams
from fasttrees.kernels.boosting.row_sampling import (
    EQUAL_PROBABILITIES,
    estimate_gradient_variance,
    fit_sampling_coefficients,
)
from fasttrees.kernels.boosting.splitting import SPLIT_DTYPE
from fasttrees.kernels.runtime import SINGLE_THREAD, ThreadContext
from fasttrees.model.tree_arrays import TreeArrays
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.shard import (
    Shard,
    ShardData,
    ShardInterface,
    arrange_bins_by_row,
    choose_words_per_block,
)
from fasttrees.train.boosting.thread_fallback import ThreadFallbackPolicy
from fasttrees.train.tree_conversion import build_tree_arrays, decode_splits
from fasttrees.utils.parallel import CancellationToken, MapFunction
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray

HISTOGRAM_POOL_BYTES = 2**29  # parent histograms that are kept for the subtraction trick
# Up to these sizes, a node is too little work to divide between threads.
MAX_TREE_PARALLEL_ROWS = 100_000
MAX_TREE_PARALLEL_ENTRIES = 2**23


class PackedTree(NamedTuple):
    """A finished tree. Bytes are much faster to copy and concatenate than structured arrays."""

    nodes: bytes  # NODE_DTYPE records
    splits: bytes  # SPLIT_DTYPE records


def should_parallelize_by_tree(bins: BinnedMatrix) -> bool:
    """Return whether threads should grow separate trees instead of sharing each node."""
    return bins.shape[1] <= MAX_TREE_PARALLEL_ROWS and bins.size <= MAX_TREE_PARALLEL_ENTRIES


def _count_leaves(nodes: RecordArray) -> int:
    return (len(nodes) + 1) // 2


class TreeLearner:
    """Grows and stores the trees of a fit. Each raw score has its own `GrowerParams`.

    Each shard holds the row partition and histogram buffers needed to grow one tree, so there is
    one shard for each tree that is grown concurrently.
    """

    def __init__(
        self,
        threads: ThreadContext,
        data: ShardData,
        grower_params: list[GrowerParams],
        loss: Loss,
    ) -> None:
        self._data = data
        self._grower_params = grower_params
        self._loss = loss
        has_validation_rows = data.scores.subset_masks[VALIDATION].any()
        self._has_out_of_bag_rows = data.row_sampling.fraction < 1 or has_validation_rows
        self._shrinks_categorical_gains = data.constraints.design_effects.any()
        self._no_missing_flags = np.zeros(data.bins.shape[0], np.uint8)
        self._idle_shards = self._create_shards(threads)
        self.n_shards = len(self._idle_shards)
        self._threads = self._idle_shards[0].threads
        self._trees: list[PackedTree] = []
        self._cancellation = CancellationToken()
        self._thread_policy = ThreadFallbackPolicy(self._threads, data.bins.size)

    def _create_shards(self, threads: ThreadContext) -> list[ShardInterface]:
        data = self._data
        n_shards = 1
        if should_parallelize_by_tree(data.bins):
            n_shards = min(threads.n_threads, len(self._grower_params))
        if n_shards > 1:
            # Idle OpenMP workers spin, so they must not wake while other threads grow trees.
            threads = SINGLE_THREAD
        row_major = arrange_bins_by_row(threads, data)
        max_leaves = self._grower_params[0].max_leaves
        words_per_block = choose_words_per_block(data, threads.n_threads)
        pool_bytes = HISTOGRAM_POOL_BYTES // n_shards
        return [
            Shard(threads, data, row_major, max_leaves, words_per_block, pool_bytes)
            for _ in range(n_shards)
        ]

    def compute_gradients(self) -> Float64Array:
        """Update the gradients and hessians, and return the loss sums of each block of rows."""
        self._loss.compute_gradients(self._threads, self._data.scores, self._data.y)
        return self._data.scores.losses

    def get_raw_scores(self, rows: Int64Array) -> Float64Array:
        """Return the raw scores of `rows`, with shape (n_scores, len(rows))."""
        return self._data.scores.raw[:, rows]

    def _update_node_sums(
        self, shard: ShardInterface, nodes: RecordArray, params: GrowerParams, use_all_rows: bool
    ) -> None:
        """Set the node weights and, if `use_all_rows`, refit the values on all training rows."""
        if use_all_rows:
            refit_node_values(nodes, shard.sum_leaves(_count_leaves(nodes)), params)
        if len(self._data.scores.weights):
            set_node_weights(nodes, shard.sum_leaf_weights(len(nodes), use_all_rows))

    def _grow_tree(
        self, shard: ShardInterface, score_index: int, row_seed: int, tree_seed: int
    ) -> PackedTree:
        """Grow the next tree of one raw score, and add its leaf values to that score."""
        data = self._data
        params = self._grower_params[score_index]
        quantile = self._loss.scalings[score_index].quantile
        by_gradient = data.row_sampling.by_gradient

        grad_hess, mask, n_rows, step = shard.get_gradient_probes(score_index)
        coefficients = EQUAL_PROBABILITIES
        if by_gradient:
            fraction = data.row_sampling.fraction
            coefficients = fit_sampling_coefficients(grad_hess, mask, fraction, n_rows, step)
        if self._shrinks_categorical_gains:
            variance = estimate_gradient_variance(grad_hess, mask, coefficients, n_rows, step)
            params = params._replace(gradient_variance=variance)
        shard.sample_rows(score_index, row_seed, coefficients if by_gradient else None)
        nodes, splits = shard.grow_tree(params, tree_seed, self._cancellation)

        use_all_rows = by_gradient or quantile is not None
        if use_all_rows or len(data.scores.weights):
            self._update_node_sums(shard, nodes, params, use_all_rows)
            # Where no in-bag row was missing, missing values follow the heavier child. That can
            # move out-of-bag rows, which changes the sums.
            has_missing = shard.has_missing if self._has_out_of_bag_rows else self._no_missing_flags
            if set_default_directions(nodes, splits, has_missing):
                shard.replay_splits(nodes, splits)
                self._update_node_sums(shard, nodes, params, use_all_rows)
        if quantile is not None:
            residuals, leaf_sizes = shard.list_residuals(_count_leaves(nodes))
            fit_leaf_quantiles(shard.threads, nodes, quantile, leaf_sizes.cumsum(), residuals)

        leaf_values = np.empty(_count_leaves(nodes))
        columns = data.bin_mapper.columns
        signs = data.constraints.monotonic_signs
        finalize_node_values(nodes, splits, columns, signs, params, use_all_rows, leaf_values)
        shard.add_leaf_values(leaf_values)
        return PackedTree(nodes.tobytes(), splits.tobytes())

    def add_round(self, row_seed: int, tree_seeds: list[int], parallel_map: MapFunction) -> None:
        """Grow one tree for each raw score. `row_seed` seeds the row sampling of all of them."""

        def grow_on_idle_shard(score_index: int) -> PackedTree:
            shard = self._idle_shards.pop()
            tree = self._grow_tree(shard, score_index, row_seed, tree_seeds[score_index])
            self._idle_shards.append(shard)
            return tree

        with self._cancellation.cancel_on_error(), self._thread_policy.time_round() as threads:
            self._threads = threads
            self._idle_shards[0].threads = threads  # with several shards, all are single-threaded
            self._trees += parallel_map(grow_on_idle_shard, range(len(tree_seeds)))

    def build_tree_arrays(
        self, rounds: range, first_round: int, column_inputs: Int64Array, weight_scale: float | None
    ) -> TreeArrays:
        """Convert `rounds` to the units of the user's targets and weights.

        The model numbers this learner's round 0 as `first_round`. `column_inputs` holds the model
        input of each binned column.
        """
        outputs = self._loss.outputs
        trees = self._trees[len(outputs) * rounds.start : len(outputs) * rounds.stop]
        nodes = np.frombuffer(b"".join(tree.nodes for tree in trees), NODE_DTYPE)
        splits = np.frombuffer(b"".join(tree.splits for tree in trees), SPLIT_DTYPE)
        sizes = [len(tree.nodes) // NODE_DTYPE.itemsize for tree in trees]
        gain_scales = [
            scaling.score_scale**2 * scaling.hessian_scale * (weight_scale or 1)
            for scaling in self._loss.scalings
        ]
        node_splits = decode_splits(
            self._data.bin_mapper,
            left=nodes["left"],
            column=nodes["column"],
            bin_threshold=splits["bin_threshold"],
            missing_left=splits["missing_left"],
            left_bitset=splits["category_bitset"],
            column_to_feature=column_inputs,
        )
        is_split = nodes["left"] > 0
        return build_tree_arrays(
            node_splits,
            size=sizes,
            output=np.tile(outputs, len(rounds)),
            group=first_round + np.repeat(rounds, len(outputs)),
            value=nodes["value"],
            count=nodes["count"],
            weight=nodes["count"] if weight_scale is None else nodes["weight"] * weight_scale,
            gain=is_split * nodes["gain"] * np.repeat(gain_scales * len(rounds), sizes),
        )
