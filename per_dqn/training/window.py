"""The n-step window of a run whose values are scaled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from per_dqn.networks.scaling import Scaling
from per_dqn.replay import Field
from per_dqn.replay.n_step import NStepWindow, Sink, Step

_LARGE = 2.0**15  # From here on, float32 rounds a sum of a few rewards by a hundredth or more.


class Origin(Field):
    """What was taken off each of a transition's rewards before their sum was rounded."""

    name = "origin"

    def read(self, env: Any) -> float:
        return 0.0


class FittedWindow(NStepWindow):
    """Follows the calibrator's choice of n and gamma. Each transition carries its own discount."""

    def __init__(
        self, n: int, gamma: float, scaling: Scaling, sink: Sink, fields: Sequence[Field]
    ) -> None:
        super().__init__(n, gamma, sink, fields)
        self._usual_n, self._usual_gamma = n, gamma
        # Views of the buffers: reading a tensor at each step would slow a run by several percent.
        flags = scaling.one_step, scaling.undiscounted
        self._one_step, self._undiscounted = (f.numpy() if f.is_cpu else f for f in flags)

    def push(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, **extras: Any
    ) -> None:
        self.n = 1 if self._one_step else self._usual_n
        super().push(obs, action, reward, next_obs, **extras)

    def store(
        self,
        steps: Sequence[Step],
        extras: Mapping[str, Sequence[Any]],
        next_obs: np.ndarray,
        terminal: bool,
    ) -> None:
        self.gamma = 1.0 if self._undiscounted else self._usual_gamma
        if abs(steps[0][2]) >= _LARGE and Origin.name in extras:
            origin = float(np.float32(steps[0][2]))
            steps = [(obs, action, reward - origin) for obs, action, reward in steps]
            extras = {**extras, Origin.name: [origin]}
        super().store(steps, extras, next_obs, terminal)
