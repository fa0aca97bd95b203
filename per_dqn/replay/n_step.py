"""Turns one environment's steps into n-step transitions."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

# obs, action, return, next_obs, discount
Sink = Callable[[np.ndarray, Any, float, np.ndarray, float], object]


class NStepWindow:
    def __init__(self, n: int, gamma: float, sink: Sink) -> None:
        self._n, self._gamma, self._sink = n, gamma, sink
        self._steps: deque[tuple[np.ndarray, Any, float]] = deque()

    def push(self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray) -> None:
        """Take a step after which the episode goes on."""
        self._steps.append((obs, action, reward))
        if len(self._steps) == self._n:
            self._emit(next_obs, terminal=False)

    def finish(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, terminal: bool
    ) -> None:
        """Take an episode's last step. A time limit is not terminal: its value is bootstrapped."""
        self._steps.append((obs, action, reward))
        self.flush(next_obs, terminal)

    def flush(self, next_obs: np.ndarray, terminal: bool) -> None:
        while self._steps:
            self._emit(next_obs, terminal)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": [list(step) for step in self._steps]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = deque(tuple(step) for step in state["steps"])

    def _emit(self, next_obs: np.ndarray, terminal: bool) -> None:
        obs, action, total = self._steps.popleft()
        discount = gamma = self._gamma
        for _, _, reward in self._steps:
            total += discount * reward
            discount *= gamma
        self._sink(obs, action, total, next_obs, 0.0 if terminal else discount)
