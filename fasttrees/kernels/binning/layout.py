"""The encoding of bins, the `BinMapper`, and threshold lookup.

Kernels see columns of uint8 bins. A feature with more thresholds or categories than one column
can represent occupies several consecutive columns.
"""

from typing import NamedTuple

import numpy as np

from fasttrees.kernels.common.simd import get_item
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray

# The bin of a value is 0 if it is missing, else 1 plus the number of thresholds below it.
MISSING_BIN = 0
MAX_THRESHOLDS = 254  # per column

# The search table of a column is a 4-ary search tree stored by depth: every 64th threshold, every
# 16th, every 4th, and then all of them. Each depth is padded with infinity.
SEARCH_TABLE_FANOUT = 4
SEARCH_TABLE_OFFSETS = (0, 8, 24, 88)  # the start of each depth
THRESHOLDS_OFFSET = SEARCH_TABLE_OFFSETS[-1]
SEARCH_TABLE_SIZE = THRESHOLDS_OFFSET + 256

# In a categorical column, bin 1 and the last bin collect the categories that have no bin in it.
FIRST_CATEGORY_BIN = 2
CATEGORIES_PER_COLUMN = MAX_THRESHOLDS - 1
# Splits on a feature with at most this many categories need no regularization against overfitting.
LOW_CARDINALITY_THRESHOLD = 8
NUMERIC = -1  # the first_category of a numeric column

COLUMN_DTYPE = np.dtype(
    [
        ("feature", np.int64),
        ("n_bins", np.int64),  # including the missing bin
        ("first_category", np.int64),  # the category in FIRST_CATEGORY_BIN, or NUMERIC
        ("zero_bin", np.int64),  # the bin of the value 0
    ],
    align=True,
)


class BinMapper(NamedTuple):
    """The mapping from features to bin columns. Columns are ordered by feature."""

    columns: RecordArray  # (n_columns,) of COLUMN_DTYPE
    search_tables: Float64Array  # (n_columns, SEARCH_TABLE_SIZE)
    first_column: Int64Array  # (n_features + 1,) index of each feature's first column


@inline
def get_threshold(search_tables: Float64Array, first_column: int, index: int) -> float:
    """Return threshold `index` of the feature whose columns start at `first_column`."""
    column_offset, local_index = divmod(np.uint64(index), np.uint64(MAX_THRESHOLDS))
    table_start = (first_column + np.int64(column_offset)) * SEARCH_TABLE_SIZE
    return get_item(search_tables, table_start + THRESHOLDS_OFFSET + np.int64(local_index))


@inline
def find_nearest_threshold(
    search_tables: Float64Array, first_column: int, low: int, high: int, target: float
) -> int:
    """Return the index in [low, high] of the threshold nearest `target`; the lower one on a tie."""
    while high > low + 1:
        middle = (low + high) >> 1
        is_below = get_threshold(search_tables, first_column, middle) <= target
        low, high = (middle, high) if is_below else (low, middle)
    distance_above = get_threshold(search_tables, first_column, high) - target
    distance_below = target - get_threshold(search_tables, first_column, low)
    return high if distance_above < distance_below else low
