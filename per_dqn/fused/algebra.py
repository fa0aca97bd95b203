"""Linear algebra on views, as recorded calls.

Vectors run along the last axis, which must be contiguous. They may read past a view's edge, though
never past the slack that `zeros` leaves.
"""

import math
from typing import Any

import numpy as np

from per_dqn.fused import tiles
from per_dqn.fused.program import Call, call
from per_dqn.fused.strips import LINE, STRIP
from per_dqn.fused.tiles import BLOCK, GATED, PLAIN, RELU, TILE_COLUMNS, TILE_ROWS
from per_dqn.jit import recorded, subroutine, vectorized

_BAND = 2 * LINE  # Rows to transpose together, so that whole lines are written.
ZERO, ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


def zeros(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """An array that begins on a cache line, with slack behind it for whole tiles to be read."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 4 * (LINE + BLOCK * (shape[-1] + LINE) + STRIP), np.uint8)
    skip = -memory.ctypes.data % (4 * LINE)
    return memory[skip : skip + size].view(dtype).reshape(shape)


def matrix(rows: int, columns: int) -> np.ndarray:
    """Zeros, in rows of whole tiles."""
    return zeros(rows, round_up(columns, TILE_COLUMNS))


def staggered(rows: int, columns: int) -> np.ndarray:
    """A `matrix` whose rows are never a power of two apart, and so share few sets of the cache."""
    columns = round_up(columns, TILE_COLUMNS)
    return zeros(rows, columns + (0 if columns % 128 else LINE))[:, :columns]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def product(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    plus: np.ndarray = ZERO,
    relu: bool = False,
    gate: np.ndarray | None = None,
) -> Call:
    """out = a @ b + plus, through a ReLU, or zero wherever `gate` is not positive.

    `a` may be [rows, groups, terms], with `b` [groups, terms, columns], to sum over both.
    """
    if a.ndim == 2:
        a, b = a[:, None], b[None]
    assert (len(a), b.shape[2]) == out.shape
    assert a.shape[1:] == b.shape[:2]
    start = np.broadcast_to(plus, out.shape)
    arrays = out, a, b, start, out if gate is None else gate
    return call(_product, *arrays, finish(relu, gate), strided=True)


def finish(relu: bool, gate: np.ndarray | None) -> int:
    return RELU if relu else PLAIN if gate is None else GATED


def row_dots(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> Call:
    """out = a @ b.T, for results so thin that they would leave most of each tile empty.

    Both may be [rows, groups, terms].
    """
    if a.ndim == 2:
        a, b = a[:, None], b[:, None]
    assert (len(a), len(b)) == out.shape
    assert a.shape[1:] == b.shape[1:]
    return call(_row_dots, out, a, b, strided=True)


def row_sums(out: np.ndarray, a: np.ndarray) -> Call:
    ones = np.broadcast_to(matrix(1, a.shape[-1]) + ONE, (1, *a.shape[1:]))
    return row_dots(out[:, None], a, ones)


def transpose(out: np.ndarray, source: np.ndarray, factor: float = 1.0, relu: bool = False) -> Call:
    """out = factor * source.T, from floats or bytes. It writes on to the end of a block."""
    assert len(out) == source.shape[1]
    assert out.shape[1] >= round_up(len(source), BLOCK)
    factors = np.array([factor], np.float32)
    return call(_transpose, out, source, factors, finish(relu, None), strided=True)


def copy(out: np.ndarray, source: np.ndarray) -> Call:
    """Both have up to three axes, with any strides."""
    assert out.shape == source.shape
    padding = (None,) * (3 - out.ndim)
    return call(_copy, out[padding], source[padding], strided=True)


def clear(out: np.ndarray) -> Call:
    return fill(out, ZERO)


def fill(out: np.ndarray, row: np.ndarray) -> Call:
    return product(out, out[:, :0], out[:0], row)  # A sum of no terms.


def apply(
    out: np.ndarray, weights: np.ndarray, biases: np.ndarray, x: np.ndarray, relu: bool
) -> Call:
    """out = weights @ x + biases, for one vector."""
    assert weights.shape == (len(out), len(x))
    return call(_apply, out, weights, biases, x, relu)


@recorded
def _product(
    out: np.ndarray, a: np.ndarray, b: np.ndarray, start: np.ndarray, gate: np.ndarray, finish: int
) -> None:
    for column in range(0, out.shape[1], TILE_COLUMNS):
        for row in range(0, len(out), TILE_ROWS):
            if len(out) - row > tiles.LOW_ROWS:
                tiles.tile((out, a, b, start, gate), finish, row, column)
            else:
                tiles.low_tile((out, a, b, start, gate), finish, row, column)


@recorded
def _row_dots(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for j in range(len(a)):
        for k in range(len(b)):
            out[j, k] = tiles.row_dot((a, b), j, k)


@recorded
def _transpose(out: np.ndarray, source: np.ndarray, factor: np.ndarray, finish: int) -> None:
    turn(out, source, out, factor[0], finish)


@subroutine
def turn(
    out: np.ndarray, source: np.ndarray, gate: np.ndarray, factor: np.float32, finish: int
) -> None:
    """`transpose`, for other kernels to call."""
    for band in range(0, len(source), _BAND):
        for column in range(0, len(out), BLOCK):
            for row in range(band, min(band + _BAND, len(source)), BLOCK):
                tiles.transpose_block((out, source, gate), factor, finish, row, column)


@recorded
def _copy(out: np.ndarray, source: np.ndarray) -> None:
    for plane in range(len(out)):
        for row in range(out.shape[1]):
            for column in range(out.shape[2]):
                out[plane, row, column] = source[plane, row, column]


@recorded
def _apply(
    out: np.ndarray, weights: np.ndarray, biases: np.ndarray, x: np.ndarray, relu: int
) -> None:
    for j in range(len(out)):
        value = biases[j] + dot(weights[j], x)
        out[j] = 0 if relu and value < 0 else value


@vectorized
def dot(a: np.ndarray, b: np.ndarray) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total  # type: ignore[return-value]
