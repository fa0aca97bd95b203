"""Hydra's grammar, files and errors, made to take what users really write."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from hydra import version
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from per_dqn.config import unknown_key
from per_dqn.errors import SettingsError, missing_extra

PATH_KEYS = "run_dir", "resume"
_PLUGIN_EXTRAS = {"joblib": "sweep", "optuna": "sweep", "submitit": "slurm"}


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
        if key.lstrip("+") not in PATH_KEYS or not equals:
            rest.append(line)
        elif not value:
            raise SettingsError(f"{key}= is empty; name a folder")
        elif value != "null":
            in_quotes = len(value) > 2 and value[0] == value[-1] and value[0] in "'\""
            paths[key.lstrip("+")] = value[1:-1] if in_quotes else value
    return rest, paths


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def set_up_hydra() -> None:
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
