"""The last stage: it turns one environment's steps into n-step transitions."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter, mul
from typing import Any

import numpy as np

from per_dqn.replay.fields import Field
from per_dqn.replay.stages import Stage

Step = tuple[np.ndarray, Any, float]  # An observation, its action and its reward.
Sink = Callable[..., object]  # Called as the buffer's `add` is.
_REWARD = itemgetter(2)
_PLAIN = float, int, bool, tuple


class NStepWindow(Stage):
    def __init__(self, n: int, gamma: float, sink: Sink, fields: Sequence[Field] = ()) -> None:
        self.n, self.gamma, self._sink = n, gamma, sink
        self._fields = [(field.name, field.over, np.dtype(field.dtype)) for field in fields]
        # The first transition shows the sink each field's type. After it, plain values will do.
        self._plain: dict[str, type] = {}
        self._steps: list[Step] = []
        self._extras: dict[str, list[Any]] = {field.name: [] for field in fields}

    def push(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, **extras: Any
    ) -> None:
        self._hold(obs, action, reward, extras)
        while len(self._steps) >= self.n:
            self._emit(next_obs, False)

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
        gamma, combined = self.gamma, {}
        (obs, action, total), discounts = steps[0], _powers(gamma, len(steps))
        if len(steps) > 1:
            total = sum(map(mul, discounts, map(_REWARD, steps)))
        for name, over, dtype in self._fields:
            value = over(extras[name], gamma)
            if type(value) is not self._plain.get(name):
                if type(value) in _PLAIN and np.asarray(value).dtype.kind == dtype.kind:
                    self._plain[name] = type(value)
                value = np.asarray(value, dtype)
            combined[name] = value
        self._sink(obs, action, total, next_obs, 0.0 if terminal else discounts[-1], **combined)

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


@lru_cache(256)
def _powers(gamma: float, last: int) -> list[float]:
    return list(accumulate([gamma] * last, mul, initial=1.0))
