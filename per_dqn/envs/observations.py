"""From an environment's observations to the arrays that the buffer keeps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.envs.spaces import Leaf, Mismatch, leaf_values, leaves, numbers
from per_dqn.errors import NonFiniteError

_UNBOUNDED = 1e6  # Some environments write a huge number where they mean infinity.


def is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return False
    sides = sorted(space.shape)[-2:]
    if len(space.shape) == 2:
        return space.dtype == np.uint8 and sides[0] >= 8
    return len(space.shape) in (3, 4) and sides[0] >= 3


class VectorObservations:
    """Flattens any observation to one row, with discrete parts one-hot.

    `numeric` marks the row's measurements, which are left for the statistics to scale.
    """

    binary = False

    def __init__(self, space: spaces.Space, scale_by_bounds: bool = False) -> None:
        self.space, self.leaves = space, leaves(space)
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        # Rows of zeros and ones are stored as bytes.
        has_numbers = any(isinstance(leaf, spaces.Box) for leaf in self.leaves)
        self.dtype = np.dtype(np.float32 if has_numbers else np.uint8)
        low, high, self.numeric = map(np.concatenate, zip(*map(_columns, self.leaves), strict=True))
        self._bounded = (low > -_UNBOUNDED) & (low < high) & (high < _UNBOUNDED)
        self.low, self.high = low, high
        self.centre, self.gain = np.zeros(self.shape, np.float32), np.ones(self.shape, np.float32)
        self.scaled = scale_by_bounds and bool(self._bounded.any())
        if self.scaled:
            low, high = low[self._bounded], high[self._bounded]
            self.centre[self._bounded] = (high + low) / 2
            self.gain[self._bounded] = 2 / (high - low)
            self.numeric &= ~self._bounded

    def encode(self, obs: Any) -> np.ndarray:
        if len(self.leaves) == 1 and self.leaves[0] is self.space:
            row = _row(self.leaves[0], obs, self.dtype)
        else:
            pairs = zip(self.leaves, leaf_values(self.space, obs), strict=True)
            row = np.concatenate([_row(leaf, value, self.dtype) for leaf, value in pairs])
        return (row - self.centre) * self.gain if self.scaled else row

    def rows(self, stored: np.ndarray) -> np.ndarray:
        """Of a batch of stored observations, the columns that `numeric` describes."""
        return stored


class ImageObservations:
    """Puts channels first, merging a stack of colour frames into one axis, and keeps bytes.

    A `binary` image consists of switches.
    """

    numeric = np.zeros(0, bool)
    scaled = False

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
        self.binary = space.dtype == bool or isinstance(space, spaces.MultiBinary)
        self.gain = 1.0 / high if 1.0 < high < _UNBOUNDED else 1.0

    def encode(self, obs: Any) -> np.ndarray:
        image = numbers(self.space, obs)
        if self.dtype != np.uint8:
            _check_finite(image)
        elif image.dtype not in (np.uint8, bool) and not 0 <= image.min() <= image.max() <= 255:
            raise Mismatch(self.space, obs)
        if self.channels_last:
            image = image.swapaxes(-1, -2).swapaxes(-2, -3)
        return np.array(image, self.dtype, order="C").reshape(self.shape)


class MixedObservations:
    """Images beside other parts, as one row of bytes: each image, and then the rest as a vector."""

    dtype = np.dtype(np.uint8)
    binary = False

    def __init__(self, space: spaces.Space, scale_by_bounds: bool = False) -> None:
        self.space, parts = space, leaves(space)
        self.is_image = [is_image(leaf) for leaf in parts]
        images, rest = self.apart(parts)
        self.images = [ImageObservations(leaf) for leaf in images]
        self.rest = [VectorObservations(spaces.Tuple(rest), scale_by_bounds)] if rest else []
        self.parts: Sequence[ImageObservations | VectorObservations] = [*self.images, *self.rest]
        self.sizes = [math.prod(part.shape) * part.dtype.itemsize for part in self.parts]
        self.shape: tuple[int, ...] = (1, sum(self.sizes))  # One frame, so that it is stored once.
        self.numeric = self.rest[0].numeric if rest else np.zeros(0, bool)
        self.scaled = any(part.scaled for part in self.rest)

    def encode(self, obs: Any) -> np.ndarray:
        images, rest = self.apart(leaf_values(self.space, obs))
        pairs = zip(self.parts, [*images, rest], strict=False)
        arrays = [part.encode(value) for part, value in pairs]
        if rest:
            _check_finite(arrays[-1])
        return np.concatenate([array.ravel().view(np.uint8) for array in arrays])[None]

    def rows(self, stored: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(stored[:, 0, -self.sizes[-1] :]).view(self.rest[0].dtype)

    def apart(self, per_leaf: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """What belongs to the images, and what to the rest."""
        pairs = list(zip(per_leaf, self.is_image, strict=True))
        return [item for item, own in pairs if own], [item for item, own in pairs if not own]


Observations = VectorObservations | ImageObservations | MixedObservations


def observations_for(
    space: spaces.Space, scale_by_bounds: bool = False, nested_images: bool = False
) -> Observations:
    if is_image(space):
        assert isinstance(space, spaces.Box | spaces.MultiBinary)
        return ImageObservations(space)
    if nested_images and any(map(is_image, leaves(space))):
        return MixedObservations(space, scale_by_bounds)
    return VectorObservations(space, scale_by_bounds)


def _row(leaf: Leaf, value: Any, dtype: np.dtype) -> np.ndarray:
    """A new array, because an environment may refill its own."""
    array = numbers(leaf, value)
    if isinstance(leaf, spaces.Box):
        return array.astype(dtype).ravel()
    if isinstance(leaf, spaces.MultiBinary):
        if ((array != 0) & (array != 1)).any():
            raise Mismatch(leaf, value)
        return array.astype(dtype).ravel()
    counts = [int(leaf.n)] if isinstance(leaf, spaces.Discrete) else leaf.nvec.ravel().tolist()
    row, first = np.zeros(sum(counts), dtype), 0
    for count, start, number in zip(counts, leaf.start.flat, array.flat, strict=True):
        if not 0 <= (index := float(number) - int(start)) < count:
            raise Mismatch(leaf, value)
        row[first + int(index)] = 1
        first += count
    return row


def _columns(leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's declared bounds, and whether it is a measurement rather than a switch."""
    size = spaces.flatdim(leaf)
    if not isinstance(leaf, spaces.Box):
        return np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool)
    low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
    return low, high, (leaf.low.dtype.kind == "f") | (low != 0) | (high != 1)


def _check_finite(array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise NonFiniteError("the environment gave a non-finite observation")


def _channels_last(first: int, middle: int, last: int) -> bool:
    """Two equal sides are the picture. Failing that, the shorter end holds the channels."""
    if (first == middle) != (middle == last):
        return first == middle
    return last <= first
