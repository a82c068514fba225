"""Helpers for the current Dask client."""

import contextlib
import itertools
import pickle
import sys
import uuid
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.utils.optional_imports import import_optional

# Dask is an optional dependency, so its classes are not imported for annotations.
DaskClient: TypeAlias = Any
DaskFuture: TypeAlias = Any
DaskCollection: TypeAlias = Any

LARGE_GRAPH_THRESHOLD_KEY = "distributed.admin.large-graph-warning-threshold"


def get_client() -> DaskClient:
    """Return the current `distributed.Client`, or raise ValueError if there is none."""
    try:
        return import_optional("distributed").get_client()
    except ValueError:
        raise ValueError(
            "X is a Dask collection, which fit processes on a cluster, but there is no active "
            "client. Create a dask.distributed.Client first."
        ) from None


def get_worker_threads(client: DaskClient) -> dict[str, int]:
    """Return the thread count of each worker, keyed and sorted by worker address."""
    while not (thread_counts := client.nthreads()):
        client.wait_for_workers(1)  # the only worker may be restarting
    return dict(sorted(thread_counts.items()))


@contextlib.contextmanager
def use_direct_connections(client: DaskClient) -> Iterator[None]:
    """Connect directly to the workers of a LocalCluster, unless `direct_to_workers` is set.

    By default the scheduler relays every actor call. Only a LocalCluster's workers are known to be
    reachable from the client.
    """
    previous = client.direct_to_workers
    if previous is None and isinstance(client.cluster, import_optional("distributed").LocalCluster):
        client.direct_to_workers = True
    try:
        yield
    finally:
        client.direct_to_workers = previous


def split_by_threads(
    n_items: int, thread_counts: list[int], alignment: int = 1
) -> list[tuple[int, int]]:
    """Split `range(n_items)` into (start, stop) ranges in proportion to `thread_counts`.

    Every boundary is a multiple of `alignment` or equals `n_items`. Ranges can be empty.
    """
    fractions = np.cumsum([0, *thread_counts]) / sum(thread_counts)
    n_blocks = -(-n_items // alignment)
    boundaries = np.minimum(np.round(fractions * n_blocks).astype(int) * alignment, n_items)
    return list(itertools.pairwise(boundaries.tolist()))


def resolve_worker_threads(n_worker_threads: int, n_jobs: int | None) -> int:
    """Return the number of threads to use. Call it on the worker, whose CPUs `n_jobs` refers to."""
    return min(n_worker_threads, resolve_n_threads(n_jobs))


def submit_value(client: DaskClient, value: object) -> DaskFuture:
    """Send `value` to the cluster once, and return a future that many tasks can share.

    Unlike scattered data, the value is restored from the scheduler if its worker is lost.
    """
    pickled_value = import_optional("cloudpickle").dumps(value)
    with import_optional("dask").config.set({LARGE_GRAPH_THRESHOLD_KEY: sys.maxsize}):
        return client.submit(pickle.loads, pickled_value, key=f"value-{uuid.uuid4().hex}")
