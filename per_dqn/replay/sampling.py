"""Stratified draws and importance weights, which are the same under every scheme."""

import ctypes
import math
from typing import Any

import numpy as np

from per_dqn.jit import call_for_float, kernel, prefetch

BELOW_ONE = math.nextafter(1.0, 0.0)


class Strata:
    """One random point in each of equal slices of [0, 1), from the numbers of `rng.random`.

    The kernel calls NumPy's generator through its C interface, which saves a slow call.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, interface = rng, rng.bit_generator.ctypes
        self._next_double: Any = ctypes.cast(interface.next_double, ctypes.c_void_p).value
        self._state = interface.state_address

    def points(self, count: int) -> np.ndarray:
        points = np.empty(count)
        stratify(self._next_double, self._state, points)
        return points

    def __reduce__(self) -> tuple[Any, ...]:
        return Strata, (self.rng,)  # A copy must look up its own generator's address.


@kernel
def stratify(next_double: int, state: int, points: np.ndarray) -> None:
    for i in range(len(points)):
        points[i] = min((i + call_for_float(next_double, state)) / len(points), BELOW_ONE)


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
    """Fill in a draw's ids and importance weights, and count it. False if it is no valid draw."""
    if len(slots) != len(ids) or len(probabilities) != len(ids):
        return False
    capacity = len(draws)
    head, smallest = added % capacity, math.inf
    for i, slot in enumerate(slots):
        if not (0 <= slot < min(added, capacity) and 0.0 < probabilities[i] < math.inf):
            return False
        prefetch(draws, slot * draws.itemsize)
        ids[i] = added - head + slot - (capacity if slot >= head else 0)
        smallest = min(smallest, probabilities[i])
    for i, probability in enumerate(probabilities):
        # w = (N P) ** -beta, over the batch's largest w. N cancels.
        ratio = smallest / probability
        # Single precision is twice as fast, and the weights have no more than that.
        weights[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    for slot in slots:
        draws[slot] += 1
    return True


@kernel
def favor_recent(
    ids: np.ndarray, added: int, capacity: int, decay: float, weights: np.ndarray
) -> None:
    """Lower each weight by `exp(-decay * age)`, where the oldest item's age is 1, and rescale."""
    newest, largest = 0, 0.0
    for i, item in enumerate(ids):  # Ages count from here, so that no decay takes all weights to 0.
        newest = max(newest, item * (weights[i] > 0))
    for i, item in enumerate(ids):
        weights[i] *= math.exp(-decay * max(newest - item, 0) / min(added, capacity))
        largest = max(largest, weights[i])
    for i in range(len(weights)):
        weights[i] /= largest or 1.0
