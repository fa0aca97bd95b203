"""From the setting `data` to a log."""

from pathlib import Path
from typing import Any

import numpy as np

from per_dqn.config.names import GivenName
from per_dqn.config.settings import ColumnSettings
from per_dqn.envs.actions import check_bounded, kinds_for
from per_dqn.envs.datasets import is_dataset, read_dataset
from per_dqn.envs.spaces import leaf_values, leaves
from per_dqn.errors import SettingsError
from per_dqn.logs.log import Choices, Log, Spans
from per_dqn.logs.reading import read_table


def open_log(data: str, columns: ColumnSettings) -> Log:
    title = f"data={data}"
    if isinstance(data, GivenName):
        return read_table(data.found, title, columns)
    if data.startswith("<"):
        raise SettingsError(
            "this run learns from a DataFrame, which it can't store; pass that again, from "
            "Python: per_dqn.train(resume=FOLDER, data=...)"
        )
    if (path := Path(data).expanduser().absolute()).is_file():
        try:
            return read_table(path, title, columns)
        except OSError as error:
            raise SettingsError(f"{title} can't be read: {error.strerror}") from None
    if not is_dataset(data):
        raise SettingsError(f"{title}: there is no such file")
    dataset = read_dataset(data, "data")
    if columns != ColumnSettings():
        raise SettingsError(f"{title} is a Minari dataset, which has no columns to name")
    try:
        return _of_dataset(dataset, title)
    except (OSError, LookupError, ValueError) as error:
        raise SettingsError(f"{title} can't be read: {error}") from error


def _of_dataset(dataset: Any, title: str) -> Log:
    """Each episode gets a row for its last observation, with its last action once more."""
    observed, acted = dataset.observation_space, dataset.action_space
    check_bounded(acted)
    everything = dataset.get_episodes(range(dataset.total_episodes))
    episodes = [each for each in everything if len(each["rewards"])]
    by_episode = [leaf_values(observed, each["observations"]) for each in episodes]
    parts = [np.concatenate([x[n] for x in by_episode]) for n in range(len(leaves(observed)))]
    done, rewards = (
        np.concatenate([rows for each in episodes for rows in (each[key], each[key][-1:])])
        for key in ("actions", "rewards")
    )
    lengths = np.array([len(each["rewards"]) for each in episodes])
    terminates = np.array([bool(each["terminations"][-1]) for each in episodes])
    spans = Spans(np.cumsum(lengths + 1) - lengths - 1, lengths, terminates)
    if any(len(column) != len(rewards) for column in (*parts, done)):
        raise ValueError("its observations, actions and rewards differ in number")
    if not (np.isfinite(rewards).all() and np.isfinite(done).all()):
        raise ValueError("a reward or an action is not finite")
    kinds = dict.fromkeys(kinds_for(acted), acted)
    choices, levels = _actions(done, "discrete" in kinds)
    note = f"Log: {spans.steps:,} steps in {spans.size:,} episodes, of which "
    notes = [f"{note}{terminates.sum():,} terminate."]
    return Log(title, observed, parts, kinds, choices, levels, rewards.astype(float), spans, notes)


def _actions(done: np.ndarray, are_choices: bool) -> tuple[Choices | None, np.ndarray | None]:
    if not are_choices:
        return None, done.reshape(len(done), -1).astype(float)
    values, codes = np.unique(done, axis=0, return_inverse=True)
    return Choices(values.tolist(), codes.ravel()), None
