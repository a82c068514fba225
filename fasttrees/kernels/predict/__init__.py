"""Kernels that read fitted trees: prediction, tree structure and TreeSHAP."""
