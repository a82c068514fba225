"""The decorators that compile kernels. A function is compiled on its first call."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from fasttrees.kernels.runtime.cache import KernelCache
from fasttrees.kernels.runtime.numba_compat import (
    KERNEL_OPTIONS,
    make_compiler_options,
    set_dispatcher_cache,
)

Dispatcher = Any  # the untyped callable that numba.njit returns

_OPTIONS = {"nogil": True, "error_model": "numpy", **KERNEL_OPTIONS}


def check_jit_enabled() -> None:
    """Raise RuntimeError under NUMBA_DISABLE_JIT, because intrinsics cannot run as Python code."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "fasttrees requires Numba's compiler, but NUMBA_DISABLE_JIT is set. Unset it, or set "
            "NUMBA_DISABLE_JIT=0."
        )


def compile_cached(function: Callable[..., object], **options: object) -> Dispatcher:
    """Compile `function` with the `njit` options `options`, through the on-disk kernel cache."""
    if numba.config.DISABLE_JIT:
        return functools.wraps(function)(lambda *arguments, **keywords: check_jit_enabled())
    options |= make_compiler_options(function.__name__, is_subroutine=False)
    dispatcher = numba.njit(**options)(function)
    set_dispatcher_cache(dispatcher, KernelCache(function.__module__, function.__name__))
    return dispatcher


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that Python calls."""
    return compile_cached(function, **_OPTIONS)


def subroutine(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only kernels call."""
    options = make_compiler_options(function.__name__, is_subroutine=True)
    return numba.njit(**_OPTIONS, **options)(function)


def inline(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only kernels call, and inline it into each caller."""
    options = make_compiler_options(function.__name__, is_subroutine=True)
    return numba.njit(**_OPTIONS, **options, forceinline=True)(function)
