"""Update each tree by one Metropolis-Hastings move, then draw its leaf values.

The acceptance ratio integrates the leaf values out. A move affects one leaf (grow) or two sibling
leaves (prune, change). Rows of the affected leaves that the proposed rule sends right get two
temporary leaf indices, so one pass yields the statistics of the current and the proposed tree.

New leaf values are not applied to the residuals at once. They stay in `chain.leaf_deltas`, and the
pass for the next tree applies them; `pending_tree` is the tree that they belong to.
"""

import math
from typing import NamedTuple

import numpy as np

from fasttrees.kernels.bart.proposals import (
    ACCEPTANCE_COUNTER,
    MOVE_TYPE_COUNTER,
    NODE_COUNTER,
    draw_rule,
    is_categorical_rule,
    resample_category_subset,
)
from fasttrees.kernels.bart.residuals import (
    accumulate_leaf_histogram,
    add_leaf_deltas,
    reassign_leaf_indices,
    replace_leaf_index,
    sum_leaf_rows,
)
from fasttrees.kernels.bart.state import (
    CHANGE,
    COUNT,
    GROW,
    MAX_LEAVES,
    PRUNE,
    ROWS_PER_BLOCK,
    SUM,
    WEIGHT,
    ChainData,
    ChainState,
)
from fasttrees.kernels.bart.tree_edits import (
    NO_LEAF,
    add_children,
    apply_rule,
    get_next_leaf_index,
    is_prunable,
    remove_children,
)
from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.runtime import inline, kernel, subroutine
from fasttrees.utils.typing import Float64Array, Record, RecordArray

# Proposal probabilities. A tree with a single leaf always proposes GROW.
GROW_PROBABILITY = 0.3
PRUNE_PROBABILITY = 0.3
# A local CHANGE keeps the node's feature. All remaining moves are a CHANGE drawn from the prior.
LOCAL_CHANGE_PROBABILITY = 0.2

NO_TREE = -1


class Move(NamedTuple):
    kind: int  # GROW, PRUNE or CHANGE
    node_index: int
    is_local: bool
    log_ratio: float  # the prior and proposal terms of the log acceptance ratio


class LeafStats(NamedTuple):
    n_rows: float
    weight: float
    residual_sum: float  # weighted sum of the partial residuals, which exclude this tree


@inline
def _is_candidate(nodes: RecordArray, node_index: int, kind: int) -> bool:
    return nodes[node_index].left == 0 if kind == GROW else is_prunable(nodes, node_index)


@inline
def _draw_move(split_probabilities: Float64Array, nodes: RecordArray, seed: int) -> Move:
    """Draw a move type, then uniformly one of the nodes to which it applies."""
    variate = draw_uniform(seed, MOVE_TYPE_COUNTER) * (len(nodes) > 1)
    if variate < GROW_PROBABILITY:
        kind = GROW
    elif variate < GROW_PROBABILITY + PRUNE_PROBABILITY:
        kind = PRUNE
    else:
        kind = CHANGE
    n_leaves = (len(nodes) + 1) // 2
    n_prunable = 0
    for index in range(len(nodes)):
        n_prunable += is_prunable(nodes, index)
    n_candidates = n_leaves if kind == GROW else n_prunable
    node_index = -1
    for _ in range(1 + int(draw_uniform(seed, NODE_COUNTER) * n_candidates)):
        node_index += 1
        while not _is_candidate(nodes, node_index, kind):
            node_index += 1
    if kind == CHANGE:
        return Move(kind, node_index, variate >= 1 - LOCAL_CHANGE_PROBABILITY, 0.0)
    # The ratio is computed for GROW, and PRUNE takes its inverse. It needs the leaf count of the
    # smaller tree and the prunable node count of the larger tree.
    if kind == GROW:
        n_prunable += node_index == 0 or not is_prunable(nodes, np.int64(nodes[node_index].parent))
    else:
        n_leaves -= 1
    node_probability = split_probabilities[nodes[node_index].depth]
    child_probability = split_probabilities[nodes[node_index].depth + 1]
    ratio = node_probability * (1 - child_probability) ** 2 / (1 - node_probability)
    grow_probability = 1.0 if n_leaves == 1 else GROW_PROBABILITY
    ratio *= PRUNE_PROBABILITY / n_prunable / (grow_probability / n_leaves)
    return Move(kind, node_index, False, math.log(ratio) * (1 if kind == GROW else -1))


@inline
def _apply_leaf_deltas(
    data: ChainData, chain: ChainState, tree: int, start: int, stop: int
) -> None:
    """Add the leaf deltas of `tree` to the residuals `start:stop`, unless it is NO_TREE."""
    if tree >= 0:
        add_leaf_deltas(
            chain.residuals[start:stop],
            data.weights[start:],
            chain.leaf_indices[tree, start:],
            chain.leaf_deltas,
            get_next_leaf_index(chain.node_counts[tree]),
        )


@inline
def _compute_leaf_stats(
    data: ChainData,
    chain: ChainState,
    tree: int,
    pending_tree: int,
    affected_leaves: tuple[int, int],
    has_rule: bool,
) -> None:
    """Fill `chain.stats` by leaf index, in the pass that applies the deltas of `pending_tree`.

    If `has_rule`, the rows of `affected_leaves[i]` that go right are counted under the temporary
    leaf index `temporary_leaf + i`.
    """
    nodes = chain.nodes[tree]
    stats = chain.stats
    weights = data.weights
    temporary_leaf = get_next_leaf_index(chain.node_counts[tree])
    rule = chain.nodes[tree, -1]
    leaf_index_stop = temporary_leaf + has_rule * (1 + (affected_leaves[1] != NO_LEAF))
    for leaf in range(temporary_leaf + 2):
        stats[COUNT, leaf] = stats[WEIGHT, leaf] = stats[SUM, leaf] = 0.0

    # The sum of the heaviest leaf is the unmasked total minus the other leaves. With sample
    # weights, the rule can leave a tiny fraction of an affected leaf's weight, whose sum would be
    # lost to cancellation, so affected leaves are not eligible.
    heaviest_leaf = 0
    for node in nodes[: chain.node_counts[tree]]:
        if node.left == 0:
            stats[COUNT, node.leaf_index] = node.count
            stats[WEIGHT, node.leaf_index] = node.weight
            is_eligible = not len(weights) or (
                node.leaf_index != affected_leaves[0] and node.leaf_index != affected_leaves[1]
            )
            if is_eligible and node.weight > stats[WEIGHT, heaviest_leaf]:
                heaviest_leaf = int(np.int64(node.leaf_index))
    needs_weight_sums = has_rule and len(weights) > 0
    for leaf in affected_leaves:
        stats[WEIGHT, leaf] *= not needs_weight_sums

    for start in range(0, len(chain.residuals), ROWS_PER_BLOCK):
        stop = min(start + ROWS_PER_BLOCK, len(chain.residuals))
        _apply_leaf_deltas(data, chain, pending_tree, start, stop)
        leaf_indices = chain.leaf_indices[tree, start:stop]
        if has_rule:
            moved_counts = reassign_leaf_indices(
                leaf_indices,
                data.bins[rule.column, start:],
                rule.left_bins,
                affected_leaves,
                (temporary_leaf, temporary_leaf + 1),
                chain.proposed_leaf_indices,
            )
            leaf_indices = chain.proposed_leaf_indices
            for side in range(2):
                stats[COUNT, temporary_leaf + side] += moved_counts[side]
        for leaf in range(1, leaf_index_stop):
            stats[SUM, leaf] += sum_leaf_rows(
                chain.residuals[start:stop], leaf_indices, leaf * (leaf != heaviest_leaf)
            )
            if needs_weight_sums and (
                leaf >= temporary_leaf or leaf == affected_leaves[0] or leaf == affected_leaves[1]
            ):
                stats[WEIGHT, leaf] += sum_leaf_rows(weights[start:stop], leaf_indices, leaf)

    for leaf in range(1, leaf_index_stop if heaviest_leaf else 0):
        stats[SUM, heaviest_leaf] -= stats[SUM, leaf] * (leaf != heaviest_leaf)
    for side in range(leaf_index_stop - temporary_leaf):
        stats[COUNT, affected_leaves[side]] -= stats[COUNT, temporary_leaf + side]
        if not needs_weight_sums:
            stats[WEIGHT, affected_leaves[side]] = stats[COUNT, affected_leaves[side]]
            stats[WEIGHT, temporary_leaf + side] = stats[COUNT, temporary_leaf + side]


@inline
def _get_leaf_stats(stats: Float64Array, leaf_index: int, leaf_value: float) -> LeafStats:
    """Read one leaf from `stats`, adding `leaf_value` back to its residuals."""
    if leaf_index == NO_LEAF:
        return LeafStats(0.0, 0.0, 0.0)
    weight = stats[WEIGHT, leaf_index]
    return LeafStats(stats[COUNT, leaf_index], weight, stats[SUM, leaf_index] + weight * leaf_value)


@inline
def _merge_stats(first: LeafStats, second: LeafStats) -> LeafStats:
    return LeafStats(
        first.n_rows + second.n_rows,
        first.weight + second.weight,
        first.residual_sum + second.residual_sum,
    )


@subroutine
def _compute_log_likelihood(leaf: LeafStats, precision: float, leaf_variance: float) -> float:
    """Return a leaf's log marginal likelihood, up to terms that do not depend on the tree."""
    shrinkage = 1 + leaf.weight * precision * leaf_variance
    return (
        (leaf.residual_sum * precision) ** 2 * leaf_variance / shrinkage - math.log(shrinkage)
    ) / 2


@inline
def _set_leaf_stats(stats: Float64Array, node: Record, leaf: LeafStats, leaf_value: float) -> None:
    """Write `leaf` to `node` and `stats`. Its rows' residuals have `leaf_value` subtracted."""
    node.count = leaf.n_rows
    node.weight = leaf.weight
    node.value = leaf_value
    stats[SUM, node.leaf_index] = leaf.residual_sum - leaf.weight * leaf_value


@inline
def _draw_leaf_values(
    data: ChainData, chain: ChainState, tree: int, precision: float, seed: int
) -> None:
    """Draw each leaf value from its normal full conditional, by the Box-Muller transform."""
    for node in chain.nodes[tree, : chain.node_counts[tree]]:
        if node.left == 0:
            leaf = np.int64(node.leaf_index)
            variance = 1 / (node.weight * precision + 1 / data.leaf_variance)
            mean = (chain.stats[SUM, leaf] + node.weight * node.value) * precision * variance
            radius = math.sqrt(-2 * variance * math.log(1 - draw_uniform(seed, 2 * leaf)))
            angle = 2 * math.pi * draw_uniform(seed, 2 * leaf + 1)
            value = np.float32(mean + radius * math.cos(angle))
            chain.leaf_deltas[leaf] = node.value - value
            node.value = value


@inline
def _apply_move(
    data: ChainData,
    chain: ChainState,
    tree: int,
    move: Move,
    left_stats: LeafStats,
    right_stats: LeafStats,
) -> None:
    """Apply an accepted move. The new leaves start with the value of the old left leaf."""
    nodes = chain.nodes[tree]
    stats = chain.stats
    n_rows = len(chain.residuals)
    if move.kind == GROW:
        add_children(chain, tree, move.node_index)
    left = nodes[nodes[move.node_index].left]
    right = nodes[nodes[move.node_index].left + 1]
    value = left.value
    right_leaf = np.int64(right.leaf_index)
    if move.kind != GROW:
        # Merge the rows of the right leaf into the left leaf.
        for leaf in range(get_next_leaf_index(chain.node_counts[tree])):
            chain.leaf_deltas[leaf] = (right.value - value) * (leaf == right_leaf)
        _apply_leaf_deltas(data, chain, tree, np.int64(0), n_rows)
        replace_leaf_index(chain.leaf_indices[tree], right_leaf, np.int64(left.leaf_index))
    _set_leaf_stats(stats, left, left_stats, value)
    if move.kind == PRUNE:
        node = nodes[move.node_index]
        node.count = left.count
        node.weight = left.weight
        node.value = value
        # remove_children renumbers the highest leaf index to right_leaf.
        stats[SUM, right_leaf] = stats[SUM, (chain.node_counts[tree] + 1) // 2]
        remove_children(chain, tree, move.node_index)
    else:
        _set_leaf_stats(stats, right, right_stats, value)
        apply_rule(data, chain, tree, move.node_index)
    chain.is_changed[tree] = 1


@inline
def _resample_categorical_rule(
    data: ChainData, chain: ChainState, tree: int, node_index: int, precision: float, seed: int
) -> None:
    """Propose new left categories for a prunable node, from the histogram of its rows."""
    nodes = chain.nodes[tree]
    histogram = chain.stats
    rule = nodes[-1]
    left = nodes[node_index].left
    rule.column = nodes[node_index].column
    for bin_index in range(data.bin_mapper.columns[rule.column].n_bins):
        histogram[WEIGHT, bin_index] = histogram[SUM, bin_index] = 0.0
    for child in nodes[left : left + 2]:
        accumulate_leaf_histogram(
            chain.residuals,
            data.weights,
            chain.leaf_indices[tree],
            np.int64(child.leaf_index),
            np.float64(child.value),
            data.bins[rule.column],
            histogram,
        )
    leaf_values = np.float64(nodes[left].value), np.float64(nodes[left + 1].value)
    resample_category_subset(data, histogram, leaf_values, precision, seed, rule)


@inline
def _update_tree(
    data: ChainData, chain: ChainState, tree: int, pending_tree: int, precision: float, seed: int
) -> None:
    nodes = chain.nodes[tree]
    stats = chain.stats
    n_nodes = chain.node_counts[tree]

    # Propose a move. `first` and `second` are the affected leaves; GROW has only `first`.
    move = _draw_move(data.split_probabilities, nodes[:n_nodes], seed)
    node = nodes[move.node_index]
    temporary_leaf = get_next_leaf_index(n_nodes)
    first = node if move.kind == GROW else nodes[node.left]
    second = node if move.kind == GROW else nodes[node.left + 1]
    affected_leaves = (
        np.int64(first.leaf_index),
        np.int64(NO_LEAF if move.kind == GROW else second.leaf_index),
    )
    is_gibbs = has_rule = move.is_local and is_categorical_rule(data, node)
    if is_gibbs:
        _apply_leaf_deltas(data, chain, pending_tree, np.int64(0), len(chain.residuals))
        _resample_categorical_rule(data, chain, tree, move.node_index, precision, seed)
        pending_tree = NO_TREE
    elif move.kind == CHANGE or (move.kind == GROW and temporary_leaf <= MAX_LEAVES):
        has_rule = draw_rule(data, chain.feature_cdf, nodes, move.node_index, move.is_local, seed)

    # Sum the rows by current leaf and proposed side. Without a rule, all rows go left.
    _compute_leaf_stats(data, chain, tree, pending_tree, affected_leaves, has_rule)
    first_left = _get_leaf_stats(stats, affected_leaves[0], first.value)
    first_right = _get_leaf_stats(stats, temporary_leaf, first.value)
    second_left = _get_leaf_stats(stats, affected_leaves[1], second.value)
    second_right = _get_leaf_stats(stats, temporary_leaf + 1, second.value)
    old_first = _merge_stats(first_left, first_right)
    old_second = _merge_stats(second_left, second_right)
    new_left = _merge_stats(first_left, second_left)
    new_right = _merge_stats(first_right, second_right)

    # Accept or reject.
    log_ratio = move.log_ratio
    for leaf, sign in ((new_left, 1), (new_right, 1), (old_first, -1), (old_second, -1)):
        log_ratio += sign * _compute_log_likelihood(leaf, precision, data.leaf_variance)
    is_valid = move.kind == PRUNE or (new_left.n_rows > 0 and new_right.n_rows > 0)
    is_accepted = is_valid and (
        is_gibbs or math.log(draw_uniform(seed, ACCEPTANCE_COUNTER)) < log_ratio
    )
    chain.move_counts[move.kind, 0] += 1
    chain.move_counts[move.kind, 1] += is_accepted
    if is_accepted:
        _apply_move(data, chain, tree, move, new_left, new_right)
    else:
        _set_leaf_stats(stats, first, old_first, first.value)
        if move.kind != GROW:
            _set_leaf_stats(stats, second, old_second, second.value)

    _draw_leaf_values(data, chain, tree, precision, seed)


@kernel
def update_trees(
    data: ChainData, chain: ChainState, start: int, stop: int, precision: float, seed: int
) -> None:
    """Update the trees `start:stop` in order. `precision` is that of a row with weight 1."""
    for tree in range(start, stop):
        pending_tree = tree - 1 if tree > start else NO_TREE
        tree_seed = int(draw_uniform(seed, tree) * 2**53)
        _update_tree(data, chain, tree, pending_tree, precision, tree_seed)
    _apply_leaf_deltas(data, chain, stop - 1, np.int64(0), len(chain.residuals))
