"""The progress bar and notices for interactive use."""

import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

from fasttrees.utils.start_method import preserve_start_method

DISPLAY_DELAY_SECONDS = 2.0  # applies to verbose="auto"

# Takes the number of completed steps, which defaults to 1.
ProgressCallback = Callable[..., object]


_printed_notices: dict[str, object] = {}


def _is_interactive() -> bool:
    """Return whether this is the main process, in a terminal or notebook."""
    if multiprocessing.parent_process() is not None:
        return False
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # None, a minimal writer or a closed file
        return False


def print_notice_once(notice: str) -> None:
    """Print `notice` to stderr in interactive use, unless this process has already done so."""
    token = object()
    # setdefault is atomic, so one of several concurrent callers prints.
    if _is_interactive() and _printed_notices.setdefault(notice, token) is token:
        print(notice, file=sys.stderr, flush=True)


@contextlib.contextmanager
def open_progress_bar(
    verbose: bool | str, total: int | None, unit: str
) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a bar of `total` steps, or a no-op if the bar is disabled.

    With verbose="auto" the bar appears only in interactive use, after DISPLAY_DELAY_SECONDS, and
    is cleared on exit.
    """
    is_auto = verbose == "auto"
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_enabled = (is_main_thread and _is_interactive()) if is_auto else verbose
    if not is_enabled or sys.stderr is None:
        yield lambda n_steps=1: None
        return
    delay = DISPLAY_DELAY_SECONDS if is_auto else 0.0
    with preserve_start_method():
        bar = tqdm(total=total, unit=unit, leave=not is_auto, delay=delay)
    with bar:
        yield bar.update
