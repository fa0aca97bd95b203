"""Sampling, the update and the new priorities as one compiled call: the twin of `Trainer.learn`.

It calls the buffer's own kernels, and so replaces only the Python between them.
"""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from per_dqn.agents.learner import Learner
from per_dqn.fused.program import Call, Program, call, numbers
from per_dqn.fused.twin import FusedTwin
from per_dqn.jit import recorded
from per_dqn.replay import LossAdjusted, PrioritizedReplayBuffer, Proportional, Uniform
from per_dqn.replay.buffer import stratify, weigh
from per_dqn.replay.schemes import fill_masses
from per_dqn.replay.storage import Storage
from per_dqn.replay.sum_tree import fill_shares, find_slots, set_masses

_KERNELS = stratify, find_slots, fill_shares, weigh, fill_masses, set_masses
# Of the Python that this file stands in for, by scheme. After any edit or patch to it the digest
# differs, and the loop runs as it is written. Renew these once this file has followed the edit.
_DIGESTS = {"prioritized": "21d7a49bb8c33de5", "uniform": "c9fe8a26937dcd8f"}


def digest(learn: Callable[..., None], replay: Any, learner: Learner) -> str | None:
    """Of every function that `learn` passes through. None if one of them has no source."""
    scheme = replay.scheme
    methods = [learn, learner.update, replay.sample, replay.update_priorities, replay._resolve]
    methods += replay._storage.get, scheme.draw, scheme.probabilities, scheme.update
    if tree := getattr(scheme, "_tree", None):
        methods += tree.find, tree.shares, tree.set
    try:
        source = "".join(inspect.getsource(method.__code__) for method in methods)
    except (AttributeError, OSError, TypeError):
        return None
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def can_stand_in(learn: Callable[..., None], replay: Any, learner: Learner) -> bool:
    return (
        isinstance(learner.twin, FusedTwin)
        and type(replay) is PrioritizedReplayBuffer
        and type(replay.scheme) in (Proportional, LossAdjusted, Uniform)
        and type(replay._storage) is Storage
        and replay._update_every == 1
        and all(map(_is_still_in_use, _KERNELS))
        and digest(learn, replay, learner) in _DIGESTS.values()
    )


def _is_still_in_use(kernel: Any) -> bool:
    home = getattr(kernel, "__module__", "")
    return home.startswith("per_dqn.") and vars(sys.modules[home])[kernel.__name__] is kernel


class FusedStep:
    def __init__(self, replay: PrioritizedReplayBuffer, twin: Any) -> None:
        self._replay, self._twin, self._batch = replay, twin, twin.batch
        self._tree: Any = getattr(replay.scheme, "_tree", None)
        self._points, self._chances = np.zeros((2, self._batch.size))
        self._slots, self._ids = np.zeros((2, self._batch.size), np.int64)
        self._given = numbers(beta=0, added=0, capacity=replay.capacity)
        self._columns: list[np.ndarray] = []  # Those that the programs read.
        self._programs: list[Program] = []

    def ready(self, batch_size: int) -> bool:
        """Whether this step is one that it covers."""
        if self._columns is not self._replay._storage._columns:  # Made anew by a restore.
            self._record()
        usual = self._programs and batch_size == self._batch.size
        return bool(usual and (self._tree is None or self._tree.total))

    def run(self, beta: float, lr: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The batch's ids, weights and errors."""
        replay, batch = self._replay, self._batch
        replay._rng.random(out=self._points)
        self._given["beta"], self._given["added"] = beta, replay._added
        if not self._twin.step(self._programs, lr):
            raise ValueError("the buffer holds a priority or an action that is not valid")
        return self._ids.copy(), batch.weights.copy(), batch.errors.copy()

    def _record(self) -> None:
        storage = self._replay._storage
        self._tree = getattr(self._replay.scheme, "_tree", None)
        self._columns, self._programs, columns = storage._columns, [], storage.columns()
        pairs = [(place, columns.get(name)) for name, place in self._batch.fields.items()]
        if all(
            column is not None
            and (place.dtype, place.shape[1:]) == (column.dtype, column.shape[1:])
            for place, column in pairs
        ):
            gathers = [call(_gather, *map(_as_words, pair), self._slots) for pair in pairs]
            self._programs = self._twin.programs([*self._draw(), *gathers], [*self._write_back()])

    def _draw(self) -> Iterator[Call]:
        drawn = self._points, self._slots, self._chances
        if self._tree is None:
            yield call(_draw_evenly, *drawn, self._given)
        else:
            yield call(_draw_by_mass, *drawn, self._tree._sums, self._tree._starts)
        yield call(_weigh, self._slots, self._chances, self._batch.weights, self._ids, self._given)

    def _write_back(self) -> Iterator[Call]:
        scheme: Any = self._replay.scheme
        if tree := self._tree:
            clip, errors = scheme.clip or math.inf, self._batch.errors
            given = numbers(floor=scheme._floor, clip=clip, eps=scheme.eps, alpha=scheme.alpha)
            masses, arrays = np.zeros(len(errors)), (tree._sums, tree._maxima, tree._starts)
            yield call(_masses, errors, masses, given)
            yield call(set_masses, *arrays, len(tree.masses), self._slots, masses)


def _as_words(rows: Any) -> np.ndarray:
    flat = rows.reshape(len(rows), -1).view(np.uint8)
    return flat if flat.shape[1] % 4 else flat.view(np.uint32)


@recorded
def _draw_by_mass(
    points: np.ndarray, slots: np.ndarray, chances: np.ndarray, sums: np.ndarray, starts: np.ndarray
) -> None:
    stratify(points)
    find_slots(sums, starts, points, slots)
    fill_shares(sums, sums[starts[-2]], slots, chances)


@recorded
def _draw_evenly(
    points: np.ndarray, slots: np.ndarray, chances: np.ndarray, given: np.void
) -> None:
    stratify(points)
    size = min(given["added"], given["capacity"])
    for i in range(len(points)):
        slots[i], chances[i] = int(points[i] * size), 1.0 / size


@recorded
def _weigh(
    slots: np.ndarray, chances: np.ndarray, weights: np.ndarray, ids: np.ndarray, given: np.void
) -> bool:
    added, capacity = int(given["added"]), int(given["capacity"])
    return weigh(slots, chances, given["beta"], added, capacity, weights, ids)


@recorded
def _masses(errors: np.ndarray, masses: np.ndarray, given: np.void) -> None:
    fill_masses(errors, given["floor"], given["clip"], given["eps"], given["alpha"], masses)


@recorded
def _gather(out: np.ndarray, rows: np.ndarray, slots: np.ndarray) -> None:
    for i in range(len(slots)):
        slot = np.uint64(slots[i])
        for word in range(out.shape[1]):
            out[i, word] = rows[slot, word]
