"""Initialize the trees of a chain, and read draws and split counts from it."""

import numpy as np

from fasttrees.kernels.bart.residuals import add_leaf_deltas, sum_leaf_rows
from fasttrees.kernels.bart.state import ROWS_PER_BLOCK, ChainData, ChainState
from fasttrees.kernels.bart.tree_edits import add_children, apply_rule, get_next_leaf_index
from fasttrees.kernels.common.simd import copy_record
from fasttrees.kernels.runtime import kernel
from fasttrees.utils.typing import Float32Array, Int64Array, RecordArray


@kernel
def initialize_tree(
    data: ChainData, chain: ChainState, tree: int, initial_nodes: RecordArray
) -> None:
    """Replace a single leaf of value 0 by `initial_nodes`, and update the residuals.

    Only the rules, parents and values of `initial_nodes` are read. The k-th pair of children must
    be the nodes 2k - 1 and 2k.
    """
    nodes = chain.nodes[tree]
    weights = data.weights
    for left in range(1, len(initial_nodes), 2):
        parent = np.int64(initial_nodes[left].parent)
        copy_record(nodes[-1], initial_nodes[parent])
        add_children(chain, tree, parent)
        nodes[left + 1].count = apply_rule(data, chain, tree, parent)
        nodes[left].count -= nodes[left + 1].count
    for index in range(len(initial_nodes)):
        node = nodes[index]
        node.value = initial_nodes[index].value
        node.weight = 0 if len(weights) else node.count
        for start in range(0, len(weights) * (node.left == 0), ROWS_PER_BLOCK):
            block_weights = weights[start : start + ROWS_PER_BLOCK]
            leaf_indices = chain.leaf_indices[tree, start:]
            node.weight += sum_leaf_rows(block_weights, leaf_indices, np.int64(node.leaf_index))
        if node.left == 0:
            chain.leaf_deltas[node.leaf_index] = -node.value
    leaf_index_stop = get_next_leaf_index(len(initial_nodes))
    add_leaf_deltas(
        chain.residuals, weights, chain.leaf_indices[tree], chain.leaf_deltas, leaf_index_stop
    )


@kernel
def count_splits(data: ChainData, chain: ChainState, out: Int64Array) -> None:
    """Add the number of splits on each feature to `out`."""
    for tree in range(len(chain.node_counts)):
        for node in chain.nodes[tree, : chain.node_counts[tree]]:
            out[data.bin_mapper.columns[node.column].feature] += node.left != 0


@kernel
def record_draw(
    chain: ChainState,
    out_nodes: RecordArray,
    out_node_counts: Int64Array,
    out_leaf_values: Float32Array,
) -> tuple[int, int]:
    """Copy the leaf values of all trees, and the nodes of the trees whose structure changed.

    `out_node_counts` receives each tree's node count, or 0 if its structure is unchanged.
    Return the number of nodes and of leaf values written.
    """
    n_nodes = n_values = 0
    for tree in range(len(out_node_counts)):
        nodes = chain.nodes[tree, : chain.node_counts[tree]]
        out_node_counts[tree] = len(nodes) * chain.is_changed[tree]
        chain.is_changed[tree] = 0
        for index in range(out_node_counts[tree] - 1, -1, -1):
            out_node = out_nodes[n_nodes + index]
            copy_record(out_node, nodes[index])
            if out_node.left:
                left = out_nodes[n_nodes + out_node.left]
                right = out_nodes[n_nodes + out_node.left + 1]
                out_node.count = left.count + right.count
                out_node.weight = left.weight + right.weight
        n_nodes += out_node_counts[tree]
        for node in nodes:
            out_leaf_values[n_values] = node.value
            n_values += node.left == 0
    return n_nodes, n_values
