"""Holds back Ctrl-C and the signals of terminals and schedulers until the run is saved."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from per_dqn.training import watchdog

PATIENCE = 15.0  # Seconds. Slurm and torchrun kill 30 s after their SIGTERM.
_OTHERS = "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU", "SIGBREAK", "SIGUSR2"


def ending_signals() -> list[int]:
    """Those that would end this process. One that `nohup` or a program has claimed does not."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    for name in filter(vars(signal).__contains__, _OTHERS):
        usual = signal.getsignal(number := getattr(signal, name))
        # submitit requeues a job from its handler for SIGUSR2.
        if usual == signal.SIG_DFL or (name == "SIGUSR2" and callable(usual)):
            numbers.append(number)
    return numbers


class DeferredSignals:
    """From `defer` on, a signal is only noted. It takes its course on `deliver`, or at the exit."""

    def __init__(self) -> None:
        self._usual: dict[int, Any] = {}
        self._undo = contextlib.ExitStack()
        self._pipe: int | None = None  # To the watchdog, while it watches.
        self._ending: int | None = None
        self.pending: list[int] = []

    def __enter__(self) -> "DeferredSignals":
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        self.deliver()

    def defer(self, on_signal: Callable[[], None], warn: Callable[[str], None]) -> None:
        if threading.current_thread() is threading.main_thread():
            self._on_signal, self._warn = on_signal, warn
            self._usual = {number: self._handle(number, self._note) for number in ending_signals()}
            if os.name == "posix":
                self._start_watchdog()

    def deliver(self) -> None:
        """Usually raises. It returns where the signal's own handler lets the process go on."""
        while self.pending:
            number = self.pending.pop(0)
            if not callable(self._usual[number]):
                raise SystemExit(128 + number)
            self._usual[number](number, None)
        self._ending = None
        self._tell_watchdog(watchdog.RELAX)

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        """A save may take as long as it takes."""
        if (pipe := self._pipe) is not None:
            signal.set_wakeup_fd(-1)
            self._tell_watchdog(watchdog.RELAX)
        self._pipe = None
        try:
            yield
        finally:
            self._pipe = pipe
            if pipe is not None:
                signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
                self._tell_watchdog(self._ending or watchdog.RELAX)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.pending:
            raise KeyboardInterrupt  # A second Ctrl-C means now.
        if number not in self.pending:
            self.pending.append(number)
        if number != signal.SIGINT:
            self._ending = number
        self._on_signal()

    def _break_in(self, _number: int, _frame: FrameType | None) -> None:
        """Raises wherever the run stands, which is most likely in the environment."""
        if self._ending and self._pipe is not None:
            self._warn(f"the run did not answer a signal within {PATIENCE:.0f} s")
            raise SystemExit(128 + self._ending)

    def _handle(self, number: int, handler: Any) -> Any:
        usual = signal.signal(number, handler)
        self._undo.callback(signal.signal, number, usual or signal.SIG_DFL)
        return usual

    def _start_watchdog(self) -> None:
        self._handle(signal.SIGURG, self._break_in)
        watched = [number for number in self._usual if number != signal.SIGINT]
        arguments = [watchdog.__file__, os.getpid(), PATIENCE, *map(int, watched)]
        command = [sys.executable, "-I", "-S", *map(str, arguments)]
        process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        self._undo.enter_context(process)
        self._undo.callback(process.kill)
        self._pipe = process.stdin.fileno()
        os.set_blocking(process.stdin.fileno(), False)
        # Python writes each signal's number there, even while native code keeps handlers waiting.
        earlier = signal.set_wakeup_fd(process.stdin.fileno(), warn_on_full_buffer=False)
        self._undo.callback(signal.set_wakeup_fd, earlier)
        self._undo.callback(setattr, self, "_pipe", None)

    def _tell_watchdog(self, byte: int) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):
                os.write(self._pipe, bytes([byte]))
