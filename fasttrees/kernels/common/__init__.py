"""SIMD vectors, random numbers and memory helpers shared by all kernels."""
