"""The user's wrappers: putting them on, and refusing those that would falsify a result."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from per_dqn.envs.interface import checked_reset, layers, not_an_env, snapshot
from per_dqn.envs.spaces import in_own_form
from per_dqn.errors import SettingsError
from per_dqn.guest import generators

Wrapper = Callable[[gym.Env], gym.Env]

_STORING = gym.wrappers.FrameStackObservation, gym.wrappers.DelayObservation
_TRIAL_STEPS = 20


def wrapped(env: gym.Env, wrappers: Sequence[Wrapper]) -> gym.Env:
    env = Copied(env) if wrappers else env
    for index, wrapper in enumerate(wrappers):
        env = wrapper(env)
        if not isinstance(env, gym.Env):
            raise not_an_env(env, f"wrappers[{index}]")
        if index and isinstance(env, _STORING):  # The wrapper before may refill its array too.
            env.env = Copied(env.env)
    return env


class Copied(gym.Wrapper):
    """Wrappers that remember keep references, and an environment may refill what it gave.

    With `checked`, the observation must fit its space.
    """

    def __init__(self, env: gym.Env, checked: bool = False) -> None:
        super().__init__(env)
        self._checked = checked

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(**options))
        return self._copy(obs), snapshot(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._copy(obs), snapshot(reward), terminated, truncated, snapshot(info)

    def _copy(self, obs: Any) -> Any:
        return in_own_form(self.observation_space, obs) if self._checked else copy.deepcopy(obs)


def time_limit(env: gym.Env) -> int | None:
    """The longest declared limit. Wrappers may make an episode longer or shorter than that."""
    spec = env.unwrapped.spec
    return max(_time_limits(env), default=spec and spec.max_episode_steps)


def check_wrappers(env: gym.Env) -> None:
    for outer, inner in itertools.pairwise(_time_limits(env)):
        if outer > inner:
            raise SettingsError(
                f"TimeLimit with {outer} steps does nothing over an inner limit of {inner}; lift "
                f"that one with +env_kwargs.max_episode_steps={outer}, or in gym.make"
            )
    for layer in layers(env):
        if isinstance(layer, gym.Wrapper) and _keeps_statistics(layer):
            raise SettingsError(
                f"what {type(layer).__name__} gives depends on earlier episodes. A saved policy "
                "lacks that state, so the reported return would not be its true one. Leave the "
                "wrapper out: normalize.observations and normalize.values scale for you, and are "
                "saved with the policy"
            )


def _time_limits(env: gym.Env) -> list[int]:
    limits = [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return [limit._max_episode_steps for limit in limits]


def _keeps_statistics(wrapper: gym.Wrapper) -> bool:
    usual = vars(gym.Wrapper(wrapper.env))
    state = [value for name, value in vars(wrapper).items() if name not in usual]
    if any(isinstance(value, RunningMeanStd) for value in state):
        return getattr(wrapper, "update_running_mean", True)
    # Only a mapping of plain data is safe to try: any other wrapper may write files, or act.
    maps = isinstance(wrapper, gym.ObservationWrapper | gym.RewardWrapper)
    if not (maps and state and _is_data(state)):
        return False
    try:
        first, again, other = (_after_an_episode(wrapper, seed) for seed in (1, 1, 2))
    except Exception:  # It needs more of its environment than the spaces.
        return False
    return np.array_equal(first, again) and not np.allclose(first, other)


def _after_an_episode(wrapper: gym.Wrapper, seed: int) -> np.ndarray:
    """How a copy of the wrapper ends one fixed episode of noise, after another from `seed`."""
    trial = copy.deepcopy(wrapper, {id(wrapper.env): _Noise(wrapper.env)})
    with generators.seeded(0):
        for episode_seed in seed, 0:
            trial.reset(seed=episode_seed)
            for _ in range(_TRIAL_STEPS):
                obs, reward, *_ = trial.step(None)
    return np.append(np.asarray(gym.spaces.flatten(trial.observation_space, obs)), float(reward))


def _is_data(value: Any, depth: int = 4) -> bool:
    if value is None or isinstance(value, int | float | str | np.generic | np.ndarray | gym.Space):
        return True
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, gym.Env):
        value = vars(value) or value
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | Sequence | set)
    return bool(depth) and is_container and all(_is_data(item, depth - 1) for item in items)


class _Noise(gym.Env):
    def __init__(self, like: gym.Env) -> None:
        self.observation_space = copy.deepcopy(like.observation_space)
        self.action_space = like.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        over = self._steps == _TRIAL_STEPS
        return self.observation_space.sample(), self.np_random.normal(), over, False, {}
