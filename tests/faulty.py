"""Environments that are slow, or that go wrong when told to."""

import time

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class Slow(CartPoleEnv):
    """Gives a test time to act in mid-run, at no cost in CPU."""

    def __init__(self, seconds=0.0003):
        super().__init__()
        self._seconds = seconds

    def step(self, action):
        time.sleep(self._seconds)
        return super().step(action)


gym.register("Slow-v0", Slow, max_episode_steps=200)
