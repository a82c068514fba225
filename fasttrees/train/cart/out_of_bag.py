"""Evaluate each training row with the trees whose sample did not contain it."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from fasttrees.data.feature_matrix import Array, FeatureMatrix, replace_columns
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF
from fasttrees.train.cart.forest import RowSampler
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.utils.typing import Float64Array


def _compute_losses(errors: Array, is_classification: bool) -> Float64Array:
    """Return the 0-1 or squared loss of `errors`, averaged over the targets on the last axis."""
    return np.mean(errors != 0 if is_classification else errors * errors, axis=-1)


class OutOfBagEvaluator:
    """Out-of-bag statistics of a forest. Each `matrix` must hold its training rows, in order."""

    def __init__(self, ensemble: Ensemble, sampler: RowSampler, n_jobs: int | None) -> None:
        self._ensemble = ensemble
        self._n_jobs = n_jobs
        # One bit per tree and row, set if the row is out of bag.
        self._bitmasks = np.array(
            [np.packbits(sampler.sample_rows(tree).counts == 0) for tree in range(len(ensemble))]
        )

    def _iter_leaves(self, matrix: FeatureMatrix) -> Iterator[tuple[slice, Array, Array]]:
        """Yield a row slice, its leaf indices among all nodes, and its out-of-bag mask.

        Both arrays have shape (n_batch_rows, n_trees).
        """
        for rows, leaves in self._ensemble._iter_leaf_indices(matrix, self._n_jobs):
            bits = np.unpackbits(self._bitmasks[:, rows.start // 8 :], axis=1, count=len(leaves))
            yield rows, leaves, bits.T.astype(bool)

    def matches_leaf_counts(self, matrix: FeatureMatrix) -> bool:
        """Return whether the in-bag rows of `matrix` reproduce the row count of every leaf."""
        trees = self._ensemble._trees
        remaining_counts = np.where(trees.left == LEAF, trees.count, 0)
        for _, leaves, is_out_of_bag in self._iter_leaves(matrix):
            np.subtract.at(remaining_counts, leaves[~is_out_of_bag], 1)
        return not remaining_counts.any()

    def compute_means(self, matrix: FeatureMatrix, node_values: sparse.csr_array) -> Float64Array:
        """Average `node_values` over each row's out-of-bag leaves; NaN if there are none."""
        n_nodes, n_values = node_values.shape
        means = np.empty((matrix.n_rows, n_values))
        for rows, leaves, is_out_of_bag in self._iter_leaves(matrix):
            tree_counts = is_out_of_bag.sum(axis=1)
            indptr = np.append(0, tree_counts.cumsum())
            leaf_indicator = sparse.csr_array(
                (np.ones(indptr[-1]), leaves[is_out_of_bag], indptr), (len(leaves), n_nodes)
            )
            sums = (leaf_indicator @ node_values).toarray()
            means[rows] = sums / np.where(tree_counts > 0, tree_counts, np.nan)[:, None]
        return means

    def compute_staged_losses(
        self, matrix: FeatureMatrix, y: Array, outputs: OutputLayout
    ) -> Float64Array:
        """Return the mean loss of the first 1, 2, ... trees, over the rows they left out of bag."""
        leaf_values = self._ensemble._trees.build_leaf_matrix(outputs.width)
        loss_sums = np.zeros(len(self._ensemble))
        row_counts = np.zeros(len(self._ensemble))
        for rows, leaves, is_out_of_bag in self._iter_leaves(matrix):
            value_sums = np.zeros((len(leaves), outputs.width))
            tree_counts = np.zeros((len(leaves), 1))
            losses = np.zeros(len(leaves))
            for tree in range(len(self._ensemble)):
                updated = np.flatnonzero(is_out_of_bag[:, tree])
                value_sums[updated] += leaf_values[leaves[updated, tree]].toarray()
                tree_counts[updated] += 1
                predictions = outputs.compute_predictions(
                    value_sums[updated] / tree_counts[updated]
                )
                losses[updated] = _compute_losses(
                    predictions - y[rows][updated], outputs.is_classification
                )
                loss_sums[tree] += losses.sum()
                row_counts[tree] += np.count_nonzero(tree_counts)
        return loss_sums / np.where(row_counts > 0, row_counts, np.nan)

    def _compute_tree_losses(
        self, matrix: FeatureMatrix, y: Array, node_predictions: Array, is_classification: bool
    ) -> Float64Array:
        """Return the error rate or mean squared error of each tree that has out-of-bag rows."""
        loss_sums = np.zeros(len(self._ensemble))
        row_counts = np.zeros(len(self._ensemble))
        for rows, leaves, is_out_of_bag in self._iter_leaves(matrix):
            errors = node_predictions[leaves] - y[rows, None]
            losses = _compute_losses(errors, is_classification)
            loss_sums += losses.sum(axis=0, where=is_out_of_bag)
            row_counts += is_out_of_bag.sum(axis=0)
        has_rows = row_counts > 0
        return loss_sums[has_rows] / row_counts[has_rows]

    def compute_permutation_importances(
        self, matrix: FeatureMatrix, y: Array, outputs: OutputLayout, seed: int
    ) -> Float64Array:
        """Return the loss increase from permuting each feature, of shape (n_features, n_trees)."""
        trees = self._ensemble._trees
        predictions = np.concatenate([outputs.predict_nodes(tree) for tree in trees.iter_trees()])
        baseline = self._compute_tree_losses(matrix, y, predictions, outputs.is_classification)
        rng = np.random.default_rng(seed)
        importances = np.zeros((matrix.n_features, len(baseline)))
        for feature in np.unique(trees.feature[trees.feature >= 0]).tolist():
            column = rng.permutation(matrix.get_column(feature))
            permuted = replace_columns(matrix, {feature: column})
            losses = self._compute_tree_losses(permuted, y, predictions, outputs.is_classification)
            importances[feature] = losses - baseline
        return importances
