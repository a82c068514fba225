"""Kernels that build CART trees depth first, one thread per subtree, and prune them."""
