"""Fixed-width SIMD vectors for kernels, as generic LLVM types that compile on every CPU.

Vectors support Python's arithmetic, bitwise and comparison operators lane by lane, and a scalar
operand is broadcast. Arrays must be C-contiguous and are indexed as if flat. A `width` argument
must be a compile-time constant. Kernels call each primitive without its `emitter` argument.
Operations that NumPy also has keep NumPy's name.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types

from fasttrees.kernels.common.simd_codegen import (
    BYTE_POINTER,
    INT32,
    INT64,
    BinaryOperation,
    Emitter,
    VectorType,
    find_common_vector_type,
    make_arithmetic,
    make_comparison,
    make_selection,
    primitive,
    register_operator,
)

SimdVector = Any  # the annotation of a vector in a kernel


def maximum(left: SimdVector, right: SimdVector) -> SimdVector:
    """Return the lane-wise maximum. Only kernels can call this."""


def minimum(left: SimdVector, right: SimdVector) -> SimdVector:
    """Return the lane-wise minimum. Only kernels can call this."""


# LLVM instructions for float, signed and unsigned lanes; "" where the operator is undefined.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and_": ("", "and_", "and_"),
    "or_": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

for _name, _instructions in _INSTRUCTIONS.items():
    register_operator(getattr(operator, _name), make_arithmetic(*_instructions))
for _name, _symbol in _COMPARISONS.items():
    register_operator(getattr(operator, _name), make_comparison(_symbol), returns_mask=True)
register_operator(maximum, make_selection(">"))
register_operator(minimum, make_selection("<"))


@primitive(lambda array, index, width: VectorType(array.dtype, width.literal_value))
def load(emitter: Emitter, array: Any, index: Any, width: Any) -> Any:
    """Return `array.flat[index : index + width]` as a vector."""
    pointer = emitter.get_vector_pointer(array, index, emitter.return_type.width)
    return emitter.builder.load(pointer, align=1)


@primitive(lambda array, index, vector: types.void)
def store(emitter: Emitter, array: Any, index: Any, vector: Any) -> None:
    """Write the lanes of `vector` to `array.flat[index:]`."""
    pointer = emitter.get_vector_pointer(array, index, vector.type.count)
    emitter.builder.store(vector, pointer, align=1)


@primitive(lambda array, index: array.dtype)
def get_item(emitter: Emitter, array: Any, index: Any) -> Any:
    """Return `array.flat[index]`, without the wraparound of negative indices."""
    vector = emitter.builder.load(emitter.get_vector_pointer(array, index, 1), align=1)
    return emitter.builder.extract_element(vector, INT32(0))


@primitive(lambda array, index, value: types.void)
def set_item(emitter: Emitter, array: Any, index: Any, value: Any) -> None:
    """Set `array.flat[index] = value`, without the wraparound of negative indices."""
    array_type, _, value_type = emitter.argument_types
    vector = emitter.broadcast(value, value_type, VectorType(array_type.dtype, 1))
    emitter.builder.store(vector, emitter.get_vector_pointer(array, index, 1), align=1)


@primitive(lambda target, source: types.void)
def copy_record(emitter: Emitter, target: Any, source: Any) -> None:
    """Copy the record `source` to `target`. Numba's record assignment copies byte by byte."""
    builder = emitter.builder
    pointer_type = ir.VectorType(ir.IntType(8), emitter.argument_types[0].size).as_pointer()
    content = builder.load(builder.bitcast(source, pointer_type), align=1)
    builder.store(content, builder.bitcast(target, pointer_type), align=1)


@primitive(lambda array, index: types.void)
def prefetch(emitter: Emitter, array: Any, index: Any) -> None:
    """Prefetch the cache line of `array.flat[index]`. `index` may be out of bounds."""
    data = emitter.get_array_data(emitter.argument_types[0], array)
    emitter.prefetch(emitter.builder.bitcast(emitter.builder.gep(data, [index]), BYTE_POINTER))


@primitive(lambda value, dtype, width: VectorType(dtype.instance_type, width.literal_value))
def full(emitter: Emitter, value: Any, dtype: Any, width: Any) -> Any:
    """Return a vector with `value` in each of its `width` lanes."""
    return emitter.broadcast(value, emitter.argument_types[0], emitter.return_type)


@primitive(lambda dtype, width: VectorType(dtype.instance_type, width.literal_value))
def make_lane_indices(emitter: Emitter, dtype: Any, width: Any) -> Any:
    """Return the vector `0, 1, ..., width - 1`."""
    return emitter.llvm_return_type(list(range(emitter.return_type.width)))


@primitive(lambda mask, if_true, if_false: find_common_vector_type(if_true, if_false))
def where(emitter: Emitter, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes by `mask`. One of `if_true` and `if_false` may be a scalar."""
    if_true = emitter.broadcast(if_true, emitter.argument_types[1], emitter.return_type)
    if_false = emitter.broadcast(if_false, emitter.argument_types[2], emitter.return_type)
    return emitter.builder.select(mask, if_true, if_false)


@primitive(lambda vector, dtype: VectorType(dtype.instance_type, vector.width))
def convert(emitter: Emitter, vector: Any, dtype: Any) -> Any:
    """Convert each lane to `dtype`, as `astype` does."""
    source_type = emitter.argument_types[0]
    target_type = emitter.return_type
    is_widening = target_type.dtype.bitwidth > source_type.dtype.bitwidth
    if source_type.is_float and target_type.is_float:
        instruction = "fpext" if is_widening else "fptrunc"
    elif source_type.is_float:
        instruction = "fptosi"
    elif target_type.is_float:
        instruction = "sitofp" if source_type.is_signed else "uitofp"
    elif is_widening:
        instruction = "sext" if source_type.is_signed else "zext"
    else:
        instruction = "trunc"
    return getattr(emitter.builder, instruction)(vector, emitter.llvm_return_type)


@primitive(lambda vector, dtype: VectorType(dtype.instance_type, vector.width))
def reinterpret(emitter: Emitter, vector: Any, dtype: Any) -> Any:
    """Reinterpret the bits of each lane as `dtype`, which must have the same size."""
    return emitter.builder.bitcast(vector, emitter.llvm_return_type)


@primitive(lambda vector: VectorType(types.uint8, vector.width * vector.dtype.bitwidth // 8))
def view_as_bytes(emitter: Emitter, vector: Any) -> Any:
    return emitter.builder.bitcast(vector, emitter.llvm_return_type)


@primitive(lambda table, indices: VectorType(table.dtype, indices.width))
def lookup_lanes(emitter: Emitter, table: Any, indices: Any) -> Any:
    """Return `table[indices % width]`, where `width` is the number of lanes in `table`.

    LLVM compiles each `width` indices to one shuffle if the CPU has a suitable instruction.
    """
    builder = emitter.builder
    width = table.type.count
    results = []
    for start in range(0, indices.type.count, width):
        batch = emitter.shuffle(indices, indices, range(start, start + width))
        batch = builder.and_(batch, batch.type([width - 1] * width))
        result = table.type(None)
        for lane in map(INT32, range(width)):
            entry = builder.extract_element(table, builder.extract_element(batch, lane))
            result = builder.insert_element(result, entry, lane)
        results.append(result)
    return emitter.concatenate(results)


@primitive(lambda vector: vector)
def ceil(emitter: Emitter, vector: Any) -> Any:
    name = f"llvm.ceil.v{emitter.return_type.width}f{emitter.return_type.dtype.bitwidth}"
    return emitter.call_llvm_intrinsic(name, vector.type, vector)


@primitive(lambda vector, index: vector.dtype)
def get_lane(emitter: Emitter, vector: Any, index: Any) -> Any:
    return emitter.builder.extract_element(vector, index)


@primitive(lambda first, second: VectorType(first.dtype, 2 * first.width))
def interleave(emitter: Emitter, first: Any, second: Any) -> Any:
    """Return `first[0], second[0], first[1], second[1], ...`."""
    width = first.type.count
    return emitter.shuffle(first, second, [k // 2 + k % 2 * width for k in range(2 * width)])


@primitive(lambda vector, start: VectorType(vector.dtype, vector.width // 2))
def deinterleave(emitter: Emitter, vector: Any, start: Any) -> Any:
    """Return `vector[start::2]`, where `start` is 0 or 1."""
    even_lanes = emitter.shuffle(vector, vector, range(0, vector.type.count, 2))
    odd_lanes = emitter.shuffle(vector, vector, range(1, vector.type.count, 2))
    return emitter.builder.select(emitter.is_nonzero(start), odd_lanes, even_lanes)


@primitive(lambda vector: VectorType(vector.dtype, vector.width // 2))
def get_lower_half(emitter: Emitter, vector: Any) -> Any:
    return emitter.shuffle(vector, vector, range(emitter.return_type.width))


@primitive(lambda vector, index: VectorType(vector.dtype, vector.width // 4))
def get_quarter(emitter: Emitter, vector: Any, index: Any) -> Any:
    """Return quarter `index` of the lanes, for `index` from 0 to 3."""
    builder = emitter.builder
    width = emitter.return_type.width
    quarters = [
        emitter.shuffle(vector, vector, range(k * width, (k + 1) * width)) for k in range(4)
    ]
    result = quarters[0]
    for k in range(1, 4):
        result = builder.select(builder.icmp_signed("==", index, INT64(k)), quarters[k], result)
    return result


@primitive(lambda vector, previous: vector)
def accumulate_pairs(emitter: Emitter, vector: Any, previous: Any) -> Any:
    """Return cumulative sums of the even and of the odd lanes, interleaved.

    The two sums start from the last two lanes of `previous`.
    """
    width = vector.type.count
    pair = emitter.shuffle(previous, previous, [width - 2, width - 1])
    sums = []
    for start in range(0, width, 2):
        pair = emitter.builder.add(pair, emitter.shuffle(vector, vector, [start, start + 1]))
        sums.append(pair)
    return emitter.concatenate(sums)


def _reduce_lanes(emitter: Emitter, vector: Any, combine: BinaryOperation) -> Any:
    while (width := vector.type.count) > 1:
        low = emitter.shuffle(vector, vector, range(width // 2))
        high = emitter.shuffle(vector, vector, range(width // 2, width))
        vector = combine(emitter, emitter.argument_types[0], low, high)
    return emitter.builder.extract_element(vector, INT32(0))


@primitive(lambda vector: vector.dtype)
def reduce_sum(emitter: Emitter, vector: Any) -> Any:
    return _reduce_lanes(emitter, vector, make_arithmetic(*_INSTRUCTIONS["add"]))


@primitive(lambda vector: vector.dtype)
def reduce_max(emitter: Emitter, vector: Any) -> Any:
    return _reduce_lanes(emitter, vector, make_selection(">"))


@primitive(lambda mask: types.int64)
def pack_mask(emitter: Emitter, mask: Any) -> Any:
    """Return an integer whose bit k is lane k of the boolean vector `mask`."""
    return emitter.builder.zext(emitter.builder.bitcast(mask, ir.IntType(mask.type.count)), INT64)


@primitive(lambda bits, width: VectorType(types.boolean, width.literal_value))
def unpack_mask(emitter: Emitter, bits: Any, width: Any) -> Any:
    """Return a boolean vector of `width` lanes whose lane k is bit k of `bits`."""
    low_bits = emitter.builder.trunc(bits, ir.IntType(emitter.return_type.width))
    return emitter.builder.bitcast(low_bits, emitter.llvm_return_type)


@primitive(lambda bits: types.int64)
def count_bits(emitter: Emitter, bits: Any) -> Any:
    """Return the number of set bits."""
    return emitter.builder.ctpop(bits)


@primitive(lambda bits: types.int64)
def count_trailing_zeros(emitter: Emitter, bits: Any) -> Any:
    """Return the index of the lowest set bit, or 64 if `bits` is 0."""
    is_zero_undefined = ir.IntType(1)(0)
    return emitter.builder.cttz(bits, is_zero_undefined)
