"""The likelihoods of BART: Gaussian for regression, and probit for binary classification."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from fasttrees.data.binning.binned_matrix import to_dense_bins
from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.bart.residuals import sum_squared_residuals
from fasttrees.kernels.binning.layout import MISSING_BIN, NUMERIC
from fasttrees.model.links import IDENTITY, PROBIT, Link
from fasttrees.train.boosting.losses import LogLoss, Loss, SquaredError
from fasttrees.train.training_data import MIN_RELATIVE_WEIGHT, Targets, TrainingData
from fasttrees.utils.typing import Float32Array, Float64Array

# Size limits of the linear fit that calibrates the prior on sigma.
MAX_LINEAR_FIT_ROWS = 5000
MAX_LINEAR_FIT_COLUMNS = 200
MAX_ONE_HOT_BINS = 32
# Lower bound of the chi-squared quantile in that prior, which underflows for a tiny sigma_df.
MIN_CHI2_QUANTILE = 1e-6
# Lower bound of the sigma estimate, relative to the range of y, because residuals are float32.
MIN_SIGMA = 1e-6
# expit(LOGIT_PER_PROBIT * x) approximates the normal CDF at x.
LOGIT_PER_PROBIT = 1.7


class SurrogateLoss(NamedTuple):
    """The boosting problem that stands for a likelihood when trees are initialized."""

    loss: Loss
    y: Array
    score_scale: float  # the raw boosting score that corresponds to a sum of trees of 1


class Likelihood(Protocol):
    """The model of y given the sum of trees. A raw prediction is `base + value_scale * sum`."""

    link: Link
    base: float
    value_scale: float
    sigma_scale: float  # converts the sampler's sigma to the units of y and sample_weight
    prior_half_range: float  # k prior standard deviations of the sum of trees
    initial_sum: float  # the sum of trees before any tree has a split
    weights: Float64Array | None  # sample weights, normalized to mean 1

    def get_initial_targets(self) -> Float64Array:
        """Return the target of the sum of trees for each row, at the start of a chain."""

    def get_surrogate_loss(self) -> SurrogateLoss:
        """Return the boosting problem for init="greedy"."""

    def draw_noise(
        self,
        residuals: Float32Array,
        weights: Float32Array,
        targets: Float64Array,
        rng: np.random.Generator,
    ) -> float:
        """Draw all variables other than the trees, and return the noise standard deviation.

        Latent variables are updated in place, in `targets` and `residuals`.
        """


def _build_design_columns(data: TrainingData, rows: Array) -> list[Array]:
    """Return an intercept and the regressors, or only the intercept if there are too many.

    Bin indices replace the feature values, which can be infinite and which a Dataset discards.
    """
    intercept = np.ones(len(rows))
    design_columns: list[Array] = [intercept]
    column_infos = data.bin_mapper.columns[: MAX_LINEAR_FIT_COLUMNS + 1]
    for column_info, column_bins in zip(column_infos, to_dense_bins(data.bins), strict=False):
        bins = column_bins[rows]
        if column_info["first_category"] == NUMERIC:
            design_columns.append(bins / 256)
            is_missing = bins == MISSING_BIN
            if is_missing.any():
                design_columns.append(is_missing)
        elif column_info["n_bins"] <= MAX_ONE_HOT_BINS:
            design_columns += [bins == bin_index for bin_index in np.unique(bins)[1:]]
    if len(design_columns) > min(MAX_LINEAR_FIT_COLUMNS, len(rows) // 2):
        return [intercept]
    return design_columns


def _estimate_sigma(data: TrainingData, y: Float64Array, weights: Float64Array | None) -> float:
    """Return the residual standard deviation of a weighted least-squares fit to `y`."""
    rows = np.linspace(0, len(y) - 1, min(len(y), MAX_LINEAR_FIT_ROWS)).astype(np.int64)
    sqrt_weights = np.ones(len(rows)) if weights is None else np.sqrt(weights[rows])
    design = np.column_stack(_build_design_columns(data, rows)) * sqrt_weights[:, None]
    targets = y[rows] * sqrt_weights
    # einsum avoids BLAS, whose threads would start and then spin while the chains run.
    gram_matrix = np.einsum("ij,ik", design, design)
    moments = np.einsum("ij,i", design, targets)
    coefficients, _, rank, _ = np.linalg.lstsq(gram_matrix, moments)
    residuals = targets - np.einsum("ij,j", design, coefficients)
    variance = np.sum(residuals**2) / max(len(rows) - rank, 1)
    # Round to 3 digits, because the last bits depend on the number of BLAS threads.
    return float(f"{variance**0.5:.3g}")


class GaussianLikelihood:
    """Normal noise with variance sigma ** 2 / weight. Targets are scaled to [-0.5, 0.5]."""

    link = IDENTITY
    prior_half_range = 0.5

    def __init__(self, data: TrainingData, sigma_df: float, sigma_quantile: float) -> None:
        self.base = float(data.y.min() / 2 + data.y.max() / 2)
        self.value_scale = float(np.ptp(data.y))
        self._y = (data.y - self.base) / (self.value_scale or 1)
        self.weights: Float64Array | None = None
        self.sigma_scale = self.value_scale
        if data.weights is not None:
            self.weights = np.maximum(data.weights / data.weights.mean(), MIN_RELATIVE_WEIGHT)
            self.sigma_scale *= float(data.weights.mean()) ** 0.5
        self.initial_sum = float(np.average(self._y, weights=self.weights))
        sigma_estimate = max(_estimate_sigma(data, self._y, self.weights), MIN_SIGMA)
        chi2_quantile = max(special.chdtri(sigma_df, sigma_quantile), MIN_CHI2_QUANTILE)
        self._prior_sum_squares = sigma_estimate**2 * chi2_quantile
        self._posterior_df = sigma_df + len(self._y)

    def get_initial_targets(self) -> Float64Array:
        return self._y

    def get_surrogate_loss(self) -> SurrogateLoss:
        return SurrogateLoss(SquaredError(Targets(self._y)), self._y, score_scale=1.0)

    def draw_noise(
        self,
        residuals: Float32Array,
        weights: Float32Array,
        targets: Float64Array,
        rng: np.random.Generator,
    ) -> float:
        sum_squares = self._prior_sum_squares + sum_squared_residuals(residuals, weights)
        return (sum_squares / rng.chisquare(self._posterior_df)) ** 0.5


class ProbitLikelihood:
    """Albert and Chib's latent normal variable, which is positive exactly when y is 1."""

    link = PROBIT
    value_scale = 1.0
    sigma_scale = 1.0
    prior_half_range = 3.0
    initial_sum = 0.0
    weights: Float64Array | None = None

    def __init__(self, y: Array) -> None:
        self._y = y
        self._signs = 2.0 * y - 1
        self.base = float(special.ndtri((np.count_nonzero(y) + 0.5) / (len(y) + 1)))

    def get_initial_targets(self) -> Float64Array:
        return np.zeros(len(self._y))

    def get_surrogate_loss(self) -> SurrogateLoss:
        return SurrogateLoss(LogLoss(np.arange(2), 2), self._y, score_scale=LOGIT_PER_PROBIT)

    def draw_noise(
        self,
        residuals: Float32Array,
        weights: Float32Array,
        targets: Float64Array,
        rng: np.random.Generator,
    ) -> float:
        residuals = residuals[: len(targets)]  # a view without the padding rows
        tree_sums = targets - residuals
        margins = (tree_sums + self.base) * self._signs
        # Draw a truncated normal. Most untruncated draws already have the correct sign, so only
        # the rejected ones use the slower inverse CDF.
        noise = rng.standard_normal(len(targets))
        rejected = np.flatnonzero(margins + noise < 0)
        log_tails = special.log_ndtr(margins[rejected]) - rng.standard_exponential(len(rejected))
        noise[rejected] = -special.ndtri_exp(log_tails)
        residuals[:] = noise * self._signs
        np.add(tree_sums, residuals, out=targets)
        return 1.0
