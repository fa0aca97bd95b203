"""Kernels: nests of loops over strided memory, each of which stores a few expressions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from per_dqn.fused.graph import Shape


@dataclass(eq=False)
class Buffer:
    """A block of memory. Without an array it is the program's own, or given with each call."""

    size: int
    dtype: str
    array: np.ndarray | None = None
    sparse: bool = False  # Whether many entries are zero, as behind a ReLU.

    @classmethod
    def of(cls, array: np.ndarray) -> "Buffer":
        return cls(array.size, array.dtype.name, array)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


class Expr(NamedTuple):
    """A value at each point of a kernel.

    `load` reads the buffer `attr` at `offset` plus each index times its stride, plus its one `arg`
    if it has one. `iota` is that position itself.
    """

    op: str
    dtype: str
    args: tuple["Expr", ...] = ()
    attr: Any = None
    strides: Shape = ()
    offset: int = 0

    def parts(self) -> list["Expr"]:
        found = [self]
        for part in found:
            found += part.args
        return found

    def leaves(self) -> list["Expr"]:
        """The parts that depend on the position."""
        return [part for part in self.parts() if part.op in ("load", "iota")]

    def reads(self, buffer: Buffer) -> list["Expr"]:
        return [part for part in self.parts() if part.attr is buffer]

    def reduction(self) -> "Expr | None":
        """An expression has at most one. Its axes follow those of the expression."""
        return next((part for part in self.parts() if part.op == "reduce"), None)

    def with_leaves(self, change: Callable[["Expr"], "Expr"]) -> "Expr":
        new = self._replace(args=tuple(arg.with_leaves(change) for arg in self.args))
        return change(new) if self.op in ("load", "iota") else new

    def widened(self, axes: int) -> "Expr":
        """With strides for a reduction's axes in the leaves outside it, too."""
        return self.with_leaves(lambda x: x._replace(strides=(x.strides + (0,) * axes)[:axes]))

    def swapped(self, old: "Expr", new: "Expr") -> "Expr":
        args = tuple(arg.swapped(old, new) for arg in self.args)
        return new if self == old else self._replace(args=args)


class Kernel(NamedTuple):
    """The last `reduced` axes are summed over. `style` says which axis fills the vector lanes:

    | Style | Lanes |
    |---|---|
    | `loop` | the last axis that is kept |
    | `tile` | the same, for several rows of the axis before it at once: a matrix product |
    | `sparse` | the same, one row at a time, skipping the terms where that row's factor is zero |
    | `transpose` | the last axis to read, and the one before it to write |
    | `dot` | the last reduced axis |
    | `scan` | the last axis, while each step of the first reads what the one before wrote |
    | `serial` | none |
    """

    style: str
    shape: Shape
    reduced: int
    stores: tuple[tuple[Expr, Expr], ...]  # Each place is written as the `load` that would read it.

    @property
    def kept(self) -> int:
        return len(self.shape) - self.reduced

    def leaves(self) -> list[Expr]:
        return [leaf for pair in self.stores for expr in pair for leaf in expr.leaves()]

    def loads(self) -> list[Expr]:
        """Every access to memory, the stores included."""
        return [leaf for leaf in self.leaves() if leaf.op == "load"]

    def with_leaves(self, change: Callable[[Expr], Expr], **changes: Any) -> "Kernel":
        stores = tuple((to.with_leaves(change), x.with_leaves(change)) for to, x in self.stores)
        return self._replace(stores=stores, **changes)

    def arranged(self, runs: Sequence[Sequence[int]], reduced: int) -> "Kernel":
        """With one axis for each run of axes, which must lie evenly in memory."""

        def change(leaf: Expr) -> Expr:
            return leaf._replace(strides=tuple(leaf.strides[run[-1]] if run else 0 for run in runs))

        shape = tuple(math.prod(self.shape[axis] for axis in run) for run in runs)
        return self.with_leaves(change, shape=shape, reduced=reduced)

    def sliced(self, axis: int, size: int) -> Iterator["Kernel"]:
        """The same work, as kernels that each cover `size` of one axis."""
        for start in range(0, self.shape[axis], size):
            shape = list(self.shape)
            shape[axis] = min(size, shape[axis] - start)

            def change(leaf: Expr, start: int = start) -> Expr:
                return leaf._replace(offset=leaf.offset + start * leaf.strides[axis])

            yield self.with_leaves(change, shape=tuple(shape))


def follows(shape: Shape, leaves: Sequence[Expr], outer: int, inner: int) -> bool:
    """Whether the two axes could be one."""
    return all(leaf.strides[outer] == leaf.strides[inner] * shape[inner] for leaf in leaves)


def listing(kernels: Sequence[Kernel]) -> str:
    """One line for each store. A buffer is `bN[strides]`, and a sum's axes follow the `|`."""
    names: dict[Buffer, str] = {}

    def text(expr: Expr) -> str:
        args = [text(arg) for arg in expr.args]
        if expr.op == "const":
            return f"{expr.attr:.6g}"
        if expr.op not in ("load", "iota"):
            return (
                f"{expr.attr[0] + '.reduce' if expr.op == 'reduce' else expr.op}({', '.join(args)})"
            )
        name = names.setdefault(expr.attr, f"b{len(names)}") if expr.attr else "iota"
        offsets = "".join(f" + {each}" for each in (expr.offset, *args) if each)
        return f"{name}[{','.join(map(str, expr.strides))}{offsets}]"

    lines = []
    for kernel in kernels:
        sizes = (kernel.shape[: kernel.kept], kernel.shape[kernel.kept :])
        head = f"{kernel.style} {' | '.join('x'.join(map(str, each)) for each in sizes if each)}"
        for place, value in kernel.stores:
            lines.append(f"{head:<22} {text(place)} = {text(value)}")
            head = ""
    return "\n".join(lines)
