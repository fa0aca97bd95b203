"""Products that skip zeros, as recorded calls. A ReLU leaves half of its outputs at zero, or more.

The terms that remain are added in the usual order, so the sums are those of `algebra.product`.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from per_dqn.fused import algebra, strips
from per_dqn.fused.program import Call, call
from per_dqn.fused.strips import STRIP, WORD
from per_dqn.fused.tiles import BLOCK, PLAIN
from per_dqn.jit import recorded, subroutine

_NARROWEST = 128  # Below this, turning the operands costs what the zeros save.
_ONE = np.float32(1)


def pays(*widths: int) -> bool:
    """For a matrix with these sides, which must fill most of their last strip."""
    return all(n >= _NARROWEST and algebra.round_up(n, STRIP) <= 1.25 * n for n in widths)


def product(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    biases: np.ndarray | None = None,
    relu: bool = False,
    gate: np.ndarray | None = None,
) -> Call:
    """out = a @ b + biases, where `a` has the zeros. Each matrix may be a transpose.

    Only an `out` that is one can take a ReLU or a gate. It then has whole blocks of rows.
    """
    assert (len(a), b.shape[1]) == out.shape
    assert a.shape[1] == len(b)
    finish = algebra.finish(relu, gate)
    assert _is_turned.py_func(out) or finish == PLAIN  # type: ignore[attr-defined]
    start = np.broadcast_to(algebra.zeros(b.shape[1]) if biases is None else biases, out.shape)
    masks = algebra.zeros(-(-len(b) // WORD), algebra.round_up(len(a), BLOCK), dtype=np.int64)
    spare = algebra.zeros(WORD + len(a), STRIP)
    arrays = out, a, b, start, out if gate is None else gate, masks, spare
    return call(_product, *arrays, finish, strided=True)


def scatter(
    outputs: np.ndarray, images: np.ndarray, taps: np.ndarray, pairs: np.ndarray, backward: bool
) -> Call:
    """Add `images[sample, i] * taps[tap]` to `outputs[sample, line]`, for each (line, tap) in
    `pairs[i]`. Both are rows of `LINE` floats. With `backward`, add from the outputs to the taps.
    """
    return call(_scatter, outputs, images, taps, pairs, backward)


@recorded
def _product(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    start: np.ndarray,
    gate: np.ndarray,
    masks: np.ndarray,
    spare: np.ndarray,
    finish: int,
) -> None:
    _find_masks(masks, a)
    block = spare[:WORD]  # The part of `b` in use, where it stays in the nearest cache.
    for column in range(0, out.shape[1], STRIP):
        columns = slice(column, column + STRIP)
        sums = spare[WORD:] if _is_turned(out) else out[:, columns]
        for word in range(len(masks)):
            terms = slice(word * WORD, (word + 1) * WORD)
            _pack(block, b[terms, columns])
            arrays = sums, sums if word else start[:, columns], a[:, terms], block
            for row in range(len(out)):
                strips.strip(arrays, row, masks[word, row])
        if _is_turned(out):
            algebra.turn(out[:, columns].T, sums, gate[:, columns].T, _ONE, finish)


@subroutine
def _find_masks(masks: np.ndarray, a: np.ndarray) -> None:
    for word in range(len(masks)):
        if _is_turned(a):
            arrays = masks[word], a[:, word * WORD : (word + 1) * WORD].T
            for row in range(0, len(a), BLOCK):
                strips.masks_down(arrays, row)
        else:
            for row in range(len(a)):
                masks[word, row] = strips.mask_along(a, row, word * WORD)


@subroutine
def _pack(block: np.ndarray, part: np.ndarray) -> None:
    if _is_turned(part):
        algebra.turn(block[: len(part)], part.T, block, _ONE, PLAIN)
    else:
        for row in range(len(part)):
            strips.strip((block, part, part, block), row, 0)  # A sum of no terms is a copy.


@subroutine
def _is_turned(matrix: np.ndarray) -> bool:
    return matrix.strides[1] != matrix.itemsize


@recorded
def _scatter(
    outputs: np.ndarray, images: np.ndarray, taps: np.ndarray, pairs: np.ndarray, backward: int
) -> None:
    for sample in range(len(images)):
        lines = outputs[sample]
        for first in range(0, images.shape[1], WORD):
            mask = strips.mask_along(images, sample, first)
            while mask:
                i = np.uint64(first + trailing_zeros(mask))
                mask &= mask - 1
                value = np.float32(images[sample, i])
                for pair in range(pairs.shape[1]):
                    line, tap = pairs[i, pair, 0], pairs[i, pair, 1]
                    if backward:
                        strips.add_line((taps, lines), value, tap, line)
                    else:
                        strips.add_line((lines, taps), value, line, tap)
