"""What the caller hands over, checked, and in the agent's terms. Nothing here has state."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from per_dqn.config import Settings
from per_dqn.envs import interface, masks
from per_dqn.envs.actions import Actions, ContinuousActions, actions_for
from per_dqn.envs.episodes import LARGEST_REWARD
from per_dqn.envs.observations import check_finite
from per_dqn.envs.spaces import Mismatch, Row, in_own_form
from per_dqn.envs.task import Task
from per_dqn.errors import EnvError, NonFiniteError
from per_dqn.inference.table import as_numbers
from per_dqn.training.success import SUCCESS, number_in


class Reading:
    def __init__(self, settings: Settings, task: Task, system: gym.Env) -> None:
        self._settings, self._task, self._system = settings, task, system
        self._space, self._stack = system.observation_space, settings.preprocess.frame_stack
        self._mask_is_observed = masks.in_observations(self._space)

    def observation(self, obs: Any, earlier: Sequence[Any]) -> tuple[np.ndarray, Sequence[Any]]:
        """The row to store, and the frames that it is made of. `earlier` were the last row's."""
        if isinstance(self._space, Row):
            try:
                obs = as_numbers(self._space, obs)
            except ValueError as error:
                raise EnvError(error) from None
        try:
            stack, frames = obs, earlier
            if self._stack > 1:
                frame = in_own_form(self._space, obs)
                frames = [*earlier[1:], frame] if earlier else [frame] * self._stack
                empty: Any = create_empty_array(self._space, self._stack)
                stack = concatenate(self._space, frames, empty)
            row = self._task.observations.encode(stack)
            if row.dtype.kind == "f":
                check_finite(row)
        except (Mismatch, NonFiniteError) as error:
            raise interface.unusable(self._system, obs, error) from None
        return row, frames

    def mask(self, obs: Any, given: Any, terminated: bool = False) -> np.ndarray | None:
        if not self._task.masked:
            if given is not None and self._settings.action_mask is not True:
                raise EnvError("a mask was given; to obey masks, begin a run with action_mask=True")
            return None
        if given is None and not terminated:
            if not self._mask_is_observed:
                raise EnvError("this run obeys masks, so give mask= with each observation")
            given = obs[masks.MASK]
        return self._task.legal({masks.MASK: given}, terminated)

    def reward(self, reward: Any) -> float:
        reward = reward if type(reward) is float else interface.one_number("reward", reward)
        if not -LARGEST_REWARD < reward < LARGEST_REWARD:
            raise NonFiniteError(f"the reward is non-finite or huge ({reward})")
        return reward

    def flag(self, name: str, value: Any) -> bool:
        if type(value) is bool or value is None:
            return bool(value)
        if np.isnan(number := interface.one_number(name, value)):
            raise NonFiniteError(f"{name} is NaN, where it must be true or false")
        return bool(number)

    def action(self, action: Any, mask: np.ndarray | None) -> Any:
        if (taken := _encoded(self._task.actions, action)) is None:
            raise EnvError(f"action={action!r} is not in {self._system.action_space}")
        if mask is not None and not mask[taken].all():
            raise EnvError(f"action={action!r} is illegal by the mask that act was given")
        return taken

    def is_unlogged(self, action: Any) -> bool:
        """Whether the system has this action, but a policy from a log has no way to express it."""
        task = self._task
        if action is None or not task.of_table or _encoded(task.actions, action) is not None:
            return False
        return _encoded(actions_for(self._system.action_space), action) is not None

    def numbers(self, info: Mapping[str, Any], over: bool) -> dict[str, float]:
        """Those that the curves, or the user's fields, will read."""
        keys = [*self._settings.log.info, SUCCESS, "success"] if over else []
        if self._settings.replay.fields:
            keys += [key for key in info if isinstance(key, str)]
        return {key: found for key in keys if (found := number_in(info, key)) is not None}


def _encoded(actions: Actions, action: Any) -> Any:
    """None for one that is not among them."""
    try:
        if isinstance(actions, ContinuousActions):
            return actions.encode_rows(np.reshape(action, (1, -1)))[0]
        return actions.encode(action)
    except (ValueError, TypeError):
        return None
