"""What a run needs of the machine's memory, worked out before anything large is made."""

import contextlib
import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces

from per_dqn.config import Settings
from per_dqn.config.settings import BUILT_IN_NETWORK
from per_dqn.envs.actions import actions_for
from per_dqn.envs.observations import ImageObservations, MixedObservations, is_image
from per_dqn.envs.spaces import leaves
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.experiment.build import build_fields

_SCHEME_BYTES = 80
_WEIGHT_BYTES = 20  # Weights, target weights, gradients and Adam's two moments, in float32.


def checked_task(settings: Settings, env: gym.Env) -> Task:
    """The task, if it fits. Even describing a huge space takes gigabytes, so that comes second."""
    _check(_network_needs(settings, env))
    task = Task.of(settings, env.observation_space, env.action_space)
    _check(_network_needs(settings, env) | _replay_needs(settings, task))
    return task


def needed(settings: Settings, env: gym.Env) -> int:
    """In bytes, beyond the interpreter and its libraries."""
    task = Task.of(settings, env.observation_space, env.action_space)
    return sum((_network_needs(settings, env) | _replay_needs(settings, task)).values())


def limit(root: Path = Path("/")) -> int:
    """A container or a scheduler may allow less than the machine has."""
    return min([psutil.virtual_memory().total, *_group_limits(root)])


def weight_count(widths: list[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def _check(needs: dict[str, int]) -> None:
    total, present = sum(needs.values()), limit()
    if total > present:
        cause = max(needs, key=needs.__getitem__)
        raise SettingsError(
            f"{cause} needs {needs[cause] / 1e9:,.1f} GB, and the run {total / 1e9:,.1f} GB in "
            f"all, but it has {present / 1e9:,.1f} GB of memory here; lower it"
        )


def _network_needs(settings: Settings, env: gym.Env) -> dict[str, int]:
    agent, hidden, parts = settings.agent, settings.network.hidden, leaves(env.observation_space)
    pixels = sum(spaces.flatdim(part) for part in parts if is_image(part))
    inputs = sum(spaces.flatdim(part) for part in parts) - pixels
    actions = actions_for(env.action_space).size
    outputs = actions * (agent.atoms if agent.kind == "dqn" and agent.categorical else 1)
    # Of a user's network only its two ends are known.
    widths = [inputs, *hidden, outputs] if settings.network.target == BUILT_IN_NETWORK else []
    sizes = f"{inputs + pixels:,} inputs and {actions:,} actions"
    # A row's values and their gradients, for this state and the next.
    row_bytes = 16 * (pixels + inputs + sum(hidden) + outputs)
    return {
        f"network.hidden={hidden}, with {sizes},": _WEIGHT_BYTES * weight_count(widths),
        f"agent.batch_size={agent.batch_size}, with {sizes},": agent.batch_size * row_bytes,
    }


def _replay_needs(settings: Settings, task: Task) -> dict[str, int]:
    observations, capacity = task.observations, settings.replay.capacity
    obs_bytes = math.prod(observations.shape) * observations.dtype.itemsize
    if observations.binary:
        obs_bytes = 2 * obs_bytes // 8
    elif isinstance(observations, ImageObservations):  # One new frame, and references to the rest.
        obs_bytes = obs_bytes // settings.preprocess.frame_stack + 16 * observations.shape[0]
    elif not isinstance(observations, MixedObservations):
        obs_bytes *= 2
    fields = build_fields(settings, task)
    extras = sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in fields)
    item_bytes = obs_bytes + task.actions.blank.nbytes + extras + 8 + _SCHEME_BYTES
    return {f"replay.capacity={capacity}": capacity * item_bytes}


def _group_limits(root: Path) -> Iterator[int]:
    """Those of this process's control groups, and of every group above them."""
    with contextlib.suppress(OSError):  # Only Linux has them.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(path[1:])
            for level in (group, *group.parents) if controllers in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
                    yield int((root / "sys/fs/cgroup" / controllers / level / name).read_text())
