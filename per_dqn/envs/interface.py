"""What is said when an environment breaks Gymnasium's interface."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs.spaces import Mismatch, shown
from per_dqn.errors import EnvError

OLD_GYM = (
    "the environment has the old Gym interface. Make it a gymnasium.Env whose "
    "reset(self, *, seed=None, options=None) returns (obs, info), and whose step returns "
    "(obs, reward, terminated, truncated, info)"
)


def is_reset_result(result: Any) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)


def explain_reset(env: gym.Env, error: Exception) -> None:
    """Raise our own error if the interface is to blame. Return if the environment's code is."""
    if any(f"unexpected keyword argument '{name}'" in str(error) for name in ("seed", "options")):
        raise EnvError(OLD_GYM) from None
    old = False
    with contextlib.suppress(Exception):  # A wrapper may have tripped over what `reset` gave.
        old = not is_reset_result(env.unwrapped.reset(seed=0))
    if old:
        raise EnvError(OLD_GYM) from None
    _explain_mismatch(error)


def explain_step(error: Exception) -> None:
    _explain_mismatch(error)
    if "(expected 5, got 4)" in str(error):
        raise EnvError(OLD_GYM) from None


def one_number(name: str, value: Any) -> float:
    """A scalar of any library, or an array that holds one."""
    if isinstance(value, int | np.number | np.bool_):
        return float(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else np.asarray(value).item())
    raise EnvError(f"the environment's {name} must be one number: got {shown(value)}")


def _explain_mismatch(error: Exception) -> None:
    if isinstance(error, Mismatch):
        raise EnvError(str(error)) from None
