"""The kernels behind a buffer's three calls, as lists for the native step to run.

Each list repeats the order of the method that it stands for, and tests hold both to the same bits.
This file alone reads the private arrays of the buffer and the schemes.
"""

from typing import Any

import numpy as np

from per_dqn.jit import Call, Leading, kernel
from per_dqn.replay import loss_adjusted, rank, recency, schemes, smoothed, sum_tree, uniform
from per_dqn.replay.batch import Batch
from per_dqn.replay.bit_storage import BitStorage
from per_dqn.replay.loss_adjusted import LossAdjusted
from per_dqn.replay.rank import Rank
from per_dqn.replay.recency import Recency
from per_dqn.replay.ring import Ring, keep_live
from per_dqn.replay.sampling import favor_recent, stratify, weigh
from per_dqn.replay.schemes import Proportional
from per_dqn.replay.smoothed import Smoothed
from per_dqn.replay.storage import Storage
from per_dqn.replay.uniform import Uniform


class BufferKernels:
    def __init__(self, buffer: Ring) -> None:
        self._buffer = buffer
        self.added = buffer._counts[0, ...]  # A 0-d view, which follows the buffer.

    def obstacle(self) -> str | None:
        """The part of the buffer, if any, that has no kernels."""
        buffer = self._buffer
        if buffer._update_every > 1:
            return "replay.update_every"
        scheme, storage = type(buffer._scheme), type(buffer._storage)
        if scheme not in (Uniform, Smoothed, Proportional, LossAdjusted, Recency, Rank):
            return scheme.__name__
        return None if storage in (Storage, BitStorage) else storage.__name__

    def add(self, source: Storage, rows: Leading) -> list[Call] | None:
        """Those rows of `source`. None unless the buffer holds items like them."""
        buffer, slots = self._buffer, Leading(np.zeros_like(rows.array), rows.count)
        if not (putting := buffer._storage.putting(source, rows, slots)):
            return None
        claim = Call(_claim, rows, buffer._counts, buffer._draws, slots)
        return [claim, *putting, *_add(buffer.scheme, slots)]

    def sample(self, beta: np.ndarray, out: Batch) -> list[Call]:
        """These must follow the kernels of `add`, which count the items."""
        buffer, strata = self._buffer, self._buffer._strata
        (points, probabilities), slots = np.zeros((2, len(out.ids))), np.zeros_like(out.ids)
        by_age = out.ids, self.added, buffer.capacity, buffer._age_decay, out.weights
        return [
            Call(stratify, strata._next_double, strata._state, points),
            *_draw(buffer._scheme, points, buffer._counts[1, ...], slots, probabilities),
            Call(
                weigh, slots, probabilities, beta, self.added, buffer._draws, out.weights, out.ids
            ),
            *[Call(favor_recent, *by_age)] * bool(buffer._age_decay),
            *buffer._storage.getting(slots, out),
        ]

    def update_priorities(self, ids: np.ndarray, td_errors: np.ndarray) -> list[Call]:
        """For a batch that has just been drawn, so that none of its items is overwritten yet."""
        buffer, slots, errors = self._buffer, np.zeros_like(ids), np.zeros(len(ids))
        resolve = Call(keep_live, ids, td_errors, self.added, buffer.capacity, slots, errors)
        return [resolve, *_update(buffer._scheme, slots, errors)]


def _add(scheme: Any, slots: Leading) -> list[Call]:
    match scheme:
        case Smoothed(_tree=tree):
            return [Call(sum_tree.fill, tree.sums, tree.maxima, slots, scheme._first_mass)]
        case Proportional(_tree=tree):
            return [
                Call(sum_tree.set_to_largest, tree.sums, tree.maxima, slots, scheme._first_mass)
            ]
        case Rank():
            return [scheme._tree.pushing(slots)]
        case Recency():
            return [Call(recency.note_newest, slots, scheme._newest)]
    return []


def _draw(
    scheme: Any, points: np.ndarray, size: np.ndarray, slots: np.ndarray, probabilities: np.ndarray
) -> list[Call]:
    match scheme:
        case Proportional(_tree=tree):
            leaves = tree.sums, len(tree.maxima), size
            scratch = np.empty(len(points) + sum_tree.FANOUT)
            return [
                Call(sum_tree.descend, *leaves, points, scratch, slots),
                Call(sum_tree.normalize, *leaves, slots, probabilities),
            ]
        case Rank(_cumulative=cumulative, alpha=alpha, eps=eps):
            ranks = np.zeros_like(slots)
            return [
                Call(rank.search, cumulative, size, points, ranks),
                Call(rank.normalize, cumulative, size, ranks, alpha, eps, probabilities),
                scheme._tree.selecting(size, ranks, slots),
            ]
        case Recency():
            ring = scheme._newest, scheme._capacity, scheme._decay, size
            return [
                Call(recency.draw_recent, *ring, points, slots),
                Call(recency.probabilities_by_age, *ring, slots, probabilities),
            ]
    return [Call(uniform.draw_uniformly, points, size, slots, probabilities)]


def _update(scheme: Any, slots: np.ndarray, errors: np.ndarray) -> list[Call]:
    match scheme:
        case LossAdjusted(_tree=tree, _floor=floor, alpha=alpha):
            follow = Call(loss_adjusted.follow_errors, errors, scheme.kappa, floor, scheme._updates)
            write = Call(
                loss_adjusted.prioritize, tree.sums, tree.maxima, slots, errors, floor, alpha
            )
            return [follow, write] if scheme.relative else [write]
        case Smoothed(_tree=tree, _mean_error=mean, _formula=formula):
            return [
                Call(smoothed.prioritize, tree.sums, tree.maxima, slots, errors, mean, *formula)
            ]
        case Proportional(_tree=tree, _formula=formula):
            return [Call(schemes.prioritize, tree.sums, tree.maxima, slots, errors, *formula)]
        case Rank():
            return [scheme._tree.setting(slots, errors)]
    return []


@kernel
def _claim(rows: np.ndarray, counts: np.ndarray, draws: np.ndarray, slots: np.ndarray) -> None:
    """A slot for each row. `counts` has the number of items ever added, and of those now held."""
    for i in range(len(rows)):
        slots[i] = counts[0] % len(draws)
        draws[slots[i]], counts[0] = 0, counts[0] + 1
    counts[1] = min(counts[0], len(draws))
