"""Protection of the start method of `multiprocessing`, which an application may set only once."""

import contextlib
import multiprocessing
from collections.abc import Iterator


@contextlib.contextmanager
def preserve_start_method() -> Iterator[None]:
    """Leave the start method unset after the block if it was unset before.

    Numba, joblib and tqdm set it as a side effect of creating a lock, after which
    `multiprocessing.set_start_method` raises RuntimeError.
    """
    is_unset = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if is_unset:
            multiprocessing.set_start_method(None, force=True)
