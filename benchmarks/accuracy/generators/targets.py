"""Heavy-tailed targets, and objectives other than squared error and log loss."""

import numpy as np

from benchmarks.accuracy.generators.sampling import (
    TEST_ROW_COUNT,
    add_noise,
    build_problem,
    encode_categories,
    sample_binary_labels,
    sample_effects,
    sample_features,
    sample_row_count,
    sample_signal,
    sample_size,
    sample_zipf_codes,
)


def generate_heavy_tailed_noise(rng):
    """Student's t noise with 2.5 degrees of freedom, under squared error."""
    features = sample_features(rng, sample_row_count(rng))
    y = 2 * sample_signal(rng, features) + rng.standard_t(2.5, len(features))
    return build_problem(features, y)


def generate_lognormal_target(rng):
    features = sample_features(rng, sample_row_count(rng))
    return build_problem(features, np.exp(add_noise(rng, sample_signal(rng, features), 0.5)))


def generate_absolute_error_outliers(rng):
    """5% of the training targets are far too large; the test targets are clean."""
    features = sample_features(rng, sample_row_count(rng))
    y = add_noise(rng, 30 * sample_signal(rng, features), 2)
    y[:-TEST_ROW_COUNT] += 500 * rng.binomial(1, 0.05, len(y) - TEST_ROW_COUNT)
    return build_problem(features, y, objective="absolute_error")


def generate_absolute_error_steps(rng):
    """One step is a hundred times as large as the other, and the noise is skewed."""
    features = sample_features(rng, sample_row_count(rng))
    y = 2 * (features[:, 0] > -0.3) + 200 * (features[:, 0] > 0.9)
    return build_problem(features, y + rng.exponential(size=len(y)), objective="absolute_error")


def generate_absolute_error_categories(rng):
    """Category medians that span orders of magnitude."""
    row_count = sample_row_count(rng, 3_000)
    features = sample_features(rng, row_count, 2, 5)
    codes = rng.integers(sample_size(rng, 40, 200), size=row_count)
    y = np.exp(add_noise(rng, 1.5 * sample_effects(rng, codes) + 0.3 * features[:, 0], 0.2))
    columns = {"product": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="absolute_error")


def generate_quantile_heteroscedastic(rng):
    features = sample_features(rng, sample_row_count(rng), 6, 12)
    y = add_noise(rng, sample_signal(rng, features), np.exp(0.6 * features[:, 5]))
    return build_problem(features, y, objective="quantile", quantile=0.05)


def generate_quantile_category_scales(rng):
    """The categories have equal means and different scales."""
    row_count = sample_row_count(rng, 4_000)
    features = sample_features(rng, row_count, 2, 5)
    codes = rng.integers(sample_size(rng, 35, 120), size=row_count)
    y = add_noise(rng, features[:, 0], np.exp(sample_effects(rng, codes)))
    columns = {"route": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="quantile", quantile=0.9)


def generate_quantile_zero_inflated(rng):
    """Most targets are exactly zero, so many residuals tie."""
    features = sample_features(rng, sample_row_count(rng, 2_000))
    is_positive = sample_binary_labels(rng, 2 * sample_signal(rng, features) - 2)
    y = is_positive * rng.gamma(3, np.exp(0.5 * features[:, 1]))
    return build_problem(features, y, objective="quantile", quantile=0.75)


def generate_poisson_exposure(rng):
    """Claim rates weighted by heavy-tailed exposure, with a high-cardinality category."""
    row_count = sample_row_count(rng, 4_000)
    features = sample_features(rng, row_count)
    codes = sample_zipf_codes(rng, sample_size(rng, 200, 2_000), row_count)
    exposure = rng.lognormal(0, 1.7, row_count)
    rates = np.exp(0.4 * sample_signal(rng, features) + 0.5 * sample_effects(rng, codes) - 2)
    y = rng.poisson(exposure * rates) / exposure
    columns = {"vehicle": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="poisson", sample_weight=exposure)


def generate_poisson_overdispersed(rng):
    """Negative binomial counts whose means span orders of magnitude."""
    features = sample_features(rng, sample_row_count(rng))
    y = rng.poisson(rng.gamma(3, np.exp(1.2 * sample_signal(rng, features))))
    return build_problem(features, y, objective="poisson")


def generate_gamma_severity(rng):
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count)
    codes = rng.integers(sample_size(rng, 20, 150), size=row_count)
    y = rng.gamma(
        2, np.exp(7 + 0.6 * sample_signal(rng, features) + 0.5 * sample_effects(rng, codes))
    )
    columns = {"region": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="gamma")


def generate_tweedie_claims(rng):
    """Compound Poisson-gamma totals, most of them zero."""
    features = sample_features(rng, sample_row_count(rng, 3_000))
    claim_counts = rng.poisson(np.exp(0.7 * sample_signal(rng, features) - 2))
    y = rng.gamma(2 * claim_counts, np.exp(0.3 * features[:, 1]))
    return build_problem(features, y, objective="tweedie")
