"""The `tree_` attribute: one tree's arrays, with scikit-learn's names and conventions."""

from dataclasses import dataclass

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF
from fasttrees.model.tree_structure import compute_parents_and_depths
from fasttrees.train.cart.outputs import OutputLayout

TREE_UNDEFINED = -2  # scikit-learn's feature and threshold of a leaf


@dataclass(frozen=True, eq=False)
class SklearnTree:
    """A copy of one tree in the format of scikit-learn's `tree_`. Siblings have adjacent indices.

    Attributes
    ----------
    node_count : int
        Number of nodes.
    n_leaves : int
        Number of leaves.
    max_depth : int
        Depth of the deepest leaf. The root has depth 0.
    n_features : int
        Number of features.
    n_outputs : int
        Number of targets.
    n_classes : ndarray of shape (n_outputs,)
        Number of classes of each target; 1 for regression.
    children_left : ndarray of shape (node_count,)
        Index of the left child, or -1 in a leaf.
    children_right : ndarray of shape (node_count,)
        Index of the right child, or -1 in a leaf.
    feature : ndarray of shape (node_count,)
        Index of the split feature, or -2 in a leaf.
    threshold : ndarray of shape (node_count,)
        Largest value that goes left, or -2 in a leaf. It is NaN in a categorical split, whose
        categories are in `ensemble_[0].levels`.
    missing_go_to_left : ndarray of shape (node_count,)
        1 if missing values go left.
    value : ndarray of shape (node_count, n_outputs, max(n_classes))
        Mean target or class probabilities.
    impurity : ndarray of shape (node_count,)
        Impurity of the node's training rows.
    n_node_samples : ndarray of shape (node_count,)
        Number of distinct training rows.
    weighted_n_node_samples : ndarray of shape (node_count,)
        Total weight of the training rows.
    """

    node_count: int
    n_leaves: int
    max_depth: int
    n_features: int
    n_outputs: int
    n_classes: Array
    children_left: Array
    children_right: Array
    feature: Array
    threshold: Array
    missing_go_to_left: Array
    value: Array
    impurity: Array
    n_node_samples: Array
    weighted_n_node_samples: Array


def build_sklearn_tree(ensemble: Ensemble, outputs: OutputLayout) -> SklearnTree:
    """Convert the single tree of `ensemble`."""
    tree = ensemble._trees
    is_leaf = tree.left == LEAF
    values = tree.compute_node_values(outputs.width)
    if outputs.is_classification:
        n_classes = outputs.class_counts
        values_by_target = outputs.split_probabilities(values)
    else:
        n_classes = (1,) * outputs.n_targets
        values_by_target = np.hsplit(values, outputs.n_targets)
    padded_values = [
        np.pad(matrix, [(0, 0), (0, max(n_classes) - matrix.shape[1])])
        for matrix in values_by_target
    ]
    _, depths = compute_parents_and_depths(tree.left)
    return SklearnTree(
        node_count=len(is_leaf),
        n_leaves=ensemble._n_leaves,
        max_depth=int(depths.max()),
        n_features=len(ensemble.schema),
        n_outputs=outputs.n_targets,
        n_classes=np.array(n_classes),
        children_left=tree.left.astype(np.intp),
        children_right=np.where(is_leaf, LEAF, tree.left + 1).astype(np.intp),
        feature=np.where(is_leaf, TREE_UNDEFINED, tree.feature).astype(np.intp),
        threshold=np.where(is_leaf, TREE_UNDEFINED, tree.threshold),
        missing_go_to_left=tree.missing_left.astype(np.uint8),
        value=np.stack(padded_values, axis=1),
        impurity=tree.impurity.copy(),
        n_node_samples=tree.count.copy(),
        weighted_n_node_samples=tree.weight.copy(),
    )
