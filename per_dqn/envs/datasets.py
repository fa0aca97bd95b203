"""Minari's datasets of recorded episodes: finding, replaying and writing them."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from per_dqn.envs import masks
from per_dqn.envs.spaces import in_own_form, one_line
from per_dqn.errors import SettingsError, import_extra

_ID = re.compile(r"(\w[-\w/]+/)?\w[-\w]*-v\d+")


def open_dataset(name: str, env: gym.Env) -> Any:
    """By its id or its folder, once it is known to fit `env`."""
    minari = _minari("demos")
    folder = _folder_of(name)
    data = folder if (folder / "metadata.json").is_file() else folder / "data"
    if not (data / "metadata.json").is_file():
        fetch = f"; `minari download {name}` fetches a published one" * bool(_ID.fullmatch(name))
        raise SettingsError(f"demos={name}: there is no Minari dataset in {folder}{fetch}")
    try:
        # Without them Minari would import, and run, whatever environment the dataset names.
        described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
        if not {"observation_space", "action_space"} <= described.keys():
            raise ValueError("it does not state its spaces")
        dataset = minari.MinariDataset(data)
    except Exception as error:  # Damage can surface as almost any kind of exception.
        raise SettingsError(f"demos={name} can't be read: {error}") from error
    for role in "observation", "action":
        theirs, ours = getattr(dataset, f"{role}_space"), getattr(env, f"{role}_space")
        if not _alike(theirs, ours, bounds_count=role == "action"):
            raise SettingsError(
                f"demos={name} has the {role} space {one_line(theirs)}, but the environment has "
                f"{one_line(ours)}"
            )
    if not dataset.total_steps:
        raise SettingsError(f"demos={name} holds no steps")
    return dataset


class Playback(gym.Env):
    """A dataset's episodes in turn, as an environment. `action` is the one that was taken next."""

    def __init__(self, dataset: Any, like: gym.Env) -> None:
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self._episodes: Iterator[Any] = (each for each in dataset.iterate_episodes() if len(each))
        self._episode: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._episode, self._time = next(self._episodes, self._episode), 0
        return self._state()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode, time = self._episode, self._time
        self._time += 1
        obs, info = self._state()
        last = self._time == len(episode)
        return obs, episode.rewards[time], last and bool(episode.terminations[time]), last, info

    @property
    def action(self) -> Any:
        return self._episode.actions[self._time]

    def _state(self) -> tuple[Any, dict[str, Any]]:
        episode = self._episode
        # A key that `reset` lacked has one entry fewer, so count from the end.
        back = self._time - len(episode) - 1
        infos = (episode.infos or {}).items()
        info = {k: v[back] for k, v in infos if isinstance(v, np.ndarray) and len(v) >= -back}
        return _at(episode.observations, self._time), info


class Recording(gym.Wrapper):
    """Keeps the episodes that pass through it, for `save`."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self._minari, self._name, self.folder = _minari("--record"), name, _folder_of(name)
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            raise SettingsError(f"--record {name}: {self.folder} exists already; choose another")
        self._episodes: list[list[tuple[Any, ...]]] = []

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._episodes.append([self._state(obs, info)])
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        step = action, np.asarray(reward, float).item(), bool(terminated)
        self._episodes[-1].append((*self._state(obs, info), *step))
        return obs, reward, terminated, truncated, info

    def save(self) -> None:
        """The folder appears only once it is whole."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            whole = Path(scratch, "whole")
            whole.mkdir()
            storage = self._minari.dataset.minari_storage.MinariStorage.new(
                whole / "data", self.observation_space, self.action_space, jpeg_encoding=False
            )
            name = self._name if _ID.fullmatch(self._name) else "recorded-v0"
            storage.update_metadata(
                {"dataset_id": name, "minari_version": self._minari.__version__}
            )
            storage.update_episodes([self._buffer(each) for each in self._episodes if each[1:]])
            if self.folder.exists():
                self.folder.rmdir()
            shutil.move(whole, self.folder)

    def _state(self, obs: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        mask = info.get(masks.MASK)
        mask = None if mask is None else np.concatenate([np.ravel(part) for part in mask])
        return in_own_form(self.observation_space, obs), mask

    def _buffer(self, episode: Sequence[tuple[Any, ...]]) -> Any:
        observations, legal = zip(*(row[:2] for row in episode), strict=True)
        actions, rewards, terminations = zip(*(row[2:] for row in episode[1:]), strict=True)
        infos = {}
        if legal[0] is not None:  # A terminal state need not have one.
            infos[masks.MASK] = np.array([legal[0] * 0 if m is None else m for m in legal], np.int8)
        return self._minari.data_collector.EpisodeBuffer(
            observations=_stacked(self.observation_space, observations),
            actions=_stacked(self.action_space, actions),
            rewards=list(rewards),
            terminations=list(terminations),
            truncations=[*itertools.repeat(False, len(rewards) - 1), not terminations[-1]],
            infos=infos,
        )


def _minari(purpose: str) -> Any:
    for module in "h5py", "PIL":
        import_extra(module, "demos", purpose)
    return import_extra("minari", "demos", purpose)


def _folder_of(name: str) -> Path:
    """A folder that exists wins over an id."""
    path = Path(name).expanduser().absolute()  # Minari mishandles relative paths.
    if path.exists() or not _ID.fullmatch(name):
        return path
    root = os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets"
    return Path(root, name).absolute()


def _alike(theirs: Any, ours: Any, bounds_count: bool) -> bool:
    """The bounds of an observation only describe it, and so may differ, as may its precision."""
    if type(theirs) is not type(ours):
        return False
    if isinstance(ours, spaces.Dict):
        same_keys = theirs.keys() == ours.keys()
        return same_keys and all(_alike(theirs[key], ours[key], bounds_count) for key in ours)
    if isinstance(ours, spaces.Tuple):
        pairs = zip(theirs, ours, strict=False)
        return len(theirs) == len(ours) and all(_alike(*pair, bounds_count) for pair in pairs)
    if not isinstance(ours, spaces.Box):
        return bool(theirs == ours)
    if theirs.shape != ours.shape:
        return False
    return not bounds_count or np.allclose([theirs.low, theirs.high], [ours.low, ours.high])


def _stacked(space: gym.Space, values: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


def _at(columns: Any, index: int) -> Any:
    if isinstance(columns, Mapping):
        return {key: _at(part, index) for key, part in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_at(part, index) for part in columns)
    return columns[index]
