"""Classification: rare classes, many classes, separable classes and label noise."""

import numpy as np

from benchmarks.accuracy.generators.sampling import (
    build_problem,
    sample_binary_labels,
    sample_features,
    sample_row_count,
    sample_signal,
    sample_size,
)


def generate_rare_positive_class(rng):
    """About 1% of the rows are positive."""
    features = sample_features(rng, sample_row_count(rng, 3_000))
    y = sample_binary_labels(rng, 1.5 * sample_signal(rng, features) - 5.5)
    return build_problem(features, y, objective="log_loss")


def generate_long_tailed_classes(rng):
    """Zipf class frequencies, down to a few training rows."""
    row_count = sample_row_count(rng, 1_000, 5_000)
    class_count = sample_size(rng, 6, 10)
    probabilities = np.arange(1, class_count + 1) ** -2.2
    y = rng.choice(class_count, row_count, p=probabilities / probabilities.sum())
    features = rng.normal(rng.normal(size=(class_count, 6))[y])
    return build_problem(features, y, objective="log_loss")


def generate_overlapping_clusters(rng):
    """Many balanced Gaussian classes that overlap."""
    row_count = sample_row_count(rng, 2_000, 8_000)
    class_count = sample_size(rng, 12, 30)
    y = rng.integers(class_count, size=row_count)
    features = rng.normal(rng.normal(size=(class_count, 8))[y])
    return build_problem(features, y, objective="log_loss")


def generate_separable_classes(rng):
    features = sample_features(rng, sample_row_count(rng))
    y = (sample_signal(rng, features) > 0).astype(np.int64)
    return build_problem(features, y, objective="log_loss")


def generate_flipped_labels(rng):
    """Separable classes with 15% of the labels flipped."""
    features = sample_features(rng, sample_row_count(rng))
    y = (sample_signal(rng, features) > 0) ^ (rng.random(len(features)) < 0.15)
    return build_problem(features, y.astype(np.int64), objective="log_loss")


def generate_random_labels(rng):
    features = sample_features(rng, sample_row_count(rng), 5, 30)
    return build_problem(features, rng.binomial(1, 0.3, len(features)), objective="log_loss")


def generate_parity(rng):
    """The XOR of three signs: no single split has gain, so validation loss starts flat."""
    features = sample_features(rng, sample_row_count(rng, 3_000), 5, 8)
    y = sample_binary_labels(rng, 3 * np.sign(features[:, :3]).prod(axis=1))
    return build_problem(features, y, objective="log_loss")


def generate_wide_classification(rng):
    """More features than training rows, with twenty relevant ones."""
    features = sample_features(rng, sample_row_count(rng, 150, 400), 400, 800)
    y = sample_binary_labels(rng, features[:, :20] @ (2 / np.arange(1, 21)))
    return build_problem(features, y, objective="log_loss")


def generate_tiny_classification(rng):
    features = sample_features(rng, sample_row_count(rng, 60, 300))
    y = sample_binary_labels(rng, 2.5 * sample_signal(rng, features))
    return build_problem(features, y, objective="log_loss")
