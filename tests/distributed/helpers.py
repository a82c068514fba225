"""Clusters and Dask tables for the tests of `fasttrees.distributed`."""

import contextlib

import dask
import dask.dataframe as dd
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

FORKSERVER_CONFIG = {"distributed.worker.multiprocessing-method": "forkserver"}
# Each takes the two tables of the `parquet_tables` fixture.
SHUFFLING_OPERATIONS = {
    "merge": lambda orders, customers: orders.merge(customers, on="customer"),
    "broadcast": lambda orders, customers: orders.merge(customers, on="customer", broadcast=True),
    "sort_values": lambda orders, _: orders.sort_values("customer"),
    "set_index": lambda orders, _: orders.set_index("customer"),
    "groupby": lambda orders, _: orders.groupby("customer").mean(split_out=3),
}


@contextlib.contextmanager
def start_cluster(worker_count, preload=("fasttrees",)):
    """Yield the client of a cluster of local processes. Nannies restart killed workers.

    Workers are forked from a server that has imported `preload`, which saves seconds per start.
    """
    with dask.config.set(FORKSERVER_CONFIG):
        get_mp_context().set_forkserver_preload(["distributed", "dask.dataframe", *preload])
    with (
        dask.config.set(FORKSERVER_CONFIG),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def partition_frame(frame, starts=(0, 0, 700, 700, 9000)):
    """Return a Dask DataFrame. The default partitions are uneven, and two of them are empty."""
    stops = [*starts[1:], len(frame)]
    return dd.from_map(lambda start, stop: frame[start:stop], starts, stops, meta=frame[:0])
