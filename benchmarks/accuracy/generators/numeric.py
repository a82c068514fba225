"""Regression on numeric features: noise levels, function shapes and table shapes."""

import numpy as np

from benchmarks.accuracy.generators.sampling import (
    add_noise,
    build_problem,
    sample_effects,
    sample_features,
    sample_row_count,
    sample_signal,
    sample_size,
)


def generate_noiseless_smooth(rng):
    features = sample_features(rng, sample_row_count(rng))
    return build_problem(features, sample_signal(rng, features))


def generate_low_noise_steps(rng):
    """Axis-aligned steps on integer features, which one small tree represents exactly."""
    features = rng.integers(20, size=(sample_row_count(rng), 6))
    cell_indices = (features[:, :4] > rng.integers(5, 15, 4)) @ 2 ** np.arange(4)
    return build_problem(features, add_noise(rng, sample_effects(rng, cell_indices), 0.02))


def generate_pure_noise(rng):
    features = sample_features(rng, sample_row_count(rng), 5, 40)
    return build_problem(features, rng.normal(size=len(features)))


def generate_weak_signal(rng):
    features = sample_features(rng, sample_row_count(rng), 10, 40)
    return build_problem(features, add_noise(rng, sample_signal(rng, features), 4))


def generate_tiny_table(rng):
    features = sample_features(rng, sample_row_count(rng, 60, 300))
    return build_problem(features, add_noise(rng, sample_signal(rng, features), 0.4))


def generate_wide_sparse_signal(rng):
    """Five relevant features among hundreds."""
    features = sample_features(rng, sample_row_count(rng, 300, 1_500), 200, 600)
    return build_problem(features, add_noise(rng, sample_signal(rng, features), 0.5))


def generate_dense_linear(rng):
    """Every feature has a small linear effect."""
    features = sample_features(rng, sample_row_count(rng, 1_000, 10_000), 20, 60)
    return build_problem(features, add_noise(rng, features @ rng.normal(size=features.shape[1]), 1))


def generate_collinear_features(rng):
    """Noisy mixtures of five latent variables."""
    latent = rng.normal(size=(sample_row_count(rng, 1_000, 10_000), 5))
    features = rng.normal(latent @ rng.normal(size=(5, sample_size(rng, 15, 50))), 0.2)
    return build_problem(features, add_noise(rng, sample_signal(rng, latent), 0.3))


def generate_spatial_field(rng):
    """A low-noise surface with fine detail over two coordinates, which needs large trees."""
    coordinates = rng.random((sample_row_count(rng, 8_000, 40_000), 2))
    waves = np.sin(coordinates @ rng.normal(0, 20, (2, 30)) + rng.uniform(0, 2 * np.pi, 30))
    return build_problem(coordinates, add_noise(rng, waves.sum(axis=1), 0.1))


def generate_deep_interaction(rng):
    """A product of five features, with weak main effects."""
    features = rng.uniform(-0.6, 1, (sample_row_count(rng, 4_000), 8))
    return build_problem(features, add_noise(rng, 20 * features[:, :5].prod(axis=1), 0.2))


def generate_informative_missing_values(rng):
    """A third of the values are missing, and missingness in two columns has its own effect."""
    features = sample_features(rng, sample_row_count(rng))
    is_missing = rng.random(features.shape) < 0.33
    means = sample_signal(rng, features) + 1.5 * (is_missing[:, 0] ^ is_missing[:, 4])
    return build_problem(np.where(is_missing, np.nan, features), add_noise(rng, means, 0.3))


def generate_rare_indicators(rng):
    """Binary features that are set in about 1% of the rows, a fifth of them with an effect."""
    row_count = sample_row_count(rng, 2_000, 15_000)
    column_count = sample_size(rng, 60, 200)
    features = rng.random((row_count, column_count)) < rng.uniform(0.002, 0.02, column_count)
    means = features[:, ::5] @ rng.normal(0, 3, features[:, ::5].shape[1])
    return build_problem(features.astype(np.float32), add_noise(rng, means, 0.5))


def generate_heavy_tailed_features(rng):
    """The target is linear in log-normal features, so their tails hold much of the variance."""
    features = np.exp(sample_features(rng, sample_row_count(rng, 2_000)))
    return build_problem(features, add_noise(rng, features[:, :3].sum(axis=1), 0.5))


def generate_extreme_scales(rng):
    """Feature scales from 1e-8 to 1e8, a constant column, and a target far from zero."""
    features = sample_features(rng, sample_row_count(rng))
    y = 1e5 + add_noise(rng, sample_signal(rng, features), 0.3)
    return build_problem(features * np.logspace(-8, 8, features.shape[1]), y, {"constant": 1.0})


def generate_skewed_weights(rng):
    """Log-normal sample weights that are unrelated to the noise."""
    features = sample_features(rng, sample_row_count(rng))
    y = add_noise(rng, sample_signal(rng, features), 0.7)
    return build_problem(features, y, sample_weight=rng.lognormal(0, 1.5, len(y)))
