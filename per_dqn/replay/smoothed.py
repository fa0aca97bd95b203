"""Priorities that stay useful as they grow stale. docs/replay.md gives the reasons."""

import math
from typing import Any

import numpy as np

from per_dqn.jit import kernel
from per_dqn.replay import checks
from per_dqn.replay.schemes import Proportional
from per_dqn.replay.sum_tree import OUTSIDE, can_set, recompute_parents, set_leaf

_RATE = 0.4  # How far one error moves its item's mass.
_FLOOR, _FIRST = 0.25, 2.0  # Priorities, in mean errors: the lowest, and a new item's.
_CAP = 4.0  # Without it a task's first rewards fill whole batches, and values overshoot.
_MEAN_RATE = 0.01  # How far one batch moves the mean error.


class Smoothed(Proportional):
    """An item's mass is a running mean of `p ** alpha`, where `p = min(error / mean, 4) + 1/4`.

    The paper's priorities starve an item whose error was small when it was last drawn, by chance
    or because all errors were. These allow for both.

    The buffer also multiplies each weight by `2 ** -(alpha * halvings * age)`, where the oldest
    item's age is 1. So the network fits best where the policy now goes.
    """

    def __init__(
        self, alpha: float = 1.0, eps: float = 1e-5, clip: float | None = None, halvings: float = 4
    ) -> None:
        super().__init__(alpha, eps, clip)
        self.age_decay = self.alpha * checks.non_negative("halvings", halvings) * math.log(2)

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self._first_mass, self._mean_error = _FIRST**self.alpha, np.zeros(1)

    def add(self, slots: np.ndarray) -> None:
        self._tree.fill(slots, self._first_mass)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        tree = self._tree
        if not prioritize(tree.sums, tree.maxima, slots, errors, self._mean_error, *self._formula):
            raise IndexError(OUTSIDE)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mean_error": self._mean_error.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._mean_error[0] = state["mean_error"]


@kernel
def prioritize(
    sums: np.ndarray,
    maxima: np.ndarray,
    slots: np.ndarray,
    errors: np.ndarray,
    mean_error: np.ndarray,
    clip: float,
    eps: float,
    alpha: float,
) -> bool:
    if not can_set(sums, maxima, slots, errors):
        return False
    total = 0.0
    for error in errors:
        total += min(abs(error), clip) + eps
    if total:
        rate = _MEAN_RATE if mean_error[0] else 1.0
        mean_error[0] += rate * (total / len(errors) - mean_error[0])
    for i, slot in enumerate(slots):
        error = min(abs(errors[i]), clip) + eps
        p = min(error / (mean_error[0] or 1.0), _CAP) + _FLOOR
        mass = sums[len(maxima) + slot]
        set_leaf(sums, maxima, slot, mass + _RATE * (p**alpha - mass))
    recompute_parents(sums, maxima, slots)
    return True
