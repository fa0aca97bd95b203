"""From what a user types to a registered environment."""

import difflib
import importlib

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from per_dqn.envs import arcade
from per_dqn.errors import SettingsError, import_extra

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
