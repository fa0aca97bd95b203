"""A tree of sums and maxima over non-negative masses.

A node has eight children, which fill one cache line, so a million leaves are seven levels deep.
A batch moves through the tree level by level, which lets its cache misses overlap. Parents are
always recomputed from their children, so rounding errors never build up.
"""

from typing import Any

import numpy as np
from numba import uint64

from per_dqn.jit import Call, Leading, kernel, prefetch, subroutine

_FANOUT = 8
_ROOT = _FANOUT - 1  # Nodes are numbered level by level from here, so siblings share a line.
_MAX_MASS = 1e290  # Keeps the sum of any buffer finite.

Formula = tuple[float, float, float, float]  # low, high, offset, power
_AS_THEY_ARE = 0.0, np.inf, 0.0, 1.0


class SumTree:
    def __init__(self, capacity: int) -> None:
        first_leaf = width = _FANOUT
        while width < capacity:
            first_leaf, width = first_leaf + width, width * _FANOUT
        self._capacity, self._first_leaf = capacity, first_leaf
        self._sums = _aligned_zeros(first_leaf + capacity + _FANOUT)
        self._maxima = _aligned_zeros(first_leaf)  # A leaf is its own maximum.
        self.masses = self._sums[first_leaf : first_leaf + capacity]
        self._scratch = np.empty(0)

    @property
    def total(self) -> float:
        return self._sums.item(_ROOT)

    @property
    def largest(self) -> float:
        return self._maxima.item(_ROOT)

    def set(self, slots: np.ndarray, values: np.ndarray, formula: Formula = _AS_THEY_ARE) -> None:
        """Write the masses `(min(max(value, low), high) + offset) ** power`.

        Where a slot repeats, its last value wins.
        """
        if not _set(self._sums, self._maxima, self._capacity, slots, values, *formula):
            raise IndexError("every slot must lie inside the tree and come with one value")

    def set_to_largest(self, slots: np.ndarray, otherwise: float) -> None:
        """Give these slots the largest mass, or `otherwise` if no slot has any."""
        if not _set_to_largest(self._sums, self._maxima, self._capacity, slots, otherwise):
            raise IndexError("every slot must lie inside the tree")

    def find(self, points: np.ndarray, size: int) -> np.ndarray:
        """The slots at these shares of the total. A slot without mass is never returned.

        But if none has any, the first `size` slots count as equal, here and in `shares`.
        """
        slots = np.empty(count := len(points), np.int64)
        if len(self._scratch) < count + _FANOUT:
            self._scratch = np.empty(count + _FANOUT)
        _find(self._sums, self._first_leaf, size, points, self._scratch, slots)
        return slots

    def shares(self, slots: np.ndarray, size: int) -> np.ndarray:
        """Each slot's mass as a share of the total."""
        shares = np.empty(len(slots))
        _shares(self._sums, self._first_leaf, size, slots, shares)
        return shares

    def setting(self, slots: np.ndarray, values: np.ndarray, formula: Any) -> Call:
        return Call(_set, self._sums, self._maxima, self._capacity, slots, values, *formula)

    def setting_to_largest(self, slots: Leading, otherwise: float) -> Call:
        return Call(_set_to_largest, self._sums, self._maxima, self._capacity, slots, otherwise)

    def finding(
        self, points: np.ndarray, size: np.ndarray, slots: np.ndarray, shares: np.ndarray
    ) -> list[Call]:
        tree, scratch = (self._sums, self._first_leaf, size), np.empty(len(points) + _FANOUT)
        return [Call(_find, *tree, points, scratch, slots), Call(_shares, *tree, slots, shares)]

    def __reduce__(self) -> tuple[object, ...]:
        # `masses` is a view, and a plain copy would cut it loose from the tree.
        return SumTree, (self._capacity,), self.masses

    def __setstate__(self, masses: np.ndarray) -> None:
        self.set(np.arange(len(masses)), masses)


def _aligned_zeros(count: int) -> np.ndarray:
    padded = np.zeros(count + _FANOUT)
    skip = -padded.ctypes.data % 64 // padded.itemsize
    return padded[skip : skip + count]


@kernel
def _set(
    sums: np.ndarray,
    maxima: np.ndarray,
    capacity: int,
    slots: np.ndarray,
    values: np.ndarray,
    low: float,
    high: float,
    offset: float,
    power: float,
) -> bool:
    if len(values) != len(slots) or not all_below(slots, capacity):
        return False
    for i, slot in enumerate(slots):
        base = min(max(values[i], low), high) + offset
        mass = base if power == 1 else base**power
        sums[uint64(len(maxima) + slot)] = min(mass, _MAX_MASS)
    _recompute_parents(sums, maxima, slots)
    return True


@kernel
def _set_to_largest(
    sums: np.ndarray, maxima: np.ndarray, capacity: int, slots: np.ndarray, otherwise: float
) -> bool:
    if not all_below(slots, capacity):
        return False
    for slot in slots:
        sums[len(maxima) + slot] = maxima[_ROOT] or otherwise
    _recompute_parents(sums, maxima, slots)
    return True


@subroutine
def all_below(indices: np.ndarray, limit: int) -> bool:
    inside = True
    for index in indices:
        inside &= 0 <= index < limit
    return inside


@subroutine
def _recompute_parents(sums: np.ndarray, maxima: np.ndarray, slots: np.ndarray) -> None:
    first_leaf = start = len(maxima)
    shift = 0
    while start > _ROOT:
        child_maxima = sums if start == first_leaf else maxima
        below, start, shift, previous = start, start // _FANOUT + _ROOT - 1, shift + 3, -1
        for slot in slots:
            node = slot >> shift
            if node != previous:  # Stratified batches are sorted, so shared parents are adjacent.
                first, parent = below + node * _FANOUT, uint64(start + node)
                sums[parent], maxima[parent] = _sum_and_max(sums, child_maxima, first)
                previous = node


@subroutine
def _sum_and_max(sums: np.ndarray, maxima: np.ndarray, first: int) -> tuple[float, float]:
    total = largest = 0.0
    for child in range(_FANOUT):
        index = uint64(first + child)  # Unsigned, to skip the test for a negative index.
        total += sums[index]
        largest = maxima[index] if maxima[index] > largest else largest
    return total, largest


@subroutine
def _first_child(node: int) -> int:
    return (node - _ROOT + 1) * _FANOUT


@kernel
def _find(
    sums: np.ndarray,
    first_leaf: int,
    size: int,
    points: np.ndarray,
    scratch: np.ndarray,
    nodes: np.ndarray,
) -> None:
    if not sums[_ROOT]:
        for i, point in enumerate(points):
            nodes[i] = int(point * size)
        return
    # The sums of a node's first children go through memory, as a choice would become a branch.
    passed, targets = scratch[:_FANOUT], scratch[_FANOUT:]
    passed[0] = 0.0
    for i in range(len(nodes)):
        nodes[i], targets[i] = _ROOT, points[i] * sums[_ROOT]
    start = _ROOT
    while start < first_leaf:
        start = _first_child(start)
        for i in range(len(nodes)):
            first, target = _first_child(nodes[i]), targets[i]
            child, running = 0, 0.0
            for sibling in range(_FANOUT - 1):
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
def _shares(
    sums: np.ndarray, first_leaf: int, size: int, slots: np.ndarray, shares: np.ndarray
) -> None:
    total = sums[_ROOT]
    for i, slot in enumerate(slots):
        if not 0 <= slot < min(size, len(sums) - first_leaf):
            shares[i] = 0.0
        else:
            shares[i] = sums[uint64(first_leaf + slot)] / total if total else 1.0 / size
