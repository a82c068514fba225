"""Find the best split of one column from its histogram."""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.binning.layout import (
    FIRST_CATEGORY_BIN,
    LOW_CARDINALITY_THRESHOLD,
    MISSING_BIN,
    find_nearest_threshold,
    get_threshold,
)
from fasttrees.kernels.binning.row_major import BIN_GROUP_SIZE
from fasttrees.kernels.boosting.histogram import (
    COUNT,
    GRADIENT,
    HESSIAN,
    BinSums,
    get_cumulative_sums,
)
from fasttrees.kernels.common.argsort import argsort_keys, make_sort_key
from fasttrees.kernels.common.simd import (
    SimdVector,
    full,
    get_item,
    load,
    make_lane_indices,
    maximum,
    minimum,
    pack_mask,
    reduce_max,
    store,
    where,
)
from fasttrees.kernels.common.simd_math import convert_int64_to_float64, convert_uint52_to_float64
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Float64Array, Int64Array, Record, UInt8Array

SPLIT_DTYPE = np.dtype(
    [
        ("gain", np.float64),  # in the node's fixed-point units; 0 if there is no split
        ("gain_noise", np.float64),  # the random factor included in gain
        ("bin_threshold", np.int64),  # the last bin of the left child, for a numeric column
        ("missing_left", np.int64),
        ("gradient", np.int64),  # sums of the left child
        ("hessian", np.int64),
        ("count", np.int64),
        ("category_bitset", np.int64, 4),  # the bins of the left child, for a categorical column
    ],
    align=True,
)

# A split is rejected if the Newton steps of its children differ by less than this relative
# tolerance, because the rounding of the gradients explains such a difference.
STEP_TOLERANCE = 2e-7
ALL_PRESENT_THRESHOLD = 255  # the bin threshold that sends every non-missing value left

# Categories with fewer rows always go right. The limit falls, to no less than half of this value,
# if the most frequent category is also small.
MIN_CATEGORY_ROWS = 10
MAX_LEFT_CATEGORIES = 16  # exceeded only to reach min_samples_leaf
NULL_DEVIATIONS = 2.0  # by which the variance between categories must exceed that of noise
PADDED_BIN_COUNT = 256 + BIN_GROUP_SIZE
# Planes of a worker's scratch buffer, after GRADIENT, HESSIAN and COUNT.
SORT_KEYS, SORT_ORDER = 3, 4
N_SCRATCH_PLANES = 5


class SplitParams(NamedTuple):
    """Constraints and regularization of a split, in the node's fixed-point units."""

    min_samples_leaf: int
    min_sum_hessians: float  # lower clip on sum_hessians + l2
    l1: float
    l2: float
    category_l2: float
    gradient_variance: float  # of one row, if the categories had no effect
    monotonic_sign: int  # the required sign of right value - left value, or 0 if unconstrained
    gain_noise: Float64Array  # a random factor for the gain of each candidate


@inline
def _apply_l1(gradients: SimdVector, l1: float) -> SimdVector:
    """Move each of `gradients` towards zero by at most `l1`."""
    return gradients - minimum(maximum(gradients, -l1), l1)


@inline
def _scan_candidates(
    histogram: Int64Array,
    start: int,
    stop: int,
    excluded: BinSums,
    totals: BinSums,
    params: SplitParams,
    best: Record,
) -> int:
    """Evaluate each cumulative sum in `histogram[:, start:stop]`, minus `excluded`, as left child.

    If one has a higher gain than `best`, write its gain and sums to `best` and return its offset
    from `start`. Otherwise return -1.

    A child's score is gradient**2 / (regularized hessian). With gradient sums `left` and `right`
    and regularized hessian sums `a` and `b`, the sum of both scores is rewritten as
    ((left + right)**2 + (left * b - right * a)**2 / (a * b)) / (a + b), which avoids cancellation
    when the parent's score is subtracted.
    """
    plane_size = histogram.shape[1]
    gradient, hessian, count = totals
    parent_l2 = max(params.l2, params.min_sum_hessians - hessian)
    parent_score = float(gradient) * gradient / (hessian + parent_l2)
    # For each lane, the best gain so far and the first bin of its group.
    best_gains = full(0.0, np.float64, BIN_GROUP_SIZE)
    best_groups = full(0, np.int64, BIN_GROUP_SIZE)
    for group in range(start, stop, BIN_GROUP_SIZE):
        gradients = load(histogram, GRADIENT * plane_size + group, BIN_GROUP_SIZE)
        gradients = gradients - excluded[GRADIENT]
        hessians = load(histogram, HESSIAN * plane_size + group, BIN_GROUP_SIZE) - excluded[HESSIAN]
        counts = load(histogram, COUNT * plane_size + group, BIN_GROUP_SIZE) - excluded[COUNT]
        is_valid = (counts >= params.min_samples_leaf) & (counts <= count - params.min_samples_leaf)
        if not pack_mask(is_valid):
            continue
        a = convert_uint52_to_float64(hessians)
        left = convert_int64_to_float64(gradients)
        b = float(hessian) - a
        left_l2 = maximum(params.min_sum_hessians - a, params.l2)
        right_l2 = maximum(params.min_sum_hessians - b, params.l2)
        a = a + left_l2
        b = b + right_l2
        # This is (right value - left value) * a * b.
        difference = left * b - (float(gradient) - left) * a
        gains = difference * difference - parent_score * (left_l2 + right_l2 - parent_l2) * (a * b)
        gains = gains / (a * b * (a + b))
        if params.l1 > 0:
            right = _apply_l1(float(gradient) - left, params.l1)
            left = _apply_l1(left, params.l1)
            parent = max(abs(gradient) - params.l1, 0.0)
            difference = left * b - right * a
            gains = left * left / a + right * right / b - parent * parent / (hessian + parent_l2)
        gains = gains * load(params.gain_noise, group - start, BIN_GROUP_SIZE)
        is_better = is_valid & (gains > best_gains) & (difference * params.monotonic_sign >= 0)
        best_gains = where(is_better, gains, best_gains)
        best_groups = where(is_better, group, best_groups)

    gain = reduce_max(best_gains)
    if not gain > best.gain:
        return -1
    best_bins = best_groups + make_lane_indices(np.int64, BIN_GROUP_SIZE)
    best_bin = -reduce_max(where(best_gains == gain, 0 - best_bins, -stop))  # the lowest on a tie
    sums = get_cumulative_sums(histogram, best_bin)
    left_hessian = float(sums[HESSIAN] - excluded[HESSIAN])
    smaller_hessian = min(left_hessian, hessian - left_hessian)
    if gain < STEP_TOLERANCE**2 * parent_score * smaller_hessian / (hessian + 1):
        return -1
    noise = get_item(params.gain_noise, best_bin - start)
    best.gain = gain
    best.gain_noise = noise
    best.gradient = sums[GRADIENT] - excluded[GRADIENT]
    best.hessian = sums[HESSIAN] - excluded[HESSIAN]
    best.count = sums[COUNT] - excluded[COUNT]
    return best_bin - start


@inline
def find_numeric_split(
    histogram: Int64Array, start: int, stop: int, params: SplitParams, best: Record
) -> None:
    """Update `best` with the best threshold, trying missing values on the right and then left."""
    totals = get_cumulative_sums(histogram, stop - 1)
    missing = get_cumulative_sums(histogram, start + MISSING_BIN)
    for missing_left in range(2 if missing[COUNT] else 1):
        excluded = (0, 0, 0) if missing_left else missing
        bin_threshold = _scan_candidates(histogram, start, stop, excluded, totals, params, best)
        if bin_threshold > MISSING_BIN:
            best.bin_threshold = bin_threshold
            best.missing_left = missing_left
        elif bin_threshold == MISSING_BIN:
            # No threshold sends only the missing values left, so swap the children.
            best.bin_threshold = ALL_PRESENT_THRESHOLD
            best.missing_left = 0
            best.gradient = totals[GRADIENT] - missing[GRADIENT]
            best.hessian = totals[HESSIAN] - missing[HESSIAN]
            best.count = totals[COUNT] - missing[COUNT]


@inline
def _get_bin_sums(histogram: Int64Array, start: int, bin_index: int) -> BinSums:
    """Return the sums of the single bin `bin_index` of the column at `start`."""
    sums = get_cumulative_sums(histogram, start + bin_index)
    previous = get_cumulative_sums(histogram, start + bin_index - 1) if bin_index else (0, 0, 0)
    return (sums[0] - previous[0], sums[1] - previous[1], sums[2] - previous[2])


@subroutine
def find_categorical_split(
    histogram: Int64Array,
    start: int,
    n_bins: int,
    params: SplitParams,
    scratch: Int64Array,
    best: Record,
) -> None:
    """Update `best` with the best prefix or suffix of the categories sorted by gradient / hessian.

    Unrestricted subsets overfit. Therefore rare categories always go right, `category_l2` is added
    to the hessians, and the left child stops at MAX_LEFT_CATEGORIES once it has enough rows.
    Sorting many categories finds a gain even in noise, so the gain is multiplied by the fraction of
    the variance between categories that noise does not explain (James-Stein shrinkage).
    """
    totals = get_cumulative_sums(histogram, start + n_bins - 1)
    is_low_cardinality = n_bins - FIRST_CATEGORY_BIN - 1 <= LOW_CARDINALITY_THRESHOLD
    max_count = MIN_CATEGORY_ROWS
    for bin_index in range(FIRST_CATEGORY_BIN, n_bins - 1):
        max_count = max(max_count, _get_bin_sums(histogram, start, bin_index)[COUNT])
    if is_low_cardinality:
        min_count = 1
    else:
        min_count = min(min(MIN_CATEGORY_ROWS, max_count // 2), params.min_samples_leaf)
    category_l2 = 0.0 if is_low_cardinality else params.category_l2

    keys = scratch[SORT_KEYS]
    mean_step = totals[GRADIENT] / max(totals[HESSIAN], 1)
    sum_of_squares = 0.0
    order = scratch[SORT_ORDER]
    n_categories = 0
    for bin_index in range(n_bins - 1):
        gradient, hessian, count = _get_bin_sums(histogram, start, bin_index)
        if count >= min_count and bin_index != FIRST_CATEGORY_BIN - 1:
            ratio = gradient / max(hessian + category_l2, params.min_sum_hessians, 1)
            keys[n_categories] = make_sort_key(ratio, bin_index)
            n_categories += 1
            sum_of_squares += (gradient - mean_step * hessian) ** 2 / count
    signal_fraction = 1.0
    if not is_low_cardinality:
        # Without an effect, sum_of_squares / gradient_variance is chi-squared distributed.
        null_bound = n_categories + NULL_DEVIATIONS * np.sqrt(2 * n_categories)
        if not sum_of_squares > null_bound * params.gradient_variance:
            return
        signal_fraction -= null_bound * params.gradient_variance / sum_of_squares
    argsort_keys(keys, n_categories, order)

    params = SplitParams(
        min_samples_leaf=params.min_samples_leaf,
        min_sum_hessians=params.min_sum_hessians,
        l1=params.l1,
        l2=params.l2 + category_l2,
        category_l2=category_l2,
        gradient_variance=params.gradient_variance,
        monotonic_sign=params.monotonic_sign,
        gain_noise=params.gain_noise,
    )
    for is_descending in range(2):
        # Write the cumulative sums in sorted order to scratch, and scan it as a histogram.
        gradient = hessian = count = n_candidates = 0
        while n_candidates < n_categories and (
            n_candidates < MAX_LEFT_CATEGORIES or count < params.min_samples_leaf
        ):
            bin_index = order[n_categories - 1 - n_candidates if is_descending else n_candidates]
            sums = _get_bin_sums(histogram, start, bin_index)
            gradient += sums[GRADIENT]
            hessian += sums[HESSIAN]
            count += sums[COUNT]
            scratch[GRADIENT, n_candidates] = gradient
            scratch[HESSIAN, n_candidates] = hessian
            scratch[COUNT, n_candidates] = count
            n_candidates += 1
        # A count of 0 makes the padding lanes invalid candidates.
        store(scratch[COUNT], n_candidates, full(0, np.int64, BIN_GROUP_SIZE))
        last_rank = _scan_candidates(
            scratch, np.int64(0), n_candidates, (0, 0, 0), totals, params, best
        )
        if last_rank >= 0:
            for word in range(4):
                best.category_bitset[word] = 0
            for rank in range(last_rank + 1):
                bin_index = order[n_categories - 1 - rank if is_descending else rank]
                best.category_bitset[bin_index >> 6] |= 1 << (bin_index & 63)
            best.missing_left = best.category_bitset[0] & 1
    best.gain *= signal_fraction


@inline
def center_bin_threshold(
    histogram: Int64Array,
    start: int,
    n_bins: int,
    search_tables: Float64Array,
    column: int,
    bin_threshold: int,
) -> int:
    """Return the bin threshold nearest the midpoint of the empty bins after `bin_threshold`.

    If the right child has only missing values, return the last bin, whose upper bound is infinity.
    """
    counts = histogram[COUNT, start:]
    last_bin = bin_threshold
    while last_bin + 1 < n_bins and counts[last_bin + 1] == counts[bin_threshold]:
        last_bin += 1
    if last_bin >= n_bins - 1:
        return n_bins - 1
    low = bin_threshold - 1
    high = last_bin - 1
    midpoint = (
        get_threshold(search_tables, column, low) / 2
        + get_threshold(search_tables, column, high) / 2
    )
    return int(1 + find_nearest_threshold(search_tables, column, low, high, midpoint))


@inline
def write_bin_ranges(split: Record, is_numeric: bool, is_left: bool, out: UInt8Array) -> int:
    """Write the bins of one child of `split` to `out`, and return the number of bytes written.

    Each range is a pair (first, last - first). Ranges wrap modulo 256, so that one range can cover
    the highest bins together with MISSING_BIN.
    """
    if is_numeric:
        left_width = split.bin_threshold - 1 + split.missing_left
        out[0] = 1 - split.missing_left if is_left else split.bin_threshold + 1
        out[1] = left_width if is_left else 254 - left_width
        return 2
    length = 0
    is_inside = False
    for bin_index in range(256):
        if bin_index == MISSING_BIN:
            goes_left = split.missing_left
        else:
            goes_left = split.category_bitset[bin_index >> 6] >> (bin_index & 63)
        was_inside = is_inside
        is_inside = (goes_left & 1) == is_left
        if is_inside and not was_inside:
            out[length] = bin_index
            length += 2
        if is_inside:
            out[length - 1] = bin_index - out[length - 2]
    return length
