"""Utilities that depend on no other fasttrees package."""
