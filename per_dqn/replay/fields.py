"""More to remember about a transition, declared once."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Field:
    """Storage, checkpoints, the upload and Ape-X's wire all follow from this declaration.

    An agent finds the column on its batch, under `name`.
    """

    name: str
    shape: tuple[int, ...] = ()
    dtype: Any = np.float32

    def read(self, env: Any) -> Any:
        """The value for the step that `env` has just made. It has `info`, `obs` and `length`."""
        raise NotImplementedError

    def over(self, values: Sequence[Any], gamma: float) -> Any:
        """The value for an n-step transition, from those of its steps."""
        return values[0]


class Mask(Field):
    """The actions that were legal where the action was taken."""

    name, dtype = "mask", np.bool_

    def __init__(self, actions: int) -> None:
        self.shape = (actions,)

    def read(self, env: Any) -> Any:
        return env.previous_mask


class NextMask(Mask):
    """The legal actions in the state that the target bootstraps from."""

    name = "next_mask"

    def read(self, env: Any) -> Any:
        return env.mask

    def over(self, values: Sequence[Any], gamma: float) -> Any:
        return values[-1]


class Span(Field):
    """The sum of the discounts on a transition's rewards: what a reward of 1 a step comes to."""

    name = "span"

    def read(self, env: Any) -> Any:
        return 1.0

    def over(self, values: Sequence[Any], gamma: float) -> Any:
        return len(values) if gamma == 1 else (1 - gamma ** len(values)) / (1 - gamma)


class Episode(Field):
    """A number that tells the transition's episode from the others that are under way."""

    name, dtype = "episode", np.int64

    def read(self, env: Any) -> Any:
        return env.seed


class EpisodeEnds(Field):
    """Whether this is its episode's last transition."""

    name, dtype = "episode_ends", np.bool_

    def read(self, env: Any) -> Any:
        return env.over


class Provenance(Field):
    """Where in the run the transition began, and how many steps it covers."""

    parts = "step", "episode", "episode_step", "rewards_summed"
    name, shape, dtype = "provenance", (len(parts),), np.int64

    def read(self, env: Any) -> Any:
        return env.run_step, env.episode, env.length

    def over(self, values: Sequence[Any], gamma: float) -> Any:
        return *values[0], len(values)


class Demo(Field):
    """Whether the transition is a demonstration."""

    name, dtype = "demo", np.bool_

    def __init__(self, recorded: bool) -> None:
        self._recorded = recorded

    def read(self, env: Any) -> Any:
        return self._recorded
