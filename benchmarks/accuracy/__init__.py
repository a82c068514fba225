"""Test loss of the default boosting fit against the defaults of other libraries."""
