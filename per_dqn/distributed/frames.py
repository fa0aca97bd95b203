"""Stacks of frames as numbers, so that each frame crosses the network once.

Frames are numbered as they are first sent, and both ends keep the newest `window` of them.
"""

import numpy as np


class FrameSender:
    def __init__(self, window: int) -> None:
        self._window, self._sent = window, 0
        self._numbers: dict[bytes, int] = {}  # Oldest first.
        self._new: list[bytes] = []

    def numbers(self, stack: np.ndarray) -> list[int]:
        frames = [frame.tobytes() for frame in stack]
        for frame in frames:
            if frame not in self._numbers:
                self._numbers[frame] = self._sent + len(self._new)
                self._new.append(frame)
        return [self._numbers[frame] for frame in frames]

    def take_new(self) -> np.ndarray:
        """The bytes of the frames that were numbered since the last call."""
        new, self._new = self._new, []
        self._sent += len(new)
        self._numbers = dict(list(self._numbers.items())[-self._window :])
        return np.frombuffer(bytearray().join(new), np.uint8)


class FrameReceiver:
    def __init__(self, window: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._window, self._shape, self._dtype = window, shape, dtype
        self._frames: list[np.ndarray] = []
        self._first = 0  # The number of the oldest.

    def add(self, new: np.ndarray) -> None:
        forgotten = max(len(self._frames) - self._window, 0)
        self._first += forgotten
        self._frames = [*self._frames[forgotten:], *new.view(self._dtype).reshape(-1, *self._shape)]

    def stacks(self, numbers: np.ndarray) -> np.ndarray:
        frames = [self._frames[number - self._first] for number in numbers.flat]
        return np.array(frames).reshape(*numbers.shape, *self._shape)
