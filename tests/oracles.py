"""Slow, straightforward reference implementations of the kernels."""

import datetime
import itertools
import math

import numpy as np


def compute_bin_index(value, thresholds):
    return 0 if math.isnan(value) else 1 + sum(threshold < value for threshold in thresholds)


def compute_cumulative_histogram(bins, n_bins, values):
    """Return the cumulative sums of integer `values` by bin, in arbitrary precision."""
    sums = [0] * n_bins
    for bin_index, value in zip(bins, values, strict=True):
        sums[bin_index] += value
    return list(itertools.accumulate(sums))


def iter_subsets(items):
    for size in range(len(items) + 1):
        yield from itertools.combinations(items, size)


def enumerate_left_masks(values, is_categorical):
    """Return the row mask of the left child for every possible split on the feature `values`."""
    is_missing = np.isnan(values)
    distinct_values = np.unique(values[~is_missing])
    if is_categorical:
        left_masks = [np.isin(values, subset) for subset in iter_subsets(distinct_values)]
    else:
        left_masks = [values <= threshold for threshold in distinct_values]
    return left_masks + [left_mask | is_missing for left_mask in left_masks]


def compute_split_gain(left_mask, gradients, hessians, l2):
    def compute_score(row_mask):
        return gradients[row_mask].sum() ** 2 / (hessians[row_mask].sum() + l2)

    all_rows = np.ones_like(left_mask)
    return compute_score(left_mask) + compute_score(~left_mask) - compute_score(all_rows)


def compute_best_gain(X, categorical_features, gradients, hessians, l2, min_samples_leaf):
    gains = [
        compute_split_gain(left_mask, gradients, hessians, l2)
        for feature, values in enumerate(X.T)
        for left_mask in enumerate_left_masks(values, feature in categorical_features)
        if min_samples_leaf <= left_mask.sum() <= len(left_mask) - min_samples_leaf
    ]
    return max([0, *gains])


def compute_calendar_field(seconds, field):
    """Return a field of the UTC time `seconds` after 1970, or NaN if `seconds` is not finite."""
    if not math.isfinite(seconds):
        return math.nan
    time = (datetime.datetime(1970, 1, 1) + datetime.timedelta(0, math.floor(seconds))).timetuple()
    fields = {
        "hour": time.tm_hour,
        "weekday": time.tm_wday,
        "day": time.tm_mday,
        "day_of_year": time.tm_yday,
    }
    return fields[field]


def select_child(tree, node, row):
    """Return the child of `node` that `row` goes to."""
    value = row[tree.feature[node]]
    if tree.calendar_field[node] is not None:
        value = compute_calendar_field(value, tree.calendar_field[node])
    if tree.second_feature[node] >= 0:
        pair = (value, row[tree.second_feature[node]])
        pair = tuple(category if category == category else None for category in pair)
        goes_left = (pair in tree.levels[node]) != tree.missing_left[node]
    elif value != value:
        goes_left = tree.missing_left[node]
    elif math.isnan(tree.threshold[node]):
        goes_left = value in tree.levels[node]
    else:
        goes_left = value <= tree.threshold[node]
    return tree.left[node] if goes_left else tree.right[node]


def compute_decision_path(tree, row):
    """Return the nodes from the root to the leaf of `row`, which holds numbers and categories."""
    path = [0]
    while tree.feature[path[-1]] >= 0:
        path.append(select_child(tree, path[-1], row))
    return path


def predict_raw(ensemble, X):
    raw = np.tile(ensemble.base, (len(X), 1))
    for tree in ensemble:
        raw[:, tree.output] += [tree.value[compute_decision_path(tree, row)[-1]] for row in X]
    return raw


def compute_expected_value(tree, row, known_features, node=0):
    """Return the prediction for `row`, averaging by node weight at splits on unknown features."""
    if tree.feature[node] < 0:
        return tree.value[node]
    if tree.feature[node] in known_features:
        return compute_expected_value(tree, row, known_features, select_child(tree, node, row))
    children = [tree.left[node], tree.right[node]]
    values = [compute_expected_value(tree, row, known_features, child) for child in children]
    return np.average(values, axis=0, weights=tree.weight[children])


def compute_shap_values(ensemble, row):
    """Return the base value, SHAP values and interaction values by enumerating all coalitions."""
    n_features = len(row)
    n_outputs = len(ensemble.base)
    features = range(n_features)
    trees = list(ensemble)
    divisor = len(trees) if ensemble.is_average else 1
    payoffs = {}
    for coalition in map(frozenset, iter_subsets(features)):
        payoffs[coalition] = ensemble.base.copy()
        for tree in trees:
            outputs = slice(None) if tree.value.ndim > 1 else tree.output
            payoffs[coalition][outputs] += compute_expected_value(tree, row, coalition) / divisor

    values = np.zeros((n_features, n_outputs))
    interactions = np.zeros((n_features, n_features, n_outputs))
    for coalition in payoffs:
        size = len(coalition)
        for i in set(features) - coalition:
            marginal = payoffs[coalition | {i}] - payoffs[coalition]
            values[i] += marginal / n_features / math.comb(n_features - 1, size)
            for j in set(features) - coalition - {i}:
                joint = payoffs[coalition | {i, j}] - payoffs[coalition | {j}] - marginal
                interactions[i, j] += joint / 2 / (n_features - 1) / math.comb(n_features - 2, size)
    interactions[features, features] = values - interactions.sum(axis=1)
    return payoffs[frozenset()], values, interactions
