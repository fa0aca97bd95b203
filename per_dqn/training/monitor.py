"""When things happen around the loop: curves, evaluations, checkpoints and stopping."""

import contextlib
import statistics
import time

from per_dqn.errors import EnvError, NonFiniteError, PerDqnError
from per_dqn.run.folder import shell_word
from per_dqn.run.metrics import Metrics
from per_dqn.training.console import Console, OutputClosed
from per_dqn.training.evaluation import Evaluator
from per_dqn.training.keeper import Keeper
from per_dqn.training.loop import Trainer
from per_dqn.training.recorder import Recorder
from per_dqn.training.signals import DeferredSignals


class _Signalled(BaseException):
    """Breaks off an evaluation, which is made up for when the run goes on."""


class Monitor:
    """Whatever ends the run, it saves first. `command` is how a run is started."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        recorder: Recorder,
        keeper: Keeper,
        signals: DeferredSignals,
        console: Console,
        command: str,
    ) -> None:
        self._trainer, self._settings = trainer, trainer.settings
        self._evaluator, self._recorder, self._keeper = evaluator, recorder, keeper
        self._signals, self._console = signals, console
        self._way_back = f"Go on with: {command} resume={shell_word(keeper.folder.path)}"
        self._planned = 0
        self._evaluated_at: int | None = None
        self._recorded = trainer.step  # Up to here the curves are written.
        self._visiting = self._saving = False  # Each stays true if an exception ends that.
        self.next_step = 0

    def run(self) -> None:
        trainer, keeper, console = self._trainer, self._keeper, self._console
        metrics = Metrics(keeper.folder, trainer.step, keeper.logged, console.warn)
        self._recorder.metrics = metrics
        with contextlib.closing(metrics):
            self._signals.defer(self._come_now, console.warn)
            if trainer.step:  # The files may be from after the checkpoint.
                keeper.write_last()
                keeper.write_best()
            else:
                metrics.hparams(self._settings)
            self._clock = time.perf_counter()
            self._plan(trainer.step)
            console.start(trainer.step, self._settings.steps)
            try:
                if keeper.evaluation_due:
                    self._attend(trainer.step)
                if not self._recorder.stopped_by:
                    trainer.run(self)
            except BaseException as error:
                step = trainer.step
                self._rescue(error)
                if isinstance(error, NonFiniteError | EnvError):
                    raise type(error)(f"stopped at step {step}: {error}") from error.__cause__
                raise
            finally:
                console.stop()

    def visit(self, step: int) -> bool:
        if step < self._planned and not (self._trainer.collector.finished or self._signals.pending):
            return False
        self._attend(step)
        return self._is_last(step)

    def _attend(self, step: int) -> None:
        def can_evaluate() -> bool:
            return self._keeper.evaluation_due and (self._evaluator.ready or self._is_last(step))

        self._visiting = True
        self._record(step)
        while can_evaluate() or self._signals.pending:
            if self._signals.pending:
                self._stop(step)
            with contextlib.suppress(_Signalled):
                if can_evaluate():
                    self._evaluate(step)
            self._clock = time.perf_counter()
        if self._is_last(step):
            self._recorder.log(step, last=True)  # The evaluation itself may have ended the run.
        self._recorder.progress(step)
        if self._is_last(step) or _due(step, self._settings.checkpoint_every):
            self._save()
        self._plan(step)
        self._visiting = False

    def _record(self, step: int) -> None:
        if step == self._recorded:
            return
        settings, recorder, now = self._settings, self._recorder, time.perf_counter()
        recorder.seconds += now - self._clock
        self._clock = now
        recorder.episodes(step)
        if self._is_last(step) or _due(step, settings.log.every):
            recorder.log(step, self._is_last(step))
        self._keeper.evaluation_due |= self._is_last(step) or _due(step, settings.eval.every)
        self._recorded = step

    def _is_last(self, step: int) -> bool:
        return step == self._settings.steps or self._recorder.stopped_by is not None

    def _evaluate(self, step: int) -> None:
        def give_way(_episode: int) -> None:
            if self._signals.pending:  # An evaluation can outlast a scheduler's patience.
                raise _Signalled

        self._trainer.learner.check_finite()
        played = self._evaluator.play(give_way)
        is_best = self._keeper.offer(statistics.fmean(episode.score for episode in played))
        self._keeper.evaluation_due, self._evaluated_at = False, step
        self._recorder.evaluation(step, played)
        if is_best:
            self._keeper.write_best()

    def _save(self, broken_off: bool = False) -> None:
        self._saving = True
        with self._signals.unhurried():
            self._keeper.save(broken_off)
        self._saving = False

    def _stop(self, step: int) -> None:
        self._save()
        self._saving = True  # What the signal raises needs no second save.
        self._part(f"Saved at step {step:,}.")
        self._signals.deliver()
        self._saving = False

    def _rescue(self, error: BaseException) -> None:
        """Save at the last whole step, if that can be had, and say how to go on."""
        trainer, saved = self._trainer, None
        missed = trainer.collector.missed_step
        whole = missed or self._visiting
        if trainer.step - 1 == self._evaluated_at and self._evaluator.lent is None and missed:
            error.add_note(
                "This came right after an evaluation on a second instance of the "
                "environment. If instances share state, set eval.share_env=true."
            )
        trainer.step -= missed
        # After a non-finite loss the last checkpoint is the better one, and Ctrl-C twice means now.
        wanted = whole or not isinstance(error, NonFiniteError | KeyboardInterrupt)
        if wanted and trainer.step and not self._saving:
            try:
                self._record_what_is_left(trainer.step)
                self._save(broken_off=not whole)
                saved = f"Saved at step {trainer.step:,}."
            except PerDqnError as failure:
                if str(failure) != str(error):
                    self._console.warn(f"no checkpoint was written: {failure}")
        if saved or (isinstance(error, Exception) and self._keeper.folder.checkpoints()):
            words = saved or "The last checkpoint stands."
            self._part(words)
            if not isinstance(error, PerDqnError):
                error.add_note(f"{words} {self._way_back}")

    def _record_what_is_left(self, step: int) -> None:
        try:
            self._record(step)
        except Exception:  # A callback has failed, perhaps for the second time.
            self._recorder.drop_callbacks()
            self._record(step)

    def _part(self, words: str) -> None:
        self._console.stop()
        try:
            self._console.say(f"{words} {self._way_back}")
        except OutputClosed:
            self._console.say(f"{words} {self._way_back}")  # Now on stderr.

    def _plan(self, step: int) -> None:
        settings = self._settings
        periods = settings.log.every, settings.eval.every, settings.checkpoint_every
        self._planned = min(settings.steps, *(step + p - step % p for p in periods if p))
        # Only while something waits for an episode's end does the loop call at every step.
        awaits_episode = self._keeper.evaluation_due or self._recorder.wants_episodes
        self.next_step = 0 if awaits_episode else self._planned
        if self._signals.pending:
            self._come_now()

    def _come_now(self) -> None:
        self.next_step = 0


def _due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
