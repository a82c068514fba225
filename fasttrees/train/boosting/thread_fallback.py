"""Falling back to one thread while other processes occupy the cores.

A small tree launches its workers every few microseconds. If one of them must wait for a core at
each launch, a fit takes a hundred times as long as on one thread. The model is the same either way.
"""

import contextlib
import math
from collections.abc import Iterator
from time import perf_counter

from fasttrees.kernels.runtime import SINGLE_THREAD, ThreadContext

MAX_MONITORED_ENTRIES = 2**24  # in a larger matrix, launches are long compared with such waits
REFERENCE_ROUND = 2  # is timed on one thread; round 1 may include loading kernels
SLOWDOWN_THRESHOLD = 3  # a round is slow if it takes this many times the single-thread time
MAX_CONSECUTIVE_SLOW_ROUNDS = 2
INITIAL_BACKOFF_ROUNDS = 32  # single-thread rounds before the next attempt; doubles each time


class ThreadFallbackPolicy:
    """Selects the threads of each round from the durations of the previous rounds."""

    def __init__(self, threads: ThreadContext, n_entries: int) -> None:
        self._threads = threads
        self._is_monitored = n_entries <= MAX_MONITORED_ENTRIES
        self._round = 0
        self._slow_round_count = 0
        self._backoff_rounds = INITIAL_BACKOFF_ROUNDS
        self._backoff_end = 0
        self._single_thread_seconds = math.inf

    @contextlib.contextmanager
    def time_round(self) -> Iterator[ThreadContext]:
        """Yield the threads for the next round, and record its duration."""
        if self._is_monitored:
            self._round += 1
        use_single_thread = self._round == REFERENCE_ROUND or self._round < self._backoff_end
        start = perf_counter()
        yield SINGLE_THREAD if use_single_thread else self._threads
        seconds = perf_counter() - start
        if use_single_thread:
            self._single_thread_seconds = seconds
        elif seconds <= SLOWDOWN_THRESHOLD * self._single_thread_seconds:
            self._slow_round_count = 0
        else:
            self._slow_round_count += 1
            if self._slow_round_count >= MAX_CONSECUTIVE_SLOW_ROUNDS:
                self._backoff_end = self._round + self._backoff_rounds
                self._backoff_rounds *= 2
