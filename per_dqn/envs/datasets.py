"""Minari's datasets of recorded episodes: finding, replaying and writing them."""

import contextlib
import dataclasses
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from per_dqn import secrets
from per_dqn.envs.interface import checked_info, checked_reset
from per_dqn.envs.masks import MASK, mask_rows
from per_dqn.envs.spaces import (
    Mismatch,
    difference,
    in_own_form,
    named_leaves,
    row_of,
    stacked_space,
)
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError, import_extra

LIVES = "lives"  # Atari's key in `info`.

_ID = re.compile(r"(\w[-\w/]+/)?\w[-\w]*-v\d+")


def is_dataset(name: str) -> bool:
    """Whether it can be a dataset's id or folder."""
    return bool(_ID.fullmatch(name)) or Path(name).expanduser().is_dir()


def read_dataset(name: str, key: str) -> Any:
    """The storage of a dataset, by its id or its folder, as the setting `key` gives that."""
    minari, lead = _minari(key), f"{key}={name}"
    folder = _folder_of(name, minari)
    data = folder if (folder / "metadata.json").is_file() else folder / "data"
    if not (data / "metadata.json").is_file():
        fetch = f"; `minari download {name}` fetches a published one" * bool(_ID.fullmatch(name))
        raise SettingsError(f"{lead}: there is no Minari dataset in {folder}{fetch}")
    try:
        # Without its spaces Minari would import, and run, whatever environment the dataset names.
        needed = {"observation_space", "action_space", "data_format", "total_steps"}
        if lacking := needed - _storages(minari).MinariStorage.read_raw_metadata(data).keys():
            raise ValueError(f"its metadata.json does not state its {min(lacking)}")
        dataset = _storages(minari).MinariStorage.read(data)
    except Exception as error:  # Damage can surface as almost any kind of exception.
        raise SettingsError(f"{lead} can't be read: {error}") from error
    if not dataset.total_steps:
        raise SettingsError(f"{lead} holds no steps")
    _check_keys(dataset.observation_space, lead)
    return dataset


def open_dataset(name: str, task: Task, frames: int = 1) -> Any:
    """The storage of some demonstrations, once they are known to fit the task."""
    dataset, minari, lead = read_dataset(name, "demos"), _minari("demos"), f"demos={name}"
    _check_spaces(dataset, task, frames, lead)
    if dataset.jpeg_encoding:
        _check_only_pictures_are_lossy(dataset, task, minari, lead)
    return dataset


def unused_folder(name: str) -> Path:
    """Where a new dataset of this id or folder goes."""
    folder = _folder_of(name, _minari("--record"))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise SettingsError(f"--record {name}: {folder} exists already; choose another")
    return folder


class Playback(gym.Env):
    """A dataset's episodes in turn, as an environment. `action` is the one that was taken next.

    Its `info` has those of `keys` that were recorded.
    """

    def __init__(self, dataset: Any, keys: Sequence[str]) -> None:
        self.observation_space, self.action_space = dataset.observation_space, dataset.action_space
        episodes = dataset.get_episodes(range(dataset.total_episodes))
        self._episodes = (_whole(each) for each in episodes if len(each["rewards"]))
        self._episode, self._keys, self._time = next(self._episodes), keys, 0

    def has(self, key: str) -> bool:
        return key in (self._episode["infos"] or {})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._time:
            self._episode, self._time = next(self._episodes, self._episode), 0
        return self._state()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode, time = self._episode, self._time
        self._time += 1
        obs, info = self._state()
        last = self._time == len(episode["rewards"])
        terminated = last and bool(episode["terminations"][time])
        return obs, episode["rewards"][time], terminated, last, info

    @property
    def action(self) -> Any:
        return self._episode["actions"][self._time]

    def _state(self) -> tuple[Any, dict[str, Any]]:
        episode, info = self._episode, {}
        # A key that `reset` lacked has one entry fewer, so count from the end.
        back = self._time - len(episode["rewards"]) - 1
        for key in self._keys:
            with contextlib.suppress(LookupError):
                info[key] = row_of(_with_tuples((episode["infos"] or {})[key]), back)
        return row_of(episode["observations"], self._time), info


class Recording(gym.Wrapper):
    """Keeps the episodes that pass through it, until `save` writes them to `folder`."""

    def __init__(self, env: gym.Env, name: str, folder: Path) -> None:
        super().__init__(env)
        self._minari, self._name, self.folder = _minari("--record"), name, folder
        _check_keys(env.observation_space, f"--record {name}")
        self._episodes: list[list[tuple[Any, ...]]] = []
        self._saved = False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = checked_reset(self.env.reset(**kwargs))
        if not self._saved:
            self._episodes.append([self._state(obs, info)])
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = np.array(action)  # The environment may change it in place.
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self._saved:
            episode, info = self._episodes[-1], checked_info(info)
            try:
                state = self._state(obs, info)
            except Mismatch:
                if not terminated:  # A terminal state's observation is never used.
                    raise
                state = episode[-1][0], None, info.get(LIVES)
            episode.append((*state, taken, np.asarray(reward, float).item(), bool(terminated)))
        return obs, reward, terminated, truncated, info

    def save(self) -> None:
        """The folder appears only once it is whole."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            whole = Path(scratch, "whole")
            whole.mkdir()
            storage = _storages(self._minari).MinariStorage.new(
                whole / "data", self.observation_space, self.action_space, jpeg_encoding=False
            )
            name = self._name if _ID.fullmatch(self._name) else "recorded-v0"
            metadata = {"dataset_id": name, "minari_version": self._minari.__version__}
            storage.update_metadata(metadata | _spec_entry(self.env.spec))
            storage.update_episodes([self._buffer(each) for each in self._episodes if each[1:]])
            if self.folder.exists():
                self.folder.rmdir()
            shutil.move(whole, self.folder)
        self._episodes, self._saved = [], True

    def _state(self, obs: Any, info: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        mask = info.get(MASK)
        rows = None if mask is None else [np.array(row, np.int8) for row in mask_rows(mask)]
        return in_own_form(self.observation_space, obs), rows, info.get(LIVES)

    def _buffer(self, episode: Sequence[tuple[Any, ...]]) -> Any:
        observations, masks, lives = zip(*(row[:3] for row in episode), strict=True)
        actions, rewards, terminations = zip(*(row[3:] for row in episode[1:]), strict=True)
        infos: dict[str, Any] = {}
        if masks[0] is not None:  # An episode's last state need not have one.
            shapes, empty = [row.shape for row in masks[0]], [row * 0 for row in masks[0]]
            filled = [rows if [r.shape for r in rows or ()] == shapes else empty for rows in masks]
            columns = tuple(map(np.array, zip(*filled, strict=True)))
            infos[MASK] = columns if len(columns) > 1 else columns[0]
        if all(isinstance(count, int | np.integer) for count in lives):
            infos[LIVES] = np.array(lives)
        return self._minari.data_collector.EpisodeBuffer(
            observations=_stacked(self.observation_space, observations),
            actions=_stacked(self.action_space, actions),
            rewards=list(rewards),
            terminations=list(terminations),
            truncations=[*itertools.repeat(False, len(rewards) - 1), not terminations[-1]],
            infos=infos,
        )


def _whole(episode: dict[str, Any]) -> dict[str, Any]:
    steps = len(episode["rewards"])
    for key, needed in ("observations", steps + 1), ("actions", steps), ("terminations", steps):
        if (count := _length(episode[key])) < needed:
            which = ": one from reset, and one after each step" if needed > steps else ""
            raise ValueError(
                f"episode {episode['id']} has {count:,} {key} for its {steps:,} rewards, and needs "
                f"{needed:,}{which}"
            )
    return episode


def _length(column: Any) -> int:
    """That of its shortest part."""
    if isinstance(column, Mapping | tuple):
        return min(map(_length, column.values() if isinstance(column, Mapping) else column))
    return len(column)


def _minari(purpose: str) -> Any:
    for module in "h5py", "PIL":
        import_extra(module, "demos", purpose)
    return import_extra("minari", "demos", purpose)


def _storages(minari: Any) -> Any:
    return minari.dataset.minari_storage


def _folder_of(name: str, minari: Any) -> Path:
    """A folder that exists wins over an id."""
    path = Path(name).expanduser()
    by_id = not path.exists() and _ID.fullmatch(name)
    # Minari mishandles relative paths.
    return (minari.storage.get_dataset_path(name) if by_id else path).absolute()


def _check_keys(space: gym.Space, lead: str) -> None:
    """HDF5 takes each key for a path."""
    if isinstance(space, spaces.Dict):
        for key in space:
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                raise SettingsError(
                    f"{lead}: Minari can't hold the observation's key {key!r}; wrap the "
                    "environment so that its keys are text without a slash"
                )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _check_keys(part, lead)


def _check_spaces(dataset: Any, task: Task, frames: int, lead: str) -> None:
    observed = dataset.observation_space
    for role, ours, theirs in (
        (
            "observation",
            task.observations,
            stacked_space(observed, frames) if frames > 1 else observed,
        ),
        ("action", task.actions, dataset.action_space),
    ):
        if found := difference(ours.space, theirs, bounds_count=role == "action"):
            raise SettingsError(
                f"{lead} does not fit: the environment has the {role} space {found[0]}, but the "
                f"dataset has {found[1]}"
            )


def _check_only_pictures_are_lossy(dataset: Any, task: Task, minari: Any, lead: str) -> None:
    """JPEG blurs a picture a little, and turns codes into other codes."""
    names = [name for name, _ in named_leaves(task.observations.space)]
    encodings = dict(zip(names, task.encodings, strict=True))
    for name, leaf in named_leaves(dataset.observation_space):
        if _storages(minari).is_image_space(leaf) and encodings[name].gain != 1 / 255:
            raise SettingsError(
                f"{lead} keeps {name or 'its observations'} as JPEG, which changes numbers that "
                "are no picture; record it again with jpeg_encoding=False"
            )


def _spec_entry(spec: Any) -> dict[str, str]:
    """What Minari makes the environment from again, if it is registered and JSON can hold it."""
    if spec is None:
        return {}
    maker = spec.entry_point
    wrappers = [w for w in spec.additional_wrappers if not w.entry_point.startswith("per_dqn.")]
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        maker = maker if isinstance(maker, str) else f"{maker.__module__}:{maker.__qualname__}"
        spec = dataclasses.replace(spec, entry_point=maker, additional_wrappers=tuple(wrappers))
        text = json.dumps(secrets.hidden(json.loads(spec.to_json())))
        return {"env_spec": secrets.scrub(text)}
    return {}


def _stacked(space: gym.Space, values: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


def _with_tuples(column: Any) -> Any:
    """Minari reads a tuple in `info` back as a dict of numbered keys."""
    if not isinstance(column, Mapping):
        return column
    return tuple(_with_tuples(column[f"_index_{index}"]) for index in range(len(column)))
