"""What compiled code assumes of a tensor: where its numbers lie, and how autograd treats it.

Asking torch would take a tenth of an update, so probes read its C++ structures. Where each field
lies is found by experiment. If a version of torch hides one, the fact is checked in Python.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from per_dqn.fused.guards import Fact, Probe, word

_WORDS = 24  # No more than a tensor's structure has.
_MOST_AXES = 5  # The sizes and strides of more lie elsewhere.


class _Fields(NamedTuple):
    """Distances in words, from the start of the structure that holds each."""

    storage: int
    data: int  # In the storage.
    sizes: int
    strides: int
    offset: int
    autograd: int
    requires_grad: int  # In what `autograd` points to.
    hooks: list[int]  # In the Python object.


def tensor_fact(label: str, tensor: Tensor) -> Fact:
    alias = tensor.detach()  # It also keeps alive what the probes read.

    def read() -> tuple[Any, ...]:
        geometry = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        return *geometry, tensor.requires_grad, *hooks

    def write(old: tuple[Any, ...]) -> None:
        tensor.data = alias
        tensor.requires_grad_(old[3])

    return Fact(label, read, write, lambda _: _probes(tensor))


def _probes(tensor: Tensor) -> list[Probe | None]:
    if not (at := _fields()) or tensor.dim() > _MOST_AXES:
        return [None]
    axes = [first + axis for first in (at.sizes, at.strides) for axis in range(tensor.dim())]
    places = [(tensor._cdata, n) for n in (at.storage, at.offset, at.autograd, *axes)]
    places += [(tensor.untyped_storage()._cdata, at.data), *((id(tensor), n) for n in at.hooks)]
    if autograd := _read(tensor._cdata, at.autograd):
        places.append((autograd, at.requires_grad))
    return [word(structure + 8 * distance) for structure, distance in places]


def _read(structure: int, distance: int) -> int:
    return word(structure + 8 * distance)[3]


def _words(structure: int, count: int = _WORDS) -> list[int]:
    return [_read(structure, distance) for distance in range(count)]


@functools.cache
def _fields() -> _Fields | None:
    with torch.inference_mode(False):
        tensor = torch.empty(999, dtype=torch.float32, device="cpu").as_strided([11], [17], 23)
        tensor, storage = tensor.detach(), tensor.untyped_storage()
    plain = _words(tensor._cdata)
    tensor.requires_grad_()
    try:
        (autograd,) = (n for n, x in enumerate(_words(tensor._cdata)) if x and not plain[n])

        def is_the_flag(distance: int) -> bool:
            pointer = _read(tensor._cdata, autograd)
            tensor.requires_grad_(False)
            off = _read(pointer, distance)
            tensor.requires_grad_(True)
            return off != _read(pointer, distance)

        flag = next(filter(is_the_flag, range(_WORDS)))
        tensor.register_hook(abs)
        tensor.register_post_accumulate_grad_hook(print)
        own = _words(id(tensor), torch._C.TensorBase.__basicsize__ // 8)
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        return _Fields(
            plain.index(storage._cdata),
            _words(storage._cdata, 5).index(storage.data_ptr()),
            plain.index(11),
            plain.index(17),
            plain.index(23),
            autograd,
            flag,
            [own.index(each) for each in (tensor._cdata, *map(id, hooks))],
        )
    except (ValueError, StopIteration):
        return None
