"""The row operations of boosting. A distributed fit has one shard on each worker."""

import functools
import math
from typing import NamedTuple, Protocol

import numpy as np

from fasttrees.data.binning.binned_matrix import (
    BinnedMatrix,
    SparseBinnedMatrix,
    find_columns_with_missing,
    to_dense_bins,
)
from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.binning.row_major import (
    RowMajorBins,
    build_row_major_bins,
    build_row_major_from_csr,
)
from fasttrees.kernels.binning.sparse import EMPTY_COMPRESSED_BINS, ColumnMajorBins
from fasttrees.kernels.boosting.default_direction import repartition_rows, sum_leaf_weights
from fasttrees.kernels.boosting.gradients import LOSS_BLOCK_ROWS, TRAINING, ScoreBuffers
from fasttrees.kernels.boosting.grower import GrowerState, grow_leaf_wise
from fasttrees.kernels.boosting.histogram import COUNT
from fasttrees.kernels.boosting.leaf_quantiles import gather_leaf_residuals
from fasttrees.kernels.boosting.leaf_values import (
    add_leaf_values,
    allocate_leaf_sums,
    sum_leaf_gradients,
)
from fasttrees.kernels.boosting.nodes import GrowerParams, allocate_tree
from fasttrees.kernels.boosting.partition import MAX_BLOCK_WORDS, allocate_partition
from fasttrees.kernels.boosting.row_sampling import (
    SamplingCoefficients,
    sample_rows_by_gradient,
    sample_rows_uniformly,
    select_probe_rows,
)
from fasttrees.kernels.boosting.split_node import allocate_grower_workspace
from fasttrees.kernels.common.memory import ROWS_PER_WORD, allocate_aligned_zeros, round_up
from fasttrees.kernels.runtime import ThreadContext
from fasttrees.utils.parallel import CancellationToken
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, RecordArray, UInt8Array

BLOCKS_PER_WORKER = 8
MIN_BLOCK_WORDS = 256


class FeatureConstraints(NamedTuple):
    """The per-column inputs of the split search."""

    monotonic_signs: Int64Array  # (n_columns,) -1, 0 or 1
    interaction_groups: UInt8Array  # (n_groups, n_features) membership flags
    design_effects: Float64Array  # (n_columns,) variance inflation from dependent rows
    gain_noise: Float64Array  # random factors that multiply the gains of candidate splits


class RowSamplingParams(NamedTuple):
    """How the in-bag rows, which choose a tree's splits, are sampled from the training rows."""

    fraction: float = 1.0
    by_gradient: bool = False


class ShardData(NamedTuple):
    """The inputs that all trees of a fit share, for all rows or for a contiguous range of them."""

    bins: BinnedMatrix
    bin_mapper: BinMapper
    constraints: FeatureConstraints
    row_sampling: RowSamplingParams
    scores: ScoreBuffers
    y: Array
    first_row: int = 0  # the global index of the first row


class GradientProbes(NamedTuple):
    """Groups of RANDOM_LANES rows of `grad_hess`, which start at `range(0, n_rows, step)`."""

    grad_hess: Float32Array
    training_mask: Int64Array
    n_rows: int
    step: int


def choose_words_per_block(data: ShardData, n_workers: int) -> int:
    """Return the size of a row block, in 64-row words.

    Few blocks cost less to visit, and many balance the load better. Gradient-based sampling refits
    leaves from float sums by block, so its block size must not depend on `n_workers`.
    """
    n_words = data.scores.subset_masks.shape[1]
    if data.row_sampling.by_gradient:
        n_workers = 2
    blocks_per_worker = math.ceil(n_words / (n_workers * MAX_BLOCK_WORDS))
    if n_workers > 1:
        n_balanced = min(BLOCKS_PER_WORKER, n_words // (n_workers * MIN_BLOCK_WORDS))
        blocks_per_worker = max(blocks_per_worker, n_balanced)
    words_per_block = math.ceil(n_words / (n_workers * blocks_per_worker))
    if data.row_sampling.by_gradient:
        return round_up(words_per_block, LOSS_BLOCK_ROWS // ROWS_PER_WORD)
    return words_per_block


def arrange_bins_by_row(threads: ThreadContext, data: ShardData) -> RowMajorBins:
    """Return the row-major copy of the bins, from which histograms are built."""
    if isinstance(data.bins, SparseBinnedMatrix):
        return build_row_major_from_csr(data.bins.csr_entries, data.bin_mapper.columns)
    return build_row_major_bins(threads, to_dense_bins(data.bins), data.bin_mapper.columns)


def _arrange_bins_by_column(bins: BinnedMatrix) -> ColumnMajorBins:
    if isinstance(bins, SparseBinnedMatrix):
        dense_buffer = allocate_aligned_zeros((1, bins.shape[1]), np.uint8)
        return ColumnMajorBins(dense_buffer, bins.csc_entries, bins.zero_bins)
    return ColumnMajorBins(to_dense_bins(bins), EMPTY_COMPRESSED_BINS, EMPTY_COMPRESSED_BINS.codes)


class ShardInterface(Protocol):
    """The operations on all rows that growing a tree needs.

    `sample_rows` starts a tree for one raw score. The methods after it refer to that tree.
    """

    threads: ThreadContext

    @property
    def has_missing(self) -> UInt8Array:
        """A flag for each column: whether any row has a missing value in it."""

    def get_gradient_probes(self, score_index: int) -> GradientProbes:
        """Return the current gradients of evenly spaced rows, the same for any sharding."""

    def sample_rows(
        self, score_index: int, seed: int, coefficients: SamplingCoefficients | None
    ) -> None:
        """Select the in-bag rows: by gradient, or uniformly if `coefficients` is None."""

    def grow_tree(
        self, params: GrowerParams, seed: int, cancellation: CancellationToken
    ) -> tuple[RecordArray, RecordArray]:
        """Choose splits on the in-bag rows and partition all rows. Return (nodes, splits)."""

    def replay_splits(self, nodes: RecordArray, splits: RecordArray) -> None:
        """Partition all rows again, after `splits` changed."""

    def sum_leaves(self, n_leaves: int) -> Float64Array:
        """Return the training rows' sums of gradients, hessians and counts by block and leaf."""

    def sum_leaf_weights(self, n_nodes: int, use_all_rows: bool) -> Int64Array:
        """Return partial fixed-point weight sums by node, of all training or the in-bag rows."""

    def list_residuals(self, n_leaves: int) -> tuple[Float64Array, Int64Array]:
        """Return (residual, weight) pairs ordered by leaf, and the leaf sizes.

        `sum_leaves` must be called first.
        """

    def add_leaf_values(self, values: Float64Array) -> None:
        """Add the value of each row's leaf to its raw score."""


class Shard:
    """Implements `ShardInterface` for rows in this process. It grows one tree at a time."""

    def __init__(
        self,
        threads: ThreadContext,
        data: ShardData,
        row_major: RowMajorBins,
        max_leaves: int,
        words_per_block: int,
        pool_bytes: int,
    ) -> None:
        self.threads = threads
        self.data = data
        n_threads = threads.n_threads
        training_mask = data.scores.subset_masks[TRAINING]
        partition = allocate_partition(training_mask.copy(), words_per_block, max_leaves, n_threads)
        # A view of the same partition in which every training row is in the bag.
        self._full_partition = partition._replace(in_bag=training_mask)
        self._leaf_sums = allocate_leaf_sums(partition)
        n_reweighted = 2 * data.bins.shape[1] if data.row_sampling.by_gradient else 0
        self._reweighted_grad_hess = allocate_aligned_zeros(n_reweighted, np.float32)
        self._score_index = 0
        self.sampled_grad_hess = data.scores.grad_hess[0]
        workspace = allocate_grower_workspace(
            row_major,
            data.bin_mapper.columns,
            data.constraints.monotonic_signs,
            data.constraints.design_effects,
            data.constraints.gain_noise,
            max_leaves,
            n_threads,
            pool_bytes,
        )
        self.grower = GrowerState(
            column_major=_arrange_bins_by_column(data.bins),
            bin_mapper=data.bin_mapper,
            row_major=row_major,
            partition=partition,
            workspace=workspace,
            tree=allocate_tree(max_leaves),
            node_stats=allocate_aligned_zeros((n_threads, 8), np.float64),
            interaction_groups=data.constraints.interaction_groups,
        )

    @functools.cached_property
    def has_missing(self) -> UInt8Array:
        n_rows = int(np.bitwise_count(self.data.scores.subset_masks.view(np.uint64)).sum())
        return find_columns_with_missing(self.data.bins, n_rows)

    @functools.cached_property
    def _residual_buffer(self) -> Float64Array:
        return np.empty((self.data.bins.shape[1], 2))

    @functools.cached_property
    def _probe_rows(self) -> range:
        return select_probe_rows(self._full_partition.in_bag)

    def get_gradient_probes(self, score_index: int) -> GradientProbes:
        return GradientProbes(
            grad_hess=self.data.scores.grad_hess[score_index],
            training_mask=self._full_partition.in_bag,
            n_rows=self._probe_rows.stop,
            step=self._probe_rows.step,
        )

    def sample_rows(
        self, score_index: int, seed: int, coefficients: SamplingCoefficients | None
    ) -> None:
        self._score_index = score_index
        grad_hess = self.data.scores.grad_hess[score_index]
        self.sampled_grad_hess = grad_hess
        training_mask = self._full_partition.in_bag
        in_bag = self.grower.partition.in_bag
        first_row = self.data.first_row
        fraction = self.data.row_sampling.fraction
        if coefficients is not None:
            self.sampled_grad_hess = self._reweighted_grad_hess
            sample_rows_by_gradient(
                self.threads,
                grad_hess,
                training_mask,
                coefficients,
                seed,
                first_row,
                in_bag,
                self._reweighted_grad_hess,
            )
        elif fraction < 1:
            sample_rows_uniformly(self.threads, training_mask, fraction, seed, first_row, in_bag)

    def grow_tree(
        self, params: GrowerParams, seed: int, cancellation: CancellationToken
    ) -> tuple[RecordArray, RecordArray]:
        n_nodes = 0
        is_finished = False
        while not is_finished:  # the kernel returns periodically, so that Ctrl-C is handled
            cancellation.raise_if_cancelled()
            n_nodes, is_finished = grow_leaf_wise(
                self.threads, self.grower, params, self.sampled_grad_hess, seed, n_nodes
            )
        return self.grower.tree.nodes[:n_nodes], self.grower.tree.splits[:n_nodes]

    def replay_splits(self, nodes: RecordArray, splits: RecordArray) -> None:
        grower = self.grower
        grower.tree.nodes[: len(nodes)] = nodes
        grower.tree.splits[: len(nodes)] = splits
        bin_ranges = np.empty((self.threads.n_threads, 256), np.uint8)
        repartition_rows(
            self.threads,
            grower.tree,
            len(nodes),
            grower.column_major,
            grower.bin_mapper.columns,
            grower.partition,
            bin_ranges,
        )

    def sum_leaves(self, n_leaves: int) -> Float64Array:
        grad_hess = self.data.scores.grad_hess[self._score_index]
        sum_leaf_gradients(self.threads, n_leaves, self._full_partition, grad_hess, self._leaf_sums)
        return self._leaf_sums[:, :n_leaves].copy()

    def sum_leaf_weights(self, n_nodes: int, use_all_rows: bool) -> Int64Array:
        partition = self._full_partition if use_all_rows else self.grower.partition
        nodes = self.grower.tree.nodes[:n_nodes]
        sums = np.zeros((self.threads.n_threads, n_nodes, 2), np.int64)
        sum_leaf_weights(self.threads, nodes, partition, self.data.scores.weights, sums)
        return sums

    def list_residuals(self, n_leaves: int) -> tuple[Float64Array, Int64Array]:
        y = self.data.y
        gather_leaf_residuals(
            self.threads,
            n_leaves,
            self._full_partition,
            y if y.ndim == 1 else y[self._score_index],
            self.data.scores.raw[self._score_index],
            self.data.scores.weights,
            self._leaf_sums,
            self._residual_buffer,
        )
        leaf_sizes = self._leaf_sums[:, :n_leaves, COUNT].sum(axis=0).astype(np.int64)
        return self._residual_buffer[: leaf_sizes.sum()], leaf_sizes

    def add_leaf_values(self, values: Float64Array) -> None:
        raw = self.data.scores.raw[self._score_index]
        add_leaf_values(self.threads, values, self.grower.partition, raw)
