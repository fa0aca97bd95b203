"""Between an agent's actions and the environment's own."""

import functools
import itertools
import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from per_dqn.config.settings import AUTO, AgentSettings
from per_dqn.envs.masks import as_booleans, mask_rows
from per_dqn.envs.spaces import Labels, one_line, shown
from per_dqn.errors import SettingsError

MOST_COMBINATIONS = 4096  # Each is an output of the network, and needs trying.
MOST_CHOICES = 65_536  # Of all branches together.
WIDEST_FOR_DQN = 7  # Whole numbers in a Box's range. From 8 on, rounding was measured to win.
_LEEWAY = 1.01  # How far past its range a recorded action may lie, as after rounding.
_UNBOUNDED = 1e12  # Some environments write a huge number where they mean infinity.

# An agent's action is one number, a number for each part, or a point in [-1, 1].
Form = Literal["numbered", "branched", "continuous"]


class _Numbered:
    """Agents number the `size` actions from 0. A mask has a boolean for each."""

    kind, form = "discrete", "numbered"
    blank = np.zeros((), np.int64)
    size: int

    @property
    def combinations(self) -> int:
        return self.size

    def any_legal(self, legal: np.ndarray) -> Any:
        return legal[legal.argmax()]  # Beats `any`.

    def random(self, rng: np.random.Generator, legal: np.ndarray | None) -> Any:
        return rng.choice(self.size if legal is None else np.flatnonzero(legal))

    def nearest_legal(self, action: Any, legal: np.ndarray) -> Any:
        return _nearest(action, np.flatnonzero(legal))

    def spread(self, most: int) -> list[Any]:
        """All the actions, or else so many, evenly apart."""
        return np.linspace(0, self.size - 1, min(most, self.size)).round().astype(int).tolist()


class DiscreteActions(_Numbered):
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
        return as_booleans(mask, self.size)


class LabelledActions(DiscreteActions):
    """A log's own actions: an agent's is the number of a row of `table`."""

    def __init__(self, space: Labels) -> None:
        super().__init__(space)
        self._labels, self.table = space.labels, np.array(space.labels)

    def decode(self, action: Any) -> Any:
        return self.table[int(action)].copy()

    def encode(self, action: Any) -> int:
        if (label := np.asarray(action).tolist()) not in self._labels:
            raise _outside(self.space, action)
        return self._labels.index(label)


class Parts:
    """A `MultiDiscrete`, a `MultiBinary` or a `Box` of whole numbers, flattened.

    Part i is one of `counts[i]` numbers from `lows[i]` on. With `square_is_grid`, a 2x2 mask is
    known to be a grid of the combinations.
    """

    def __init__(self, space: Any, square_is_grid: bool = False) -> None:
        self.space, self._square_is_grid = space, square_is_grid
        if isinstance(space, spaces.MultiBinary):
            lows, counts = np.zeros(space.shape), np.full(space.shape, 2)
        elif isinstance(space, spaces.MultiDiscrete):
            lows, counts = space.start, space.nvec
        else:
            lows, counts = space.low, space.high.astype(np.int64) - space.low.astype(np.int64) + 1
        self.lows = np.ravel(lows).astype(np.int64)
        self.counts: tuple[int, ...] = tuple(np.ravel(counts).tolist())

    @property
    def combinations(self) -> int:
        return math.prod(self.counts)

    def _choices(self, action: Any) -> np.ndarray:
        """Of the environment's action: each part's, from 0."""
        if np.size(action) == len(self.counts):
            choices = np.ravel(action) - self.lows
            if self._holds(choices):
                return choices.astype(np.int64)
        raise _outside(self.space, action)

    def _holds(self, choices: np.ndarray) -> Any:
        return ((choices >= 0) & (choices < self.counts) & (choices == choices.round())).all()

    def flat_mask(self, mask: Any) -> tuple[np.ndarray, bool]:
        """Also whether it is a mask for each part, apart or joined."""
        counts, rows = self.counts, mask_rows(mask)
        flat = np.concatenate([np.ravel(row) for row in rows])
        if tuple(map(np.size, rows)) == counts:
            return flat, True
        is_array = len(set(map(np.shape, rows))) == 1
        is_binary = isinstance(self.space, spaces.MultiBinary)
        grid = is_array and np.shape(mask) == counts and not is_binary
        if grid and counts == (2, 2) and not self._square_is_grid:
            raise ValueError(
                "a 2x2 action mask is ambiguous: it could hold a row for each part, or be a "
                "grid of the combinations; give the rows as a tuple, or use Discrete(4)"
            )
        return flat, len(flat) == sum(counts) and not grid


class ProductActions(Parts, _Numbered):
    """An agent's action is the number of a row of `table`, which holds every combination."""

    def __init__(self, space: Any, square_is_grid: bool) -> None:
        super().__init__(space, square_is_grid)
        self.size = self.combinations
        if self.size > MOST_COMBINATIONS:
            raise SettingsError(
                f"the action space {one_line(space)} has {how_many(self.size)} combinations, and "
                f"the limit with agent.branches=false is {MOST_COMBINATIONS:,}"
            )
        choices = np.array(list(itertools.product(*map(range, self.counts))))
        self.table = (choices + self.lows).astype(space.dtype).reshape(-1, *space.shape)

    def decode(self, action: Any) -> Any:
        return self.table[int(action), ...].copy()

    def encode(self, action: Any) -> int:
        digits = zip(self._choices(action).tolist(), self.counts, strict=True)
        return functools.reduce(lambda number, digit: number * digit[1] + digit[0], digits, 0)

    def legal(self, mask: Any) -> np.ndarray:
        """From a mask for each part, or from one over the combinations."""
        flat, by_part = self.flat_mask(mask)
        if not by_part:
            return as_booleans(flat, self.size, f", or {sum(self.counts)} for the parts joined")
        rows = np.split(as_booleans(flat, len(flat)), np.cumsum(self.counts)[:-1])
        return functools.reduce(lambda both, row: np.outer(both, row).ravel(), rows)


class BranchedActions(Parts):
    """Each choice of each part is one of `size` columns, of the values and of a mask.

    An agent's action is a column for each part, and `table` has the number behind each column.
    """

    kind, form = "discrete", "branched"

    def __init__(self, space: Any, square_is_grid: bool) -> None:
        super().__init__(space, square_is_grid)
        self.size, self.blank = sum(self.counts), np.zeros(len(self.counts), np.int64)
        if self.size > MOST_CHOICES:
            remedy = "use agent=sac" if isinstance(space, spaces.Box) else "make it a Box"
            raise SettingsError(
                f"the parts of the action space {one_line(space)} have {how_many(self.size)} "
                f"choices in all, and DQN's limit is {MOST_CHOICES:,}; for quantities, {remedy}"
            )
        self._widths = np.array(self.counts)
        self.firsts = self._widths.cumsum() - self._widths  # Each part's first column.
        numbers = np.arange(self.size) + (self.lows - self.firsts).repeat(self.counts)
        self.table = numbers.astype(space.dtype)

    def decode(self, action: np.ndarray) -> np.ndarray:
        return self.table[action].reshape(self.space.shape)

    def encode(self, action: Any) -> np.ndarray:
        return self.firsts + self._choices(action)

    def legal(self, mask: Any) -> np.ndarray:
        flat, by_part = self.flat_mask(mask)
        if by_part:
            return as_booleans(flat, self.size)
        if len(flat) == self.combinations:
            raise ValueError(
                "branches choose each part alone, so an action mask over the combinations needs "
                "agent.branches=false; or give a mask for each part"
            )
        raise ValueError(
            f"the action mask needs {self.size} entries, one for each choice of each part: got "
            f"{shown(mask)}"
        )

    def any_legal(self, legal: np.ndarray) -> Any:
        return np.logical_or.reduceat(legal, self.firsts).all()

    def random(self, rng: np.random.Generator, legal: np.ndarray | None) -> np.ndarray:
        shares = rng.random(len(self.counts))
        if legal is None:
            return self.firsts + (shares * self._widths).astype(np.int64)
        counts = np.add.reduceat(legal, self.firsts, dtype=np.int64)
        return legal.nonzero()[0][counts.cumsum() - counts + (shares * counts).astype(np.int64)]

    def nearest_legal(self, action: np.ndarray, legal: np.ndarray) -> np.ndarray:
        columns = legal.nonzero()[0]
        by_part = np.split(columns, columns.searchsorted(self.firsts[1:]))
        return np.array(list(map(_nearest, action, by_part)))

    def spread(self, most: int) -> list[Any]:
        """So many actions at most, from all the parts at their lowest to all at their highest."""
        shares = np.linspace(0, 1, min(most, max(self.counts)))
        return list(self.firsts + np.outer(shares, self._widths - 1).round().astype(np.int64))


class ContinuousActions:
    """Agents act in [-1, 1], in one dimension."""

    kind = form = "continuous"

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
        return self._shares(np.reshape(action, self.size) - self.centre.ravel())

    def encode_rows(self, rows: np.ndarray) -> np.ndarray:
        """Of actions that were really taken. So unlike `encode`, it refuses one out of range."""
        if rows.shape[1] == self.size:
            offsets = rows - self.centre.ravel()
            if (abs(offsets) <= _LEEWAY * self.reach.ravel()).all():
                return self._shares(offsets)
        raise _outside(self.space, rows.squeeze())

    def _shares(self, offsets: np.ndarray) -> np.ndarray:
        reach = self.reach.ravel()
        shares = np.divide(offsets, reach, np.zeros(offsets.shape), where=reach > 0)
        return shares.clip(-1, 1).astype(np.float32)


class RoundedActions(Parts):
    """Whole numbers for an agent that acts in [-1, 1]. Each number has an equal share of that."""

    kind = form = "continuous"

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.size, self._widths = len(self.counts), np.array(self.counts)
        self.blank = np.zeros(self.size, np.float32)

    def decode(self, action: np.ndarray) -> np.ndarray:
        choices = ((action.astype(float) + 1) / 2 * self._widths).astype(np.int64)
        numbers = self.lows + np.minimum(choices, self._widths - 1)
        return numbers.astype(self.space.dtype).reshape(self.space.shape)

    def encode(self, action: Any) -> np.ndarray:
        return self.encode_rows(np.reshape(action, (1, -1)))[0]

    def encode_rows(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1] != self.size or not self._holds(choices := rows - self.lows):
            raise _outside(self.space, rows.squeeze())
        return ((2 * choices + 1) / self._widths - 1).astype(np.float32)


Actions = DiscreteActions | ProductActions | BranchedActions | ContinuousActions | RoundedActions


def kinds_for(space: spaces.Space) -> tuple[str, ...]:
    """The kinds of agent that can serve the space, with the best first."""
    if not _is_whole_box(space):
        return ("continuous",) if isinstance(space, spaces.Box) else ("discrete",)
    is_wide = max(Parts(space).counts) > WIDEST_FOR_DQN
    return ("continuous", "discrete") if is_wide else ("discrete", "continuous")


def form_for(space: spaces.Space, agent: AgentSettings | None = None) -> Form:
    kinds = kinds_for(space)
    if (agent.actions if agent and agent.actions in kinds else kinds[0]) == "continuous":
        return "continuous"
    if not _has_parts(space):
        return "numbered"
    branches = getattr(agent, "branches", AUTO)
    if branches == AUTO:
        branches = Parts(space).combinations > MOST_COMBINATIONS
    return "branched" if branches else "numbered"


def actions_for(
    space: spaces.Space, square_is_grid: bool = False, form: Form | None = None
) -> Actions:
    if isinstance(space, spaces.Discrete):
        return LabelledActions(space) if isinstance(space, Labels) else DiscreteActions(space)
    if _has_parts(space):
        form = form or form_for(space)
        if form == "continuous":
            return RoundedActions(space)
        return (BranchedActions if form == "branched" else ProductActions)(space, square_is_grid)
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    raise SettingsError(
        f"no agent serves the action space {one_line(space)}; wrap the environment so that its "
        "actions are Discrete, MultiDiscrete, MultiBinary, or a bounded Box"
    )


def check_bounded(space: spaces.Space) -> None:
    if not isinstance(space, spaces.Box):
        return
    dtype, reach = space.low.dtype, abs(np.array([space.low, space.high], float)).max()
    largest = float(np.finfo(dtype).max) if dtype.kind == "f" else math.inf
    if dtype.kind in "iu" and dtype.itemsize > 2:  # The whole of a narrower type may be meant.
        largest = np.iinfo(dtype).max
    if reach >= min(_UNBOUNDED, largest) or not space.is_bounded():
        raise SettingsError(
            f"the action space {one_line(space)} is unbounded, or as good as; declare a bounded "
            "Box with the range of actions that make sense"
        )


def how_many(count: int) -> str:
    return f"{count:,}" if count < 10**9 else f"about 10^{math.log10(count):.0f}"


def _is_whole_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind != "f"


def _has_parts(space: spaces.Space) -> bool:
    return isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) or _is_whole_box(space)


def _nearest(number: int, among: np.ndarray) -> int:
    return int(among[abs(among - number).argmin()])


def _outside(space: spaces.Space, action: Any) -> ValueError:
    return ValueError(f"the action {shown(action)} is not in {one_line(space)}")
