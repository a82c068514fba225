"""Build trees or run chains, locally or on Dask workers that each hold all binned rows."""

import copy
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from fasttrees.data.input.frame import is_dask_collection
from fasttrees.distributed.client import (
    DaskClient,
    get_client,
    get_worker_threads,
    resolve_worker_threads,
    split_by_threads,
    submit_value,
)
from fasttrees.kernels.common.memory import copy_aligned
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.progress_bar import ProgressCallback
from fasttrees.utils.typing import UInt8Array

Result = TypeVar("Result")
# Arguments: the data, the indices of the trees or chains, the thread count, a progress callback.
Task = Callable[[TrainingData, range, int, ProgressCallback], Iterator[Result]]

# Copies of the bins on a worker: Dask's, the transfer buffer, column-major and row-major.
N_BIN_COPIES = 4
# Several smaller tasks per worker balance the load.
MAX_TASKS_PER_WORKER = 4


def _run_on_worker(
    task: Task[Result],
    data: TrainingData,
    bins: UInt8Array,
    indices: range,
    n_worker_threads: int,
    n_jobs: int | None,
) -> tuple[list[Result], int]:
    """Return the results of `task`, and the number of progress steps that it reported."""
    # Deserialized arrays are read-only, and kernels are compiled for writable arrays.
    data = copy.deepcopy(data)._replace(bins=copy_aligned(bins))
    n_threads = resolve_worker_threads(n_worker_threads, n_jobs)
    step_counts: list[int] = []  # appending is thread-safe
    results = list(task(data, indices, n_threads, lambda n_steps=1: step_counts.append(n_steps)))
    return results, sum(step_counts)


def _check_worker_memory(
    client: DaskClient, worker_threads: dict[str, int], data: TrainingData, bytes_per_row: int
) -> None:
    worker_infos = client.scheduler_info(n_workers=-1)["workers"]
    for address, n_threads in worker_threads.items():
        required_bytes = N_BIN_COPIES * data.bins.size + n_threads * bytes_per_row * len(data.y)
        memory_limit = worker_infos.get(address, {}).get("memory_limit") or 0
        if 0 < memory_limit < required_bytes:
            raise MemoryError(
                "This estimator needs all binned rows of X on each worker, about "
                f"{required_bytes / 1e9:.2g} GB, but worker {address} has a memory_limit of "
                f"{memory_limit / 1e9:.2g} GB. Increase memory_limit, or use gradient boosting."
            )


def run_tasks(
    task: Task[Result],
    data: TrainingData,
    indices: range,
    n_jobs: int | None,
    bytes_per_row: int,
    update_progress: ProgressCallback,
) -> Generator[Result, None, None]:
    """Yield the results of `task` for `indices`, in order.

    If `data.bins` is a Dask array, `indices` are divided among the workers. Otherwise `task` runs
    in this process. `bytes_per_row` is the memory that each thread needs per training row.
    """
    if not is_dask_collection(data.bins):
        yield from task(data, indices, resolve_n_threads(n_jobs), update_progress)
        return
    client = get_client()
    worker_threads = get_worker_threads(client)
    _check_worker_memory(client, worker_threads, data, bytes_per_row)
    bins_future = client.compute(data.bins)
    task_future = submit_value(client, task)
    data_future = submit_value(client, data._replace(bins=None, feature_matrix=None))
    indices_per_thread = len(indices) // sum(worker_threads.values())
    tasks_per_worker = min(MAX_TASKS_PER_WORKER, max(1, indices_per_thread))
    assignments = list(worker_threads.items()) * tasks_per_worker
    ranges = split_by_threads(len(indices), [n_threads for _, n_threads in assignments])
    futures = [
        client.submit(
            _run_on_worker,
            task_future,
            data_future,
            bins_future,
            indices[start:stop],
            n_threads,
            n_jobs,
            workers=[address],
            allow_other_workers=True,
            pure=False,
        )
        for (address, n_threads), (start, stop) in zip(assignments, ranges, strict=True)
        if start < stop
    ]
    for future in futures:
        results, n_steps = future.result()
        update_progress(n_steps)
        yield from results
