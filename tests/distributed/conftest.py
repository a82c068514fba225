"""The cluster and the Parquet tables that the Dask tests share."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from tests.distributed.helpers import start_cluster


@pytest.fixture(scope="package")
def client():
    with start_cluster(3) as client:
        yield client


@pytest.fixture(scope="package")
def parquet_tables(tmp_path_factory):
    """Orders and customers. Dask merges the files of a Parquet table if few columns are read."""
    rng = np.random.default_rng(0)
    orders = pd.DataFrame(rng.normal(size=(1200, 4)), columns=["signal", "a", "b", "c"])
    orders["order"] = rng.permutation(1200)
    orders["customer"] = rng.integers(200, size=1200)
    orders["target"] = 3 * orders["signal"]
    orders["weight"] = np.abs(orders["signal"])
    customers = pd.DataFrame({"customer": range(200), "discount": rng.normal(size=200), "age": 1.0})
    directory = tmp_path_factory.mktemp("tables")
    with dask.config.set(scheduler="synchronous"):
        dd.from_pandas(orders, 4).to_parquet(directory / "orders", write_index=False)
        dd.from_pandas(customers, 3).to_parquet(directory / "customers", write_index=False)
    return dd.read_parquet(directory / "orders"), dd.read_parquet(directory / "customers")
