"""A parallel loop that kernels can launch.

There is one `parallel=True` driver, which calls tasks through a function pointer. Each task is
therefore compiled once for serial and parallel use, and a single-threaded call never loads a
threading layer.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from fasttrees.kernels.runtime.decorators import (
    check_jit_enabled,
    compile_cached,
    kernel,
    subroutine,
)
from fasttrees.kernels.runtime.numba_compat import CompiledFunction, Lowering
from fasttrees.utils.start_method import preserve_start_method

_INT64 = ir.IntType(64)
# Field indices of the frame, the struct that all workers of one launch share.
_NEXT_ITEM, _N_ITEMS, _HAS_FAILED, _ARGUMENTS = range(4)

# The sum of one increment for the launch in progress and for each call of user code in progress.
# The driver finds it by symbol name, because cached code cannot contain an address.
launch_state = ctypes.c_int64()
LAUNCH_INCREMENT = 1
USER_CODE_INCREMENT = 2
_LAUNCH_STATE_SYMBOL = "fasttrees_launch_state"
binding.add_symbol(_LAUNCH_STATE_SYMBOL, ctypes.addressof(launch_state))


def _emit_indirect_call(builder: Any, address: Any, *arguments: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [_INT64] * len(arguments))
    builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)


@intrinsic
def call_function_pointer(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    """Call the C function `void f(int64, int64)` at `address` with `first` and `second`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _emit_indirect_call(builder, *values)
        return Lowering(context, builder).get_void_value()

    return types.void(types.int64, types.int64, types.int64), generate_code


@intrinsic
def _fetch_and_add(typing_context: Any, increment: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        state = builder.module.globals.get(_LAUNCH_STATE_SYMBOL)
        if state is None:
            state = ir.GlobalVariable(builder.module, _INT64, _LAUNCH_STATE_SYMBOL)
        return builder.atomic_rmw("add", state, values[0], "seq_cst")

    return types.int64(types.int64), generate_code


@kernel
def add_to_launch_state(increment: int) -> int:
    """Add `increment` to `launch_state` atomically, and return the previous value."""
    return _fetch_and_add(increment)


@functools.partial(compile_cached, parallel=True, nogil=True)
def _run_workers(worker_address: int, frame_address: int, n_workers: int) -> None:
    if _fetch_and_add(LAUNCH_INCREMENT) == 0:
        for worker in numba.prange(n_workers):
            call_function_pointer(worker_address, frame_address, worker)
        _fetch_and_add(-LAUNCH_INCREMENT)
    else:  # user code in another thread may be using Numba's threads
        _fetch_and_add(-LAUNCH_INCREMENT)
        for serial_worker in range(n_workers):
            call_function_pointer(worker_address, frame_address, serial_worker)


@functools.cache
def get_driver_address() -> int:
    """Load the threading layer and the parallel driver, and return the address of the driver."""
    check_jit_enabled()
    signature = types.void(types.int64, types.int64, types.int64)
    with preserve_start_method():
        numba.get_num_threads()  # loads the threading layer
    return CompiledFunction(_run_workers, signature).get_c_address()


def _emit_worker_function(
    context: Any, module: Any, task: CompiledFunction, frame_type: Any
) -> Any:
    """Emit `function(frame, worker)`, which runs item `worker` and then claims unstarted items."""
    name = module.get_unique_name(f"worker_{task.symbol_name}")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INT64, _INT64]), name)
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    lowering = Lowering(context, builder)
    frame_address, worker = function.args
    frame = builder.inttoptr(frame_address, frame_type.as_pointer())
    n_items = builder.load(lowering.get_field_pointer(frame, _N_ITEMS))
    arguments = lowering.unpack_struct(builder.load(lowering.get_field_pointer(frame, _ARGUMENTS)))
    item = lowering.allocate_on_stack(worker)

    loop_header = function.append_basic_block()
    builder.branch(loop_header)
    builder.position_at_end(loop_header)
    with builder.if_then(builder.icmp_signed("<", builder.load(item), n_items)):
        has_raised = task.emit_call(lowering, [worker, builder.load(item), *arguments])
        with builder.if_then(has_raised):
            builder.store(_INT64(1), lowering.get_field_pointer(frame, _HAS_FAILED))
        next_item = lowering.get_field_pointer(frame, _NEXT_ITEM)
        builder.store(builder.atomic_rmw("add", next_item, _INT64(1), "monotonic"), item)
        builder.branch(loop_header)
    builder.ret_void()
    return function


def parallel(function: Callable[..., None]) -> Any:
    """Turn the body of a loop into a launcher that kernels can call.

    `function(worker, item, *arguments)` becomes
    `function(driver_address, n_workers, n_items, arguments)`, which runs each item in
    `range(n_items)` once. Scheduling is dynamic, so the result must not depend on which worker
    runs which item.
    """
    dispatcher = subroutine(function)

    def launch_task(
        typing_context: Any, driver_address: Any, n_workers: Any, n_items: Any, arguments: Any
    ) -> Any:
        argument_types = types.unliteral(arguments)
        task = CompiledFunction(dispatcher, types.void(types.int64, types.int64, *argument_types))

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            driver, worker_count, item_count, task_arguments = values
            lowering = Lowering(context, builder)
            # Worker k starts with item k, so the first item left to claim is worker_count.
            fields = lowering.pack_struct([worker_count, item_count, _INT64(0), task_arguments])
            frame = lowering.allocate_on_stack(fields)
            worker_function = _emit_worker_function(context, builder.module, task, fields.type)
            worker_address = builder.ptrtoint(worker_function, _INT64)
            frame_address = builder.ptrtoint(frame, _INT64)
            is_parallel = builder.icmp_signed(">", worker_count, _INT64(1))
            with builder.if_else(is_parallel) as (parallel_branch, serial_branch):
                with parallel_branch:
                    _emit_indirect_call(
                        builder, driver, worker_address, frame_address, worker_count
                    )
                with serial_branch:
                    _emit_indirect_call(builder, worker_address, frame_address, _INT64(0))
            # A task can raise only under NUMBA_BOUNDSCHECK=1.
            has_failed = builder.load(lowering.get_field_pointer(frame, _HAS_FAILED))
            with builder.if_then(lowering.is_nonzero(has_failed), likely=False):
                lowering.raise_index_error(f"index out of bounds in {function.__name__}")
            return lowering.get_void_value()

        return types.void(types.int64, types.int64, types.int64, argument_types), generate_code

    launch_task.__name__ = function.__name__
    return intrinsic(launch_task)
