"""A tree of sums and maxima over non-negative masses.

A node has eight children, which fill one cache line, so a million leaves are seven levels deep.
A batch moves through the tree level by level, which lets its cache misses overlap. Parents are
always recomputed from their children, so rounding errors never build up.
"""

import numpy as np
from numba import uint64

from per_dqn.jit import kernel, prefetch, subroutine

_FANOUT = 8


class SumTree:
    def __init__(self, capacity: int) -> None:
        widths = [capacity]
        while len(widths) == 1 or widths[-1] > 1:
            widths.append(-(-widths[-1] // _FANOUT))
        # Level k begins at starts[k]: the leaves are level 0, and the root is the last.
        self._starts = np.cumsum([0] + [-(-width // _FANOUT) * _FANOUT for width in widths])
        self._root = int(self._starts[-2])
        self._sums = _aligned_zeros(self._starts[-1])
        self._maxima = _aligned_zeros(self._starts[-1])  # The leaves' part is never touched.
        self.masses = self._sums[:capacity]

    @property
    def total(self) -> float:
        return self._sums.item(self._root)

    @property
    def largest(self) -> float:
        return self._maxima.item(self._root)

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Write masses. Where a slot repeats, its last mass wins."""
        if not set_masses(self._sums, self._maxima, self._starts, len(self.masses), slots, masses):
            raise IndexError("every slot must lie inside the tree and come with one mass")

    def find(self, points: np.ndarray) -> np.ndarray:
        """The slots at these shares of the total. A slot without mass is never returned."""
        slots = np.empty(len(points), np.int64)
        find_slots(self._sums, self._starts, points.astype(float), slots)
        return slots

    def shares(self, slots: np.ndarray) -> np.ndarray:
        """Each slot's mass as a share of the total."""
        shares = np.empty(len(slots))
        fill_shares(self.masses, self._sums.item(self._root), slots, shares)
        return shares

    def __reduce__(self) -> tuple[object, ...]:
        # `masses` is a view, and a plain copy would cut it loose from the tree.
        return SumTree, (len(self.masses),), self.masses

    def __setstate__(self, masses: np.ndarray) -> None:
        self.set(np.arange(len(masses)), masses)


def _aligned_zeros(count: int) -> np.ndarray:
    padded = np.zeros(count + _FANOUT)
    skip = -padded.ctypes.data % 64 // padded.itemsize
    return padded[skip : skip + count]


@kernel
def set_masses(
    sums: np.ndarray,
    maxima: np.ndarray,
    starts: np.ndarray,
    capacity: int,
    slots: np.ndarray,
    masses: np.ndarray,
) -> bool:
    if len(masses) != len(slots):
        return False
    for slot in slots:
        if not 0 <= slot < capacity:
            return False
    for i in range(len(slots)):
        sums[slots[i]] = masses[i]
    for level in range(1, len(starts) - 1):
        child_maxima = sums if level == 1 else maxima
        previous = -1
        for slot in slots:
            node = slot >> (3 * level)
            if node != previous:  # Stratified batches are sorted, so shared parents are adjacent.
                first, parent = starts[level - 1] + node * _FANOUT, uint64(starts[level] + node)
                sums[parent], maxima[parent] = _sum_and_max(sums, child_maxima, first)
                previous = node
    return True


@subroutine
def _sum_and_max(sums: np.ndarray, maxima: np.ndarray, first: int) -> tuple[float, float]:
    total = largest = 0.0
    for child in range(_FANOUT):
        index = uint64(first + child)  # Unsigned, to skip the test for a negative index.
        total += sums[index]
        largest = maxima[index] if maxima[index] > largest else largest
    return total, largest


@kernel
def find_slots(
    sums: np.ndarray, starts: np.ndarray, targets: np.ndarray, nodes: np.ndarray
) -> None:
    for i in range(len(nodes)):
        nodes[i], targets[i] = 0, targets[i] * sums[starts[-2]]
    for level in range(len(starts) - 3, -1, -1):
        start, start_below = starts[level], starts[max(level - 1, 0)]
        for i in range(len(nodes)):
            first, target = start + nodes[i] * _FANOUT, targets[i]
            child, passed, running = 0, 0.0, 0.0
            for sibling in range(_FANOUT - 1):
                mass = sums[uint64(first + sibling)]
                running += mass
                child += running <= target
                passed += mass * (running <= target)  # A branch here could not be predicted.
            while child > 0 and sums[uint64(first + child)] == 0.0:
                child, passed = child - 1, 0.0  # Rounding overshot: keep to the last mass.
            nodes[i] = nodes[i] * _FANOUT + child
            targets[i] = target - passed
            prefetch(sums, (start_below + nodes[i] * _FANOUT) * 8)


@kernel
def fill_shares(masses: np.ndarray, total: float, slots: np.ndarray, shares: np.ndarray) -> None:
    for i, slot in enumerate(slots):
        shares[i] = masses[slot] / total if 0 <= slot < len(masses) else 0.0
