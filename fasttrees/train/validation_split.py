"""Split rows into cross-validation folds, or into training and validation rows.

`strata` contains each row's class index, or all zeros for an unstratified split.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fasttrees.data.feature_matrix import Array
from fasttrees.utils.typing import Int64Array

Fold: TypeAlias = tuple[Int64Array, Int64Array]  # indices of the training rows and the test rows


def shuffle_within_strata(strata: Array, seed: int) -> Int64Array:
    """Return the row indices, sorted by stratum and in random order within each."""
    order = np.random.RandomState(seed).permutation(len(strata))
    return order[np.argsort(strata[order], kind="stable")]


def make_round_robin_folds(order: Int64Array, n_folds: int) -> list[Fold]:
    """Assign the rows in `order` to folds in rotation. An order sorted by class stratifies them."""
    row_folds = np.empty(len(order), np.int64)
    row_folds[order] = np.arange(len(order)) % n_folds
    return [
        (np.flatnonzero(row_folds != fold), np.flatnonzero(row_folds == fold))
        for fold in range(n_folds)
    ]


def make_group_folds(groups: Int64Array, order: Int64Array, n_folds: int) -> list[Fold]:
    """Assign `groups` to folds in rotation, as they first occur among the rows in `order`."""
    _, first_positions = np.unique(groups[order], return_index=True)
    group_folds = make_round_robin_folds(np.argsort(first_positions), n_folds)
    test_masks = [np.isin(groups, test_groups) for _, test_groups in group_folds]
    return [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in test_masks]


def sample_validation_rows(strata: Array, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of a random `fraction` of each stratum, leaving each one training row."""
    order = shuffle_within_strata(strata, seed)
    # Rounding the cumulative count distributes the remainders over the strata.
    is_selected = np.diff(np.ceil(np.arange(len(order) + 1) * fraction)) > 0
    is_selected[np.cumsum(np.bincount(strata)) - 1] = False
    mask = np.zeros(len(order), np.bool_)
    mask[order[is_selected]] = True
    return mask


def sample_validation_groups(groups: Int64Array, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a row mask of random groups that cover `fraction` of the rows, but never of all."""
    group_sizes = np.bincount(groups)
    order = np.random.RandomState(seed).permutation(len(group_sizes))
    n_selected = 1 + np.searchsorted(np.cumsum(group_sizes[order]), fraction * len(groups))
    return np.isin(groups, order[: min(n_selected, len(group_sizes) - 1)])
