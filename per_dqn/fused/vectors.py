"""Emits LLVM's vector instructions, which the compiler maps to AVX-512, AVX2 or NEON."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
FLOAT, INDEX, LANE = ir.FloatType(), ir.IntType(64), ir.IntType(32)


class Matrix:
    """The loads and stores for an array. Vectors run along its last axis."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, builder.bitcast(array.data, cgutils.voidptr_t)
        self.element = context.get_data_type(kind.dtype)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def rows(self, first: Any, count: int) -> list[Any]:
        """Past the last row it repeats that row, so edges need no code of their own."""
        builder = self._builder
        last = builder.sub(self.shape[0], INDEX(1))
        rows = [builder.add(first, INDEX(i)) for i in range(count)]
        return [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]

    def address(self, kind: Any, *indices: Any) -> Any:
        builder, address = self._builder, self._data
        for index, stride in zip(indices, self.strides, strict=False):
            address = builder.gep(address, [builder.mul(index, stride)])
        return builder.bitcast(address, kind.as_pointer())

    def load(self, kind: Any, *indices: Any) -> Any:
        return self._builder.load(self.address(kind, *indices), align=1)

    def store(self, values: Any, *indices: Any) -> None:
        self._builder.store(values, self.address(values.type, *indices), align=4)

    def store_inside(self, sums: list[tuple[Any, Any]], column: Any) -> None:
        """Store each (row, vector in a variable), up to the last column."""
        builder, kind = self._builder, sums[0][1].type.pointee
        room = builder.sub(self.shape[1], column)
        with builder.if_else(builder.icmp_signed("<", room, INDEX(kind.count))) as (edge, whole):
            with edge:
                lanes = ir.VectorType(LANE, kind.count)(list(range(kind.count)))
                limit = splat(builder, builder.trunc(room, LANE), kind.count)
                inside = builder.icmp_signed("<", lanes, limit)
                for row, total in sums:
                    given = builder.load(total), self.address(kind, row, column), LANE(4), inside
                    built_in(builder, f"masked.store.v{kind.count}f32.p0", ir.VoidType(), *given)
            with whole:
                for row, total in sums:
                    self.store(builder.load(total), row, column)


def matrices(context: Any, builder: Any, kinds: Any, values: Any) -> list[Matrix]:
    arrays = zip(kinds, cgutils.unpack_tuple(builder, values), strict=True)
    return [Matrix(context, builder, kind, value) for kind, value in arrays]


def floats(count: int) -> Any:
    return ir.VectorType(FLOAT, count)


def built_in(builder: Any, name: str, returned: Any, *arguments: Any, **options: Any) -> Any:
    prototype = ir.FunctionType(returned, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def accumulate(builder: Any, total: Any, a: Any, b: Any) -> None:
    """total += a * b, as one fused instruction where the processor has it. `a` may be one float."""
    a = a if a.type == b.type else splat(builder, a, b.type.count)
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """One number, in every lane."""
    lane = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, LANE(0))
    return shuffle(builder, lane, lane, [0] * lanes)


def shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(LANE, len(lanes))(lanes))
