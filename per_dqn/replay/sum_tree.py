"""The paper's sum tree. A leaf holds an item's mass, `p ** alpha`, and a parent its children's sum.

A node has eight children, which fill one cache line, so a million leaves are seven levels deep.
A batch moves through the tree level by level, which lets its cache misses overlap. Parents are
always recomputed from their children, so rounding errors never build up.
"""

import numpy as np
from numba import uint64

from per_dqn.jit import aligned_zeros, all_below, kernel, prefetch, subroutine

FANOUT = 8
OUTSIDE = "every slot must lie inside the tree and come with one value"
_ROOT = FANOUT - 1  # Nodes are numbered level by level from here, so siblings share a cache line.
_MAX_MASS = 1e290  # Keeps the sum of any buffer finite.


class SumTree:
    """`sums` has every node. `maxima` has only the parents, each with its largest leaf."""

    def __init__(self, capacity: int) -> None:
        first_leaf = width = FANOUT
        while width < capacity:
            first_leaf, width = first_leaf + width, width * FANOUT
        self.sums = aligned_zeros(first_leaf + capacity + FANOUT)
        self.maxima = aligned_zeros(first_leaf)
        self._first_leaf, self._scratch = first_leaf, np.empty(0)

    @property
    def masses(self) -> np.ndarray:
        return self.sums[self._first_leaf : -FANOUT]

    @property
    def largest(self) -> float:
        return self.maxima.item(_ROOT)

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Where a slot repeats, its last mass counts."""
        if not _set(self.sums, self.maxima, slots, masses):
            raise IndexError(OUTSIDE)

    def fill(self, slots: np.ndarray, mass: float) -> None:
        if not fill(self.sums, self.maxima, slots, mass):
            raise IndexError(OUTSIDE)

    def set_to_largest(self, slots: np.ndarray, otherwise: float) -> None:
        """Give these slots the largest mass, or `otherwise` if no slot has any."""
        if not set_to_largest(self.sums, self.maxima, slots, otherwise):
            raise IndexError(OUTSIDE)

    def find(self, points: np.ndarray, size: int) -> np.ndarray:
        """The slots at which the running sum of masses passes `points * total`.

        If no slot has any mass, the first `size` count as equal, here and in `probabilities`.
        """
        slots = np.empty(count := len(points), np.int64)
        if len(self._scratch) < count + FANOUT:
            self._scratch = np.empty(count + FANOUT)
        descend(self.sums, self._first_leaf, size, points, self._scratch, slots)
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        """P(i): each slot's mass over the total."""
        found = np.empty(len(slots))
        normalize(self.sums, self._first_leaf, size, slots, found)
        return found


@kernel
def _set(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> bool:
    if not can_set(sums, maxima, slots, masses):
        return False
    for i, slot in enumerate(slots):
        set_leaf(sums, maxima, slot, max(masses[i], 0.0))
    recompute_parents(sums, maxima, slots)
    return True


@kernel
def fill(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray, mass: float) -> bool:
    return _fill(sums, maxima, slots, mass)


@kernel
def set_to_largest(
    sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray, otherwise: float
) -> bool:
    return _fill(sums, maxima, slots, maxima[_ROOT] or otherwise)


@subroutine
def _fill(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray, mass: float) -> bool:
    if not can_set(sums, maxima, slots, slots):
        return False
    for slot in slots:
        set_leaf(sums, maxima, slot, mass)
    recompute_parents(sums, maxima, slots)
    return True


@subroutine
def can_set(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray, values: np.ndarray) -> bool:
    return len(values) == len(slots) and all_below(slots, len(sums) - len(maxima) - FANOUT)


@subroutine
def set_leaf(sums: np.ndarray, maxima: np.ndarray, slot: int, mass: float) -> None:
    sums[uint64(len(maxima) + slot)] = min(mass, _MAX_MASS)


@subroutine
def recompute_parents(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray) -> None:
    first_leaf = start = len(maxima)
    shift = 0
    while start > _ROOT:
        child_maxima = sums if start == first_leaf else maxima
        below, start, shift, previous = start, start // FANOUT + _ROOT - 1, shift + 3, -1
        for slot in slots:
            node = slot >> shift
            if node != previous:  # Stratified batches are sorted, so shared parents are adjacent.
                first, parent = below + node * FANOUT, uint64(start + node)
                sums[parent], maxima[parent] = _sum_and_max(sums, child_maxima, first)
                previous = node


@subroutine
def _sum_and_max(sums: np.ndarray, maxima: np.ndarray, first: int) -> tuple[float, float]:
    total = largest = 0.0
    for child in range(FANOUT):
        index = uint64(first + child)  # Unsigned, to skip the test for a negative index.
        total += sums[index]
        largest = maxima[index] if maxima[index] > largest else largest
    return total, largest


@subroutine
def _first_child(node: int) -> int:
    return (node - _ROOT + 1) * FANOUT


@kernel
def descend(
    sums: np.ndarray,
    first_leaf: int,
    size: int,
    points: np.ndarray,
    scratch: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """From the root, go to the child that holds the target, and take off the sums before it."""
    if not sums[_ROOT]:
        for i, point in enumerate(points):
            nodes[i] = int(point * size)
        return
    # `passed[c]` sums the children before c. Looking it up spares a branch that would mispredict.
    passed, targets = scratch[:FANOUT], scratch[FANOUT:]
    passed[0] = 0.0
    for i in range(len(nodes)):
        nodes[i], targets[i] = _ROOT, points[i] * sums[_ROOT]
    start = _ROOT
    while start < first_leaf:
        start = _first_child(start)
        for i in range(len(nodes)):
            first, target = _first_child(nodes[i]), targets[i]
            child, running = 0, 0.0
            for sibling in range(FANOUT - 1):
                running += sums[uint64(first + sibling)]
                passed[sibling + 1] = running
                child += running <= target
            target -= passed[uint64(child)]
            while sums[uint64(first + child)] == 0.0 and child > 0:
                child, target = child - 1, targets[i]  # Rounding overshot: keep to the last mass.
            nodes[i], targets[i] = first + child, target
            if start < first_leaf:
                prefetch(sums, _first_child(nodes[i]) * 8)
    for i in range(len(nodes)):
        nodes[i] -= first_leaf


@kernel
def normalize(
    sums: np.ndarray, first_leaf: int, size: int, slots: np.ndarray, out: np.ndarray
) -> None:
    total = sums[_ROOT]
    for i, slot in enumerate(slots):
        if not 0 <= slot < min(size, len(sums) - first_leaf):
            out[i] = 0.0
        else:
            out[i] = sums[uint64(first_leaf + slot)] / total if total else 1.0 / size
