"""From Hydra overrides to a validated request.

The config is composed twice. The first pass yields the environment, whose id and spaces then pick
the preset, the family and the agent for the second.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import spaces
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.types import OverrideType
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from per_dqn.config import Settings, flatten, validate
from per_dqn.envs import arcade
from per_dqn.envs.make import find_spec, make_plain
from per_dqn.envs.spaces import actions_for, is_image, observations_for
from per_dqn.errors import SettingsError
from per_dqn.overrides import (
    PATH_KEYS,
    explained_hydra_errors,
    parse,
    quoted,
    set_up_hydra,
    split_paths,
)
from per_dqn.request import Request, fresh, resumed

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the configs inside the package, and a clone beside it.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
_GROUPS = "env", "agent", "network", "replay"


@dataclass(frozen=True)
class Composer:
    config_name: str = "train"
    config_dir: str | None = None
    under_apex: bool = False

    def request(
        self,
        overrides: Sequence[str],
        new_run: Callable[[Settings, str | None], Request] = fresh,
    ) -> Request:
        overrides, paths = split_paths(overrides)
        if "resume" not in paths:
            settings, in_config = self._compose(overrides)
            paths = in_config | paths
            if "resume" not in paths:
                return new_run(settings, paths.get("run_dir"))
        if "run_dir" in paths and Path(paths["run_dir"]) != Path(paths["resume"]):
            raise SettingsError("run_dir can't apply to a resumed run, which stays in its folder")
        changes = {override.key_or_group: override.value() for override in parse(overrides)}
        return resumed(paths["resume"], flatten(changes))

    def settings(self, overrides: Sequence[str]) -> Settings:
        return self._compose(overrides)[0]

    def config(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """One pass of Hydra, its own section included."""
        loader = ConfigLoaderImpl(self.search_path())
        with explained_hydra_errors():
            config = loader.load_configuration(self.config_name, list(overrides), mode, False)
        if "env" not in config.hydra.runtime.choices:
            raise SettingsError(
                f"the config {self.config_name} does not build on the defaults; "
                "begin it with the line: defaults: [train, _self_]"
            )
        return config

    def search_path(self) -> ConfigSearchPath:
        set_up_hydra()
        search_path = create_config_search_path(f"utf8://{CONFIG_DIR}")
        if self.config_dir is not None:
            if not Path(self.config_dir).is_dir():
                raise SettingsError(f"--config-dir {self.config_dir} is not a folder")
            # Searched first, so that a user's preset takes the place of ours.
            search_path.prepend("command-line", f"utf8://{Path(self.config_dir).resolve()}")
        return search_path

    def _compose(self, overrides: Sequence[str]) -> tuple[Settings, dict[str, str]]:
        given = _single_values(overrides)
        env = self._inspect(given)
        picks = [f"family={env.family}"] if env.family else []
        picks += ["agent=sac"] if env.agent_is_open and env.actions == "continuous" else []
        config = self.config([*given, *picks, f"env={quoted(env.id)}"])
        if config.get("tuned_for") not in (None, env.actions):
            config = self.config([*given, *picks, "env=no_preset"])
        agent = config.get("agent")
        if isinstance(agent, DictConfig) and (agent.get("kind") == "dqn") != (
            env.actions == "discrete"
        ):
            fitting = "dqn or rainbow" if env.actions == "discrete" else "sac, td3 or ddpg"
            raise SettingsError(
                f"agent={agent.get('name')} can't serve the action space of {env.id}, "
                f"which is {env.actions}; use agent={fitting}"
            )
        for line in given:
            if line.startswith("atari.") and env.family != "atari":
                raise SettingsError(f"{line} applies to Atari's screens only, not to {env.id}")

        if config.get("under_apex"):
            raise SettingsError("under_apex can't be set; start scripts/apex.py with torchrun")

        config.env = env.name
        OmegaConf.update(config, "under_apex", self.under_apex, force_add=True)
        with explained_hydra_errors():
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
        for key in "tuned_for", "under_apex":  # They steer the presets, and are no settings.
            values.pop(key, None)
        paths = {key: str(path) for key in PATH_KEYS if (path := values.pop(key, None))}
        if config.hydra.run.dir != ".":
            paths.setdefault("run_dir", config.hydra.run.dir)
        return validate(values), paths

    def _inspect(self, given: list[str]) -> "_Environment":
        if self.config_name != "train":
            self.config([])  # Its own faults come first, or Hydra would blame an override.
        # Which keys an agent has depends on the agent, and that is not chosen yet.
        lines = [line for line in given if not re.match(r"\W*agent\.", line)]
        config = self.config(lines)
        choices = config.hydra.runtime.choices
        if choices.get("family") is not None:
            raise SettingsError("family follows from the environment, and can't be set")
        typed = any(line.startswith("env=") for line in given)
        with explained_hydra_errors():
            from_group = typed or OmegaConf.is_interpolation(config, "env")
            name = str(choices.env if from_group else config.env)
            spec = find_spec(name)
            if spec.id != choices.env:  # Its preset, found only now, may hold env_kwargs.
                config = self.config([*lines, f"env={quoted(spec.id)}"])
            kwargs = _plain(config, "env_kwargs")
        if not isinstance(kwargs, dict):
            raise SettingsError("env_kwargs takes names: +env_kwargs.NAME=VALUE")
        family = arcade.family(spec, kwargs)
        with make_plain(spec, kwargs) as probe:
            observations_for(probe.observation_space)
            actions = actions_for(probe.action_space).kind
            family = family or _family_of(probe.observation_space, actions)
        module = name.rpartition(":")[0]
        name = f"{module}:{spec.id}" if module else spec.id
        return _Environment(name, spec.id, family, actions, choices.get("agent") == "auto")


class _Environment(NamedTuple):
    name: str  # With its module, if it has one.
    id: str
    family: str | None
    actions: str
    agent_is_open: bool


def _family_of(observations: spaces.Space, actions: str) -> str | None:
    if is_image(observations):
        return "pixels"
    if isinstance(observations, spaces.Discrete) and actions == "discrete":
        return "tabular"
    return None


def _single_values(overrides: Sequence[str]) -> list[str]:
    parsed = parse(overrides)
    for override in parsed:
        if override.is_sweep_override():
            raise SettingsError(
                f"{override.input_line} lists several values: add -m to sweep over them, "
                "or write a decimal point, or [a,b] for a list"
            )
        if override.key_or_group in _GROUPS and not (
            override.type == OverrideType.CHANGE and isinstance(override.value(), str)
        ):
            raise SettingsError(f"{override.input_line}: write {override.key_or_group}=NAME")
    return [str(override.input_line) for override in parsed]


def _plain(config: DictConfig, key: str) -> Any:
    value = config[key]
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
