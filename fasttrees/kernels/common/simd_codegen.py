"""The Numba type of a SIMD vector, and the helpers that generate LLVM IR for its operations."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fasttrees.kernels.runtime.numba_compat import Lowering

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()


class VectorType(types.Type):
    """The Numba type of a vector with `width` lanes of type `dtype`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Vector({dtype}, {width})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)

    @property
    def is_signed(self) -> bool:
        return isinstance(self.dtype, types.Integer) and self.dtype.signed


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.width))


class Emitter(Lowering):
    """Generates the instructions of one call to a primitive with the given `signature`."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        super().__init__(context, builder)
        self.argument_types = signature.args
        self.return_type = signature.return_type

    @property
    def llvm_return_type(self) -> Any:
        return self.get_llvm_type(self.return_type)

    def shuffle(self, first: Any, second: Any, indices: Iterable[int]) -> Any:
        """Select the lanes at `indices` from the concatenation of `first` and `second`."""
        indices = list(indices)
        mask = ir.VectorType(INT32, len(indices))(indices)
        return self.builder.shuffle_vector(first, second, mask)

    def concatenate(self, vectors: list[Any]) -> Any:
        """Concatenate `vectors`, whose number must be a power of two."""
        while len(vectors) > 1:
            indices = range(2 * vectors[0].type.count)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(first, second, indices) for first, second in pairs]
        return vectors[0]

    def broadcast(self, value: Any, value_type: Any, target_type: VectorType) -> Any:
        """Copy a scalar `value` to every lane of `target_type`. Return a vector unchanged."""
        if isinstance(value_type, VectorType):
            return value
        scalar = self.cast(value, value_type, target_type.dtype)
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.shuffle(single, single, [0] * target_type.width)

    def compare(self, symbol: str, vector_type: VectorType, left: Any, right: Any) -> Any:
        """Compare lane by lane. As in Python, only "!=" is true for NaN."""
        builder = self.builder
        if vector_type.is_float:
            method = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            method = builder.icmp_signed if vector_type.is_signed else builder.icmp_unsigned
        return method(symbol, left, right)

    def get_vector_pointer(self, array: Any, index: Any, width: int) -> Any:
        """Return a pointer to `width` elements from `index` of `array`, the first argument."""
        array_type = self.argument_types[0]
        self.check_bounds(array_type, array, index, width)
        element = self.builder.gep(self.get_array_data(array_type, array), [index])
        vector_type = self.get_llvm_type(VectorType(array_type.dtype, width))
        return self.builder.bitcast(element, vector_type.as_pointer())

    def prefetch(self, address: Any) -> None:
        for_reading = INT32(0)
        max_locality = INT32(3)
        data_cache = INT32(1)
        self.call_llvm_intrinsic(
            "llvm.prefetch.p0", ir.VoidType(), address, for_reading, max_locality, data_cache
        )


# emit(emitter, vector_type, left, right), which returns the result of a binary operation.
BinaryOperation = Callable[[Emitter, VectorType, Any, Any], Any]


def primitive(infer_return_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(emitter, *values)` into an intrinsic that kernels call with `*values`.

    `infer_return_type(*argument_types)` gives its return type. Integer arguments become int64.
    """

    def register_intrinsic(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emitter = Emitter(context, builder, signature)
            result = emit(emitter, *values)
            return emitter.get_void_value() if result is None else result

        def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
            widened_types = [
                types.int64 if isinstance(argument_type, types.Integer) else argument_type
                for argument_type in argument_types
            ]
            return infer_return_type(*argument_types)(*widened_types), generate_code

        resolve_signature.__name__ = emit.__name__
        resolve_signature.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(resolve_signature)

    return register_intrinsic


def find_common_vector_type(*argument_types: Any) -> Any:
    """Return the only vector type among `argument_types`, or None if there is not exactly one."""
    vector_types = {candidate for candidate in argument_types if isinstance(candidate, VectorType)}
    return vector_types.pop() if len(vector_types) == 1 else None


def register_operator(function: Any, emit: BinaryOperation, returns_mask: bool = False) -> None:
    """Implement the binary `function` for two vectors, or for a vector and a scalar."""

    def infer_return_type(left: Any, right: Any) -> Any:
        vector_type = find_common_vector_type(left, right)
        if returns_mask and vector_type is not None:
            return VectorType(types.boolean, vector_type.width)
        return vector_type

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(context, builder, signature)
        vector_type = find_common_vector_type(*signature.args)
        left = emitter.broadcast(values[0], signature.args[0], vector_type)
        right = emitter.broadcast(values[1], signature.args[1], vector_type)
        return emit(emitter, vector_type, left, right)

    type_callable(function)(lambda context: infer_return_type)
    lower_builtin(function, VectorType, VectorType)(generate_code)
    lower_builtin(function, VectorType, types.Number)(generate_code)
    lower_builtin(function, types.Number, VectorType)(generate_code)


def make_arithmetic(float_name: str, signed_name: str, unsigned_name: str) -> BinaryOperation:
    """Return an operation that emits the LLVM instruction named for the type of the lanes."""

    def emit_instruction(emitter: Emitter, vector_type: VectorType, left: Any, right: Any) -> Any:
        integer_name = signed_name if vector_type.is_signed else unsigned_name
        name = float_name if vector_type.is_float else integer_name
        return getattr(emitter.builder, name)(left, right)

    return emit_instruction


def make_comparison(symbol: str) -> BinaryOperation:
    """Return an operation that computes the mask `left <symbol> right`."""

    def emit_comparison(emitter: Emitter, vector_type: VectorType, left: Any, right: Any) -> Any:
        return emitter.compare(symbol, vector_type, left, right)

    return emit_comparison


def make_selection(symbol: str) -> BinaryOperation:
    """Return an operation that computes `left if left <symbol> right else right` in each lane."""

    def emit_selection(emitter: Emitter, vector_type: VectorType, left: Any, right: Any) -> Any:
        return emitter.builder.select(
            emitter.compare(symbol, vector_type, left, right), left, right
        )

    return emit_selection
