"""Read input arrays of any dtype and stride without copying them, with one compiled signature."""

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from fasttrees.kernels.common.memory import CACHE_LINE_BYTES
from fasttrees.kernels.common.simd_codegen import BYTE_POINTER, Emitter, primitive
from fasttrees.kernels.runtime import subroutine
from fasttrees.utils.typing import Float64Array, Int64Array

SUPPORTED_DTYPES = tuple(
    map(np.dtype, ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"))
)
# Columns of ArrayDescriptor.arrays. STRIDE is in bytes, and DTYPE indexes SUPPORTED_DTYPES.
ADDRESS, STRIDE, DTYPE = range(3)
# Rows of ArrayDescriptor.arrays for a CSR matrix.
CSR_INDPTR, CSR_INDICES, CSR_DATA = range(3)


class ArrayDescriptor(NamedTuple):
    """The memory addresses of a feature matrix. Its creator must keep the arrays alive."""

    arrays: Int64Array  # (n_features, 3) if dense, or (3, 3) for the arrays of a CSR matrix
    n_rows: int
    is_sparse: bool


@primitive(lambda *argument_types: types.void)
def _copy_as_float64(
    emitter: Emitter, address: Any, stride: Any, dtype_index: Any, count: Any, out: Any
) -> None:
    """Convert `count` elements from `address` into `out`, with one loop per supported dtype."""
    builder = emitter.builder
    out_data = emitter.get_array_data(emitter.argument_types[4], out)

    def copy_element(element_type: Any, index: Any) -> None:
        element_address = builder.add(address, builder.mul(index, stride))
        # The next cache line holds the following features of a row-major matrix. The hardware
        # prefetcher does not load it if the rows are wide.
        next_line = builder.add(element_address, element_address.type(CACHE_LINE_BYTES))
        emitter.prefetch(builder.inttoptr(next_line, BYTE_POINTER))
        pointer_type = ir.PointerType(emitter.get_llvm_type(element_type))
        element = builder.load(builder.inttoptr(element_address, pointer_type), align=1)
        value = emitter.cast(element, element_type, types.float64)
        builder.store(value, builder.gep(out_data, [index]))

    for candidate, dtype in enumerate(SUPPORTED_DTYPES):
        with builder.if_then(builder.icmp_signed("==", dtype_index, dtype_index.type(candidate))):
            emitter.emit_loop(count, functools.partial(copy_element, from_dtype(dtype)))


@subroutine
def read_as_float64(arrays: Int64Array, array_index: int, start: int, out: Float64Array) -> None:
    """Fill `out` with the elements from `start` of the array that `arrays[array_index]` locates."""
    stride = arrays[array_index, STRIDE]
    address = arrays[array_index, ADDRESS] + start * stride
    _copy_as_float64(address, stride, arrays[array_index, DTYPE], len(out), out)
