"""From an environment's observations to the arrays that the buffer keeps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.envs.reading import Reading, decide
from per_dqn.envs.spaces import Leaf, Mismatch, bounds, leaf_values, leaves, numbers
from per_dqn.errors import NonFiniteError


class VectorObservations:
    """Flattens any observation to one row, with discrete parts one-hot.

    `source` gives each column's place in `gymnasium.spaces.flatten`. `numeric` marks the
    measurements, which are left for the statistics to scale. `low` and `high` are the declared
    bounds, in the row's units.
    """

    binary = False

    def __init__(self, space: spaces.Space, readings: Sequence[Reading]) -> None:
        self.space, self._leaves = space, leaves(space)
        # Rows of zeros and ones are stored as bytes.
        has_numbers = any(isinstance(leaf, spaces.Box) for leaf in self._leaves)
        self.dtype = np.dtype(np.float32 if has_numbers else np.uint8)
        firsts = itertools.accumulate(map(spaces.flatdim, self._leaves), initial=0)
        columns = zip(*map(_columns, self._leaves, readings, firsts), strict=True)
        self.source, low, high, self.numeric, self.origin, gain = map(np.concatenate, columns)
        self.shape: tuple[int, ...] = self.source.shape
        self.gain = gain.astype(np.float32)
        self.converts = bool(self.origin.any() or (gain != 1).any())
        self.low, self.high = (low - self.origin) * gain, (high - self.origin) * gain
        is_row = isinstance(space, spaces.Box) and space.shape == self.shape and not self.converts
        self._row_type = space.dtype if is_row else None
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None

    def encode(self, obs: Any) -> np.ndarray:
        # The two usual cases come first, since this is a third of a cheap environment's step.
        if type(obs) is np.ndarray:
            if obs.dtype is self._row_type and obs.shape == self.shape:
                return obs.astype(np.float32)
        elif self._start is not None and isinstance(obs, int | np.integer):
            row = np.zeros(self.shape, np.uint8)
            if 0 <= (index := int(obs) - self._start) < len(row):
                row[index] = 1
                return row
        dtype = np.dtype(float) if self.converts else self.dtype
        if self._leaves[0] is self.space:
            row = _row(self._leaves[0], obs, dtype)
        else:
            pairs = zip(self._leaves, leaf_values(self.space, obs), strict=True)
            row = np.concatenate([_row(leaf, value, dtype) for leaf, value in pairs])
        if not self.converts:
            return row
        return (row[self.source] - self.origin).astype(np.float32) * self.gain

    def rows(self, stored: np.ndarray) -> np.ndarray:
        """Of a batch of stored observations, the columns that `numeric` describes."""
        return stored


class ImageObservations:
    """Puts channels first, merging a stack of colour frames into one axis, and keeps bytes.

    A `binary` image consists of switches. The network multiplies by `gain`.
    """

    numeric = np.zeros(0, bool)

    def __init__(self, space: Any, reading: Reading) -> None:
        self.space, self.channels_last = space, reading.channels_last
        self.origin, self.gain = reading.origin, reading.gain
        shape = space.shape
        height, width = shape[-3:-1] if self.channels_last else shape[-2:]
        self.shape: tuple[int, ...] = (math.prod(shape) // (height * width), height, width)
        low, high = bounds(space)
        fits_bytes = low.dtype.kind != "f" and low.min() >= 0 and high.max() <= 255
        self.dtype = np.dtype(np.uint8 if fits_bytes else np.float32)
        self.binary = space.dtype == bool or isinstance(space, spaces.MultiBinary)

    def encode(self, obs: Any) -> np.ndarray:
        image = numbers(self.space, obs)
        if self.dtype != np.uint8:
            _check_finite(image)
            image = image - self.origin if self.origin else image
        elif image.dtype not in (np.uint8, bool) and not 0 <= image.min() <= image.max() <= 255:
            raise Mismatch(self.space, obs)
        if self.channels_last:
            image = image.swapaxes(-1, -2).swapaxes(-2, -3)
        return np.array(image, self.dtype, order="C").reshape(self.shape)


class MixedObservations:
    """Images beside other parts, as one row of bytes: each image, and then the rest as a vector."""

    dtype = np.dtype(np.uint8)
    binary = False

    def __init__(self, space: spaces.Space, readings: Sequence[Reading]) -> None:
        self.space, self._is_image = space, [reading.image for reading in readings]
        (images, rest), (of_images, of_rest) = self.apart(leaves(space)), self.apart(readings)
        self.images = list(map(ImageObservations, images, of_images))
        self.rest = [VectorObservations(spaces.Tuple(rest), of_rest)] if rest else []
        self.parts: Sequence[ImageObservations | VectorObservations] = [*self.images, *self.rest]
        self.sizes = [math.prod(part.shape) * part.dtype.itemsize for part in self.parts]
        self.shape: tuple[int, ...] = (1, sum(self.sizes))  # One frame, so that it is stored once.
        self.numeric = self.rest[0].numeric if rest else np.zeros(0, bool)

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
        pairs = list(zip(per_leaf, self._is_image, strict=True))
        return [item for item, own in pairs if own], [item for item, own in pairs if not own]


Observations = VectorObservations | ImageObservations | MixedObservations


def observations_for(space: spaces.Space, readings: Sequence[Reading] = ()) -> Observations:
    readings = readings or decide(space)
    if not any(reading.image for reading in readings):
        return VectorObservations(space, readings)
    if space.shape is None:
        return MixedObservations(space, readings)
    return ImageObservations(space, readings[0])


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


def _columns(leaf: Leaf, reading: Reading, first: int) -> tuple[np.ndarray, ...]:
    """Each column's source, bounds, whether the statistics scale it, origin and gain."""
    size = spaces.flatdim(leaf)
    low, high, numeric = np.full(size, -np.inf), np.full(size, np.inf), np.zeros(size, bool)
    gain = np.full(size, reading.gain, float)
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
        is_switch = (leaf.low.dtype.kind != "f") & (low == 0) & (high == 1)
        numeric = ~is_switch & (gain == 0)
    places, anchors = np.reshape(reading.anchors, (-1, 2)).T
    source = np.append(np.arange(size), places.astype(int))
    origin = np.append(np.full(size, reading.origin, float), anchors)
    gain = np.where(gain == 0, 1, gain)[source]
    return first + source, low[source], high[source], numeric[source], origin, gain


def _check_finite(array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise NonFiniteError("the environment gave a non-finite observation")
