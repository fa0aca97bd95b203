"""The same task in other units."""

from typing import Any

import gymnasium as gym
import numpy as np


class RedrawnUnits(gym.Wrapper):
    """Each sensor, and the reward, gets its own factor and offset, drawn from `seed`.

    Factors span 1e-3 to 1e3 for sensors and 1e-4 to 1e4 for the reward. The reward is offset by 10
    to 100 times `reward_size`, which a task gives only if that leaves its best policy the same.
    """

    def __init__(self, env: gym.Env, seed: int, reward_size: float | None = None) -> None:
        super().__init__(env)
        rng, shape = np.random.default_rng(seed), env.observation_space.shape
        self.factors = 10 ** rng.uniform(-3, 3, shape)
        self.offsets = rng.uniform(-300, 300, shape)
        self.reward_factor = 10 ** rng.uniform(-4, 4)
        self.reward_offset = float(rng.choice([-1, 1]) * rng.uniform(10, 100) * (reward_size or 0))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return self.convert(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, ended, cut, info = self.env.step(action)
        reward = (float(reward) + self.reward_offset) * self.reward_factor
        return self.convert(obs), reward, ended, cut, info

    def convert(self, obs: np.ndarray) -> np.ndarray:
        return ((obs + self.offsets) * self.factors).astype(np.float32)
