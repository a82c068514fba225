"""Select the length of the chains from their R-hat, for n_burn="auto" and thin="auto"."""

import math

from fasttrees.train.bart.chains import McmcParams
from fasttrees.train.bart.diagnostics import MAX_R_HAT

# The budget of one chain over all runs, in trees times rows times sweeps: about 15 s.
MAX_ROW_UPDATES = 25 * 10**9
# It is also limited to this multiple of the sweeps of the first run.
MAX_RELATIVE_SWEEPS = 20
# The fixed cost of a tree update in rows, and the cost of drawing the noise in tree updates.
TREE_OVERHEAD_ROWS = 1000
SWEEP_OVERHEAD_TREES = 30
# The required length grows as (R-hat ** 2 - 1) to this power. It would be 1 for chains that are
# much longer than their autocorrelation time; BART's chains converge more slowly.
LENGTH_EXPONENT = 1.5
# R-hat is noisy and each run starts again, so one long run is cheaper than several short ones.
SAFETY_FACTOR = 3
MIN_LENGTH_FACTOR = 2


def compute_sweep_budget(params: McmcParams, n_rows: int) -> int:
    """Return the maximum number of sweeps per chain, over all runs. `params` is the first run."""
    sweep_cost = (params.n_trees + SWEEP_OVERHEAD_TREES) * (n_rows + TREE_OVERHEAD_ROWS)
    return min(MAX_ROW_UPDATES // sweep_cost, MAX_RELATIVE_SWEEPS * params.n_sweeps)


def plan_longer_run(params: McmcParams, r_hat: float, remaining_sweeps: int) -> McmcParams | None:
    """Return `params` with n_burn and thin multiplied by a factor that should make the chains mix.

    Return None if `r_hat` is NaN or at most MAX_R_HAT, or if that factor would exceed
    `remaining_sweeps`.
    """
    if math.isnan(r_hat) or r_hat <= MAX_R_HAT:
        return None
    required_factor = ((r_hat**2 - 1) / (MAX_R_HAT**2 - 1)) ** LENGTH_EXPONENT
    max_factor = remaining_sweeps // params.n_sweeps
    if max_factor < max(required_factor, MIN_LENGTH_FACTOR):
        return None
    factor = min(math.ceil(SAFETY_FACTOR * required_factor), max_factor)
    return params._replace(n_burn=factor * params.n_burn, thin=factor * params.thin)
