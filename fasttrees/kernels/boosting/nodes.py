"""The nodes of a tree during growth, and the priority queue of its leaves.

Node 0 is the root, and the k-th split creates nodes 2k - 1 and 2k.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.boosting.splitting import SPLIT_DTYPE, SplitParams
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import Float64Array, Int64Array, Record, RecordArray

NODE_DTYPE = np.dtype(
    [
        ("gradient", np.int64),  # fixed-point sums over the node's in-bag rows
        ("hessian", np.int64),
        ("count", np.int64),
        ("gradient_scale", np.float64),  # fixed-point units per unit of gradient
        ("hessian_scale", np.float64),
        ("gain", np.float64),  # of the best split; 0 if there is none
        ("value", np.float64),
        ("weight", np.float64),
        ("lower_bound", np.float64),  # bounds on value, from monotonic constraints
        ("upper_bound", np.float64),
        ("parent", np.int32),
        ("left", np.int32),  # 0 for a leaf; the right child is left + 1
        ("depth", np.int32),
        ("column", np.int64),  # of the best split
        ("leaf", np.int32),  # index in the DataPartition; the larger child inherits its parent's
        ("slot", np.int32),  # index in the histogram pool, or NONE
        ("has_missing", np.int32),  # whether any in-bag row has a missing value in column
    ],
    align=True,
)
NONE = -1  # in place of a node, slot or column index


class GrowingTree(NamedTuple):
    nodes: RecordArray  # (max_nodes,) of NODE_DTYPE
    splits: RecordArray  # (max_nodes,) of SPLIT_DTYPE: the best split of each node
    queue: Int64Array  # a tournament tree of node indices; queue[1] has the highest gain


class GrowerParams(NamedTuple):
    """Stopping criteria and regularization of one tree, in the units of the gradients."""

    max_leaves: int
    max_depth: int
    min_samples_leaf: int
    min_sum_hessians: float  # lower clip on a leaf's sum_hessians + l2; it does not reject splits
    category_l2: float  # added to l2 for splits on more than LOW_CARDINALITY_THRESHOLD categories
    min_gain: float
    l2: float
    max_delta_step: float  # bound on the absolute leaf value before shrinkage
    shrinkage: float
    n_sampled_features: int  # per node
    max_path_features: int  # distinct features between the root and a leaf; 0 for no limit
    l1: float = 0.0
    gradient_variance: float = (
        0.0  # of an in-bag row; 0 disables the shrinkage of categorical gains
    )


def allocate_tree(max_leaves: int) -> GrowingTree:
    max_nodes = 2 * max_leaves - 1
    return GrowingTree(
        nodes=np.zeros(max_nodes, NODE_DTYPE),
        splits=np.zeros(max_nodes, SPLIT_DTYPE),
        queue=np.full(2 << max_nodes.bit_length(), NONE, np.int64),
    )


@inline
def make_split_params(
    node: Record,
    params: GrowerParams,
    monotonic_sign: int,
    design_effect: float,
    gain_noise: Float64Array,
) -> SplitParams:
    """Convert `params` to the fixed-point units of `node`."""
    scale = node.hessian_scale
    return SplitParams(
        min_samples_leaf=params.min_samples_leaf,
        min_sum_hessians=params.min_sum_hessians * scale,
        l1=params.l1 * node.gradient_scale,
        l2=params.l2 * scale,
        category_l2=params.category_l2 * scale,
        gradient_variance=params.gradient_variance * design_effect * node.gradient_scale**2,
        monotonic_sign=monotonic_sign,
        gain_noise=gain_noise,
    )


@inline
def is_left_child_smaller(tree: GrowingTree, parent: int) -> bool:
    """Return whether the left child has at most half of the in-bag rows of `parent`."""
    return bool(2 * tree.splits[parent].count <= tree.nodes[parent].count)


@inline
def update_queue(tree: GrowingTree, node_index: int, is_queued: bool) -> None:
    """Insert `node_index` into the priority queue or remove it. The lower index wins a tie."""
    queue = tree.queue
    position = len(queue) // 2 + node_index
    queue[position] = node_index if is_queued else NONE
    while position > 1:
        position >>= 1
        first = queue[2 * position]
        second = queue[2 * position + 1]
        is_second_better = first < 0 or (
            second >= 0 and tree.nodes[second].gain > tree.nodes[first].gain
        )
        queue[position] = second if is_second_better else first
