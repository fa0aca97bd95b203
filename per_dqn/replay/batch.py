"""What the buffer hands out."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np


class WithExtras:
    """Gives a named tuple further fields, as attributes, without changing how it unpacks."""

    extras: Mapping[str, Any] = MappingProxyType({})

    def __getattr__(self, name: str) -> Any:
        if name not in self.extras:
            raise AttributeError(f"this {type(self).__name__} has no field {name!r}")
        return self.extras[name]

    def with_extras(self, extras: Mapping[str, Any]) -> Self:
        if extras:
            self.extras = extras
        return self

    def _replace(self, **changes: Any) -> Self:
        extras = {name: changes.pop(name, value) for name, value in self.extras.items()}
        return super()._replace(**changes).with_extras(extras)  # type: ignore[misc]


class _Columns(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    discount: np.ndarray
    weights: np.ndarray
    ids: np.ndarray


class Batch(WithExtras, _Columns):  # type: ignore[misc]
    """Arrays with a row for each draw. The target of a row is `reward + discount * V(next_obs)`."""


FIELDS = Batch._fields[:5]  # What every transition has.
