"""Training and prediction on a Dask cluster. Dask is imported on first use."""
