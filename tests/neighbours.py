"""Environments that use the process as if it were theirs alone. Workers need no torch for them."""

import importlib
import multiprocessing
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DRAWS = {
    "python": lambda: random.gauss(),
    "numpy": lambda: np.random.normal(),
    "torch": lambda: importlib.import_module("torch").randn(()).item(),
}


class Plain(gym.Env):
    """Shows its step count and pays 1 a step. It ends after `length` steps, or with None never."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=20, pay=1.0):
        self._length, self._pay, self.actions = length, pay, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.look()]), {}

    def step(self, action):
        self.time += 1
        self.actions.append(action)
        return np.float32([self.look()]), self._pay, self.time == self._length, False, {}

    def look(self):
        return self.time


class Drawing(Plain):
    """Draws from one global generator, from all, or from none; also when it is made."""

    def __init__(self, library="numpy"):
        super().__init__(length=23)
        self._draws = [draw for name, draw in DRAWS.items() if library in (name, "all")]
        self.drawn = []
        self._offset = self.look() if library == "all" else 0

    def look(self):
        self.drawn.append(sum(draw() for draw in self._draws))
        return self.drawn[-1] + getattr(self, "_offset", 0)


class Forking(Plain):
    """Has a child. With `dies`, it leaves that behind at its third step; otherwise it ends it."""

    def __init__(self, dies):
        super().__init__()
        self._dies = dies

    def look(self):
        if self.time == 3:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            Path("child").write_text(str(child.pid))
            if self._dies:
                os._exit(7)
            child.terminate()
            child.join(10)
            assert child.exitcode == -15
        return self.time


gym.register("Plain-v0", Plain)
gym.register("Drawing-v0", Drawing)
gym.register("Forking-v0", Forking)
