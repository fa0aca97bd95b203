"""The primitives that work element by element, as vector instructions."""

import math
import re
from typing import Any

from per_dqn.fused.assembly import TYPES, Assembly, Vector, constant
from per_dqn.fused.graph import BOOL, DTYPES, FLOAT

# For floats, and for whole numbers. `contract` lets a product and a sum be one instruction. That
# skips a rounding, which `floor(x * 0.1 - 1)` would show, so it is for long sums and series only.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "accumulate": ("fadd contract", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul contract", "mul"),
    "divide": ("fdiv", ""),
    "bitwise_and": ("", "and"),
    "bitwise_or": ("", "or"),
    "bitwise_xor": ("", "xor"),
    "shift_left": ("", "shl"),
    "shift_right": ("", "ashr"),
    "less": ("fcmp olt", "icmp {}lt"),
    "less_equal": ("fcmp ole", "icmp {}le"),
    "equal": ("fcmp oeq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne"),
}
_INTRINSICS = {name: name for name in ("sqrt", "floor", "rint", "copysign", "sin", "cos")}
_INTRINSICS["power"] = "pow"
_UNSIGNED = BOOL, "uint8"
_NAN = re.compile("0x[7f]ff8")  # As a constant is written.
_ROUNDER = 1.5 * 2**23 + 127  # Adding it rounds to a whole number, and leaves an exponent's bits.
_LOG_2_HIGH = 355 / 512  # So short that its multiples are exact.
_HALF_ROOT_2_BITS = 0x3F3504F3


class Arithmetic(Assembly):
    def op(self, op: str, x: Vector, *others: Any) -> Vector:
        args = [x, *(y if isinstance(y, Vector) else constant(y, x.dtype, x.lanes) for y in others)]
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *args)
        if op not in _INSTRUCTIONS:
            return getattr(self, f"_{op}")(*args)
        word = _INSTRUCTIONS["bitwise_or" if (op, x.dtype) == ("add", BOOL) else op][
            x.dtype != FLOAT
        ]
        word = word.format("u" if x.dtype in _UNSIGNED else "s")
        name = self.pure(f"{word} {x}, {args[1].name}")
        return Vector(name, BOOL if "cmp" in word else x.dtype, x.lanes)

    def cast(self, x: Vector, dtype: str) -> Vector:
        if dtype == x.dtype:
            return x
        if dtype == BOOL:
            return self.op("not_equal", x, 0)
        unsigned = x.dtype in _UNSIGNED
        if dtype == FLOAT:
            return self._convert("uitofp" if unsigned else "sitofp", x, dtype)
        if x.dtype == FLOAT:  # Out of range the result is arbitrary, but must be some one number.
            whole = self._convert("fptosi", x, "int32" if dtype == "uint8" else dtype)
            return self.cast(whole._replace(name=self.pure(f"freeze {whole}")), dtype)
        grows = DTYPES.index(dtype) > DTYPES.index(x.dtype)
        return self._convert("trunc" if not grows else "zext" if unsigned else "sext", x, dtype)

    def across(self, op: str, x: Vector) -> Vector:
        """Reduce the lanes, whose number is a power of two, to one."""
        while x.lanes > 1:
            halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
            x = self.op(op, *(self.shuffle(x, None, half) for half in halves))
        return x

    def _convert(self, word: str, x: Vector, dtype: str) -> Vector:
        return Vector(self.pure(f"{word} {x} to <{x.lanes} x {TYPES[dtype]}>"), dtype, x.lanes)

    def _where(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return a._replace(name=self.pure(f"select {condition}, {a}, {b}"))

    def _replacing(self, condition: Vector, value: float, x: Vector) -> Vector:
        return self._where(condition, constant(value, x.dtype, x.lanes), x)

    def _maximum(self, a: Vector, b: Vector) -> Vector:
        return self._keeping_nan(b, self._where(self.op("less", a, b), b, a))

    def _minimum(self, a: Vector, b: Vector) -> Vector:
        return self._keeping_nan(b, self._where(self.op("less", b, a), b, a))

    def _keeping_nan(self, x: Vector, result: Vector) -> Vector:
        if x.dtype != FLOAT or not (x.name.startswith("%") or _NAN.search(x.name)):
            return result
        return self._where(self.op("not_equal", x, x), x, result)

    def _absolute(self, x: Vector) -> Vector:
        if x.dtype == FLOAT:
            return self.intrinsic("fabs", x)
        return self._where(self.op("less", x, 0), self.op("multiply", x, -1), x)

    def _series(self, x: Vector, coefficients: list[float]) -> Vector:
        total = constant(coefficients[-1], FLOAT, x.lanes)
        for coefficient in reversed(coefficients[:-1]):
            total = self.op("accumulate", self.op("multiply", total, x), coefficient)
        return total

    def _exp(self, x: Vector) -> Vector:
        """2^n times a series in what is left. At the two bounds, 2^n's bits are 0 and infinity."""
        x = self.op("minimum", self.op("maximum", x, -88.0), 89.0)
        rounded = self.op("accumulate", self.op("multiply", x, 1 / math.log(2)), _ROUNDER)
        power = self.op("subtract", rounded, _ROUNDER)
        for part in _LOG_2_HIGH, math.log(2) - _LOG_2_HIGH:
            x = self.op("accumulate", x, self.op("multiply", power, -part))
        bits = self.op("shift_left", self._convert("bitcast", rounded, "int32"), 23)
        series = self._series(x, [1 / math.factorial(n) for n in range(8)])
        return self.op("multiply", series, self._convert("bitcast", bits, FLOAT))

    def _log(self, x: Vector) -> Vector:
        """The exponent's share, plus a series for the rest, which is between 0.7 and 1.42."""
        bits = self._convert("bitcast", x, "int32")
        power = self.op("shift_right", self.op("subtract", bits, _HALF_ROOT_2_BITS), 23)
        rest = self.op("subtract", bits, self.op("shift_left", power, 23))
        rest = self._convert("bitcast", rest, FLOAT)
        ratio = self.op("divide", self.op("subtract", rest, 1.0), self.op("add", rest, 1.0))
        series = self._series(self.op("multiply", ratio, ratio), [2 / n for n in (1, 3, 5, 7, 9)])
        whole = self.op("multiply", self.cast(power, FLOAT), math.log(2))
        result = self.op("accumulate", self.op("multiply", series, ratio), whole)
        result = self._where(self.op("less", x, math.inf), result, x)
        result = self._replacing(self.op("less", x, 0.0), math.nan, result)
        return self._replacing(self.op("equal", x, 0.0), -math.inf, result)
