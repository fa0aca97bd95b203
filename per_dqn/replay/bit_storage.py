"""Storage for observations that consist of switches."""

import math
from typing import Any

import numpy as np

from per_dqn.jit import kernel, prefetch
from per_dqn.replay.storage import OBSERVATIONS, Storage


class BitStorage(Storage):
    """Keeps eight entries of an observation in a byte. They must be integers or booleans."""

    _packed = OBSERVATIONS

    def load_state_dict(self, state: dict[str, Any], size: int) -> None:
        if "frames" in state:  # Format 1 kept these observations in a `FrameStorage`.
            frames = np.array([np.frombuffer(frame, np.uint8) for frame in state["frames"]])
            packed = {
                name: [_pack(frames[part]) for part in np.split(rows, range(999, len(rows), 999))]
                for name, rows in zip(OBSERVATIONS, np.asarray(state["frame_numbers"]), strict=True)
            }
            state = state | {"blocks": state["blocks"] | packed}
        super().load_state_dict(state, size)

    def _column(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name in OBSERVATIONS:
            shape, dtype = (-(-math.prod(shape) // 8),), np.dtype(np.uint8)
        return super()._column(name, shape, dtype)

    def _pack(self, obs: np.ndarray) -> np.ndarray:
        return np.packbits(obs)

    def _unpack(self, column: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
        _unpack_bits(column, slots, out)


def _pack(rows: np.ndarray) -> np.ndarray:
    return np.packbits(rows.reshape(len(rows), -1), 1)


@kernel
def _unpack_bits(rows: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    for slot in slots:
        prefetch(rows, slot * rows.shape[1])
    entries, count = out.flat, out.size // max(len(out), 1)
    whole = count // 8
    for i, slot in enumerate(slots):
        row, first = rows[np.uint64(slot)], i * count
        for byte in range(whole):
            bits = row[byte]
            for bit in range(8):
                entries[np.uint64(first + 8 * byte + bit)] = bits >> (7 - bit) & 1
        for bit in range(count % 8):
            entries[first + 8 * whole + bit] = row[whole] >> (7 - bit) & 1
