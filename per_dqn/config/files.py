"""Config files as people save them, for Hydra to read."""

import functools
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from per_dqn.config.limits import check_yaml
from per_dqn.errors import SettingsError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package, and a clone beside it.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
_SUFFIXES = ".yaml", ".yml"


def find_config(folder: Path, name: str) -> Path | None:
    """`name` as `.yaml` or `.yml`, in either case."""
    path = folder / name
    stem = path.stem if path.suffix.lower() in _SUFFIXES else path.name
    try:
        files = [file for file in path.parent.iterdir() if file.stem == stem]
    except OSError:
        return None
    files = sorted(file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file())
    if len(files) > 1:
        raise SettingsError(f"both {files[0]} and {files[1].name} are there; keep one")
    return next(iter(files), None)


class FileSource(ConfigSource):
    """Hydra's own skips `.yml`, and misses the `# @package` line behind a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "utf8"

    def load_config(self, config_path: str) -> ConfigResult:
        path = find_config(Path(self.path), config_path)
        if path is None:
            raise ConfigLoadError(f"Config not found: {Path(self.path, config_path)}")
        try:
            text = path.read_text(encoding="utf-8-sig")
            config = OmegaConf.create(_parsed(text, path))
        except UnicodeError:
            raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except (yaml.YAMLError, AssertionError) as error:
            reason = " ".join(str(error).split())
            raise SettingsError(f"{path} is not valid YAML: {reason}") from None
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text))

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return find_config(Path(self.path), config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.is_dir() and results_filter != ObjectType.CONFIG:
                names.add(path.name)
            elif path.suffix.lower() in _SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(path.stem)
        return sorted(names - {"__pycache__"})


@functools.lru_cache(maxsize=256)
def _parsed(text: str, path: Path) -> Any:
    """A run composes its config several times, and a sweep does so for each job."""
    check_yaml(text, path)
    return OmegaConf.to_container(OmegaConf.create(text))
