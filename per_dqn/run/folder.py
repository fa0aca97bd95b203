"""The files of one run."""

import contextlib
import copy
import functools
import itertools
import json
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from per_dqn.config import Settings, validate
from per_dqn.config.limits import check_yaml
from per_dqn.errors import RunError, SettingsError
from per_dqn.run import table
from per_dqn.run.archive import (
    FORMAT,
    PARTIAL,
    DamagedError,
    atomic_file,
    check_format,
    read_archive,
    read_entries,
    write_archive,
    writing,
)
from per_dqn.run.directory import Directory
from per_dqn.run.migrate import DESCRIPTION, migrate, migrated_summary
from per_dqn.run.signature import sign
from per_dqn.secrets import scrub

Warn = Callable[[str], None]

# The settings that a resumed run may change: what was learned and stored stays valid.
FREE_ON_RESUME = (
    *("steps", "device", "backend", "threads", "env_workers", "tracker", "callbacks", "replayable"),
    *("eval.", "log.", "checkpoint.", "apex.", "train.compile", "train.precision"),
)
POLICIES = "best", "last"
EVENT_FILES = "events.out.tfevents.*.per-dqn"
_SUMMARY_NUMBERS = "steps", "seconds", "steps_per_second"
_RETURNS = "final_return", "best_return"  # Null in a run that was not evaluated.
_OWN_FILES = "config.yaml", "summary.json", "metrics.csv", "checkpoints", "policies", EVENT_FILES
_CHECKPOINT = f"step-{'[0-9]' * 12}.npz"
_FAILURE_HEADING = "This per-dqn run failed.\n"  # Tells our failure.txt from the user's.


def _file(name: str) -> Any:
    return property(lambda folder: folder.root / name)


class RunFolder(Directory):
    """Whatever it reads is in today's format."""

    config_file = _file("config.yaml")
    summary_file = _file("summary.json")
    metrics_file = _file("metrics.csv")
    failure_file = _file("failure.txt")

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
        return self.config_file.is_file() or any(self.recorded("settings"))

    def check_unused(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise SettingsError(f"run_dir={self.path} is a file; name a new folder")
        if any(any(self.root.glob(name)) for name in _OWN_FILES):
            raise SettingsError(
                f"run_dir={self.path} already holds a run; name a new folder, or use resume="
            )

    def write_settings(self, settings: Settings) -> None:
        values = {"format": FORMAT, **settings.as_dict()}
        with atomic_file(self.config_file) as file:
            yaml.safe_dump(values, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
        sign(self.root, settings.as_dict())

    def read_settings(self) -> Settings:
        """Those of `config.yaml`, or if that is damaged, those that the weights carry."""
        recorded: dict[str, Any] = next(self.recorded("settings"), {})
        try:
            settings = self.read_config(recorded=recorded)
        except (DamagedError, SettingsError):
            if not recorded:
                raise
            return validate(recorded)
        differences = settings.differences(validate(recorded)) if recorded else {}
        for key, (now, then) in differences.items():
            if not key.startswith(FREE_ON_RESUME):
                raise SettingsError(
                    f"{self.path / 'config.yaml'} was edited: it has {key}={now}, but "
                    f"this run was trained with {then}; put that back, or delete the file"
                )
        return settings

    def recorded(self, key: str) -> Iterator[Any]:
        """The `settings` or `task` of each policy and checkpoint that shows them."""
        for path in self.policy_file("last"), self.policy_file("best"), *self.checkpoints()[::-1]:
            with contextlib.suppress(DamagedError, FileNotFoundError):
                found, entries = read_entries(path, *DESCRIPTION)
                if value := migrate(entries, found, self.root).get(key):
                    yield value

    def read_config(self, name: str = "config.yaml", recorded: Collection[str] = ()) -> Settings:
        """What the file says. One that lacks a `recorded` key has been cut short."""
        values = self.config_as_written(name)
        check_format(found := values.pop("format"), self.root)
        try:
            values = migrate({"settings": values}, found, self.root)["settings"]
        except (TypeError, AttributeError) as error:
            raise DamagedError.of(self.root / name, error) from error
        if lost := set(recorded) - values.keys():
            raise DamagedError.of(self.root / name, f"it has lost {min(lost)}")
        return validate(values)

    def config_as_written(self, name: str = "config.yaml") -> dict[str, Any]:
        """As plain data: nothing in it is interpolated."""
        if not (self.root / name).is_file():
            inner = next(self.path.glob("*/config.yaml"), None)
            hint = f"did you mean {inner.parent}?" if inner else "name a folder with a config.yaml"
            raise SettingsError(f"{self.path} holds no run; {hint}")
        try:
            values = copy.deepcopy(_parsed((self.root / name).read_bytes(), self.path / name))
        except yaml.YAMLError as error:
            raise DamagedError(f"{self.path / name} is not valid YAML") from error
        if values is None:
            raise DamagedError(f"{self.path / name} is empty")
        if not isinstance(values, dict) or "format" not in values:
            raise SettingsError(f"{self.path} holds no run: its {name} is not a run's")
        return values

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with atomic_file(self.summary_file) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def read_summary(self) -> dict[str, Any] | None:
        """The summary, which only a finished run has."""
        try:
            summary = json.loads(self.summary_file.read_bytes())
            whole = all(type(summary[key]) in (int, float) for key in _SUMMARY_NUMBERS)
            whole &= all(isinstance(summary[key], int | float | None) for key in _RETURNS)
        except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            return None  # A damaged one is rebuilt from the checkpoint.
        return migrated_summary(summary, self.root) if whole else None

    def write_failure(self, reason: str) -> None:
        self.clear_failure()
        with contextlib.suppress(FileExistsError), self.failure_file.open("xb") as file:
            file.write((_FAILURE_HEADING + scrub(reason)).encode(errors="replace"))

    def read_failure(self) -> str | None:
        if not self.failure_file.is_file():
            return None
        return scrub(self.failure_file.read_text("utf-8", "replace").removeprefix(_FAILURE_HEADING))

    def clear_failure(self) -> None:
        with contextlib.suppress(OSError):
            if self.failure_file.read_bytes().startswith(_FAILURE_HEADING.encode()):
                self.failure_file.unlink()

    def read_curves(self, crc: int | None = None, most: int | None = None) -> table.Curves:
        """`crc` is the summary's `metrics_crc`. Past `most` points, neighbours are averaged."""
        if crc is not None and crc != table.checksum(table.lines(self.metrics_file)):
            raise DamagedError.of(self.metrics_file, "its checksum does not match")
        return table.curves(self.metrics_file, most)

    def policy_file(self, which: str) -> Path:
        return self.root / "policies" / f"{which}.npz"

    def write_policy(self, which: str, policy: Mapping[str, Any]) -> None:
        self._write(self.policy_file(which), policy)

    def read_policy(self, which: str, warn: Warn = warnings.warn) -> dict[str, Any]:
        """From its file, or if that is lost or damaged, from the checkpoint's copy."""
        if which not in POLICIES:
            raise SettingsError(f'which must be "best" or "last", got {which!r}')
        try:
            with self.read(self.policy_file(which)) as policy:
                return policy
        except DamagedError as error:
            problem: RunError = error
        except (FileNotFoundError, NotADirectoryError):
            self.read_settings()
            first = "evaluation" if which == "best" else "checkpoint"
            problem = RunError(f"{self.path} has no {which} policy, which comes with each {first}")
        for path in self.checkpoints()[-1:]:  # An older one would hold another policy.
            with contextlib.suppress(DamagedError), self.read(path) as state:
                if copy := state["policies"].get(which):
                    warn(f"{problem}; using the copy in {path.name}")
                    return copy | {"settings": state["settings"], "task": state["task"]}
        raise problem

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.root.glob(f"checkpoints/{_CHECKPOINT}"))

    def write_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        path = self.root / "checkpoints" / f"step-{step:012d}.npz"
        self._write(path, state)
        earlier = [each for each in self.checkpoints() if each < path]
        for outdated in [*earlier[:-1], *path.parent.glob(f"{_CHECKPOINT}{PARTIAL}")]:
            with contextlib.suppress(PermissionError):  # Open elsewhere, on Windows: next time.
                outdated.unlink()

    @contextlib.contextmanager
    def read_checkpoint(self, warn: Warn = warnings.warn) -> Iterator[dict[str, Any]]:
        """The newest sound one. A run that owns the folder sets the damaged ones aside."""
        damaged: dict[Path, DamagedError] = {}
        for path in reversed(self.checkpoints()):
            with contextlib.ExitStack() as stack:
                try:
                    state = stack.enter_context(self.read(path))
                except DamagedError as error:
                    damaged[path] = error
                    continue
                for bad, problem in damaged.items():
                    warn(f"{problem}; using the previous checkpoint, {path.name}")
                    if self.is_locked:
                        bad.replace(bad.with_suffix(".damaged"))
                yield state
                return
        if not damaged:
            raise SettingsError(f"{self.path} has no checkpoint")
        raise DamagedError(
            f"{next(iter(damaged.values()))}, and there is no sound checkpoint before it; "
            "the policies may still load, but training needs a new run"
        )

    def damaged_files(self) -> list[str]:
        """Of those that a checkpoint has a copy of, the ones that are lost or damaged."""
        found = []
        try:
            self.read_config(recorded=next(self.recorded("settings"), {}))
        except (DamagedError, SettingsError):
            found.append("config.yaml")
        if self.summary_file.exists() and not self.read_summary():
            found.append("summary.json")
        for path in map(self.policy_file, POLICIES):
            try:
                with read_archive(path):
                    continue
            except (DamagedError, FileNotFoundError):
                found.append(f"policies/{path.name}")
        return found

    @contextlib.contextmanager
    def read(self, path: Path) -> Iterator[dict[str, Any]]:
        """A checkpoint or a policy, verified."""
        with read_archive(path) as stored:
            yield migrate(stored, read_entries(path)[0], self.root)

    def _write(self, path: Path, state: Mapping[str, Any]) -> None:
        with writing(path):
            path.parent.mkdir(exist_ok=True)
        write_archive(path, state)


@functools.lru_cache(maxsize=16)  # Opening a run reads its config several times.
def _parsed(text: bytes, path: Path) -> Any:
    check_yaml(text, path)
    return yaml.safe_load(text)


def safe_name(text: str, length: int = 100) -> str:
    """Text as one short path component."""
    return re.sub(r"[^\w.=,+-]+", "_", text).encode()[:length].decode(errors="ignore").lstrip(".")


def shell_word(text: str | Path) -> str:
    """Quoted for the user's shell. Both of Windows' take double quotes, and cmd no others."""
    if sys.platform != "win32":
        return shlex.quote(str(text))
    return str(text) if re.fullmatch(r"[\w\\/:.+-]+", str(text)) else f'"{text}"'
