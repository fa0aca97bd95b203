"""Gymnasium's goal environments: what a step achieved, and what it was worth to another goal."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from per_dqn.config import Settings
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.interface import one_number
from per_dqn.envs.observations import MixedObservations
from per_dqn.envs.spaces import in_own_form, leaves, one_line
from per_dqn.errors import NonFiniteError, SettingsError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

Verdict = tuple[float, bool | None]  # The reward, and `compute_terminated` if there is one.


class Outcome(NamedTuple):
    achieved: Any
    as_goal: np.ndarray  # The desired goal's part of a stored observation, had it been this.
    info: dict[str, Any]


def has_goals(space: gym.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def check_goal_env(settings: Settings, env: gym.Env) -> None:
    space: Any = env.observation_space
    lead = f"hindsight={settings.hindsight} needs a goal environment, but {settings.env}"
    lacks = []
    if not env.has_wrapper_attr("compute_reward"):
        lacks.append("no compute_reward(achieved_goal, desired_goal, info)")
    if not has_goals(space):
        lacks.append(f"no Dict observation with {ACHIEVED} and {DESIRED}")
    if lacks:
        raise SettingsError(f"{lead} has {', and '.join(lacks)}")
    achieved, desired = ([leaf.shape for leaf in leaves(space[key])] for key in (ACHIEVED, DESIRED))
    if achieved != desired:
        raise SettingsError(
            f"{lead} has the {ACHIEVED} {one_line(space[ACHIEVED])}, which can't stand in for its "
            f"{DESIRED} {one_line(space[DESIRED])}"
        )


class Goals:
    def __init__(self, env: Episodes, clip_rewards: bool, warn: Callable[[str], None]) -> None:
        self._env, self._limit = env, 1.0 if clip_rewards else math.inf
        observations: Any = env.task.observations
        self._observations, self._space = observations, observations.space[ACHIEVED]
        self._columns = _desired_columns(self._observations)
        self._warn: Callable[[str], None] | None = warn

    def outcome(self) -> Outcome:
        """Of the step that the environment has just made."""
        raw = self._env.raw
        row = self._observations.encode({**raw, DESIRED: raw[ACHIEVED]})
        return self.restored(raw[ACHIEVED], row[..., self._columns], _storable(self._env.info))

    def restored(self, achieved: Any, as_goal: np.ndarray, info: dict[str, Any]) -> Outcome:
        return Outcome(in_own_form(self._space, achieved), as_goal, info)

    def aimed(self, obs: np.ndarray, goal: Outcome) -> np.ndarray:
        obs = obs.copy()
        obs[..., self._columns] = goal.as_goal
        return obs

    def judge(self, pairs: Sequence[tuple[Outcome, Outcome]]) -> list[Verdict]:
        """Each first outcome, had the second been its goal."""
        return self._ask([(step.achieved, goal.achieved, step.info) for step, goal in pairs])

    def check(self, reward: float) -> None:
        """`compute_reward` must give what the last step gave."""
        raw, space = self._env.raw, self._observations.space
        goals = (in_own_form(space[key], raw[key]) for key in (ACHIEVED, DESIRED))
        [(computed, _)] = self._ask([(*goals, _storable(self._env.info))])
        if self._warn and not math.isclose(computed, reward, rel_tol=1e-3, abs_tol=1e-6):
            self._warn(
                f"a step gave the reward {reward}, but compute_reward gives {computed} for it, and "
                "hindsight learns from both; a wrapper that changes one must change the other"
            )
            self._warn = None

    def _ask(self, questions: list[Any]) -> list[Verdict]:
        env: Any = self._env.env
        far = hasattr(env, "apply_in_worker")
        answers = env.apply_in_worker(_answer, questions) if far else _answer(env, questions)
        return [(min(max(reward, -self._limit), self._limit), ends) for reward, ends in answers]


def _answer(env: gym.Env, questions: Sequence[tuple[Any, Any, Any]]) -> list[Verdict]:
    """One at a time, since the mazes' `compute_terminated` gives one answer for a whole batch."""
    rewards = _ask_each(env, "compute_reward", questions)
    if not all(map(math.isfinite, rewards)):
        raise NonFiniteError("compute_reward gave a non-finite reward")
    try:
        ends = _ask_each(env, "compute_terminated", questions)
    except NotImplementedError:  # As in `GoalEnv` itself.
        return [(reward, None) for reward in rewards]
    return list(zip(rewards, map(bool, ends), strict=True))


def _ask_each(env: gym.Env, name: str, questions: Sequence[tuple[Any, Any, Any]]) -> list[float]:
    if not env.has_wrapper_attr(name):
        raise NotImplementedError
    method = env.get_wrapper_attr(name)
    try:
        answers = [method(*question) for question in questions]
    except IndexError:  # Written for Stable-Baselines3, which passes batches only.
        answers = [method(*(np.array([part]) for part in question)) for question in questions]
    return [one_number(name, answer) for answer in answers]


def _desired_columns(observations: Any) -> np.ndarray:
    parts = observations.space.items()
    marks = [(leaf, key == DESIRED) for key, part in parts for leaf in leaves(part)]
    sizes = [spaces.flatdim(leaf) for leaf, _ in marks]
    if isinstance(observations, MixedObservations):  # In bytes, with the images first.
        images, rest = observations.apart(marks)
        width = observations.rest[0].dtype.itemsize if rest else 0
        sizes = observations.sizes[: len(images)] + [spaces.flatdim(x) * width for x, _ in rest]
        marks = images + rest
    return np.flatnonzero(np.repeat([desired for _, desired in marks], sizes))


def _storable(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of what a checkpoint can hold, so that a resumed run is told the same."""
    kept: dict[Any, Any] = {}
    for key, value in info.items():
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(key, str | int):
            continue
        if isinstance(value, Mapping):
            kept[key] = _storable(value)
        elif value is None or isinstance(value, int | float | str):
            kept[key] = value
        elif isinstance(value, np.ndarray | list | tuple):
            with contextlib.suppress(ValueError):  # Its rows may differ in length.
                if (array := np.array(value)).dtype.kind in "biuf":
                    kept[key] = array
    return kept
