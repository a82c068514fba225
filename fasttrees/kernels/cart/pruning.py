"""Bottom-up pruning, validation losses per node, and the cost-complexity path of one tree.

`left` is negative in a leaf, the right child is `left + 1`, and children follow their parent.
"""

import numpy as np

from fasttrees.kernels.predict.tree_structure import ChildIndices, NodeMask
from fasttrees.kernels.runtime import inline, kernel
from fasttrees.utils.typing import Float64Array, Int64Array

COST_TOLERANCE = 1e-12  # relative difference up to which two costs are equal

# Columns of `heaps`: a node's two children in a skew heap, and the root of its subtree's heap.
HEAP_LEFT, HEAP_RIGHT, HEAP_ROOT = range(3)
# Columns of `totals`: sums over the splits that are pruned together with a node.
RISK_DECREASE, SPLIT_COUNT = range(2)


@kernel
def prune_bottom_up(left: ChildIndices, costs: Float64Array, is_pruned: NodeMask) -> None:
    """Set `is_pruned` for each split whose pruned subtree costs at least as much as a leaf.

    `costs` holds each node's cost as a leaf on entry, and that of its pruned subtree on return.
    """
    for node in range(len(left) - 1, -1, -1):
        subtree_cost = costs[left[node]] + costs[left[node] + 1] if left[node] >= 0 else np.inf
        is_pruned[node] = costs[node] <= subtree_cost * (1 + COST_TOLERANCE)
        costs[node] = min(costs[node], subtree_cost)


@kernel
def accumulate_path_losses(
    parents: Int64Array,
    predictions: Float64Array,
    leaves: Int64Array,
    targets: Float64Array,
    weights: Float64Array,
    is_classification: bool,
    out: Float64Array,
) -> None:
    """Add each row's weighted loss and weighted squared loss to every node on its decision path."""
    for row in range(len(leaves)):
        node = leaves[row]
        while node >= 0:
            loss = 0.0
            for output in range(targets.shape[1]):
                error = predictions[node, output] - targets[row, output]
                loss += np.float64(error != 0) if is_classification else error * error
            loss /= targets.shape[1]
            out[node, 0] += weights[row] * loss
            out[node, 1] += weights[row] * loss * loss
            node = parents[node]


@inline
def _merge_heaps(heaps: Int64Array, alphas: Float64Array, first: int, second: int) -> int:
    """Merge two skew max-heaps that are keyed by `alphas`. Return the root; -1 is an empty heap."""
    root = tail = -1
    while first >= 0 or second >= 0:
        if first < 0 or (second >= 0 and alphas[second] > alphas[first]):
            first, second = second, first
        if tail < 0:
            root = first
        else:
            heaps[tail, HEAP_LEFT] = first
        if second < 0:
            break
        tail = first
        first = heaps[first, HEAP_RIGHT]
        heaps[tail, HEAP_RIGHT] = heaps[tail, HEAP_LEFT]
    return root


@kernel
def compute_pruning_alphas(
    left: ChildIndices, totals: Float64Array, heaps: Int64Array, alphas: Float64Array
) -> None:
    """Compute the complexity parameter at which each split is pruned, in O(n log n).

    On entry, `totals[:, RISK_DECREASE]` holds the risk decrease of each single split. A split
    absorbs the totals of the descendants whose alpha is at least its own, because they are pruned
    with it. `heaps` is scratch space of shape (n_nodes, 3) for the descendants that remain.
    """
    for node in range(len(left) - 1, -1, -1):
        heaps[node, HEAP_LEFT] = heaps[node, HEAP_RIGHT] = heaps[node, HEAP_ROOT] = -1
        alphas[node] = 0.0
        totals[node, SPLIT_COUNT] = 1.0
        if left[node] < 0:
            continue
        root = _merge_heaps(
            heaps, alphas, heaps[left[node], HEAP_ROOT], heaps[left[node] + 1, HEAP_ROOT]
        )
        while root >= 0 and alphas[root] * totals[node, SPLIT_COUNT] >= totals[node, RISK_DECREASE]:
            totals[node, RISK_DECREASE] += totals[root, RISK_DECREASE]
            totals[node, SPLIT_COUNT] += totals[root, SPLIT_COUNT]
            root = _merge_heaps(heaps, alphas, heaps[root, HEAP_LEFT], heaps[root, HEAP_RIGHT])
        alphas[node] = totals[node, RISK_DECREASE] / totals[node, SPLIT_COUNT]
        heaps[node, HEAP_LEFT] = root
        heaps[node, HEAP_ROOT] = node
    # A node is removed no later than its parent.
    for node in range(len(left)):
        for child in range(left[node], left[node] + 2 if left[node] >= 0 else -1):
            alphas[child] = min(alphas[child], alphas[node])
