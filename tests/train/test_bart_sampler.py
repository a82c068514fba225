"""Tests that the BART sampler has the stationary distribution that the model defines."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from fasttrees import BARTClassifier, BARTRegressor
from fasttrees.train.bart.dirichlet_prior import DirichletSplitPrior
from fasttrees.train.bart.likelihoods import GaussianLikelihood
from tests.helpers import make_mixed_frame, make_regression_data

# A huge k forces all leaf values to 0, so the likelihood does not depend on the tree structure.
PRIOR_ONLY_PARAMS = {"k": 1e9}
MAX_LEAF_COUNT = 12


def compute_leaf_count_prior(alpha, beta, depth=0):
    """Return the prior probability of each leaf count below MAX_LEAF_COUNT."""
    probabilities = np.zeros(MAX_LEAF_COUNT)
    split_probability = alpha / (1 + depth) ** beta
    if depth < MAX_LEAF_COUNT:
        child_prior = compute_leaf_count_prior(alpha, beta, depth + 1)
        probabilities += split_probability * np.convolve(child_prior, child_prior)[:MAX_LEAF_COUNT]
    probabilities[1] += 1 - split_probability
    return probabilities


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "beta"), [(0.95, 2.0), (0.6, 1.0)])
def test_leaf_counts_follow_the_prior_without_a_likelihood(alpha, beta):
    X, y = make_regression_data(8000, 40)
    mcmc_params = {"n_burn": 100, "n_draws": 400, "thin": 3, "n_chains": 1}
    model = BARTRegressor(alpha=alpha, beta=beta, init="root", **mcmc_params, **PRIOR_ONLY_PARAMS)
    ensemble = model.fit(X, y).ensemble_
    n_leaves = (ensemble._trees.size[ensemble._draws.tree_indices].ravel() + 1) // 2
    frequencies = np.bincount(n_leaves, minlength=MAX_LEAF_COUNT)[:MAX_LEAF_COUNT] / len(n_leaves)
    assert_allclose(frequencies, compute_leaf_count_prior(alpha, beta), atol=0.01)


def test_feature_prior_does_not_depend_on_the_number_of_binned_columns():
    values, y = make_regression_data(3000, 3)
    X = pd.DataFrame({"fine": values[:, 0], "coarse": values[:, 1].round(1), "constant": 0})
    X["category"] = [f"category {row % 300}" for row in range(3000)]
    params = {"n_burn": 50, "n_draws": 300, "n_chains": 1, "beta": 50}
    model = BARTRegressor(max_bins=3000, **params, **PRIOR_ONLY_PARAMS).fit(X, y)
    assert_allclose(model.feature_importances_, [1 / 3, 1 / 3, 0, 1 / 3], atol=0.02)


def enumerate_rules(column, threshold_range):
    """Yield each rule's prior probability, left row mask and the children's threshold ranges."""
    if column.dtype == "category":
        categories = list(column.cat.categories)
        subsets = [
            subset
            for size in range(1, len(categories))
            for subset in itertools.combinations(categories, size)
        ]
        for subset in subsets:
            yield 1 / len(subsets), column.isin(subset).values, (None, None)
        return
    values = np.unique(column.dropna())
    if threshold_range is None:
        threshold_range = range(len(values) if column.hasnans else len(values) - 1)
    for index, missing_left in itertools.product(threshold_range, (False, True)):
        is_left = (column <= values[index]) | (column.isna() & missing_left)
        child_ranges = range(threshold_range.start, index), range(index + 1, threshold_range.stop)
        yield 0.5 / len(threshold_range), is_left.values, child_ranges


def compute_partition_prior(X, row_mask, threshold_ranges, depth):
    """Return the prior mass of all trees without empty leaves, by their partition of the rows."""
    split_probability = 0.95 / (1 + depth)
    single_leaf = frozenset([tuple(np.flatnonzero(row_mask))])
    masses = collections.Counter({single_leaf: 1 - split_probability})
    for name in X:
        rules = enumerate_rules(X[name], threshold_ranges.get(name))
        for rule_probability, is_left, child_ranges in rules:
            child_masks = row_mask & is_left, row_mask & ~is_left
            if not all(mask.any() for mask in child_masks):
                continue
            left_prior, right_prior = (
                compute_partition_prior(X, mask, threshold_ranges | {name: child_range}, depth + 1)
                for mask, child_range in zip(child_masks, child_ranges, strict=True)
            )
            node_mass = split_probability * rule_probability / X.shape[1]
            for left, right in itertools.product(left_prior, right_prior):
                masses[left | right] += node_mass * left_prior[left] * right_prior[right]
    return masses


SMALL_FRAMES = {
    "numeric": {"a": [0, 1, 2, 3, 4, 4]},
    "missing": {"a": [0, 1, np.nan, 0, 1], "b": [0, 0, 0, 1, 1]},
    "categorical": {"a": pd.Categorical(list("xyzxy")), "b": [0, 0, 0, 1, 1]},
}


@pytest.mark.slow
@pytest.mark.parametrize("frame_name", SMALL_FRAMES)
@pytest.mark.parametrize("is_weighted", [pytest.param(False, marks=pytest.mark.slow), True])
def test_partition_frequencies_of_one_tree_match_the_exact_posterior(frame_name, is_weighted):
    X = pd.DataFrame(SMALL_FRAMES[frame_name])
    y = np.array([-0.5, 0.1, 0.5, 0.3, -0.2, 0.0])[: len(X)]
    weights = np.array([4.0, 0.3, 1.0, 2.0, 0.5, 1.0])[: len(X)] if is_weighted else None
    n_draws = 15_000
    fixed_sigma_params = {"sigma_df": 1e12, "sigma_quantile": 0.5}
    mcmc_params = {"n_burn": 100, "n_draws": n_draws, "thin": 5, "n_chains": 1}
    model = BARTRegressor(n_estimators=1, beta=1, k=1, **fixed_sigma_params, **mcmc_params)
    model.fit(X, y, weights)

    noise_variances = model.sigma_.mean() ** 2 / (weights if is_weighted else np.ones(len(y)))
    leaf_variance = 0.25
    posterior = compute_partition_prior(X, np.ones(len(y), bool), {}, 0)
    for partition in posterior:
        for rows in map(list, partition):
            covariance = np.diag(noise_variances[rows]) + leaf_variance
            posterior[partition] *= stats.multivariate_normal(cov=covariance).pdf(y[rows])

    frequencies = collections.Counter()
    draw_counts = np.bincount(model.ensemble_._draws.tree_indices.ravel())
    for row_leaves, draw_count in zip(model.apply(X).T.tolist(), draw_counts, strict=True):
        partition = frozenset(
            tuple(row for row, row_leaf in enumerate(row_leaves) if row_leaf == leaf)
            for leaf in set(row_leaves)
        )
        frequencies[partition] += draw_count / n_draws
    assert frequencies.keys() <= posterior.keys()
    errors = [frequencies[key] - mass / posterior.total() for key, mass in posterior.items()]
    total_variation_distance = np.abs(errors).sum() / 2
    assert total_variation_distance < 0.035


@pytest.mark.bounds_checked
@settings(max_examples=25)
@given(
    n_rows=st.sampled_from([5, 300, 4500]),
    n_trees=st.sampled_from([1, 7]),
    init=st.sampled_from(["root", "greedy"]),
    log_weight_std=st.sampled_from([0, 1, 5]),
    max_bins=st.sampled_from([16, 700]),
)
def test_residuals_counts_and_weights_are_consistent_with_the_trees(
    n_rows, n_trees, init, log_weight_std, max_bins
):
    X, y = make_mixed_frame(n_rows)
    X["category"] = [f"category {row % 300}" for row in range(n_rows)]
    weights = np.random.default_rng(0).lognormal(0, log_weight_std, n_rows)
    params = {"n_burn": 300, "n_draws": 3, "n_chains": 1, "beta": 0.5, "init": init}
    model = BARTRegressor(n_estimators=n_trees, max_bins=max_bins, **params)
    recorded_residuals = []
    draw_noise = GaussianLikelihood.draw_noise

    def record_residuals(likelihood, residuals, *args):
        recorded_residuals.append(residuals)
        return draw_noise(likelihood, residuals, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaussianLikelihood, "draw_noise", record_residuals)
        model.fit(X, y, weights)
    residuals = recorded_residuals[-1][:n_rows] / weights * weights.mean() * np.ptp(y)
    assert_allclose(residuals, y - model.predict_draws(X)[-1], atol=1e-3)
    for tree, row_leaves in zip(model.ensemble_, model.apply(X).T, strict=True):
        is_leaf = tree.left < 0
        leaf_counts = np.bincount(row_leaves, minlength=len(is_leaf))
        leaf_weights = np.bincount(row_leaves, weights, minlength=len(is_leaf))
        assert_array_equal(leaf_counts, np.where(is_leaf, tree.count, 0))
        assert_allclose(leaf_weights, np.where(is_leaf, tree.weight, 0), rtol=1e-4)


def test_probit_posterior_of_a_constant_matches_quadrature():
    y = np.arange(12) < 2
    model = BARTClassifier(n_estimators=3, n_draws=4000, n_chains=1).fit(np.zeros((12, 1)), y)
    raw_grid = np.linspace(-8, 8, 2001)
    probabilities = special.ndtr(raw_grid)
    prior_density = stats.norm(model.ensemble_.base, 1.5).pdf(raw_grid)
    density = prior_density * probabilities**2 * (1 - probabilities) ** 10
    draws = model.predict_draws([[0]])
    for power in (1, 2):
        expected = np.average(probabilities**power, weights=density)
        assert np.mean(draws**power) == pytest.approx(expected, rel=0.05)


def test_sigma_posterior_matches_quadrature():
    y = np.array([-0.5, -0.1, 0.0, 0.2, 0.3, 0.5])
    model = BARTRegressor(n_estimators=3, n_draws=5000, n_chains=1).fit(np.zeros((6, 1)), y)
    prior = stats.invgamma(1.5, scale=y.var(ddof=1) * stats.chi2(3).ppf(0.1) / 2)
    assert prior.cdf(y.var(ddof=1)) == pytest.approx(0.9)
    variances = np.linspace(0.002, 3, 1500)
    likelihoods = [
        stats.multivariate_normal(cov=variance * np.eye(6) + 1 / 16).pdf(y)
        for variance in variances
    ]
    expected = np.average(variances**0.5, weights=likelihoods * prior.pdf(variances))
    assert model.sigma_.mean() == pytest.approx(expected, rel=0.02)


def test_dirichlet_sampler_preserves_its_prior():
    """Split counts that are simulated from the probabilities leave the prior stationary."""
    rng = np.random.default_rng(0)
    prior = DirichletSplitPrior(2)
    probabilities = np.full(2, 0.5)
    products = []
    for _ in range(20_000):
        split_counts = rng.multinomial(2, probabilities / probabilities.sum())
        probabilities = prior.draw_probabilities(split_counts, rng)
        products.append(probabilities[0] * probabilities[1])
    beta_quantiles = stats.beta(0.5, 1).ppf((np.arange(2000) + 0.5) / 2000)
    alphas = beta_quantiles / (1 - beta_quantiles)
    assert np.mean(products) == pytest.approx(np.mean(alphas / (4 * alphas + 2)), rel=0.15)
