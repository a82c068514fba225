"""Vector functions that LLVM would otherwise evaluate lane by lane on CPUs without AVX-512."""

import math

import numpy as np

from fasttrees.kernels.common.simd import SimdVector, ceil, convert, maximum, reinterpret, where
from fasttrees.kernels.runtime import inline

LN_2 = math.log(2)
# ln(2) in two terms. Integer multiples of the high term are exact in float64.
LN_2_HIGH = 0.6931471803691238
LN_2_LOW = 1.9082149292705877e-10
# Lower bound on the argument of exp_float32. It keeps products with small sample weights out of
# the subnormal range, where arithmetic is slow.
MIN_EXPONENT = -40.0
UNDERFLOW_THRESHOLD = -708.0  # exp returns 0 below this argument
EXP_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(12, -1, -1))
# Bit patterns of the float64 values 2**52 and 2**84, whose mantissas count in units of 1 and 2**32.
BITS_OF_2_POW_52 = 0x433 << 52
BITS_OF_2_POW_84 = 0x453 << 52


@inline
def convert_uint52_to_float64(integers: SimdVector) -> SimdVector:
    """Convert int64 lanes in [0, 2**52) to float64."""
    return reinterpret(integers | BITS_OF_2_POW_52, np.float64) - 2.0**52


@inline
def convert_int64_to_float64(integers: SimdVector) -> SimdVector:
    """Convert any int64 lanes to float64, rounding to nearest."""
    high_bits = reinterpret(integers, np.uint64) >> 32
    high = reinterpret(high_bits ^ (BITS_OF_2_POW_84 | 2**31), np.float64)
    low = reinterpret((integers & 0xFFFFFFFF) | BITS_OF_2_POW_52, np.float64)
    return high - (2.0**84 + 2.0**63 + 2.0**52) + low


@inline
def exp(x: SimdVector) -> SimdVector:
    """Return exp(x) for float64 `x` <= 709, as 2**exponent times a Taylor series in r."""
    rounded = x * (1 / LN_2) + 1.5 * 2.0**52  # the low mantissa bits now hold the exponent
    exponent = rounded - 1.5 * 2.0**52
    r = x - exponent * LN_2_HIGH - exponent * LN_2_LOW
    series = 0 * r
    for coefficient in EXP_TAYLOR_COEFFICIENTS:
        series = series * r + coefficient
    power_of_two = reinterpret((reinterpret(rounded, np.int64) + 1023) << 52, np.float64)
    return where(x < UNDERFLOW_THRESHOLD, 0, series * power_of_two)


@inline
def exp_float32(x: SimdVector) -> SimdVector:
    """Return exp(max(x, MIN_EXPONENT)) for float32 `x` <= 0, by the same method as `exp`."""
    x = maximum(x, MIN_EXPONENT)
    exponent = ceil(x * (1 / LN_2) - 0.5)
    r = x - exponent * LN_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * reinterpret((convert(exponent, np.int32) + 127) << 23, np.float32)


@inline
def log1p_float32(x: SimdVector) -> SimdVector:
    """Return log(1 + x) for float32 `x` >= 0, as exponent * ln(2) + 2 * artanh(ratio)."""
    exponent = (reinterpret((1 + x) * math.sqrt(2), np.int32) >> 23) - 127
    power_of_two = reinterpret((exponent + 127) << 23, np.float32)
    ratio = (x + (1 - power_of_two)) / (x + (1 + power_of_two))
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7)))
    return convert(exponent, np.float32) * LN_2 + ratio * series
