"""A log in memory, whatever it was read from, and its steps in an agent's terms."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from per_dqn.envs.actions import ContinuousActions, RoundedActions
from per_dqn.envs.encoding import Encoding
from per_dqn.envs.observations import VectorObservations
from per_dqn.envs.spaces import Labels, Row, leaves, named_leaves, one_line
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError

_STEPS_AT_A_TIME = 50_000


class Spans(NamedTuple):
    """Episodes, or stretches of them. Each has `length` steps, from the row `first` on."""

    first: np.ndarray
    length: np.ndarray
    terminates: np.ndarray

    @property
    def size(self) -> int:
        return len(self.first)

    @property
    def steps(self) -> int:
        return int(self.length.sum())

    def take(self, which: Any) -> "Spans":
        return Spans(*(column[which] for column in self))

    def cut(self, longest: int) -> "Spans":
        span, piece = _members(-(-self.length // longest))
        left = self.length[span] - piece * longest
        ends = self.terminates[span] & (left <= longest)
        return Spans(self.first[span] + piece * longest, np.minimum(left, longest), ends)


class Steps(NamedTuple):
    """One entry for each step of some spans. `time` counts from 0 within the `span`."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminal: np.ndarray
    span: np.ndarray
    time: np.ndarray


class Choices(NamedTuple):
    """Discrete actions: those that occur, and each row's place among them."""

    values: list[Any]
    codes: np.ndarray


@dataclass(frozen=True)
class Log:
    """Each episode's rows follow one another. One that does not terminate has a row to spare.

    `parts` has an array for each leaf of the observation. Some actions can be read both as
    `choices` and as `levels`, and `action_spaces` has the likelier kind first.
    """

    title: str
    observation_space: spaces.Space
    parts: list[np.ndarray]
    action_spaces: dict[str, spaces.Space]
    choices: Choices | None
    levels: np.ndarray | None
    rewards: np.ndarray
    episodes: Spans
    notes: list[str]  # How it was read.
    origins: list[float] | None = None  # What has been taken off each part.

    def task(self, kind: str) -> Task:
        encodings = [Encoding(origin=origin) for origin in self._origins]
        form: Any = "numbered" if kind == "discrete" else kind
        given = self.observation_space, self.action_spaces[kind]
        return Task(*given, encodings=encodings, action_form=form)

    def digest(self) -> str:
        digest = hashlib.sha256()
        actions = self.choices.codes if self.choices else self.levels
        for array in *self.parts, actions, self.rewards, *self.episodes:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def returns(self, spans: Spans) -> np.ndarray:
        span, time = _members(spans.length)
        return np.bincount(span, self.rewards[spans.first[span] + time])

    def steps(self, spans: Spans, task: Task) -> Steps:
        """As `task` stores them, which may be an environment's or an earlier run's."""
        span, time = _members(spans.length)
        rows = spans.first[span] + time
        terminal = spans.terminates[span] & (time == spans.length[span] - 1)
        obs, next_obs = (self._observations(at, task) for at in (rows, rows + ~terminal))
        action = self._actions(rows, task)
        return Steps(obs, action, self.rewards[rows], next_obs, terminal, span, time)

    def in_pieces(self, spans: Spans, task: Task) -> Iterator[Steps]:
        """The same steps, a few at a time, so that no second copy of a large log is made."""
        span, piece = _members(-(-spans.length // _STEPS_AT_A_TIME))
        pieces = spans.cut(_STEPS_AT_A_TIME)
        starts = np.flatnonzero(np.diff(np.cumsum(pieces.length) // _STEPS_AT_A_TIME)) + 1
        for which in np.split(np.arange(pieces.size), starts):
            steps = self.steps(pieces.take(which), task)
            own = which[steps.span]
            yield steps._replace(span=span[own], time=steps.time + piece[own] * _STEPS_AT_A_TIME)

    @property
    def _origins(self) -> list[float]:
        return self.origins or [0.0] * len(self.parts)

    def _observations(self, rows: np.ndarray, task: Task) -> np.ndarray:
        codec, own = task.observations, self.observation_space
        if not isinstance(codec, VectorObservations):
            raise self._unfit("observations that are numbers or categories, and no images")
        pairs = zip(named_leaves(own), self.parts, self._origins, strict=True)
        found = {name: (leaf, part[rows] + np.float64(at)) for (name, leaf), part, at in pairs}
        wanted = dict(named_leaves(codec.space))
        if wanted.keys() == found.keys():
            parts = [self._relabelled(name, *found[name], wanted[name]) for name in wanted]
        elif isinstance(codec.space, Row) or any(isinstance(x, Labels) for x in leaves(own)):
            raise self._unfit(f"the observation {list(wanted)}, and this has {list(found)}")
        else:  # The columns in their order.
            parts = [part for _, part in found.values()]
        given = sum(math.prod(part.shape[1:]) for part in parts)
        if given != (needed := sum(math.prod(leaf.shape or ()) for leaf in wanted.values())):
            raise self._unfit(f"observations of {needed:,} numbers, and this has {given:,}")
        stored, valid = codec.encode_batch(parts, np)
        if not valid.all():
            raise self._unfit(f"finite observations within {one_line(codec.space)}")
        return stored.astype(codec.dtype, copy=False)

    def _relabelled(self, name: str, leaf: Any, values: np.ndarray, wanted: Any) -> np.ndarray:
        own, known = (getattr(each, "labels", []) for each in (leaf, wanted))
        if own == known:
            return values
        if not own or not set(own) <= set(known):
            raise self._unfit(f"{known or 'numbers'} in {name!r}, and this has {own or 'numbers'}")
        return np.array([known.index(label) for label in own])[values.astype(int)]

    def _actions(self, rows: np.ndarray, task: Task) -> np.ndarray:
        actions = task.actions
        needs = f"actions in {one_line(actions.space)}"
        if isinstance(actions, ContinuousActions | RoundedActions) and self.levels is not None:
            try:
                return actions.encode_rows(self.levels[rows])
            except ValueError:
                raise self._unfit(f"{needs}, and this has others") from None
        if not self.choices or isinstance(actions, ContinuousActions):
            raise self._unfit(needs)
        try:
            numbers = np.array([actions.encode(value) for value in self.choices.values])
        except (ValueError, TypeError):
            raise self._unfit(f"{needs}, and this has {self.choices.values[:12]}") from None
        return numbers[self.choices.codes[rows]]

    def _unfit(self, needs: str) -> SettingsError:
        return SettingsError(f"{self.title}: the run needs {needs}")


def _members(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, each member's group and its place in that."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]
