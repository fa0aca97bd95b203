"""A seeded Atari reset that does not read the ROM again, and gives the very same episode."""

import math
import struct
from typing import Any

import numpy as np

_NEVER = 1e-18
_LENGTH_AT = 24  # In a state, that of the part which holds the generator.


class QuickLoad:
    """Stands in for ALE's `load_game`, which takes fifteen times as long as the rest of a reset.

    Freshly loaded games differ only in the generator for sticky actions, so the first one's state
    is restored with another generator in it. That is done only once it has predicted a real load
    byte for byte.
    """

    def __init__(self, game: Any) -> None:
        self._ale, self._load = game.ale, game.load_game
        self._first: tuple[bytes, bytes] | None = None  # A state, and the generator in it.
        self._proven = False
        self._state_class: Any = None

    def __call__(self) -> None:
        ale = self._ale
        generator = _as_stored(ale.getInt("random_seed") % 2**32)
        predicted = self._first and _exchanged(*self._first, generator)
        if self._proven:
            self._let_go_of_the_joystick()
            ale.restoreState(self._state_class(predicted))
            return
        self._load()
        state = ale.cloneState(include_rng=True)
        self._state_class, stored = type(state), state.serialize()
        self._first = self._first or (stored, generator)
        self._proven = stored == predicted and len(generator) != len(self._first[1])

    def _let_go_of_the_joystick(self) -> None:
        """The last action is no part of the state, and may stick for a while."""
        sticks = self._ale.getFloat("repeat_action_probability")
        for _ in range(math.ceil(math.log(_NEVER, sticks)) if 0 < sticks < 1 else 1):
            self._ale.act(0)


def _exchanged(state: bytes, old: bytes, new: bytes) -> bytes:
    changed = bytearray(state.replace(old, new))
    [length] = struct.unpack_from("<i", state, _LENGTH_AT)
    struct.pack_into("<i", changed, _LENGTH_AT, length + len(new) - len(old))
    return bytes(changed)


def _as_stored(seed: int) -> bytes:
    """A newly seeded Mersenne Twister, as ALE serialises it."""
    words: Any = np.random.RandomState(seed).get_state()
    text = " ".join(map(str, [*words[1].tolist(), len(words[1])])).encode()
    return struct.pack("<i", len(text)) + text
