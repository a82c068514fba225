"""Synthetic datasets for the timing benchmarks."""

import os

import numpy as np

ROW_COUNT = int(os.environ.get("BENCHMARK_ROWS", 1_000_000))
SIGNAL_TERM_COUNT = 40

# Boosting parameters equal to the peers': no early stopping, sampling or target encoding.
FIXED_PARAMS = {
    "n_estimators": 100,
    "max_leaf_nodes": 31,
    "min_samples_leaf": 20,
    "l2_regularization": 0,
    "subsample": 1.0,
    "max_features": 1.0,
    "level_statistics": False,
}


def generate_dense_features(row_count, feature_count=28, seed=0):
    """Return standard normal float32 columns, of which every fourth is made log-normal."""
    X = np.random.default_rng(seed).standard_normal((row_count, feature_count), np.float32)
    X[:, ::4] = np.exp(0.6 * X[:, ::4])
    return X


def compute_signal(X):
    """Return a fixed sum of sine, product, step and distance terms, with median zero."""
    rng = np.random.default_rng(99)
    total = np.zeros(len(X), np.float32)
    for term_index in range(SIGNAL_TERM_COUNT):
        a, b, c = (X[:, column] for column in rng.integers(0, X.shape[1], 3))
        weight = 0.45 * rng.normal()
        match term_index % 4:
            case 0:
                total += weight * np.sin(1.5 * a + b)
            case 1:
                total += weight * np.tanh(a * b)
            case 2:
                total += weight * (a > 0.5 * rng.normal()) * np.clip(c, -2, 2)
            case 3:
                total += weight * 0.6 * np.abs(a - b)
    return total - np.median(total)


def sample_binary_labels(log_odds, seed=1):
    probabilities = 1 / (1 + np.exp(-log_odds))
    return (np.random.default_rng(seed).random(len(probabilities)) < probabilities).astype(np.int8)


def generate_dense_classification(row_count, feature_count=28):
    """Return `X` and `y` of the binary task behind the README's figures."""
    X = generate_dense_features(row_count, feature_count)
    return X, sample_binary_labels(1.3 * compute_signal(X))


def generate_friedman(row_count, feature_count=10, seed=0):
    """Return uniform features, noisy targets and noiseless targets of Friedman (1991)."""
    rng = np.random.default_rng(seed)
    X = rng.random((row_count, feature_count))
    a, b, c, d, e = X.T[:5]
    true_means = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return X, true_means + rng.normal(size=row_count), true_means
