"""An allocation-free argsort of at most 256 values, used to order categories."""

import numpy as np

from fasttrees.kernels.common.simd import count_bits, full, load, pack_mask, store
from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import Int64Array

KEY_LANES = 8


@inline
def make_sort_key(value: float, index: int) -> int:
    """Return a unique integer that sorts like `value` and has `index` in its low byte."""
    bits = np.float64(value).view(np.int64)
    return int((bits ^ ((bits >> 63) & (2**63 - 1))) & ~255 | index)


@inline
def argsort_keys(keys: Int64Array, n_keys: int, order: Int64Array) -> None:
    """Write the low bytes of `keys[:n_keys]` to `order`, in increasing order of key.

    The rank of a key is the number of smaller keys. `keys` needs KEY_LANES elements of padding.
    """
    store(keys, n_keys, full(2**63 - 1, np.int64, KEY_LANES))
    for index in range(n_keys):
        rank = 0
        for start in range(0, n_keys, KEY_LANES):
            rank += count_bits(pack_mask(load(keys, start, KEY_LANES) < keys[index]))
        order[rank] = keys[index] & 255
