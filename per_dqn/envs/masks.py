"""The three places where environments say which actions are legal."""

from typing import Any

import gymnasium as gym

MASK = "action_mask"
PLACES = 'info["action_mask"], action_mask in a Dict observation, or an action_masks() method'


def in_observations(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Dict) and MASK in space.spaces


def offers_mask(env: gym.Env) -> bool:
    """Apart from `info`, which only a reset can show."""
    return in_observations(env.observation_space) or env.has_wrapper_attr("action_masks")


class MaskInInfo(gym.Wrapper):
    """Brings the mask into `info` from wherever the environment has it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._observed = in_observations(env.observation_space)
        has_method = env.has_wrapper_attr("action_masks")
        self._method = env.get_wrapper_attr("action_masks") if has_method else None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self._with_mask(obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (
            obs,
            reward,
            terminated,
            truncated,
            info if terminated else self._with_mask(obs, info),
        )

    def _with_mask(self, obs: Any, info: Any) -> Any:
        if not isinstance(info, dict) or info.get(MASK) is not None:
            return info
        if self._observed:
            return {**info, MASK: obs.get(MASK)}
        return {**info, MASK: self._method()} if self._method else info
