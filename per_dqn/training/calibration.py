"""Fits the scaling to what has been collected."""

from typing import Any

import numpy as np
import torch

from per_dqn.config import Settings
from per_dqn.envs.task import Task
from per_dqn.networks.scaling import Scaling
from per_dqn.replay import Field, PrioritizedReplayBuffer
from per_dqn.replay.fields import Span

_EVERY = 500  # Transitions between fits.


def fields(settings: Settings) -> list[Field]:
    """What value scaling needs each transition to hold."""
    return [Span()] if settings.scales_values else []


class Calibrator:
    """Keeps moments of every transition so far. The loop calls `refit` when `due` are added."""

    def __init__(self, settings: Settings, task: Task, scaling: Scaling) -> None:
        self._observations: Any = task.observations
        self._scaling = scaling
        self._seen, self._count = 0, 0
        self._sums: dict[str, np.ndarray] = {}
        self.due: float = 1 if scaling.scales_observations or scaling.scales_values else np.inf

    def refit(self, replay: PrioritizedReplayBuffer) -> None:
        new = replay.get(np.arange(max(self._seen, replay.added - len(replay)), replay.added))
        self._seen, self.due = replay.added, replay.added + _EVERY
        self._count += len(new.ids)
        scaling = self._scaling
        if scaling.scales_observations:
            rows = self._observations.rows(new.obs).astype(float)
            mean, numeric = self._mean("obs", rows), self._observations.numeric
            deviation = np.sqrt(np.maximum(self._mean("obs2", rows**2) - mean**2, 0))
            gain = np.divide(1, deviation, np.zeros_like(mean), where=deviation > 1e-6 * abs(mean))
            scaling.centre.copy_(torch.from_numpy(np.where(numeric, mean, 0)))
            scaling.gain.copy_(torch.from_numpy(np.where(numeric, gain, 1)))
        if scaling.scales_values:
            pairs = np.stack([new.reward, 1 - new.discount], 1).astype(float)
            reward, leak = self._mean("pairs", pairs)
            products = self._mean("products", pairs[:, :, None] * pairs[:, None])
            shift = reward / leak if leak else 0.0
            spread = np.array([1, -shift]) @ products @ np.array([1, -shift])
            gain = spread**-0.5 if spread > 1e-10 * reward**2 else 0.0
            scaling.value.copy_(torch.tensor([shift, gain, 0.0]))

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen, "due": self.due, "count": self._count, "sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self.due = state["seen"], state["due"]
        self.inherit(state)

    def inherit(self, state: dict[str, Any]) -> None:
        """Go on from another run's statistics, over a new buffer."""
        self._count, self._sums = state["count"], dict(state["sums"])

    def _mean(self, name: str, values: np.ndarray) -> np.ndarray:
        self._sums[name] = self._sums.get(name, 0) + values.sum(0)
        return self._sums[name] / self._count
