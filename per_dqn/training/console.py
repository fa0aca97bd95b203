"""What the terminal shows."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 60


class Console:
    """Messages, and progress: a bar on a terminal, and plain lines when redirected."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: tqdm | None = None

    def say(self, message: str) -> None:
        if not self._quiet:
            tqdm.write(message, sys.stdout)
            sys.stdout.flush()

    def warn(self, message: str) -> None:
        tqdm.write(f"warning: {message}", sys.stderr)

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
