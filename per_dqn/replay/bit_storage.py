"""Storage for observations that consist of switches."""

import math
from typing import Any

import numpy as np

from per_dqn.replay.batch import Batch
from per_dqn.replay.storage import OBSERVATIONS, Storage


class BitStorage(Storage):
    """Keeps eight entries of an observation in a byte. They must be integers or booleans."""

    def get(self, slots: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Batch:
        batch = super().get(slots, weights, ids)
        return batch._replace(obs=self._unpack(batch.obs), next_obs=self._unpack(batch.next_obs))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "frames" in state:  # Format 1 kept these observations in a `FrameStorage`.
            frames = np.array([np.frombuffer(frame, np.uint8) for frame in state["frames"]])
            packed = {
                name: [_pack(frames[part]) for part in np.split(rows, range(999, len(rows), 999))]
                for name, rows in zip(OBSERVATIONS, np.asarray(state["frame_numbers"]), strict=True)
            }
            state = state | {"blocks": state["blocks"] | packed}
        super().load_state_dict(state)

    def _column(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name in OBSERVATIONS:
            shape, dtype = (-(-math.prod(shape) // 8),), np.dtype(np.uint8)
        return super()._column(name, shape, dtype)

    def _write(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = values
        super()._write(at, np.packbits(obs), action, reward, np.packbits(next_obs), discount)

    def _write_many(self, at: Any, *values: Any) -> None:
        obs, action, reward, next_obs, discount = values
        super()._write(at, _pack(obs), action, reward, _pack(next_obs), discount)

    def _unpack(self, rows: np.ndarray) -> np.ndarray:
        shape, dtype = self._layout["obs"]
        entries = np.unpackbits(rows, 1, count=math.prod(shape))
        return entries.reshape(len(rows), *shape).astype(dtype, copy=False)


def _pack(rows: np.ndarray) -> np.ndarray:
    return np.packbits(rows.reshape(len(rows), -1), 1)
