"""The last stage: it turns one environment's steps into n-step transitions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from per_dqn.jit import Call, Leading, copy_bytes, kernel
from per_dqn.replay.batch import FIELDS
from per_dqn.replay.fields import Field, Fold
from per_dqn.replay.stages import Stage
from per_dqn.replay.storage import Storage

Step = tuple[np.ndarray, Any, float]  # An observation, its action and its reward.
Sink = Callable[..., object]  # Called as the buffer's `add` is.

_PLAIN = float, int, bool, tuple
_NO_STEP, _GOES_ON, _CUT, _TERMINAL = range(4)  # What follows the step in a row of the ring.
_LARGE = 2.0**15  # From here on, float32 rounds a sum of a few rewards by a hundredth or more.
_NEVER = np.zeros(1, bool)
# What `_fold` works out for a transition, as 32-bit words. The count takes two.
_REWARD, _DISCOUNT, _SPAN, _ORIGIN, _COUNT = range(5)


class NStepWindow(Stage):
    """Steps wait in a ring. There a kernel folds later steps into each, and `sink` gets the result.

    While `one_step[0]` or `undiscounted[0]` is true, n or gamma counts as 1. A window that is
    `deferred` only takes steps, of built-in types, and leaves the rest to its `calls`.
    """

    def __init__(
        self,
        n: int,
        gamma: float,
        sink: Sink,
        fields: Sequence[Field] = (),
        one_step: np.ndarray = _NEVER,
        undiscounted: np.ndarray = _NEVER,
    ) -> None:
        self.sink, self.fields, self.deferred = sink, fields, False
        self._rule = n, float(gamma), one_step, undiscounted
        self._aside: NStepWindow | None = None
        self.ring = Storage()
        self.ring.allocate(n + 1)
        self._rewards, self._marks = np.zeros(n + 1), np.zeros(n + 1, np.int8)
        self._next = 0  # The row for the next step.
        self._cursor = np.zeros(2, np.int64)  # The oldest step's row, and how many were folded.
        self._folded = np.zeros((2, n + 1), np.int64)  # Their rows, and their numbers of steps.
        self._words = np.zeros(_COUNT + 2, np.float32)
        self._arguments: tuple[Any, ...] = ()
        # A field with an `over` of its own is combined in Python, from the values as they came.
        own = [field for field in fields if type(field).over is not Field.over]
        self._own = [(field, [None] * (n + 1)) for field in own]
        self._in_ring = [field for field in fields if field not in own]
        # The first value shows the ring each field's type. After it, plain values will do.
        self._plain: dict[str, type] = {}
        self._has_emitted = False
        self._write: Any = None

    @property
    def n(self) -> int:
        return 1 if self._rule[2][0] else self._rule[0]

    def push(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, **extras: Any
    ) -> None:
        self._hold(obs, action, reward, next_obs, extras, _GOES_ON)
        if not self.deferred:
            self._emit()

    def finish(
        self,
        obs: np.ndarray,
        action: Any,
        reward: float,
        next_obs: np.ndarray,
        terminal: bool,
        **extras: Any,
    ) -> None:
        self._hold(obs, action, reward, next_obs, extras, _TERMINAL if terminal else _CUT)
        if not self.deferred:
            self._emit()

    def flush(self, next_obs: np.ndarray, terminal: bool) -> None:
        if self._marks[newest := self._next - 1]:
            self.ring.records.array["next_obs"][newest] = next_obs
            self._marks[newest] = _TERMINAL if terminal else _CUT
            if not self.deferred:
                self._emit()

    def cut(self, obs: np.ndarray) -> None:
        self.flush(obs, terminal=False)

    def store(
        self,
        steps: Sequence[Step],
        extras: Mapping[str, Sequence[Any]],
        next_obs: np.ndarray,
        terminal: bool,
    ) -> None:
        """Make one transition, from the first of these steps to `next_obs`. Held steps stay."""
        n, gamma, _, undiscounted = self._rule
        self._aside = self._aside or NStepWindow(
            n, gamma, self.sink, self.fields, _NEVER, undiscounted
        )
        aside, last = self._aside, len(steps) - 1
        aside._marks[:] = aside._cursor[0] = aside._next = 0
        for index, step in enumerate(steps):
            mark = _GOES_ON if index < last else _TERMINAL if terminal else _CUT
            aside._hold(*step, next_obs, {name: extras[name][index] for name in extras}, mark)
        aside._emit(most=1)

    def calls(self) -> tuple[list[Call], Leading]:
        """What folds the steps that are ripe, and the rows of `ring` that then hold transitions."""
        return [Call(_fold, *self._arguments)], Leading(self._folded[0], self._cursor[1, ...])

    def state_dict(self) -> dict[str, Any]:
        rows = (self._cursor[0] + np.arange(np.count_nonzero(self._marks))) % len(self._marks)
        extras = {field.name: np.array([]) for field in self.fields}
        if not len(rows):
            return {"steps": [], "extras": extras}
        held = self.ring.records.array[rows]
        extras |= {field.name: held[field.name].copy() for field in self._in_ring}
        extras |= {field.name: np.array([values[n] for n in rows]) for field, values in self._own}
        actions = held["action"].tolist() if held["action"].ndim == 1 else held["action"].copy()
        steps = zip(held["obs"].copy(), actions, self._rewards[rows].tolist(), strict=True)
        return {"steps": [list(step) for step in steps], "extras": extras}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._marks[:] = self._cursor[0] = self._next = 0
        columns = {field.name: state["extras"][field.name] for field in self.fields}
        columns = {name: x.tolist() if x.ndim == 1 else x for name, x in columns.items()}
        for index, (obs, action, reward) in enumerate(state["steps"]):
            extras = {name: column[index] for name, column in columns.items()}
            self._hold(obs, action, reward, obs, extras, _GOES_ON)  # A later step brings next_obs.

    def _hold(
        self, obs: Any, action: Any, reward: float, next_obs: Any, extras: dict[str, Any], mark: int
    ) -> None:
        row = self._next
        if self.deferred:
            self._write = self._write or self.ring.trusted_writer(obs, action, next_obs, extras)
            self._write(row, obs, action, next_obs, extras)
        else:
            for field, values in self._own:
                values[row] = extras[field.name]
            self.ring.put(row, obs, action, 0.0, next_obs, 0.0, self._typed(extras))
            self._arguments = self._arguments or self._fold_arguments()
        self._rewards[row], self._marks[row] = reward, mark
        self._next = row + 1 if row < self._rule[0] else 0

    def _typed(self, extras: dict[str, Any]) -> dict[str, Any]:
        typed = {}
        for field in self._in_ring:
            value = extras[name := field.name]
            if type(value) is not self._plain.get(name):
                array = np.asarray(value, field.dtype)
                if type(value) in _PLAIN and np.asarray(value).dtype.kind == array.dtype.kind:
                    self._plain[name] = type(value)
                value = array
            typed[name] = value
        return typed

    def _emit(self, most: int | None = None) -> None:
        _fold(*self._arguments)
        records, (_, gamma, _, undiscounted) = self.ring.records.array, self._rule
        for index in range(most or self._cursor.item(1)):
            row = self._folded.item(0, index)
            record = records[row : row + 1].copy()[0]  # A sink may keep what it is given.
            # The first transition shows the sink each type. After it, plain values are quicker.
            plain, self._has_emitted = record.item() if self._has_emitted else record, True
            given = dict(zip(records.dtype.names or (), plain, strict=True))
            for field, values in self._own:
                held = [values[(row + n) % len(values)] for n in range(self._folded.item(1, index))]
                combined = field.over(held, 1.0 if undiscounted[0] else gamma)
                given[field.name] = np.asarray(combined, field.dtype)
            usual = [given.pop(name) for name in FIELDS]
            self.sink(*usual, **given)

    def _fold_arguments(self) -> tuple[Any, ...]:
        """The moves say what a transition takes from its last step, or from `words`."""
        array, words = self.ring.records.array, self._words.ctypes.data
        folds = {field.name: field.fold for field in self._in_ring} | {"next_obs": Fold.LAST}
        sources = {Fold.SPAN: _SPAN, Fold.ORIGIN: _ORIGIN, Fold.COUNT: _COUNT}
        computed = {name: sources[fold] for name, fold in folds.items() if fold in sources}
        moves = []
        for name, word in (computed | {"reward": _REWARD, "discount": _DISCOUNT}).items():
            width, end = array[name].itemsize, array[name].ctypes.data + array[name][:1].nbytes
            moves.append((end - width, words + 4 * word, 0, width))
        for column in (array[name] for name, fold in folds.items() if fold == Fold.LAST):
            moves.append(
                (column.ctypes.data, column.ctypes.data, array.itemsize, column[:1].nbytes)
            )
        large = _LARGE if Fold.ORIGIN in folds.values() else np.inf
        ring = self._rewards, self._marks, self._cursor, self._folded
        return *ring, *self._rule, large, self._words, np.array(moves), array.itemsize


@kernel
def _fold(
    rewards: np.ndarray,
    marks: np.ndarray,
    cursor: np.ndarray,
    folded: np.ndarray,
    n: int,
    gamma: float,
    one_step: np.ndarray,
    undiscounted: np.ndarray,
    large: float,
    words: np.ndarray,
    moves: np.ndarray,
    row_bytes: int,
) -> None:
    """Make a transition of each step that n steps or an end have followed, in its own row."""
    n, gamma = 1 if one_step[0] else n, 1.0 if undiscounted[0] else gamma
    first, cursor[1] = cursor[0], 0
    while marks[first]:
        origin = np.float64(np.float32(rewards[first])) if abs(rewards[first]) >= large else 0.0
        total, span, discount, count, last, row = 0.0, 0.0, 1.0, 0, first, first
        while marks[row] and (not count or marks[last] == _GOES_ON):
            total += discount * (rewards[row] - origin)
            span, discount, count = span + discount, discount * gamma, count + 1
            last, row = row, row + 1 if row + 1 < len(marks) else 0
        if marks[last] == _GOES_ON and count < n:
            break
        words[_REWARD], words[_SPAN], words[_ORIGIN] = total, span, origin
        words[_DISCOUNT] = 0.0 if marks[last] == _TERMINAL else discount
        folded[0, cursor[1]], folded[1, cursor[1]] = first, count
        words[_COUNT:].view(np.int64)[0] = count
        for target, source, stride, width in moves:
            if not stride or last != first:
                copy_bytes(target + first * row_bytes, source + last * stride, width)
        marks[first], cursor[1] = _NO_STEP, cursor[1] + 1
        cursor[0] = first = first + 1 if first + 1 < len(marks) else 0
