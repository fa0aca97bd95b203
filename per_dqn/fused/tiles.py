"""Matrix products in vector registers.

At these sizes BLAS spends much of its time packing operands and waking threads. Here one tile of
the product stays in registers from its bias to its ReLU. The tiles are written as LLVM vectors,
which the compiler maps to AVX-512, AVX2 or NEON.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
# The largest tile that leaves registers for the operands.
TILE_ROWS, TILE_COLUMNS = (8, 32) if "+avx512f" in _FEATURES else (6, 16)
BLOCK = 8

_FLOAT, _INDEX, _LANE = ir.FloatType(), ir.IntType(64), ir.IntType(32)
_ROW = ir.VectorType(_FLOAT, TILE_COLUMNS)


def _tile(finish: str) -> Any:
    """An intrinsic for one tile of `out = a @ b`, on flat float32 arrays.

    `a[i, k]` lies at `i * a_row + k * a_column`; rows of `b` and `out` are `stride` apart. Past
    `last_row` the tile repeats that row, so edges need no code of their own. `finish` is:

    - "plain": the product alone;
    - "bias" or "relu": plus `extra[i]`, and then through a ReLU;
    - "gate": zero wherever `extra`, laid out like `out`, is not positive.
    """

    @intrinsic
    def tile(_typing: Any, arrays: Any, numbers: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            out, a, b, extra = (
                context.make_array(kind)(context, builder, array).data
                for kind, array in zip(arrays, cgutils.unpack_tuple(builder, args[0]), strict=True)
            )
            first_row, last_row, column, depth, a_row, a_column, stride = cgutils.unpack_tuple(
                builder, args[1]
            )

            def at(base: Any, index: Any, step: Any) -> Any:
                return builder.gep(base, [builder.mul(index, step)])

            def row_at(base: Any, row: Any) -> Any:
                address = builder.gep(at(base, row, stride), [column])
                return builder.bitcast(address, _ROW.as_pointer())

            rows = [builder.add(first_row, _INDEX(i)) for i in range(TILE_ROWS)]
            rows = [
                builder.select(builder.icmp_signed("<", r, last_row), r, last_row) for r in rows
            ]
            zero = _ROW(None)
            biased = finish in ("bias", "relu")
            firsts = [_splat(builder, at(extra, r, _INDEX(1))) if biased else zero for r in rows]
            sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
            a_rows = [at(a, row, a_row) for row in rows]
            with cgutils.for_range(builder, depth) as loop:
                b_row = builder.load(row_at(b, loop.index), align=4)
                for total, a_start in zip(sums, a_rows, strict=True):
                    factor = _splat(builder, at(a_start, loop.index, a_column))
                    _accumulate(builder, total, factor, b_row)
            for row, total in zip(rows, sums, strict=True):
                value = builder.load(total)
                if finish in ("relu", "gate"):
                    signs = value if finish == "relu" else builder.load(row_at(extra, row), align=4)
                    # An ordered comparison, so that a NaN passes through and is noticed.
                    value = builder.select(builder.fcmp_ordered("<=", signs, zero), zero, value)
                builder.store(value, row_at(out, row), align=4)

        return numba.void(arrays, numba.types.UniTuple(numba.int64, 7)), generate

    return tile


plain_tile, bias_tile, relu_tile, gate_tile = map(_tile, ["plain", "bias", "relu", "gate"])


@intrinsic
def row_dot(_typing: Any, a: Any, a_start: Any, b: Any, b_start: Any, length: Any) -> Any:
    """The dot product of two rows whose length is a whole number of tiles."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def load(argument: int, offset: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            address = builder.gep(array.data, [builder.add(args[argument + 1], offset)])
            return builder.load(builder.bitcast(address, _ROW.as_pointer()), align=4)

        total = cgutils.alloca_once_value(builder, _ROW(None))
        with cgutils.for_range_slice(builder, _INDEX(0), args[4], _INDEX(TILE_COLUMNS)) as (at, _):
            _accumulate(builder, total, load(0, at), load(2, at))
        name, prototype = f"llvm.vector.reduce.fadd.v{TILE_COLUMNS}f32", [_FLOAT, _ROW]
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, prototype), name
        )
        return builder.call(reduce, [_FLOAT(-0.0), builder.load(total)], fastmath=["reassoc"])

    return numba.float32(a, numba.int64, b, numba.int64, numba.int64), generate


@intrinsic
def transpose_block(_typing: Any, out: Any, source: Any, numbers: Any) -> Any:
    """Transpose one block. `numbers` is the start and row stride in `out`, then in `source`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(_FLOAT, BLOCK)
        out_start, out_stride, start, stride = cgutils.unpack_tuple(builder, args[2])

        def address(argument: int, start: Any, stride: Any, row: int) -> Any:
            data = context.make_array(signature.args[argument])(
                context, builder, args[argument]
            ).data
            offset = builder.add(start, builder.mul(stride, _INDEX(row)))
            return builder.bitcast(builder.gep(data, [offset]), line.as_pointer())

        half = BLOCK // 2
        weaves = [
            ir.VectorType(_LANE, BLOCK)([first + i // 2 + i % 2 * BLOCK for i in range(BLOCK)])
            for first in (0, half)
        ]
        lines = [builder.load(address(1, start, stride, row), align=4) for row in range(BLOCK)]
        for _ in range(BLOCK.bit_length() - 1):  # Interleaving log2(BLOCK) times transposes.
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(*pair, weave) for pair in pairs for weave in weaves]
        for row, values in enumerate(lines):
            builder.store(values, address(0, out_start, out_stride, row), align=4)

    return numba.void(out, source, numba.types.UniTuple(numba.int64, 4)), generate


def _accumulate(builder: Any, total: Any, a: Any, b: Any) -> None:
    """total += a * b, as one fused instruction where the processor has it."""
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _splat(builder: Any, address: Any) -> Any:
    """One float from memory, in every lane."""
    lane = builder.insert_element(_ROW(None), builder.load(address), _LANE(0))
    return builder.shuffle_vector(lane, lane, ir.VectorType(_LANE, TILE_COLUMNS)(None))
