"""What a priority scheme is, and the paper's proportional one."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from per_dqn.jit import kernel
from per_dqn.replay import checks
from per_dqn.replay.sum_tree import OUTSIDE, SumTree, can_set, recompute_parents, set_leaf


@runtime_checkable
class Scheme(Protocol):
    """What the buffer asks of a scheme. Slots are int64 arrays, and the first `size` are filled.

    A scheme that needs more than errors lists `Field`s as `fields`. `add` then gets their columns.
    """

    def allocate(self, capacity: int) -> None:
        """Start empty, with room for `capacity` items."""

    def add(self, slots: np.ndarray) -> None:
        """New items, whose errors are unknown, took these slots. Slots fill in ring order.

        The buffer gathers its new items, and reports them before it next uses the scheme.
        """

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


class Proportional:
    """An item is drawn in proportion to `p ** alpha`, where `p = min(|error|, clip) + eps`."""

    def __init__(self, alpha: float = 0.6, eps: float = 1e-5, clip: float | None = None) -> None:
        self.alpha = checks.share("alpha", alpha)
        self.eps = checks.non_negative("eps", eps)
        self.clip = None if clip is None else checks.positive("clip", clip)

    def allocate(self, capacity: int) -> None:
        self._tree = SumTree(capacity)
        # The first item has priority 1, unless the clip allows less. Later ones inherit from it.
        self._first_mass = min(1.0, (self.clip or math.inf) + self.eps) ** self.alpha

    def add(self, slots: np.ndarray) -> None:
        """A new item gets the largest priority, so that it is soon replayed."""
        self._tree.set_to_largest(slots, otherwise=self._first_mass)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        if not prioritize(self._tree.sums, self._tree.maxima, slots, errors, *self._formula):
            raise IndexError(OUTSIDE)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        return self._tree.find(points, size)

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return self._tree.probabilities(slots, size)

    def state_dict(self) -> dict[str, Any]:
        return {"masses": self._tree.masses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.set(np.arange(len(state["masses"])), state["masses"])

    @property
    def _formula(self) -> tuple[float, float, float]:
        """The last arguments of `prioritize`."""
        return self.clip or math.inf, self.eps, self.alpha


@kernel
def prioritize(
    sums: np.ndarray,
    maxima: np.ndarray,
    slots: np.ndarray,
    errors: np.ndarray,
    clip: float,
    eps: float,
    alpha: float,
) -> bool:
    if not can_set(sums, maxima, slots, errors):
        return False
    for i, slot in enumerate(slots):
        p = min(abs(errors[i]), clip) + eps
        set_leaf(sums, maxima, slot, p**alpha)
    recompute_parents(sums, maxima, slots)
    return True
