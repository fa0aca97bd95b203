"""The three places where environments say which actions are legal."""

from typing import Any

import gymnasium as gym

MASK = "action_mask"
PLACES = 'info["action_mask"], action_mask in a Dict observation, or an action_masks() method'


def in_observations(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Dict) and MASK in space.spaces


def with_mask_in_info(env: gym.Env) -> gym.Env:
    elsewhere = in_observations(env.observation_space) or env.has_wrapper_attr("action_masks")
    return _MaskInInfo(env) if elsewhere else env


class _MaskInInfo(gym.Wrapper):
    """Brings the mask into `info` from wherever the environment has it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._observed = in_observations(env.observation_space)
        self._has_method = env.has_wrapper_attr("action_masks")

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self._with_mask(obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated else self._with_mask(obs, info)
        return obs, reward, terminated, truncated, info

    def _with_mask(self, obs: Any, info: Any) -> Any:
        if not isinstance(info, dict) or info.get(MASK) is not None:
            return info
        if self._observed:
            return {**info, MASK: obs.get(MASK)}
        if not self._has_method:
            return info
        offered = self.env.get_wrapper_attr("action_masks")  # It may be a property.
        return {**info, MASK: offered() if callable(offered) else offered}
