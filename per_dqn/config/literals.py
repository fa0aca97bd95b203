"""Python values as JSON data and back, so that `env_kwargs` reach a constructor unchanged."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from per_dqn.errors import SettingsError

_KIND = "$type"
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_DEEPEST = 32


def encode(key: str, value: Any, depth: int = 0) -> Any:
    """What JSON lacks becomes `{"$type": KIND, "value": ...}`."""

    def inner(item: Any) -> Any:
        return encode(key, item, depth + 1)

    if depth > _DEEPEST:
        raise SettingsError(f"{key} is nested more than {_DEEPEST} deep")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        shape = list(value.shape)
        return {_KIND: kind, "value": inner(value.tolist()), "as": [value.dtype.str, shape]}
    if type(value) is float and not np.isfinite(value):
        return {_KIND: "float", "value": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [inner(item) for item in value]
    if type(value) in _COLLECTIONS.values():
        items = value if type(value) is tuple else sorted(value, key=repr)
        return {_KIND: type(value).__name__, "value": inner(list(items))}
    if isinstance(value, PurePath):
        return {_KIND: "path", "value": str(value)}
    if isinstance(value, Mapping):
        if all(type(name) is str and name != _KIND for name in value):
            return {name: encode(f"{key}.{name}", item, depth + 1) for name, item in value.items()}
        return {_KIND: "dict", "value": [inner(list(pair)) for pair in value.items()]}
    raise SettingsError(
        f"{key} is a {type(value).__name__}, which a run can't store; pass numbers, text, paths, "
        "arrays and collections of them, or make the environment in a function: train(env=make_env)"
    )


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _KIND not in data:
        return {name: decode(item) for name, item in data.items()}
    kind, value = data[_KIND], decode(data["value"])
    if kind in ("array", "scalar"):
        array = np.array(value, data["as"][0]).reshape(data["as"][1])
        return array if kind == "array" else array[()]
    builders: dict[str, Any] = {**_COLLECTIONS, "dict": dict, "float": float, "path": Path}
    return builders[kind](value)
