"""What to run and where: a new run, or a stored one with what may change in it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from per_dqn.config import Settings, validate
from per_dqn.config.application import Location
from per_dqn.config.compose import Composition, Draft
from per_dqn.config.literals import encode
from per_dqn.config.names import GivenName, named
from per_dqn.config.overrides import PATH_KEYS, public, split_hydra, split_paths, typed_values
from per_dqn.config.settings import AUTO, NO_ENV, flatten
from per_dqn.config.validation import check_new, merged, nested, unknown_key
from per_dqn.envs.probe import Probe
from per_dqn.envs.registry import find_spec
from per_dqn.errors import SettingsError
from per_dqn.job.warm_start import adopt, agent_of
from per_dqn.logs.opening import open_log
from per_dqn.logs.plan import Plan
from per_dqn.run.folder import FREE_ON_RESUME, RunFolder, safe_name
from per_dqn.run.trust import trusted
from per_dqn.secrets import hidden, is_hidden

_LONGEST_OVERRIDE, _LONGEST_LABEL = 30, 60  # Bytes of a folder's name.


class OtherRunError(SettingsError):
    """A job's folder holds a run with other settings."""


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings
    folder: RunFolder | None = None  # None asks for a new one under `parent`, named for `label`.
    resumes: bool = False
    changed: frozenset[str] = frozenset()
    lock_wait: float = 0  # Seconds to wait for a dying predecessor to let go of the folder.
    parent: Path = Path("runs")
    label: str = ""
    trust: bool = False
    callbacks: Sequence[Any] = ()  # Instances, on top of the classes that the settings name.
    overrides: Sequence[str] = ()  # What `hydra.main` is to see.
    endless: bool = False  # Whether it goes on past `steps`, for as long as its source does.
    probe: Probe | None = None  # It may hold the environment's first instance.

    @property
    def goes_past_a_stop(self) -> bool:
        """Whether a run that was ended early is asked to go on."""
        return self.endless or bool(self.changed & {"steps", "eval.stop_at"})


def fresh(settings: Settings, run_dir: str | None) -> Request:
    folder = None if run_dir is None else RunFolder(run_dir)
    if folder:
        folder.check_unused()
    return Request(settings, folder)


@contextlib.contextmanager
def requested(
    overrides: Sequence[str],
    keywords: dict[str, Any],
    location: Location,
    trust: bool = False,
    new_run: Callable[[Settings, str | None], Request] = fresh,
) -> Iterator[Request]:
    """One run, to be carried out within the block. A stored run is not composed anew."""
    lines, paths = split_paths(overrides)
    own, for_hydra = split_hydra(lines)
    keywords, parent = paths | keywords, Path("runs").absolute()
    changes = {key: value for key, value in keywords.items() if key not in ("run_dir", "resume")}
    with contextlib.closing(Probe()) as probe, contextlib.ExitStack() as stack:
        paths = {key: keywords[key] for key in PATH_KEYS if keywords.get(key)}
        if "resume" not in paths:
            settings, paths, for_hydra = stack.enter_context(
                composed(lines, keywords, location, probe)
            )
        with trusted(paths.get("resume"), trust):
            if resume := paths.get("resume"):
                if paths.get("run_dir") not in (None, resume):
                    raise SettingsError("run_dir can't apply to a resumed run, which stays put")
                typed = {k: v for k, v in typed_values(own).items() if k not in PATH_KEYS}
                request = resumed(resume, typed, changes)
            else:
                request = new_run(settings, paths.get("run_dir"))
            label = label_of(own, changes)
            yield dataclasses.replace(
                request, parent=parent, label=label, trust=trust, overrides=for_hydra, probe=probe
            )


@contextlib.contextmanager
def composed(
    lines: Sequence[str], keywords: dict[str, Any], location: Location, probe: Probe, job: int = 0
) -> Iterator[Composition]:
    """A new run's settings. If they come from a stored run's, that is data within the block."""
    file = location.stored
    stored = RunFolder(file.parent).read_config(file.name) if file else None
    with trusted(file and file.parent, location.trust, settings=stored):
        draft = Draft(lines, keywords, location, stored, job)
        if not stored and (source := draft.init_from):
            draft.inherit(*agent_of(source))
        if reading := draft.log:
            probe.plan = plan = Plan(open_log(reading.data or "", reading.columns))
            yield draft.finish(NO_ENV, None, [*plan.log.action_spaces], plan.suggestions)
        else:
            preset = None if (env := draft.env_with_preset) is None else find_spec(env).id
            yield draft.finish(*probe.traits(draft.env_settings(preset)))


def label_of(overrides: Sequence[str], keywords: dict[str, Any]) -> str:
    """What was typed, shortened for a folder's name, which has the environment and agent anyway."""
    typed = {line.lstrip("+~").partition("=")[0]: line.lstrip("+") for line in public(overrides)}
    pairs = flatten(hidden(keywords)).items()
    for key, value in sorted(pairs, key=lambda pair: pair[0].startswith("env_kwargs")):
        if not is_hidden(value) and not key.endswith(("_factory", "$type", "wrappers", "_target_")):
            typed[key] = f"{key}={value}"
    words = [
        safe_name(re.sub(r"[\s'\"\[\]{}]", "", line.removeprefix("env_kwargs.")), _LONGEST_OVERRIDE)
        for key, line in typed.items()
        if key.split(".")[0] not in ("data", "columns") and key not in ("env", "agent", *PATH_KEYS)
    ]
    return safe_name(",".join(words), _LONGEST_LABEL)


def resumed(run_dir: str | Path, typed: dict[str, Any], keywords: dict[str, Any]) -> Request:
    """Go on with a stored run. A change that only repeats a stored value is no change."""
    folder = RunFolder(run_dir)
    before = folder.read_settings()
    choices = {"agent": before.agent.name, "replay": before.replay.name, "network": "default"}
    for key in typed.keys() & choices.keys():
        if (wanted := typed.pop(key)) not in (choices[key], AUTO):
            raise _unchangeable(key, choices[key], wanted)
    typed = {key: encode(key, value, references=True) for key, value in typed.items()}
    changes = merged(nested(typed), _under_stored_names(keywords, before))
    if changes.get("action_mask") == AUTO:  # The run decided this as it began.
        del changes["action_mask"]
    source = changes.get("init_from")
    if source and before.init_from and Path(str(source)).name == Path(before.init_from).name:
        del changes["init_from"]  # It is not read again, and may have moved along with the run.
    for key in "demos", "data":
        if isinstance(path := changes.get(key), str) and path != getattr(before, key):
            changes[key] = str(Path(path).expanduser().absolute())
    settings = validate(merged(before.as_dict(secrets=True), changes))
    for key, (stored, wanted) in before.differences(settings).items():
        if key.startswith(FREE_ON_RESUME):
            check_new(settings, [key])
        elif key in before.by_key() or key.startswith(("env_kwargs", "preprocess.image")):
            raise _unchangeable(key, stored, wanted)
        else:
            raise SettingsError(unknown_key(key))
    return Request(settings, folder, resumes=True, changed=frozenset(flatten(changes)))


def fresh_or_resumed(
    settings: Settings, run_dir: str | Path, lock_wait: float = 0, trust: bool = False
) -> Request:
    """For a job that may be started again with the same command, as after a preemption."""
    folder = RunFolder(run_dir)
    if not folder.holds_run():
        folder.check_unused()
        return Request(settings, folder, lock_wait=lock_wait)
    before = folder.read_settings()
    if settings.init_from:
        settings = adopt(settings, trust, lambda _: None, before)
    if settings.action_mask == AUTO:  # The run decided this as it began.
        settings = settings.model_copy(update={"action_mask": before.action_mask})
    for key, (stored, wanted) in before.differences(settings).items():
        if not key.startswith(FREE_ON_RESUME) or key.startswith(("steps", "eval.")):
            raise OtherRunError(
                f"{folder.path} holds a run with {key}={stored}, not {wanted}; name another folder"
                + _if_renewed(stored, wanted)
            )
    return Request(settings, folder, True, frozenset({"device"}), lock_wait)


def _under_stored_names(keywords: dict[str, Any], before: Settings) -> dict[str, Any]:
    """A callable that is given again takes the place of the stored one, whatever it is called."""
    keywords = keywords.copy()
    if factory := keywords.get("env_factory"):
        if not before.env_factory:
            raise SettingsError(f"env can't change in a resumed run, which has {before.env}")
        keywords["env_factory"] = named(factory.found, before.env_factory)
    if "wrappers" in keywords:
        names = [entry.target for entry in before.wrappers]
        if len(keywords["wrappers"]) != len(names):
            raise SettingsError(f"wrappers can't change in a resumed run, which has {names}")
        keywords["wrappers"] = [
            named(given.found, name) if isinstance(given, GivenName) else given
            for given, name in zip(keywords["wrappers"], names, strict=True)
        ]
    return keywords


def _unchangeable(key: str, stored: Any, wanted: Any) -> SettingsError:
    return SettingsError(
        f"{key}={wanted} can't apply to a resumed run, which has {stored}; start a new run instead"
        + _if_renewed(stored, wanted)
    )


def _if_renewed(stored: Any, wanted: Any) -> str:
    advice = ". If it is only a new key to the same data, give it as '${oc.env:NAME}'"
    return advice if is_hidden(stored) and is_hidden(wanted) else ""
