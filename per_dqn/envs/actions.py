"""Between an agent's actions and the environment's own, and from the environment's masks."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.envs.spaces import one_line, shown
from per_dqn.errors import SettingsError

MOST_COMBINATIONS = 4096  # Each is an output of the network, and needs trying.
_UNBOUNDED = 1e12  # Some environments write a huge number where they mean infinity.


class DiscreteActions:
    """Agents number actions from 0."""

    kind = "discrete"
    blank = np.zeros((), np.int64)

    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.size, self.start = space, int(space.n), int(space.start)
        self._decoded: dict[int, Any] = {}  # Making a NumPy scalar is slow, and they never change.

    def decode(self, action: Any) -> Any:
        if (found := self._decoded.get(number := int(action))) is None:
            found = self._decoded[number] = np.dtype(self.space.dtype).type(number + self.start)
        return found

    def encode(self, action: Any) -> int:
        number = np.asarray(action).item() - self.start
        if number not in range(self.size):
            raise _outside(self.space, action)
        return int(number)

    def legal(self, mask: Any) -> np.ndarray:
        """One new boolean for each action."""
        return _booleans(mask, self.size)


class ProductActions:
    """`MultiDiscrete` and `MultiBinary`: an agent's action is the number of a row of `table`.

    With `square_is_grid`, a 2x2 mask is known to be a grid of the combinations.
    """

    kind = "discrete"
    blank = np.zeros((), np.int64)

    def __init__(
        self, space: spaces.MultiDiscrete | spaces.MultiBinary, square_is_grid: bool
    ) -> None:
        self._square_is_grid = square_is_grid
        binary = isinstance(space, spaces.MultiBinary)
        counts, start = (np.full(space.shape, 2), 0) if binary else (space.nvec, space.start)  # type: ignore[union-attr]
        self.space, self._counts = space, tuple(counts.ravel().tolist())
        self.size, self._has_grids = math.prod(self._counts), not binary
        if self.size > MOST_COMBINATIONS:
            size = f"{self.size:,}" if self.size < 10**15 else f"10^{math.log10(self.size):.0f}"
            raise SettingsError(
                f"the action space {one_line(space)} has {size} combinations, and the limit is "
                f"{MOST_COMBINATIONS:,}; choose one part per step, or make the actions a Box"
            )
        digits = np.array(list(np.ndindex(self._counts))).reshape(-1, *space.shape)
        self.table = (digits + start).astype(space.dtype)

    def decode(self, action: Any) -> Any:
        return self.table[int(action)].copy()

    def encode(self, action: Any) -> int:
        rows = np.flatnonzero((self.table.reshape(self.size, -1) == np.ravel(action)).all(1))
        if not len(rows) or np.size(action) != len(self._counts):
            raise _outside(self.space, action)
        return int(rows[0])

    def legal(self, mask: Any) -> np.ndarray:
        """From a mask for each part, apart or joined, or from one over the combinations."""
        counts = self._counts
        rows = mask_rows(mask)
        if tuple(map(np.size, rows)) != counts:
            is_array = len(set(map(np.shape, rows))) == 1
            grid = is_array and np.shape(mask) == counts and self._has_grids
            if grid and counts == (2, 2) and not self._square_is_grid:
                raise ValueError(
                    "a 2x2 action mask is ambiguous: it could hold a row for each part, or be a "
                    "grid of the combinations; give the rows as a tuple, or use Discrete(4)"
                )
            flat = np.concatenate([np.ravel(row) for row in rows])
            if len(flat) != sum(counts) or grid:
                return _booleans(flat, self.size, f", or {sum(counts)} for the parts joined")
            rows = np.split(flat, np.cumsum(counts)[:-1])
        parts = [_booleans(part, count) for part, count in zip(rows, counts, strict=True)]
        return functools.reduce(np.logical_and.outer, parts).ravel()


class ContinuousActions:
    """Agents act in [-1, 1], in one dimension."""

    kind = "continuous"

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.size = space, math.prod(space.shape)
        self.blank = np.zeros(self.size, np.float32)
        self.centre, self.reach = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2

    def decode(self, action: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.reach * action.reshape(self.space.shape)
        inside = np.minimum(np.maximum(scaled, self.space.low), self.space.high)  # Beats `np.clip`.
        return np.asarray(inside, self.space.dtype)

    def encode(self, action: Any) -> np.ndarray:
        if not np.isfinite(action).all():
            raise _outside(self.space, action)
        offset = np.reshape(action, self.space.shape) - self.centre
        share = np.divide(offset, self.reach, np.zeros(offset.shape), where=self.reach > 0)
        return share.clip(-1, 1).astype(np.float32).ravel()


Actions = DiscreteActions | ProductActions | ContinuousActions


def actions_for(space: spaces.Space, square_is_grid: bool = False) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return ProductActions(space, square_is_grid)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return ContinuousActions(space)
    raise SettingsError(
        f"no agent serves the action space {one_line(space)}; wrap the environment so that its "
        "actions are Discrete, MultiDiscrete, MultiBinary, or a bounded Box of floats"
    )


def check_bounded(space: spaces.Space) -> None:
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return
    reach = float(max(abs(space.low).max(), abs(space.high).max()))
    if reach >= min(_UNBOUNDED, float(np.finfo(space.low.dtype).max)):
        raise SettingsError(
            f"the action space {one_line(space)} is unbounded, or as good as; declare a bounded "
            "Box with the range of actions that make sense"
        )


def mask_rows(mask: Any) -> list[Any]:
    """The arrays in a mask, which may lie in tuples as deep as its `MultiDiscrete` has axes."""
    sequences = tuple | list | np.ndarray
    nested = isinstance(mask, tuple | list) and mask and isinstance(mask[0], sequences)
    return [row for part in mask for row in mask_rows(part)] if nested else [mask]


def _outside(space: spaces.Space, action: Any) -> ValueError:
    return ValueError(f"the action {shown(action)} is not in {one_line(space)}")


def _booleans(mask: Any, size: int, other_sizes: str = "") -> np.ndarray:
    array = np.asarray(mask)
    if array.size != size or array.dtype.kind not in "biuf":
        raise ValueError(f"the action mask needs {size} entries{other_sizes}: got {shown(mask)}")
    legal = array.astype(bool)
    # A mask of 0 and -inf, made for adding to logits, would read as its own opposite.
    if array.dtype.kind != "b" and legal.tolist() != array.tolist():
        raise ValueError(f"the action mask must hold 1 for legal and else 0: got {shown(mask)}")
    return legal if legal.ndim == 1 else legal.ravel()
