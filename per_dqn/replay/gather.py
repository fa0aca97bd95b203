"""`take` for many arrays of any types, in one compiled call."""

from typing import Any

import numpy as np

from per_dqn.jit import copy_bytes, kernel, subroutine


class Gather:
    """Copies rows from the first array of each pair to the second. All are contiguous.

    A kernel pays for each array that it is passed, so this one gets a table of their addresses.
    """

    def __init__(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._pairs = pairs  # Keeps the memory that the table points to.
        table = [(rows.ctypes.data, out.ctypes.data, out[:1].nbytes) for rows, out in pairs]
        self._table = np.array(table, np.int64)

    def run(self, slots: np.ndarray) -> None:
        """The caller has checked that there is one valid slot for each row to fill."""
        _gather(self._table, slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gather, (self._pairs,)  # A copy's arrays lie elsewhere.


@kernel
def _gather(table: np.ndarray, slots: np.ndarray) -> None:
    for source, target, width in table:
        # A constant width turns each copy into one instruction.
        if width == 4:
            _copy_rows(source, target, 4, slots)
        elif width == 8:
            _copy_rows(source, target, 8, slots)
        else:
            _copy_rows(source, target, width, slots)


@subroutine
def _copy_rows(source: int, target: int, width: int, slots: np.ndarray) -> None:
    for i, slot in enumerate(slots):
        copy_bytes(target + i * width, source + slot * width, width)
