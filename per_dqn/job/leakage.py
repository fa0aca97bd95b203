"""Whether `init_from` has learned from the steps that a log's verdict will rest on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from per_dqn.analysis.stored_replay import StoredReplay
from per_dqn.config.settings import LIVE_ENV
from per_dqn.envs.task import Task
from per_dqn.errors import RunError, SettingsError
from per_dqn.logs.log import Spans
from per_dqn.logs.plan import Plan
from per_dqn.run.folder import RunFolder

_MOST_LEAKED = 0.02  # Of the held-out steps. Where states recur, two logs share a few by chance.


def check_unseen(plan: Plan, task: Task, init_from: str) -> None:
    """A step that is also among those to learn from is one that recurs, and no leak."""

    def logged(spans: Spans) -> np.ndarray:
        pieces = plan.log.in_pieces(spans, task)
        return np.concatenate([_fingerprints(steps.obs, steps.action) for steps in pieces])

    held_out = logged(plan.held_out)
    leaked = np.zeros(len(held_out), bool)
    for source in _lineage_on_real_data(init_from):
        with contextlib.suppress(RunError):  # Its buffer is empty.
            stored = StoredReplay(source)
            seen = _fingerprints(stored.column("obs"), stored.column("action"))
            leaked |= np.isin(held_out, seen)
    if leaked.any():  # Or a large log would be read through for nothing.
        leaked &= ~np.isin(held_out, logged(plan.learned))
    if (share := leaked.mean()) > _MOST_LEAKED:
        raise SettingsError(
            f"init_from={init_from} has learned from {share:.0%} of the steps that this run holds "
            "out, which would flatter the verdict; leave init_from out"
        )


def _lineage_on_real_data(source: str | None) -> Iterator[Path]:
    """As far back as the folders are there. A simulator may meet every state, and leaks none."""
    visited = set()
    while source and source not in visited and (folder := RunFolder(source)).holds_run():
        visited.add(source)
        settings = folder.read_settings()
        if (settings.data or settings.env == LIVE_ENV) and folder.checkpoints():
            yield folder.root
        source = settings.init_from


def _fingerprints(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """One number for each step, which equal steps share."""
    columns = [*obs.reshape(len(obs), -1).T, *action.reshape(len(obs), -1).T]
    found = np.zeros(len(obs), np.uint64)
    for column in columns:
        found = found * np.uint64(1_099_511_628_211) + column.astype(np.float32).view(np.uint32)
    return found
