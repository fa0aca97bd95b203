"""A run's life when steps come as they please, and only the caller knows the last."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from per_dqn.live import inheritance, journal
from per_dqn.live.source import JournalSource
from per_dqn.run.directory import Directory
from per_dqn.training.monitor import Monitor
from per_dqn.training.selection import Policy

_STEPS_BETWEEN_POLICIES = 50
_SECONDS_BETWEEN_POLICIES, _SECONDS_BETWEEN_CURVES = 0.02, 1.0  # While steps are awaited.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05


class LiveMonitor(Monitor):
    """It is visited at every step, and waits there for the next."""

    def __init__(
        self,
        *parts: Any,
        folder: Directory,
        send: Callable[..., None],
        closing: threading.Event,
        trust: bool,
    ) -> None:
        super().__init__(*parts)
        self._folder, self._send, self._closing, self._trust = folder, send, closing, trust
        source = self._trainer.collector
        assert isinstance(source, JournalSource)
        self._source, self._is_open = source, False
        self._trainer.last_step = 2**62
        self._sent, self._sent_at, self._flushed_at = 0, -math.inf, -math.inf
        self._saved_file = 0  # That of the journal in which the newest checkpoint lies.

    def run(self) -> None:
        self._saved_file = self._source.position[0]
        if not self._checkpointer.folder.checkpoints():
            if safeguard := self._source.safeguard:
                inheritance.take(self._trainer, safeguard, self._trust, self._console)
            self._save()  # From here on, the folder needs no other.
        super().run()

    def visit(self, step: int) -> bool:
        if super().visit(step):  # A callback has ended the run.
            return True
        self.next_step = 0
        if self._is_open and step >= self._sent + _STEPS_BETWEEN_POLICIES:
            self._publish(step)
        if self._source.has_step() or self._await_step(step):
            return False
        self._source.truncate_all()
        self._trainer.last_step, self._planned = step, 0
        return super().visit(step)

    def tell(self, step: int, news: str, is_warning: bool) -> None:
        self._recorder.text(step, "live/safeguard", news)
        (self._console.warn if is_warning else self._console.say)(f"Step {step:,}: {news}.")
        self._sent = -_STEPS_BETWEEN_POLICIES  # The caller is to act on it at once.

    def _await_step(self, step: int) -> bool:
        """False once the caller has closed, and every step is in."""
        if not self._is_open:
            self._open(step)
        pause, unflushed = _SHORTEST_PAUSE, True
        while True:
            is_closing = self._closing.wait(pause)
            if self._source.has_step() or is_closing:
                return self._source.has_step()
            now, pause = time.monotonic(), min(2 * pause, _LONGEST_PAUSE)
            if step > self._sent and now > self._sent_at + _SECONDS_BETWEEN_POLICIES:
                self._publish(step)
            if unflushed and now > self._flushed_at + _SECONDS_BETWEEN_CURVES:
                self._recorder.progress(step)
                self._flushed_at, unflushed = now, False

    def _open(self, step: int) -> None:
        """The journal's old steps are all in, so the caller may begin."""
        source, learner, self._is_open = self._source, self._trainer.learner, True
        if step > self._checkpointer.saved_step:
            self._console.say(f"The journal has brought the run on to step {step:,}.")
        source.truncate_all()
        self._publish(step)
        starting = source.safeguard and source.safeguard.starting_policy
        self._send("open", self._settings, learner.task.describe(), starting, source.reader.number)

    def _publish(self, step: int) -> None:
        learner, safeguard = self._trainer.learner, self._source.safeguard
        learner.check_finite()
        self._source.audit_acting(step)
        news = {
            "backend": learner.backend,
            "random_steps": getattr(learner, "random_steps", 0),
            "turns": safeguard and safeguard.turns,
        }
        self._send("policy", self._learning_policy() | news)
        self._sent, self._sent_at = step, time.monotonic()

    def _learning_policy(self) -> Policy:
        present, safeguard = self._selection.present(), self._source.safeguard
        if not safeguard:
            return present
        parameters = dict(self._trainer.learner.policy.named_parameters(remove_duplicate=False))
        return safeguard.follow(present, parameters, self._settings.steps)

    def _evaluate(self, step: int) -> None:
        if (safeguard := self._source.safeguard) and safeguard.starting_policy:
            starting, learning = safeguard.starting_policy, self._learning_policy()
            self._selection.instead = starting if safeguard.has_gone_back else learning
        super()._evaluate(step)

    def _save(self, broken_off: bool = False) -> None:
        """The journal is kept from the older checkpoint on, in case the newer is damaged."""
        super()._save(broken_off)
        if self._source.position[0] > self._saved_file:
            journal.delete_before(self._folder, self._saved_file)
        self._saved_file = self._source.position[0]

    def _say_how_to_go_on(self, error: BaseException) -> None:
        """The caller's process does that."""
