"""Sample the rows of one tree."""

import math

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.random import draw_uniform
from fasttrees.kernels.runtime import inline, kernel
from fasttrees.utils.typing import Float64Array, RecordArray

SampleCounts = NDArray[np.uint32]  # (n_rows,) number of times that each row was sampled


@kernel
def sample_rows(seed: int, n_samples: int, with_replacement: bool, counts: SampleCounts) -> None:
    """Sample `n_samples` rows into `counts`, which must be all zero on entry."""
    if with_replacement:
        for index in range(n_samples):
            counts[np.uint64(draw_uniform(seed, index) * len(counts))] += 1
        return
    n_remaining = n_samples
    for row in range(len(counts)):
        is_sampled = draw_uniform(seed, row) * (len(counts) - row) < n_remaining
        counts[row] = is_sampled
        n_remaining -= is_sampled


@inline
def _draw_exponential(seed: int, counter: int) -> float:
    return -math.log1p(-draw_uniform(seed, counter))


@kernel
def sample_weighted_rows(
    seed: int, n_samples: int, sampling_weights: Float64Array, counts: SampleCounts
) -> None:
    """Sample rows with replacement, in proportion to `sampling_weights`, into all-zero `counts`.

    Normalized sums of exponential variates are sorted uniform variates, so one pass over the rows
    replaces a binary search per sample.
    """
    total_weight = 0.0
    for row in range(len(counts)):
        total_weight += sampling_weights[row]
    total_spacing = 0.0
    for index in range(n_samples + 1):
        total_spacing += _draw_exponential(seed, index)
    scale = total_weight / total_spacing
    row = 0
    cumulative_weight = sampling_weights[0]
    cumulative_spacing = 0.0
    for index in range(n_samples):
        cumulative_spacing += _draw_exponential(seed, index)
        while cumulative_weight < cumulative_spacing * scale and row + 1 < len(counts):
            row += 1
            cumulative_weight += sampling_weights[row]
        counts[row] += 1


@kernel
def write_entries(
    counts: SampleCounts, weights: Float64Array, targets: Float64Array, out: RecordArray
) -> tuple[int, float]:
    """Write an entry for each row of positive weight. Return their count and total weight."""
    n_entries = 0
    total_weight = 0.0
    for row in range(len(counts)):
        # Branch-free: the entry of a row with zero weight is overwritten by the next row.
        entry = out[np.uint64(n_entries)]
        weight = counts[row] * weights[row]
        target = targets[row, 0]
        entry.row = row
        entry.weight = weight
        entry.target = target
        n_entries += weight > 0
        total_weight += weight
    return n_entries, total_weight
