"""Environments, networks and schemes such as a user might bring."""

import copy
import itertools
import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hydra.experimental.callback import Callback
from torch import nn

from per_dqn.replay import Field, Proportional, Uniform

OBSERVATIONS = {
    "box": spaces.Box(-2, 6, (3,)),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "multi_binary": spaces.MultiBinary(4),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "dict": spaces.Dict(
        [("z", spaces.Discrete(2)), ("a", spaces.Dict({"x": spaces.Box(0, 9, (2,), np.int32)}))]
    ),
    "channels_first": spaces.Box(0, 255, (3, 20, 16), np.uint8),
    "channels_last": spaces.Box(0, 255, (20, 16, 3), np.uint8),
    "grey": spaces.Box(0, 255, (12, 12), np.uint8),
    "float_image": spaces.Box(0, 1, (8, 8, 2)),
    "mixed": spaces.Dict(
        {"camera": spaces.Box(0, 255, (8, 8), np.uint8), "speed": spaces.Box(-1, 1, (2,))}
    ),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "box": spaces.Box(np.float32([[1, -4]]), np.float32([[2, 0]])),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "largest": spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)),
    "multi": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "binary": spaces.MultiBinary(3),
    "many": spaces.MultiBinary(13),
    "tuple": spaces.Tuple([spaces.Discrete(2)]),
}


class Spaces(gym.Env):
    def __init__(self, obs="box", action="discrete"):
        self.observation_space = copy.deepcopy(OBSERVATIONS[obs])
        self.action_space = ACTIONS[action]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


class Counting(gym.Env):
    """Shows its step count in one array that it reuses, and pays 1, 2, 4 and so on."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=False, shape=(1,)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._obs, self._length, self._terminates = np.zeros(shape, np.uint8), length, terminates

    def reset(self, *, seed=None, options=None):
        self._obs[:] = 0
        return self._obs, {}

    def step(self, action):
        self._obs += 1
        count = int(self._obs.flat[0])
        over = count == self._length
        return (
            self._obs,
            2.0 ** (count - 1),
            over and self._terminates,
            over and not self._terminates,
            {},
        )


class OneState(gym.Env):
    """Pays 1 for ever. `fault` strikes at this instance's step `at`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, at=150):
        self._fault, self._at, self._steps = fault, at, 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        self._steps += 1
        fault = self._fault if self._steps >= self._at else None
        if fault == "raise":
            raise ZeroDivisionError("the user's own bug")
        if fault == "die":
            os._exit(1)
        obs = np.full(1, np.nan if fault == "obs" else 1, np.float32)
        return obs, {"reward": np.inf, "huge": 1e30}.get(fault, 1.0), False, False, {}


class Unseedable(OneState):
    ticks = itertools.count()

    def step(self, action):
        return np.float32([next(self.ticks) % 997 / 997]), 1.0, False, False, {}


gym.register("Spaces-v0", Spaces, max_episode_steps=7)
gym.register("Endless-v0", OneState)
gym.register("OneState-v0", OneState, max_episode_steps=5)
gym.register("Unseedable-v0", Unseedable, max_episode_steps=70)


class Normalised(nn.Sequential):
    def __init__(self, shape, outputs, width=8):
        layers = nn.Linear(shape[0], width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Tanh()
        super().__init__(*layers, nn.Linear(width, outputs))


class PlainStack(nn.Sequential):
    def __init__(self, shape, outputs):
        relu = nn.ReLU()
        super().__init__(nn.Linear(shape[0], 9), relu, nn.Linear(9, 5), relu, nn.Linear(5, outputs))


class Clamped(PlainStack):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


class WrongSize(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs + 1)


class FirstSlotOnly(Uniform):
    def __init__(self, slot=0):
        self.slot = slot

    def draw(self, points, size):
        return np.full(len(points), self.slot)

    def probabilities(self, slots, size):
        return (slots == self.slot).astype(float)


class Wrapped(Proportional):
    def __init__(self, **options):
        super().__init__(**options)


class Noting(Callback):
    """A callback of Hydra's."""

    notes = []  # noqa: RUF012

    def on_run_start(self, config, **kwargs):
        self.notes.append("run")

    def on_multirun_start(self, config, **kwargs):
        self.notes.append("sweep")

    def on_job_start(self, config, **kwargs):
        folder = os.path.basename(config.hydra.runtime.output_dir)
        self.notes.append((config.seed, config.agent.name, folder))

    def on_job_end(self, config, job_return, **kwargs):
        self.notes.append(job_return.return_value)


class Length(Field):
    name = "length"

    def read(self, env):
        return env.length
