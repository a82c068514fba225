"""Compilation, the kernel cache and the thread policy."""

from fasttrees.kernels.runtime.decorators import inline, kernel, subroutine
from fasttrees.kernels.runtime.parallel_for import call_function_pointer, parallel
from fasttrees.kernels.runtime.threads import (
    SINGLE_THREAD,
    ThreadContext,
    acquire_threads,
    guard_user_code,
    resolve_n_threads,
)

__all__ = [
    "SINGLE_THREAD",
    "ThreadContext",
    "acquire_threads",
    "call_function_pointer",
    "guard_user_code",
    "inline",
    "kernel",
    "parallel",
    "resolve_n_threads",
    "subroutine",
]
