"""What the buffer makes of its arguments, and how it refuses them."""

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)


def vector(name: str, values: Any) -> np.ndarray:
    """A float64 copy."""
    if type(values) is not np.ndarray and hasattr(values, "detach"):
        values = values.detach().double()  # A tensor may have a gradient, or half precision.
    array = np.asarray(values).astype(np.float64)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {array.shape}")
    return array


def ids(values: Any) -> np.ndarray:
    given = np.asarray(values)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(f"ids must be integers in one dimension, got {given.dtype} {given.shape}")
    return given.astype(np.int64)


def number(name: str, value: Any) -> float:
    if np.ndim(value):
        raise ValueError(f"{name} must be one number, got shape {np.shape(value)}")
    return float(value)


def count(name: str, value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    if not hasattr(whole, "__index__") or whole < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return operator.index(whole)


def given(names: Sequence[str], extras: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in extras]:
        raise ValueError(f"this scheme needs {' and '.join(missing)} with each transition")


def same(what: str, stored: Any, own: Any) -> None:
    if stored != own:
        raise ValueError(f"it is for {what} {stored}, not {own}")


@contextlib.contextmanager
def fitting_state() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the state does not fit this buffer: {reason}") from error


def bad_reward_or_discount(reward: float, discount: float) -> ValueError:
    if not 0.0 <= discount <= 1.0:
        return ValueError(f"discount must be within 0 to 1, got {discount}")
    return ValueError(f"reward must be finite as a float32, got {reward}")


def share(name: str, value: float) -> float:
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be within 0 to 1, got {value}")
    return float(value)


def non_negative(name: str, value: float) -> float:
    if not 0.0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


def positive(name: str, value: float) -> float:
    if not 0.0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, got {value}")
    return float(value)
