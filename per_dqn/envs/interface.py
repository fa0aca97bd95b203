"""Gymnasium's interface: what is said when an environment breaks it, and copies of its answers."""

import contextlib
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs.spaces import Mismatch, shown
from per_dqn.errors import EnvError, SettingsError

OLD_GYM = (
    "the environment has the old Gym interface. Make it a gymnasium.Env whose "
    "reset(self, *, seed=None, options=None) returns (obs, info), and whose step returns "
    "(obs, reward, terminated, truncated, info)"
)
_VECTOR = "is a vector of environments; give a single one, and set num_envs for more"
# Other libraries' interfaces, each by a method that it requires.
_OTHER_INTERFACES = {
    "agent_iter": "is a PettingZoo environment, with several agents; wrap it in a gymnasium.Env "
    "that acts for one of them, or for all at once",
    "step_async": _VECTOR,
    "observation_spec": "has the dm_env interface; convert it with Shimmy",
}


def layers(env: gym.Env) -> Iterator[Any]:
    """Each wrapper from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def not_an_env(made: Any, maker: str) -> SettingsError:
    """Names what `maker` gave in place of a `gymnasium.Env`: an instance, or a class."""
    kind = made if isinstance(made, type) else type(made)
    causes = [cause for method, cause in _OTHER_INTERFACES.items() if hasattr(kind, method)]
    if any(base.__module__.startswith("pettingzoo") for base in kind.__mro__):
        causes.append(_OTHER_INTERFACES["agent_iter"])
    if issubclass(kind, gym.vector.VectorEnv):
        causes.append(_VECTOR)
    if causes:
        return SettingsError(f"{maker} gave a {kind.__name__}, which {causes[0]}")
    if hasattr(made, "step"):
        return SettingsError(f"{maker} gave a {kind.__name__}: {OLD_GYM}")
    return SettingsError(f"{maker} must give one gymnasium.Env, but gave a {kind.__name__}")


def checked_new(
    env: gym.Env, others: Iterable[gym.Env], advice: str = "num_envs needs a new one each time"
) -> gym.Env:
    if any(env.unwrapped is other.unwrapped for other in others):
        raise EnvError(
            f"env gave the same instance twice, and one would corrupt the other. {advice}"
        )
    return env


def checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(OLD_GYM)
    return result[0], result[1]


def explain_reset(env: gym.Env, error: Exception) -> None:
    """Raise our own error if the interface is to blame. Return if the environment's code is."""
    _explain_mismatch(error)
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0, options=None)
    except TypeError:
        if isinstance(error, TypeError):
            raise EnvError(OLD_GYM) from None


def explain_step(error: Exception) -> None:
    _explain_mismatch(error)
    if "(expected 5, got 4)" in str(error):  # Python's own words, from whichever wrapper unpacks.
        raise EnvError(OLD_GYM) from None


def one_number(name: str, value: Any) -> float:
    """A scalar of any library, or an array that holds one."""
    if isinstance(value, int | np.number | np.bool_):
        return float(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else np.asarray(value).item())
    raise EnvError(f"the environment's {name} must be one number: got {shown(value)}")


def snapshot(value: Any, depth: int = 8) -> Any:
    """A copy of the data in `value`. Not a deep copy, since an info may hold the simulator."""
    if not depth or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray | set | deque | bytearray):
        return value.copy()
    if isinstance(value, dict):
        return {key: snapshot(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [snapshot(item, depth - 1) for item in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    if hasattr(value, "detach"):  # A tensor.
        return value.detach().clone()
    if dataclasses.is_dataclass(value) and not isinstance(value, gym.Env | type):
        value = copy.copy(value)
        getattr(value, "__dict__", {}).update(snapshot(getattr(value, "__dict__", {}), depth - 1))
    return value


def _explain_mismatch(error: Exception) -> None:
    if isinstance(error, Mismatch):
        raise EnvError(str(error)) from None
