"""Linero's sparse Dirichlet prior on the features' split probabilities (JASA 113, 2018)."""

import numpy as np
from scipy import special

from fasttrees.utils.typing import Float64Array, Int64Array

# For p features and concentration c, the hyperprior is c / (c + p) ~ Beta(0.5, 1).
_BETA_QUANTILES = ((np.arange(200) + 0.5) / 200) ** 2
# The corresponding values of c / p, which are equally probable.
_ALPHA_GRID = _BETA_QUANTILES / (1 - _BETA_QUANTILES)


class DirichletSplitPrior:
    """Gibbs sampler for split probabilities with a symmetric Dirichlet(alpha = c / p) prior."""

    def __init__(self, n_features: int) -> None:
        self._alpha = 1.0
        self._log_normalizers = special.gammaln(n_features * _ALPHA_GRID)
        self._log_normalizers -= n_features * special.gammaln(_ALPHA_GRID)

    def draw_probabilities(
        self, split_counts: Int64Array, rng: np.random.Generator
    ) -> Float64Array:
        """Draw the split probabilities given each feature's split count, then update alpha."""
        gamma_shapes = self._alpha + split_counts
        # Gamma variates with a tiny shape underflow, so their logarithms are drawn instead.
        log_probabilities = np.log(rng.standard_gamma(gamma_shapes + 1))
        log_probabilities -= rng.standard_exponential(len(gamma_shapes)) / gamma_shapes
        log_probabilities -= np.logaddexp.reduce(log_probabilities)
        log_posterior = self._log_normalizers + _ALPHA_GRID * log_probabilities.sum()
        self._alpha = _ALPHA_GRID[np.argmax(log_posterior + rng.gumbel(size=len(log_posterior)))]
        return np.exp(log_probabilities)
