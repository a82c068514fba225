"""Build the trees of a forest, each on its own sample of the rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.cart.bootstrap import SampleCounts, sample_rows, sample_weighted_rows
from fasttrees.model.tree_arrays import TreeArrays, concatenate_trees
from fasttrees.model.tree_structure import (
    build_decision_paths,
    collapse_splits,
    find_reachable_nodes,
)
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.cart.pruning import compute_pruning_path
from fasttrees.train.cart.tree_builder import BuildResult, TreeBuilder, TreeParams, TreeSample
from fasttrees.train.class_weights import compute_balanced_class_weights
from fasttrees.train.training_data import TrainingData, scale_weights
from fasttrees.utils.parallel import SHORT_WORKLOAD_THRESHOLD, map_in_threads
from fasttrees.utils.progress_bar import ProgressCallback
from fasttrees.utils.typing import Float64Array

MIN_ELEMENTS_PER_THREAD = 100_000  # elements of the binned matrix, times the number of trees
BYTES_PER_ROW = 200  # memory that one thread needs to build an unpruned tree
# Small trees are built in batches. The bounds apply to n_rows times the trees in a batch.
BATCHES_PER_THREAD = 4
MIN_BATCH_ROWS = 2**13
MAX_BATCH_ROWS = 2**17
# With weighted sampling, each row is out of bag in about one of this many trees, or more often.
# A period of 10 costs a seventh of the minority recall of class_weight="balanced".
MAX_OUT_OF_BAG_PERIOD = 25
ROOT_WEIGHT_TOLERANCE = 1e-10  # relative; it covers the order of summation


def _exclude_frequent_rows(weights: Float64Array, n_samples: int, tree_index: int) -> Float64Array:
    """Return one tree's sampling weights, which are 0 for some rows that are rarely out of bag.

    Otherwise a rare class of high weight is in every sample, and has no out-of-bag results. The
    trees exclude those rows in rotation, and the expected count of each row stays the same.
    """
    period = MAX_OUT_OF_BAG_PERIOD
    expected_counts = weights / weights.sum() * n_samples
    frequent_rows = np.flatnonzero(expected_counts > math.log(period))  # P(count = 0) < 1 / period
    expected_counts[frequent_rows] *= period / (period - 1)
    expected_counts[frequent_rows[tree_index % period :: period]] = 0
    return expected_counts


class RowSampler(NamedTuple):
    """Derives each tree's rows from the tree's index, so that they need not be stored."""

    seed: int
    n_rows: int
    n_samples: int
    with_replacement: bool
    # (n_rows,) proportional to each row's probability in a draw with replacement; None if uniform
    sampling_weights: Float64Array | None = None

    @property
    def scalar_fields(self) -> tuple[int, int, int, bool]:
        """The fields other than `sampling_weights`, in the order of the model file."""
        return self.seed, self.n_rows, self.n_samples, self.with_replacement

    @property
    def has_out_of_bag_rows(self) -> bool:
        return self.with_replacement or self.n_samples < self.n_rows

    def sample_rows(self, tree_index: int) -> TreeSample:
        """Return the row counts and the split seed of one tree."""
        seeds = np.random.SeedSequence([self.seed, tree_index]).generate_state(2, np.uint64)
        row_seed, split_seed = seeds.view(np.int64).tolist()
        counts = np.zeros(self.n_rows, np.uint32)
        if self.sampling_weights is None:
            sample_rows(row_seed, self.n_samples, self.with_replacement, counts)
        else:
            sampling_weights = _exclude_frequent_rows(
                self.sampling_weights, self.n_samples, tree_index
            )
            sample_weighted_rows(row_seed, self.n_samples, sampling_weights, counts)
        return TreeSample(counts, split_seed)

    def compute_draw_weights(self, weights: Float64Array | None) -> Float64Array | None:
        """Return the weight of one draw of each row, so that sampling applies no weight twice."""
        if self.sampling_weights is None:
            return weights
        return (1.0 if weights is None else weights) / self.sampling_weights


class ForestOptions(NamedTuple):
    """Steps that are applied to each tree before or after it is built."""

    ccp_alpha: float
    balance_classes: bool = False  # class_weight="balanced_subsample"
    hard_voting: bool = False
    return_leaf_weights: bool = False


class ForestResult(NamedTuple):
    """All trees of a forest, and the leaf weights of each new batch if they were requested."""

    trees: TreeArrays
    leaf_weights: list[sparse.csr_array]


def _compute_balanced_weights(
    y: Array, counts: SampleCounts, weights: Float64Array | None
) -> Float64Array:
    """Return row weights that give all classes the same total weight in one tree's sample."""
    if weights is None:
        weights = np.ones(len(y))
    balanced_weights = weights.copy()
    for labels in y.T:
        class_weights = compute_balanced_class_weights(labels, counts * weights)
        balanced_weights *= class_weights[labels]
    return balanced_weights


def matches_root_weights(
    trees: TreeArrays,
    sampler: RowSampler,
    options: ForestOptions,
    y: Array,
    weights: Float64Array | None,
) -> bool:
    """Return whether `weights` give each tree's sample the total weight that its root stores."""
    draw_weights = sampler.compute_draw_weights(weights)
    for tree_index, root_weight in enumerate(trees.weight[trees.compute_root_indices()]):
        counts = sampler.sample_rows(tree_index).counts
        tree_weights = draw_weights
        if options.balance_classes:
            tree_weights = _compute_balanced_weights(y, counts, draw_weights)
        scaled_weights, scale = scale_weights(np.ones(1) if tree_weights is None else tree_weights)
        entry_weights = (counts * scaled_weights).astype(np.float32)  # rounded as in the builder
        total_weight = entry_weights.sum(dtype=np.float64) * scale
        if not math.isclose(total_weight, root_weight, rel_tol=ROOT_WEIGHT_TOLERANCE):
            return False
    return True


def _prune_tree(result: BuildResult, outputs: OutputLayout, ccp_alpha: float) -> BuildResult:
    """Apply cost-complexity pruning to one tree, and merge the weights of the removed leaves."""
    tree = result.trees
    is_pruned = compute_pruning_path(tree, outputs).find_nodes_to_prune(ccp_alpha)
    pruned_tree = collapse_splits(tree, is_pruned, outputs.width)
    if result.leaf_weights is None:
        return BuildResult(pruned_tree, None)
    remaining_nodes, left = find_reachable_nodes(tree.left, is_pruned)
    descendants = build_decision_paths(tree.left, np.arange(len(tree.left))).T.tocsr()
    leaf_selector = sparse.diags_array((left < 0).astype(np.float64), format="csr")
    leaf_weights = leaf_selector @ descendants[remaining_nodes] @ result.leaf_weights
    return BuildResult(pruned_tree, leaf_weights)


def _choose_batch_size(n_rows: int, n_trees: int, n_threads: int, options: ForestOptions) -> int:
    """Return the number of trees per call of `TreeBuilder.build_trees`."""
    if options.balance_classes or options.ccp_alpha:  # these steps take one tree at a time
        return 1
    batch_rows = n_rows * n_trees // (BATCHES_PER_THREAD * n_threads)
    batch_rows = min(max(batch_rows, MIN_BATCH_ROWS), MAX_BATCH_ROWS)
    return max(1, batch_rows // n_rows)


def build_tree_batches(
    outputs: OutputLayout,
    params: TreeParams,
    sampler: RowSampler,
    options: ForestOptions,
    data: TrainingData,
    tree_indices: range,
    n_threads: int,
    update_progress: ProgressCallback,
) -> Iterator[BuildResult]:
    """Build the trees with `tree_indices`, and yield them in order, one batch at a time."""
    data = data._replace(weights=sampler.compute_draw_weights(data.weights))
    builder = TreeBuilder(data, outputs, params, n_threads)
    workload = len(tree_indices) * data.bins.size
    n_threads = max(1, min(n_threads, workload // MIN_ELEMENTS_PER_THREAD))
    batch_size = _choose_batch_size(len(data.y), len(tree_indices), n_threads, options)

    def build_batch(start: int) -> BuildResult:
        samples = [sampler.sample_rows(index) for index in tree_indices[start : start + batch_size]]
        weights = None
        if options.balance_classes:
            weights = _compute_balanced_weights(data.y, samples[0].counts, data.weights)
        result = builder.build_trees(
            samples, weights=weights, return_leaf_weights=options.return_leaf_weights
        )
        if options.ccp_alpha:
            result = _prune_tree(result, outputs, options.ccp_alpha)
        if options.hard_voting:
            result = result._replace(trees=outputs.convert_to_hard_votes(result.trees))
        return result

    batch_starts = range(0, len(tree_indices), batch_size)
    is_short = workload < SHORT_WORKLOAD_THRESHOLD
    with builder.cancellation.cancel_on_error():
        for result in map_in_threads(build_batch, batch_starts, n_threads, is_short):
            update_progress(len(result.trees))
            yield result


def concatenate_batches(
    init_trees: TreeArrays, batches: Iterator[BuildResult], n_trees: int
) -> ForestResult:
    """Append `batches` to `init_trees` as they arrive. `n_trees` is the expected total."""
    leaf_weights = []

    def iter_trees() -> Iterator[TreeArrays]:
        yield init_trees
        for batch in batches:
            if batch.leaf_weights is not None:
                leaf_weights.append(batch.leaf_weights)
            yield batch.trees

    trees = concatenate_trees(iter_trees(), n_trees)
    return ForestResult(trees, leaf_weights)
