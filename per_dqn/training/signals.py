"""Holds back Ctrl-C and the scheduler's signals until the run is saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class DeferredSignals:
    """Notes a signal when it comes, and lets it take its usual course on `deliver`."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal = on_signal
        self._usual: dict[int, Any] = {}
        self.pending: list[int] = []

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # submitit requeues a job from its handler for this signal.
            if hasattr(signal, "SIGUSR2") and callable(signal.getsignal(signal.SIGUSR2)):
                numbers.append(signal.SIGUSR2)
            self._usual = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def deliver(self) -> None:
        """Usually raises. It returns where the signal's own handler lets the process go on."""
        while self.pending:
            number = self.pending.pop(0)
            if not callable(self._usual[number]):
                raise SystemExit(128 + number)
            self._usual[number](number, None)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.pending:
            raise KeyboardInterrupt  # A second Ctrl-C means now.
        self.pending.append(number)
        self._on_signal()
