"""Aligned allocation and row bitmasks."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fasttrees.utils.typing import Int64Array

CACHE_LINE_BYTES = 64
ROWS_PER_WORD = 64  # a row bitmask stores this many rows in each int64 word
ROWS_PER_CHUNK = 256  # rows binned or predicted together; columns are padded to a multiple of it


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate_aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros that start on a cache line boundary, so that no vector spans two lines."""
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    n_bytes = size * np.dtype(dtype).itemsize
    buffer = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)


def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of `array` that starts on a cache line boundary."""
    copy = allocate_aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def pack_row_mask(row_mask: NDArray[np.bool_]) -> Int64Array:
    """Pack `row_mask` into one bit per row, zero-padded to a multiple of ROWS_PER_CHUNK rows."""
    words = np.zeros(round_up(len(row_mask), ROWS_PER_CHUNK) // ROWS_PER_WORD, "<i8")
    packed_bytes = np.packbits(row_mask, bitorder="little")
    words.view(np.uint8)[: len(packed_bytes)] = packed_bytes
    return words
