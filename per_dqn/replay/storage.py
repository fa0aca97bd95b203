"""Where transitions are kept. Storage knows slots, and nothing of priorities."""

import math
from typing import Any

import numpy as np

FIELDS = ("obs", "action", "reward", "next_obs", "discount")
_BLOCK_BYTES = 1 << 24

Columns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Storage:
    """One array per field. The first transition fixes the shapes and types."""

    def allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: list[np.ndarray] = []
        self._layout: tuple[Any, ...] = ()

    def put(
        self, slot: int, obs: Any, action: Any, reward: float, next_obs: Any, discount: float
    ) -> None:
        obs, action, next_obs = np.asarray(obs), np.asarray(action), np.asarray(next_obs)
        layout = obs.shape, obs.dtype, action.shape, action.dtype, next_obs.shape, next_obs.dtype
        if layout != self._layout:
            self.check(obs[None], action[None], next_obs[None])
        self._write(slot, obs, action, reward, next_obs, discount)

    def put_many(self, slots: np.ndarray, *columns: np.ndarray) -> None:
        """Store rows that have passed `check`."""
        self._write(slots, *columns)

    def get(self, slots: np.ndarray) -> Columns:
        obs, action, reward, next_obs, discount = self._columns
        return (
            obs.take(slots, 0),
            action.take(slots, 0),
            reward.take(slots),
            next_obs.take(slots, 0),
            discount.take(slots),
        )

    def check(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> None:
        """Refuse rows that would be broadcast, or lose their value, on the way in."""
        given = {"obs": obs, "action": action, "next_obs": next_obs}
        for name, rows in given.items():
            if rows.dtype.kind not in "biuf":
                raise ValueError(f"{name} must be a number or an array of them, got {rows.dtype}")
        obs_layout = obs.shape[1:], np.result_type(obs, next_obs)
        layout = self._layout or (*obs_layout, action.shape[1:], action.dtype, *obs_layout)
        for (name, rows), shape, dtype in zip(
            given.items(), layout[::2], layout[1::2], strict=True
        ):
            if rows.shape[1:] != shape:
                raise ValueError(f"{name} has shape {rows.shape[1:]}, but the buffer holds {shape}")
            if dtype.kind != "f" and rows.dtype != dtype and not _fits(rows, dtype):
                raise ValueError(
                    f"{name} does not fit the buffer's {dtype}, which the first transition set"
                )
        if not self._layout:
            self._create(*layout[:4])

    def state_dict(self, size: int) -> dict[str, Any]:
        """Views of the filled rows, in blocks that a reader can stream."""
        if not self._layout:
            return {}
        obs_shape, obs_dtype, action_shape, action_dtype = self._layout[:4]
        layout = [list(obs_shape), obs_dtype.str, list(action_shape), action_dtype.str]
        columns = zip(FIELDS, self._columns, strict=True)
        blocks = {name: _blocks(rows[:size]) for name, rows in columns if rows.dtype != object}
        return {"layout": layout, "blocks": blocks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        obs_shape, obs_dtype, action_shape, action_dtype = state["layout"]
        self._create(
            tuple(obs_shape), np.dtype(obs_dtype), tuple(action_shape), np.dtype(action_dtype)
        )
        for name, blocks in state["blocks"].items():
            column, start = self._columns[FIELDS.index(name)], 0
            for block in blocks:
                column[start : start + len(block)] = block
                start += len(block)

    def _create(self, obs_shape: Any, obs_dtype: Any, action_shape: Any, action_dtype: Any) -> None:
        self._columns = [
            self._observation_column(obs_shape, obs_dtype),
            np.zeros((self._capacity, *action_shape), action_dtype),
            np.zeros(self._capacity, np.float32),
            self._observation_column(obs_shape, obs_dtype),
            np.zeros(self._capacity, np.float32),
        ]
        self._layout = obs_shape, obs_dtype, action_shape, action_dtype, obs_shape, obs_dtype

    def _observation_column(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.zeros((self._capacity, *shape), dtype)

    def _write(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = self._columns
        obs[at], action[at], reward[at], next_obs[at], discount[at] = values


class FrameStorage(Storage):
    """Keeps each frame once, however many stacks, n-step targets and environments show it.

    An observation is cut into frames along `axis`. A frame is an immutable `bytes` object, shared
    with any equal frame among the last `window` seen, and freed with the last transition that
    refers to it. Matching by content needs no knowledge of episodes or environments, and no slot
    is ever invalid.
    """

    def __init__(self, axis: int = 0, window: int = 2048) -> None:
        self._axis, self._window = axis, window

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def put_many(self, slots: np.ndarray, *columns: np.ndarray) -> None:
        for slot, *values in zip(slots, *columns, strict=True):
            self._write(slot, *values)

    def get(self, slots: np.ndarray) -> Columns:
        obs, action, reward, next_obs, discount = super().get(slots)
        return self._join(obs), action, reward, self._join(next_obs), discount

    def state_dict(self, size: int) -> dict[str, Any]:
        state = super().state_dict(size)
        if state:
            shown = np.stack([self._columns[0][:size], self._columns[3][:size]])
            addresses = np.fromiter(map(id, shown.flat), np.int64, shown.size)
            _, first, numbers = np.unique(addresses, return_index=True, return_inverse=True)
            state["frames"] = shown.ravel()[first].tolist()
            state["frame_numbers"] = numbers.reshape(shown.shape).astype(np.uint32)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state:
            frames = np.fromiter(state["frames"], object, len(state["frames"]))
            for column, numbers in zip((0, 3), state["frame_numbers"], strict=True):
                self._columns[column][: len(numbers)] = frames[numbers]

    def _observation_column(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self._stack_shape = np.moveaxis(np.empty(shape), self._axis, 0).shape
        self._dtype = dtype
        return np.empty((self._capacity, self._stack_shape[0]), object)

    def _write(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = values
        super()._write(at, self._split(obs), action, reward, self._split(next_obs), discount)

    def _split(self, stack: np.ndarray) -> np.ndarray:
        if len(self._recent) > self._window:
            self._older, self._recent = self._recent, {}
        stack = np.moveaxis(stack, self._axis, 0) if self._axis else stack
        frames = np.empty(len(stack), object)
        for i, pixels in enumerate(stack.astype(self._dtype, copy=False)):
            frame = pixels.tobytes()
            frame = self._older.get(frame, frame)
            frames[i] = self._recent.setdefault(frame, frame)
        return frames

    def _join(self, frames: np.ndarray) -> np.ndarray:
        pixels = np.frombuffer(bytearray().join(frames.ravel().tolist()), self._dtype)
        stacks = pixels.reshape(len(frames), *self._stack_shape)
        return np.moveaxis(stacks, 1, self._axis % len(self._stack_shape) + 1)


def _fits(rows: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(rows.astype(dtype), rows)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    per_block = max(1, _BLOCK_BYTES // max(1, rows.itemsize * math.prod(rows.shape[1:])))
    return [rows[start : start + per_block] for start in range(0, len(rows), per_block)]
