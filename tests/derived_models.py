"""Boosted models, with random or fitted trees, that split on every kind of derived input."""

import dataclasses

import numpy as np
import pandas as pd

import fasttrees
from fasttrees.model.derived_inputs import (
    CALENDAR_FIELDS,
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    compute_pair_keys,
)
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.tree_arrays import LEAF, concatenate_trees, make_tree_arrays

CITY, SHOP, PRICE, TIME, COLOR = range(5)
N_FEATURES = 5


def make_derived_frame(n_rows=200):
    """Return three string columns, a number, and times from 1900 to 2100, with missing values."""
    rng = np.random.default_rng(0)
    seconds = rng.integers(-70 * 365 * 86_400, 130 * 365 * 86_400, n_rows)
    frame = pd.DataFrame(
        {
            "city": rng.choice(["Lima", "Oslo", "Zürich"], n_rows),
            "shop": rng.choice(["a", "b", "c", "d"], n_rows),
            "price": rng.normal(size=n_rows),
            "time": seconds.astype("M8[s]"),
            "color": rng.choice(["red", "green"], n_rows),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


def to_oracle_rows(frame):
    """Return the rows of `frame` as categories and numbers, with NaN for each missing value."""
    seconds = (frame["time"] - pd.Timestamp(0).as_unit("s")).dt.total_seconds()
    return frame.assign(time=seconds).to_numpy(object, na_value=np.nan)


def make_random_tree(inputs, candidates, rng, output=0, group=0, depth=3):
    """Return a full tree that splits the columns `candidates` of `inputs` at observed values."""
    n_splits = 2**depth - 1
    n_nodes = 2 * n_splits + 1
    features = rng.choice(candidates, n_splits)
    thresholds = [rng.choice(column[~np.isnan(column)]) for column in inputs.T[features]]
    counts = rng.integers(1, 20, n_nodes)
    for node in reversed(range(n_splits)):
        counts[node] = counts[2 * node + 1] + counts[2 * node + 2]
    is_split = np.arange(n_nodes) < n_splits
    return make_tree_arrays(
        size=[n_nodes],
        output=[output],
        group=[group],
        feature=np.append(features, [LEAF] * (n_splits + 1)),
        left=np.where(is_split, 2 * np.arange(n_nodes) + 1, LEAF),
        threshold=np.append(thresholds, [np.nan] * (n_splits + 1)),
        n_levels=np.zeros(n_nodes),
        missing_left=is_split & (rng.random(n_nodes) < 0.5),
        value=rng.normal(size=n_nodes),
        count=counts,
        weight=counts,
        gain=is_split * rng.random(n_nodes),
    )


def make_pair_table(matrix, first, second, rng):
    """Return random values for two thirds of the pairs in `matrix`."""
    keys = np.unique(compute_pair_keys(matrix.get_column(first), matrix.get_column(second)))
    keys = np.delete(keys, slice(None, None, 3))
    return CategoryPairTable(first, second, keys, rng.normal(size=len(keys)), 0.1)


def make_derived_model(n_outputs=1, n_rounds=8, candidates=None):
    """Return a regressor and its frame. The trees split the inputs `candidates`, or all numeric."""
    frame = make_derived_frame()
    rng = np.random.default_rng(0)
    y = np.squeeze(rng.normal(size=(len(frame), n_outputs)))
    model = fasttrees.GradientBoostingRegressor(n_estimators=n_rounds).fit(frame, y)
    matrix = model.ensemble_._encode_input(frame)
    derived_inputs = (
        make_pair_table(matrix, CITY, SHOP, rng),
        make_pair_table(matrix, SHOP, CITY, rng),
        make_pair_table(matrix, COLOR, CITY, rng),
        CategoryTable(SHOP, rng.normal(size=5)),
        *(CalendarField(TIME, field) for field in CALENDAR_FIELDS),
    )
    transform = FeatureTransform(derived_inputs=derived_inputs)
    inputs = transform.append_encoded_columns(matrix).to_float64()
    if candidates is None:
        candidates = [PRICE, TIME, *range(N_FEATURES, inputs.shape[1])]
    trees = [
        make_random_tree(inputs, candidates, rng, output, group)
        for group in range(n_rounds)
        for output in range(n_outputs)
    ]
    model.ensemble_ = dataclasses.replace(
        model.ensemble_, _trees=concatenate_trees(trees, len(trees)), _feature_transform=transform
    )
    return model, frame


def make_derived_problem(n_rows=3000):
    """Return a frame, and a target that depends on the hour and on the pair of city and shop."""
    rng = np.random.default_rng(1)
    # With few categories, splits alone fit the interaction and the trainer adds no pair.
    cities = np.array(["Lima", "Oslo", "Zürich", *(f"city {code}" for code in range(17))])
    shops = np.array(list("abcdefghijklmnopqrst"))
    city_codes, shop_codes = rng.integers(0, 20, (2, n_rows))
    frame = make_derived_frame(n_rows).assign(city=cities[city_codes], shop=shops[shop_codes])
    pair_effect = rng.normal(size=(20, 20))[city_codes, shop_codes]
    hour_effect = (frame["time"].dt.hour > 11).to_numpy()
    return frame, pair_effect + hour_effect + rng.normal(0, 0.1, n_rows)


def fit_derived_model(X, y):
    """Fit a small regressor with category pairs and calendar fields."""
    model = fasttrees.GradientBoostingRegressor(
        n_estimators=10, max_bins=255, category_pairs=True, calendar_features=True
    )
    return model.fit(X, y)
