"""Grow, prune and change a tree. These update nodes and leaf indices, but not residuals."""

import numpy as np

from fasttrees.kernels.bart.residuals import reassign_leaf_indices, replace_leaf_index
from fasttrees.kernels.bart.state import ChainData, ChainState
from fasttrees.kernels.common.simd import copy_record
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import RecordArray

# A leaf index that no row has.
NO_LEAF = 255


@inline
def is_prunable(nodes: RecordArray, node_index: int) -> bool:
    """Return whether both children of a node are leaves."""
    left = nodes[node_index].left
    return left != 0 and nodes[left].left == 0 and nodes[left + 1].left == 0


@inline
def get_next_leaf_index(n_nodes: int) -> int:
    """Return the lowest unused leaf index of a tree with `n_nodes` nodes: its leaf count plus 1."""
    return (n_nodes + 3) // 2


@inline
def add_children(chain: ChainState, tree: int, node_index: int) -> None:
    """Append two children to a leaf. The left child inherits its leaf index and all its rows."""
    nodes = chain.nodes[tree]
    left = chain.node_counts[tree]
    for child in (left, left + 1):
        copy_record(nodes[child], nodes[node_index])
        nodes[child].parent = node_index
        nodes[child].depth = nodes[node_index].depth + 1
    nodes[left + 1].leaf_index = get_next_leaf_index(left)
    nodes[node_index].left = left
    chain.node_counts[tree] = left + 2


@inline
def apply_rule(data: ChainData, chain: ChainState, tree: int, node_index: int) -> int:
    """Assign the proposed rule to a prunable node whose rows are all in its left child.

    Return the number of rows that move to the right child.
    """
    nodes = chain.nodes[tree]
    leaf_indices = chain.leaf_indices[tree]
    rule = nodes[-1]
    node = nodes[node_index]
    node.column = rule.column
    node.threshold_index = rule.threshold_index
    for word in range(4):
        node.left_bins[word] = rule.left_bins[word]
    source_leaves = np.int64(nodes[node.left].leaf_index), np.int64(NO_LEAF)
    target_leaves = np.int64(nodes[node.left + 1].leaf_index), np.int64(NO_LEAF)
    bins = data.bins[node.column]
    return reassign_leaf_indices(
        leaf_indices, bins, node.left_bins, source_leaves, target_leaves, leaf_indices
    )[0]


@inline
def remove_children(chain: ChainState, tree: int, node_index: int) -> None:
    """Turn a prunable node whose rows are all in its left child into a leaf.

    Node indices and leaf indices are compacted: the highest leaf index replaces the freed one.
    """
    nodes = chain.nodes[tree]
    n_nodes = chain.node_counts[tree] - 2
    left = nodes[node_index].left
    last_leaf = get_next_leaf_index(n_nodes)
    freed_leaf = nodes[left + 1].leaf_index
    nodes[node_index].left = 0
    nodes[node_index].leaf_index = nodes[left].leaf_index
    replace_leaf_index(chain.leaf_indices[tree], last_leaf, np.int64(freed_leaf))
    for index in range(n_nodes):
        node = nodes[index]
        if index >= left:
            copy_record(node, nodes[index + 2])
        node.left = node.left - 2 * (node.left > left)
        node.parent = node.parent - 2 * (node.parent > left)
        node.leaf_index = freed_leaf if node.leaf_index == last_leaf else node.leaf_index
    chain.node_counts[tree] = n_nodes
