"""A recorded function as machine code: a table of kernels, which one native call runs through."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from per_dqn.fused import machine
from per_dqn.fused.graph import Node
from per_dqn.fused.kernels import Buffer
from per_dqn.fused.passes import ALIGNMENT
from per_dqn.fused.pipeline import Call, plan
from per_dqn.fused.table import Entry, Table


class Program:
    """`inputs` are the buffers that `bind` gives their memory. With threads, `table` is None."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Buffer], threads: int = 1) -> None:
        self._plan, self._buffers = plan(nodes, threads)
        memory = np.zeros(self._plan["bytes"] + ALIGNMENT, np.uint8)
        self._buffers.append(Buffer.of(memory[-memory.ctypes.data % ALIGNMENT :]))
        self._slots: dict[Buffer, list[tuple[np.ndarray, int, int]]] = {each: [] for each in inputs}
        self._addresses = machine.load(self._plan["texts"])
        self._stages = [[self._table(calls) for calls in stage] for stage in self._plan["stages"]]
        self.table = self._stages[0][0] if [*map(len, self._stages)] == [1] else None
        self.run: Callable[[], Any] = (  # True if an index was out of range.
            self.table.run if self.table else functools.partial(_in_threads, self._stages, threads)
        )

    def __str__(self) -> str:
        return self._plan["listing"]

    def bind(self, arrays: Sequence[np.ndarray]) -> None:
        """Read the inputs from these arrays, which are contiguous, from now on."""
        self.inputs = arrays  # The tables hold addresses, which keep nothing alive.
        for slots, array in zip(self._slots.values(), arrays, strict=True):
            for words, index, offset in slots:
                words[index] = array.ctypes.data + offset

    def _table(self, calls: Sequence[Call]) -> Table:
        entries = [Entry(self._addresses[function], [0] * len(at)) for function, at in calls]
        table, index = Table(entries, program=True), 0
        starts = [None if each.array is None else each.array.ctypes.data for each in self._buffers]
        for _, pointers in calls:
            index += 2
            for number, offset in pointers:
                if (start := starts[number]) is None:
                    self._slots[self._buffers[number]].append((table.words, index, offset))
                else:
                    table.words[index] = start + offset
                index += 1
        return table


@functools.cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """A forked child needs threads of its own."""
    return ThreadPoolExecutor(threads - 1)


def _in_threads(stages: Sequence[Sequence[Table]], threads: int) -> bool:
    pool = _pool(threads, os.getpid())
    for own, *others in stages:
        started = [pool.submit(other.run) for other in others]
        if any([own.run(), *(each.result() for each in started)]):
            return True
    return False
