"""Timing and memory benchmarks that asv tracks across commits."""
