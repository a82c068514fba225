"""Quantile regression forests (Meinshausen, 2006) and conformal prediction intervals."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fasttrees.utils.typing import Float64Array

WEIGHT_BATCH_SIZE = 2**22  # target for the nonzeros of one batch's matrix of neighbor weights
SIZE_ESTIMATE_ROWS = 99  # rows from which the nonzeros per row are estimated
# Fraction of the mean standard deviation that is added to each row's, so that a row whose
# neighbors all have the same target does not get an interval of zero width.
STD_FLOOR_FRACTION = 0.25
RANK_TOLERANCE = 1e-9  # absorbs rounding errors in cumulative weights and ranks
INTERVAL_MARGIN = 1e-6  # keeps a discrete target that equals a limit inside the interval


def _compute_std(moments: Float64Array) -> Float64Array:
    return np.sqrt(np.maximum(moments[:, 1] - moments[:, 0] ** 2, 0))


@dataclass(frozen=True, eq=False)
class QuantileForest:
    """The training targets in each leaf. A row's neighbors are the training rows in its leaves.

    Arguments named `leaves` have shape (n_rows, n_trees) and index the nodes of all trees.
    """

    y: Float64Array  # the training targets, sorted
    leaf_weights: sparse.csr_array  # (n_nodes, len(y)): each target's fraction of the leaf's weight
    scaled_residuals: Float64Array  # sorted out-of-bag residuals / (neighbor std + std_floor)
    std_floor: float

    @classmethod
    def from_leaf_weights(cls, y: Float64Array, row_weights: sparse.csr_array) -> "QuantileForest":
        """Build an uncalibrated forest from `row_weights` of shape (n_nodes, len(y))."""
        order = np.argsort(y, kind="stable")
        ranks = np.argsort(order)
        leaf_totals = np.repeat(row_weights.sum(axis=1), np.diff(row_weights.indptr))
        fractions = row_weights.data / leaf_totals
        csr_arrays = (fractions, ranks[row_weights.indices], row_weights.indptr)
        return cls(
            y=y[order],
            leaf_weights=sparse.csr_array(csr_arrays, row_weights.shape),
            scaled_residuals=np.zeros(0),
            std_floor=0.0,
        )

    @functools.cached_property
    def moments(self) -> Float64Array:
        """The mean and mean square of each node's median-centered targets: (n_nodes, 2)."""
        centered = self.y - self.y[len(self.y) // 2]
        return self.leaf_weights @ np.stack([centered, centered * centered], axis=1)

    def calibrate_intervals(
        self, residuals: Float64Array, moments: Float64Array
    ) -> "QuantileForest":
        """Return a copy calibrated on each training row's out-of-bag residual and mean moments.

        The residual is NaN for a row that is in the bootstrap sample of every tree.
        """
        has_residual = ~np.isnan(residuals)
        stds = _compute_std(moments[has_residual])
        std_floor = STD_FLOOR_FRACTION * float(stds.sum()) / max(len(stds), 1)
        if std_floor == 0:
            std_floor = float(self.y.std()) or 1.0
        scaled_residuals = np.sort(residuals[has_residual] / (stds + std_floor))
        return dataclasses.replace(self, scaled_residuals=scaled_residuals, std_floor=std_floor)

    def predict_quantiles(
        self, leaves: NDArray[np.integer], quantiles: Float64Array
    ) -> Float64Array:
        """Return the smallest target whose cumulative neighbor weight reaches each quantile."""
        n_rows, n_trees = leaves.shape
        leaf_sizes = np.diff(self.leaf_weights.indptr)[leaves[:SIZE_ESTIMATE_ROWS]]
        neighbors_per_row = min(len(self.y), n_trees * int(leaf_sizes.mean() + 1))
        batch_size = max(1, WEIGHT_BATCH_SIZE // neighbors_per_row)
        predictions = np.empty((n_rows, len(quantiles)))
        for start in range(0, n_rows, batch_size):
            rows = slice(start, start + batch_size)
            weights = self._compute_neighbor_weights(leaves[rows])
            cumulative_weights = np.append(0, np.cumsum(weights.data))
            row_starts = weights.indptr[:-1, None]
            row_stops = weights.indptr[1:, None]
            thresholds = cumulative_weights[row_starts] + quantiles - RANK_TOLERANCE
            entries = np.searchsorted(cumulative_weights, thresholds) - 1
            entries = np.clip(entries, row_starts, row_stops - 1)
            predictions[rows] = self.y[weights.indices[entries]]
        return predictions

    def _compute_neighbor_weights(self, leaves: NDArray[np.integer]) -> sparse.csr_array:
        """Return the mean of `leaf_weights` over each row's leaves, with sorted indices."""
        n_rows, n_trees = leaves.shape
        indptr = np.arange(n_rows + 1) * n_trees
        csr_arrays = (np.full(leaves.size, 1 / n_trees), leaves.ravel(), indptr)
        leaf_indicators = sparse.csr_array(csr_arrays, (n_rows, self.leaf_weights.shape[0]))
        weights = leaf_indicators @ self.leaf_weights
        weights.sort_indices()
        return weights

    def predict_intervals(
        self, leaves: NDArray[np.integer], predictions: Float64Array, level: float
    ) -> Float64Array:
        """Return conformal intervals around `predictions` with coverage `level`: (n_rows, 2).

        The tail quantiles of `scaled_residuals` are multiplied by each row's neighbor standard
        deviation. The intervals are infinite if there are too few residuals for `level`.
        """
        rank = math.floor((len(self.scaled_residuals) + 1) * (1 - level) / 2 + RANK_TOLERANCE)
        tails = self.scaled_residuals[[rank - 1, -rank]] if rank else np.array([-np.inf, np.inf])
        tails = tails + np.array([-INTERVAL_MARGIN, INTERVAL_MARGIN])
        scales = _compute_std(self.moments[leaves].mean(axis=1)) + self.std_floor
        limits = predictions[:, None] + scales[:, None] * tails
        return np.clip(limits, self.y[0], self.y[-1]) if rank else limits
