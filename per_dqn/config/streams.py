"""How one seed gives every part of a run a random stream of its own."""

import enum

import numpy as np

from per_dqn.config.settings import Settings


class Stream(enum.IntEnum):
    """The independent random streams of a run. Stored runs rely on these numbers."""

    TORCH = 0
    REPLAY = 1
    EXPLORATION = 2
    ENVS = 3
    EVALUATION = 4
    LATER_EVALUATION = 5
    HINDSIGHT = 6
    DEMONSTRATIONS = 7

    def seed(self, settings: Settings, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(settings.seed, spawn_key=(self.value, *key))

    def integers(self, settings: Settings, count: int, *key: int) -> list[int]:
        return (self.seed(settings, *key).generate_state(count) >> 1).tolist()
