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

from per_dqn.jit import emit_prefetch

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
# The largest tile that leaves registers for the operands.
TILE_ROWS, TILE_COLUMNS = (8, 32) if "+avx512f" in _FEATURES else (6, 16)
BLOCK = 8
PLAIN, RELU, GATED = range(3)  # How a tile is finished.

_FLOAT, _INDEX, _LANE = ir.FloatType(), ir.IntType(64), ir.IntType(32)
_ROW = ir.VectorType(_FLOAT, TILE_COLUMNS)
_ZEROS = _ROW(None)
_PREFETCH_TERMS = 6


class _Matrix:
    """Emits the loads and stores for an array. Vectors run along its last axis."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, builder.bitcast(array.data, cgutils.voidptr_t)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def rows(self, first: Any, count: int) -> list[Any]:
        """Past the last row it repeats that row, so edges need no code of their own."""
        builder = self._builder
        last = builder.sub(self.shape[0], _INDEX(1))
        rows = [builder.add(first, _INDEX(i)) for i in range(count)]
        return [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]

    def address(self, kind: Any, *indices: Any) -> Any:
        builder, address = self._builder, self._data
        for index, stride in zip(indices, self.strides, strict=False):
            address = builder.gep(address, [builder.mul(index, stride)])
        return builder.bitcast(address, kind.as_pointer())

    def load(self, kind: Any, *indices: Any) -> Any:
        return self._builder.load(self.address(kind, *indices), align=1)

    def splat(self, *indices: Any) -> Any:
        """One float, in every lane."""
        return _splat(self._builder, self.load(_FLOAT, *indices))


@intrinsic
def tile(_typing: Any, arrays: Any, finish: Any, first_row: Any, column: Any) -> Any:
    """One tile of `algebra.product`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, a, b, start, gate = _matrices(context, builder, arrays, args[0])
        finish, first_row, column = args[1:]
        rows = out.rows(first_row, TILE_ROWS)
        sums = [cgutils.alloca_once(builder, _ROW) for _ in rows]
        pairs = list(zip(rows, sums, strict=True))

        with builder.if_else(builder.icmp_signed("==", start.strides[1], _INDEX(0))) as (
            bias,
            full,
        ):
            with bias:
                for row, total in pairs:
                    builder.store(start.splat(row), total)
            with full:
                for row, total in pairs:
                    builder.store(start.load(_ROW, row, column), total)

        with (
            cgutils.for_range(builder, b.shape[0]) as group,
            cgutils.for_range(builder, b.shape[1]) as term,
        ):
            # Where `a` is a transpose, each term lies in a cache line of its own.
            ahead = builder.add(term.index, _INDEX(_PREFETCH_TERMS))
            emit_prefetch(builder, a.address(_FLOAT, rows[-1], group.index, ahead))
            b_row = b.load(_ROW, group.index, term.index, column)
            for row, total in pairs:
                _accumulate(builder, total, a.splat(row, group.index, term.index), b_row)

        for kind in RELU, GATED:
            with builder.if_then(builder.icmp_signed("==", finish, _INDEX(kind))):
                for row, total in pairs:
                    value = builder.load(total)
                    signs = value if kind == RELU else gate.load(_ROW, row, column)
                    # An ordered comparison, so that a NaN passes through and is noticed.
                    closed = builder.fcmp_ordered("<=", signs, _ZEROS)
                    builder.store(builder.select(closed, _ZEROS, value), total)

        room = builder.sub(out.shape[1], column)
        with builder.if_else(builder.icmp_signed("<", room, _INDEX(TILE_COLUMNS))) as (edge, whole):
            with edge:
                for row, total in pairs:
                    _store_first(builder, room, builder.load(total), out.address(_ROW, row, column))
            with whole:
                for row, total in pairs:
                    builder.store(builder.load(total), out.address(_ROW, row, column), align=4)

    return numba.void(arrays, numba.int64, numba.int64, numba.int64), generate


@intrinsic
def row_dot(_typing: Any, arrays: Any, a_row: Any, b_row: Any) -> Any:
    """The sum of `a[a_row] * b[b_row]`, whose last axis is a whole number of tiles."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        a, b = _matrices(context, builder, arrays, args[0])
        total = cgutils.alloca_once_value(builder, _ZEROS)
        with (
            cgutils.for_range(builder, a.shape[1]) as group,
            cgutils.for_range_slice(builder, _INDEX(0), a.shape[2], _INDEX(TILE_COLUMNS)) as (
                at,
                _,
            ),
        ):
            left, right = (
                a.load(_ROW, args[1], group.index, at),
                b.load(_ROW, args[2], group.index, at),
            )
            _accumulate(builder, total, left, right)
        name, prototype = f"llvm.vector.reduce.fadd.v{TILE_COLUMNS}f32", [_FLOAT, _ROW]
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, prototype), name
        )
        return builder.call(reduce, [_FLOAT(-0.0), builder.load(total)], fastmath=["reassoc"])

    return numba.float32(arrays, numba.int64, numba.int64), generate


@intrinsic
def transpose_block(_typing: Any, arrays: Any, factor: Any, row: Any, column: Any) -> Any:
    """The block of `algebra.transpose` that starts at `source[row, column]`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        out, source = _matrices(context, builder, arrays, args[0])
        factor, row, column = args[1:]
        line, half = ir.VectorType(_FLOAT, BLOCK), BLOCK // 2
        stored = ir.VectorType(context.get_data_type(arrays[1].dtype), BLOCK)
        lines = [source.load(stored, builder.add(row, _INDEX(i)), column) for i in range(BLOCK)]
        if stored != line:
            lines = [builder.uitofp(values, line) for values in lines]
        weaves = [
            ir.VectorType(_LANE, BLOCK)([first + i // 2 + i % 2 * BLOCK for i in range(BLOCK)])
            for first in (0, half)
        ]
        for _ in range(BLOCK.bit_length() - 1):  # Interleaving log2(BLOCK) times transposes.
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(*pair, weave) for pair in pairs for weave in weaves]
        # Backwards, so that the last row's own values replace those from past the edge.
        for index, values in reversed(list(zip(out.rows(column, BLOCK), lines, strict=True))):
            scaled = builder.fmul(values, _splat(builder, factor, BLOCK))
            builder.store(scaled, out.address(line, index, row), align=4)

    return numba.void(arrays, numba.float32, numba.int64, numba.int64), generate


def _matrices(context: Any, builder: Any, kinds: Any, values: Any) -> list[_Matrix]:
    arrays = zip(kinds, cgutils.unpack_tuple(builder, values), strict=True)
    return [_Matrix(context, builder, kind, value) for kind, value in arrays]


def _accumulate(builder: Any, total: Any, a: Any, b: Any) -> None:
    """total += a * b, as one fused instruction where the processor has it."""
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _splat(builder: Any, value: Any, lanes: int = TILE_COLUMNS) -> Any:
    lane = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _LANE(0))
    return builder.shuffle_vector(lane, lane, ir.VectorType(_LANE, lanes)(None))


def _store_first(builder: Any, count: Any, values: Any, address: Any) -> None:
    lanes = ir.VectorType(_LANE, TILE_COLUMNS)(list(range(TILE_COLUMNS)))
    mask = builder.icmp_signed("<", lanes, _splat(builder, builder.trunc(count, _LANE)))
    prototype = ir.FunctionType(ir.VoidType(), [_ROW, address.type, _LANE, mask.type])
    name = f"llvm.masked.store.v{TILE_COLUMNS}f32.p0"
    store = cgutils.get_or_insert_function(builder.module, prototype, name)
    builder.call(store, [values, address, _LANE(4), mask])
