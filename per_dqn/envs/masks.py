"""The places and the forms in which environments say which actions are legal."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs.interface import checked_info, checked_reset, layers
from per_dqn.envs.spaces import shown

MASK, _METHOD = "action_mask", "action_masks"
PLACES = 'info["action_mask"], action_mask in a Dict observation, or an action_masks() method'


def in_observations(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Dict) and MASK in space.spaces


def with_mask_in_info(env: gym.Env) -> gym.Env:
    elsewhere = in_observations(env.observation_space) or env.has_wrapper_attr(_METHOD)
    return _MaskInInfo(env) if elsewhere else env


def method_is_above_action_wrappers(env: gym.Env) -> bool:
    """Then `action_masks()` speaks of the agent's actions, and a mask in `info` may not."""
    offered = False
    for layer in layers(env):
        offered |= _METHOD in dir(layer)
        if isinstance(layer, gym.ActionWrapper):
            return offered and not in_observations(env.observation_space)
    return False


def mask_rows(mask: Any) -> list[Any]:
    """The arrays in a mask, which may lie in tuples as deep as its `MultiDiscrete` has axes."""
    sequences = tuple | list | np.ndarray
    nested = isinstance(mask, tuple | list) and mask and isinstance(mask[0], sequences)
    return [row for part in mask for row in mask_rows(part)] if nested else [mask]


def as_booleans(mask: Any, size: int, other_sizes: str = "") -> np.ndarray:
    array = np.asarray(mask)
    if array.size != size or array.dtype.kind not in "biuf":
        raise ValueError(f"the action mask needs {size} entries{other_sizes}: got {shown(mask)}")
    legal = array.astype(bool)
    # A mask of 0 and -inf, made for adding to logits, would read as its own opposite.
    if array.dtype.kind != "b" and legal.tolist() != array.tolist():
        raise ValueError(f"the action mask must hold 1 for legal and else 0: got {shown(mask)}")
    return legal if legal.ndim == 1 else legal.ravel()


def of_most_similar(
    obs: np.ndarray, visited: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The mask of the visited state whose observation is nearest, in standard deviations.

    This is for bootstrapping from a last state that came without one. Allowing every action there
    would take in values that are never learned, and allowing none would end the return.
    """
    rows, masks = zip(*reversed(visited), strict=True)  # The latest wins a tie.
    gaps = np.array(rows, np.float32).reshape(len(rows), -1) - obs.ravel()
    gaps = gaps[:, np.ptp(gaps, 0) > 0].astype(float)
    return masks[np.square(gaps / gaps.std(0)).sum(1).argmin()].copy()


class _MaskInInfo(gym.Wrapper):
    """Brings the mask into `info` from wherever the environment has it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._observed = in_observations(env.observation_space)
        self._has_method = env.has_wrapper_attr(_METHOD)
        self._method_wins = method_is_above_action_wrappers(env)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(**kwargs))
        return obs, self._with_mask(obs, self._usable(info))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = self._usable(info)
        if not (terminated or truncated):
            info = self._with_mask(obs, info)
        elif not terminated:
            with contextlib.suppress(Exception):  # The method may read past the end of its data.
                info = self._with_mask(obs, info)
        return obs, reward, terminated, truncated, info

    def _usable(self, info: Any) -> dict[str, Any]:
        return {**checked_info(info), MASK: None} if self._method_wins else checked_info(info)

    def _with_mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        if info.get(MASK) is not None:
            return info
        if self._observed:
            return {**info, MASK: obs.get(MASK) if isinstance(obs, Mapping) else None}
        if not self._has_method:
            return info
        offered = self.env.get_wrapper_attr(_METHOD)  # It may be a property.
        return {**info, MASK: offered() if callable(offered) else offered}
