"""A process that ends the workers of a parent that was killed.

A thread in each worker would not do, since an environment may hang while it holds the GIL.
"""

import contextlib
import sys
import time

import psutil

_SECONDS_TO_CLOSE = 2  # For idle workers, which notice by themselves and close their environments.


def watch() -> None:
    """The arguments are the parent's pid, and then the workers'."""
    parent, *workers = map(_process, sys.argv[1:])
    while _alive(parent):
        time.sleep(0.25)
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    while any(map(_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in filter(None, workers):
        with contextlib.suppress(psutil.Error):
            for process in worker, *worker.children(recursive=True):
                process.kill()


def _process(pid: str) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(int(pid))
    return None


def _alive(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
