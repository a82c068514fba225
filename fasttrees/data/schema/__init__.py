"""Infer feature types and categories, and encode input columns as numbers."""
