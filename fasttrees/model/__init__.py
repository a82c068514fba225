"""The fitted model: its tree arrays, prediction, validation and serialization."""
