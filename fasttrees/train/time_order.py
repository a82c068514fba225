"""Detection of rows in time order, which must be validated in contiguous blocks.

If adjacent rows have similar features and similar noise, a model can memorize the noise of a random
validation row from its neighbours. Sorting a table also makes adjacent rows similar, but leaks
nothing. So the sort keys are found first, and only dependence that they do not explain counts.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array, Int64Array

WINDOW_ROWS = 2**14  # consecutive rows on which the order is examined
MAX_EXAMINED_FEATURES = 256
MAX_EXAMINED_TARGETS = 8
MAX_SORT_KEYS = 3
MIN_RUN_LENGTH = 2  # mean length of the runs of equal values in a discrete sort key
MAX_DISCRETE_VALUES = 200  # a key with more is continuous, and changes little between rows
MIN_Z_SCORE = 4.5
SHORT_LAG = 3
MAX_LONG_LAG = 64
LAGS_PER_RUN = 50
MIN_BLOCKS = 16
MAX_BLOCKS = 256
ROWS_PER_BLOCK = 5000

BoolArray = NDArray[np.bool_]


def _to_scores(values: Array, is_categorical: bool) -> Float64Array:
    """Return centered ranks. Category codes have no order, so they are scrambled first."""
    values = np.nan_to_num(values.astype(np.float64), nan=-np.inf)
    if is_categorical:
        values = np.sin(1000 * np.fmax(values, -1) + 1)
    return stats.rankdata(values) - (len(values) + 1) / 2


def _is_autocorrelated(scores: Float64Array) -> bool:
    products = scores[1:] * scores[:-1]
    return bool(products.sum() > MIN_Z_SCORE * np.sqrt(np.sum(products**2)))


def _is_sort_key(values: Array, is_categorical: bool, is_same_run: BoolArray) -> bool:
    """Return whether `values` are sorted within each run. Missing values may be anywhere."""
    if is_categorical:
        codes = np.fmax(values, -1).astype(np.int64) + 1
        run_indices = np.append(0, np.cumsum(~is_same_run))
        n_segments = 1 + np.count_nonzero(~is_same_run | (codes[1:] != codes[:-1]))
        is_contiguous = n_segments == len(np.unique(run_indices << 32 | codes))
        return bool(is_contiguous and n_segments * MIN_RUN_LENGTH <= len(values))
    previous = values[:-1][is_same_run]
    following = values[1:][is_same_run]
    return bool((following > previous).any() != (following < previous).any())


def _changes_gradually(scores: Float64Array, is_same_run: BoolArray, lag: int) -> bool:
    """Return whether rows that are `lag` apart within a run differ more than adjacent rows."""
    run_indices = np.append(0, np.cumsum(~is_same_run))
    rows = np.flatnonzero(run_indices[lag:] == run_indices[:-lag])
    excess = np.abs(scores[rows + lag] - scores[rows]) - np.abs(scores[rows + 1] - scores[rows])
    return bool(excess.sum() > MIN_Z_SCORE * np.sqrt(np.sum(excess**2)))


def _find_times(data: TrainingData, is_classification: bool) -> Array | None:
    """Return a time for each row, or None if the rows are not in time order."""
    n_rows = len(data.y)
    start = max(0, (n_rows - WINDOW_ROWS) // 2)
    rows = np.arange(start, min(n_rows, start + WINDOW_ROWS))
    kinds = [feature.kind for feature in data.schema][:MAX_EXAMINED_FEATURES]
    targets = data.y.reshape(n_rows, -1)[rows, :MAX_EXAMINED_TARGETS].T.astype(np.float64)
    is_same_run = np.ones(len(rows) - 1, np.bool_)
    is_dependent = any(_is_autocorrelated(_to_scores(y, is_classification)) for y in targets)
    if is_dependent and any(_is_sort_key(y, is_classification, is_same_run) for y in targets):
        is_dependent = False
    if not is_dependent and FeatureKind.DATETIME not in kinds:
        return None

    # Decoded bins, unlike the raw values, are the same for a table and for its Dataset.
    matrix = data.dataset._take_features(rows).to_feature_matrix()
    columns = {feature: matrix.get_column(feature) for feature in range(len(kinds))}
    for _ in range(MAX_SORT_KEYS):
        keys = [
            feature
            for feature, values in columns.items()
            if _is_sort_key(values, kinds[feature] is FeatureKind.CATEGORY, is_same_run)
        ]
        for feature in keys:
            if kinds[feature] is FeatureKind.DATETIME:
                return data.get_column(feature)
            values = np.nan_to_num(columns.pop(feature), nan=-np.inf)
            is_same_value = values[1:] == values[:-1]
            n_runs = 1 + np.count_nonzero(~is_same_value)
            is_discrete = len(np.unique(values)) <= MAX_DISCRETE_VALUES
            if kinds[feature] is FeatureKind.CATEGORY or (
                is_discrete and n_runs * MIN_RUN_LENGTH <= len(values)
            ):
                is_same_run &= is_same_value
        if not keys:
            break
    if not is_dependent:
        return None
    # Over the long lag, a sort key and the features that depend on it must hardly change.
    run_length = n_rows // (1 + np.count_nonzero(~is_same_run))
    lags = (SHORT_LAG, int(np.clip(run_length // LAGS_PER_RUN, SHORT_LAG, MAX_LONG_LAG)))
    for feature, values in columns.items():
        scores = _to_scores(values, kinds[feature] is FeatureKind.CATEGORY)
        if any(_changes_gradually(scores, is_same_run, lag) for lag in lags):
            return np.arange(n_rows)
    return None


def group_time_blocks(data: TrainingData, is_classification: bool) -> Int64Array | None:
    """Return the index of each row's block of time, or None if the rows are not in time order."""
    n_rows = len(data.y)
    if n_rows < MIN_BLOCKS * SHORT_LAG:
        return None
    times = _find_times(data, is_classification)
    if times is None:
        return None
    n_blocks = np.clip(n_rows // ROWS_PER_BLOCK, MIN_BLOCKS, MAX_BLOCKS)
    boundaries = np.unique(np.sort(times)[np.arange(1, n_blocks) * n_rows // n_blocks])
    _, blocks = np.unique(boundaries.searchsorted(times, side="right"), return_inverse=True)
    # A few distinct dates are categories, which the model must see to learn.
    return blocks if blocks.max() + 1 >= MIN_BLOCKS // 2 else None
