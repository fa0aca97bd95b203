"""From config files, overrides and keywords to settings.

Which preset, family and agent apply depends on the environment, and that on the config. So the
caller reads the environment from a `Draft`, looks at it, and hands in what it found.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from per_dqn import secrets
from per_dqn.config import overrides
from per_dqn.config.application import Location
from per_dqn.config.files import defaults_for, files_named
from per_dqn.config.interpolation import Interpolation, Literals
from per_dqn.config.literals import decode
from per_dqn.config.overrides import PATH_KEYS, absolute, literal, parse
from per_dqn.config.precedence import settled
from per_dqn.config.settings import AGENTS, AUTO, FOLLOWING, NO_ENV, DQNSettings, Settings, flatten
from per_dqn.config.sources import Files, Source, merged_files
from per_dqn.config.validation import GROUPS, check_new, merged, nested, validate
from per_dqn.errors import SettingsError

_OF_THE_ENV = "env", "env_factory", "env_kwargs", "wrappers", "seed", "atari", "preprocess"
_OF_THE_COMMAND = {"run_dir": None, "resume": None, "presets": False, "tuned_for": None}
_SWITCHES = "noisy", "categorical", "hindsight", "memory", "deep"
# The defaults beneath any file of `replay/` but the smoothed scheme's. A preset may change them.
_PAPERS_REPLAY = {
    "alpha": 0.6,
    "beta": 0.4,
    "replay": {"name": "proportional", "_target_": "per_dqn.replay.Proportional"},
}
_NO_PRESET = "no_preset"
_ODD_PART = re.compile(r"\.[^.]*[^\w.]", re.ASCII)  # Of a key, for Hydra's grammar.

Suggest = Callable[[str], dict[str, Any]]  # From a kind of actions to values by dotted key.


class Composition(NamedTuple):
    settings: Settings
    paths: dict[str, str]  # `run_dir`, `resume` and a sweep's `subdir`, where they are named.
    overrides: list[str]  # For `hydra.main`, which may write them down, and so free of secrets.


class Draft:
    """`keywords` win over `lines`. A run's `stored` settings take the place of every file."""

    def __init__(
        self,
        lines: Sequence[str],
        keywords: dict[str, Any],
        location: Location,
        stored: Settings | None = None,
        job: int = 0,
    ) -> None:
        self._location, self._stored, self._job, self._here = location, stored, job, os.getcwd()
        self._typed = typed = flatten(overrides.typed_values(lines)) | flatten(keywords)
        secrets.hidden(typed)  # Hydra's refusals quote the overrides.
        self._lines = [str(parse(line).input_line) for line in lines]
        self._changes = [line for line in self._lines if _sets_a_value(line, location)]
        self._literals = Literals()
        self._keywords = self._literals.stand_ins(keywords)
        self._name, self._picks = typed.get("env"), {}
        self._inherited_actions: str | None = None
        if stored:
            _check_no_group_is_chosen(stored, [x for x in lines if x not in self._changes])
            self._picks = {"env": _NO_PRESET, "agent": stored.agent.kind}
        elif typed.get("env_factory") or (self._name and typed.get("presets") is False):
            self._picks = {"env": _NO_PRESET}  # A right guess spares Hydra a pass.
        elif self._name is not None:
            self._picks = {"env": literal(str(self._name).rpartition(":")[2])}
        self._pick()
        self._name = str(self._read("env"))
        self._presets = self._read("presets")
        names_env = self._sources["env"] > Source.PRESET or self._name != self._defaults["env"]
        if self._read("data") is not None and not (names_env or self._read("env_factory")):
            self._name = NO_ENV

    @property
    def log(self) -> Settings | None:
        """Those that read the log, if the run has that in place of an environment."""
        if self._name != NO_ENV or self._read("data") is None:
            return None
        return self.env_settings(None, "data", "columns")

    @property
    def env_with_preset(self) -> str | None:
        """The environment as it was named, if a preset may apply to it."""
        return self._name if self._presets and not self._read("env_factory") else None

    @property
    def init_from(self) -> str | None:
        """The run whose weights this one starts from."""
        found = {"init_from": self._read("init_from")}
        _take_paths(found, self._here)
        return found["init_from"]

    def inherit(self, agent: str, actions: str) -> None:
        """That run's agent takes the place of `agent=auto`. It serves this kind of actions."""
        self._inherited_actions = actions
        if self._files.hydra["runtime"]["choices"]["agent"] == AUTO:
            self._picks["agent"] = agent
            self._pick()

    def env_settings(self, preset: str | None, *more: str) -> Settings:
        """Those that make the environment, under the preset of this id."""
        hydra, folders = self._files.hydra, self._location.folders
        ids = {preset or _NO_PRESET, hydra["runtime"]["choices"]["env"]}
        has_file = any(files_named(folder, f"env/{each}") for each in ids for folder in folders)
        if len(ids) > 1 and (has_file or hydra["searchpath"]):
            self._picks["env"] = literal(preset or _NO_PRESET)
        self._pick()
        return validate({key: self._read(key) for key in (*_OF_THE_ENV, *more)})

    def finish(
        self, name: str, family: str | None, actions: Sequence[str], suggest: Suggest | None = None
    ) -> Composition:
        """`actions` are the kinds of agent that can serve the environment, with the best first."""
        self._name = name
        if self._inherited_actions not in (None, *actions):
            raise SettingsError(
                f"init_from={self.init_from} has learned {self._inherited_actions} actions, and "
                f"this task's are {actions[0]}"
            )
        if not self._stored:
            self._pick_for(family, actions)
        self._pick(self._beneath_presets())
        if suggest:
            self._take(suggest(AGENTS.get(self._read("agent").get("kind"), DQNSettings).actions))
        paths = self._interpolation.hydras_folders()
        fixed = [f"hydra.run.dir={literal(paths['run_dir'])}"] if "run_dir" in paths else []
        values = {key: self._read(key) for key in self._values}
        paths |= _take_paths(values, self._here)
        settings = settled(_without(values, _OF_THE_COMMAND), self._sources, family)
        _check_fit(settings, self._typed, family, actions)
        check_new(settings)
        return Composition(settings, paths, [*self._for_hydra_main(settings), *fixed])

    def _take(self, suggested: dict[str, Any]) -> None:
        """For the keys that the user has left alone, or to `auto`."""
        given, sources = flatten(self._values), self._sources
        own = {key for key in given if sources[key] > Source.PRESET and given[key] != AUTO}
        taken = _without(suggested, own)
        self._pick(Files(given | taken, sources | dict.fromkeys(taken, Source.PRESET), {}))

    def _pick_for(self, family: str | None, actions: Sequence[str]) -> None:
        choices, on_log = self._files.hydra["runtime"]["choices"], self._name == NO_ENV
        if choices["agent"] == AUTO and actions[0] == "continuous":
            self._picks["agent"] = "td3" if on_log else "sac"
        if choices["replay"] == AUTO and (scheme := self._other_scheme(family)):
            self._picks["replay"] = scheme
        if self._read("tuned_for") not in (None, *actions):
            self._picks["env"] = _NO_PRESET
        if family and (self._presets or family == "atari"):
            self._picks["family"] = family if self._presets else "_screens"
        for _ in range(2):  # A family of the user's may throw a switch too.
            on = self._read("agent") | {key: self._read(key) for key in ("hindsight", "memory")}
            on["deep"] = self._read("explore") == "deep"
            cases = [case for case in _SWITCHES if on.get(case) and on[case] != AUTO]
            cases += [f"{family}-{case}" for case in cases if family and self._presets]
            self._picks |= {"family/when": f"[{','.join(cases)}]"} if cases else {}
            self._pick()

    def _other_scheme(self, family: str | None) -> str | None:
        """What `replay=auto` stands for, where that is not smoothed priorities."""
        if not str(self._read("replay")["_target_"]).endswith(".Smoothed"):
            return "proportional"  # The class inherits its keys.
        if self._sources["replay.halvings"] >= Source.USERS_FILE:
            return None
        # Full weights would undo the demonstrations' bonus, and Atari keeps to what is published.
        return "proportional" if self._read("demos") or family == "atari" else None

    def _pick(self, in_place_of_auto: Files | None = None) -> None:
        """Merge the files that are picked by now, and what is typed over them."""
        self._files = self._merged_files(self._picks)
        values, sources = self._files.values, self._files.sources
        if self._stored:
            stored = self._stored.as_dict(secrets=True)
            stored |= {"env_factory": None} if "env" in self._typed else {}
            values = _OF_THE_COMMAND | self._literals.stand_ins(stored)
            sources = dict.fromkeys(flatten(values), Source.USERS_FILE)
        self._defaults = defaults_for(str(values.get("agent", {}).get("kind")))
        if self._files.hydra["runtime"]["choices"].get("replay") not in (AUTO, "smoothed"):
            self._defaults = merged(self._defaults, _PAPERS_REPLAY)
        values = merged(self._defaults, values)
        for line in self._changes:
            values = overrides.applied(line, values)
        values = merged(values, self._keywords)
        if self._name is not None:
            values["env"] = self._literals.stand_ins(self._name)
        sources = dict.fromkeys(flatten(values), Source.DEFAULT) | sources
        sources |= dict.fromkeys(self._typed, Source.TYPED)
        if in_place_of_auto:
            values = merged(values, nested(in_place_of_auto.values))
            sources |= in_place_of_auto.sources
        self._values, self._sources = values, sources
        hydra = _as_in_a_job(self._files.hydra, self._lines, self._job, self._here)
        self._interpolation = Interpolation(values, hydra, self._literals)
        self._read = self._interpolation.value

    def _merged_files(self, picks: dict[str, str]) -> Files:
        chosen = [line for line in self._lines if line not in self._changes]
        chosen = [line for line in chosen if line.partition("=")[0] not in picks]
        return merged_files(self._location, (*chosen, *(f"{k}={v}" for k, v in picks.items())))

    def _beneath_presets(self) -> Files | None:
        """By dotted key, what each `auto` stands for, unless the run is to decide that."""
        defaults, values = flatten(self._defaults), flatten(self._values)
        keys = [key for key in values if values[key] == AUTO != defaults.get(key)]
        keys = [key for key in keys if key in defaults or key in self._files.sources]
        if self._stored or not (keys := [key for key in keys if "env_kwargs" not in key]):
            return None
        picks = _without(self._picks, ["family"]) | {"env": _NO_PRESET}
        picks |= (
            {"family": "_screens"} if self._picks.get("family") in ("atari", "_screens") else {}
        )
        files = self._merged_files(picks)
        sources = {key: s for key, s in files.sources.items() if s < Source.USERS_FILE}
        plain = defaults | {key: v for key, v in flatten(files.values).items() if key in sources}
        keys = [key for key in keys if key in plain]
        sources = {key: sources.get(key, Source.DEFAULT) for key in keys}
        return Files({key: plain[key] for key in keys}, sources, {})

    def _for_hydra_main(self, settings: Settings) -> list[str]:
        """With these, Hydra shows the run's values, and neither shows nor looks up a secret."""
        real, safe = flatten(settings.as_dict(secrets=True)), settings.by_key()
        masked = {k: str(v) for k, v in safe.items() if v != real[k] or secrets.has_references(v)}
        usual = flatten(defaults_for(settings.agent.kind if self._stored else "dqn"))
        keys = safe if self._stored else (*FOLLOWING, "alpha", "beta")
        shown = {key: safe[key] for key in keys if safe[key] != usual.get(key)}
        lines = [
            re.sub(r"^\+(?!\+)", "++", line) if line in self._changes else line
            for line in overrides.public(self._lines)
            if not (masked and secrets.has_references(line))
            and not (self._stored and line in self._changes)
        ]
        lines += [f"{key}={value}" for key, value in self._picks.items()]
        for key, value in _without(shown | masked, ["env"]).items():
            text = literal(str(value)) if '"' in json.dumps(value) else json.dumps(value)
            lines.append(f"++{_ODD_PART.split(key)[0]}={text}")
        return lines


def _sets_a_value(line: str, location: Location) -> bool:
    """The other overrides are Hydra's to read: choices among the groups, and its own settings."""
    override = parse(line)
    key = override.key_or_group
    is_group = any((folder / key).is_dir() for folder in location.folders)
    chooses = is_group and not isinstance(override.value(), dict)
    is_ours = key.split(".")[0] in (*Settings.model_fields, *_OF_THE_COMMAND)
    return is_ours and not chooses and not override.package


def _check_no_group_is_chosen(stored: Settings, lines: Sequence[str]) -> None:
    names = {"agent": stored.agent.name, "replay": stored.replay.name, "network": "default"}
    for key, value in overrides.typed_values(lines).items():
        if key in GROUPS and value != names[key]:
            raise SettingsError(
                f"{key}={value} can't apply to a run's config, which holds every key of "
                f"{key}={names[key]}; set {key}.KEY=VALUE, or start without that config"
            )


def _as_in_a_job(hydra: dict[str, Any], lines: list[str], job: int, here: str) -> dict[str, Any]:
    """What Hydra fills in from the overrides, and what a launcher would."""
    task, naming = overrides.split_hydra(lines)[0], hydra["job"]["config"]["override_dirname"]
    named = sorted(x for x in task if parse(x).key_or_group not in naming["exclude_keys"])
    name = naming["item_sep"].join(named).replace("=", naming["kv_sep"])
    name = name.replace(secrets.REFERENCE, "")  # A folder's name must look nothing up.
    filled = {
        "job": {"num": job, "id": str(job), "override_dirname": name},
        "runtime": {"cwd": here, "output_dir": here},
        "overrides": {"task": task},
    }
    return merged(hydra, filled)


def _take_paths(values: dict[str, Any], here: str) -> dict[str, str]:
    paths = {key: path for key in PATH_KEYS if (path := values.pop(key, None))}
    for key, path in paths.items():
        is_plain = not isinstance(path, dict) and not secrets.is_hidden(path)
        paths[key] = absolute(str(path if is_plain else decode(path, key)), here)
    values["init_from"] = paths.pop("init_from", None)
    for key in "demos", "data":
        if values.get(key) and os.path.exists(absolute(str(values[key]), here)):
            values[key] = absolute(str(values[key]), here)
    return paths


def _check_fit(
    settings: Settings, typed: dict[str, Any], family: str | None, actions: Sequence[str]
) -> None:
    if settings.agent.actions not in actions:
        fitting = "dqn or rainbow" if "discrete" in actions else "sac, td3 or ddpg"
        task = settings.data if settings.env == NO_ENV else settings.env
        raise SettingsError(
            f"agent={settings.agent.name} can't serve the action space of {task}, which is "
            f"{actions[0]}; use agent={fitting}"
        )
    for key in typed:
        if key.startswith("atari.") and family != "atari":
            raise SettingsError(f"{key} applies to Atari's screens only, not to {settings.env}")


def _without(values: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
