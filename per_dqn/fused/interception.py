"""What a recording must see above the dispatcher, where torch's functions are still Python's."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from per_dqn.fused.purity import users_line
from per_dqn.fused.refusal import NotFusable

IN_PYTHON = "a tensor's value in Python"
_READERS = "item", "tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__", "__index__"


class Interception(TorchFunctionMode):
    """`numbers` are tensors that stand for Python's numbers, and so can't change in place."""

    def __init__(self, numbers: Sequence[Tensor]) -> None:
        super().__init__()
        self._numbers = {id(number): number for number in numbers}
        self._lines: list[tuple[int, str]] = []  # Each with autograd's count of nodes before it.
        # Whether the running call was given a list of tensors. If it makes a new tensor from that,
        # it reads them unseen.
        self.has_listed_tensors = False

    def line(self) -> str:
        """The user's line that is running, or whose gradient is."""
        if (node := torch._C._current_autograd_node()) and self._lines:
            after = bisect.bisect(self._lines, node._sequence_nr(), key=lambda entry: entry[0])
            if after and "AccumulateGrad" not in node.name():
                return f"the gradient of {self._lines[after - 1][1]}"
        return users_line()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _READERS:
            raise NotFusable(f"{users_line()} uses {IN_PYTHON}, as .item(), `if` and NumPy do")
        given = [*args, *kwargs.values()]
        on_numbers = {id(each) in self._numbers for each in _tensors(given)} == {True}
        if args and id(args[0]) in self._numbers and name.endswith("_") and name[0] != "_":
            func = getattr(Tensor, name[:-1])  # As `rate *= 0.1` makes a new number.
        if func is functional.one_hot:
            func = _one_hot
        if name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
            given = list(args[1])
        lists = [each for each in given if isinstance(each, list | tuple)]
        runs_more = name in ("backward", "grad")  # The lists are then not those of what it runs.
        self.has_listed_tensors = not runs_more and any(True for _ in _tensors(lists))
        before = torch._C._autograd._get_sequence_nr()
        result = func(*args, **kwargs)
        if not runs_more and torch._C._autograd._get_sequence_nr() > before:
            self._lines.append((before, users_line()))
        if on_numbers and isinstance(result, Tensor):
            self._numbers[id(result)] = result
        return result


class Choices(TorchFunctionMode):
    """Collects what `argmax` chooses among. One action says little of the values behind it.

    It then chooses among what `change` makes of them.
    """

    def __init__(self, change: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self._change = change
        self.values: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.argmax:
            self.values.append(args[0].clone())
            args = (self._change(args[0]), *args[1:]) if self._change else args
        return func(*args, **kwargs or {})


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own checks the classes in Python. A scatter checks them in the program."""
    if num_classes < 0 or input.dtype != torch.int64:
        return functional.one_hot(input, num_classes)
    return input.new_zeros((*input.shape, num_classes)).scatter(-1, input.unsqueeze(-1), 1)
