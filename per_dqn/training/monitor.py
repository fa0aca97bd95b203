"""When things happen around the loop: curves, evaluations, checkpoints and stopping."""

import contextlib
import shlex
import time
from typing import Any

from per_dqn.errors import EnvError, NonFiniteError, PeerLostError
from per_dqn.run.folder import RunFolder
from per_dqn.run.metrics import Metrics
from per_dqn.training.console import Console
from per_dqn.training.evaluation import Evaluator
from per_dqn.training.loop import Trainer
from per_dqn.training.recorder import Recorder
from per_dqn.training.signals import DeferredSignals


class _Signalled(BaseException):
    """Breaks off an evaluation, which is made up for when the run goes on."""


class Monitor:
    """`policy_description` is stored with the weights, and `command` is how a run is started."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        recorder: Recorder,
        policy_description: dict[str, Any],
        folder: RunFolder,
        console: Console,
        command: str,
    ) -> None:
        self._trainer, self._settings = trainer, trainer.settings
        self._evaluator, self._recorder = evaluator, recorder
        self._description, self._folder = policy_description, folder
        self._console, self._command = console, command
        self._signals = DeferredSignals(self._come_now)
        self._log_lengths: dict[str, int] = {}
        self._evaluation_due = False
        self._planned = 0
        self._evaluated_at: int | None = None
        self.next_step = 0
        self.best: dict[str, Any] | None = None

    def restore(self) -> None:
        """Load the newest sound checkpoint, if there is one."""

        def load(state: dict[str, Any]) -> None:
            for warning in self._trainer.load_state_dict(state["trainer"]):
                self._console.warn(warning)
            self._recorder.load_state_dict(state)
            self.best, self._log_lengths = state["best"], state["log_lengths"]
            self._evaluation_due = state["evaluation_due"]

        self._folder.restore(load, self._console.warn)

    def run(self) -> None:
        trainer, console = self._trainer, self._console
        metrics = self._recorder.metrics = Metrics(self._folder, trainer.step, self._log_lengths)
        with contextlib.closing(metrics), self._signals:
            if trainer.step:
                self._save_policies()  # The files may be from after the checkpoint.
            else:
                metrics.hparams(self._settings, ["eval/return", "train/episode_return"])
            self._clock = time.perf_counter()
            self._plan(trainer.step)
            console.start(trainer.step, self._settings.steps)
            try:
                if self._evaluation_due:
                    self._evaluate_and_save(trainer.step)
                if not self._recorder.stopped_by:
                    trainer.run(self)
            except (NonFiniteError, EnvError) as error:
                raise type(error)(f"stopped at step {trainer.step}: {error}") from error.__cause__
            except PeerLostError:
                trainer.step -= 1  # That step never arrived.
                self._stop(trainer.step)
                raise
            except Exception as error:
                if trainer.step - 1 == self._evaluated_at and self._evaluator.lent is None:
                    error.add_note(
                        "This came right after an evaluation on a second instance of the "
                        "environment. If instances share state, set eval.share_env=true."
                    )
                raise
            finally:
                console.stop()

    def visit(self, step: int) -> bool:
        settings, recorder = self._settings, self._recorder
        if step < self._planned and not (self._has_episode() or self._signals.pending):
            return False
        now = time.perf_counter()
        recorder.seconds += now - self._clock
        self._clock = now
        recorder.episodes(step)
        if self._is_last(step) or _due(step, settings.log.every):
            recorder.log(step, self._is_last(step))
        self._evaluation_due |= self._is_last(step) or _due(step, settings.eval.every)
        self._evaluate_and_save(step)
        return self._is_last(step)

    def _has_episode(self) -> bool:
        return bool(self._trainer.collector.finished)

    def _is_last(self, step: int) -> bool:
        return step == self._settings.steps or self._recorder.stopped_by is not None

    def _evaluate_and_save(self, step: int) -> None:
        def can_evaluate() -> bool:
            return self._evaluation_due and (self._evaluator.ready or self._is_last(step))

        while can_evaluate() or self._signals.pending:
            if self._signals.pending:
                self._stop(step)
            with contextlib.suppress(_Signalled):
                if can_evaluate():
                    self._run_evaluation(step)
            self._clock = time.perf_counter()
        if self._is_last(step):
            self._recorder.log(step, last=True)  # The evaluation itself may have ended the run.
        if self._is_last(step) or _due(step, self._settings.checkpoint_every):
            self._save(step)
        self._recorder.progress(step)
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
        self._planned = min(settings.steps, *(step + p - step % p for p in periods if p))
        # Only while something waits for an episode's end does the loop call at every step.
        awaits_episode = self._evaluation_due or self._recorder.wants_episodes
        self.next_step = 0 if awaits_episode else self._planned
        if self._signals.pending:
            self._come_now()

    def _come_now(self) -> None:
        self.next_step = 0

    def _run_evaluation(self, step: int) -> None:
        def give_way(_episode: int) -> None:
            if self._signals.pending:  # An evaluation can outlast a scheduler's patience.
                raise _Signalled

        self._trainer.learner.check_finite()
        played = self._evaluator.play(give_way)
        self._evaluation_due, self._evaluated_at = False, step
        score = self._recorder.evaluation(step, played)
        # A tie goes to the later policy, which has seen more.
        if self.best is None or score >= self.best["return"]:
            self.best = {**self._policy(), "return": score}
            self._folder.write_policy("best", self._description | self.best)

    def _save(self, step: int) -> None:
        self._trainer.learner.check_finite()
        state = {
            "trainer": self._trainer.state_dict(),
            **self._recorder.state_dict(),
            "best": self.best,
            "evaluation_due": self._evaluation_due,
            "log_lengths": self._recorder.metrics.lengths(),
        }
        self._folder.write_checkpoint(step, state)
        self._folder.write_policy("last", self._description | self._policy())

    def _save_policies(self) -> None:
        self._folder.write_policy("last", self._description | self._policy())
        if self.best:
            self._folder.write_policy("best", self._description | self.best)

    def _policy(self) -> dict[str, Any]:
        learner, stored = self._trainer.learner, {}
        for name, module in ("weights", learner.policy), ("scaling", learner.scaling):
            stored[name] = {k: v.to("cpu", copy=True) for k, v in module.state_dict().items()}
        return {"step": self._trainer.step, **stored}


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
