"""Random-effects estimates for the categories of one feature, from gradients and hessians."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fasttrees.utils.typing import Float64Array, Int64Array

N_FOLDS = 10


def _sum_by_index(indices: Int64Array, values: Float64Array | None, size: int = 0) -> Float64Array:
    return np.bincount(indices, values, size).astype(np.float64, copy=False)


class Signal(NamedTuple):
    """A gradient and a hessian for each training row. A category's effect is its Newton step."""

    gradients: Float64Array
    hessians: Float64Array

    def subtract_steps(self, steps: Float64Array) -> "Signal":
        """Return the signal that remains after each row's raw score moved by its step."""
        return Signal(self.gradients + steps * self.hessians, self.hessians)


class EffectTest(NamedTuple):
    z_score: float  # of the variance between categories, against the hypothesis that there is none
    prior_hessian: float  # the noise variance over the variance of the true effects


class CrossFit(NamedTuple):
    category_values: Float64Array  # estimated from all training rows
    row_values: Float64Array  # estimated, for each training row, from the other folds


class CategoryRows:
    """The category of each training row, with its group and its rank in a random order.

    Rows of one group are dependent, so all rows with the same category and group form one
    observation. They have the same rank, which also determines their cross-fitting fold.
    """

    def __init__(
        self, codes: Int64Array, n_codes: int, groups: Int64Array | None, ranks: Int64Array
    ) -> None:
        self.codes = codes
        self.n_codes = n_codes
        self._ranks = ranks
        self._row_observations = None
        self._observation_codes = codes
        if groups is not None:
            keys, self._row_observations = np.unique(groups * n_codes + codes, return_inverse=True)
            self._observation_codes = keys % n_codes

    @functools.cached_property
    def _fold_codes(self) -> Int64Array:
        return self.codes * N_FOLDS + self._ranks % N_FOLDS

    def _sum_observations(self, values: Float64Array) -> Float64Array:
        if self._row_observations is None:
            return values
        return _sum_by_index(self._row_observations, values)

    def test_effect(self, signal: Signal) -> EffectTest:
        """Estimate the variance of the effects from products of distinct observations."""
        gradients = self._sum_observations(signal.gradients)
        hessians = self._sum_observations(signal.hessians)
        squares = gradients * gradients

        def sum_categories(values: Float64Array) -> Float64Array:
            return _sum_by_index(self._observation_codes, values, self.n_codes)

        square_sums = sum_categories(squares)
        hessian_sums = sum_categories(hessians)
        hessian_sums = np.where(hessian_sums > 0, hessian_sums, np.inf)
        statistic = np.sum((sum_categories(gradients) ** 2 - square_sums) / hessian_sums)
        square_products = np.maximum(square_sums**2 - sum_categories(squares * squares), 0)
        null_std = np.sqrt(2 * np.sum(square_products / hessian_sums**2))
        pair_weight = hessians.sum() - np.sum(sum_categories(hessians * hessians) / hessian_sums)
        # The second condition rejects a statistic that is only the rounding error of the sums.
        if not (min(statistic, null_std) > 0 and pair_weight > 1e-9 * hessians.sum()):
            return EffectTest(0.0, math.inf)
        effect_variance = statistic / pair_weight
        # The squares include the effects, which would overstate the noise of strong categories.
        mean_square = squares.sum() / hessians.sum()
        explained = effect_variance * np.sum(hessians * hessians) / hessians.sum()
        noise_variance = max(mean_square - explained, 0.05 * mean_square)
        return EffectTest(float(statistic / null_std), float(noise_variance / effect_variance))

    def _sum_folds(self, values: Float64Array | None) -> Float64Array:
        sums = _sum_by_index(self._fold_codes, values, self.n_codes * N_FOLDS)
        return sums.reshape(self.n_codes, N_FOLDS)

    def fit_steps(self, signal: Signal, prior_hessian: float) -> CrossFit:
        """Return each category's Newton step, shrunk towards zero."""
        fold_gradients = self._sum_folds(signal.gradients)
        fold_hessians = self._sum_folds(signal.hessians)
        gradient_sums = fold_gradients.sum(axis=1)
        hessian_sums = fold_hessians.sum(axis=1) + prior_hessian
        other_hessians = np.maximum(hessian_sums[:, None] - fold_hessians, prior_hessian)
        out_of_fold = (fold_gradients - gradient_sums[:, None]) / other_hessians
        return CrossFit(-gradient_sums / hessian_sums, out_of_fold.ravel()[self._fold_codes])

    def fit_ordered_steps(self, signal: Signal, prior_hessian: float) -> CrossFit:
        """Return the same steps, but estimate each row's from the observations of lower rank.

        With folds, a row's value is lower if its own target is higher than those of its category.
        Trees recover that from many overlapping encodings; with a shared order they cannot.
        """
        codes = self._observation_codes
        ranks = self._ranks
        if self._row_observations is not None:
            ranks = np.empty_like(codes)
            ranks[self._row_observations] = self._ranks
        order = np.argsort(codes * (ranks.max() + 1) + ranks)
        category_starts = np.searchsorted(codes[order], codes[order])

        def sum_preceding(row_values: Float64Array) -> Float64Array:
            cumulative = np.append(0, np.cumsum(self._sum_observations(row_values)[order]))
            sums = np.empty(len(order))
            sums[order] = cumulative[:-1] - cumulative[category_starts]
            return sums if self._row_observations is None else sums[self._row_observations]

        row_steps = -sum_preceding(signal.gradients) / (
            sum_preceding(signal.hessians) + prior_hessian
        )
        return CrossFit(self.fit_steps(signal, prior_hessian).category_values, row_steps)

    def count_rows(self) -> CrossFit:
        """Return each category's row count. A new row is not counted in it, and no other is."""
        counts = _sum_by_index(self.codes, None, self.n_codes)
        observation_sizes = np.ones(1)
        if self._row_observations is not None:
            observation_sizes = _sum_by_index(self._row_observations, None)[self._row_observations]
        return CrossFit(counts, counts[self.codes] - observation_sizes)

    def estimate_design_effect(self, signal: Signal) -> float:
        """Return the factor by which groups inflate the variance of a category's gradient sum."""
        row_squares = np.sum(signal.gradients**2)
        if self._row_observations is None or not row_squares:
            return 1.0
        return max(1.0, float(np.sum(self._sum_observations(signal.gradients) ** 2) / row_squares))
