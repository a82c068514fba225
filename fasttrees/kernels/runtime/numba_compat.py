"""Every use of a private or undocumented Numba API. Review this module when upgrading Numba.

Other modules use only the top-level `numba` namespace and `numba.extending`. No private class is
subclassed at import time. Numba's compiler objects are untyped, hence the `Any` annotations.
"""

import functools
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, config, serialize
from numba.core.runtime import rtsys
from numba.misc.appdirs import AppDirs

from fasttrees.kernels.runtime.cpu_target import select_cpu_target

# Kernels never allocate. With Numba's runtime (NRT) disabled, array views are not
# reference-counted.
KERNEL_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}


def get_compiler_config() -> tuple[object, ...]:
    """Return the values of NUMBA_BOUNDSCHECK and NUMBA_OPT, which affect the generated code."""
    return config.BOUNDSCHECK, int(config.OPT)


def get_user_cache_directory(application_name: str) -> Path:
    """Return the platform's per-user cache directory for `application_name`."""
    return Path(AppDirs(application_name, appauthor=False).user_cache_dir)


@functools.cache
def _get_kernel_codegen(host_codegen: Any) -> Any:
    """Return a code generator like `host_codegen`, with the features of `select_cpu_target`.

    It is a separate instance, so the application's own Numba functions are unaffected.
    """

    class KernelCodegen(codegen.JITCPUCodegen):
        def _customize_tm_features(self) -> str:
            return select_cpu_target(*host_codegen.magic_tuple()).features

    return KernelCodegen("fasttrees")


@functools.cache
def _define_link_only_library() -> type:
    """Return the code library class of subroutines, defined on the first compilation."""

    class LinkOnlyLibrary(codegen.JITCodeLibrary):
        """Code that is optimized and assembled only as part of the kernels that link it.

        By default Numba repeats both steps at each level of the call graph, which takes a third
        of the compile time.
        """

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True
            self._get_module_for_linking()  # caches a copy of the module for callers
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"
            super()._finalize_final_module()

    return LinkOnlyLibrary


def make_compiler_options(function_name: str, is_subroutine: bool) -> dict[str, object]:
    """Return the `njit` options that select the code generator. Only kernels call a subroutine."""

    def create_pipeline(*arguments: Any) -> Any:
        pipeline = compiler.Compiler(*arguments)
        kernel_codegen = _get_kernel_codegen(pipeline.state.targetctx.codegen())
        if is_subroutine:
            library = _define_link_only_library()(kernel_codegen, function_name)
        else:
            library = kernel_codegen.create_library(function_name)
            library.enable_object_caching()
        pipeline.state.library = library
        return pipeline

    # Numba only calls `pipeline_class`, so a factory function can replace a subclass.
    return {"no_cpython_wrapper": is_subroutine, "pipeline_class": create_pipeline}


class PayloadCache(Protocol):
    """Storage for the serialized machine code of one function, keyed by signature and CPU."""

    def load_payload(self, key: str) -> bytes | None: ...

    def save_payload(self, key: str, payload: bytes) -> None: ...


def _describe_type(numba_type: Any) -> object:
    """Return the name of a type, with the module and field names that it omits for named tuples.

    A kernel need not import the classes of its arguments, so its source hash may not cover them.
    """
    if not isinstance(numba_type, types.BaseTuple):
        return str(numba_type)
    tuple_class: Any = getattr(numba_type, "instance_class", tuple)
    field_names = getattr(tuple_class, "_fields", ())
    field_types = [_describe_type(field_type) for field_type in numba_type]
    return tuple_class.__module__, tuple_class.__qualname__, field_names, field_types


class _DispatcherCacheAdapter:
    """Implements the interface that a Numba dispatcher expects of its `_cache` attribute."""

    cache_path = None

    def __init__(self, cache: PayloadCache) -> None:
        self._cache = cache

    @staticmethod
    def _make_key(signature: Any, target_codegen: Any) -> str:
        argument_types = getattr(signature, "args", signature)
        cpu_target = select_cpu_target(*target_codegen.magic_tuple())
        return repr((cpu_target.cache_key, list(map(_describe_type, argument_types))))

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        payload = self._cache.load_payload(self._make_key(signature, target_context.codegen()))
        if payload is None:
            return None
        # target_context.refresh() would import all of Numba's implementations, which takes 0.3 s.
        rtsys.initialize(target_context)
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if compile_result.library.has_dynamic_globals:
            return  # the code embeds addresses that are valid only in this process
        key = self._make_key(signature, compile_result.codegen)
        self._cache.save_payload(key, serialize.dumps(compile_result._reduce()))

    def flush(self) -> None:
        """Do nothing: keys cover all inputs of the compilation, so entries never become stale."""


def set_dispatcher_cache(dispatcher: Any, cache: PayloadCache) -> None:
    """Make `dispatcher` load and save its compiled code through `cache`."""
    dispatcher._cache = _DispatcherCacheAdapter(cache)


def has_dispatcher_cache(dispatcher: Any) -> bool:
    """Return whether `set_dispatcher_cache` was called on `dispatcher`."""
    return isinstance(dispatcher._cache, _DispatcherCacheAdapter)


class CompiledFunction:
    """The specialization of `dispatcher` for `signature`, compiled or loaded on construction."""

    def __init__(self, dispatcher: Any, signature: Any) -> None:
        self._result = dispatcher.get_compile_result(signature)

    @property
    def symbol_name(self) -> str:
        return self._result.fndesc.mangled_name

    def get_c_address(self) -> int:
        """Return the address of the wrapper that has the C calling convention."""
        wrapper_name = self._result.fndesc.llvm_cfunc_wrapper_name
        return int(self._result.library.get_pointer_to_function(wrapper_name))

    def emit_call(self, lowering: "Lowering", arguments: Sequence[Any]) -> Any:
        """Link and call the function. Return an i1 that is set if it raised an exception."""
        result = self._result
        lowering.context.add_linking_libs([result.library])
        status, _ = lowering.context.call_internal_no_propagate(
            lowering.builder, result.fndesc, result.signature, arguments
        )
        return status.is_error


class Lowering:
    """The operations of Numba's target context and `cgutils` that intrinsics need.

    Arguments named `*_type` are Numba types unless stated otherwise. Values are llvmlite values.
    """

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder

    def get_llvm_type(self, numba_type: Any) -> Any:
        return self.context.get_value_type(numba_type)

    def get_void_value(self) -> Any:
        """Return the value that the code generator of a void intrinsic must return."""
        return self.context.get_dummy_value()

    def cast(self, value: Any, source_type: Any, target_type: Any) -> Any:
        return self.context.cast(self.builder, value, source_type, target_type)

    def get_array_data(self, array_type: Any, array: Any) -> Any:
        """Return the pointer to the first element of `array`."""
        return self.context.make_array(array_type)(self.context, self.builder, array).data

    def check_bounds(self, array_type: Any, array: Any, index: Any, count: int) -> None:
        """Under NUMBA_BOUNDSCHECK=1, check `count` elements of the flat `array` from `index`."""
        if not self.context.enable_boundscheck:
            return
        builder = self.builder
        size = self.context.make_array(array_type)(self.context, builder, array).nitems
        with builder.if_then(builder.icmp_signed("<", index, index.type(0)), likely=False):
            self.raise_index_error("array index is negative")
        last_index = builder.add(index, index.type(count - 1))
        cgutils.do_boundscheck(self.context, builder, last_index, size)

    def raise_index_error(self, message: str) -> None:
        self.context.call_conv.return_user_exc(self.builder, IndexError, (message,))

    def call_llvm_intrinsic(self, name: str, llvm_return_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(llvm_return_type, [value.type for value in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def is_nonzero(self, value: Any) -> Any:
        return cgutils.is_not_null(self.builder, value)

    def allocate_on_stack(self, initial_value: Any) -> Any:
        """Return a pointer to a stack variable that holds `initial_value`."""
        return cgutils.alloca_once_value(self.builder, initial_value)

    def pack_struct(self, values: Sequence[Any]) -> Any:
        return cgutils.make_anonymous_struct(self.builder, values)

    def unpack_struct(self, struct: Any) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, struct)

    def get_field_pointer(self, struct_pointer: Any, field_index: int) -> Any:
        return cgutils.gep_inbounds(self.builder, struct_pointer, 0, field_index)

    def emit_loop(self, count: Any, emit_body: Callable[[Any], None]) -> None:
        """Emit a loop over `range(count)` whose body is generated by `emit_body(index)`."""
        with cgutils.for_range(self.builder, count) as loop:
            emit_body(loop.index)
