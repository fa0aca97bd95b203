"""Priority schemes: each turns absolute errors into the probabilities of being drawn."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from per_dqn.jit import kernel, prefetch
from per_dqn.replay import checks
from per_dqn.replay.fields import Field
from per_dqn.replay.rank_tree import RankTree
from per_dqn.replay.sum_tree import SumTree

_MAX_MASS = 1e290  # Keeps the sum of any buffer finite.


@runtime_checkable
class Scheme(Protocol):
    """What the buffer asks of a scheme. Slots are int64 arrays, and the first `size` are filled.

    A scheme that needs more than errors lists `Field`s as `fields`. `add` then gets their columns.
    """

    def allocate(self, capacity: int) -> None:
        """Start empty, with room for `capacity` items."""

    def add(self, slots: np.ndarray) -> None:
        """New items, whose errors are unknown, took these slots. Slots fill in ring order."""

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Take finite absolute errors (float64). Where a slot repeats, its last error counts."""

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        """Map each point in [0, 1) to a slot, by the inverse of the cumulative distribution."""

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        """The probability that one draw picks each of these slots."""

    def state_dict(self) -> dict[str, Any]:
        """Arrays, numbers and strings from which `load_state_dict` restores the scheme."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheme, right after `allocate`."""


class Uniform:
    """Every item is equally likely, so every weight is 1."""

    def allocate(self, capacity: int) -> None:
        pass

    def add(self, slots: np.ndarray) -> None:
        pass

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        pass

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        return (points * size).astype(np.int64)

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return np.full(len(slots), 1.0 / size)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Proportional:
    """An item's mass is `(min(|error|, clip) + eps) ** alpha`. A new item gets the largest."""

    def __init__(self, alpha: float = 0.6, eps: float = 1e-5, clip: float | None = None) -> None:
        self.alpha = checks.share("alpha", alpha)
        self.eps = checks.non_negative("eps", eps)
        self.clip = None if clip is None else checks.positive("clip", clip)
        self._floor = 0.0

    def allocate(self, capacity: int) -> None:
        self._tree = SumTree(capacity)

    def add(self, slots: np.ndarray) -> None:
        masses = np.empty(len(slots))
        masses.fill(self._tree.largest or self._first_mass())
        self._tree.set(slots, masses)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        masses = np.empty(len(errors))
        fill_masses(errors, self._floor, self.clip or math.inf, self.eps, self.alpha, masses)
        self._tree.set(slots, masses)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        if not self._tree.total:  # Every error is 0, and so is eps.
            return Uniform().draw(points, size)
        return self._tree.find(points)

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return (
            self._tree.shares(slots) if self._tree.total else Uniform().probabilities(slots, size)
        )

    def state_dict(self) -> dict[str, Any]:
        return {"masses": self._tree.masses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.set(np.arange(len(state["masses"])), state["masses"])

    def _first_mass(self) -> float:
        """Priority 1, as far as the bounds allow: new items inherit it, so it must obey them."""
        return float(min(max(1.0, self._floor), (self.clip or math.inf) + self.eps) ** self.alpha)


class LossAdjusted(Proportional):
    """LAP: the mass is `max(|error|, kappa) ** alpha`.

    Pair it with a Huber loss whose threshold is `kappa`, and sample with `beta=0`.
    """

    def __init__(self, alpha: float = 0.4, kappa: float = 1.0) -> None:
        super().__init__(alpha, eps=0.0)
        self._floor = checks.positive("kappa", kappa)


class Rank:
    """An item's mass is `(1 / rank + eps) ** alpha`, with exact ranks and the newest tie first."""

    def __init__(self, alpha: float = 0.7, eps: float = 0.0) -> None:
        self.alpha = checks.share("alpha", alpha)
        self.eps = checks.non_negative("eps", eps)

    def allocate(self, capacity: int) -> None:
        self._tree = RankTree(capacity)
        # A rank's mass never changes, so one table of running sums serves every draw.
        self._cumulative = np.cumsum(self._mass(np.arange(capacity)))
        self._drawn: tuple[bytes, np.ndarray] | None = None

    def add(self, slots: np.ndarray) -> None:
        self._drawn = None
        self._tree.push(len(slots))

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._drawn = None
        self._tree.set(slots, errors)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        ranks = np.zeros(len(points), np.int64)
        _search(self._cumulative[:size], points * self._cumulative[size - 1], ranks)
        slots = self._tree.slots_at(ranks)
        self._drawn = slots.tobytes(), ranks  # Their probabilities are asked for next.
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        if self._drawn and self._drawn[0] == slots.tobytes():
            ranks = self._drawn[1]
        else:
            ranks = self._tree.ranks_of(slots)
        return self._mass(ranks) / self._cumulative[size - 1]

    def state_dict(self) -> dict[str, Any]:
        tree = self._tree
        return {"errors": tree.errors[: len(tree)], "oldest_slot": tree.oldest_slot}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.restore(state["errors"], state["oldest_slot"])

    def _mass(self, ranks: np.ndarray) -> np.ndarray:
        return (1.0 / (ranks + 1.0) + self.eps) ** self.alpha


class Mixed:
    """A share `uniform` of the draws is uniform, and the rest follow `scheme`."""

    def __init__(self, scheme: Scheme, uniform: float = 0.2) -> None:
        self.scheme = checked_scheme(scheme)
        self.uniform = checks.share("uniform", uniform)
        self.fields = fields_of(scheme)

    def allocate(self, capacity: int) -> None:
        self.scheme.allocate(capacity)

    def add(self, slots: np.ndarray, **columns: np.ndarray) -> None:
        self.scheme.add(slots, **columns)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self.scheme.update(slots, errors)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        slots = np.empty(len(points), np.int64)
        for scheme, low, high in (Uniform(), 0.0, self.uniform), (self.scheme, self.uniform, 1.0):
            own = (low <= points) & (points < high)
            if own.any():
                stretched = np.minimum((points[own] - low) / (high - low), np.nextafter(1.0, 0.0))
                slots[own] = scheme.draw(stretched, size)
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return self.uniform / size + (1.0 - self.uniform) * self.scheme.probabilities(slots, size)

    def state_dict(self) -> dict[str, Any]:
        return self.scheme.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheme.load_state_dict(state)


def fields_of(scheme: Any) -> tuple[Field, ...]:
    return tuple(getattr(scheme, "fields", ()))


def checked_scheme(scheme: Any) -> Scheme:
    if isinstance(scheme, type) or not isinstance(scheme, Scheme):
        raise TypeError(f"expected a priority scheme such as Proportional(), got {scheme!r}")
    return scheme


@kernel
def fill_masses(
    errors: np.ndarray, floor: float, clip: float, eps: float, alpha: float, masses: np.ndarray
) -> None:
    for i, error in enumerate(errors):
        masses[i] = min((min(max(error, floor), clip) + eps) ** alpha, _MAX_MASS)


@kernel
def _search(cumulative: np.ndarray, targets: np.ndarray, found: np.ndarray) -> None:
    """Binary searches in lockstep, so that their cache misses overlap."""
    span = len(cumulative)
    while span > 1:
        half = span >> 1
        span -= half
        for i in range(len(targets)):
            found[i] += half * (cumulative[found[i] + half - 1] <= targets[i])
            prefetch(cumulative, (found[i] + (span >> 1) - 1) * 8)
