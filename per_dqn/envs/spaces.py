"""Gymnasium's spaces: their parts, their stored form, and whether a value belongs to one."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.errors import SettingsError

Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class Mismatch(ValueError):
    """A value contradicts its space."""

    def __init__(self, space: spaces.Space, value: Any) -> None:
        super().__init__(space, value)  # So that it can come back from a worker.

    def __str__(self) -> str:
        space, value = self.args
        shape = "" if space.shape is None else f", of shape {space.shape}"
        return f"the observation does not fit {one_line(space)}{shape}: got {shown(value)}"


def leaves(space: spaces.Space) -> list[Leaf]:
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        return [leaf for part in _parts(space) for leaf in leaves(part)]
    if isinstance(space, Leaf):
        return [space]
    raise SettingsError(
        f"the observation space {one_line(space)} does not flatten to numbers; wrap the "
        "environment so that it gives Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict"
    )


def leaf_values(space: spaces.Space, value: Any) -> list[Any]:
    """The value's parts, in the order of `leaves`."""
    if space.shape is not None:
        return [value]
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            raise Mismatch(space, value)
        value = [value[key] for key in space.spaces]
    parts = _parts(space)
    if not hasattr(value, "__len__") or isinstance(value, Mapping) or len(value) != len(parts):
        raise Mismatch(space, value)
    return [leaf for pair in zip(parts, value, strict=True) for leaf in leaf_values(*pair)]


def numbers(leaf: Leaf, value: Any) -> np.ndarray:
    """The value in the leaf's shape. Only axes of length 1 may differ, since they move nothing."""
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        raise Mismatch(leaf, value) from None
    assert leaf.shape is not None
    if array.shape != leaf.shape:
        if array.squeeze().shape != tuple(side for side in leaf.shape if side != 1):
            raise Mismatch(leaf, value)
        array = array.reshape(leaf.shape)
    if array.dtype != leaf.dtype:
        kind, wanted = array.dtype.kind, np.dtype(leaf.dtype).kind
        if kind not in "biuf" or (kind == "f" != wanted and (np.rint(array) != array).any()):
            raise Mismatch(leaf, value)
    return array


def in_own_form(space: Any, value: Any) -> Any:
    """A copy of a value that fits the space, in the space's own types and shapes."""
    if isinstance(space, spaces.Dict):
        return {key: in_own_form(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(in_own_form, space, value))
    return numbers(space, value).astype(space.dtype)[()]


def unbatched(space: Any, value: Any) -> list[Any] | None:
    """A batch's single observations, or None if this is no batch.

    A batch is a sequence of observations, or one `Dict` or `Tuple` whose parts are batches.
    """
    if space.shape is not None:
        try:
            array = np.asarray(value)
        except ValueError:
            return None
        return list(array) if array.size and array.ndim and array.shape[1:] == space.shape else None
    keyed, parts = isinstance(space, spaces.Dict), _parts(space)
    if isinstance(value, list) and value and all(isinstance(x, Mapping | tuple) for x in value):
        return value
    if keyed and isinstance(value, Mapping) and value.keys() == space.spaces.keys():
        value = [value[key] for key in space]
    elif keyed or not isinstance(value, list | tuple) or len(value) != len(parts):
        return None
    columns = [unbatched(*pair) or [] for pair in zip(parts, value, strict=True)]
    if not columns[0] or len(set(map(len, columns))) > 1:
        return None
    rows = list(zip(*columns, strict=True))
    return [dict(zip(space, row, strict=True)) for row in rows] if keyed else rows


def describe(space: spaces.Space) -> dict[str, Any]:
    """A space as plain data, so that a policy loads without its environment."""
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part) for part in space]}
    assert isinstance(space, spaces.Dict)
    return {"type": "Dict", "parts": [[key, describe(part)] for key, part in space.items()]}


def rebuild(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Box":
            return spaces.Box(data["low"], data["high"], dtype=data["low"].dtype)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in data["parts"]])
    return spaces.Dict([(key, rebuild(part)) for key, part in data["parts"]])


def one_line(space: spaces.Space) -> str:
    return " ".join(str(space).split())[:120]


def shown(value: Any) -> str:
    """A value, briefly, with its shape if it has one."""
    if isinstance(value, Mapping):
        return f"the keys {reprlib.repr(list(value))}"
    try:
        array = np.asarray(value)
    except ValueError:
        return reprlib.repr(value)
    if not array.ndim or array.dtype.kind not in "biuf":
        return f"{reprlib.repr(value)}, of shape {array.shape}"
    few = array.size <= 8
    content = array.ravel().tolist() if few else f"values from {array.min()} to {array.max()}"
    return f"{array.dtype} of shape {array.shape}, {content}"


def _parts(space: Any) -> list[spaces.Space]:
    return list(space.values() if isinstance(space, spaces.Dict) else space)
