"""Everything around the loop: curves, evaluations, checkpoints and stopping."""

import contextlib
import shlex
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from per_dqn.errors import NonFiniteError, PeerLostError
from per_dqn.run.folder import RunFolder
from per_dqn.run.metrics import Metrics
from per_dqn.training import diagnostics
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer
from per_dqn.training.signals import DeferredSignals

_LOGS_PER_HISTOGRAM = 5


class _Signalled(BaseException):
    """Breaks off an evaluation, which is made up for when the run goes on."""


class Monitor:
    """`evaluate` plays the greedy episodes, and `policy_description` is stored with the weights."""

    def __init__(
        self,
        trainer: Trainer,
        evaluate: Callable[[Callable[[int], None]], list[float]],
        policy_description: dict[str, Any],
        folder: RunFolder,
        console: Console,
        command: str,
    ) -> None:
        self._trainer, self._settings, self._evaluate = trainer, trainer.settings, evaluate
        self._description, self._folder = policy_description, folder
        self._console, self._command = console, command
        self._signals = DeferredSignals(self._come_now)
        self._recent_returns: deque[float] = deque(maxlen=20)
        self._log_lengths: dict[str, int] = {}
        self._evaluation_due = False
        self.next_step = 0
        self.seconds = 0.0  # Spent training, which leaves out evaluation.
        self.last_return: float | None = None
        self.best: dict[str, Any] | None = None

    def restore(self) -> None:
        """Load the newest sound checkpoint, if there is one."""

        def load(state: dict[str, Any]) -> None:
            for warning in self._trainer.load_state_dict(state["trainer"]):
                self._console.warn(warning)
            self.seconds, self.last_return = state["seconds"], state["last_return"]
            self.best, self._log_lengths = state["best"], state["log_lengths"]
            self._evaluation_due = state["evaluation_due"]

        self._folder.restore(load, self._console.warn)

    def run(self) -> None:
        trainer, console = self._trainer, self._console
        self._metrics = Metrics(self._folder, trainer.step, self._log_lengths)
        with contextlib.closing(self._metrics), self._signals:
            if trainer.step:
                self._save_policies()  # The files may be from after the checkpoint.
            else:
                self._metrics.hparams(self._settings, ["eval/return", "train/episode_return"])
            self._clock = time.perf_counter()
            self._last_log = trainer.step, self.seconds
            self._plan(trainer.step)
            console.start(trainer.step, self._settings.steps)
            try:
                if self._evaluation_due:
                    self._evaluate_and_save(trainer.step)
                trainer.run(self)
            except NonFiniteError as error:
                raise NonFiniteError(f"stopped at step {trainer.step}: {error}") from None
            except PeerLostError:
                trainer.step -= 1  # That step never arrived.
                self._stop(trainer.step)
                raise
            finally:
                console.stop()

    def visit(self, step: int) -> None:
        settings, last = self._settings, step == self._settings.steps
        self._tick()
        self._log_episodes()
        if last or _due(step, settings.log.every):
            self._log(step)
        self._evaluation_due = last or _due(step, settings.eval.every)
        self._evaluate_and_save(step)

    def _evaluate_and_save(self, step: int) -> None:
        while self._evaluation_due or self._signals.pending:
            if self._signals.pending:
                self._stop(step)
            with contextlib.suppress(_Signalled):
                if self._evaluation_due:
                    self._run_evaluation(step)
            self._clock = time.perf_counter()
        if step == self._settings.steps or _due(step, self._settings.checkpoint_every):
            self._save(step)
        self._show_progress(step)
        self._plan(step)

    def _stop(self, step: int) -> None:
        self._save(step)
        self._console.stop()
        path = shlex.quote(str(self._folder.path))
        self._console.say(f"Saved at step {step:,}. Go on with: {self._command} resume={path}")
        self._signals.deliver()

    def _plan(self, step: int) -> None:
        settings = self._settings
        periods = settings.log.every, settings.eval.every, settings.checkpoint_every
        self.next_step = min(settings.steps, *(step + p - step % p for p in periods if p))
        if self._signals.pending:
            self._come_now()

    def _come_now(self) -> None:
        self.next_step = 0

    def _tick(self) -> None:
        now = time.perf_counter()
        self.seconds += now - self._clock
        self._clock = now

    def _log_episodes(self) -> None:
        finished, step_now = self._trainer.collector.finished, self._trainer.step
        while finished and finished[0].step <= step_now:
            step, score, length = finished.pop(0)
            values = {"train/episode_return": score, "train/episode_length": length}
            self._metrics.scalars(step, self.seconds, values)
            self._recent_returns.append(score)

    def _log(self, step: int) -> None:
        (step_before, seconds_before), self._last_log = self._last_log, (step, self.seconds)
        speed = (step - step_before) / max(self.seconds - seconds_before, 1e-9)
        values = {**diagnostics.scalars(self._trainer), "train/steps_per_second": speed}
        self._metrics.scalars(step, self.seconds, values)
        histogram_every = _LOGS_PER_HISTOGRAM * self._settings.log.every
        if step == self._settings.steps or _due(step, histogram_every):
            for tag, numbers in diagnostics.histograms(self._trainer).items():
                self._metrics.histogram(step, tag, numbers)

    def _show_progress(self, step: int) -> None:
        self._metrics.flush()
        notes = []
        if self._recent_returns:
            notes.append(f"train return {statistics.fmean(self._recent_returns):.2f}")
        if self.last_return is not None:
            notes.append(f"eval return {self.last_return:.2f}")
        self._console.progress(step, ", ".join(notes))

    def _run_evaluation(self, step: int) -> None:
        def give_way(_episode: int) -> None:
            if self._signals.pending:  # An evaluation can outlast a scheduler's patience.
                raise _Signalled

        self._trainer.learner.check_finite()
        self.last_return, self._evaluation_due = statistics.fmean(self._evaluate(give_way)), False
        self._metrics.scalars(step, self.seconds, {"eval/return": self.last_return})
        # A tie goes to the later policy, which has seen more.
        if self.best is None or self.last_return >= self.best["return"]:
            self.best = {**self._policy(), "return": self.last_return}
            self._folder.write_policy("best", self._description | self.best)

    def _save(self, step: int) -> None:
        self._trainer.learner.check_finite()
        state = {
            "trainer": self._trainer.state_dict(),
            "seconds": self.seconds,
            "last_return": self.last_return,
            "best": self.best,
            "evaluation_due": self._evaluation_due,
            "log_lengths": self._metrics.lengths(),
        }
        self._folder.write_checkpoint(step, state)
        self._folder.write_policy("last", self._description | self._policy())

    def _save_policies(self) -> None:
        self._folder.write_policy("last", self._description | self._policy())
        if self.best:
            self._folder.write_policy("best", self._description | self.best)

    def _policy(self) -> dict[str, Any]:
        weights = self._trainer.learner.policy.state_dict()
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        return {"step": self._trainer.step, "weights": copies}


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
