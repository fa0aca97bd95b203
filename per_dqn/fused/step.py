"""Sampling, the update and the new priorities as one compiled call: the twin of `Trainer.learn`.

It calls the buffer's own kernels, and so replaces only the Python between them.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from per_dqn.fused import digests
from per_dqn.fused.program import Call, Program, call, numbers
from per_dqn.jit import prefetch, recorded
from per_dqn.replay import PrioritizedReplayBuffer, buffer, schemes, sum_tree
from per_dqn.replay.bit_storage import BitStorage
from per_dqn.replay.buffer import stratify, weigh
from per_dqn.replay.schemes import fill_masses
from per_dqn.replay.storage import OBSERVATIONS, Storage
from per_dqn.replay.sum_tree import fill_shares, find_slots, set_masses


def obstacle(trainer: Any) -> str | None:
    """Why the trainer's `learn` must run as it is written, if it must."""
    replay = trainer.replay
    parts = [trainer, replay, replay.scheme, replay._storage]
    for part in parts:
        if digests.key(part) not in digests.KNOWN:
            return f"it uses {type(part).__name__}"
    if replay._update_every > 1:
        return "replay.update_every is above 1"
    tree = getattr(replay.scheme, "_tree", None)
    return digests.first_edit([*parts, tree, Storage(), buffer, schemes, sum_tree])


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
        self._given.beta, self._given.added = beta, replay._added
        if not self._twin.step(self._programs, lr):
            raise ValueError("the buffer holds a priority or an action that is not valid")
        return self._ids.copy(), batch.weights.copy(), batch.errors.copy()

    def _record(self) -> None:
        storage = self._replay._storage
        self._tree = getattr(self._replay.scheme, "_tree", None)
        self._columns, self._programs = storage._columns, []
        fields = self._batch.fields.items()
        if all(storage._layout.get(name) == (to.shape[1:], to.dtype) for name, to in fields):
            before = [*self._draw(), *self._gathers(storage)]
            self._programs = self._twin.programs(before, [*self._write_back()])

    def _gathers(self, storage: Storage) -> Iterator[Call]:
        for name, place in self._batch.fields.items():
            column = storage.columns()[name]
            if name in OBSERVATIONS and type(storage) is BitStorage:
                yield call(_gather_bits, place.reshape(len(place), -1), column, self._slots)
            else:
                yield call(_gather, _as_words(place), _as_words(column), self._slots)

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


@recorded
def _gather_bits(out: np.ndarray, rows: np.ndarray, slots: np.ndarray) -> None:
    for i in range(len(slots)):
        prefetch(rows, slots[i] * rows.shape[1])
    whole = out.shape[1] // 8
    for i in range(len(slots)):
        row = rows[np.uint64(slots[i])]
        for byte in range(whole):
            bits = row[byte]
            for bit in range(8):
                out[i, np.uint64(8 * byte + bit)] = bits >> (7 - bit) & 1
        for bit in range(out.shape[1] % 8):
            out[i, 8 * whole + bit] = row[whole] >> (7 - bit) & 1
