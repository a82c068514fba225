"""Rank-normalized convergence diagnostics of Vehtari et al. (2021).

Draws have shape (n_quantities, n_chains, n_draws), with n_draws of at least MIN_DRAWS.
"""

import numpy as np
from scipy import special, stats

from fasttrees.utils.typing import Float64Array

MIN_DRAWS = 4
MAX_R_HAT = 1.1  # of chains that have mixed


def _split_chains(draws: Float64Array) -> Float64Array:
    """Return both halves of each chain as chains. An odd n_draws excludes the middle draw."""
    half_length = draws.shape[2] // 2
    return np.concatenate([draws[:, :, :half_length], draws[:, :, -half_length:]], axis=1)


def _normalize_ranks(draws: Float64Array) -> Float64Array:
    """Replace the draws by the normal scores of their ranks among all chains."""
    ranks = stats.rankdata(draws.reshape(len(draws), -1), axis=1)
    return special.ndtri((ranks - 0.375) / (ranks.shape[1] + 0.25)).reshape(draws.shape)


def _estimate_variances(draws: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return each quantity's within-chain variance, and its estimated posterior variance."""
    n_draws = draws.shape[2]
    within_variance = draws.var(axis=2, ddof=1).mean(axis=1)
    variance_of_means = draws.mean(axis=2).var(axis=1, ddof=1)
    total_variance = within_variance * (n_draws - 1) / n_draws + variance_of_means
    # The lower bound makes the ratio 1 for a constant, and finite for distinct constant chains.
    min_variance = np.finfo(np.float64).eps
    return np.maximum(within_variance, min_variance), np.maximum(total_variance, min_variance)


def compute_r_hat(draws: Float64Array) -> Float64Array:
    """Return the larger of each quantity's rank-normalized and folded split R-hat.

    The first detects chains that differ in location, and the second chains that differ in scale.
    """
    halves = _split_chains(draws)
    folded_halves = np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
    variance_ratios = []
    for values in (halves, folded_halves):
        within_variance, total_variance = _estimate_variances(_normalize_ranks(values))
        variance_ratios.append(total_variance / within_variance)
    return np.sqrt(np.max(variance_ratios, axis=0))


def compute_bulk_ess(draws: Float64Array) -> Float64Array:
    """Return each quantity's bulk effective sample size, at most the total number of draws."""
    halves = _normalize_ranks(_split_chains(draws))
    n_quantities, n_halves, half_length = halves.shape
    within_variance, total_variance = _estimate_variances(halves)
    centered = halves - halves.mean(axis=2, keepdims=True)
    power_spectra = np.abs(np.fft.rfft(centered, 2 * half_length)) ** 2
    autocovariances = np.fft.irfft(power_spectra.mean(axis=1))[:, :half_length] / half_length
    autocorrelations = 1 - (within_variance[:, None] - autocovariances) / total_variance[:, None]
    autocorrelations[:, 0] = 1
    # Geyer's initial monotone sequence: sums of adjacent lags are positive and non-increasing.
    lag_sums = autocorrelations[:, : half_length // 2 * 2].reshape(n_quantities, -1, 2).sum(axis=2)
    autocorrelation_time = 2 * np.minimum.accumulate(lag_sums.clip(0), axis=1).sum(axis=1) - 1
    return n_halves * half_length / np.maximum(autocorrelation_time, 1)
