"""Passes over the structure of one tree.

`left` holds the left child of each node, and is negative in a leaf. The right child is
`left + 1`, and children have higher indices than their parent.
"""

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.runtime import kernel
from fasttrees.utils.typing import Float64Array, Int64Array

ChildIndices = NDArray[np.int32]
NodeMask = NDArray[np.bool_]


@kernel
def list_reachable_nodes(
    left: ChildIndices, is_pruned: NodeMask, order: Int64Array, new_left: ChildIndices
) -> int:
    """List the nodes that remain when those in `is_pruned` become leaves, and return their count.

    `order` receives their indices in breadth-first order, and `new_left` their renumbered children.
    """
    order[0] = 0
    n_nodes = 1
    index = 0
    while index < n_nodes:
        node = order[index]
        new_left[index] = -1
        if left[node] >= 0 and not is_pruned[node]:
            new_left[index] = n_nodes
            order[n_nodes] = left[node]
            order[n_nodes + 1] = left[node] + 1
            n_nodes += 2
        index += 1
    return n_nodes


@kernel
def sum_children(left: ChildIndices, values: Float64Array) -> None:
    """Set each split's row of `values` to the sum of its children's rows, bottom up."""
    for node in range(len(left) - 1, -1, -1):
        for column in range(values.shape[1] if left[node] >= 0 else 0):
            values[node, column] = values[left[node], column] + values[left[node] + 1, column]


@kernel
def fill_parents_and_depths(left: ChildIndices, parents: Int64Array, depths: Int64Array) -> None:
    """Write the parent and the depth of each node. The root has parent -1 and depth 0."""
    parents[0] = -1
    depths[0] = 0
    for node in range(len(left)):
        for child in range(left[node], left[node] + 2 if left[node] >= 0 else -1):
            parents[child] = node
            depths[child] = depths[node] + 1


@kernel
def fill_decision_paths(
    parents: Int64Array, nodes: Int64Array, path_ends: Int64Array, out: NDArray[np.int32]
) -> None:
    """Write the path from the root to `nodes[i]` to `out`, ending just before `path_ends[i]`."""
    for path in range(len(nodes)):
        node = nodes[path]
        index = path_ends[path]
        while node >= 0:
            index -= 1
            out[np.uint64(index)] = node
            node = parents[np.uint64(node)]
