"""Where transitions are kept. Storage knows slots, and nothing of priorities."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from per_dqn.jit import kernel
from per_dqn.replay import checks
from per_dqn.replay.batch import FIELDS, Batch

_BLOCK_BYTES = 1 << 24
OBSERVATIONS = "obs", "next_obs"
_COMPILED = np.float32, np.float64  # The floats that `_all_finite` takes.

Layout = dict[str, tuple[tuple[int, ...], np.dtype]]  # Each field's shape and type.


class Storage:
    """One array per field. The first transition fixes the fields, their shapes and their types."""

    def allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._layout: Layout = {}
        self._columns: list[np.ndarray] = []  # In the order of FIELDS.
        self._extras: dict[str, np.ndarray] = {}
        self._accepted: list[Any] = []

    def put(
        self,
        slot: int,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        discount: float,
        extras: Mapping[str, Any],
    ) -> None:
        obs, action, next_obs = np.asarray(obs), np.asarray(action), np.asarray(next_obs)
        kinds = [obs.shape, obs.dtype, action.shape, action.dtype, next_obs.shape, next_obs.dtype]
        for name, value in extras.items():
            array = np.asarray(value)
            kinds += name, array.shape, array.dtype
        if kinds != self._accepted:
            given = dict(zip(FIELDS, (obs, action, reward, next_obs, discount), strict=True))
            if self.check({k: np.asarray(v)[None] for k, v in {**given, **extras}.items()}):
                self._accepted = kinds
        elif (obs.dtype.kind == "f" and not _all_finite(obs, next_obs)) or (
            action.dtype.kind == "f" and not _all_finite(action, action)
        ):
            _check_finite({"obs": obs, "action": action, "next_obs": next_obs})
        self._write(slot, obs, action, reward, next_obs, discount)
        for name, value in extras.items():
            self._extras[name][slot] = value

    def put_many(self, slots: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        """Store rows that have passed `check`."""
        self._write_many(slots, *(columns[name] for name in FIELDS))
        for name, column in self._extras.items():
            column[slots] = columns[name]

    def get(self, slots: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Batch:
        if not self._layout:
            raise ValueError("the buffer is empty")
        obs, action, reward, next_obs, discount = self._columns
        batch = Batch(
            obs.take(slots, 0),
            action.take(slots, 0),
            reward.take(slots),
            next_obs.take(slots, 0),
            discount.take(slots),
            weights,
            ids,
        )
        if self._extras:
            batch.extras = {name: rows.take(slots, 0) for name, rows in self._extras.items()}
        return batch

    def check(self, columns: Mapping[str, np.ndarray]) -> bool:
        """Refuse rows that would be broadcast, or lose their value, on the way in.

        Returns whether any other rows of these shapes and types would pass too.
        """
        for name, rows in columns.items():
            if rows.dtype.kind not in "biuf":
                raise ValueError(f"{name} must be a number or an array of them, got {rows.dtype}")
        _check_finite({name: columns[name] for name in ("obs", "action", "next_obs")})
        layout = self._layout or _layout_of(columns)
        if columns.keys() != layout.keys():
            raise ValueError(f"the buffer holds the fields {list(layout)}, but got {list(columns)}")
        types = [columns[name].dtype for name in ("obs", "next_obs", "action")]
        always = types[0] == types[1] and all(t.kind != "f" or t in _COMPILED for t in types)
        for name, (shape, dtype) in layout.items():
            rows = columns[name]
            if rows.shape[1:] != shape:
                raise ValueError(f"{name} has shape {rows.shape[1:]}, but the buffer holds {shape}")
            if dtype.kind != "f" and rows.dtype != dtype:
                always = False
                if not _fits(rows, dtype):
                    raise ValueError(
                        f"{name} does not fit the buffer's {dtype}, which the first transition set"
                    )
        if not self._layout:
            self._create(layout)
        return always

    def state_dict(self, size: int) -> dict[str, Any]:
        """Views of the filled rows, in blocks that a reader can stream."""
        if not self._layout:
            return {}
        kinds = {name: [list(shape), dtype.str] for name, (shape, dtype) in self._layout.items()}
        columns = self.columns().items()
        blocks = {name: _blocks(rows[:size]) for name, rows in columns if rows.dtype != object}
        state = {"layout": kinds["obs"] + kinds["action"], "blocks": blocks}
        return state | (
            {"extras": {name: kinds[name] for name in self._extras}} if self._extras else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        obs, action, number = state["layout"][:2], state["layout"][2:], ((), np.float32)
        kinds = dict(zip(FIELDS, (obs, action, number, obs, number), strict=True))
        kinds |= state.get("extras", {})
        self._create(
            {name: (tuple(shape), np.dtype(kind)) for name, (shape, kind) in kinds.items()}
        )
        columns = {name: rows for name, rows in self.columns().items() if rows.dtype != object}
        checks.same("the columns", sorted(state["blocks"]), sorted(columns))
        for name, column in columns.items():
            start = 0
            for block in state["blocks"][name]:
                column[start : start + len(block)] = block
                start += len(block)
            checks.same("a size of", start, state.get("size", start))

    def columns(self) -> dict[str, np.ndarray]:
        return dict(zip(FIELDS, self._columns, strict=True)) | self._extras

    def _create(self, layout: Layout) -> None:
        columns = {name: self._column(name, *kind) for name, kind in layout.items()}
        self._columns = [columns.pop(name) for name in FIELDS]
        self._extras, self._layout = columns, layout

    def _column(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.zeros((self._capacity, *shape), dtype)

    def _write(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = self._columns
        obs[at], action[at], reward[at], next_obs[at], discount[at] = values

    _write_many = _write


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

    def get(self, slots: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Batch:
        batch = super().get(slots, weights, ids)
        return batch._replace(obs=self._join(batch.obs), next_obs=self._join(batch.next_obs))

    def state_dict(self, size: int) -> dict[str, Any]:
        state = super().state_dict(size)
        if state:
            shown = np.stack([self._columns[0][:size], self._columns[3][:size]])
            addresses = np.fromiter(map(id, shown.flat), np.int64, shown.size)
            _, first, numbers = np.unique(addresses, return_index=True, return_inverse=True)
            state["axis"] = self._axis
            state["frames"] = shown.ravel()[first].tolist()
            state["frame_numbers"] = numbers.reshape(shown.shape).astype(np.uint32)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state:
            checks.same("frames along axis", state.get("axis", self._axis), self._axis)
            frames = np.fromiter(state["frames"], object, len(state["frames"]))
            for column, numbers in zip((0, 3), state["frame_numbers"], strict=True):
                self._columns[column][: len(numbers)] = frames[numbers]

    def _column(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name not in OBSERVATIONS:
            return super()._column(name, shape, dtype)
        self._stack_shape = np.moveaxis(np.empty(shape), self._axis, 0).shape
        self._dtype = dtype
        return np.empty((self._capacity, self._stack_shape[0]), object)

    def _write(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = values
        super()._write(at, self._split(obs), action, reward, self._split(next_obs), discount)

    def _write_many(self, at: Any, *values: Any) -> None:
        for row in zip(at, *values, strict=True):
            self._write(*row)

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


def _layout_of(columns: Mapping[str, np.ndarray]) -> Layout:
    for name in columns.keys() - FIELDS:
        if hasattr(Batch, name) or name == "errors":
            raise ValueError(f"a field can't be named {name}, which means something else here")
    layout = {name: (rows.shape[1:], rows.dtype) for name, rows in columns.items()}
    obs = layout["obs"][0], np.result_type(columns["obs"], columns["next_obs"])
    number = (), np.dtype(np.float32)
    return layout | {"obs": obs, "next_obs": obs, "reward": number, "discount": number}


@kernel
def _all_finite(first: np.ndarray, second: np.ndarray) -> bool:
    finite = True
    for number in first.flat:
        finite &= math.isfinite(number)
    for number in second.flat:
        finite &= math.isfinite(number)
    return finite


def _check_finite(arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite, but holds {array[~np.isfinite(array)][0]}")


def _fits(rows: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(rows.astype(dtype), rows)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    per_block = max(1, _BLOCK_BYTES // max(1, rows.itemsize * math.prod(rows.shape[1:])))
    return [rows[start : start + per_block] for start in range(0, len(rows), per_block)]
