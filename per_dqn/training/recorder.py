"""What a run tells of itself: the curves, the terminal and the callbacks."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from per_dqn.envs.interface import one_number
from per_dqn.errors import EnvError
from per_dqn.run.metrics import Metrics
from per_dqn.training import diagnostics
from per_dqn.training.callbacks import Callback
from per_dqn.training.collector import FinishedEpisode
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer

SUCCESS = "is_success"
_LOGS_PER_HISTOGRAM = 5


class Recorder:
    """`stopped_by` names the first callback that has asked for the run to end."""

    metrics: Metrics

    def __init__(self, trainer: Trainer, console: Console, callbacks: Sequence[Callback]) -> None:
        self._trainer, self._console, self._callbacks = trainer, console, callbacks
        self._recent_returns: deque[float] = deque(maxlen=20)
        self._successes: deque[float | None] = deque(maxlen=100)
        self._missed_keys: set[str] = set()
        self._last_log = 0, 0.0
        self.wants_episodes = any(_overrides(each, "on_episode") for each in callbacks)
        self.seconds = 0.0  # Spent training, which leaves out evaluation.
        self.last_return: float | None = None
        self.success_rate: float | None = None  # In the last evaluation.
        self.stopped_by: str | None = None

    def episodes(self, step_now: int) -> None:
        finished = self._trainer.collector.finished
        while finished and finished[0].step <= step_now:
            step, score, length, info = finished.pop(0)
            values = {"train/episode_return": score, "train/episode_length": length}
            self._write(step, values | self._from_info(info))
            self._recent_returns.append(score)
            self._successes.append(number_in(info, SUCCESS))
            self._ask("on_episode", step, score, length, info)

    def log(self, step: int, last: bool) -> None:
        (step_before, seconds_before), self._last_log = self._last_log, (step, self.seconds)
        if step == step_before:  # It has its point already.
            return
        speed = (step - step_before) / max(self.seconds - seconds_before, 1e-9)
        values = {**diagnostics.scalars(self._trainer), "train/steps_per_second": speed}
        if (rate := success_rate(self._successes)) is not None:
            values["train/success_rate"] = rate
        values = {tag: float(value) for tag, value in values.items()}
        self._write(step, values)
        if last or step % (_LOGS_PER_HISTOGRAM * self._trainer.settings.log.every) == 0:
            for tag, numbers in diagnostics.histograms(self._trainer).items():
                self.metrics.histogram(step, tag, numbers)
        self._ask("on_log", step, values)

    def evaluation(self, step: int, played: Sequence[FinishedEpisode]) -> float:
        self.last_return = score = statistics.fmean(episode.score for episode in played)
        values = {"eval/return": score}
        self.success_rate = success_rate([number_in(each.info, SUCCESS) for each in played])
        if self.success_rate is not None:
            values["eval/success_rate"] = self.success_rate
        self._write(step, values)
        self._ask("on_evaluation", step, score)
        return score

    def progress(self, step: int) -> None:
        self.metrics.flush()
        notes = []
        if self._recent_returns:
            notes.append(f"train return {statistics.fmean(self._recent_returns):.2f}")
        if self.last_return is not None:
            notes.append(f"eval return {self.last_return:.2f}")
        self._console.progress(step, ", ".join(notes))

    def drop_callbacks(self) -> None:
        self._callbacks = ()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "last_return": self.last_return,
            "success_rate": self.success_rate,
            "successes": list(self._successes),
            "stopped_by": self.stopped_by,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds, self.last_return = state["seconds"], state["last_return"]
        self.success_rate, self.stopped_by = state.get("success_rate"), state.get("stopped_by")
        self._successes.extend(state.get("successes", ()))
        self._last_log = self._trainer.step, self.seconds

    def _from_info(self, info: Mapping[str, Any]) -> dict[str, float]:
        values = {}
        for key in self._trainer.settings.log.info:
            if (value := number_in(info, key)) is not None:
                values[f"info/{key}"] = value
            elif key not in self._missed_keys:
                self._missed_keys.add(key)
                self._console.warn(
                    f"log.info: an episode ended with no finite number under {key!r} in its info, "
                    f"whose keys are {list(info)}"
                )
        return values

    def _write(self, step: int, values: dict[str, float]) -> None:
        self.metrics.scalars(step, self.seconds, values)
        for callback in self._callbacks:
            callback.on_scalars(step, values)

    def _ask(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if getattr(callback, hook)(*arguments):
                self.stopped_by = self.stopped_by or type(callback).__name__


def number_in(info: Mapping[str, Any], key: str) -> float | None:
    """A dotted key may also lead into nested dicts."""
    outer, _, inner = key.partition(".")
    if key not in info:
        return number_in(info[outer], inner) if isinstance(info.get(outer), Mapping) else None
    try:
        value = one_number(key, info[key])
    except EnvError:
        return None
    return value if math.isfinite(value) else None


def success_rate(found: Sequence[float | None]) -> float | None:
    """Some environments speak of success only when it comes, so silence counts as failure."""
    return None if set(found) <= {None} else statistics.fmean(value or 0.0 for value in found)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
