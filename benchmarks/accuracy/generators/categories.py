"""Categorical columns of every cardinality and role."""

import numpy as np

from benchmarks.accuracy.generators.sampling import (
    TEST_ROW_COUNT,
    add_noise,
    build_problem,
    encode_categories,
    sample_binary_labels,
    sample_class_labels,
    sample_effects,
    sample_features,
    sample_row_count,
    sample_signal,
    sample_size,
    sample_zipf_codes,
)


def generate_category_slopes(rng):
    """Each category has its column slope, and almost no effect on the mean."""
    row_count = sample_row_count(rng, 4_000)
    features = sample_features(rng, row_count, 1, 4)
    codes = rng.integers(sample_size(rng, 35, 200), size=row_count)
    means = 0.2 * sample_effects(rng, codes) + sample_effects(rng, codes) * features[:, 0]
    y = add_noise(rng, means, 0.4)
    return build_problem(features, y, {"store": encode_categories(rng, codes)})


def generate_category_sign_flips(rng):
    """The category decides the sign of a feature's effect on a binary label."""
    row_count = sample_row_count(rng, 4_000)
    features = sample_features(rng, row_count, 2, 6)
    codes = rng.integers(sample_size(rng, 40, 150), size=row_count)
    y = sample_binary_labels(rng, 2.5 * np.sign(sample_effects(rng, codes)) * features[:, 0])
    columns = {"segment": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="log_loss")


def generate_category_beside_dominant_feature(rng):
    """The category explains under 1% of the variance, but most of what one feature leaves."""
    row_count = sample_row_count(rng, 2_000)
    features = sample_features(rng, row_count, 1, 4)
    codes = rng.integers(sample_size(rng, 40, 200), size=row_count)
    y = add_noise(rng, 80 * features[:, 0] + 5 * sample_effects(rng, codes), 1)
    return build_problem(features, y, {"store": encode_categories(rng, codes)})


def generate_category_by_weekday(rng):
    """Each category has its column profile over a small integer feature."""
    row_count = sample_row_count(rng, 5_000)
    codes = rng.integers(sample_size(rng, 35, 100), size=row_count)
    weekdays = rng.integers(7, size=row_count)
    y = add_noise(rng, sample_effects(rng, codes) + sample_effects(rng, 7 * codes + weekdays), 0.4)
    return build_problem(None, y, {"store": encode_categories(rng, codes), "weekday": weekdays})


def generate_category_pair(rng):
    """Only the combination of two categorical columns out of five has an effect."""
    row_count = sample_row_count(rng, 5_000)
    codes = [rng.integers(sample_size(rng, 15, 50), size=row_count) for _ in range(5)]
    y = sample_binary_labels(rng, 2 * sample_effects(rng, 50 * codes[1] + codes[3]))
    columns = {f"code{index}": encode_categories(rng, column) for index, column in enumerate(codes)}
    return build_problem(None, y, columns, objective="log_loss")


def generate_few_categories(rng):
    """Columns of 2 to 12 categories, with main effects and an interaction."""
    row_count = sample_row_count(rng)
    codes = [rng.integers(sample_size(rng, 2, 12), size=row_count) for _ in range(8)]
    means = sum(sample_effects(rng, column) for column in codes[:5])
    y = add_noise(rng, means + sample_effects(rng, 12 * codes[0] + codes[5]), 1)
    columns = {f"code{index}": encode_categories(rng, column) for index, column in enumerate(codes)}
    return build_problem(None, y, columns)


def generate_many_small_categories(rng):
    """Each category has only 3 to 10 training rows."""
    row_count = sample_row_count(rng, 2_000)
    codes = rng.integers((row_count - TEST_ROW_COUNT) // sample_size(rng, 3, 10), size=row_count)
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_effects(rng, codes) + sample_signal(rng, features), 0.5)
    return build_problem(features, y, {"customer": encode_categories(rng, codes)})


def generate_zipf_categories(rng):
    """Users and items with Zipf frequencies; many test categories are unseen."""
    row_count = sample_row_count(rng, 3_000)
    users = sample_zipf_codes(rng, sample_size(rng, 1_000, 5_000), row_count)
    items = sample_zipf_codes(rng, sample_size(rng, 200, 2_000), row_count)
    y = sample_binary_labels(rng, sample_effects(rng, users) + sample_effects(rng, items))
    columns = {"user": encode_categories(rng, users), "item": encode_categories(rng, items)}
    return build_problem(None, y, columns, objective="log_loss")


def generate_category_frequency(rng):
    """The label depends on how frequent the category is."""
    row_count = sample_row_count(rng, 3_000)
    codes = sample_zipf_codes(rng, row_count // 2, row_count)
    features = sample_features(rng, row_count, 1, 4)
    y = sample_binary_labels(
        rng, 2 - np.log(np.bincount(codes)[codes]).clip(max=4) + features[:, 0]
    )
    columns = {"device": encode_categories(rng, codes)}
    return build_problem(features, y, columns, objective="log_loss")


def generate_nested_categories(rng):
    """Regions, cities and streets, each with an effect."""
    row_count = sample_row_count(rng, 2_000)
    streets = rng.integers(sample_size(rng, 500, 2_000), size=row_count)
    codes = {"region": streets // 150, "city": streets // 10, "street": streets}
    y = add_noise(rng, sum(sample_effects(rng, column) for column in codes.values()), 1)
    return build_problem(None, y, {name: encode_categories(rng, codes[name]) for name in codes})


def generate_many_categorical_columns(rng):
    """Dozens of categorical columns, half of which have a weak effect."""
    row_count = sample_row_count(rng, 1_000, 6_000)
    column_count = sample_size(rng, 20, 50)
    codes = [rng.integers(sample_size(rng, 3, 120), size=row_count) for _ in range(column_count)]
    y = add_noise(rng, 0.4 * sum(sample_effects(rng, column) for column in codes[::2]), 1)
    columns = {f"code{index}": encode_categories(rng, column) for index, column in enumerate(codes)}
    return build_problem(None, y, columns)


def generate_irrelevant_categories(rng):
    """Random labels of four cardinalities, one of them unique, beside numeric signal."""
    row_count = sample_row_count(rng)
    features = sample_features(rng, row_count)
    y = sample_binary_labels(rng, 1.5 * sample_signal(rng, features))
    columns = {
        f"code{count}": encode_categories(rng, rng.integers(count, size=row_count))
        for count in (25, 200, 2_000)
    }
    columns["row_id"] = encode_categories(rng, np.arange(row_count))
    return build_problem(features, y, columns, objective="log_loss")


def generate_group_identifier(rng):
    """An identifier column that equals `groups`; every test group is new."""
    row_count = sample_row_count(rng, 3_000)
    groups = np.arange(row_count) // sample_size(rng, 4, 12)
    features = sample_features(rng, groups.max() + 1)[groups]
    y = add_noise(rng, sample_signal(rng, features) + sample_effects(rng, groups), 0.2)
    return build_problem(features, y, {"patient": encode_categories(rng, groups)}, groups=groups)


def generate_unseen_categories(rng):
    """A third of the test rows have new categories, and a tenth of all rows have none."""
    row_count = sample_row_count(rng, 2_000)
    category_count = sample_size(rng, 30, 200)
    codes = rng.integers(category_count, size=row_count)
    codes[-TEST_ROW_COUNT // 3 :] += category_count
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_effects(rng, codes) + sample_signal(rng, features), 0.5)
    products = encode_categories(rng, codes)
    products[rng.random(row_count) < 0.1] = np.nan
    return build_problem(features, y, {"product": products})


def generate_integer_coded_category(rng):
    """A category that arrives as a numeric column, so the target is not smooth in it."""
    row_count = sample_row_count(rng, 3_000)
    codes = rng.integers(sample_size(rng, 30, 200), size=row_count)
    features = sample_features(rng, row_count)
    y = add_noise(rng, sample_effects(rng, codes) + sample_signal(rng, features), 0.5)
    return build_problem(features, y, {"postcode": codes})


def generate_multiclass_categories(rng):
    """Each category has its column distribution over several classes."""
    row_count = sample_row_count(rng, 2_000, 8_000)
    category_count = sample_size(rng, 40, 300)
    class_count = sample_size(rng, 3, 6)
    codes = rng.integers(category_count, size=row_count)
    features = sample_features(rng, row_count, 6, 8)
    logits = 1.5 * rng.normal(size=(category_count, class_count))[codes] + features[:, :class_count]
    columns = {"merchant": encode_categories(rng, codes)}
    return build_problem(features, sample_class_labels(rng, logits), columns, objective="log_loss")
