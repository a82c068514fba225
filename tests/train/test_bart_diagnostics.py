"""Tests of R-hat, the effective sample size, and the chain length that is selected from them."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from fasttrees.train.bart.chain_length import compute_sweep_budget, plan_longer_run
from fasttrees.train.bart.chains import McmcParams
from fasttrees.train.bart.diagnostics import compute_bulk_ess, compute_r_hat

FIRST_RUN = McmcParams(
    n_trees=200,
    n_burn=500,
    n_draws=250,
    thin=2,
    n_chains=4,
    is_greedy=False,
    is_sparse=False,
    alpha=0.95,
    beta=2.0,
    k=2.0,
    seed=0,
)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_r_hat_and_ess_of_autoregressive_chains(correlation):
    innovations = np.random.default_rng(0).normal(size=(20, 4, 2000))
    draws = signal.lfilter([1], [1, -correlation], innovations)
    expected_ess = 8000 * (1 - correlation) / (1 + correlation)
    assert compute_r_hat(draws).max() < 1.02
    assert np.median(compute_bulk_ess(draws)) == pytest.approx(expected_ess, rel=0.1)

    draws[:, 0] += 2 * draws.std()  # shift the first chain
    assert compute_r_hat(draws).min() > 1.25
    assert compute_bulk_ess(draws).max() < 30


def test_r_hat_matches_arviz_for_different_scales_locations_and_ties():
    innovations = np.random.RandomState(0).normal(size=(4, 4, 251))
    draws = signal.lfilter([1], [1, -0.8], innovations)
    draws[1, 0] *= 4  # only the folded R-hat detects this
    draws[2, 0] += 2
    draws[3] = draws[3].round()
    expected = [
        1.0560031,
        1.1976239,
        1.1883503,
        1.0112596,
    ]  # computed with ArviZ
    assert_allclose(compute_r_hat(draws), expected, rtol=1e-6)


def test_constant_chains_have_mixed_only_if_they_are_equal():
    draws = np.ones((2, 4, 10))
    draws[1, 0] = 2
    equal_r_hat, distinct_r_hat = compute_r_hat(draws)
    assert equal_r_hat == 1
    assert 100 < distinct_r_hat < math.inf


def test_longer_run_scales_burn_in_and_thinning_within_the_remaining_sweeps():
    assert plan_longer_run(FIRST_RUN, 1.15, 19_000) == FIRST_RUN._replace(n_burn=3000, thin=12)
    assert plan_longer_run(FIRST_RUN, 1.15, 3500) == FIRST_RUN._replace(n_burn=1500, thin=6)


@pytest.mark.parametrize(
    ("r_hat", "remaining_sweeps"), [(1.1, 19_000), (math.nan, 19_000), (2, 19_000), (1.11, 1999)]
)
def test_no_longer_run_if_it_is_unnecessary_or_exceeds_the_budget(r_hat, remaining_sweeps):
    assert plan_longer_run(FIRST_RUN, r_hat, remaining_sweeps) is None


def test_sweep_budget_decreases_with_the_row_count():
    assert compute_sweep_budget(FIRST_RUN, 100) == 20 * FIRST_RUN.n_sweeps
    assert compute_sweep_budget(FIRST_RUN, 100_000) < 2 * FIRST_RUN.n_sweeps
