"""Atomic file replacement."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Raised for a directory that is not writable, or for an owner that cannot be assigned.
_NOT_PERMITTED_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.ENOTSUP)


def _create_replacement(target_path: Path, temporary_path: Path) -> BinaryIO | None:
    """Create a file with the owner and permissions of `target_path`, or None if not permitted."""
    try:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(temporary_path.open("xb"))
            if target_path.exists():
                target = target_path.stat()
                temporary = temporary_path.stat()
                if (target.st_uid, target.st_gid) != (temporary.st_uid, temporary.st_gid):
                    os.fchown(file.fileno(), target.st_uid, target.st_gid)
                shutil.copystat(target_path, temporary_path)
            cleanup.pop_all()
            return file
    except OSError as error:
        if error.errno in _NOT_PERMITTED_ERRNOS:
            return None
        raise


def _is_replaceable(path: str, target_path: Path) -> bool:
    """Return whether `path`, which resolves to `target_path`, is a regular file or a new one."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return bool(os.path.basename(path)) and target_path.parent.is_dir()
    if not target_path.is_file():  # also true of /dev/fd/N for an unlinked file
        return False
    os.close(os.open(path, os.O_WRONLY))  # a rename would ignore the permissions of the file
    return True


def _replace_file(target_path: Path, temporary_path: Path) -> None:
    try:
        temporary_path.replace(target_path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(temporary_path, target_path)  # target_path is a mount point


@contextlib.contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open `path` like ``open(path, "wb")``, but replace a regular file only once it is complete.

    Readers never see a partial file, and `path` is unchanged if the block raises. The exceptions
    are written in place: devices, FIFOs, and files whose directory is not writable or whose owner
    this process cannot assign.
    """
    path = os.fspath(path)
    target_path = Path(os.path.realpath(path))
    # The name is truncated so that the suffix cannot exceed the file name length limit.
    temporary_path = target_path.parent / f".{target_path.name[:50]}.{uuid.uuid4().hex}.tmp"
    try:
        file = None
        if _is_replaceable(path, target_path):
            file = _create_replacement(target_path, temporary_path)
        if file is None:
            with open(path, "wb") as file:
                yield file
            return
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_file(target_path, temporary_path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
