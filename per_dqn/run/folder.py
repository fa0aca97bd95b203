"""The files of one run."""

import contextlib
import csv
import errno
import itertools
import json
import os
import re
import shlex
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from per_dqn.config import Settings, validate
from per_dqn.config.limits import check_yaml
from per_dqn.errors import RunError, SettingsError
from per_dqn.run.archive import (
    FORMAT,
    DamagedError,
    atomic_file,
    check_format,
    read_archive,
    read_entry,
    write_archive,
    writing,
)

# These leave what has been learned and stored valid.
FREE_ON_RESUME = (
    *("steps", "device", "backend", "threads", "env_workers", "tracker", "callbacks"),
    *("eval.", "log.", "checkpoint.", "apex.", "train.compile", "train.precision"),
)
_SUMMARY_NUMBERS = "steps", "seconds", "steps_per_second", "final_return", "best_return"
_OWN_FILES = "config.yaml", "summary.json", "metrics.csv", "checkpoints", "policies"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        try:
            self.path.stat()
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.EACCES):
                raise SettingsError(f"can't use the folder {path}: {error.strerror}") from None
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.csv"
        self.failure_file = self.path / "failure.txt"
        self._checkpoint_dir = self.path / "checkpoints"

    @classmethod
    def under(cls, parent: Path, label: str) -> "RunFolder":
        """Claim a new folder. `mkdir` is atomic, so runs that start together get one each."""
        name = f"{safe_name(label)}-{time.strftime('%Y%m%d-%H%M%S')}"
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                path = parent / (name if number == 1 else f"{name}-{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    def holds_run(self) -> bool:
        return self.config_file.is_file()

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise SettingsError(f"run_dir={self.path} is a file; name a new folder")
        if any((self.path / name).exists() for name in _OWN_FILES):
            raise SettingsError(
                f"run_dir={self.path} already holds a run; name a new folder, or use resume="
            )

    @contextlib.contextmanager
    def locked(self, wait: float = 0) -> Iterator[None]:
        """Own the folder. The system lets go of the lock however the process ends."""
        lock = FileLock(self.path / ".lock", timeout=wait)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise RunError(f"{self.path} is in use by another process") from None
        try:
            yield
        finally:
            lock.release()

    def write_settings(self, settings: Settings) -> None:
        values = {"format": FORMAT, **settings.as_dict()}
        with atomic_file(self.config_file) as file:
            yaml.safe_dump(values, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def read_settings(self) -> Settings:
        values = self._read_config()
        del values["format"]
        settings = validate(values)
        self._check_unedited(settings)
        return settings

    def _check_unedited(self, settings: Settings) -> None:
        """The weights carry the settings that they were learned under."""
        files = self.policy_file("last"), self.policy_file("best"), *self.checkpoints()
        recorded = next(filter(None, (read_entry(path, "settings") for path in files)), None)
        now, then = settings.by_key(), (validate(recorded) if recorded else settings).by_key()
        for key in now | then:
            if not key.startswith(FREE_ON_RESUME) and now.get(key) != then.get(key):
                raise SettingsError(
                    f"{self.config_file} was edited: it has {key}={now.get(key)}, but this run was "
                    f"trained with {then.get(key)}; put that back, or start a new run"
                )

    def read_format(self) -> int:
        return self._read_config()["format"]

    def _read_config(self) -> dict[str, Any]:
        """As plain data: nothing in it is interpolated."""
        if not self.holds_run():
            inner = next(self.path.glob("*/config.yaml"), None)
            hint = f"did you mean {inner.parent}?" if inner else "name a folder with a config.yaml"
            raise SettingsError(f"{self.path} holds no run; {hint}")
        try:
            text = self.config_file.read_bytes()
            check_yaml(text, self.config_file)
            values = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise DamagedError(f"{self.config_file} is not valid YAML") from error
        if values is None:
            raise DamagedError(f"{self.config_file} is empty")
        if not isinstance(values, dict) or "format" not in values:
            raise SettingsError(f"{self.path} holds no run: its config.yaml is not a run's")
        check_format(values["format"], self.path)
        return values

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with atomic_file(self.summary_file) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def read_summary(self) -> dict[str, Any] | None:
        """The summary, which only a finished run has."""
        try:
            summary = json.loads(self.summary_file.read_bytes())
            whole = all(type(summary[key]) in (int, float) for key in _SUMMARY_NUMBERS)
        except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            return None  # A damaged one is rebuilt from the checkpoint.
        return summary if whole else None

    def read_metrics(self) -> bytes:
        """`metrics.csv` as it was written, whatever git or an editor has made of its line ends."""
        return self.metrics_file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")

    def read_curves(self, crc: int | None = None) -> dict[str, list[tuple[int, float, float]]]:
        """Each tag's points as (step, seconds, value). `crc` is the summary's `metrics_crc`."""
        table, curves = self.read_metrics(), defaultdict(list)
        if crc not in (None, zlib.crc32(table)):
            raise DamagedError(f"{self.metrics_file} is damaged (its checksum does not match)")
        for step, seconds, tag, value in csv.reader(table.decode().splitlines(True)[1:]):
            curves[tag].append((int(step), float(seconds), float(value)))
        return dict(curves)

    def policy_file(self, which: str) -> Path:
        return self.path / "policies" / f"{which}.npz"

    def write_policy(self, which: str, policy: Mapping[str, Any]) -> None:
        self._write(self.policy_file(which), policy)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._checkpoint_dir.glob("step-*.npz"))

    def write_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        self._write(self._checkpoint_dir / f"step-{step:012d}.npz", state)
        for outdated in [*self.checkpoints()[:-2], *self._checkpoint_dir.glob("*.partial")]:
            with contextlib.suppress(PermissionError):  # Open elsewhere, on Windows: next time.
                outdated.unlink()

    def drop_spare_checkpoint(self) -> bool:
        """Make room by keeping only the newest. Whether there was any to make."""
        spare = self.checkpoints()[:-1]
        for path in spare:
            path.unlink()
        return bool(spare)

    def restore(self, load: Callable[[dict[str, Any]], None], warn: Callable[[str], None]) -> bool:
        """Hand the newest sound checkpoint to `load`. False if the run has none yet."""
        damaged: dict[Path, DamagedError] = {}
        for path in reversed(self.checkpoints()):
            try:
                with read_archive(path) as state:
                    load(state)
            except DamagedError as error:
                damaged[path] = error
                continue
            for bad, problem in damaged.items():
                warn(f"{problem}; using the previous checkpoint, {path.name}")
                bad.replace(bad.with_suffix(".damaged"))
            return True
        if damaged:
            raise DamagedError(
                f"{next(iter(damaged.values()))}, and there is no sound checkpoint before it; "
                "the policies may still load, but training needs a new run"
            )
        return False

    def _write(self, path: Path, state: Mapping[str, Any]) -> None:
        with writing(path):
            path.parent.mkdir(exist_ok=True)
        write_archive(path, state)


def safe_name(text: str, length: int = 100) -> str:
    """Text as one short path component."""
    return re.sub(r"[^\w.=,+-]+", "_", text).encode()[:length].decode(errors="ignore").lstrip(".")


def shell_word(text: str | Path) -> str:
    """Quoted for the user's shell. Both of Windows' take double quotes, and cmd no others."""
    if sys.platform != "win32":
        return shlex.quote(str(text))
    return str(text) if re.fullmatch(r"[\w\\/:.+-]+", str(text)) else f'"{text}"'
