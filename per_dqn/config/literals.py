"""Python values as JSON data and back, so that they reach a constructor unchanged."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from omegaconf import OmegaConf, errors

from per_dqn import secrets
from per_dqn.errors import SettingsError

_KIND = "$type"
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_DEEPEST = 32
given_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Live(str):
    """The name of a class or function that was given from Python. Only the name is stored."""

    found: Callable[..., Any]


def named(found: Callable[..., Any], name: str | None = None) -> Live:
    """`module.name` if another process can import it by that, and else `<name>`."""
    bare = found.func if isinstance(found, functools.partial) else found
    own, module = getattr(bare, "__name__", type(bare).__name__), getattr(bare, "__module__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), own, None) is found
    live = Live(name or (f"{module}.{own}" if importable else f"<{own.strip('<>')}>"))
    live.found = found
    if isinstance(found, type):
        given_classes[str(live)] = found
    return live


def encode(key: str, value: Any, references: bool = False, depth: int = 0) -> Any:
    """What JSON lacks becomes `{"$type": KIND, "value": ...}`, as does text like a reference."""

    def inner(item: Any, key: str = key) -> Any:
        return encode(key, item, references, depth + 1)

    if depth > _DEEPEST:
        raise SettingsError(f"{key} is nested more than {_DEEPEST} deep")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        shape = list(value.shape)
        return {_KIND: kind, "value": inner(value.tolist()), "as": [value.dtype.str, shape]}
    if type(value) is float and not np.isfinite(value):
        return {_KIND: "float", "value": repr(value)}
    if type(value) is str and secrets.REFERENCE in value and not references:
        return {_KIND: "text", "value": value}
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
            return {name: inner(item, f"{key}.{name}") for name, item in value.items()}
        return {_KIND: "dict", "value": [inner(list(pair)) for pair in value.items()]}
    raise SettingsError(
        f"{key} is a {type(value).__name__}, which a run can't store; pass numbers, text, paths, "
        "arrays and collections of them, or make the environment in a function: train(env=make_env)"
    )


def decode(data: Any, key: str = "env_kwargs") -> Any:
    """References to environment variables are looked up now, at the last moment."""
    if isinstance(data, list):
        return [decode(item, key) for item in data]
    if not isinstance(data, dict):
        return _looked_up(key, data) if isinstance(data, str) else data
    if _KIND not in data:
        return {name: decode(item, f"{key}.{name}") for name, item in data.items()}
    if data[_KIND] == "text":
        return data["value"]
    kind, value = data[_KIND], decode(data["value"], key)
    if kind in ("array", "scalar"):
        array = np.array(value, data["as"][0]).reshape(data["as"][1])
        return array if kind == "array" else array[()]
    builders: dict[str, Any] = {**_COLLECTIONS, "dict": dict, "float": float, "path": Path}
    return builders[kind](value)


def _looked_up(key: str, text: str) -> Any:
    if secrets.is_hidden(text):
        raise SettingsError(f"{key} holds a secret, which no run stores; give {key}=... again")
    if secrets.REFERENCE not in text:
        secrets.hidden(text, key)  # From now on, messages leave it out.
        return text
    try:
        value = OmegaConf.create([text])[0]
    except errors.OmegaConfBaseException:
        raise SettingsError(f"{key}={text} can't be looked up; set that variable") from None
    secrets.hidden({key: value, text.rstrip("}"): value})
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
