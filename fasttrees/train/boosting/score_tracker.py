"""The raw scores, gradients and losses of all rows during a boosting fit."""

import math

import numpy as np
from numpy.typing import DTypeLike

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.boosting.gradients import LOSS_BLOCK_ROWS, ScoreBuffers
from fasttrees.kernels.common.memory import allocate_aligned_zeros, pack_row_mask, round_up
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.training_data import TrainingData, scale_weights
from fasttrees.utils.typing import Float64Array

FLOATS_PER_CACHE_LINE = 8  # each block's loss sums get a cache line, to avoid false sharing


def _transpose_and_pad(values: Array, n_padded_rows: int, dtype: DTypeLike) -> Array:
    padded = allocate_aligned_zeros((*values.shape[1:], n_padded_rows), dtype)
    padded[..., : len(values)] = values.T
    return padded


class ScoreTracker:
    """Allocates the buffers that the gradient kernels fill, and reduces their loss sums.

    Arrays of length 2 are indexed by TRAINING and VALIDATION.
    """

    def __init__(self, data: TrainingData, loss: Loss, baseline: Float64Array) -> None:
        n_rows = len(data.y)
        n_padded_rows = data.bins.shape[1]
        n_scores = len(loss.outputs)
        self.is_validation = np.zeros(n_rows, np.bool_)
        if data.validation_mask is not None:
            self.is_validation = data.validation_mask
        subsets = (~self.is_validation, self.is_validation)
        self.y = _transpose_and_pad(data.y, n_padded_rows, data.y.dtype)

        self.weight_scale: float | None = None
        weights = np.zeros(0, np.float32)
        self.total_weights = np.array([np.count_nonzero(mask) for mask in subsets], np.float64)
        if data.weights is not None:
            scaled_weights, self.weight_scale = scale_weights(data.weights)
            weights = _transpose_and_pad(scaled_weights, n_padded_rows, np.float32)
            self.total_weights = np.array([scaled_weights.sum(where=mask) for mask in subsets])
        self._divisors = np.where(self.total_weights > 0, self.total_weights, np.nan)

        n_terms = len(loss.term_scales)
        self._constant_sums = np.zeros((n_terms, 2))
        constant_terms = loss.compute_constant_term(data.y)
        if constant_terms is not None:
            if data.weights is not None:
                constant_terms *= weights[:n_rows]
            for subset, mask in enumerate(subsets):
                self._constant_sums[:, subset] = constant_terms.sum(axis=-1, where=mask)

        n_blocks = math.ceil(n_padded_rows / LOSS_BLOCK_ROWS)
        self.buffers = ScoreBuffers(
            raw=allocate_aligned_zeros((n_scores, n_padded_rows), np.float64),
            grad_hess=allocate_aligned_zeros((n_scores, 2 * n_padded_rows), np.float32),
            weights=weights,
            subset_masks=np.stack([pack_row_mask(mask) for mask in subsets]),
            losses=allocate_aligned_zeros(
                (n_blocks, round_up(2 * n_terms, FLOATS_PER_CACHE_LINE)), np.float64
            ),
        )
        raw = self.buffers.raw[:, :n_rows]
        if data.init_raw_predictions is not None:
            raw[:] = data.init_raw_predictions[:, loss.outputs].T
        else:
            raw[:] = baseline[loss.outputs, None]
            if data.offsets is not None:
                raw += data.offsets

    def compute_mean_losses(self, block_sums: Float64Array) -> Float64Array:
        """Return each term's mean over both subsets, in units of `Loss.term_scales`.

        The shape is (n_terms, 2), and an empty subset has NaN.
        """
        sums = np.add.reduce(block_sums)[: self._constant_sums.size].reshape(-1, 2)
        return (sums + self._constant_sums) / self._divisors
