"""Inputs, workspace and outputs of the CART builder.

A *sum vector* holds float64 sums over a set of rows, in these lanes::

    [WEIGHT, ROW_COUNT, FIRST_STAT, FIRST_STAT + 1, ..., padding]

The lanes from FIRST_STAT on are the *statistics*: the weighted target sum of each output in
regression, or the weight of each class that is present in the node. A histogram has one sum vector
per bin. One thread sums a node in a fixed order, so the sums do not depend on the thread count.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.binning.sparse import CompressedBins
from fasttrees.kernels.boosting.splitting import PADDED_BIN_COUNT
from fasttrees.kernels.common.memory import allocate_aligned_zeros, round_up
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray, UInt8Array

# Criterion codes. Gini impurity uses the formula of SQUARED_ERROR, and Poisson deviance uses that
# of ENTROPY.
SQUARED_ERROR, ENTROPY, MISCLASSIFICATION = range(3)
# Lane indices in a sum vector.
WEIGHT, ROW_COUNT, FIRST_STAT = range(3)

# float64 lanes per SIMD vector. A *narrow* sum vector (one output or two classes) has this width.
VECTOR_LANES = 4
# Set bits that are extracted from an occupancy mask between two loop exit tests.
BIT_SCAN_BATCH_SIZE = 8
# Limits on the histograms that are built in one pass over the rows, so that they stay in cache.
MAX_BATCH_COLUMNS = 32
MAX_BATCH_LANES = 36_000
# Lanes between two columns' histograms, so that their low bins map to different cache sets.
HISTOGRAM_PADDING = 80
# Capacity of the task stack. The smaller child is popped first, so its depth is O(log n_rows).
MAX_TASKS = 64

# One in-bag row. `weight` includes the bootstrap count, and `target` is that of output 0.
ENTRY_DTYPE = np.dtype(
    [("row", np.uint32), ("weight", np.float32), ("target", np.float64)], align=True
)
# A node that has not been processed yet.
TASK_DTYPE = np.dtype(
    [
        ("node", np.int64),
        ("start", np.int64),  # the node owns entries[start:stop]
        ("stop", np.int64),
        ("depth", np.int64),
        ("seed", np.int64),  # derived from the path to the node, not from the build order
        ("lower_bound", np.float64),  # on the node value, from monotonic constraints
        ("upper_bound", np.float64),
    ],
    align=True,
)
SPLIT_CANDIDATE_DTYPE = np.dtype(
    [
        ("penalized_gain", np.float64),  # negative if there is no valid split
        ("gain", np.float64),
        ("column", np.int64),
        ("last_left_bin", np.int64),  # last occupied bin of the left child
        ("first_right_bin", np.int64),  # 0 if only missing values go right
        ("random_threshold", np.float64),  # NaN unless splitter="random"
        ("missing_left", np.int64),
        ("left_weight", np.float64),
        ("left_mean", np.float64),
        ("right_mean", np.float64),
        ("left_bitset", np.int64, 4),  # one bit per bin, for a categorical split
        # The fields of the CategoryOrdering that the bins of a high-cardinality split refer to:
        ("ordering_stat", np.int64),
        ("search_mode", np.int64),
    ],
    align=True,
)
# Sums over a node's rows in one category of a high-cardinality feature. The *counted* rows are
# those that enter the variance estimate, and a row's *term* is its weight times its residual.
CATEGORY_SUMS_DTYPE = np.dtype(
    [
        ("code", np.int64),
        ("weight", np.float64),
        ("residual", np.float64),  # sum of terms
        ("n_counted", np.int64),
        ("counted_weight", np.float64),
        ("counted_squared_weight", np.float64),
        ("counted_residual", np.float64),  # sum of terms
        ("counted_squares", np.float64),  # sum of squared terms
        # Sums over the pairs of counted rows:
        ("pair_weight", np.float64),  # of the product of their weights
        ("pair_products", np.float64),  # of the product of their terms
        ("pair_variance", np.float64),  # of the square of that product
        ("score", np.float64),  # shrunken mean residual; 0 if the category is not reliable
        ("bin", np.int64),
    ],
    align=True,
)


class CategoryCodes(NamedTuple):
    """The features with more categories than one byte column holds. Their bins are not used."""

    feature_to_index: Int64Array  # (n_features,) index into `codes`; -1 for any other feature
    codes: NDArray[np.int32]  # (n_indices, n_rows) 0 if missing, otherwise the category code + 1
    is_duplicate: NDArray[np.bool_]  # (n_rows,) whether a previous row has the same features
    # (n_indices, 2) fraction of rows whose category has another row, without and with duplicates
    coverage: Float64Array


class CartData(NamedTuple):
    """Read-only training data, shared by all trees and threads."""

    column_major: UInt8Array  # (n_columns, n_padded_rows) bin indices
    row_major: UInt8Array  # the same bins, flat, with `row_stride` bytes per row
    row_stride: int  # 0 if the bins are sparse
    bin_mapper: BinMapper
    targets: Float64Array  # (n_rows, n_outputs); class codes are consecutive across outputs
    n_classes: int  # summed over the outputs; 0 for regression
    monotonic_cst: Int64Array  # (n_features,) -1, 0 or 1
    features: Int64Array  # indices of the features that may be sampled
    category_codes: CategoryCodes
    csr: CompressedBins  # csr and csc replace both dense copies if the bins are sparse
    csc: CompressedBins


class SplitterParams(NamedTuple):
    """Parameters of one tree, in the units of the entries' weights."""

    criterion: int
    use_gain_ratio: bool
    is_random: bool
    n_sampled_features: int
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    min_leaf_weight: float
    min_gain: float


class EntryBuffers(NamedTuple):
    """The in-bag rows of a tree. A node owns the same index range in all three arrays."""

    entries: RecordArray  # ENTRY_DTYPE
    scratch: RecordArray  # holds the right child's entries during partitioning
    goes_left: UInt8Array


class NodeStats(NamedTuple):
    """The result of one pass over a node's entries."""

    n_rows: int
    weight: float
    value: float
    impurity: float
    is_pure: bool
    n_stats: int
    width: int  # lanes per sum vector, including padding
    is_narrow: bool
    score: float  # of the unsplit node, for ENTROPY and MISCLASSIFICATION
    gain_scale: float  # converts a score increase to a decrease in weighted impurity


class Workspace(NamedTuple):
    """Scratch buffers of one thread."""

    node_sums: Float64Array  # sum vector of the current node
    target_shifts: Float64Array  # (n_outputs,) subtracted from targets to avoid cancellation
    class_to_stat: Int64Array  # (n_classes,) -1 for a class that is absent from the node
    stat_to_class: Int64Array  # terminated by -1
    stat_to_output: Int64Array
    features: Int64Array  # shuffled in place during a search, and restored after it
    swap_indices: Int64Array  # the swaps of that shuffle
    sampled_columns: Int64Array  # (2, n_columns) column, and its feature's index in the shuffle
    histograms: Float64Array  # one per batch slot; all zero between nodes
    is_occupied: UInt8Array  # (MAX_BATCH_COLUMNS, 256) one flag per bin
    occupied_bins: Int64Array  # of the column that is being searched
    cumulative_sums: Float64Array  # a zero sum vector, then the prefix sum after each occupied bin
    subset_sums: Float64Array  # a zero sum vector, then that of each candidate category subset
    gains: Float64Array  # of each candidate left child
    sort_buffers: Int64Array  # (2, PADDED_BIN_COUNT) sort keys and their argsort
    candidates: RecordArray  # SPLIT_CANDIDATE_DTYPE
    tasks: RecordArray  # TASK_DTYPE, used as a stack
    # Only for high-cardinality features:
    category_sums: RecordArray  # CATEGORY_SUMS_DTYPE, in order of first appearance in the node
    category_to_record: Int64Array  # index into `category_sums` for each code
    # Only for sparse bins:
    row_to_entry: NDArray[np.uint32]  # (n_rows,) entry index within the current node
    # (n_columns + 1,) stamp of the last node with a nonzero in each column, then the latest stamp
    column_stamps: Int64Array
    column_to_slot: NDArray[np.int8]  # (n_columns,) -1 for a column outside the batch


class NodeBuffers(NamedTuple):
    """Built nodes. Fields are those of `TreeArrays`, in the units of the entries' weights."""

    feature: NDArray[np.int32]
    left: NDArray[np.int32]
    threshold: Float64Array
    missing_left: NDArray[np.bool_]
    value: Float64Array
    count: Int64Array  # type: ignore[assignment]
    weight: Float64Array
    gain: Float64Array
    impurity: Float64Array
    first_entry: NDArray[np.int32]
    # (n_nodes, 2) ranks of the occupied bins on either side of a numeric threshold
    split_ranks: NDArray[np.int32]
    left_bitset: Int64Array  # (n_nodes, 4)


def allocate_entry_buffers(n_rows: int) -> EntryBuffers:
    """Allocate uninitialized buffers for up to `n_rows` entries."""
    return EntryBuffers(
        entries=np.empty(n_rows + 1, ENTRY_DTYPE),
        scratch=np.empty(n_rows + 1, ENTRY_DTYPE),
        goes_left=np.empty(n_rows, np.uint8),
    )


def allocate_node_buffers(capacity: int) -> NodeBuffers:
    """Allocate uninitialized nodes. Most pages are never written, so they use no memory."""
    return NodeBuffers(
        feature=np.empty(capacity, np.int32),
        left=np.empty(capacity, np.int32),
        threshold=np.empty(capacity),
        missing_left=np.empty(capacity, np.bool_),
        value=np.empty(capacity),
        count=np.empty(capacity, np.int64),
        weight=np.empty(capacity),
        gain=np.empty(capacity),
        impurity=np.empty(capacity),
        first_entry=np.empty(capacity, np.int32),
        split_ranks=np.empty((capacity, 2), np.int32),
        left_bitset=np.empty((capacity, 4), np.int64),
    )


def allocate_workspace(data: CartData) -> Workspace:
    """Allocate the scratch buffers that one thread needs to build trees on `data`."""
    n_outputs = data.targets.shape[1]
    n_features = len(data.features)
    n_stats = max(data.n_classes, n_outputs)
    width = round_up(FIRST_STAT + n_stats, VECTOR_LANES)
    histogram_lanes = max(MAX_BATCH_LANES, 256 * width + HISTOGRAM_PADDING)
    n_prefix_sums = 257 + VECTOR_LANES
    n_sparse_rows = max(len(data.csr.indptr) - 1, 0)
    n_sparse_columns = max(len(data.csc.indptr) - 1, 0)
    n_codes = int(data.category_codes.codes.max(initial=0)) + 1
    return Workspace(
        node_sums=allocate_aligned_zeros(width, np.float64),
        target_shifts=np.zeros(n_outputs),
        class_to_stat=np.full(n_stats, -1),
        stat_to_class=np.full(n_stats + 1, -1),
        stat_to_output=np.zeros(n_stats, np.int64),
        features=data.features.copy(),
        swap_indices=np.empty(n_features, np.int64),
        sampled_columns=np.empty((2, len(data.bin_mapper.columns)), np.int64),
        histograms=allocate_aligned_zeros(histogram_lanes, np.float64),
        is_occupied=allocate_aligned_zeros((MAX_BATCH_COLUMNS, 256), np.uint8),
        occupied_bins=np.empty(256 + BIT_SCAN_BATCH_SIZE, np.int64),
        cumulative_sums=allocate_aligned_zeros(n_prefix_sums * width, np.float64),
        subset_sums=allocate_aligned_zeros(n_prefix_sums * width, np.float64),
        gains=allocate_aligned_zeros(n_prefix_sums, np.float64),
        sort_buffers=allocate_aligned_zeros((2, PADDED_BIN_COUNT), np.int64),
        candidates=np.zeros(n_features, SPLIT_CANDIDATE_DTYPE),
        tasks=np.zeros(MAX_TASKS, TASK_DTYPE),
        category_sums=np.zeros(n_codes + 1, CATEGORY_SUMS_DTYPE),
        category_to_record=np.zeros(n_codes, np.int64),
        row_to_entry=np.zeros(n_sparse_rows, np.uint32),
        column_stamps=np.zeros(n_sparse_columns + 1, np.int64),
        column_to_slot=np.full(n_sparse_columns, -1, np.int8),
    )
