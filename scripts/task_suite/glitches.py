"""The same task with faulty instruments."""

from typing import Any

import gymnasium as gym
import numpy as np

_FAULT_STEPS = 20
_FAULTY_SHARE = 0.03
_WRONG_REWARD_AT = 3000  # A step of the run.


class Glitches(gym.Wrapper):
    """For 3% of the steps some sensor drops out, sticks or spikes. One reward is far too large."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self._rng = np.random.default_rng(seed)
        self._steps = self._fault_ends = 0
        self._fault, self._sensor, self._stuck_at = "", 0, 0.0

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, ended, cut, info = self.env.step(action)
        self._steps += 1
        reward = float(reward)
        if self._steps == _WRONG_REWARD_AT:
            reward = 1e4 * (1 + abs(reward))
        return self._read(obs.copy()), reward, ended, cut, info

    def _read(self, obs: np.ndarray) -> np.ndarray:
        rng = self._rng
        if self._steps >= self._fault_ends:
            if rng.random() >= _FAULTY_SHARE / _FAULT_STEPS:
                return obs
            self._fault = rng.choice(["drops out", "sticks", "spikes"])
            self._sensor = int(rng.integers(len(obs)))
            self._fault_ends, self._stuck_at = self._steps + _FAULT_STEPS, obs[self._sensor]
        spike = 1e3 * rng.normal() * (1 + abs(self._stuck_at))
        readings = {"drops out": -9999, "sticks": self._stuck_at, "spikes": spike}
        obs[self._sensor] = readings[self._fault]
        return obs
