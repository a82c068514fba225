"""Fit bin thresholds, and map feature values to uint8 bin indices."""
