"""All compiled code. Only this package imports Numba and llvmlite."""
