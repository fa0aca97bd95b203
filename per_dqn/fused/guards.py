"""The Python state that a recording relied on, and a quick check that none of it has changed."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import attrgetter
from types import CellType
from typing import Any

import numpy as np
from torch import Tensor

from per_dqn.fused import machine

ABSENT = object()
_VERSION = object.__basicsize__ + 8  # Where a dict has it, behind its length.

# A probe is a C function, its two arguments and what it returned. With no function, the first
# argument is an address to read. In Python, a few hundred of these would cost as much as an update.
Probe = tuple[int, int, int, int]
_CHECK = f"""
define i32 {machine.NAME}([4 x i64]* %table) nounwind {{
entry:
    br label %next
next:
    %at = phi [4 x i64]* [%table, %entry], [%following, %compare]
    %following = getelementptr [4 x i64], [4 x i64]* %at, i64 1
    %probe = load [4 x i64], [4 x i64]* %at
    %function = extractvalue [4 x i64] %probe, 0
    %first = extractvalue [4 x i64] %probe, 1
    %second = extractvalue [4 x i64] %probe, 2
    %expected = extractvalue [4 x i64] %probe, 3
    switch i64 %function, label %call [i64 0, label %read i64 -1, label %same]
read:
    %address = inttoptr i64 %first to i64*
    %word = load i64, i64* %address
    br label %compare
call:
    %callee = inttoptr i64 %function to i64 (i64, i64)*
    %returned = call i64 %callee(i64 %first, i64 %second)
    br label %compare
compare:
    %found = phi i64 [%word, %read], [%returned, %call]
    %is_same = icmp eq i64 %found, %expected
    br i1 %is_same, label %next, label %changed
same:
    ret i32 1
changed:
    ret i32 0
}}"""
_DICT_SIZE, _DICT_ITEM, _LIST_SIZE, _LIST_ITEM = (
    ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    for name in ("PyDict_Size", "PyDict_GetItem", "PyList_Size", "PyList_GetItem")
)


class Fact:
    """Something that was read. `probes` tells from its value how native code can check it."""

    def __init__(
        self,
        label: str,
        read: Callable[[], Any],
        write: Callable[[Any], None],
        probes: Callable[[Any], Iterable[Probe | None]] = lambda _value: [None],
    ) -> None:
        self.label, self.read, self.write, self.probes = label, read, write, probes
        self.value = read()

    def holds(self) -> bool:
        now = self.read()
        return now == self.value if type(now) is bytes else _same(now, self.value)


def entry(label: str, space: dict[Any, Any], key: Any, owner: Any) -> Fact:
    def probes(value: Any) -> list[Probe]:
        return [(_DICT_ITEM, id(space), id(key), 0 if value is ABSENT else id(value))]

    return Fact(label, partial(space.get, key, ABSENT), partial(_write, space, owner, key), probes)


def keys(label: str, space: dict[Any, Any], owner: Any) -> Fact:
    def keep_only(old: tuple[Any, ...]) -> None:
        for key in space.keys() - set(old):
            _write(space, owner, key, ABSENT)

    return Fact(
        label, lambda: tuple(space), keep_only, lambda old: [(_DICT_SIZE, id(space), 0, len(old))]
    )


def items(label: str, values: list[Any]) -> Fact:
    def probes(old: tuple[Any, ...]) -> list[Probe]:
        each = [(_LIST_ITEM, id(values), index, id(value)) for index, value in enumerate(old)]
        return [(_LIST_SIZE, id(values), 0, len(old)), *each]

    return Fact(label, lambda: tuple(values), partial(values.__setitem__, slice(None)), probes)


def cell(label: str, place: CellType) -> Fact:
    read, write = (partial(each, place, "cell_contents") for each in (getattr, setattr))
    return Fact(label, read, write, lambda value: [_word(id(place), id(value), 3)])


def slot(label: str, owner: Any, name: str) -> Fact:
    return Fact(
        label, partial(getattr, owner, name, ABSENT), partial(object.__setattr__, owner, name)
    )


def contents(label: str, array: np.ndarray) -> Fact:
    def write(old: bytes) -> None:
        array[...] = np.frombuffer(old, array.dtype).reshape(array.shape)

    return Fact(label, array.tobytes, write)


def memory(label: str, tensor: Tensor) -> Fact:
    """Compiled code reads a tensor by its address, which `tensor.data = ...` changes."""
    alias, storage = tensor.detach(), tensor.untyped_storage()

    def probes(_address: int) -> list[Probe | None]:
        return [_word(tensor._cdata, storage._cdata), _word(storage._cdata, storage.data_ptr())]

    return Fact(label, tensor.data_ptr, lambda _address: setattr(tensor, "data", alias), probes)


def trainable(tensors: list[Tensor]) -> Fact:
    def write(old: bytes) -> None:
        for tensor, flag in zip(tensors, old, strict=True):
            tensor.requires_grad_(bool(flag))

    flags = attrgetter("requires_grad")
    return Fact("which weights are frozen", lambda: bytes(map(flags, tensors)), write)


def _word(structure: int, value: int, words: int = 5) -> Probe | None:
    """The field that holds this pointer, among the first few of a C structure."""
    fields = list((ctypes.c_size_t * words).from_address(structure))
    return (0, structure + 8 * fields.index(value), 0, value) if value in fields else None


class Guards:
    """Takes the facts as they are now."""

    def __init__(self, facts: list[Fact]) -> None:
        self._facts = facts
        self._versions: dict[int, int] = {}
        self._arm()

    def hold(self) -> bool:
        if self._check() and (not self._slow or all(map(Fact.holds, self._slow))):
            return True
        if self.changed():
            return False
        self._arm()  # What has changed is something else in a dict, or a number for an equal one.
        return True

    def changed(self) -> str | None:
        return next((fact.label for fact in self._facts if not fact.holds()), None)

    def _arm(self) -> None:
        """A dict's version stands for all its entries, until that has raised a false alarm."""
        table: dict[Probe, None] = {}
        self._slow = []
        for fact in self._facts:
            fact.value = fact.read()
            if not all(probes := list(fact.probes(fact.value))):
                self._slow.append(fact)
            for probe in filter(None, probes):
                if probe[0] in (_DICT_SIZE, _DICT_ITEM) and _has_versions():
                    now = _version(probe[1])
                    if self._versions.setdefault(probe[1], now) == now:
                        probe = 0, probe[1] + _VERSION, 0, now
                table[probe] = None
        self._table = np.array([*sorted(table), (-1, 0, 0, 0)], np.int64)
        check = ctypes.PYFUNCTYPE(ctypes.c_int)(machine.load([_CHECK])[0])
        self._check = partial(check, ctypes.c_void_p(self._table.ctypes.data))


def _version(address: int) -> int:
    return ctypes.c_int64.from_address(address + _VERSION).value


@cache
def _has_versions() -> bool:
    """Whether every write to a dict shows in its version (PEP 509), as up to Python 3.13."""
    owner: Any = type("Owner", (), {})()
    space, versions = vars(owner), set()
    for number in range(100):  # Long enough for the interpreter to take its shortcuts.
        owner.number = number
        versions.add(_version(id(space)))
    return len(versions) == 100


def _same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_same, now, before))
    return type(now) in (int, float, str) and now == before


def _write(space: dict[Any, Any], owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, type) and value is ABSENT:  # A class caches its lookups, and must be told.
        delattr(owner, key)
    elif isinstance(owner, type):
        setattr(owner, key, value)
    elif value is ABSENT:
        space.pop(key, None)
    else:
        space[key] = value
