"""Tables whose rows are not independent: duplicates, time order, drift, sorting and dates."""

import numpy as np
import pandas as pd

from benchmarks.accuracy.generators.sampling import (
    TEST_ROW_COUNT,
    add_noise,
    append_test_indices,
    build_problem,
    encode_categories,
    sample_autoregressive_series,
    sample_binary_labels,
    sample_class_labels,
    sample_effects,
    sample_features,
    sample_row_count,
    sample_signal,
    sample_size,
)


def _sample_duplicate_indices(rng, row_count, repeat_counts):
    train_indices = np.repeat(np.arange(row_count - TEST_ROW_COUNT), repeat_counts)
    return append_test_indices(rng.permutation(train_indices), row_count)


def _sort_train_rows(sort_keys):
    return append_test_indices(
        np.argsort(sort_keys[:-TEST_ROW_COUNT], kind="stable"), len(sort_keys)
    )


def generate_duplicated_rows(rng):
    """Every training row occurs 2 to 5 times."""
    row_count = sample_row_count(rng, 700, 4_000)
    features = sample_features(rng, row_count)
    y = sample_binary_labels(rng, sample_signal(rng, features))
    indices = _sample_duplicate_indices(rng, row_count, sample_size(rng, 2, 5))
    return build_problem(features[indices], y[indices], objective="log_loss")


def generate_duplicated_rows_with_category(rng):
    """Geometric repeat counts, with a high-cardinality column that could leak the target."""
    row_count = sample_row_count(rng, 700, 5_000)
    features = sample_features(rng, row_count)
    codes = rng.integers(sample_size(rng, 300, 2_000), size=row_count)
    y = add_noise(rng, sample_signal(rng, features) + 0.3 * sample_effects(rng, codes), 1)
    repeat_counts = rng.geometric(0.35, row_count - TEST_ROW_COUNT)
    indices = _sample_duplicate_indices(rng, row_count, repeat_counts)
    columns = {"account": encode_categories(rng, codes[indices])}
    return build_problem(features[indices], y[indices], columns)


def generate_oversampled_minority(rng):
    """The training rows of the minority class are repeated three times."""
    row_count = sample_row_count(rng, 1_500, 12_000)
    features = sample_features(rng, row_count)
    y = sample_binary_labels(rng, sample_signal(rng, features) - 2)
    indices = _sample_duplicate_indices(rng, row_count, np.where(y[:-TEST_ROW_COUNT] == 1, 3, 1))
    return build_problem(features[indices], y[indices], objective="log_loss")


def generate_near_duplicate_rows(rng):
    """Shuffled repeated measurements that differ by 1% noise, without `groups`."""
    row_count = sample_row_count(rng, 700, 4_000)
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_signal(rng, features), 1.2)
    indices = _sample_duplicate_indices(rng, row_count, sample_size(rng, 2, 5))
    return build_problem(rng.normal(features[indices], 0.01), y[indices])


def generate_repeated_feature_vectors(rng):
    """A few hundred distinct feature vectors, which recur in the test rows with new labels."""
    row_count = sample_row_count(rng, 3_000)
    features = rng.integers(3, size=(row_count, 5))
    cell_indices = features @ 3 ** np.arange(5)
    y = sample_binary_labels(rng, 1.5 * sample_effects(rng, cell_indices))
    return build_problem(features, y, objective="log_loss")


def generate_autocorrelated_classification(rng):
    """Features and label noise both change slowly; the test rows come later."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_autoregressive_series(rng, (row_count, sample_size(rng, 5, 12)), 0.98)
    noise = sample_autoregressive_series(rng, row_count, 0.95)
    y = (0.5 * sample_signal(rng, features) + noise > 0).astype(np.int64)
    return build_problem(features, y, objective="log_loss")


def generate_autocorrelated_regression(rng):
    """Features and residuals both change slowly; the test rows come later."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_autoregressive_series(rng, (row_count, sample_size(rng, 5, 12)), 0.97)
    y = sample_signal(rng, features) + sample_autoregressive_series(rng, row_count, 0.95)
    return build_problem(features, y)


def generate_contiguous_groups(rng):
    """Each group's rows are adjacent and share a random effect, without `groups`."""
    row_count = sample_row_count(rng, 3_000)
    group_indices = np.arange(row_count) // sample_size(rng, 8, 30)
    features = sample_features(rng, group_indices.max() + 1)[group_indices]
    features[:, 0] = rng.normal(size=row_count)
    y = sample_binary_labels(
        rng, sample_signal(rng, features) + 1.5 * sample_effects(rng, group_indices)
    )
    return build_problem(features, y, objective="log_loss")


def generate_concept_drift(rng):
    """One coefficient changes sign over the training period; time is a feature."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_features(rng, row_count, 6, 12)
    times = np.arange(row_count) / (row_count - TEST_ROW_COUNT)
    slopes = np.minimum(2 * times - 1, 1)
    y = add_noise(rng, sample_signal(rng, features) + slopes * features[:, 5], 0.5)
    return build_problem(features, y, {"time": times})


def generate_late_level_shift(rng):
    """The mean shifts in the last 5% to 10% of the training rows, and stays there."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_features(rng, row_count)
    times = np.arange(row_count) / (row_count - TEST_ROW_COUNT)
    y = add_noise(rng, sample_signal(rng, features) + 2 * (times > rng.uniform(0.9, 0.95)), 0.5)
    return build_problem(features, y, {"time": times})


def generate_covariate_shift(rng):
    """The features' means drift with the row index; the regression function does not."""
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count) + np.linspace(-0.7, 0.7, row_count)[:, np.newaxis]
    return build_problem(features, add_noise(rng, sample_signal(rng, features), 0.5))


def generate_sorted_by_class(rng):
    row_count = sample_row_count(rng, 1_000, 10_000)
    features = sample_features(rng, row_count)
    logits = 1.5 * np.column_stack([sample_signal(rng, features), features[:, 3:5]])
    y = sample_class_labels(rng, logits)
    indices = _sort_train_rows(y)
    return build_problem(features[indices], y[indices], objective="log_loss")


def generate_sorted_by_target(rng):
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_signal(rng, features), 0.4)
    indices = _sort_train_rows(y)
    return build_problem(features[indices], y[indices])


def generate_sorted_by_feature(rng):
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_signal(rng, features) + np.sin(5 * features[:, 0]), 0.3)
    indices = _sort_train_rows(features[:, 0])
    return build_problem(features[indices], y[indices])


def generate_sorted_by_category(rng):
    """Each category's training rows are adjacent, and the same categories are tested."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_features(rng, row_count)
    codes = rng.integers(sample_size(rng, 20, 200), size=row_count)
    y = add_noise(rng, sample_signal(rng, features) + 1.5 * sample_effects(rng, codes), 0.5)
    indices = _sort_train_rows(codes)
    columns = {"store": encode_categories(rng, codes[indices])}
    return build_problem(features[indices], y[indices], columns)


def generate_hourly_cycles(rng):
    """One datetime column with daily and weekly cycles; the test rows come later."""
    row_count = sample_row_count(rng, 2_000)
    times = pd.date_range("2021-03-01", periods=row_count, freq="h")
    means = 3 * np.cos(times.hour * np.pi / 12) * np.where(times.day_of_week < 5, 1, 0.3)
    means += sample_effects(rng, times.day_of_week.to_numpy())
    return build_problem(None, add_noise(rng, means.to_numpy(), 1), {"time": times})


def generate_daily_sales(rng):
    """Counts for several stores, with weekday, payday and yearly effects."""
    row_count = sample_row_count(rng, 8_000)
    day_indices, stores = np.divmod(np.arange(row_count), sample_size(rng, 6, 12))
    dates = pd.Timestamp("2015-01-01") + pd.to_timedelta(day_indices, unit="D")
    log_means = (
        2
        + 0.5 * sample_effects(rng, stores)
        + 0.3 * sample_effects(rng, dates.day_of_week.to_numpy())
        + 0.5 * (dates.day <= 3)
        + 0.4 * np.sin(2 * np.pi * dates.day_of_year.to_numpy() / 365)
    )
    columns = {"date": dates, "store": encode_categories(rng, stores)}
    return build_problem(None, rng.poisson(np.exp(log_means)), columns, objective="poisson")


def generate_irrelevant_dates(rng):
    """Two unordered datetime columns that have no effect."""
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count)
    y = sample_binary_labels(rng, 1.5 * sample_signal(rng, features))
    columns = {
        name: pd.to_datetime(rng.integers(1.4e9, 1.7e9, row_count), unit="s")
        for name in ("created", "updated")
    }
    return build_problem(features, y, columns, objective="log_loss")
