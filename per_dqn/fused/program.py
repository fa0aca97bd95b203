"""A recorded function as machine code: a table of kernels, which one native call runs through."""

import ctypes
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

# Each entry of a table is a kernel's address, the entry's length, and the kernel's pointers.
# Denormals are slow on x86, so they count as zero here, and the caller gets its own mode back.
_FLUSHING = """
    call void @llvm.x86.sse.stmxcsr(i8* %saved)
    store i32 40896, i32* %own_word
    call void @llvm.x86.sse.ldmxcsr(i8* %own)"""
_RUNNER = f"""
declare void @llvm.x86.sse.stmxcsr(i8*)
declare void @llvm.x86.sse.ldmxcsr(i8*)
define i32 {machine.NAME}(i64* %table) nounwind {{
entry:
    %saved_word = alloca i32
    %own_word = alloca i32
    %saved = bitcast i32* %saved_word to i8*
    %own = bitcast i32* %own_word to i8*
    {_FLUSHING * machine.IS_X86}
    br label %next
next:
    %at = phi i64* [%table, %entry], [%following, %run]
    %address = load i64, i64* %at
    %is_end = icmp eq i64 %address, 0
    br i1 %is_end, label %end, label %run
run:
    %length_at = getelementptr i64, i64* %at, i64 1
    %length = load i64, i64* %length_at
    %following = getelementptr i64, i64* %at, i64 %length
    %first = getelementptr i64, i64* %at, i64 2
    %pointers = bitcast i64* %first to i8**
    %kernel = inttoptr i64 %address to i1 (i8**)*
    %failed = call i1 %kernel(i8** %pointers)
    br i1 %failed, label %end, label %next
end:
    %result = phi i32 [0, %next], [1, %run]
    {"call void @llvm.x86.sse.ldmxcsr(i8* %saved)" * machine.IS_X86}
    ret i32 %result
}}"""


class Program:
    """`inputs` are the buffers that `bind` gives their memory."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Buffer], threads: int = 1) -> None:
        self._plan, self._buffers = plan(nodes, threads)
        memory = np.zeros(self._plan["bytes"] + ALIGNMENT, np.uint8)
        self._buffers.append(Buffer.of(memory[-memory.ctypes.data % ALIGNMENT :]))
        self._slots: dict[Buffer, list[tuple[np.ndarray, int, int]]] = {each: [] for each in inputs}
        self._tables: list[np.ndarray] = []
        self._runner, *self._addresses = machine.load([_RUNNER, *self._plan["texts"]])
        stages = [[self._table(calls) for calls in stage] for stage in self._plan["stages"]]
        self.run: Callable[[], Any] = stages[0][0]  # True if an index was out of range.
        if len(stages) > 1 or len(stages[0]) > 1:
            self.run = functools.partial(_in_threads, stages, threads)

    def __str__(self) -> str:
        return self._plan["listing"]

    def bind(self, arrays: Sequence[np.ndarray]) -> None:
        """Read the inputs from these arrays, which are contiguous, from now on."""
        self._bound = arrays  # The tables hold addresses, which keep nothing alive.
        for slots, array in zip(self._slots.values(), arrays, strict=True):
            for table, index, offset in slots:
                table[index] = array.ctypes.data + offset

    def _table(self, calls: Sequence[Call]) -> Callable[[], int]:
        table, index = np.zeros(sum(2 + len(pointers) for _, pointers in calls) + 1, np.int64), 0
        for function, pointers in calls:
            table[index : index + 2] = self._addresses[function], 2 + len(pointers)
            index += 2
            for number, offset in pointers:
                if (buffer := self._buffers[number]).array is None:
                    self._slots[buffer].append((table, index, offset))
                else:
                    table[index] = buffer.array.ctypes.data + offset
                index += 1
        self._tables.append(table)
        call = ctypes.CFUNCTYPE(ctypes.c_int)(self._runner)
        return functools.partial(call, ctypes.c_void_p(table.ctypes.data))


@functools.cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """A forked child needs threads of its own."""
    return ThreadPoolExecutor(threads - 1)


def _in_threads(stages: Sequence[Sequence[Callable[[], int]]], threads: int) -> bool:
    pool = _pool(threads, os.getpid())
    for own, *others in stages:
        started = [pool.submit(other) for other in others]
        if any([own(), *(each.result() for each in started)]):
            return True
    return False
