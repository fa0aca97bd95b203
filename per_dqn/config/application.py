"""Hydra, set up for our configs. The user's code, which may use Hydra too, sees none of that."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core import utils
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf, errors, open_dict
from omegaconf.basecontainer import BaseContainer

from per_dqn.config.files import CONFIG_DIR, FileSource
from per_dqn.config.validation import unknown_key
from per_dqn.errors import SettingsError, missing_extra
from per_dqn.secrets import REFERENCE

_SINGLETONS = GlobalHydra, HydraConfig, utils.JobRuntime, hydra.version.VersionBase
_PLUGIN_EXTRAS = {"joblib": "sweep", "optuna": "sweep", "submitit": "slurm"}
_one_at_a_time = threading.RLock()  # Hydra's state belongs to the whole process.
_sources: list[str] = []
_callers: list[tuple] = []


class Location(NamedTuple):
    """The config to start from, and the folders to search before ours."""

    name: str = "train"
    sources: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, *folders: Any) -> "Location":
        named = [str(folder) for folder in folders if folder is not None]
        for folder in named:
            if "://" not in folder and not Path(folder).is_dir():
                raise SettingsError(f"{folder} is not a folder, and so holds no configs")
        return cls(name, tuple(f if "://" in f else f"utf8://{Path(f).resolve()}" for f in named))


def hydra_compose(location: Location, lines: Sequence[str], job: int = 0, cwd: str = ".") -> Any:
    with our_hydra(location), explained_errors():
        # Plain `initialize` would read the source of the whole call stack.
        hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3")
        config = hydra.compose(location.name, list(lines), return_hydra_config=True)
    if "env" not in config.hydra.runtime.choices:
        raise SettingsError(f"begin {location.name} with the line: defaults: [train, _self_]")
    with open_dict(own := config.hydra):  # What a launcher would fill in.
        own.job.num, own.job.id, own.runtime.cwd, own.runtime.output_dir = job, str(job), cwd, cwd
    job_values: Any = OmegaConf.to_container(own.job)  # A folder's name must look nothing up.
    own.job.override_dirname = job_values["override_dirname"].replace(REFERENCE, "")
    return config


@contextlib.contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Within the block, `${hydra:...}` reads this config."""
    with our_hydra(Location()), explained_errors():
        vars(HydraConfig.instance())["cfg"] = config  # `set_config` would copy it.
        yield


def hydra_main(location: Location, task: Callable[..., Any], arguments: Sequence[str]) -> None:
    """Hydra would print an error and exit, where we want the exception."""
    with our_hydra(location), utils.env_override({"HYDRA_FULL_ERROR": "1"}):
        argv, sys.argv = sys.argv, [sys.argv[0], *arguments]
        try:
            hydra.main(None, location.name, version_base="1.3")(task)()
        finally:
            sys.argv = argv


@contextlib.contextmanager
def our_hydra(location: Location) -> Iterator[None]:
    sources = [*location.sources, f"utf8://{CONFIG_DIR}"]
    with _one_at_a_time, _installed({}, dict(BaseContainer._resolvers), sources) as callers:
        for plugin in FileSource, _OurFolders:
            Plugins.instance().register(plugin)
        utils.setup_globals()
        OmegaConf.register_new_resolver("suggested", lambda value: value, replace=True)
        _callers.append(callers)
        try:
            yield
        finally:
            _callers.pop()


def callers_hydra() -> contextlib.AbstractContextManager:
    """For a job. In a launcher's worker, there is no caller."""
    return _installed(*_callers[-1]) if _callers else _installed({}, BaseContainer._resolvers, [])


@contextlib.contextmanager
def _installed(*state: Any) -> Iterator[tuple]:
    def swap(instances: dict, resolvers: dict, sources: list[str]) -> tuple:
        found = {k: Singleton._instances.pop(k) for k in _SINGLETONS if k in Singleton._instances}
        before = found, BaseContainer._resolvers, _sources.copy()
        Singleton._instances.update(instances)
        BaseContainer._resolvers, _sources[:] = resolvers, sources
        return before

    before = swap(*state)
    try:
        yield before
    finally:
        swap(*before)


class _OurFolders(SearchPathPlugin):
    """Hydra's `--config-dir` comes last, where a user's preset could not replace ours."""

    def manipulate_search_path(self, search_path: Any) -> None:
        for source in reversed(_sources):
            search_path.prepend("per-dqn", source)


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if extra := _PLUGIN_EXTRAS.get(option.partition("_")[0]):
            raise missing_extra(extra, f"{group}={option}") from None
        options = ", ".join(name for name in error.options or () if not name.startswith("_"))
        way_out = f"choose from {options}" if options else "check --config-dir"
        raise SettingsError(f"{group or 'config'}={option} is unknown; {way_out}") from None
    except (HydraException, errors.OmegaConfBaseException) as error:
        cause = error.__cause__
        if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
            raise SettingsError(unknown_key(str(cause.full_key))) from None
        lines = [*str(error).splitlines()[:2], *str(cause or "").splitlines()[:1]]
        raise SettingsError(" ".join(map(str.strip, lines))) from None
