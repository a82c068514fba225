"""The worker side of a distributed fit: the sums of one shard for a tree that the client grows.

These kernels answer the requests of the grower's `histogram_callback`, described in `split_node`.
The caller copies the requested node and its split to index 0 of `state.tree`.
"""

import numpy as np

from fasttrees.kernels.binning.layout import NUMERIC
from fasttrees.kernels.boosting.grower import GrowerState, add_children, compute_node_stats
from fasttrees.kernels.boosting.nodes import NONE, GrowerParams
from fasttrees.kernels.boosting.split_node import SplitTask, run_split_task
from fasttrees.kernels.boosting.splitting import write_bin_ranges
from fasttrees.kernels.runtime import ThreadContext, kernel
from fasttrees.utils.typing import Float32Array


@kernel
def compute_shard_node_stats(
    threads: ThreadContext, state: GrowerState, grad_hess: Float32Array
) -> tuple[float, float, float]:
    """Return `compute_node_stats` of node 0 on the rows of this shard."""
    node = state.tree.nodes[0]
    return compute_node_stats(threads, state.partition, state.node_stats, node, grad_hess)


@kernel
def build_shard_histogram(
    threads: ThreadContext,
    state: GrowerState,
    params: GrowerParams,
    grad_hess: Float32Array,
    new_leaf: int,
) -> None:
    """Build a histogram in slot 0 of the pool.

    If `new_leaf` is NONE, it is the histogram of node 0. Otherwise node 0 is partitioned, and it is
    that of the smaller child, whose rows move to `new_leaf`.
    """
    column_major, bin_mapper, row_major, partition, workspace, tree, _, _ = state
    node_index = 0
    sibling = NONE
    column = tree.nodes[0].column
    n_range_bytes = 0
    if new_leaf != NONE:
        node_index, sibling = add_children(tree, np.int64(0), np.int64(1))
        is_numeric = bin_mapper.columns[column].first_category == NUMERIC
        is_left = node_index == 1
        n_range_bytes = write_bin_ranges(tree.splits[0], is_numeric, is_left, workspace.bin_ranges)
        tree.nodes[node_index].leaf = new_leaf
    tree.nodes[node_index].slot = 0
    task = SplitTask(
        node=node_index,
        sibling=sibling,
        column=column,
        n_range_bytes=n_range_bytes,
        search_node=False,
        search_sibling=False,
        seed=0,
    )
    run_split_task(
        threads,
        task,
        tree.nodes,
        column_major,
        bin_mapper,
        row_major,
        partition,
        grad_hess,
        workspace,
        params,
    )
