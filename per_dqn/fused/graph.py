"""The compiler's picture of a function: a graph of a few primitives, on arrays of known shapes.

| Primitive | Meaning |
|---|---|
| `input`, `const`, `iota` | a block of memory, a number, and 0, 1, 2, ... |
| NumPy's names, `where`, `cast` | element by element, over equal shapes |
| `view` | a strided window: any transpose, reshape, slice or broadcast |
| `reduce` | the sum, product, maximum or minimum over the last axes, as in a matrix product |
| `assemble` | pieces written or added into windows: joins and padding, and the adjoint of `view` |
| `pick`, `put` | reading and writing at computed indices |
| `checked` | an index, which stops the program if it is out of range |
| `scan` | a linear recurrence along the first axis: see `networks/scan.py` |
| `store` | a write to memory that outlives the call |
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
BOOL, INT, FLOAT = "bool", "int64", "float32"
DTYPES = BOOL, "uint8", "int32", INT, FLOAT  # Mixing two gives the later one.

_COMPARISONS = "less", "less_equal", "equal", "not_equal"
_OF_FLOATS = "divide", "sqrt", "exp", "log", "sin", "cos", "power", "floor", "rint", "copysign"
_numbers = itertools.count()


def dense(shape: Sequence[int]) -> Shape:
    """The strides of C order. An axis of size 1 has stride 0, here and everywhere."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


class Window(NamedTuple):
    """Positions among another array's elements, which are counted in C order."""

    shape: Shape
    strides: Shape
    offset: int = 0

    def over(self, shape: Shape, strides: Shape, offset: int = 0) -> "Window | None":
        """The same positions where that array itself is strided, if strides can say so."""
        runs: list[list[int]] = []  # Sizes and strides from the inside out, merged where possible.
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= size
            elif size > 1:
                runs.append([size, stride])
        found, unit = [0] * len(self.shape), 1
        for size, stride in runs:
            lowest = highest = start = self.offset // unit % size
            for axis, (count, step) in enumerate(zip(self.shape, self.strides, strict=True)):
                move = abs(step) // unit % size * (1 if step > 0 else -1) * (count > 1)
                found[axis] += move * stride
                lowest += min(move, 0) * (count - 1)
                highest += max(move, 0) * (count - 1)
            if lowest < 0 or highest >= size:  # It would carry into the next axis.
                return None
            offset, unit = offset + start * stride, unit * size
        return Window(self.shape, tuple(found), offset)


@dataclass(eq=False, slots=True)
class Node:
    op: str
    shape: Shape
    dtype: str
    args: tuple["Node", ...] = ()
    attr: Any = None
    number: int = field(default_factory=_numbers.__next__)  # Nodes run in this order.

    def __add__(self, other: Any) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return self * -1

    def __lt__(self, other: Any) -> "Node":
        return apply("less", self, other)

    def __gt__(self, other: Any) -> "Node":
        return apply("less", other, self)

    __radd__, __rmul__ = __add__, __mul__

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def const(value: Any, shape: Shape = (), dtype: str | None = None) -> Node:
    dtype = dtype or {bool: BOOL, int: INT, float: FLOAT}[type(value)]
    with np.errstate(all="ignore"):
        return Node("const", shape, dtype, attr=np.array(value).astype(dtype).item())


def iota(shape: Shape, axis: int) -> Node:
    """Each element's index along the axis."""
    strides = tuple(int(each == axis % len(shape)) for each in range(len(shape)))
    return view(Node("iota", (shape[axis],), INT), shape, strides)


def cast(x: Any, dtype: str) -> Node:
    if not isinstance(x, Node):
        return const(x, (), dtype)
    if x.op == "const":
        return const(x.attr, x.shape, dtype)
    return x if x.dtype == dtype else Node("cast", x.shape, dtype, (x,))


def apply(op: str, *operands: Any) -> Node:
    """An operation on each element, with torch's broadcasting and promotion."""
    dtype = FLOAT if op in _OF_FLOATS else _promoted(operands)
    first, *rest = args = _broadcast([cast(operand, dtype) for operand in operands])
    known = [arg.attr if arg.op == "const" else None for arg in args]
    if None not in known:
        with np.errstate(all="ignore"):
            value = getattr(np, op)(*np.array(known, dtype))
        return const(value, first.shape, BOOL if op in _COMPARISONS else dtype)
    if op == "divide" and known[1] and abs(math.frexp(known[1])[0]) == 0.5:  # Else it would round.
        return first * (1 / known[1])
    if op in ("add", "multiply") and known[0] is not None:
        return apply(op, rest[0], first)
    if (op, known[-1]) in (("add", 0), ("subtract", 0), ("multiply", 1)):
        return first
    return Node(op, first.shape, BOOL if op in _COMPARISONS else dtype, args)


def where(condition: Node, a: Any, b: Any) -> Node:
    dtype = _promoted([a, b])
    args = _broadcast([cast(condition, BOOL), cast(a, dtype), cast(b, dtype)])
    return Node("where", args[0].shape, dtype, args)


def view(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    steps = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    window = Window(tuple(shape), steps, offset)
    if x.op == "const":
        return const(x.attr, window.shape, x.dtype)
    if x.op == "view" and (joined := window.over(*x.attr)):
        return view(x.args[0], *joined)
    if window == (x.shape, dense(x.shape), 0):
        return x
    return Node("view", window.shape, x.dtype, (x,), window)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return view(x, shape, dense(shape))


def permute(x: Node, order: Sequence[int]) -> Node:
    strides = dense(x.shape)
    return view(x, [x.shape[axis] for axis in order], [strides[axis] for axis in order])


def expand(x: Node, shape: Sequence[int]) -> Node:
    if x.shape == shape:
        return x
    return view(x, shape, (0,) * (len(shape) - len(x.shape)) + dense(x.shape))


def part(shape: Shape, axis: int, start: int, size: int, step: int = 1) -> Window:
    """The window of a slice along one axis."""
    sizes, strides = list(shape), list(dense(shape))
    offset = start * strides[axis]
    sizes[axis], strides[axis] = size, strides[axis] * step * (size > 1)
    return Window(tuple(sizes), tuple(strides), offset)


def reduce(op: str, x: Node, axes: Iterable[int]) -> Node:
    """The reduced axes stay, with size 1."""
    gone = sorted({axis % len(x.shape) for axis in axes}) if x.shape else []
    result = [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    if math.prod(result) == x.size:
        return x
    kept = [axis for axis in range(len(x.shape)) if axis not in gone]
    shape = tuple(x.shape[axis] for axis in kept)
    return reshape(Node("reduce", shape, x.dtype, (permute(x, kept + gone),), op), result)


def assemble(shape: Shape, pieces: Sequence[tuple[Window, Node]], adds: bool = False) -> Node:
    """The pieces, written in order, must cover the shape. With `adds`, all but the first add."""
    windows, nodes = zip(*(piece for piece in pieces if piece[1].size), strict=True)
    dtype = _promoted(nodes)
    if len(nodes) == 1:
        return cast(reshape(nodes[0], shape), dtype)
    return Node("assemble", shape, dtype, tuple(cast(x, dtype) for x in nodes), (windows, adds))


def placed(base: Node, window: Window, x: Node, adds: bool = False) -> Node:
    """`base`, with `x` written or added into one window."""
    return assemble(base.shape, [(Window(base.shape, dense(base.shape)), base), (window, x)], adds)


def checked(index: Node, size: int) -> Node:
    return Node("checked", index.shape, INT, (cast(index, INT),), size)


def pick(x: Node, indices: Sequence[Node]) -> Node:
    """`x[indices]`, with an index for every axis."""
    args = _broadcast([cast(index, INT) for index in indices])
    return Node("pick", args[0].shape, x.dtype, (x, *args))


def put(base: Node, indices: Sequence[Node], values: Any, adds: bool) -> Node:
    args = _broadcast([cast(values, base.dtype), *(cast(index, INT) for index in indices)])
    return Node("put", base.shape, base.dtype, (base, *args), adds)


def simplify(stores: Sequence[Node]) -> list[Node]:
    """What these stores need, in order and each once. Other stores are overwritten later."""
    needed, waiting = set(stores), list(stores)
    while waiting:
        fresh = set(waiting.pop().args) - needed
        needed |= fresh
        waiting += fresh
    kept: dict[Node, Node] = {}
    found: dict[Any, Node] = {}
    for node in sorted(needed, key=lambda node: node.number):
        args = tuple(kept[arg] for arg in node.args)
        if node.op == "store" and node not in stores:
            kept[node] = args[0]
        else:
            key = node.op, node.shape, node.dtype, args, node.attr
            kept[node] = found.get(key) or found.setdefault(key, replace(node, args=args))
    return list(found.values())


def _promoted(operands: Sequence[Any]) -> str:
    """A Python number widens the kind, from whole to float, but never the width."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Node)] or [BOOL]
    dtype = max(dtypes, key=DTYPES.index)
    kinds = set(map(type, operands))
    return FLOAT if float in kinds else INT if int in kinds and dtype == BOOL else dtype


def _broadcast(nodes: Sequence[Node]) -> tuple[Node, ...]:
    shapes = {node.shape for node in nodes}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return tuple(expand(node, shape) for node in nodes)
