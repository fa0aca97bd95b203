"""The vector steps of `sparse.py`: finding what is not zero, and adding rows for that alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from per_dqn.fused import vectors
from per_dqn.fused.tiles import BLOCK
from per_dqn.fused.vectors import FLOAT, INDEX, accumulate, floats, matrices, splat

WORD = 64  # Terms that one mask covers.
STRIP = 128 if vectors.HAS_AVX512 else 64  # Eight registers, which keeps the multipliers busy.
LINE = 16  # Floats in a cache line.


@intrinsic
def mask_along(_typing: Any, array: Any, row: Any, first: Any) -> Any:
    """A bit for each of the next `WORD` entries of a row, set where it is not zero."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        a = vectors.Matrix(context, builder, array, args[0])
        values = a.load(ir.VectorType(a.element, WORD), *args[1:])
        beyond = builder.sub(builder.add(args[2], INDEX(WORD)), a.shape[1])
        inside = builder.lshr(
            INDEX(-1), vectors.built_in(builder, "smax.i64", INDEX, beyond, INDEX(0))
        )
        return builder.and_(builder.bitcast(_is_set(builder, values), INDEX), inside)

    return numba.int64(array, numba.int64, numba.int64), generate


@intrinsic
def masks_down(_typing: Any, arrays: Any, column: Any) -> Any:
    """The same for each of `BLOCK` columns, of a matrix with at most `WORD` rows."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        masks, a = matrices(context, builder, arrays, args[0])
        words = ir.VectorType(INDEX, BLOCK)
        found = cgutils.alloca_once_value(builder, words(None))
        with cgutils.for_range(builder, a.shape[0]) as row:
            bit = splat(builder, builder.shl(INDEX(1), row.index), BLOCK)
            is_set = _is_set(builder, a.load(floats(BLOCK), row.index, args[1]))
            bits = builder.select(is_set, bit, words(None))
            builder.store(builder.or_(builder.load(found), bits), found)
        masks.store(builder.load(found), args[1])

    return numba.void(arrays, numba.int64), generate


@intrinsic
def strip(_typing: Any, arrays: Any, row: Any, mask: Any) -> Any:
    """out[row] = start[row] + a[row] @ block, over the terms in `mask`, and in their order."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, start, a, block = matrices(context, builder, arrays, args[0])
        row, kind = args[1], floats(STRIP)
        total = cgutils.alloca_once_value(builder, start.load(kind, row))
        rows = builder.bitcast(block.address(kind), kind.as_pointer())  # It is contiguous.
        with _set_bits(builder, args[2]) as term:
            values = builder.load(builder.gep(rows, [term]), align=4 * LINE)
            accumulate(builder, total, a.load(FLOAT, row, term), values)
        out.store_inside([(row, total)], INDEX(0))

    return numba.void(arrays, numba.int64, numba.int64), generate


@intrinsic
def add_line(_typing: Any, arrays: Any, factor: Any, out_row: Any, row: Any) -> Any:
    """out[out_row] += factor * source[row], for rows of `LINE` floats."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, source = matrices(context, builder, arrays, args[0])
        total = cgutils.alloca_once_value(builder, out.load(floats(LINE), args[2]))
        accumulate(builder, total, args[1], source.load(floats(LINE), args[3]))
        out.store(builder.load(total), args[2])

    return numba.void(arrays, numba.float32, numba.int64, numba.int64), generate


@contextlib.contextmanager
def _set_bits(builder: Any, mask: Any) -> Iterator[Any]:
    """A loop over the positions of a mask's bits."""
    left = cgutils.alloca_once_value(builder, mask)
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(cgutils.is_true(builder, mask), body, end)
    builder.position_at_end(body)
    mask = builder.load(left)
    yield builder.cttz(mask, cgutils.true_bit)
    mask = builder.and_(mask, builder.sub(mask, INDEX(1)))
    builder.store(mask, left)
    builder.cbranch(cgutils.is_true(builder, mask), body, end)
    builder.position_at_end(end)


def _is_set(builder: Any, values: Any) -> Any:
    """A NaN counts, so that it is passed on."""
    compare = builder.fcmp_unordered if values.type.element == FLOAT else builder.icmp_unsigned
    return compare("!=", values, values.type(None))
