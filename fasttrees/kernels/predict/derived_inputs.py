"""Computes derived inputs, each of which is a table lookup by one or two features."""

import numpy as np

from fasttrees.kernels.runtime import inline, kernel
from fasttrees.utils.typing import Float64Array, Int64Array, Record, RecordArray

CATEGORY_LOOKUP = 0  # the index is the category code plus 1, or 0 if missing
PAIR_LOOKUP = 1  # the index is that of the pair's key; the last value is for unseen pairs
PERIODIC_LOOKUP = 2  # the index is floor(value / step), modulo the number of values

LOOKUP_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("first", np.int64),  # the source column
        ("second", np.int64),  # the second source column of PAIR_LOOKUP
        ("value_start", np.int64),
        ("n_values", np.int64),
        ("key_start", np.int64),  # PAIR_LOOKUP has n_values - 1 sorted keys
        ("step", np.float64),
    ],
    align=True,
)
PAIR_KEY_SHIFT = 32
MAX_STEP_COUNT = 2.0**53  # a float64 cannot represent every integer above this


@inline
def _compute_category_index(code: float) -> int:
    return int(code) + 1 if code >= 0 else 0  # the comparison is false for NaN


@inline
def _find_pair_index(lookup: Record, keys: Int64Array, first: float, second: float) -> int:
    """Binary search for the key of two category codes. Return the number of keys if absent."""
    key = _compute_category_index(first) << PAIR_KEY_SHIFT | _compute_category_index(second)
    n_keys = lookup.n_values - 1
    index = lookup.key_start
    count = n_keys
    while count > 1:
        half = count >> 1
        index += half * (keys[np.uint64(index + half)] <= key)
        count -= half
    return index - lookup.key_start if count and keys[index] == key else n_keys


@kernel
def fill_derived_inputs(
    lookups: RecordArray,
    keys: Int64Array,
    values: Float64Array,
    sources: Float64Array,
    out: Float64Array,
) -> None:
    """Fill `out`, of shape (n_lookups, n_rows), from `sources`, of shape (n_columns, n_rows)."""
    for column in range(len(lookups)):
        lookup = lookups[column]
        for row in range(out.shape[1]):
            source = sources[lookup.first, row]
            if lookup.kind == CATEGORY_LOOKUP:
                index = _compute_category_index(source)
            elif lookup.kind == PAIR_LOOKUP:
                index = _find_pair_index(lookup, keys, source, sources[lookup.second, row])
            else:
                n_steps = np.floor(source / lookup.step)
                index = int(n_steps) % lookup.n_values if abs(n_steps) < MAX_STEP_COUNT else -1
            is_valid = 0 <= index < lookup.n_values
            out[column, row] = values[lookup.value_start + index] if is_valid else np.nan
