"""From an id to a ready environment."""

import difflib
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from per_dqn.config import Settings
from per_dqn.envs import arcade
from per_dqn.errors import SettingsError, import_extra, missing_extra

_EXTRAS = {"ale_py": "atari", "minatar": "minatar"}


def find_spec(env: str) -> EnvSpec:
    """Look up `Id`, `Id-vN` or `module:Id`. Without a version, the newest is meant."""
    module, _, name = env.rpartition(":")
    if module:
        _import_for(env, module)
    try:
        namespace, short_name, version = parse_env_id(name)
    except gym.error.Error:
        raise SettingsError(f"env={env} is no Gymnasium id, such as CartPole-v1") from None
    if name not in gym.registry:
        arcade.register(name, namespace)
    newest = get_env_id(namespace, short_name, find_highest_version(namespace, short_name))
    if name in gym.registry:
        return gym.registry[name]
    if newest in gym.registry:
        if version is None:
            return gym.registry[newest]
        raise SettingsError(f"env={env} is retired or unknown; use env={newest}")
    by_lower_case = {known.lower(): known for known in gym.registry}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f"did you mean {by_lower_case[close[0]]}?" if close else "for your own, use module:Id"
    raise SettingsError(f"env={env} is unknown; {hint}")


def make_plain(spec: EnvSpec, kwargs: Mapping[str, Any]) -> gym.Env:
    """The environment as registered. Exceptions from its own code pass through."""
    entry_point = str(spec.entry_point)
    if "gymnasium.envs.box2d" in entry_point:
        with warnings.catch_warnings(action="ignore"):  # Its SWIG bindings warn on import.
            import_extra("Box2D", "box2d", f"env={spec.id}")
    limit = kwargs.get("max_episode_steps")
    if limit is not None:
        if not isinstance(limit, int | float) or limit % 1 or not (limit >= 1 or limit == -1):
            raise SettingsError(f"env_kwargs.max_episode_steps={limit}: must be a count, or -1")
        kwargs = {**kwargs, "max_episode_steps": int(limit)}
    try:
        return gym.make(spec, **{"disable_env_checker": True, **kwargs})
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if not entry_point.startswith(("gymnasium.", "<function _raise")):
            raise
        if "pygame" in str(error):
            raise missing_extra("video", f"env={spec.id}") from error
        raise SettingsError(f"env={spec.id} can't be made: {error}") from error
    except TypeError as error:
        reason = str(error).split(" was raised from")[0]
        if "unexpected keyword argument" not in reason or not any(key in reason for key in kwargs):
            raise
        raise SettingsError(f"env_kwargs do not fit {spec.id}: {reason}") from error


def make_env(settings: Settings, render: bool = False) -> gym.Env:
    """The environment as the agent sees it."""
    spec = find_spec(settings.env)
    kwargs: dict[str, Any] = dict(settings.env_kwargs)
    if render:
        kwargs["render_mode"] = "rgb_array"
    family = arcade.family(spec, kwargs)
    if family == "atari":
        env = make_plain(spec, {**arcade.atari_kwargs(settings.atari), **kwargs})
        env = arcade.wrap_atari(env, settings.atari)
    else:
        env = make_plain(spec, kwargs)
    if family == "minatar":
        env = arcade.FreshMinAtar(env)
    if settings.preprocess.frame_stack > 1:
        env = gym.wrappers.FrameStackObservation(env, settings.preprocess.frame_stack)
    return env


def _import_for(env: str, module: str) -> None:
    if module in _EXTRAS:
        import_extra(module, _EXTRAS[module], f"env={env}")
    if not all(part.isidentifier() for part in module.split(".")):
        raise SettingsError(f"env={env}: {module} is no module name")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise SettingsError(
            f"env={env}: there is no module {module}; put it in this folder or on PYTHONPATH"
        ) from None
