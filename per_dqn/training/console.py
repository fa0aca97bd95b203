"""What the terminal shows."""

import sys
import time
from collections.abc import Callable
from typing import TextIO

from tqdm import tqdm

from per_dqn.secrets import scrub

_QUIET_SECONDS = 5.0  # Between two lines on an evaluation's progress.


class Console:
    """Messages, and on a terminal a bar. It keeps its streams, which a simulator may replace."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._out, self._err = quiet, sys.stdout, sys.stderr

    def say(self, message: str, aside: bool = False) -> None:
        if not self._quiet:
            self._write(message, self._err if aside else self._out)

    def warn(self, message: str) -> None:
        self._write(f"warning: {message}", self._err)

    def start(self, done: int, total: int, unit: str = "step") -> None:
        self._bar = tqdm(
            initial=done,
            total=total,
            unit=unit,
            unit_scale=total > 999,
            dynamic_ncols=True,
            file=self._err,
            disable=self._quiet or None,
        )

    def progress(self, done: int, note: str) -> None:
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def episodes(self, label: str) -> Callable[[int], None]:
        """To call at each state, with its episode's number. Now and then it reports progress."""
        steps = episodes = 0
        latest, due = -1, time.monotonic() + _QUIET_SECONDS

        def watch(episode: int) -> None:
            nonlocal steps, episodes, latest, due
            steps, episodes, latest = steps + 1, episodes + (episode != latest), episode
            if time.monotonic() >= due:
                self.say(f"{label}: episode {episodes:,}, {steps:,} steps so far", aside=True)
                due = time.monotonic() + _QUIET_SECONDS

        return watch

    def stop(self) -> None:
        self._bar.close()

    def _write(self, message: str, stream: TextIO) -> None:
        """A message that can't be written costs no run, but a closed pipe asks for the end."""
        try:
            tqdm.write(scrub(message), stream)
            stream.flush()
        except (OSError, UnicodeError) as error:
            if isinstance(error, BrokenPipeError) and stream is self._out:
                raise
