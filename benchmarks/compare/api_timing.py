"""Timing every public call on small, medium and large tables."""

import importlib
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.api_calls import build_api_calls
from benchmarks.compare.api_tasks import make_array_task
from benchmarks.compare.bart import SamplerResult

ROW_COUNTS = (200, 20_000, 2_000_000)
REPEAT_SECONDS = 0.25
# A peer's timeout is this multiple of fasttrees' time, or the fastest peer's time if that is less.
TIMEOUT_FACTOR = 2
MIN_TIMEOUT_SECONDS = 0.5


def _time_call(function):
    start_time = time.perf_counter()
    result = function()
    if isinstance(result, SamplerResult):  # Excludes the startup time of R.
        return result.fit_seconds + result.predict_seconds
    return time.perf_counter() - start_time


def _measure_call(label, library, row_counts, send_message=lambda message: None):
    """Return the minimum seconds of the call named `label` for each of `row_counts`."""
    warnings.simplefilter("ignore")
    api_call = build_api_calls()[label]
    api_call.prepare(library, ROW_COUNTS[0])()
    min_durations = []
    for row_count in row_counts:
        function = api_call.prepare(library, row_count)
        send_message("started")
        durations = [_time_call(function)]
        send_message("finished")
        while sum(durations) < REPEAT_SECONDS:
            durations.append(_time_call(function))
        min_durations.append(min(durations))
        send_message(min_durations[-1])
    return min_durations


def _run_peer_process(*arguments):
    os.setsid()  # A new process group, so that killpg also ends this process's children.
    _measure_call(*arguments)


def _measure_peer(label, peer, timeouts):
    """Return the seconds for each row count that has a timeout, or None where it was exceeded."""
    context = multiprocessing.get_context("fork")  # Safe: no library has started threads here.
    durations = []
    while len(durations) < len(timeouts):
        connection, child_connection = context.Pipe()
        row_counts = ROW_COUNTS[len(durations) : len(timeouts)]
        process = context.Process(
            target=_run_peer_process, args=(label, peer, row_counts, child_connection.send)
        )
        process.start()
        child_connection.close()
        for timeout in timeouts[len(durations) :]:
            connection.recv()  # "started"
            if not connection.poll(max(timeout, MIN_TIMEOUT_SECONDS)):
                durations.append(None)
                break
            connection.recv()  # "finished"
            durations.append(connection.recv())
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return durations


def _format_cell(seconds, peer_seconds, peer):
    duration = f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
    ratio = f"{peer_seconds / seconds:.2f}x"
    return f"**{ratio}** {duration}, {peer}" if peer else f"**over {ratio}** {duration}"


def _compare_with_peers(label, peers, fasttrees_durations):
    """Return one table cell for each of `ROW_COUNTS`."""
    timeouts = [
        max(TIMEOUT_FACTOR * seconds, MIN_TIMEOUT_SECONDS) for seconds in fasttrees_durations
    ]
    fastest_peers = [None] * len(timeouts)
    for peer in peers:
        for index, seconds in enumerate(_measure_peer(label, peer, timeouts)):
            if seconds is not None and seconds < timeouts[index]:
                timeouts[index] = seconds
                fastest_peers[index] = peer
    cells = list(map(_format_cell, fasttrees_durations, timeouts, fastest_peers))
    return cells + [""] * (len(ROW_COUNTS) - len(cells))


def compare_api_calls(data_directory, row_filter):
    yield ["Call", *(f"{row_count:,} rows" for row_count in ROW_COUNTS)]
    # The peers' forked processes inherit these modules and the cached table.
    for module_name in ("lightgbm", "xgboost", "catboost", "sklearn.ensemble"):
        importlib.import_module(module_name)
    make_array_task(ROW_COUNTS[-1])
    # fasttrees runs in a spawned process, because it uses one thread after a fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for label, api_call in build_api_calls().items():
            if any(pattern in label for pattern in row_filter.split("|")):
                row_counts = [count for count in ROW_COUNTS if count <= api_call.max_row_count]
                durations = pool.submit(_measure_call, label, FASTTREES, row_counts).result()
                yield [label, *_compare_with_peers(label, api_call.peers, durations)]
