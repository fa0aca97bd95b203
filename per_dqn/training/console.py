"""What the terminal shows."""

import contextlib
import errno
import os
import sys
import time
from typing import TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 60


class OutputClosed(SystemExit):
    """Nobody reads the pipe any more, which ends a program as SIGPIPE would."""


class Console:
    """Messages, and progress: a bar on a terminal, and plain lines when redirected."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: tqdm | None = None
        self._unread = False

    def say(self, message: str) -> None:
        if self._quiet:
            return
        if self._unread:
            _write(message, sys.stderr)
        elif isinstance(_write(message, sys.stdout), BrokenPipeError):
            self._unread = True
            raise OutputClosed(128 + 13)

    def warn(self, message: str) -> None:
        _write(f"warning: {message}", sys.stderr)

    def start(self, done: int, total: int, unit: str = "step") -> None:
        self._total, self._unit = total, unit
        self._tenths, self._last_line = 10 * done // total, time.monotonic()
        if not self._quiet and sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = tqdm(
                initial=done, total=total, unit=unit, unit_scale=total > 999, dynamic_ncols=True
            )

    def progress(self, done: int, note: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
            return
        tenths, now = 10 * done // self._total, time.monotonic()
        if tenths > self._tenths or now > self._last_line + _SECONDS_BETWEEN_LINES:
            self._tenths, self._last_line = tenths, now
            self.say(f"{self._unit} {done:,} of {self._total:,}  {note}".rstrip())

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _write(message: str, stream: TextIO) -> OSError | None:
    """A terminal may have closed, a log's disk be full, or its encoding lack a letter."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) or error.errno == errno.EIO:  # It is gone for good.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None
