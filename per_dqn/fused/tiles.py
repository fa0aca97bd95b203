"""Matrix products and transposes in vector registers.

At these sizes BLAS spends much of its time packing operands and waking threads. Here one tile of
the product stays in registers from its bias to its ReLU.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from per_dqn.fused import vectors
from per_dqn.fused.vectors import FLOAT, INDEX, accumulate, floats, matrices, shuffle, splat
from per_dqn.jit import emit_prefetch

# The largest tile that leaves registers for the operands.
TILE_ROWS, TILE_COLUMNS = (8, 32) if vectors.HAS_AVX512 else (6, 16)
LOW_ROWS, BLOCK = 2, 8
PLAIN, RELU, GATED = range(3)  # How a result is finished.

_ROW = floats(TILE_COLUMNS)
_PREFETCH_TERMS = 6
_WEAVES = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]


@intrinsic
def tile(_typing: Any, arrays: Any, finish: Any, first_row: Any, column: Any) -> Any:
    """One tile of `algebra.product`."""
    return _tile(arrays, TILE_ROWS)


@intrinsic
def low_tile(_typing: Any, arrays: Any, finish: Any, first_row: Any, column: Any) -> Any:
    """The same for the last few rows."""
    return _tile(arrays, LOW_ROWS)


def _tile(arrays: Any, height: int) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, a, b, start, gate = matrices(context, builder, arrays, args[0])
        finish, first_row, column = args[1:]
        sums = [(row, cgutils.alloca_once(builder, _ROW)) for row in out.rows(first_row, height)]

        with builder.if_else(builder.icmp_signed("==", start.strides[1], INDEX(0))) as (bias, full):
            with bias:
                for row, total in sums:
                    builder.store(splat(builder, start.load(FLOAT, row), TILE_COLUMNS), total)
            with full:
                for row, total in sums:
                    builder.store(start.load(_ROW, row, column), total)

        with (
            cgutils.for_range(builder, b.shape[0]) as group,
            cgutils.for_range(builder, b.shape[1]) as term,
        ):
            # Where `a` is a transpose, each term lies in a cache line of its own.
            ahead = builder.add(term.index, INDEX(_PREFETCH_TERMS))
            emit_prefetch(builder, a.address(FLOAT, sums[-1][0], group.index, ahead))
            b_row = b.load(_ROW, group.index, term.index, column)
            for row, total in sums:
                accumulate(builder, total, a.load(FLOAT, row, group.index, term.index), b_row)

        _finish(builder, finish, sums, gate, column)
        out.store_inside(sums, column)

    return numba.void(arrays, numba.int64, numba.int64, numba.int64), generate


@intrinsic
def row_dot(_typing: Any, arrays: Any, a_row: Any, b_row: Any) -> Any:
    """The sum of `a[a_row] * b[b_row]`, whose last axis is a whole number of tiles."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        a, b = matrices(context, builder, arrays, args[0])
        total, step = cgutils.alloca_once_value(builder, _ROW(None)), INDEX(TILE_COLUMNS)
        with (
            cgutils.for_range(builder, a.shape[1]) as group,
            cgutils.for_range_slice(builder, INDEX(0), a.shape[2], step) as (at, _),
        ):
            left = a.load(_ROW, args[1], group.index, at)
            accumulate(builder, total, left, b.load(_ROW, args[2], group.index, at))
        name, terms = f"vector.reduce.fadd.v{TILE_COLUMNS}f32", (FLOAT(-0.0), builder.load(total))
        return vectors.built_in(builder, name, FLOAT, *terms, fastmath=["reassoc"])

    return numba.float32(arrays, numba.int64, numba.int64), generate


@intrinsic
def transpose_block(
    _typing: Any, arrays: Any, factor: Any, finish: Any, row: Any, column: Any
) -> Any:
    """The block of `algebra.transpose` that starts at `source[row, column]`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, source, gate = matrices(context, builder, arrays, args[0])
        factor, finish, row, column = args[1:]
        half, lines = BLOCK // 2, []

        def load(down: int, across: int) -> Any:
            place = builder.add(row, INDEX(down)), builder.add(column, INDEX(across))
            values = source.load(ir.VectorType(source.element, half), *place)
            return values if source.element == FLOAT else builder.uitofp(values, floats(half))

        # The loads put the quarters in place, because shuffles across halves are slow.
        for across in 0, half:
            pairs = [(load(down, across), load(down + half, across)) for down in range(half)]
            four = [shuffle(builder, *pair, list(range(BLOCK))) for pair in pairs]
            for _ in range(2):  # Interleaving twice transposes each half.
                pairs = [(four[0], four[2]), (four[1], four[3])]
                four = [shuffle(builder, *pair, weave) for pair in pairs for weave in _WEAVES]
            lines += [builder.fmul(line, splat(builder, factor, BLOCK)) for line in four]
        variables = [cgutils.alloca_once_value(builder, line) for line in lines]
        results = list(zip(out.rows(column, BLOCK), variables, strict=True))
        _finish(builder, finish, results, gate, row)
        # Backwards, so that the last row's own values replace those from past the edge.
        for index, line in reversed(results):
            out.store(builder.load(line), index, row)

    return numba.void(arrays, numba.float32, numba.int64, numba.int64, numba.int64), generate


def _finish(builder: Any, finish: Any, sums: list[tuple[Any, Any]], gate: Any, column: Any) -> None:
    for kind in RELU, GATED:
        with builder.if_then(builder.icmp_signed("==", finish, INDEX(kind))):
            for row, total in sums:
                value = builder.load(total)
                signs = value if kind == RELU else gate.load(value.type, row, column)
                # An ordered comparison, so that a NaN passes through and is noticed.
                closed = builder.fcmp_ordered("<=", signs, value.type(None))
                builder.store(builder.select(closed, value.type(None), value), total)
