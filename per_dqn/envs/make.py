"""From the settings to a ready environment."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from per_dqn.config import Settings, literals, targets
from per_dqn.config.given import NOTHING, Given, is_importable
from per_dqn.config.settings import Pluggable
from per_dqn.envs import arcade
from per_dqn.envs.interface import OLD_GYM
from per_dqn.envs.masks import MaskInInfo
from per_dqn.envs.observations import observations_for
from per_dqn.envs.registry import find_spec
from per_dqn.envs.spaces import in_own_form
from per_dqn.errors import SettingsError, import_extra, missing_extra

Origin = EnvSpec | Callable[..., gym.Env]
Wrapper = Callable[[gym.Env], gym.Env]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Makes the environment as the agent sees it, here or in a worker."""

    settings: Settings
    origin: Origin
    wrappers: Sequence[Wrapper]

    @classmethod
    def of(cls, settings: Settings, given: Given = NOTHING) -> "Recipe":
        origin = given.env or _stored_factory(settings) or find_spec(settings.env)
        return cls(settings, origin, find_wrappers(settings.wrappers, given))

    @property
    def family(self) -> str | None:
        return family_of(self.origin, self.settings.env_kwargs)

    def make(self, render: bool = False) -> gym.Env:
        return self.stacked(self.make_unstacked(render))

    def make_unstacked(self, render: bool = False) -> gym.Env:
        """The form in which demonstrations are recorded."""
        settings, family = self.settings, self.family
        kwargs = arcade.atari_kwargs(settings.atari) if family == "atari" else {}
        kwargs |= settings.env_kwargs
        if render and isinstance(self.origin, EnvSpec | type):
            kwargs["render_mode"] = "rgb_array"
        env = make_plain(self.origin, kwargs)
        if family == "atari":
            env = arcade.wrap_atari(env, settings.atari)
        if family == "minatar":
            env = arcade.FreshMinAtar(env)
        env = wrapped(env, self.wrappers)
        return MaskInInfo(env) if settings.action_mask else env

    def stacked(self, env: gym.Env) -> gym.Env:
        frames = self.settings.preprocess.frame_stack
        if frames == 1:
            return env
        # Stacking would hide a frame that contradicts its space.
        env = env if self.family == "atari" else _Copied(env, checked=True)
        return gym.wrappers.FrameStackObservation(env, frames)


def make_env(settings: Settings) -> gym.Env:
    return Recipe.of(settings).make()


def family_of(origin: Origin, kwargs: Mapping[str, Any]) -> str | None:
    return arcade.family(origin, kwargs) if isinstance(origin, EnvSpec) else None


def make_plain(origin: Origin, stored_kwargs: Mapping[str, Any]) -> gym.Env:
    """The environment before any wrapper of ours. Exceptions from its own code pass through."""
    kwargs = literals.decode(dict(stored_kwargs))
    if isinstance(origin, EnvSpec):
        return _make_registered(origin, kwargs)
    return _an_env(origin(**kwargs), "env")


def find_wrappers(entries: Sequence[Pluggable], given: Given) -> list[Wrapper]:
    found = []
    for index, entry in enumerate(entries):
        if given.wrappers is not None and callable(given.wrappers[index]):
            found.append(given.wrappers[index])
        elif is_importable(entry.target):
            options = {key: _located(value) for key, value in (entry.model_extra or {}).items()}
            entry = entry.model_copy(update=options)
            found.append(targets.constructor("wrappers", entry, gym.Wrapper, or_function=True))
        else:
            raise _ask_again("wrappers=[...]", entry.target)
    return found


def wrapped(env: gym.Env, wrappers: Sequence[Wrapper]) -> gym.Env:
    env = _Copied(env) if wrappers else env
    for index, wrapper in enumerate(wrappers):
        env = _an_env(wrapper(env), f"wrappers[{index}]")
    return env


class _Copied(gym.ObservationWrapper):
    """Wrappers that remember observations keep references, and an environment may refill them."""

    def __init__(self, env: gym.Env, checked: bool = False) -> None:
        super().__init__(env)
        self._form = observations_for(env.observation_space) if checked else None

    def observation(self, observation: Any) -> Any:
        if not self._form:
            return copy.deepcopy(observation)
        self._form.encode(observation)
        return in_own_form(self.observation_space, observation)


def _located(option: Any) -> Any:
    """`{_target_: NAME}` among a wrapper's options stands for that function."""
    if isinstance(option, dict) and option.keys() == {"_target_"}:
        return targets.locate("wrappers._target_", option["_target_"], gym.Space, or_function=True)
    return option


def _stored_factory(settings: Settings) -> Origin | None:
    name = settings.env_factory
    if name is None:
        return None
    if is_importable(name):
        factory = targets.locate("env", name, gym.Env, or_function=True)
        # A stored config must not choose both a function and what it is called with.
        if isinstance(factory, type) or not settings.env_kwargs:
            return factory
    raise _ask_again("env=...", name)


def _ask_again(argument: str, name: str) -> SettingsError:
    return SettingsError(
        f"this run was made with the callable {name}, which it can't store; pass that again, "
        f"from Python: per_dqn.train(resume=FOLDER, {argument})"
    )


def _an_env(made: Any, maker: str) -> gym.Env:
    if isinstance(made, gym.Env):
        return made
    if hasattr(made, "step") and not isinstance(made, gym.vector.VectorEnv):
        raise SettingsError(f"{maker} gave a {type(made).__name__}: {OLD_GYM}")
    raise SettingsError(f"{maker} must give one gymnasium.Env, but gave a {type(made).__name__}")


def _make_registered(spec: EnvSpec, kwargs: Mapping[str, Any]) -> gym.Env:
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
        if "must inherit from the gymnasium.Env" in str(error) or "Gym is incompat" in str(error):
            raise SettingsError(f"env={spec.id}: {OLD_GYM}") from None
        reason = str(error).split(" was raised from")[0]
        if "unexpected keyword argument" not in reason or not any(key in reason for key in kwargs):
            raise
        raise SettingsError(f"env_kwargs do not fit {spec.id}: {reason}") from error
