"""From a user's overrides to those that Hydra needs, and from its config to settings.

Which preset, family and agent apply depends on the environment, and that on the config. So a first
pass yields the environment, and what it picks joins the overrides of the next.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hydra.core.override_parser.types import OverrideType
from omegaconf import DictConfig, OmegaConf, open_dict

from per_dqn.config import literals
from per_dqn.config.application import Application
from per_dqn.config.files import find_config
from per_dqn.config.overrides import PATH_KEYS, explained_hydra_errors, parse, quoted, split_paths
from per_dqn.config.settings import BUILT_IN_NETWORK, Pluggable, Settings
from per_dqn.config.validation import validate, validate_wrappers
from per_dqn.errors import SettingsError

_GROUPS = "env", "agent", "network", "replay"
_NO_PRESET = "no_preset"
# While its key is on, `GROUP/when/CASE.yaml` and `GROUP/when/OPTION-CASE.yaml` apply.
_CASES = {
    "noisy": "agent.noisy",
    "categorical": "agent.categorical",
    "clipped": "preprocess.clip_rewards",
    "hindsight": "hindsight",
    "apex": "under_apex",
}


class Traits(NamedTuple):
    name: str  # With its module, if it has one.
    family: str | None
    actions: str
    factory: str | None = None


class Probe(Protocol):
    def preset(self, name: str) -> str | None: ...
    def traits(
        self, name: str, kwargs: Mapping[str, Any], wrappers: Sequence[Pluggable]
    ) -> Traits: ...


@dataclass(frozen=True)
class Plan:
    """One job. Hydra composes `overrides`, and `fixed` holds what no override can say."""

    overrides: list[str]
    fixed: dict[str, Any]
    paths: dict[str, str]

    def read(self, config: DictConfig, hydra: Any) -> tuple[Settings, dict[str, str]]:
        """The settings, and the folders `run_dir` and `resume` if they are named."""
        config.env = self.fixed["env"]
        with explained_hydra_errors():
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
            paths = {} if hydra.run.dir == "." else {"run_dir": str(hydra.run.dir)}
        for key in "tuned_for", "under_apex":  # They steer the presets, and are no settings.
            values.pop(key, None)
        paths |= {key: str(path) for key in PATH_KEYS if (path := values.pop(key, None))}
        paths |= self.paths
        if "init_from" in paths:
            values["init_from"] = os.path.abspath(os.path.expanduser(paths.pop("init_from")))
        _settle_dueling(values, hydra.runtime.choices.get("family"))
        return validate(_with_fixed(values, self.fixed)), paths


class Composed(NamedTuple):
    plan: Plan
    settings: Settings
    paths: dict[str, str]
    subdir: str  # `hydra.sweep.subdir`


@dataclass(frozen=True)
class Composer:
    """`fixed` holds `env_kwargs` and `wrappers` that came from Python, and bypass the grammar."""

    probe: Probe
    app: Application = field(default_factory=Application)
    under_apex: bool = False
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def settings(self, overrides: Sequence[str]) -> Settings:
        return self.compose(overrides).settings

    def compose(self, overrides: Sequence[str], job_number: int = 0) -> Composed:
        @functools.cache
        def config_of(*lines: str) -> DictConfig:
            config = self.app.compose([*lines, *["++under_apex=true"] * self.under_apex])
            with open_dict(config.hydra):  # What a launcher would fill in.
                config.hydra.job.num, config.hydra.job.id = job_number, str(job_number)
                config.hydra.runtime.output_dir = os.getcwd()
            return config

        rest, paths = split_paths(overrides)
        given = _single_values(rest)
        lines, traits = self._picks(given, config_of)
        lines += self._cases(config_of(*lines))
        config = config_of(*lines)
        self._check(config, given, traits)
        fixed = {**self.fixed, "env": traits.name}
        if traits.factory:
            fixed["env_factory"] = traits.factory
        plan = Plan(lines, fixed, paths)
        with self.app.scope(config):
            settings, paths = plan.read(config, config.hydra)
            with explained_hydra_errors():
                return Composed(plan, settings, paths, str(config.hydra.sweep.subdir))

    def _picks(
        self, given: list[str], config_of: Callable[..., DictConfig]
    ) -> tuple[list[str], Traits]:
        if self.app.config_name != "train":
            config_of()  # Its own faults come first, or Hydra would blame an override.

        def draft(*env: str) -> DictConfig:
            """Each pass takes a while, so this is the last one wherever it can be."""
            try:
                return config_of(*given, *env)
            except SettingsError:  # Which keys an agent has depends on the agent, not chosen yet.
                return config_of(*(x for x in given if not re.match(r"\W*agent\.", x)), *env)

        typed = [str(each.value()) for each in parse(given) if each.key_or_group == "env"]
        name = typed[-1] if typed else _env_in(draft())
        preset = self.probe.preset(name) or _NO_PRESET
        chosen = name if typed else draft().hydra.runtime.choices.env
        env = [] if preset == chosen else [f"env={quoted(preset)}"]
        config = draft(*env)  # The preset may hold env_kwargs.
        choices = config.hydra.runtime.choices
        if choices.get("family") is not None:
            raise SettingsError("family follows from the environment, and can't be set")
        with self.app.scope(config), explained_hydra_errors():
            values = {
                key: _plain(config, key) for key in ("env_kwargs", "wrappers") if key in config
            }
        values = _with_fixed(values, self.fixed)
        traits = self.probe.traits(name, values["env_kwargs"], validate_wrappers(values))

        picks = [f"family={traits.family}"] if traits.family else []
        if choices.get("agent") == "auto" and traits.actions == "continuous":
            picks.append("agent=sac")
        if config.get("tuned_for") not in (None, traits.actions):
            env = [f"env={_NO_PRESET}"]
        return [*given, *picks, *env], traits

    def _cases(self, config: DictConfig) -> list[str]:
        with self.app.scope(config), explained_hydra_errors():
            cases = [case for case, key in _CASES.items() if OmegaConf.select(config, key)]
        lines, choices = [], config.hydra.runtime.choices
        for group in "family", "env", "replay":
            folders, option = self.app.folders, choices.get(group)
            found = [case for case in cases if _first_with(folders, f"{group}/when/{case}")]
            # A user's file replaces ours together with its cases.
            folders = folders[: _first_with(folders, f"{group}/{option}") or None]
            own = (f"{option}-{case}" for case in cases)
            found += [name for name in own if _first_with(folders, f"{group}/when/{name}")]
            if found and f"{group}/when" in choices:
                lines.append(f"{group}/when=[{','.join(map(quoted, found))}]")
        return lines

    def _check(self, config: DictConfig, given: list[str], traits: Traits) -> None:
        agent, discrete = config.get("agent"), traits.actions == "discrete"
        if isinstance(agent, DictConfig) and (agent.get("kind") == "dqn") != discrete:
            fitting = "dqn or rainbow" if discrete else "sac, td3 or ddpg"
            raise SettingsError(
                f"agent={agent.get('name')} can't serve the action space of {traits.name}, which "
                f"is {traits.actions}; use agent={fitting}"
            )
        for line in given:
            if line.startswith("atari.") and traits.family != "atari":
                raise SettingsError(f"{line} applies to Atari's screens only, not to {traits.name}")
        if config.get("under_apex") and not self.under_apex:
            raise SettingsError("under_apex can't be set; start scripts/apex.py with torchrun")


def _env_in(config: DictConfig) -> str:
    """A config names its environment by a key, or by a choice of preset."""
    follows_choice = OmegaConf.is_interpolation(config, "env")
    return str(config.hydra.runtime.choices.env if follows_choice else config.env)


def _first_with(folders: Sequence[Path], name: str) -> int:
    """The place of the first folder that has this config, counted from 1, or else 0."""
    return next((i for i, folder in enumerate(folders, 1) if find_config(folder, name)), 0)


def _settle_dueling(values: dict[str, Any], family: str | None) -> None:
    """No config can hold this default: it would reach actor-critics, or override a user's file."""
    network, agent = values.get("network"), values.get("agent")
    if isinstance(network, dict) and isinstance(agent, dict) and network.get("dueling", 0) is None:
        built_in = network.get("_target_") == BUILT_IN_NETWORK
        network["dueling"] = built_in and agent.get("kind") == "dqn" and family in (None, "tabular")


def _with_fixed(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    kwargs = values.get("env_kwargs")
    if not isinstance(kwargs, dict):
        raise SettingsError("env_kwargs takes names: +env_kwargs.NAME=VALUE")
    kwargs = literals.encode("env_kwargs", kwargs, True) | fixed.get("env_kwargs", {})
    return {**values, **fixed, "env_kwargs": kwargs}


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
