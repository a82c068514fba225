"""Kernels that select bin thresholds, map values to bins and lay the bins out in memory."""
