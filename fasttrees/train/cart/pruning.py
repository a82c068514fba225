"""Pruning methods. Each produces a mask of the splits that become leaves."""

from typing import NamedTuple

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.cart.pruning import (
    RISK_DECREASE,
    accumulate_path_losses,
    compute_pruning_alphas,
    prune_bottom_up,
)
from fasttrees.kernels.predict.tree_structure import NodeMask
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF, TreeArrays
from fasttrees.model.tree_structure import compute_parents_and_depths
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array, Int64Array

ALPHA_TOLERANCE = 1 + 1e-9  # splits whose alphas differ by a smaller factor are pruned together
# C4.5 interpolates its normal quantile in this table, which gives 0.6925 for confidence=0.25.
_C45_CONFIDENCES = (0, 0.001, 0.005, 0.01, 0.05, 0.10, 0.20, 0.40, 1)
_C45_NORMAL_QUANTILES = (4, 3.09, 2.58, 2.33, 1.65, 1.28, 0.84, 0.25, 0)


def _compute_cost_decrease(tree: TreeArrays, costs: Float64Array) -> Float64Array:
    """Return each node's cost minus the costs of its two children, or 0 for a leaf."""
    left = np.maximum(tree.left, 1) % len(costs)  # any valid index will do for a leaf
    right = (left + 1) % len(costs)
    return np.where(tree.left == LEAF, 0, costs - costs[left] - costs[right])


def _compute_class_weights(tree: TreeArrays, outputs: OutputLayout) -> list[Float64Array]:
    """Return, for each target, the class weights of shape (n_nodes, n_classes)."""
    probabilities = outputs.split_probabilities(tree.compute_node_values(outputs.width))
    return [matrix * tree.weight[:, None] for matrix in probabilities]


def _compute_misclassified_weight(class_weights: Float64Array) -> Float64Array:
    return class_weights.sum(axis=1) - class_weights.max(axis=1)


def compute_node_risks(
    tree: TreeArrays, outputs: OutputLayout, use_error_rate: bool
) -> Float64Array:
    """Return each node's weighted impurity as a leaf, divided by the weight of the root.

    For classification, `use_error_rate` replaces the impurity with the error rate.
    """
    if use_error_rate and outputs.is_classification:
        errors = list(map(_compute_misclassified_weight, _compute_class_weights(tree, outputs)))
        return np.mean(errors, axis=0) / tree.weight[0]
    return tree.impurity * tree.weight / tree.weight[0]


class PruningPath:
    """The weakest-link sequence: the nested subtrees that minimize risk + alpha * n_leaves.

    `alphas` holds, in increasing order, the smallest alpha at which each subtree is optimal.
    """

    def __init__(self, tree: TreeArrays, node_risks: Float64Array) -> None:
        self._tree = tree
        self.node_risks = node_risks
        n_nodes = len(node_risks)
        risk_decrease = _compute_cost_decrease(tree, node_risks)
        exceeds_rounding = risk_decrease > 1e-12 * node_risks
        totals = np.zeros((n_nodes, 2))
        totals[:, RISK_DECREASE] = np.where(exceeds_rounding, risk_decrease, 0)
        heaps = np.empty((n_nodes, 3), np.int64)
        self._node_alphas = np.empty(n_nodes)
        compute_pruning_alphas(tree.left.copy(), totals, heaps, self._node_alphas)
        splits = np.flatnonzero(tree.left != LEAF)
        self._sorted_splits = splits[np.argsort(self._node_alphas[splits], kind="stable")]
        sorted_alphas = np.append(0.0, self._node_alphas[self._sorted_splits])
        is_last_of_tie = np.append(sorted_alphas[1:], np.inf) > sorted_alphas * ALPHA_TOLERANCE
        self.alphas: Float64Array = sorted_alphas[is_last_of_tie]

    def find_nodes_to_prune(self, alpha: float) -> NodeMask:
        """Return the mask of the nodes that are not splits in the subtree for `alpha`."""
        return self._node_alphas <= alpha * ALPHA_TOLERANCE

    def sum_leaf_costs(self, costs: Float64Array, alphas: Float64Array) -> Float64Array:
        """Sum the per-node `costs` over the leaves of the subtree for each of `alphas`."""
        cost_decrease = _compute_cost_decrease(self._tree, costs)[self._sorted_splits]
        added_costs = np.append(0.0, np.cumsum(cost_decrease))
        split_alphas = self._node_alphas[self._sorted_splits]
        n_pruned = np.searchsorted(split_alphas, alphas * ALPHA_TOLERANCE, "right")
        return costs[self._tree.left == LEAF].sum() + added_costs[n_pruned]

    def compute_subtree_risks(self) -> Float64Array:
        """Return the training risk of each subtree."""
        return self.sum_leaf_costs(self.node_risks, self.alphas)

    def count_leaves(self) -> Int64Array:
        """Return the number of leaves of each subtree."""
        return self.sum_leaf_costs(np.ones(len(self.node_risks)), self.alphas).astype(np.int64)

    def compute_alpha_midpoints(self) -> Float64Array:
        """Return the geometric midpoint of the alpha interval in which each subtree is optimal."""
        return np.append(np.sqrt(self.alphas[:-1]) * np.sqrt(self.alphas[1:]), np.inf)


def compute_pruning_path(
    tree: TreeArrays, outputs: OutputLayout, use_error_rate: bool = False
) -> PruningPath:
    """Return the weakest-link sequence of `tree` for the risks of `compute_node_risks`."""
    return PruningPath(tree, compute_node_risks(tree, outputs, use_error_rate))


def select_smallest_subtree(errors: Float64Array, max_error: float) -> int:
    """Return the index of the last subtree of a path whose error is at most `max_error`."""
    return int(np.flatnonzero(errors <= max_error + 1e-12 * abs(max_error))[-1])


class ValidationSet(NamedTuple):
    """Rows that a tree was not trained on, with the leaf that each one reaches."""

    leaves: Array
    y: Array  # (n_rows, n_targets)
    weights: Float64Array | None

    @classmethod
    def from_training_data(
        cls, model: Ensemble, data: TrainingData, rows: Int64Array, n_jobs: int | None
    ) -> "ValidationSet":
        """Select `rows` of `data`, and find their leaves in the single tree of `model`."""
        leaves = model._find_leaves(data.to_feature_matrix(rows), n_jobs)[:, 0]
        weights = None if data.weights is None else data.weights[rows]
        return cls(leaves, data.y[rows], weights)

    @property
    def total_weight(self) -> float:
        return len(self.y) if self.weights is None else float(self.weights.sum())

    def compute_node_losses(
        self, tree: TreeArrays, outputs: OutputLayout, target_scale: float = 1.0
    ) -> tuple[Float64Array, Float64Array]:
        """Return the weighted sums of the rows' losses and squared losses, per node as a leaf.

        Errors are divided by `target_scale`, which can keep their fourth powers from overflowing.
        """
        predictions = outputs.predict_nodes(tree) / target_scale
        targets = np.divide(self.y, target_scale, dtype=np.float64, order="C")
        weights = np.ones(len(self.y)) if self.weights is None else self.weights.copy()
        leaves = self.leaves.astype(np.int64)
        parents, _ = compute_parents_and_depths(tree.left)
        sums = np.zeros((len(predictions), 2))
        accumulate_path_losses(
            parents, predictions, leaves, targets, weights, outputs.is_classification, sums
        )
        return sums[:, 0], sums[:, 1]


def find_nodes_to_prune(tree: TreeArrays, costs: Float64Array) -> NodeMask:
    """Return the mask that gives the smallest subtree with the minimum sum of leaf `costs`."""
    is_pruned = np.empty(len(costs), np.bool_)
    prune_bottom_up(tree.left.copy(), costs.copy(), is_pruned)
    return is_pruned


def compute_pessimistic_errors(
    errors: Float64Array, weights: Float64Array, confidence: float
) -> Float64Array:
    """Return C4.5's estimate: `weights` times an upper confidence limit on the error rate."""
    z = np.interp(confidence, _C45_CONFIDENCES, _C45_NORMAL_QUANTILES)
    clipped_errors = np.maximum(errors, 1)
    corrected_errors = clipped_errors + 0.5  # continuity correction
    variance = np.maximum(corrected_errors * (1 - corrected_errors / weights), 0)
    deviation = np.sqrt(variance + z * z / 4)
    upper_rate = (corrected_errors + z * z / 2 + z * deviation) / (weights + z * z)
    penalty = np.where(
        corrected_errors >= weights,
        0.67 * (weights - clipped_errors),
        weights * upper_rate - clipped_errors,
    )
    # Below one error, C4.5 interpolates from the exact binomial limit for zero errors.
    zero_error_penalty = weights * (1 - confidence ** (1 / weights))
    interpolated_penalty = zero_error_penalty + errors * (penalty - zero_error_penalty)
    return errors + np.where(errors < 1, interpolated_penalty, penalty)


def compute_error_based_costs(
    tree: TreeArrays, outputs: OutputLayout, confidence: float
) -> Float64Array:
    """Return each node's pessimistic error as a leaf, summed over the targets."""
    costs_by_target = [
        compute_pessimistic_errors(_compute_misclassified_weight(weights), tree.weight, confidence)
        for weights in _compute_class_weights(tree, outputs)
    ]
    return np.sum(costs_by_target, axis=0)


def compute_minimum_error_costs(
    tree: TreeArrays, outputs: OutputLayout, m: float | None
) -> Float64Array:
    """Return each node's weight times the m-estimate of its error rate; Laplace's if m is None."""
    costs = np.zeros(len(tree.weight))
    for class_weights in _compute_class_weights(tree, outputs):
        pseudo_counts = 1.0 if m is None else m * class_weights[0] / tree.weight[0]
        smoothed = class_weights + pseudo_counts
        costs += tree.weight * _compute_misclassified_weight(smoothed) / smoothed.sum(axis=1)
    return costs
