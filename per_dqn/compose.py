"""From Hydra overrides to a validated request.

The config is composed twice. The first pass yields the environment, whose id and spaces then pick
the preset, the family and the agent for the second.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from per_dqn.config import Settings, flatten, unknown_key, validate
from per_dqn.envs import arcade
from per_dqn.envs.make import find_spec, make_plain
from per_dqn.envs.spaces import actions_for, is_image, observations_for
from per_dqn.errors import SettingsError, missing_extra
from per_dqn.request import Request, fresh, resumed

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the configs inside the package, and a clone beside it.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
_PATH_KEYS = "run_dir", "resume"
_PLUGIN_EXTRAS = {"joblib": "sweep", "optuna": "sweep", "submitit": "slurm"}


@dataclass(frozen=True)
class Composer:
    config_name: str = "train"
    config_dir: str | None = None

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
            return loader.load_configuration(self.config_name, list(overrides), mode, False)

    def search_path(self) -> ConfigSearchPath:
        _set_up_hydra()
        search_path = create_config_search_path(f"utf8://{CONFIG_DIR}")
        if self.config_dir is not None:
            if not Path(self.config_dir).is_dir():
                raise SettingsError(f"--config-dir {self.config_dir} is not a folder")
            # Searched first, so that a user's preset takes the place of ours.
            search_path.prepend("command-line", f"utf8://{Path(self.config_dir).resolve()}")
        return search_path

    def _compose(self, overrides: Sequence[str]) -> tuple[Settings, dict[str, str]]:
        parsed = parse(overrides)
        for override in parsed:
            if override.is_sweep_override():
                raise SettingsError(
                    f"{override.input_line} lists several values: add -m to sweep over them, "
                    "or write a decimal point, or [a,b] for a list"
                )
        given = [str(override.input_line) for override in parsed]
        # Which keys an agent has depends on the agent, and that is not chosen yet.
        before_agent = [line for line in given if not re.match(r"\W*agent\.", line)]
        first = self.config(before_agent)
        choices = first.hydra.runtime.choices
        with explained_hydra_errors():
            env = str(choices.env if OmegaConf.is_interpolation(first, "env") else first.env)
            spec = find_spec(env)
            if spec.id != choices.env:  # Its preset, found only now, may hold env_kwargs.
                first = self.config([*before_agent, f"env={quoted(spec.id)}"])
            kwargs = _plain(first, "env_kwargs")
        if not isinstance(kwargs, dict):
            raise SettingsError("env_kwargs takes names: +env_kwargs.NAME=VALUE")
        family = arcade.family(spec, kwargs)
        with make_plain(spec, kwargs) as probe:
            observations_for(probe.observation_space)
            kind = actions_for(probe.action_space).kind
            family = family or ("pixels" if is_image(probe.observation_space) else None)

        picks = [f"family={family}"] if family and choices.family is None else []
        if choices.agent == "auto" and kind == "continuous":
            picks.append("agent=sac")
        config = self.config([*given, *picks, f"env={quoted(spec.id)}"])
        if config.tuned_for not in (None, kind):
            config = self.config([*given, *picks, "env=no_preset"])
        if (config.agent.get("kind") == "dqn") != (kind == "discrete"):
            fitting = "dqn or rainbow" if kind == "discrete" else "sac, td3 or ddpg"
            raise SettingsError(
                f"agent={config.agent.get('name')} can't serve the action space of {spec.id}, "
                f"which is {kind}; use agent={fitting}"
            )

        module = env.rpartition(":")[0]
        config.env = f"{module}:{spec.id}" if module else spec.id
        with explained_hydra_errors():
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
        values.pop("tuned_for", None)
        paths = {key: str(path) for key in _PATH_KEYS if (path := values.pop(key, None))}
        if config.hydra.run.dir != ".":
            paths.setdefault("run_dir", config.hydra.run.dir)
        return validate(values), paths


def parse(overrides: Sequence[str]) -> list[Override]:
    """Hydra's grammar, but text that it would need quotes for is taken as it stands."""
    parser, parsed = OverridesParser.create(), []
    for line in overrides:
        key, equals, value = line.partition("=")
        try:
            parsed += parser.parse_overrides([line])
        except OverrideParseException:
            if not equals or not re.fullmatch(r"[+~]*[\w./@]+", key, re.ASCII) or value.isascii():
                raise SettingsError(
                    f"can't read {line!r}: write KEY=VALUE, with unusual text in quotes"
                ) from None
            parsed += parser.parse_overrides([f"{key}={quoted(value)}"])
    return parsed


def split_paths(overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take out `run_dir` and `resume`. They are literal text, whatever Hydra would make of them."""
    rest, paths = [], {}
    for line in overrides:
        key, equals, value = line.partition("=")
        if key.lstrip("+") not in _PATH_KEYS or not equals:
            rest.append(line)
        elif not value:
            raise SettingsError(f"{key}= is empty; name a folder")
        elif value != "null":
            in_quotes = len(value) > 2 and value[0] == value[-1] and value[0] in "'\""
            paths[key.lstrip("+")] = value[1:-1] if in_quotes else value
    return rest, paths


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _set_up_hydra() -> None:
    SourcesRegistry.instance().register(_FileSource)
    if version.getbase() is None or not version.base_at_least("1.3"):
        version.setbase("1.3")
    if not OmegaConf.has_resolver("now"):
        setup_globals()
    OmegaConf.register_new_resolver("if", lambda test, yes, no: yes if test else no, replace=True)


@contextlib.contextmanager
def explained_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        for plugin, extra in _PLUGIN_EXTRAS.items():
            if option.startswith(plugin):
                raise missing_extra(extra, f"{group}={option}") from None
        if not error.options:
            raise SettingsError(str(error).splitlines()[0] + " Check --config-dir.") from None
        options = ", ".join(name for name in error.options if not name.startswith("_"))
        raise SettingsError(f"{group}={option} is unknown; choose from {options}") from None
    except (HydraException, OmegaConfBaseException) as error:
        key = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        message = unknown_key(key[1]) if key else " ".join(str(error).split("\n")[:2]) + cause
        raise SettingsError(message) from None


def _plain(config: DictConfig, key: str) -> Any:
    value = config[key]
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)


class _FileSource(FileConfigSource):
    """Hydra misses the `# @package` line behind a byte-order mark, and misplaces the settings."""

    @staticmethod
    def scheme() -> str:
        return "utf8"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        try:
            text = path.read_text(encoding="utf-8-sig")
            config = OmegaConf.create(text)
        except UnicodeError:
            raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except (yaml.YAMLError, AssertionError) as error:
            raise SettingsError(
                f"{path} is not valid YAML: {' '.join(str(error).split())}"
            ) from None
        return ConfigResult(
            self.provider, f"utf8://{self.path}", config, self._get_header_dict(text)
        )
