"""The on-disk cache of compiled kernels.

Numba's cache numbers its files sequentially, so concurrent processes can assign one file to two
signatures, and it misses edits to a callee in another file. Here the file name is a hash of every
input of the compilation, and the file starts with a checksum of its payload.
"""

import contextlib
import functools
import hashlib
import os
import sys
import time
from pathlib import Path

import llvmlite
import numba
import numpy as np

from fasttrees.kernels.runtime.numba_compat import get_compiler_config, get_user_cache_directory
from fasttrees.kernels.runtime.source_hash import compute_source_hash
from fasttrees.utils.atomic_write import open_atomic
from fasttrees.utils.progress_bar import print_notice_once

KERNELS_DIRECTORY = Path(__file__).parent.parent
CHECKSUM_BYTES = hashlib.sha256().digest_size
MAX_UNUSED_SECONDS = 30 * 24 * 3600
COMPILATION_NOTICE = "fasttrees is compiling its kernels. They are cached for later runs."


def get_cache_directories() -> list[Path]:
    """Return the directories to search, in order. Kernels are saved in the first writable one."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "fasttrees"]
    return [KERNELS_DIRECTORY / "__pycache__", get_user_cache_directory("fasttrees")]


@functools.cache
def _compute_build_key() -> tuple[object, ...]:
    """Return the part of the cache key that all kernels share."""
    # Read from sys.modules, because importing the root package would make every layer a dependency.
    package_version = sys.modules["fasttrees"].__version__
    tool_versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    return package_version, tool_versions, get_compiler_config()


@functools.cache  # once per process
def _remove_stale_files(directory: Path) -> None:
    """Remove the files that no process has used for MAX_UNUSED_SECONDS.

    Only age identifies a stale file, because other installations may share `directory`.
    """
    oldest_time = time.time() - MAX_UNUSED_SECONDS
    for path in (*directory.glob("*.kernel"), *directory.glob(".*.tmp")):
        with contextlib.suppress(OSError):
            status = path.stat()
            # A reader without write permission can update only the access time.
            if max(status.st_mtime, status.st_atime) < oldest_time:
                path.unlink()


class KernelCache:
    """The cache files of one kernel. Unreadable, corrupt and unwritable files are skipped."""

    def __init__(self, module_name: str, function_name: str) -> None:
        self._function_name = function_name
        self._function_key = module_name, function_name, compute_source_hash(module_name)

    def _make_file_name(self, key: str) -> str:
        full_key = repr((_compute_build_key(), self._function_key, key))
        return f"{self._function_name}-{hashlib.sha256(full_key.encode()).hexdigest()[:32]}.kernel"

    def load_payload(self, key: str) -> bytes | None:
        """Return the payload saved under `key`, or None if no file has a valid checksum."""
        file_name = self._make_file_name(key)
        for directory in get_cache_directories():
            with contextlib.suppress(OSError):
                content = (directory / file_name).read_bytes()
                payload = content[CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == content[:CHECKSUM_BYTES]:
                    with contextlib.suppress(OSError):
                        os.utime(directory / file_name)  # records the use, also under noatime
                    return payload
        print_notice_once(COMPILATION_NOTICE)
        return None

    def save_payload(self, key: str, payload: bytes) -> None:
        for directory in get_cache_directories():
            with contextlib.suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                with open_atomic(directory / self._make_file_name(key)) as file:
                    file.write(hashlib.sha256(payload).digest() + payload)
                _remove_stale_files(directory)
                return
