"""From a table's cells to a log. Whatever is refused is named by its row and its column."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from per_dqn.config.settings import ColumnSettings
from per_dqn.envs.spaces import Labels, Row
from per_dqn.logs.columns import may_be_no_time, roles_in
from per_dqn.logs.log import Choices, Log, Spans
from per_dqn.logs.table import Table

MOST_CATEGORIES = 256
_USUAL_CHOICES = 32  # Actions that are numbers, with more values than this, count as continuous.
_FAR = 1e5  # From here on a float32 no longer holds two decimals.
_LARGEST = 1e30
_DAY = 86_400e6  # Microseconds.
_GAP = r"#n/a|#[\w/]+[!?]|n/a|nan|null"  # As spreadsheets and databases write one.


def read_table(source: Path | Any, title: str, settings: ColumnSettings) -> Log:
    with contextlib.closing(Table(source, title, settings.decimal)) as table:
        return _Reader(table, settings).log()


class _Reader:
    def __init__(self, table: Table, settings: ColumnSettings) -> None:
        self._table, self._settings = table, settings
        self._roles = roles = roles_in(table, settings)
        flags = [*roles.terminated, *roles.truncated]
        names = dict.fromkeys([*roles.time, *roles.reward, *flags, *roles.action])
        names |= dict.fromkeys(roles.observation)
        self._numbers = table.numbers([*names], [*flags, *roles.reward, *roles.observation])
        self._order = np.arange(table.size)  # The table's rows, in the order of the log's.

    def log(self) -> Log:
        table, roles = self._table, self._roles
        episodes, acts = self._episodes()
        if not episodes.steps:
            table.refuse("no row is followed by another of its episode, and none is terminated")
        rewards = np.where(acts, self._measurements(roles.reward[0], acts), 0.0)
        action_spaces, choices, levels = self._actions(acts)
        observed, parts, origins = zip(*map(self._feature, roles.observation), strict=True)
        space = Row(list(zip(roles.observation, observed, strict=True)))
        notes = self._notes(space, episodes)
        actions = action_spaces, choices, levels
        return Log(table.title, space, [*parts], *actions, rewards, episodes, notes, [*origins])

    def _episodes(self) -> tuple[Spans, np.ndarray]:
        """Puts the rows in order. Also returns which of them are steps."""
        table, roles = self._table, self._roles
        ids = table.identities(roles.episode[0]) if roles.episode else np.zeros(table.size, int)
        self._require(roles.episode, ids >= 0)
        times = self._times()
        if roles.episode:
            self._order = np.lexsort([*times, ids])
        elif times and not (roles.terminated or roles.truncated):
            self._order = np.argsort(times[0], kind="stable")
        last = np.append(np.diff(ids[self._order]) != 0, True)
        terminal, cut = self._flag(roles.terminated, last), self._flag(roles.truncated, last)
        spare = last & np.roll(terminal & ~last, 1) if roles.episode else np.zeros_like(last)
        if spare.any():  # The observation after the end, in a row with no action.
            spare &= table.is_blank(roles.action[0])[self._order]
        if roles.episode:
            early = "but its episode goes on; each episode needs an id of its own"
            self._require(roles.terminated, ~terminal | last | np.roll(spare, -1), early)
            self._require(roles.truncated, ~cut | last, early)
        else:
            last |= terminal | cut
        if times:
            self._check_order(times[0], ~last[:-1])
            rises = np.append(True, (np.diff(times[0][self._order]) > 0) | last[:-1])
            problem = "which is no later than the step before; name the episodes and their order "
            self._require(roles.time, rises, problem + "with columns.episode and columns.time")
        ends = np.flatnonzero(last)
        first = np.append(0, ends[:-1] + 1)
        terminates = terminal[ends] | spare[ends]
        acts = ~last | (terminal & ~spare)
        episodes = Spans(first, ends - first + acts[ends], terminates)
        self._lone_rows = int(np.count_nonzero(episodes.length == 0))
        return episodes.take(episodes.length > 0), acts

    def _times(self) -> list[np.ndarray]:
        for name in self._roles.time:
            times = self._numbers[name]
            times = self._table.times(name) if np.isnan(times).all() else times
            problem = "which is neither a number nor a time such as 2031-12-24 18:30:00"
            self._require([name], ~np.isnan(times), f"{problem}; columns.time=false ignores it")
            return [times]
        return []

    def _check_order(self, times: np.ndarray, goes_on: np.ndarray) -> None:
        """A clock that passes midnight, or a temperature named T, would shuffle the rows."""
        name, gaps = self._roles.time[0], np.diff(times[self._order])[goes_on]
        if np.isnan(self._numbers[name]).all():
            doubt = "a time of day with no date" * bool(abs(times).max() <= _DAY)
        else:
            is_guess = may_be_no_time(name, self._settings) and not np.allclose(gaps, gaps[:1])
            doubt = f"perhaps no time at all; if it is, set columns.time={name}" * is_guess
        if doubt:
            stays = np.append(True, (np.diff(self._order) > 0) | ~goes_on)
            problem = (
                f"which is out of order, and {doubt}. columns.time=false keeps the rows' order"
            )
            self._require([name], stays, problem)

    def _flag(self, names: list[str], may_be_blank: np.ndarray) -> np.ndarray:
        if not names:
            return np.zeros(self._table.size, bool)
        values = self._numbers[names[0]][self._order]
        known = (values == 0) | (values == 1)
        if not known.all():  # A last row that only supplies an observation has nothing to flag.
            blank = self._table.is_blank(names[0]) & self._table.is_blank(self._roles.action[0])
            known |= blank[self._order] & may_be_blank
        self._require(names, known, "which is not 1 or 0, true or false, yes or no")
        return values == 1

    def _feature(self, name: str) -> tuple[spaces.Space, np.ndarray, float]:
        every = np.ones(self._table.size, bool)
        if self._is_text(name, every):
            codes, labels = self._categories(name, every)
            return Labels(labels), codes.astype(np.uint8), 0.0
        values = self._measurements(name, every)
        middle = float(np.median(values))
        origin = middle if abs(middle) >= _FAR else 0.0
        leaf = spaces.Box(-np.inf, np.inf, (), np.float64)
        return leaf, (values - origin).astype(np.float32), origin

    def _actions(self, acts: np.ndarray) -> tuple[dict[str, Any], Choices | None, Any]:
        names = self._roles.action
        columns = [self._action(name, acts) for name in names]
        levels = np.stack([values for values, _ in columns], 1).astype(float)
        levels[~acts] = levels[acts.argmax()]
        choices = _choices(levels, [labels for _, labels in columns])
        found: dict[str, Any] = {"discrete": _discrete(choices.values)} if choices else {}
        if choices and len(choices.values) == 1:
            self._table.refuse(f"its only action is {choices.values[0]!r}, so there is no choice")
        if any(labels for _, labels in columns):
            if not choices:
                self._table.refuse(f"{names} hold text, and over {MOST_CATEGORIES} combinations")
            return found, choices, None
        shape = (len(names),) * (len(names) > 1)
        low, high = levels.min(0).reshape(shape or 1), levels.max(0).reshape(shape or 1)
        is_whole = (levels == np.rint(levels)).all() and abs(levels).max() < 2**31
        dtype: Any = np.int64 if is_whole else np.float64
        box = {"continuous": spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)}
        is_discrete = choices and len(choices.values) <= _USUAL_CHOICES
        return (found | box if is_discrete else box | found), choices, levels

    def _action(self, name: str, acts: np.ndarray) -> tuple[np.ndarray, list[str]]:
        if not self._is_text(name, acts):
            return self._measurements(name, acts), []
        codes, labels = self._categories(name, acts)
        is_switch = [label.lower() for label in labels] == ["false", "true"]
        return codes, [] if is_switch else labels  # As text, "false" would be truthy.

    def _is_text(self, name: str, needed: np.ndarray) -> bool:
        has_gaps = np.isnan(self._numbers[name][self._order][needed]).any()
        return bool(has_gaps) and not self._table.is_mostly_numbers(name)

    def _categories(self, name: str, needed: np.ndarray) -> tuple[np.ndarray, list[str]]:
        codes, labels = self._table.labels(name, MOST_CATEGORIES)
        self._require([name], (codes[self._order] >= 0) | ~needed)
        gaps = [n for n, label in enumerate(labels) if re.fullmatch(_GAP, label.lower())]
        self._require([name], ~np.isin(codes[self._order], gaps), "which marks a missing value")
        return codes[self._order], labels

    def _measurements(self, name: str, needed: np.ndarray) -> np.ndarray:
        values = self._numbers.pop(name)[self._order]
        self._require([name], ~np.isnan(values) | ~needed, "which is no number")
        self._require([name], (abs(values) < _LARGEST) | ~needed, "which is too large")
        return values

    def _require(self, names: list[str], fine: np.ndarray, problem: str = "") -> None:
        if names and not fine.all():
            self._table.refuse_cell(names[0], int(self._order[~fine].min()), problem)

    def _notes(self, space: Row, episodes: Spans) -> list[str]:
        table, roles = self._table, self._roles
        ended = int(episodes.terminates.sum())
        lone = f" {self._lone_rows:,} more have one row, and so no step." * bool(self._lone_rows)
        kinds = [
            f"{name!r} as {f'one of {leaf.labels}' if isinstance(leaf, Labels) else 'a number'}"
            for name, leaf in space.items()
        ]
        named = {role: names for role, names in roles._asdict().items() if role != "observation"}
        used = {name for names in roles for name in names}
        named["not used"] = [name for name in table.names if name not in used]
        listed = [f"{role}: {', '.join(map(repr, x)) or 'none'}" for role, x in named.items()]
        return [
            f"Log: {table.size:,} rows, with {episodes.steps:,} steps in {episodes.size:,} "
            f"episodes, of which {ended:,} terminate.{lone}",
            f"Columns: {'; '.join(listed)}",
            f"Observation: {'; '.join(kinds)}",
        ]


def _choices(levels: np.ndarray, labels: list[list[str]]) -> Choices | None:
    """The combinations that occur, unless there are too many."""
    codes = np.zeros(len(levels), np.int64)
    for column in levels.T:
        if len(distinct := np.unique(column)) > MOST_CATEGORIES:
            return None
        codes = codes * len(distinct) + np.searchsorted(distinct, column)
        codes = np.searchsorted(seen := np.unique(codes), codes)
        if len(seen) > MOST_CATEGORIES:
            return None
    examples = np.empty((len(seen), levels.shape[1]))
    examples[codes] = levels
    is_whole = (examples == np.rint(examples)).all() and abs(examples).max() < 2**53
    values = []
    for row in (examples.astype(int) if is_whole else examples).tolist():
        cells = [own[int(x)] if own else x for x, own in zip(row, labels, strict=True)]
        cells = [str(cell) for cell in cells] if any(labels) else cells
        values.append(cells if len(cells) > 1 else cells[0])
    return Choices(values, codes.astype(np.uint8))


def _discrete(values: list[Any]) -> spaces.Discrete:
    start = values[0]
    counts_up = isinstance(start, int) and values == list(range(start, start + len(values)))
    return spaces.Discrete(len(values), start=start) if counts_up else Labels(values)
