"""Compute the bin thresholds of numeric features from their value counts."""

from typing import TypeAlias

import numpy as np

from fasttrees.kernels.binning.thresholds import select_thresholds
from fasttrees.utils.typing import Float64Array, Int64Array

CANDIDATES_PER_BIN = 4
_MAX_FLOAT = np.finfo(np.float64).max
_TAIL_OFFSETS = np.unique(np.geomspace(1, 4096, 192).astype(np.int64)) - 1

ValueCounts: TypeAlias = tuple[Float64Array, Int64Array]  # sorted unique values, row count of each


def compute_midpoints(low: Float64Array, high: Float64Array) -> Float64Array:
    """Return midpoints with `low <= midpoint < high`, also for infinite or adjacent floats."""
    midpoints = low.clip(-_MAX_FLOAT, _MAX_FLOAT) / 2 + high.clip(-_MAX_FLOAT, _MAX_FLOAT) / 2
    return np.where((low <= midpoints) & (midpoints < high), midpoints, low)


def _select_candidate_gaps(cumulative_counts: Int64Array, n_quantiles: int) -> Int64Array:
    """Return candidate gaps, where gap i lies between the unique values i and i + 1.

    The candidates are quantiles of the rows, quantiles of the unique values, and geometrically
    spaced gaps in both tails.
    """
    n_gaps = len(cumulative_counts) - 1
    if n_gaps <= 2 * n_quantiles:
        return np.arange(n_gaps)
    steps = np.arange(1, n_quantiles)
    row_quantiles = np.searchsorted(cumulative_counts, steps * cumulative_counts[-1] // n_quantiles)
    before_ties = row_quantiles[1:][row_quantiles[1:] == row_quantiles[:-1]] - 1
    value_quantiles = steps * n_gaps // n_quantiles
    gaps = np.concatenate(
        [row_quantiles, before_ties, value_quantiles, _TAIL_OFFSETS, n_gaps - 1 - _TAIL_OFFSETS]
    )
    gaps = np.sort(np.clip(gaps, 0, n_gaps - 1))
    return gaps[np.concatenate([[True], gaps[1:] != gaps[:-1]])]


def _select_feature_thresholds(
    values: Float64Array, counts: Int64Array, max_bins: int
) -> Float64Array:
    """Return the thresholds of a feature that has more than `max_bins` unique values."""
    cumulative_counts = np.cumsum(counts)
    gaps = _select_candidate_gaps(cumulative_counts, CANDIDATES_PER_BIN * max_bins)
    candidates = compute_midpoints(values[gaps], values[gaps + 1])
    bounds = np.concatenate([values[:1], candidates, values[-1:]]).clip(-_MAX_FLOAT, _MAX_FLOAT)
    ranks = np.concatenate([[0], cumulative_counts[gaps], cumulative_counts[-1:]])
    is_selected = np.empty(len(gaps), np.bool_)
    select_thresholds(bounds, ranks, max_bins - 1, np.empty(len(gaps)), is_selected)
    return candidates[is_selected]


def compute_bin_thresholds(value_counts: list[ValueCounts], max_bins: int) -> list[Float64Array]:
    """Return at most `max_bins - 1` thresholds for each feature."""
    # Features with at most max_bins values get every midpoint, computed in one vectorized call.
    low_cardinality_values = np.concatenate(
        [values if len(values) <= max_bins else values[:0] for values, _ in value_counts]
    )
    midpoints = compute_midpoints(low_cardinality_values[:-1], low_cardinality_values[1:])
    thresholds = []
    offset = 0
    for values, counts in value_counts:
        if len(values) > max_bins:
            thresholds.append(_select_feature_thresholds(values, counts, max_bins))
        else:
            thresholds.append(midpoints[offset : offset + max(len(values) - 1, 0)])
            offset += len(values)
    return thresholds
