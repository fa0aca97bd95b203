"""Environments that are slow, or that go wrong when told to."""

import ctypes
import os
import time
from pathlib import Path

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


class Faulty(CartPoleEnv):
    """The first instance to reach its call number `at` of `step` or `reset` goes wrong."""

    def __init__(self, fault=None, where="step", at=170):
        super().__init__()
        self._fault, self._where, self._calls_left = fault, where, at

    def reset(self, **options):
        self._count("reset")
        return super().reset(**options)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        fault = self._count("step")
        return obs * (float("nan") if fault == "garbage" else 1), reward, *rest

    def _count(self, where):
        self._calls_left -= where == self._where
        if self._calls_left or Path("struck").exists():
            return None
        Path("struck").touch()
        match self._fault:
            case "raise":
                raise ZeroDivisionError("the simulator's own bug")
            case "exit":
                raise SystemExit(7)
            case "die":
                os._exit(1)
            case "hang":
                time.sleep(100)
            case "deadlock":  # Keeps the GIL, and takes no notice of signals.
                libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(256)
                libc.pthread_mutex_init(mutex, None)
                for _ in range(2):
                    libc.pthread_mutex_lock(mutex)
        return self._fault


class Huge(CartPoleEnv):
    def __init__(self, inputs=4, actions=2):
        super().__init__()
        self.observation_space, self.action_space = map(gym.spaces.Discrete, (inputs, actions))


gym.register("Faulty-v0", Faulty, max_episode_steps=200)
gym.register("Huge-v0", Huge)
gym.register("Slow-v0", Slow, max_episode_steps=200)
