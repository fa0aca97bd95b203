"""The buffer's own part in a draw and in an update, whatever the scheme."""

import ctypes
import math
from typing import Any

import numpy as np

from per_dqn.jit import Call, call_for_float, kernel, prefetch

BELOW_ONE = math.nextafter(1.0, 0.0)
BAD_ERROR, BAD_ID = -1, -2  # From `keep_live`, in place of a count.


class Strata:
    """One random point in each of equal slices of [0, 1), from the numbers of `rng.random`.

    The kernel calls NumPy's generator through its C interface, which saves a slow call.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, interface = rng, rng.bit_generator.ctypes
        self._next: Any = ctypes.cast(interface.next_double, ctypes.c_void_p).value
        self._state = interface.state_address

    def points(self, count: int) -> np.ndarray:
        points = np.empty(count)
        _stratify(self._next, self._state, points)
        return points

    def drawing(self, points: np.ndarray) -> Call:
        return Call(_stratify, self._next, self._state, points)

    def __reduce__(self) -> tuple[Any, ...]:
        return Strata, (self.rng,)  # A copy's state lies elsewhere.


@kernel
def _stratify(next_double: int, state: int, points: np.ndarray) -> None:
    for i in range(len(points)):
        points[i] = min((i + call_for_float(next_double, state)) / len(points), BELOW_ONE)


@kernel
def claim(rows: np.ndarray, counts: np.ndarray, draws: np.ndarray, slots: np.ndarray) -> None:
    """A slot for each row. `counts` has the number of items ever added, and of those now held."""
    for i in range(len(rows)):
        slots[i] = counts[0] % len(draws)
        draws[slots[i]], counts[0] = 0, counts[0] + 1
    counts[1] = min(counts[0], len(draws))


@kernel
def weigh(
    slots: np.ndarray,
    probabilities: np.ndarray,
    beta: float,
    added: int,
    draws: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
) -> bool:
    """Fill in the weights and ids of a valid draw, and count it."""
    if len(slots) != len(ids) or len(probabilities) != len(ids):
        return False
    capacity = len(draws)
    head, rarest = added % capacity, math.inf
    for i, slot in enumerate(slots):
        if not (0 <= slot < min(added, capacity) and 0.0 < probabilities[i] < math.inf):
            return False
        prefetch(draws, slot * draws.itemsize)
        ids[i] = added - head + slot - (capacity if slot >= head else 0)
        rarest = min(rarest, probabilities[i])
    for i, probability in enumerate(probabilities):
        # (N P)^-beta over its largest value in the batch; N cancels.
        ratio = rarest / probability
        # Single precision is twice as fast, and the weights have no more than that.
        weights[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    for slot in slots:
        draws[slot] += 1
    return True


@kernel
def keep_live(
    ids: np.ndarray,
    td_errors: np.ndarray,
    added: int,
    capacity: int,
    slots: np.ndarray,
    errors: np.ndarray,
) -> int:
    """Fill in the slots and absolute errors of the ids that are still held, and count them."""
    live, lap_start = 0, added - added % capacity
    for i, item in enumerate(ids):
        if not math.isfinite(td_errors[i]):
            return BAD_ERROR
        if not 0 <= item < added:
            return BAD_ID
        if item >= added - capacity:
            slots[live] = item - lap_start + (capacity if item < lap_start else 0)
            errors[live] = abs(td_errors[i])
            live += 1
    return live
