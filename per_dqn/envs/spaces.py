"""Between an environment's observations and actions and the arrays that agents work with."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.errors import SettingsError

_UNBOUNDED = 1e6  # Some environments write a huge number where they mean infinity.


def is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return False
    sides = sorted(space.shape)[-2:]
    if len(space.shape) == 2:
        return space.dtype == np.uint8 and sides[0] >= 8
    return len(space.shape) in (3, 4) and sides[0] >= 3


class VectorObservations:
    """Flattens any observation to one row, with discrete parts one-hot."""

    def __init__(self, space: spaces.Space, scale_by_bounds: bool = False) -> None:
        leaves = _leaves(space)
        self.space = space
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        self._is_box = isinstance(space, spaces.Box)
        # Rows of zeros and ones are stored as bytes.
        has_numbers = any(isinstance(leaf, spaces.Box) for leaf in leaves)
        self.dtype = np.dtype(np.float32 if has_numbers else np.uint8)
        self.scaled = scale_by_bounds and has_numbers
        self.centre, self.gain = map(np.concatenate, zip(*map(_scaling, leaves), strict=True))

    def encode(self, obs: Any) -> np.ndarray:
        row = np.array(obs if self._is_box else spaces.flatten(self.space, obs), self.dtype)
        if row.shape != self.shape:
            row = row.reshape(self.shape)
        return (row - self.centre) * self.gain if self.scaled else row


class ImageObservations:
    """Puts channels first, merging a stack of colour frames into one axis, and keeps bytes."""

    def __init__(self, space: spaces.Box | spaces.MultiBinary) -> None:
        self.space = space
        shape = space.shape
        self.channels_last = len(shape) > 2 and _channels_last(*shape[-3:])
        height, width = shape[-3:-1] if self.channels_last else shape[-2:]
        self.shape: tuple[int, ...] = (math.prod(shape) // (height * width), height, width)
        bounds = spaces.flatten_space(space)
        assert isinstance(bounds, spaces.Box)
        low, high = float(bounds.low.min()), float(bounds.high.max())
        fits_bytes = (
            bounds.dtype is not None and bounds.dtype.kind != "f" and 0 <= low <= high <= 255
        )
        self.dtype = np.dtype(np.uint8 if fits_bytes else np.float32)
        self.gain = 1.0 / high if 1.0 < high < _UNBOUNDED else 1.0

    def encode(self, obs: Any) -> np.ndarray:
        image = np.asarray(obs)
        if self.channels_last:
            image = image.swapaxes(-1, -2).swapaxes(-2, -3)
        return np.array(image, self.dtype, order="C").reshape(self.shape)


Observations = VectorObservations | ImageObservations


def observations_for(space: spaces.Space, scale_by_bounds: bool = False) -> Observations:
    if is_image(space):
        assert isinstance(space, spaces.Box | spaces.MultiBinary)
        return ImageObservations(space)
    return VectorObservations(space, scale_by_bounds)


class DiscreteActions:
    """Agents number actions from 0."""

    kind = "discrete"

    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.size, self.start = space, int(space.n), int(space.start)
        self.blank = np.zeros((), np.int64)

    def decode(self, action: Any) -> int:
        return int(action) + self.start


class ContinuousActions:
    """Agents act in [-1, 1], in one dimension."""

    kind = "continuous"

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.size = space, math.prod(space.shape)
        self.blank = np.zeros(self.size, np.float32)
        self.centre, self.reach = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2

    def decode(self, action: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.reach * action.reshape(self.space.shape)
        return np.clip(scaled, self.space.low, self.space.high).astype(self.space.dtype)


Actions = DiscreteActions | ContinuousActions


def actions_for(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and space.is_bounded() and space.low.dtype.kind == "f":
        return ContinuousActions(space)
    raise SettingsError(
        f"no agent serves the action space {_one_line(space)}; "
        "wrap the environment so that its actions are Discrete, or a bounded Box of floats"
    )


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


def _leaves(space: spaces.Space) -> list[spaces.Space]:
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [leaf for part in parts for leaf in _leaves(part)]
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return [space]
    raise SettingsError(
        f"the observation space {_one_line(space)} does not flatten to numbers; wrap the "
        "environment so that it gives Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict"
    )


def _scaling(leaf: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The centre and gain that take each bounded number to [-1, 1] and leave the rest alone."""
    size = spaces.flatdim(leaf)
    centre, gain = np.zeros(size, np.float32), np.ones(size, np.float32)
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
        bounded = (low > -_UNBOUNDED) & (low < high) & (high < _UNBOUNDED)
        low, high = low[bounded], high[bounded]
        centre[bounded], gain[bounded] = (high + low) / 2, 2 / (high - low)
    return centre, gain


def _channels_last(first: int, middle: int, last: int) -> bool:
    """Two equal sides are the picture. Failing that, the shorter end holds the channels."""
    if (first == middle) != (middle == last):
        return first == middle
    return last <= first


def _one_line(space: spaces.Space) -> str:
    return " ".join(str(space).split())[:120]
