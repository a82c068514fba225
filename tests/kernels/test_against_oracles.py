"""The kernels agree with the reference implementations in tests/oracles.py."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from scipy import sparse

from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from fasttrees.data.binning.bin_mapper import get_bin_upper_bounds
from fasttrees.data.binning.thresholds import compute_bin_thresholds
from fasttrees.kernels.binning.row_major import build_row_major_bins
from fasttrees.kernels.boosting.gradients import ScoreBuffers
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.boosting.splitting import PADDED_BIN_COUNT
from fasttrees.kernels.common.memory import pack_row_mask
from fasttrees.kernels.runtime import acquire_threads
from fasttrees.model.validation import check_ensemble
from fasttrees.train.boosting.shard import (
    FeatureConstraints,
    RowSamplingParams,
    Shard,
    ShardData,
    choose_words_per_block,
)
from fasttrees.utils.parallel import CancellationToken
from tests import oracles
from tests.helpers import make_deterministic_booster

pytestmark = pytest.mark.bounds_checked

random_generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def make_integer_matrix(rng, n_rows, n_columns, max_cardinality):
    """Return integer-valued features. About half of the columns have 20% missing values."""
    cardinalities = rng.integers(1, max_cardinality + 1, n_columns)
    X = rng.integers(0, cardinalities, (n_rows, n_columns)).astype(float)
    X[rng.random(X.shape) < rng.choice([0, 0.2], n_columns)] = np.nan
    return X


def select_weights(weights, is_weighted):
    return weights if is_weighted else np.ones_like(weights)


@given(
    arrays(float, st.tuples(st.integers(1, 600), st.integers(1, 2)), elements=st.floats()),
    st.sampled_from([2, 3, 17, 255, 400]),
    st.sampled_from([np.asarray, sparse.csr_array]),
    random_generators,
)
def test_bins_match_oracle(X, max_bins, convert_input, rng):
    X = np.where(rng.random(X.shape) < rng.choice([0, 0.9]), rng.standard_cauchy(X.shape), X)
    dataset = Dataset(convert_input(X), max_bins=max_bins)
    columns = dataset.bin_mapper.columns
    all_upper_bounds = get_bin_upper_bounds(dataset.bin_mapper)
    for column, upper_bounds, bins in zip(columns, all_upper_bounds, dataset.bins, strict=True):
        thresholds = upper_bounds[1 : column["n_bins"] - 1].tolist()
        values = X[:, column["feature"]]
        expected = [oracles.compute_bin_index(value, thresholds) for value in values]
        assert bins[: len(X)].tolist() == expected
    for feature, values in enumerate(X.T):
        feature_bins = dataset.bins[columns["feature"] == feature, : len(X)].sum(axis=0)
        is_present = ~np.isnan(values)
        n_distinct = len(set(values[is_present]))
        n_used_bins = len(set(feature_bins[is_present]))
        assert n_used_bins == n_distinct or 0.9 * max_bins <= n_used_bins <= max_bins < n_distinct


@given(random_generators, st.integers(2, 300), st.integers(301, 20_000))
def test_bin_counts_are_positive_and_bounded(rng, max_bins, n_values):
    values = np.unique(rng.standard_cauchy(n_values) ** 3)
    (thresholds,) = compute_bin_thresholds([(values, np.ones(len(values), int))], max_bins)
    counts = np.bincount(np.searchsorted(thresholds, values), minlength=len(thresholds) + 1)
    assert len(counts) <= max_bins
    assert 0 < counts.min() <= counts.max() <= 5 * len(values) / (max_bins - 1)


def grow_stump_twice(dataset, grad_hess, is_in_bag, n_threads):
    """Return the grower's state after a second tree, which must not depend on the first."""
    n_columns = len(dataset.bins)
    params = GrowerParams(
        max_leaves=2,
        max_depth=1,
        min_samples_leaf=1,
        min_sum_hessians=0.0,
        category_l2=0.0,
        min_gain=0.0,
        l2=0.0,
        max_delta_step=math.inf,
        shrinkage=1.0,
        n_sampled_features=dataset.bin_mapper.first_column.size - 1,
        max_path_features=0,
    )
    raw = np.zeros((1, len(grad_hess)))
    buffers = ScoreBuffers(
        raw=raw,
        grad_hess=grad_hess.reshape(1, -1),
        weights=np.zeros(0, np.float32),
        subset_masks=pack_row_mask(is_in_bag)[None],
        losses=raw,
    )
    constraints = FeatureConstraints(
        monotonic_signs=np.zeros(n_columns, np.int64),
        interaction_groups=np.zeros((0, 1), np.uint8),
        design_effects=np.zeros(n_columns),
        gain_noise=np.ones(PADDED_BIN_COUNT),
    )
    shard_data = ShardData(
        dataset.bins, dataset.bin_mapper, constraints, RowSamplingParams(), buffers, raw[0]
    )
    pool_bytes = 2**20
    with acquire_threads(n_threads) as threads:
        row_major = build_row_major_bins(threads, dataset.bins, dataset.bin_mapper.columns)
        words_per_block = choose_words_per_block(shard_data, threads.n_threads)
        shard = Shard(
            threads, shard_data, row_major, params.max_leaves, words_per_block, pool_bytes
        )
        for _ in range(2):
            shard.grow_tree(params, 0, CancellationToken())
    return shard.grower


@given(
    random_generators,
    st.integers(1, 700),
    st.sampled_from([1, 5, 32, 33, 70, 300]),
    st.sampled_from([1.0, 0.03]),
    st.sampled_from([1, 2, 3]),
)
def test_histograms_match_oracle(rng, n_rows, n_columns, density, n_threads):
    X = make_integer_matrix(rng, n_rows, n_columns, 400)
    dataset = Dataset(np.where(rng.random(X.shape) < density, X, 0))
    is_in_bag = rng.random(n_rows) < rng.choice([0.1, 1])
    grad_hess = rng.random((dataset.bins.shape[1], 2), np.float32) - np.float32([0.5, -0.1])

    state = grow_stump_twice(dataset, grad_hess, is_in_bag, n_threads)

    root = state.tree.nodes[0]
    scales = np.array([root["gradient_scale"], root["hessian_scale"]])
    scaled = grad_hess[:n_rows][is_in_bag] * scales
    gradients, hessians = ([math.ceil(value) for value in plane] for plane in scaled.T)
    counts = [1] * len(scaled)
    starts = state.workspace.histogram_offsets[:-1]
    bin_counts = dataset.bin_mapper.columns["n_bins"]
    for bins, start, n_bins in zip(dataset.bins, starts, bin_counts, strict=True):
        expected = [
            oracles.compute_cumulative_histogram(bins[:n_rows][is_in_bag], n_bins, plane)
            for plane in (gradients, hessians, counts)
        ]
        assert state.workspace.histogram_pool[0, :, start : start + n_bins].tolist() == expected


@settings(max_examples=120)
@given(random_generators, st.integers(2, 150), st.integers(2, 12), st.booleans(), st.booleans())
def test_each_split_has_the_highest_gain_of_any_leaf(
    rng, n_rows, n_leaves, is_weighted, has_categories
):
    X = np.hstack([make_integer_matrix(rng, n_rows, 1, 5), make_integer_matrix(rng, n_rows, 2, 30)])
    y = rng.normal(size=n_rows)
    weights = select_weights(rng.lognormal(size=n_rows), is_weighted)
    # Sorting the categories finds the best subset only without regularization or size limits.
    categorical_features = [0] if has_categories else []
    l2 = 0 if has_categories else rng.choice([0, 3])
    min_samples_leaf = 1 if has_categories else rng.integers(1, 9)
    model = make_deterministic_booster(
        GradientBoostingRegressor,
        n_estimators=1,
        learning_rate=1,
        max_leaf_nodes=n_leaves,
        min_samples_leaf=min_samples_leaf,
        l2_regularization=l2,
        categorical_features=categorical_features,
    ).fit(X, y, weights)

    tree = model.ensemble_[0]
    gradients = weights * (np.average(y, weights=weights) - y)
    paths = [oracles.compute_decision_path(tree, row) for row in X]
    node_masks = [np.array([node in path for path in paths]) for node in range(len(tree.value))]
    best_gains = [
        oracles.compute_best_gain(
            X[mask], categorical_features, gradients[mask], weights[mask], l2, min_samples_leaf
        )
        for mask in node_masks
    ]
    for node, mask in enumerate(node_masks):
        newton_step = -gradients[mask].sum() / (weights[mask].sum() + l2)
        assert tree.count[node] == mask.sum()
        assert tree.value[node] == pytest.approx(newton_step, abs=1e-5)
        if (left := tree.left[node]) > 0:
            left_mask = node_masks[left][mask]
            gain = oracles.compute_split_gain(left_mask, gradients[mask], weights[mask], l2)
            # The nodes that were leaves when this one was split.
            leaves = [index for index in range(left) if not 0 < tree.left[index] < left]
            expected = pytest.approx(max(best_gains[leaf] for leaf in leaves), rel=1e-4, abs=1e-6)
            assert gain == expected
            assert tree.gain[node] == expected
        elif len(node_masks) < 2 * n_leaves - 1:
            assert best_gains[node] < 1e-6


@given(
    random_generators,
    st.sampled_from([1, 2, 4]),
    st.sampled_from([2, 31, 256, 300]),
    st.sampled_from([3, 40, 600]),
    st.sampled_from([1, 16, 17, 300]),
)
def test_predictions_match_oracle(rng, n_classes, n_leaves, max_cardinality, n_test_rows):
    X = make_integer_matrix(rng, 6000, 4, max_cardinality)
    y = rng.integers(0, n_classes, len(X))
    weights = rng.lognormal(size=len(X))
    model = GradientBoostingClassifier(
        n_estimators=rng.integers(1, 10),
        max_leaf_nodes=n_leaves,
        min_samples_leaf=1,
        subsample=rng.choice([0.5, 1]),
        sampling=rng.choice(["uniform", "gradient"]),
        level_statistics=False,
        categorical_features=[0, 1],
        max_bins=1000,
    )
    sample_weight = weights if rng.random() < 0.5 else None
    model.fit(X, y, sample_weight)
    check_ensemble(model.ensemble_)

    X_test = np.where(rng.random((n_test_rows, 4)) < 0.1, np.nan, X[:n_test_rows])
    X_test[:, 2] += rng.choice([0, 0.5, 0.6], n_test_rows)
    expected = oracles.predict_raw(model.ensemble_, X_test)
    assert_array_equal(model.ensemble_.predict_raw(X_test).reshape(expected.shape), expected)

    true_class_probabilities = model.predict_proba(X)[np.arange(len(X)), y]
    loss = np.average(-np.log(true_class_probabilities), weights=sample_weight)
    assert -model.train_score_[-1] == pytest.approx(loss, rel=1e-5, abs=1e-9)


@given(random_generators, st.integers(1, 3000), st.sampled_from([2, 31, 300]), st.booleans())
def test_leaf_values_are_weighted_quantiles(rng, n_rows, n_leaves, is_weighted):
    X = make_integer_matrix(rng, n_rows, 3, 50)
    quantile = rng.choice([0.5, rng.random()])
    y = rng.normal(size=n_rows).round(rng.integers(4))
    weights = select_weights(rng.integers(1, 4, n_rows), is_weighted)
    model = GradientBoostingRegressor(
        loss="quantile",
        quantile=quantile,
        n_estimators=1,
        max_leaf_nodes=n_leaves,
        min_samples_leaf=1,
        learning_rate=1,
    ).fit(X, y, weights)

    leaves = model.apply(X)[:, 0]
    predictions = model.predict(X)
    for leaf in np.unique(leaves):
        is_in_leaf = leaves == leaf
        leaf_targets = np.repeat(y[is_in_leaf], weights[is_in_leaf])
        expected = np.quantile(leaf_targets, quantile, method="averaged_inverted_cdf")
        assert predictions[is_in_leaf] == pytest.approx(expected)


@given(random_generators, st.integers(1, 3000), st.sampled_from([2, 31, 300]), st.booleans())
def test_gradient_sampling_refits_leaves_on_all_rows(rng, n_rows, n_leaves, is_weighted):
    X = make_integer_matrix(rng, n_rows, 3, 50)
    y = rng.normal(size=n_rows)
    weights = select_weights(rng.lognormal(size=n_rows), is_weighted)
    X[rng.random(X.shape) < 0.002] = np.nan
    model = make_deterministic_booster(
        GradientBoostingRegressor,
        n_estimators=1,
        max_leaf_nodes=n_leaves,
        min_samples_leaf=1,
        learning_rate=1,
        subsample=rng.choice([0.05, 0.8]),
        sampling="gradient",
    ).fit(X, y, weights)

    tree = model.ensemble_[0]
    leaves = model.apply(X)[:, 0]
    leaf_weights = np.bincount(leaves, weights)[leaves]
    leaf_means = np.bincount(leaves, weights * y)[leaves] / leaf_weights
    assert model.predict(X) == pytest.approx(leaf_means, abs=1e-5)
    assert_array_equal(tree.count[leaves], np.bincount(leaves)[leaves])
    assert tree.weight[leaves] == pytest.approx(leaf_weights, rel=1e-5)
    assert tree.count[0] == n_rows
