"""Build CART trees on row samples of one binned training set."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fasttrees.data.binning.binned_matrix import (
    SparseBinnedMatrix,
    select_bin_storage,
)
from fasttrees.data.binning.thresholds import compute_midpoints
from fasttrees.data.feature_matrix import get_stored_values
from fasttrees.kernels.binning.row_major import build_single_tile
from fasttrees.kernels.binning.sparse import EMPTY_COMPRESSED_BINS
from fasttrees.kernels.cart.bootstrap import SampleCounts, write_entries
from fasttrees.kernels.cart.structs import (
    ENTROPY,
    MISCLASSIFICATION,
    SQUARED_ERROR,
    CartData,
    CategoryCodes,
    EntryBuffers,
    NodeBuffers,
    SplitterParams,
    allocate_entry_buffers,
    allocate_node_buffers,
)
from fasttrees.kernels.runtime import acquire_threads
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets, concatenate_ranges
from fasttrees.model.tree_structure import find_reachable_nodes
from fasttrees.train.cart.category_codes import add_left_categories, build_category_codes
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.cart.scheduling import NodeScheduler, NodeTask, WorkspacePool
from fasttrees.train.training_data import TrainingData, scale_weights
from fasttrees.train.tree_conversion import NodeSplits, build_tree_arrays
from fasttrees.utils.parallel import CancellationToken, open_parallel_map
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray

CRITERION_CODES = {
    "gini": SQUARED_ERROR,
    "squared_error": SQUARED_ERROR,
    "friedman_mse": SQUARED_ERROR,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "gain_ratio": ENTROPY,
    "poisson": ENTROPY,
    "misclassification": MISCLASSIFICATION,
}
MIN_ELEMENTS_PER_THREAD = 50_000  # elements of the binned matrix
# Entries hold float32 weights, so a sum that equals a limit can fall short by this relative error.
WEIGHT_TOLERANCE = 2.0**-23


class TreeParams(NamedTuple):
    """The estimator's tree parameters, with fractions of rows and features resolved to counts."""

    criterion: str
    is_random: bool
    n_sampled_features: int
    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction_leaf: float
    min_impurity_decrease: float
    monotonic_cst: Int64Array


class TreeSample(NamedTuple):
    """The random inputs of one tree."""

    counts: SampleCounts
    seed: int  # for sampling features and thresholds


class BuildResult(NamedTuple):
    """One or more trees and, on request, the weight of each training row in its leaves."""

    trees: TreeArrays
    leaf_weights: sparse.csr_array | None  # (n_nodes, n_rows)


class _DistinctValues(NamedTuple):
    """The sorted distinct values of the features that have one bin per value."""

    values: Float64Array  # concatenated
    offsets: Int64Array  # (n_features,) into `values`; -1 for any other feature


def _find_distinct_values(data: TrainingData) -> _DistinctValues | None:
    """Return the distinct values of `data`, or None if only its bins are available."""
    matrix = data.feature_matrix
    if matrix is None:
        return None
    columns = data.bin_mapper.columns
    threshold_counts = np.bincount(columns["feature"], columns["n_bins"] - 2)
    has_few_rows = matrix.n_rows <= 20 * data.max_bins
    values_by_feature = []
    for feature, n_bins in enumerate(threshold_counts + 1):
        values = np.empty(0)
        # Threshold selection may leave 10% of max_bins unused even if there are more values.
        if n_bins > 2 and (n_bins < 0.9 * data.max_bins or has_few_rows):
            values = np.unique(get_stored_values(matrix, feature)).astype(np.float64)
            values = values[~np.isnan(values)]
        values_by_feature.append(values if len(values) == n_bins else values[:0])
    lengths = np.array([len(values) for values in values_by_feature])
    offsets = np.where(lengths > 0, compute_start_offsets(lengths), -1)
    return _DistinctValues(np.concatenate(values_by_feature), offsets)


def _select_splittable_features(category_codes: CategoryCodes) -> Int64Array:
    """Exclude the high-cardinality features that have a different category in every row."""
    is_unique = category_codes.feature_to_index >= 0
    is_unique[is_unique] = category_codes.coverage[:, 1] == 0
    return np.flatnonzero(~is_unique | is_unique.all())


def _build_cart_data(
    data: TrainingData, outputs: OutputLayout, params: TreeParams, n_threads: int
) -> CartData:
    """Arrange `data` in the layout that the kernels read."""
    bins = select_bin_storage(data.bins, len(data.y), data.bin_mapper)
    if isinstance(bins, SparseBinnedMatrix):
        csr = bins.csr_entries
        csc = bins.csc_entries
        column_major = np.zeros((bins.shape[0], 0), np.uint8)
        row_major = column_major.ravel()
        row_stride = 0
    else:
        csr = csc = EMPTY_COMPRESSED_BINS
        column_major = bins
        with acquire_threads(n_threads) as threads:
            row_major, row_stride = build_single_tile(threads, bins)
    category_codes = build_category_codes(data)
    return CartData(
        column_major=column_major,
        row_major=row_major,
        row_stride=row_stride,
        bin_mapper=data.bin_mapper,
        targets=np.array(data.y + outputs.class_offsets, np.float64, order="C"),
        n_classes=sum(outputs.class_counts),
        monotonic_cst=params.monotonic_cst,
        features=_select_splittable_features(category_codes),
        category_codes=category_codes,
        csr=csr,
        csc=csc,
    )


class TreeBuilder:
    """Builds trees on one training set. `build_trees` may be called from several threads.

    With `exact_thresholds`, a threshold is the midpoint of two adjacent values of its node instead
    of a bin threshold, for each feature that has one bin per distinct value.
    """

    def __init__(
        self,
        data: TrainingData,
        outputs: OutputLayout,
        params: TreeParams,
        n_threads: int,
        *,
        exact_thresholds: bool = False,
    ) -> None:
        self.data = data
        self.outputs = outputs
        self.params = params
        self.n_threads = max(1, min(n_threads, data.bins.size // MIN_ELEMENTS_PER_THREAD))
        self.cancellation = CancellationToken()
        self._cart_data = _build_cart_data(data, outputs, params, self.n_threads)
        self._target_vectors = outputs.encode_as_vectors(data.y) if outputs.has_vectors else None
        self._default_weights = self._scale_weights(data.weights)
        self._distinct_values = _find_distinct_values(data) if exact_thresholds else None
        self._workspaces = WorkspacePool(self._cart_data)
        self._idle_buffers: list[tuple[EntryBuffers, NodeBuffers]] = []

    def build_trees(
        self,
        samples: Sequence[TreeSample],
        *,
        weights: Float64Array | None = None,
        use_all_threads: bool = False,
        return_leaf_weights: bool = False,
    ) -> BuildResult:
        """Build one tree per sample. Passing several small trees amortizes the Python overhead.

        `weights` replaces the weights of the training data. `use_all_threads` divides each tree
        among `n_threads` threads, and orders its nodes breadth first.
        """
        scaled_weights, weight_scale = (
            self._default_weights if weights is None else self._scale_weights(weights)
        )
        buffers, nodes = self._acquire_buffers(len(samples) * len(scaled_weights))
        # These builds leave unused node indices, in a pattern that can depend on the thread count.
        needs_compaction = use_all_threads or self.params.max_leaf_nodes is not None
        indices_by_tree = []
        left_by_tree = []
        first_entry = 0
        first_node = 0
        for counts, seed in samples:
            n_entries, total_weight = write_entries(
                counts, scaled_weights, self._cart_data.targets, buffers.entries[first_entry:]
            )
            scheduler = NodeScheduler(
                data=self._cart_data,
                params=self._make_splitter_params(total_weight),
                buffers=buffers,
                nodes=nodes,
                workspaces=self._workspaces,
                cancellation=self.cancellation,
            )
            root = NodeTask(
                node=first_node,
                start=first_entry,
                stop=first_entry + n_entries,
                depth=0,
                seed=seed,
                lower_bound=-math.inf,
                upper_bound=math.inf,
            )
            node_stop = self._build_nodes(scheduler, root, use_all_threads)
            left = np.maximum(nodes.left[first_node:node_stop] - first_node, LEAF)
            if needs_compaction:
                reachable_nodes, left = find_reachable_nodes(left, np.zeros(len(left), bool))
                indices_by_tree.append(reachable_nodes + first_node)
            left_by_tree.append(left)
            first_entry = root.stop
            first_node = node_stop
        used_nodes = np.concatenate(indices_by_tree) if needs_compaction else slice(first_node)
        trees = self._convert_nodes(nodes, used_nodes, left_by_tree, weight_scale)
        category_codes = self._cart_data.category_codes
        if len(category_codes.codes):
            trees = add_left_categories(trees, category_codes, buffers.entries, nodes, used_nodes)
        leaf_weights = None
        if return_leaf_weights or self._target_vectors is not None:
            leaf_weights = self._gather_leaf_weights(
                trees, buffers.entries, nodes.first_entry[used_nodes], weight_scale
            )
            if self._target_vectors is not None:
                means = leaf_weights @ self._target_vectors
                means.data /= np.repeat(trees.weight, np.diff(means.indptr))
                trees = trees.replace_leaf_vectors(means)
        self._idle_buffers.append((buffers, nodes))
        return BuildResult(trees, leaf_weights if return_leaf_weights else None)

    def _scale_weights(self, weights: Float64Array | None) -> tuple[Float64Array, float]:
        """Return weights of at most 1, and the factor that restores their original scale."""
        if weights is None:
            return np.ones(len(self.data.y)), 1.0
        return scale_weights(weights)

    def _acquire_buffers(self, n_entries: int) -> tuple[EntryBuffers, NodeBuffers]:
        """Reuse the buffers of a finished call if they are large enough, or allocate new ones."""
        with contextlib.suppress(IndexError):
            buffers, nodes = self._idle_buffers.pop()
            if len(buffers.goes_left) >= n_entries:
                return buffers, nodes
        return allocate_entry_buffers(n_entries), allocate_node_buffers(2 * n_entries + 2)

    def _make_splitter_params(self, total_weight: float) -> SplitterParams:
        params = self.params
        n_rows = len(self.data.y)
        min_samples_split = max(params.min_samples_split, 2 * params.min_samples_leaf)
        total_weight *= 1 - WEIGHT_TOLERANCE
        return SplitterParams(
            criterion=CRITERION_CODES[params.criterion],
            use_gain_ratio=params.criterion == "gain_ratio",
            is_random=params.is_random,
            n_sampled_features=params.n_sampled_features,
            max_depth=min(params.max_depth or n_rows, n_rows),
            min_samples_split=min(min_samples_split, n_rows + 1),
            min_samples_leaf=min(params.min_samples_leaf, n_rows),
            min_leaf_weight=params.min_weight_fraction_leaf * total_weight,
            min_gain=params.min_impurity_decrease * total_weight,
        )

    def _build_nodes(self, scheduler: NodeScheduler, root: NodeTask, use_all_threads: bool) -> int:
        """Build the tree of `root`. Return an exclusive upper bound on its node indices."""
        if self.params.max_leaf_nodes is not None:
            scheduler.build_best_first(root, self.params.max_leaf_nodes)
        elif use_all_threads and self.n_threads > 1:
            with (
                open_parallel_map(self.n_threads) as parallel_map,
                self.cancellation.cancel_on_error(),
            ):
                scheduler.build_in_parallel(root, self.n_threads, parallel_map)
        else:
            return scheduler.build_depth_first(root, root.node + 1)
        return root.node + 2 * root.n_rows

    def _convert_nodes(
        self,
        nodes: NodeBuffers,
        used_nodes: Int64Array | slice,
        left_by_tree: list[NDArray[np.int32]],
        weight_scale: float,
    ) -> TreeArrays:
        """Copy `used_nodes` to `TreeArrays`, with weights and gains in their original scale."""
        feature = nodes.feature[used_nodes]
        threshold = nodes.threshold[used_nodes]
        is_categorical = (feature != LEAF) & np.isnan(threshold)
        if isinstance(used_nodes, slice):
            categorical_nodes = np.flatnonzero(is_categorical)
        else:
            categorical_nodes = used_nodes[is_categorical]
        if self._distinct_values is not None:
            values, offsets = self._distinct_values
            is_exact = (threshold < np.inf) & (offsets[feature] >= 0)
            ranks = nodes.split_ranks[used_nodes][is_exact]
            adjacent_values = values[offsets[feature[is_exact], None] + ranks]
            threshold[is_exact] = compute_midpoints(adjacent_values[:, 0], adjacent_values[:, 1])
        splits = NodeSplits(
            feature=feature,
            left=np.concatenate(left_by_tree),
            threshold=threshold,
            missing_left=nodes.missing_left[used_nodes],
            is_categorical=is_categorical,
            left_bitset=nodes.left_bitset[categorical_nodes],
            first_category=np.zeros(len(categorical_nodes), np.int32),
        )
        return build_tree_arrays(
            splits,
            size=[len(left) for left in left_by_tree],
            output=[0] * len(left_by_tree),
            group=[0] * len(left_by_tree),
            value=nodes.value[used_nodes],
            count=nodes.count[used_nodes],
            weight=nodes.weight[used_nodes] * weight_scale,
            gain=nodes.gain[used_nodes] * weight_scale,
            impurity=nodes.impurity[used_nodes],
        )

    def _gather_leaf_weights(
        self,
        trees: TreeArrays,
        entries: RecordArray,
        first_entries: NDArray[np.int32],
        weight_scale: float,
    ) -> sparse.csr_array:
        """Return the weight of each row in each leaf, with shape (n_nodes, n_rows)."""
        leaf_sizes = np.where(trees.left == LEAF, trees.count, 0)
        leaf_entries = entries.take(concatenate_ranges(first_entries, leaf_sizes))
        weights = leaf_entries["weight"] * np.float64(weight_scale)
        indptr = np.append(0, leaf_sizes.cumsum())
        shape = (len(leaf_sizes), len(self.data.y))
        return sparse.csr_array((weights, leaf_entries["row"], indptr), shape)
