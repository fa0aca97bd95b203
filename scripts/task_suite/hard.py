"""Tasks that need memory, or deep exploration. The best return of each is about 1."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """One of `cues` lamps flashes early in a walk of uneven length. Name it at the end."""

    def __init__(self, length: int = 20, cues: int = 4, noise: int = 2) -> None:
        self._length, self._cues, self._noise = length, cues, noise
        self.observation_space = spaces.Box(-np.inf, np.inf, (cues + 1 + noise,))
        self.action_space = spaces.Discrete(cues)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        quarter = self._length // 4 + 1
        self._cue, self._shown_at, early = self.np_random.integers([self._cues, quarter, quarter])
        self._clock, self._asked_at = 0, self._length - early
        return self._observe(), {}

    def step(self, action: int) -> Any:
        asked, self._clock = bool(self._clock == self._asked_at), self._clock + 1
        return self._observe(), float(asked and action == self._cue), asked, False, {}

    def _observe(self) -> np.ndarray:
        obs = np.zeros(self._cues + 1 + self._noise, np.float32)
        obs[self._cue] = self._clock == self._shown_at
        obs[self._cues] = self._clock == self._asked_at
        obs[self._cues + 1 :] = self.np_random.normal(size=self._noise)
        return obs


class HiddenArm(gym.Env):
    """One lever, new in each episode, pays 9 times in 10, and the others once. Nothing is shown.

    Trying costs something, so about 0.9 is the most that can be had.
    """

    def __init__(self, length: int = 40, arms: int = 3) -> None:
        self._length, self._arms = length, arms
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(arms)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._best, self._clock = self.np_random.integers(self._arms), 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> Any:
        self._clock += 1
        paid = self.np_random.random() < (0.9 if action == self._best else 0.1)
        reward = paid / (0.9 * self._length)
        return np.zeros(1, np.float32), reward, False, self._clock == self._length, {}


class Lock(gym.Env):
    """Only the right action at each of `length` places opens it. Any other ends it, and pays a bit.

    With `television`, one wrong first action leads to pure noise instead. `noise` adds sensors that
    mean nothing, and `dial` shows the place as one number. With `patience`, a wrong action leads
    back to the start, until that many steps have passed, and one more action gives up for the bit.
    """

    def __init__(
        self,
        length: int = 20,
        actions: int = 3,
        unit: float = 1.0,
        noise: int = 0,
        television: bool = False,
        dial: bool = False,
        patience: int = 0,
    ) -> None:
        self._patience, self._giving_up = patience, actions
        self._code = np.random.default_rng(length).integers(actions, size=length)
        self._channel = (self._code[0] + 1) % actions
        self._unit, self._noise, self._television = unit, noise, television
        self._places = np.arange(length + 1)[:, None] * unit if dial else np.eye(length + 1)
        size = self._places.shape[1] + noise + 8 * television
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = spaces.Discrete(actions + bool(patience))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._place = self._watched = self._clock = 0
        return self._observe(), {}

    def step(self, action: int) -> Any:
        self._clock += 1
        if self._watched or (self._television and not self._place and action == self._channel):
            self._watched += 1
            return self._observe(), 0.0, False, self._watched == len(self._code), {}
        right = action == self._code[self._place]
        if not right and (not self._patience or action == self._giving_up):
            return self._observe(), 0.1 * self._unit, True, False, {}
        self._place = self._place + 1 if right else 0
        opened = self._place == len(self._code)
        return self._observe(), opened * self._unit, opened, self._clock == self._patience, {}

    def _observe(self) -> np.ndarray:
        noise = self.np_random.normal(size=self._noise + 8 * self._television)
        noise[self._noise :] *= self._watched > 0
        return np.concatenate([self._places[self._place], noise], dtype=np.float32)


for _name in "Cue", "HiddenArm", "Lock":
    gym.register(f"{_name}-v0", f"{__name__}:{_name}")
