"""The number of threads that a call may use, and when it is safe to launch them."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import joblib
import numba

from fasttrees.kernels.runtime.parallel_for import (
    LAUNCH_INCREMENT,
    USER_CODE_INCREMENT,
    add_to_launch_state,
    get_driver_address,
    launch_state,
)

_PF_FORKNOEXEC = 0x40  # Linux's flag for a process that has not called exec since its fork
_POLL_INTERVAL_SECONDS = 1e-4


class ThreadContext(NamedTuple):
    """The threads that a kernel may launch."""

    driver_address: int  # of the parallel driver; unused if n_threads is 1
    n_threads: int


SINGLE_THREAD = ThreadContext(driver_address=0, n_threads=1)

# Numba's workqueue layer aborts the process on concurrent launches, and GNU OpenMP terminates a
# forked child that launches. A caller that cannot acquire this lock runs single-threaded, and a
# forked child holds it permanently.
_launch_lock = threading.Lock()
_user_code_lock = threading.RLock()


def _reset_after_fork() -> None:
    """Disable launches, and release what the parent's other threads held."""
    global _user_code_lock
    _launch_lock.acquire(blocking=False)
    _user_code_lock = threading.RLock()
    launch_state.value = 0


def is_threading_layer_loaded() -> bool:
    """Return whether Numba has started its threads in this process or before a fork."""
    try:
        numba.threading_layer()
    except ValueError:
        return False
    return True


def _may_be_forked() -> bool:
    """Return whether this process may share its initial state with a parent process."""
    if multiprocessing.parent_process() is not None:
        return True
    try:  # of the threading layers, only GNU OpenMP on Linux fails after a fork
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
if is_threading_layer_loaded() and _may_be_forked():
    _reset_after_fork()  # first imported after a fork, from a parent that had used Numba's threads


@functools.cache  # joblib reads cgroup files, which takes 0.2 ms
def _count_available_cpus() -> int:
    return min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS)


def _resolve_default_n_threads() -> int:
    """Return the thread count under the limits that joblib and Numba have for this thread."""
    # With a hint for threads in the active configuration, joblib would replace n_jobs by 1.
    _, n_jobs = joblib.parallel.get_active_backend(prefer=None, require=None)
    n_threads = resolve_n_threads(-1 if n_jobs is None else n_jobs)
    if is_threading_layer_loaded():  # numba.set_num_threads loads it
        numba_limit = numba.get_num_threads()
        if numba_limit < numba.config.NUMBA_NUM_THREADS:
            return min(n_threads, numba_limit)
    return n_threads


def resolve_n_threads(n_jobs: int | None) -> int:
    """Return the minimum of `n_jobs`, the CPUs available to the process and NUMBA_NUM_THREADS.

    Negative values count as in joblib: -1 is all CPUs, -2 all but one. None means all CPUs, unless
    `joblib.parallel_config` or `numba.set_num_threads` sets fewer.
    """
    if n_jobs is None:
        return _resolve_default_n_threads()
    n_cpus = _count_available_cpus()
    n_requested = n_jobs if n_jobs > 0 else n_cpus + 1 + n_jobs
    return max(1, min(n_cpus, int(n_requested)))


@contextlib.contextmanager
def acquire_threads(n_threads: int) -> Iterator[ThreadContext]:
    """Reserve `n_threads` of Numba's threads, or yield `SINGLE_THREAD` if launching is unsafe."""
    if n_threads == 1 or not _launch_lock.acquire(blocking=False):
        yield SINGLE_THREAD
        return
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_launch_lock.release)
        driver_address = get_driver_address()
        cleanup.callback(numba.set_num_threads, numba.get_num_threads())
        numba.set_num_threads(min(n_threads, numba.config.NUMBA_NUM_THREADS))
        yield ThreadContext(driver_address, n_threads)


@contextlib.contextmanager
def guard_user_code() -> Iterator[None]:
    """Let the block call a user's loss or scorer, which may launch Numba's threads itself.

    Unless the threading layer is known to be thread-safe, such blocks run one at a time, and
    kernels in other threads run serially meanwhile.
    """
    if is_threading_layer_loaded() and numba.threading_layer() != "workqueue":
        yield
        return
    with _user_code_lock:
        add_to_launch_state(USER_CODE_INCREMENT)
        try:
            while add_to_launch_state(0) & LAUNCH_INCREMENT:
                time.sleep(_POLL_INTERVAL_SECONDS)
            yield
        finally:
            add_to_launch_state(-USER_CODE_INCREMENT)
