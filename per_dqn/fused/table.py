"""A list of native functions with their arguments, which one call from Python runs through."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from per_dqn import jit
from per_dqn.fused import machine

# Denormals are slow on x86, so in a program they count as zero. The caller gets its own mode back.
_FLUSH = """
    call void @llvm.x86.sse.stmxcsr(i8* %saved)
    store i32 40896, i32* %own_word
    call void @llvm.x86.sse.ldmxcsr(i8* %own)"""
_RESTORE = "call void @llvm.x86.sse.ldmxcsr(i8* %saved)"
# In memory, an entry is a function's address, the entry's length, and the function's pointers.
_RUNNER = """
declare void @llvm.x86.sse.stmxcsr(i8*)
declare void @llvm.x86.sse.ldmxcsr(i8*)
define i32 {name}(i64* %table) nounwind {{
entry:
    %saved_word = alloca i32
    %own_word = alloca i32
    %saved = bitcast i32* %saved_word to i8*
    %own = bitcast i32* %own_word to i8*
    {flush}
    br label %next
next:
    %at = phi i64* [%table, %entry], [%following, %run]
    %done = phi i32 [0, %entry], [%number, %run]
    %address = load i64, i64* %at
    %is_end = icmp eq i64 %address, 0
    br i1 %is_end, label %end, label %run
run:
    %number = add i32 %done, 1
    %length_at = getelementptr i64, i64* %at, i64 1
    %length = load i64, i64* %length_at
    %following = getelementptr i64, i64* %at, i64 %length
    %first = getelementptr i64, i64* %at, i64 2
    %pointers = bitcast i64* %first to i8**
    %kernel = inttoptr i64 %address to i1 (i8**)*
    %failed = call i1 %kernel(i8** %pointers)
    br i1 %failed, label %end, label %next
end:
    %result = phi i32 [0, %next], [%number, %run]
    {restore}
    ret i32 %result
}}"""
# How a kernel's result says that it has failed, by the result's type.
_FAILURES = {"bool": ("i8", "eq"), "int64": ("i64", "slt")}


class Entry(NamedTuple):
    """A function that takes its pointers in an array, and returns whether it has failed."""

    function: int
    pointers: Sequence[int]
    owners: Any = None  # Addresses keep nothing alive.


class Table:
    """`run()` stops at an entry that fails, and gives its number, from 1. Otherwise it gives 0.

    A `program` only computes: it flushes denormals, and lets Python's other threads run.
    """

    def __init__(self, entries: Sequence[Entry], program: bool = False) -> None:
        rows = ([entry.function, 2 + len(entry.pointers), *entry.pointers] for entry in entries)
        self.words = np.array([*(word for row in rows for word in row), 0], np.int64)
        flushes = program and machine.IS_X86
        text = _RUNNER.format(name=machine.NAME, flush=_FLUSH * flushes, restore=_RESTORE * flushes)
        (self._runner,) = machine.load([text])
        kind = ctypes.CFUNCTYPE if program else ctypes.PYFUNCTYPE
        start = ctypes.c_void_p(self.words.ctypes.data)
        self.run: Callable[[], int] = functools.partial(kind(ctypes.c_int)(self._runner), start)
        vars(self.run)["owners"] = self.words, entries  # It may outlive the table.

    def entry(self, owner: Any) -> Entry:
        """This table as one entry of another. `owner` keeps alive what it points to."""
        return function_entry(self._runner, [np.array(self.words.ctypes.data)], owner=owner)


def kernel_entry(call: jit.Call) -> Entry:
    """It fails if the kernel returns False, or a negative number."""
    address, words, result = jit.native_form(call)
    return function_entry(address, words, result, call)


def function_entry(
    address: int, words: Sequence[np.ndarray], result: str | None = None, owner: Any = None
) -> Entry:
    """Calls a function with what the words hold by then. It fails unless that returns 0.

    With a type of `result`, the function is Numba's, and first takes a place for that.
    """
    kinds = tuple("double" if word.dtype.kind == "f" else "i64" for word in words)
    pointers = [address, *(word.ctypes.data for word in words)]
    return Entry(_adapter(kinds, result), pointers, (words, owner))


@functools.cache
def _adapter(kinds: tuple[str, ...], result: str | None) -> int:
    lines = ["%result = alloca i64", "%error = alloca i64", "%address = load i8*, i8** %pointers"]
    arguments = [("i64*", "%result"), ("i64*", "%error")] if result else []
    for n, kind in enumerate(kinds):
        lines += [
            f"%slot{n} = getelementptr i8*, i8** %pointers, i64 {n + 1}",
            f"%pointer{n} = load i8*, i8** %slot{n}",
            f"%typed{n} = bitcast i8* %pointer{n} to {kind}*",
            f"%word{n} = load {kind}, {kind}* %typed{n}",
        ]
        arguments.append((kind, f"%word{n}"))
    lines += [
        f"%callee = bitcast i8* %address to i32 ({', '.join(kind for kind, _ in arguments)})*",
        f"%status = call i32 %callee({', '.join(map(' '.join, arguments))})",
    ]
    if result in _FAILURES:
        kind, test = _FAILURES[result]
        lines += [f"%place = bitcast i64* %result to {kind}*", f"%x = load {kind}, {kind}* %place"]
        lines.append(f"%failed = icmp {test} {kind} %x, 0")
    else:  # Numba's kernels raise nothing, and their status for "returned None" is negative.
        lines.append("%failed = icmp sgt i32 %status, 0")
    head = f"define i1 {machine.NAME}(i8** %pointers) nounwind {{"
    return machine.load(["\n".join([head, *lines, "ret i1 %failed", "}"])])[0]
