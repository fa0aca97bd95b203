"""What to run and where: a new run, or a stored one with what may change in it."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from per_dqn.config import Settings, validate
from per_dqn.config.given import NOTHING, Given
from per_dqn.config.overrides import PATH_KEYS, parse, split_hydra, split_paths
from per_dqn.config.settings import flatten
from per_dqn.config.validation import unknown_key
from per_dqn.errors import SettingsError
from per_dqn.experiment.warm_start import with_its_scaling
from per_dqn.run.folder import FREE_ON_RESUME, RunFolder, safe_name

_LONGEST_OVERRIDE, _LONGEST_LABEL = 30, 60  # Bytes of a folder's name.


@dataclass(frozen=True)
class Request:
    settings: Settings
    folder: RunFolder | None = None  # None asks for a new folder under runs/.
    resumes: bool = False
    changed: frozenset[str] = frozenset()
    lock_wait: float = 0  # Seconds to wait for a dying predecessor to let go of the folder.
    label: str = ""  # For the name of a new folder.
    given: Given = NOTHING

    @property
    def goes_past_a_stop(self) -> bool:
        """Whether a run that was ended early is asked to go on."""
        return bool(self.changed & {"steps", "eval.stop_at"})

    @property
    def old_auto_backend(self) -> bool:
        """Whether this goes on with a run whose backend was chosen when format 1 was current."""
        auto = self.resumes and self.settings.backend == "auto" and "backend" not in self.changed
        return auto and self.folder is not None and self.folder.read_format() == 1


def request_for(
    overrides: Sequence[str],
    compose: Callable[[], tuple[Settings, Mapping[str, str]]],
    new_run: Callable[[Settings, str | None], Request] | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Request:
    """A stored run's settings are not composed anew, so `compose` is called only for a new one."""
    lines, paths = split_paths(split_hydra(overrides)[0])
    if "resume" not in paths:
        settings, composed_paths = compose()
        paths = dict(composed_paths)
        if "resume" not in paths:
            request = (new_run or fresh)(settings, paths.get("run_dir"))
            return dataclasses.replace(request, label=label_of(lines))
    if "run_dir" in paths and Path(paths["run_dir"]) != Path(paths["resume"]):
        raise SettingsError("run_dir can't apply to a resumed run, which stays in its folder")
    typed = {override.key_or_group: override.value() for override in parse(lines)}
    if "init_from" in paths:
        typed["init_from"] = os.path.abspath(os.path.expanduser(paths["init_from"]))
    return resumed(paths["resume"], flatten({**typed, **(changes or {})}))


def label_of(overrides: Sequence[str]) -> str:
    """The overrides, shortened for a folder's name, which has the environment and agent anyway."""
    pairs = {line.lstrip("+~").partition("=")[0]: line.lstrip("+") for line in overrides}
    words = [
        safe_name(re.sub(r"['\"\[\]{}]", "", line.removeprefix("env_kwargs.")), _LONGEST_OVERRIDE)
        for key, line in pairs.items()
        if key not in ("env", "agent", *PATH_KEYS)
    ]
    return safe_name(",".join(words), _LONGEST_LABEL)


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
    stored = before.by_key()
    names = {"agent": before.agent.name, "replay": before.replay.name}
    changes = {key: value for key, value in changes.items() if names.get(key, ()) != value}
    for key, value in changes.items():
        if key not in stored and key not in names and not key.startswith("env_kwargs."):
            raise SettingsError(unknown_key(key))
        if not key.startswith(FREE_ON_RESUME) and (key not in stored or value != stored[key]):
            raise SettingsError(
                f"{key}={value} can't apply to a resumed run, which has "
                f"{stored.get(key, names.get(key))}; start a new run instead"
            )
        if key.startswith(FREE_ON_RESUME):
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
    return Request(validate(values), folder, resumes=True, changed=frozenset(changes))


def fresh_or_resumed(settings: Settings, run_dir: str | Path, lock_wait: float = 0) -> Request:
    """For a job that may be started again with the same command, as after a preemption."""
    folder = RunFolder(run_dir)
    if not folder.holds_run():
        folder.check_unused()
        return Request(settings, folder, lock_wait=lock_wait)
    if settings.init_from:
        settings = with_its_scaling(settings, lambda _: None)
    stored, wanted = folder.read_settings().by_key(), settings.by_key()
    for key in stored.keys() | wanted.keys():
        free = key.startswith(FREE_ON_RESUME) and not key.startswith(("steps", "eval."))
        if not free and stored.get(key) != wanted.get(key):
            raise SettingsError(
                f"{folder.path} holds a run with {key}={stored.get(key)}, not {wanted.get(key)}; "
                "name another folder"
            )
    return Request(settings, folder, True, frozenset({"device"}), lock_wait)
