"""The state of one MCMC chain.

A chain stores one byte per tree and row: the index of the leaf that contains the row. The leaf
indices of a tree are contiguous and start at 1. Padding rows have leaf index 0.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.common.memory import allocate_aligned_zeros
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, RecordArray, UInt8Array

MAX_LEAVES = 128
# A tree has at most MAX_NODES - 1 nodes. Its last node record holds the proposed split rule.
MAX_NODES = 2 * MAX_LEAVES
# The residuals of one block stay in the L1 cache while they are summed once per leaf.
ROWS_PER_BLOCK = 4096
# Size of a bitset with one bit per bin.
BITSET_BYTES = 32

# Move types.
GROW, PRUNE, CHANGE = range(3)
# First axis of ChainState.stats: row count, sum of weights, sum of weighted residuals.
COUNT, WEIGHT, SUM = range(3)

CHAIN_NODE_DTYPE = np.dtype(
    [
        # Bitset of the bins that go left. It is the first field so that it can be read as bytes.
        ("left_bins", np.int64, 4),
        ("column", np.int32),
        # Index among all bin thresholds of the feature, which can span several columns.
        ("threshold_index", np.int32),
        ("parent", np.int16),
        # Index of the left child, or 0 in a leaf. The right child is left + 1, and left > parent.
        ("left", np.int16),
        ("depth", np.int16),
        ("leaf_index", np.int16),
        # count, value and weight are maintained for leaves only.
        ("count", np.int32),
        ("value", np.float32),
        ("weight", np.float64),
    ],
    align=True,
)


class ChainData(NamedTuple):
    """Read-only training data and prior, shared by all chains."""

    bins: UInt8Array  # (n_columns, n_padded_rows)
    bin_mapper: BinMapper
    occupied_bins: Int64Array  # (n_columns, 4) bitset of the bins that contain rows
    # (n_features,) A feature with missing values has one extra threshold, the last, which
    # separates missing from non-missing values.
    n_thresholds: Int64Array
    weights: Float32Array  # (n_padded_rows,), or empty without sample weights
    split_probabilities: Float64Array  # prior probability that a node is split, by depth
    leaf_variance: float  # prior variance of a leaf value


class ChainState(NamedTuple):
    """The trees and residuals of one chain, and its scratch buffers."""

    nodes: RecordArray  # (n_trees, MAX_NODES) of CHAIN_NODE_DTYPE
    node_counts: Int64Array  # (n_trees,)
    is_changed: Int64Array  # (n_trees,) 1 if the structure changed since the last recorded draw
    leaf_indices: UInt8Array  # (n_trees, n_padded_rows)
    residuals: Float32Array  # (n_padded_rows,) each residual multiplied by the row's weight
    feature_cdf: Float64Array  # (n_features,) unnormalized cumulative split probabilities
    move_counts: Int64Array  # (3, 2) proposed and accepted moves of each type
    # (256,) by leaf index: the pending update of the residuals for the last updated tree.
    leaf_deltas: Float32Array
    stats: Float64Array  # (3, 256) COUNT, WEIGHT and SUM, by leaf index or by bin
    proposed_leaf_indices: UInt8Array  # (ROWS_PER_BLOCK,) of one block, under the proposed rule


def create_chain_state(
    data: ChainData, n_rows: int, n_trees: int, feature_probabilities: Float64Array
) -> ChainState:
    """Return a chain in which every tree is a single leaf with value 0."""
    n_padded_rows = data.bins.shape[1]
    nodes = np.zeros((n_trees, MAX_NODES), CHAIN_NODE_DTYPE)
    roots = nodes[:, 0]
    roots["leaf_index"] = 1
    roots["count"] = n_rows
    roots["weight"] = data.weights.sum(dtype=np.float64) if len(data.weights) else n_rows
    leaf_indices = allocate_aligned_zeros((n_trees, n_padded_rows), np.uint8)
    leaf_indices[:, :n_rows] = 1
    return ChainState(
        nodes=nodes,
        node_counts=np.ones(n_trees, np.int64),
        is_changed=np.ones(n_trees, np.int64),
        leaf_indices=leaf_indices,
        residuals=allocate_aligned_zeros(n_padded_rows, np.float32),
        feature_cdf=np.cumsum(feature_probabilities),
        move_counts=np.zeros((3, 2), np.int64),
        leaf_deltas=allocate_aligned_zeros(256, np.float32),
        stats=allocate_aligned_zeros((3, 256), np.float64),
        proposed_leaf_indices=allocate_aligned_zeros(ROWS_PER_BLOCK, np.uint8),
    )
