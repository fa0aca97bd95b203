"""The task of a run of format 1 or 2, which stored only its spaces and read them by fixed rules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_UNBOUNDED = 1e6


def stored_task(
    settings: Mapping[str, Any], observation_space: dict[str, Any], action_space: dict[str, Any]
) -> dict[str, Any]:
    """What `Task.describe` gives today, from the settings and spaces as they were stored."""
    options, observed = settings["preprocess"], _space(observation_space)
    convolves = "parts" not in observed or options.get("nested_images", False)
    return {
        "observation_space": observed,
        "action_space": _space(action_space),
        "masked": settings.get("action_mask", False),
        "readings": [
            _image(leaf)
            if convolves and _is_image(leaf)
            else _flat(leaf, options["scale_by_bounds"])
            for leaf in _leaves(observed)
        ],
        "padded": False,
        "square_is_grid": True,
    }


def _space(old: dict[str, Any]) -> dict[str, Any]:
    new = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in old.items()
    }
    match old["type"]:
        case "Tuple":
            new["parts"] = [_space(part) for part in old["parts"]]
        case "Dict":
            new["parts"] = [[key, _space(part)] for key, part in old["parts"]]
        case "Box":
            new |= {"shape": list(old["low"].shape), "dtype": old["low"].dtype.name}
        case "Discrete" | "MultiDiscrete":
            new["dtype"] = "int64"
    return new


def _leaves(space: dict[str, Any]) -> list[dict[str, Any]]:
    if "parts" not in space:
        return [space]
    parts = space["parts"] if space["type"] == "Tuple" else [part for _, part in space["parts"]]
    return [leaf for part in parts for leaf in _leaves(part)]


def _shape(leaf: dict[str, Any]) -> list[int]:
    return np.ravel(leaf["n"]).tolist() if leaf["type"] == "MultiBinary" else leaf.get("shape", [])


def _is_image(leaf: dict[str, Any]) -> bool:
    shape = _shape(leaf)
    if len(shape) == 2:
        return leaf.get("dtype") == "uint8" and min(shape) >= 8
    return len(shape) in (3, 4) and sorted(shape)[-2] >= 3


def _image(leaf: dict[str, Any]) -> dict[str, Any]:
    shape, high, channels_last = _shape(leaf), float(np.max(leaf.get("high", 1))), False
    if len(shape) > 2:
        first, middle, last = shape[-3:]
        channels_last = first == middle if (first == middle) != (middle == last) else last <= first
    gain = 1 / high if 1 < high < _UNBOUNDED else 1.0
    return {"image": True, "channels_last": channels_last, "origin": 0.0, "gain": gain}


def _flat(leaf: dict[str, Any], scale_by_bounds: bool) -> dict[str, Any]:
    reading = {"image": False, "channels_last": False, "origin": 0.0, "gain": 0.0}
    if not scale_by_bounds or leaf["type"] != "Box":
        return reading
    low, high = (np.ravel(leaf[end]).astype(float) for end in ("low", "high"))
    bounded = (low > -_UNBOUNDED) & (low < high) & (high < _UNBOUNDED)
    origin, gain = np.zeros((2, len(low)), np.float32)
    low, high = low[bounded], high[bounded]
    origin[bounded], gain[bounded] = (high + low) / 2, 2 / (high - low)
    return reading | {"origin": origin.tolist(), "gain": gain.tolist()}
