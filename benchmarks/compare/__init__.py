"""Comparisons with other libraries. `python -m benchmarks.compare --help` lists them."""
