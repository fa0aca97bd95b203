"""Storage for stacks of images."""

from typing import Any

import numpy as np

from per_dqn.replay import checks
from per_dqn.replay.storage import OBSERVATIONS, Storage


class FrameStorage(Storage):
    """Keeps each frame once, however many stacks, n-step targets and environments show it.

    An observation is cut into frames along `axis`. A frame is an immutable `bytes` object, shared
    with any equal frame among the last `window` seen, and freed with the last transition that
    refers to it. Matching by content needs no knowledge of episodes or environments, and no slot
    is ever invalid.
    """

    _packed = OBSERVATIONS

    def __init__(self, axis: int = 0, window: int = 2048) -> None:
        self._axis, self._window = axis, window

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def state_dict(self, size: int) -> dict[str, Any]:
        state = super().state_dict(size)
        if state:
            shown = np.stack([self._apart[name][:size] for name in OBSERVATIONS])
            addresses = np.fromiter(map(id, shown.flat), np.int64, shown.size)
            _, first, numbers = np.unique(addresses, return_index=True, return_inverse=True)
            state["axis"] = self._axis
            state["frames"] = shown.ravel()[first].tolist()
            state["frame_numbers"] = numbers.reshape(shown.shape).astype(np.uint32)
        return state

    def load_state_dict(self, state: dict[str, Any], size: int) -> None:
        super().load_state_dict(state, size)
        if state:
            checks.same("frames along axis", state["axis"], self._axis)
            frames = np.fromiter(state["frames"], object, len(state["frames"]))
            for name, numbers in zip(OBSERVATIONS, state["frame_numbers"], strict=True):
                self._apart[name][: len(numbers)] = frames[numbers]

    def _packed_column(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self._dtype = dtype
        return np.empty((self._capacity, shape[self._axis]), object)

    def _pack(self, obs: np.ndarray) -> np.ndarray:
        if len(self._recent) > self._window:
            self._older, self._recent = self._recent, {}
        stack = np.moveaxis(obs, self._axis, 0) if self._axis else obs
        frames = np.empty(len(stack), object)
        for i, pixels in enumerate(stack.astype(self._dtype, copy=False)):
            frame = pixels.tobytes()
            frame = self._older.get(frame, frame)
            frames[i] = self._recent.setdefault(frame, frame)
        return frames

    def _unpack(self, column: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
        stacks = np.moveaxis(out, self._axis % (out.ndim - 1) + 1, 1) if self._axis else out
        pixels = np.empty_like(stacks, order="C") if self._axis else out
        target, start = pixels.reshape(-1).view(np.uint8).data, 0
        for frame in column[slots].ravel().tolist():
            target[start : start + len(frame)] = frame
            start += len(frame)
        if self._axis:
            stacks[...] = pixels
