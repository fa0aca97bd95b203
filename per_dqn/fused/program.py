"""Kernel calls that are recorded once and replayed in a single call from Python.

Python decides what a step consists of, and pays for it only once. Each kernel is compiled and
cached by itself, so a run compiles those that it uses, and agents share them.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from per_dqn.fused.refusal import NotFusable
from per_dqn.jit import unlocked

_WORD = ir.IntType(64)
_MOST_WORDS = 80
_ADDRESS, _CAN_REFUSE, _LENGTH, _HEADER = range(4)  # The words that precede a call's arguments.


class Call(NamedTuple):
    words: list[int]
    arguments: tuple[Any, ...]  # Keeps the memory that the words point to.
    lanes: tuple["Program", ...] = ()  # In place of words: programs that run at the same time.


# Calls, and then the array that they fill: `outputs = yield from forward(x)`.
Giving = Generator[Call, None, np.ndarray]


def call(function: Any, *arguments: Any, strided: bool = False) -> Call:
    """Record a call on arrays, integers and `numbers`. It sees their contents as they will be.

    With `strided`, one compiled version serves arrays of every layout.
    """
    types = tuple(_type_of(argument, strided) for argument in arguments)
    words = [word for argument in arguments for word in _words(argument)]
    return Call([*_entry(function, types, len(words)), len(words), *words], arguments)


def numbers(**values: float) -> Any:
    """Named floats for a recorded call: attributes in Python, and a record in the kernel."""
    return _structure(*values)(**values)


@functools.cache
def _structure(*names: str) -> type:
    fields = [(name, ctypes.c_double) for name in names]
    return type("Numbers", (ctypes.Structure,), {"_fields_": fields})


def side_by_side(lanes: Iterable[Iterable[Call]]) -> Call:
    """Each lane gets a thread. None may write what another one touches, or refuse."""
    return Call([], (), tuple(map(Program, lanes)))


class Program:
    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = list(calls)
        self._stages: list[Callable[[], bool]] = []
        for lanes, plain in itertools.groupby(self._calls, lambda recorded: recorded.lanes):
            words = [word for recorded in plain for word in recorded.words] + [0] * _MOST_WORDS
            in_turn = functools.partial(_run, np.array(words, np.int64))
            self._stages.append(functools.partial(_run_lanes, lanes) if lanes else in_turn)

    def run(self) -> bool:
        """False if a kernel returned False, in which case the later ones did not run."""
        for stage in self._stages:  # noqa: SIM110 (A generator would cost as much as acting does.)
            if not stage():
                return False
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fused learner can't be copied or pickled; copy its state_dict()")


def _run_lanes(lanes: tuple[Program, ...]) -> bool:
    others = _threads(os.getpid()).map(Program.run, lanes[1:])
    return all([lanes[0].run(), *others])


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so needs a pool of its own."""
    return ThreadPoolExecutor(os.cpu_count(), "per-dqn")


@unlocked
def _run(words: np.ndarray) -> bool:
    at = 0
    while words[at + _ADDRESS]:
        if not _jump(words, at) and words[at + _CAN_REFUSE]:
            return False
        at += _HEADER + words[at + _LENGTH]
    return True


@intrinsic
def _jump(_typing: Any, words: Any, at: Any) -> Any:
    """Call a kernel with `_MOST_WORDS` arguments. C's conventions let it ignore the surplus."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        first = builder.gep(context.make_array(words)(context, builder, args[0]).data, [args[1]])
        address, *arguments = (
            builder.load(builder.gep(first, [_WORD(offset)]))
            for offset in (_ADDRESS, *range(_HEADER, _HEADER + _MOST_WORDS))
        )
        result, exception = (cgutils.alloca_once_value(builder, _WORD(0)) for _ in range(2))
        arguments = [result, exception, *arguments]
        prototype = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)
        return builder.icmp_unsigned("!=", builder.load(result), _WORD(0))

    return numba.boolean(words, numba.int64), generate


@functools.cache
def _entry(function: Any, types: tuple[Any, ...], length: int) -> tuple[int, bool]:
    """The address of the kernel's machine code, and whether it returns a verdict."""
    function.compile(types)
    compiled = function.overloads[types]
    returned = compiled.signature.return_type
    expected = compiled.target_context.call_conv.get_function_type(returned, types).args[2:]
    if not (
        len(expected) == length <= _MOST_WORDS
        and all(kind == _WORD or kind.is_pointer for kind in expected)
    ):
        raise NotFusable(f"Numba passes the arguments of {function.__name__} in an unknown way")
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return address, returned == numba.boolean


def _type_of(argument: Any, strided: bool) -> Any:
    if isinstance(argument, np.ndarray):
        layout = "A" if strided or not argument.flags.c_contiguous else "C"
        return _array_type(argument.dtype, argument.ndim, layout)
    if isinstance(argument, ctypes.Structure):
        return numba.from_dtype(np.dtype(type(argument)))
    return numba.int64


@functools.cache
def _array_type(dtype: np.dtype, dimensions: int, layout: str) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), dimensions, layout)


def _words(argument: Any) -> list[int]:
    if isinstance(argument, np.ndarray):  # Numba's array, without an owner.
        header = 0, 0, argument.size, argument.itemsize, argument.ctypes.data
        return [*header, *argument.shape, *argument.strides]
    if isinstance(argument, ctypes.Structure):
        return [ctypes.addressof(argument)]
    return [int(argument)]
