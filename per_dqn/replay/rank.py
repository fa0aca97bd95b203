"""Rank-based priorities, which an outlier or a change of scale leaves as they are."""

from typing import Any

import numpy as np

from per_dqn.jit import Call, Leading, kernel, prefetch
from per_dqn.replay import checks
from per_dqn.replay.rank_tree import RankTree


class Rank:
    """An item's mass is `(1 / rank + eps) ** alpha`, with exact ranks and the newest tie first."""

    def __init__(self, alpha: float = 0.7, eps: float = 0.0) -> None:
        self.alpha = checks.share("alpha", alpha)
        self.eps = checks.non_negative("eps", eps)

    def allocate(self, capacity: int) -> None:
        self._tree = RankTree(capacity)
        # A rank's mass never changes, so one table of running sums serves every draw.
        masses = np.empty(capacity)
        _shares(np.ones(1), 1, np.arange(capacity), self.alpha, self.eps, masses)
        self._cumulative = np.cumsum(masses)
        self._drawn: tuple[bytes, np.ndarray] | None = None

    def add(self, slots: np.ndarray) -> None:
        self._drawn = None
        self._tree.push(len(slots))

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._drawn = None
        self._tree.set(slots, errors)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        ranks = np.empty(len(points), np.int64)
        _search(self._cumulative, size, points, ranks)
        slots = self._tree.slots_at(ranks)
        self._drawn = slots.tobytes(), ranks  # Their probabilities are asked for next.
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        if self._drawn and self._drawn[0] == slots.tobytes():
            ranks = self._drawn[1]
        else:
            ranks = self._tree.ranks_of(slots)
        shares = np.empty(len(ranks))
        _shares(self._cumulative, size, ranks, self.alpha, self.eps, shares)
        return shares

    def adding(self, slots: Leading) -> list[Call]:
        return [self._tree.pushing(slots)]

    def drawing(self, *arrays: np.ndarray) -> list[Call]:
        points, size, slots, shares = arrays
        ranks = np.zeros_like(slots)
        return [
            Call(_search, self._cumulative, size, points, ranks),
            Call(_shares, self._cumulative, size, ranks, self.alpha, self.eps, shares),
            self._tree.selecting(size, ranks, slots),
        ]

    def updating(self, slots: np.ndarray, errors: np.ndarray) -> list[Call]:
        return [self._tree.setting(slots, errors)]

    def state_dict(self) -> dict[str, Any]:
        tree = self._tree
        return {"errors": tree.errors[: len(tree)], "oldest_slot": tree.oldest_slot}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.restore(state["errors"], state["oldest_slot"])


@kernel
def _shares(
    cumulative: np.ndarray, size: int, ranks: np.ndarray, alpha: float, eps: float, out: np.ndarray
) -> None:
    for i, rank in enumerate(ranks):
        out[i] = (1.0 / (rank + 1.0) + eps) ** alpha / cumulative[size - 1]


@kernel
def _search(cumulative: np.ndarray, size: int, points: np.ndarray, found: np.ndarray) -> None:
    """Binary searches in lockstep, so that their cache misses overlap."""
    span, total, found[:] = size, cumulative[size - 1], 0
    while span > 1:
        half = span >> 1
        span -= half
        for i in range(len(points)):
            found[i] += half * (cumulative[found[i] + half - 1] <= points[i] * total)
            prefetch(cumulative, (found[i] + (span >> 1) - 1) * 8)
