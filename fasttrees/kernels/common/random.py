"""Counter-based random numbers. They depend on a row or node index, never on the thread."""

import numpy as np

from fasttrees.kernels.common.simd import (
    SimdVector,
    convert,
    full,
    get_lane,
    make_lane_indices,
    reinterpret,
)
from fasttrees.kernels.runtime import inline

RANDOM_LANES = 16  # rows per call of draw_row_uniforms
MANTISSA_BITS = 53


@inline
def _hash_counters(counters: SimdVector, seed: int) -> SimdVector:
    """Return the top MANTISSA_BITS bits of SplitMix64's output for each of `counters`."""
    state = counters * np.uint64(0x9E3779B97F4A7C15) + seed
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return (state ^ (state >> 31)) >> (64 - MANTISSA_BITS)


@inline
def draw_uniform(seed: int, counter: int) -> float:
    """Return element `counter` of the stream of uniform numbers in [0, 1) for `seed`."""
    bits = get_lane(_hash_counters(full(counter, np.uint64, 1), seed), 0)
    return float(bits) / 2.0**MANTISSA_BITS


@inline
def draw_row_uniforms(first_row: int, seed: int) -> SimdVector:
    """Return a uniform float32 in [0, 1) for each of RANDOM_LANES rows from `first_row`.

    The hash has 32 bits of state, which makes it twice as fast as SplitMix64.
    """
    state = (make_lane_indices(np.uint32, RANDOM_LANES) + first_row) * 0x9E3779B1 + seed
    state = (state ^ (state >> 16)) * 0x7FEB352D + (seed >> 32)
    state = (state ^ (state >> 15)) * 0x846CA68B
    return convert(reinterpret(state >> 8, np.int32), np.float32) * 2.0**-24
