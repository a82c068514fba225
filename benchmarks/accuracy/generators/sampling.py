"""Random sizes, features and targets that the generators share."""

import numpy as np
import pandas as pd
from scipy import signal, special

from benchmarks.accuracy.problem import Problem

TEST_ROW_COUNT = 10_000


def sample_size(rng, low, high):
    """Sample an integer that is log-uniform between `low` and `high`."""
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_row_count(rng, low=1_000, high=20_000):
    """Sample a training row count between `low` and `high`, and add the test rows."""
    return sample_size(rng, low, high) + TEST_ROW_COUNT


def sample_features(rng, row_count, low=5, high=15):
    return rng.normal(size=(row_count, sample_size(rng, low, high)))


def sample_zipf_codes(rng, category_count, row_count):
    probabilities = 1 / np.arange(1, category_count + 1)
    return rng.choice(category_count, row_count, p=probabilities / probabilities.sum())


def sample_effects(rng, codes):
    """Sample one standard normal value for each category, and return that of each row."""
    return rng.normal(size=codes.max() + 1)[codes]


def sample_signal(rng, features):
    """Sample a standardized nonlinear function of the first five features."""
    weights = rng.uniform(0.5, 1.5, 4)
    values = (
        weights[0] * features[:, 0]
        + weights[1] * np.sin(2 * features[:, 1])
        + weights[2] * features[:, 2] * features[:, 3] / 2
        + weights[3] * (features[:, 4] > 0.5)
    )
    return (values - values.mean()) / values.std()


def sample_autoregressive_series(rng, shape, correlation):
    """Sample AR(1) series of unit variance along the first axis."""
    innovations = rng.normal(size=shape)
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations, axis=0)


def sample_binary_labels(rng, logits):
    return (rng.random(len(logits)) < special.expit(logits)).astype(np.int64)


def sample_class_labels(rng, logits):
    """Sample from the softmax of each row of `logits`, by the Gumbel-max trick."""
    return np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def add_noise(rng, means, scale):
    return means + scale * rng.normal(size=len(means))


def encode_categories(rng, codes):
    """Return a categorical column whose labels and category order say nothing about `codes`."""
    labels = np.array([f"c{index}" for index in rng.permutation(codes.max() + 1)])
    return pd.Categorical(labels[codes])


def build_problem(features, y, columns=None, **fields):
    """Join numeric `features` and named `columns`; the last `TEST_ROW_COUNT` rows are for tests."""
    X = pd.DataFrame(features, index=range(len(y))).add_prefix("x").assign(**(columns or {}))
    return Problem(X, y, train_count=len(y) - TEST_ROW_COUNT, **fields)


def append_test_indices(train_indices, row_count):
    """Return `train_indices`, followed by the indices of the test rows."""
    return np.concatenate([train_indices, np.arange(row_count - TEST_ROW_COUNT, row_count)])
