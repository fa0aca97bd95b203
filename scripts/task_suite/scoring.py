"""Scores on a scale where 0 is random play and 1 is the task's reference policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from task_suite import TASKS
from task_suite.task import Task
from task_suite.units import RedrawnUnits

Act = Callable[[np.ndarray], Sequence[Any] | np.ndarray]  # A batch of observations to actions.

_FIRST_SEED = 1_000_000


def score(name: str, act: Act, units: int | None = None) -> float:
    """`act` sees the task in `units`. Its return is counted in the task's own."""
    convert = np.asarray if units is None else RedrawnUnits(TASKS[name](), units).convert
    worst, best = yardsticks(name)
    return (_mean_return(name, lambda _, obs: act(convert(obs))) - worst) / (best - worst)


@functools.cache
def yardsticks(name: str) -> tuple[float, float]:
    """The mean returns of random play and of the reference, on the episodes that `score` plays."""
    space = TASKS[name]().action_space
    space.seed(0)
    return (
        _mean_return(name, lambda tasks, _: [space.sample() for _ in tasks]),
        _mean_return(name, lambda tasks, _: [np.asarray(task.reference()) for task in tasks]),
    )


def _mean_return(name: str, choose: Callable[[list[Task], np.ndarray], Any]) -> float:
    """All episodes run side by side, so that a network sees them as one batch."""
    count, total = TASKS[name].episodes, 0.0
    tasks = [TASKS[name]() for _ in range(count)]
    observations = [task.reset(seed=_FIRST_SEED + i)[0] for i, task in enumerate(tasks)]
    while tasks:
        playing = zip(tasks, choose(tasks, np.array(observations)), strict=True)
        tasks, observations = [], []
        for task, action in playing:
            obs, reward, ended, cut, _ = task.step(action)
            total += reward
            if not (ended or cut):
                tasks.append(task)
                observations.append(obs)
    return total / count
