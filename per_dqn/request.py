"""What to run and where: a new run, or a stored one with what may change in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from per_dqn.config import Settings, flatten, unknown_key, validate
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder

# These leave what has been learned and stored valid.
_FREE_ON_RESUME = (
    "steps",
    "device",
    "backend",
    "threads",
    "eval.",
    "log.",
    "checkpoint.",
    "apex.",
    "train.compile",
    "train.precision",
)


@dataclass(frozen=True)
class Request:
    settings: Settings
    folder: RunFolder | None = None  # None asks for a new folder under runs/.
    resumes: bool = False
    changed: frozenset[str] = frozenset()
    lock_wait: float = 0  # Seconds to wait for a dying predecessor to let go of the folder.


def fresh(settings: Settings, run_dir: str | None) -> Request:
    folder = None if run_dir is None else RunFolder(run_dir)
    if folder:
        folder.check_unused()
    return Request(settings, folder)


def resumed(run_dir: str | Path, changes: Mapping[str, Any]) -> Request:
    """Go on with a stored run. A change that only repeats a stored value is no change."""
    folder = RunFolder(run_dir)
    before = folder.read_settings()
    values = before.as_dict()
    stored = flatten(values)
    names = {"agent": before.agent.name, "replay": before.replay.name}
    changes = {key: value for key, value in changes.items() if names.get(key, ()) != value}
    for key, value in changes.items():
        if key not in stored and key not in names and not key.startswith("env_kwargs."):
            raise SettingsError(unknown_key(key))
        if not key.startswith(_FREE_ON_RESUME) and (key not in stored or value != stored[key]):
            raise SettingsError(
                f"{key}={value} can't apply to a resumed run, which has "
                f"{stored.get(key, names.get(key))}; start a new run instead"
            )
        if key.startswith(_FREE_ON_RESUME):
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
    return Request(validate(values), folder, resumes=True, changed=frozenset(changes))


def fresh_or_resumed(settings: Settings, run_dir: str | Path, lock_wait: float = 0) -> Request:
    """For a job that may be started again with the same command, as after a preemption."""
    folder = RunFolder(run_dir)
    if not folder.holds_run():
        folder.check_unused()
        return Request(settings, folder, lock_wait=lock_wait)
    stored, wanted = flatten(folder.read_settings().as_dict()), flatten(settings.as_dict())
    for key in stored.keys() | wanted.keys():
        free = key.startswith(_FREE_ON_RESUME) and not key.startswith(("steps", "eval."))
        if not free and stored.get(key) != wanted.get(key):
            raise SettingsError(
                f"{folder.path} holds a run with {key}={stored.get(key)}, not {wanted.get(key)}; "
                "name another folder"
            )
    return Request(settings, folder, True, frozenset(wanted), lock_wait)
