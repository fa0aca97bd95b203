"""The last stage: it turns one environment's steps into n-step transitions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from per_dqn.replay.fields import Field
from per_dqn.replay.stages import Stage

Step = tuple[np.ndarray, Any, float]  # An observation, its action and its reward.
Sink = Callable[..., object]  # Called as the buffer's `add` is.


class NStepWindow(Stage):
    def __init__(self, n: int, gamma: float, sink: Sink, fields: Sequence[Field] = ()) -> None:
        self.n, self._gamma, self._sink, self._fields = n, gamma, sink, fields
        self._steps: list[Step] = []
        self._extras: dict[str, list[Any]] = {field.name: [] for field in fields}

    def push(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, **extras: Any
    ) -> None:
        self._hold(obs, action, reward, extras)
        if len(self._steps) == self.n:
            self._emit(next_obs, terminal=False)

    def finish(
        self,
        obs: np.ndarray,
        action: Any,
        reward: float,
        next_obs: np.ndarray,
        terminal: bool,
        **extras: Any,
    ) -> None:
        self._hold(obs, action, reward, extras)
        self.flush(next_obs, terminal)

    def flush(self, next_obs: np.ndarray, terminal: bool) -> None:
        while self._steps:
            self._emit(next_obs, terminal)

    def cut(self, obs: np.ndarray) -> None:
        self.flush(obs, terminal=False)

    def store(
        self,
        steps: Sequence[Step],
        extras: Mapping[str, Sequence[Any]],
        next_obs: np.ndarray,
        terminal: bool,
    ) -> None:
        """Make one transition, from the first of these steps to `next_obs`."""
        obs, action, total = steps[0]
        discount = gamma = self._gamma
        for _, _, reward in steps[1:]:
            total += discount * reward
            discount *= gamma
        combined = {}
        for field in self._fields:
            combined[field.name] = np.asarray(field.over(extras[field.name], gamma), field.dtype)
        self._sink(obs, action, total, next_obs, 0.0 if terminal else discount, **combined)

    def state_dict(self) -> dict[str, Any]:
        extras = {name: np.array(values) for name, values in self._extras.items()}
        return {"steps": [list(step) for step in self._steps], "extras": extras}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = [tuple(step) for step in state["steps"]]
        for name in self._extras:
            rows = state["extras"][name]
            self._extras[name] = rows.tolist() if rows.ndim == 1 else list(rows)

    def _hold(self, obs: np.ndarray, action: Any, reward: float, extras: dict[str, Any]) -> None:
        self._steps.append((obs, action, reward))
        for name, values in self._extras.items():
            values.append(extras[name])

    def _emit(self, next_obs: np.ndarray, terminal: bool) -> None:
        self.store(self._steps, self._extras, next_obs, terminal)
        del self._steps[0]
        for values in self._extras.values():
            del values[0]
