"""Input data: from a table, batches or files to a schema, bin thresholds and a `Dataset`."""
