"""Finds the columns of LightGBM's `pandas_categorical`, which lists categories without names.

It has one list for each column of the pandas category dtype, in column order. Those are not always
LightGBM's categorical features: an ordered category is numeric, a constant one is unused, and
`categorical_feature` can name integer columns. The lists are therefore aligned with the columns at
the lowest cost, and the result is accepted only if it is unique.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.estimators.importers.conversion import UnsupportedModelError
from fasttrees.utils.typing import Float64Array, Int64Array


def _compute_match_costs(info: str, codes: Array | None, list_sizes: Int64Array) -> Float64Array:
    """Return the cost of giving each list to one column. `info` is its entry of feature_infos."""
    if codes is not None:
        return np.where(codes.max(initial=-1) < list_sizes, 0, np.inf)
    if info == "none":
        return np.where(list_sizes <= 1, 0.0, 2.0)
    low, high = map(float, info.strip("[]").split(":"))
    is_possible = low >= 0 and low.is_integer() and high.is_integer()
    has_every_code = (low == 0) & (high == list_sizes - 1)
    return np.where(is_possible & (high < list_sizes), 2 - has_every_code, np.inf)


def _accumulate_costs(match_costs: Float64Array, skip_costs: Float64Array) -> Float64Array:
    """Return the lowest cost of giving the first j lists to the first i columns, at [i, j]."""
    n_columns, n_lists = match_costs.shape
    costs = np.full((n_columns + 1, n_lists + 1), np.inf)
    costs[0, 0] = 0
    for column in range(n_columns):
        costs[column + 1] = costs[column] + skip_costs[column]
        matched_costs = costs[column, :-1] + match_costs[column]
        costs[column + 1, 1:] = np.minimum(costs[column + 1, 1:], matched_costs)
    return costs


def match_pandas_categories(
    category_lists: Sequence[list[Any]],
    names: Sequence[str],
    feature_infos: Sequence[str],
    codes: Mapping[int, Array],
) -> dict[int, list[Any]]:
    """Return the categories by feature index. `codes` has those of the categorical features."""
    if not category_lists:
        return {}
    list_sizes = np.array([len(categories) for categories in category_lists])
    match_costs = np.array(
        [
            _compute_match_costs(info, codes.get(column), list_sizes)
            for column, info in enumerate(feature_infos)
        ]
    )
    skip_costs = np.array([3.0 * (column in codes) for column in range(len(feature_infos))])
    prefix_costs = _accumulate_costs(match_costs, skip_costs)
    suffix_costs = _accumulate_costs(match_costs[::-1, ::-1], skip_costs[::-1])[::-1, ::-1]
    min_cost = prefix_costs[-1, -1]
    if min_cost == np.inf:
        raise ValueError("pandas_categorical does not match feature_infos")
    can_match = prefix_costs[:-1, :-1] + match_costs + suffix_costs[1:, 1:] == min_cost
    can_skip = (prefix_costs[:-1] + suffix_costs[1:]).min(axis=1) + skip_costs == min_cost

    categories = {}
    for column in np.flatnonzero(can_match.any(axis=1)).tolist():
        first, *others = itertools.compress(category_lists, can_match[column])
        if not can_skip[column] and all(other == first for other in others):
            categories[column] = first
        elif feature_infos[column] != "none":
            raise UnsupportedModelError(
                f"The LightGBM model does not determine the pandas categories of {names[column]!r}."
                " Pass categories={name: X[name].cat.categories} with every column of the category "
                "dtype in the training data."
            )
    return categories
