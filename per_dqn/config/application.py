"""Hydra, set up for our configs, and then left as the caller had it."""

import contextlib
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from per_dqn.config.files import CONFIG_DIR, FileSource
from per_dqn.config.overrides import explained_hydra_errors
from per_dqn.errors import SettingsError

_NAME = "per-dqn"
_PLUGINS = str(Path(__file__).with_name("plugins"))
_SWEEPER = "hydra_plugins.per_dqn_sweeper.ListSweeper"
_sources: ContextVar[Sequence[str]] = ContextVar("sources", default=())
_one_at_a_time = threading.RLock()  # Hydra's state belongs to the whole process.


@dataclass(frozen=True)
class Application:
    """`config_dir` is searched first, then `config_path`, and then our own configs."""

    config_name: str = "train"
    config_dir: str | None = None
    config_path: str | None = None

    @property
    def folders(self) -> list[Path]:
        return [Path(source.removeprefix("utf8://")) for source in self._search()]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """One pass of Hydra, its own section included."""
        with self.scope(), explained_hydra_errors():
            hydra.initialize(config_path=None, job_name=_NAME, version_base="1.3")
            config = hydra.compose(self.config_name, list(overrides), return_hydra_config=True)
        if "env" not in config.hydra.runtime.choices:
            raise SettingsError(
                f"the config {self.config_name} does not build on the defaults; "
                "begin it with the line: defaults: [train, _self_]"
            )
        return config

    def main(self, task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
        """Hand a command line to `hydra.main`."""
        argv, terse = sys.argv, "HYDRA_FULL_ERROR" not in os.environ
        sys.argv = [argv[0], *arguments]
        os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Or Hydra would print errors, and exit.
        quieter: Any = _WithoutPreamble(sys.stderr)
        try:
            with self.scope(), explained_hydra_errors(), contextlib.redirect_stderr(quieter):
                hydra.main(None, self.config_name, version_base="1.3")(task)()
        finally:
            sys.argv = argv
            if terse:
                os.environ.pop("HYDRA_FULL_ERROR", None)

    def list_sweeper(self) -> str:
        """The override that selects our sweeper, which is then ready for Hydra."""
        if _PLUGINS not in sys.path:
            sys.path.append(_PLUGINS)
        Plugins.instance().register(pkgutil.resolve_name(_SWEEPER))
        return f"hydra.sweeper._target_={_SWEEPER}"

    @contextlib.contextmanager
    def scope(self, config: DictConfig | None = None) -> Iterator[None]:
        """Within the block, `${hydra:...}` reads `config`. The caller may be a Hydra app too."""
        with _one_at_a_time:
            outer = GlobalHydra.instance().hydra, HydraConfig.instance().cfg, JobRuntime().conf
            resolvers, token = dict(BaseContainer._resolvers), _sources.set(self._search())
            GlobalHydra.instance().clear()
            JobRuntime().conf = outer[2].copy()
            for plugin in FileSource, _OurFolders:
                Plugins.instance().register(plugin)
            setup_globals()
            if not OmegaConf.has_resolver("if"):
                OmegaConf.register_new_resolver("if", _choose)
            if config is not None:
                HydraConfig.instance().set_config(config)
            try:
                yield
            finally:
                GlobalHydra.instance().hydra, HydraConfig.instance().cfg, JobRuntime().conf = outer
                BaseContainer._resolvers = resolvers
                _sources.reset(token)

    def _search(self) -> list[str]:
        sources = []
        for flag, folder in ("--config-dir", self.config_dir), ("--config-path", self.config_path):
            if folder is not None and folder.startswith("pkg://"):
                sources.append(folder)
            elif folder is not None:
                if not Path(folder).is_dir():
                    raise SettingsError(f"{flag} {folder} is not a folder")
                sources.append(f"utf8://{Path(folder).resolve()}")
        return [*sources, f"utf8://{CONFIG_DIR}"]


class _OurFolders(SearchPathPlugin):
    """Hydra's `--config-dir` comes last, where a user's preset could not replace ours."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for source in reversed(_sources.get()):
            search_path.prepend(_NAME, source)


class _WithoutPreamble:
    """Hydra puts a line of its own before a job's error, and ours are meant to stand alone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return 0 if text.startswith("Error executing job with") else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    """`${if:...}`, for users' configs."""
    return yes if condition else no
