"""A buffer's items and their ids: filling it in bulk, looking into it, and saving it."""

import copy
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from per_dqn.jit import kernel
from per_dqn.replay import checks
from per_dqn.replay.batch import FIELDS, Batch
from per_dqn.replay.fields import fields_of
from per_dqn.replay.loss_adjusted import LossAdjusted
from per_dqn.replay.sampling import Strata, favor_recent
from per_dqn.replay.schemes import Proportional, Scheme
from per_dqn.replay.storage import Storage

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_BAD_ERROR, _BAD_ID = -1, -2  # From `keep_live`, in place of a count.


class Ring:
    """All of `PrioritizedReplayBuffer` but its three calls. Id n lies in slot `n % capacity`."""

    def __init__(
        self,
        capacity: int,
        scheme: Scheme | None = None,
        seed: int | np.random.SeedSequence | None = None,
        *,
        storage: Storage | None = None,
        update_every: int = 1,
    ) -> None:
        """The buffer works on its own copies of `scheme` and `storage`.

        With `update_every=K`, priorities are written at every K-th call of `update_priorities`.
        """
        self.capacity = checks.count("capacity", capacity)
        scheme = Proportional() if scheme is None else checks.scheme(scheme, Scheme)
        self._scheme: Scheme = copy.deepcopy(scheme)
        self._scheme.allocate(self.capacity)
        self._for_scheme = [field.name for field in fields_of(self._scheme)]
        # A mixture holds the scheme that may ask for weights by age.
        self._age_decay: float = getattr(getattr(scheme, "scheme", scheme), "age_decay", 0.0)
        self._storage = Storage() if storage is None else copy.deepcopy(storage)
        self._storage.allocate(self.capacity)
        self._strata = Strata(np.random.default_rng(seed))
        self._counts = np.zeros(2, np.int64)  # Items ever added; for native.py, items now held.
        self._unreported = 0  # The scheme hears of new items when it is next used.
        self._draws = np.zeros(self.capacity, np.uint32)
        self._update_every = checks.count("update_every", update_every)
        self._held_back: list[tuple[np.ndarray, np.ndarray]] = []

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def added(self) -> int:
        """How many transitions were ever added, which is also the next id."""
        return self._counts.item(0)

    @property
    def fields(self) -> list[str]:
        """The names of all that a transition holds."""
        return list(self._storage.columns())

    @property
    def scheme(self) -> Scheme:
        self._report_new_items()
        return self._scheme

    @property
    def floor(self) -> float | None:
        """The Huber threshold that a relative LAP now asks for. None under any other scheme."""
        scheme = getattr(self._scheme, "scheme", self._scheme)
        return scheme.floor if isinstance(scheme, LossAdjusted) and scheme.relative else None

    def extend(
        self,
        obs: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_obs: ArrayLike,
        discount: ArrayLike,
        errors: ArrayLike | None = None,
        **extras: ArrayLike,
    ) -> np.ndarray:
        """Add arrays of transitions, with their first TD errors if known, and return their ids."""
        rewards, discounts = checks.vector("reward", reward), checks.vector("discount", discount)
        given = dict(zip(FIELDS, (obs, action, rewards, next_obs, discounts), strict=True)) | extras
        columns = {name: np.asarray(column) for name, column in given.items()}
        count = len(rewards)
        for name, column in columns.items():
            if column.shape[:1] != (count,):
                raise ValueError(f"{name} has shape {column.shape}, but there are {count} rewards")
        valid = (abs(rewards) <= checks.FLOAT32_MAX) & (discounts >= 0.0) & (discounts <= 1.0)
        if not valid.all():
            checks.reward_and_discount(rewards[~valid][0], discounts[~valid][0])  # It raises.
        ids = np.arange(self.added, self.added + count)
        first_errors = None if errors is None else self._resolve(ids, errors, self.added + count)
        if not count:
            return ids
        checks.given(self._for_scheme, extras)
        self._storage.check(columns)
        self._report_new_items()
        for start in range(0, count, self.capacity):
            lap = slice(start, start + self.capacity)
            slots = ids[lap] % self.capacity
            self._storage.put_many(slots, {name: rows[lap] for name, rows in columns.items()})
            self._draws[slots] = 0
            self._tell_scheme(slots)
        self._counts[0] += count
        if first_errors is not None:
            self._scheme.update(*first_errors)
        return ids

    def get(self, ids: ArrayLike) -> Batch:
        """Copies of these items, with weights of 1. Nothing is drawn, and nothing changes."""
        ids = self._held(ids)
        return self._storage.get(ids % self.capacity, np.ones(len(ids), np.float32), ids)

    def column(self, name: str, ids: ArrayLike) -> np.ndarray:
        """A copy of one of the `fields` of these items."""
        return self._storage.take(name, self._held(ids) % self.capacity)

    def ids_since(self, first: int = 0) -> np.ndarray:
        """The ids from `first` on whose items are still in the buffer, oldest first."""
        return np.arange(max(first, self.added - len(self)), self.added)

    def survey(self, count: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        """A uniform sample that counts as no draw, and N P(i) for each of its rows."""
        ids = rng.integers(self.added - len(self), self.added, count)
        return self.get(ids), len(self) * self.probabilities(ids)

    def probabilities(self, ids: ArrayLike | None = None) -> np.ndarray:
        """How likely one draw is to pick each of `ids`; by default each item, oldest first."""
        slots = self._held(self.ids_since() if ids is None else ids) % self.capacity
        return self.scheme.probabilities(slots, len(self)) if len(slots) else np.empty(0)

    def draws(self, ids: ArrayLike | None = None) -> np.ndarray:
        """How often each of `ids` has been drawn; by default each item, oldest first."""
        slots = self._held(self.ids_since() if ids is None else ids) % self.capacity
        return self._draws[slots].astype(np.int64)

    def state_dict(self, snapshot: bool = False) -> dict[str, Any]:
        """Everything that later draws depend on.

        Large arrays are views, which follow later adds, unless you ask for a `snapshot`.
        """
        state = {
            "capacity": self.capacity,
            "kinds": self._kinds(),
            "added": self.added,
            "rng": self._strata.rng.bit_generator.state,
            "scheme": self.scheme.state_dict(),
            "draws": self._draws[: len(self)],
            "storage": self._storage.state_dict(len(self)),
            "held_back": [{"ids": ids, "errors": errors} for ids, errors in self._held_back],
        }
        return copy.deepcopy(state) if snapshot else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state that does not fit this buffer raises `ValueError`, and changes nothing."""
        scheme, rng = copy.deepcopy((self._scheme, self._strata.rng))
        storage = copy.copy(self._storage)
        with checks.fitting_state():
            checks.same("capacity", state["capacity"], self.capacity)
            if state["kinds"] is not None:  # None: the reader lacks the scheme's class.
                checks.same("classes", state["kinds"], self._kinds())
            added = operator.index(state["added"])
            rng.bit_generator.state = state["rng"]
            scheme.allocate(self.capacity)
            scheme.load_state_dict(state["scheme"])
            checks.same("priorities", set(state["scheme"]), set(scheme.state_dict()))
            storage.allocate(self.capacity)
            size, draws = min(added, self.capacity), np.zeros_like(self._draws)
            storage.load_state_dict(state["storage"], size)
            draws[:size] = state["draws"]
            held_back = [(update["ids"], update["errors"]) for update in state["held_back"]]
        self._scheme.allocate(self.capacity)  # The caller may hold on to this very object.
        self._scheme.load_state_dict(state["scheme"])
        self._strata.rng.bit_generator.state = state["rng"]
        self._counts[0], self._unreported = added, 0
        self._storage, self._draws, self._held_back = storage, draws, held_back

    def _kinds(self) -> list[str]:
        parts = self._scheme, getattr(self._scheme, "scheme", None), self._storage
        return [type(part).__name__ for part in parts if part is not None]

    def _favor_recent(self, ids: np.ndarray, weights: np.ndarray) -> None:
        if self._age_decay:
            favor_recent(ids, self.added, self.capacity, self._age_decay, weights)

    def _report_new_items(self) -> None:
        """`add` calls this whenever the ring wraps, so the new items' slots are in one piece."""
        if count := self._unreported:
            first = (self.added - count) % self.capacity
            self._tell_scheme(np.arange(first, first + count))
            self._unreported = 0

    def _tell_scheme(self, slots: np.ndarray) -> None:
        if not self._for_scheme:
            return self._scheme.add(slots)
        columns = self._storage.columns()
        return self._scheme.add(slots, **{name: columns[name][slots] for name in self._for_scheme})

    def _held(self, ids: ArrayLike) -> np.ndarray:
        ids, oldest = checks.ids(ids), self.added - len(self)
        if len(ids) and (ids.min() < oldest or ids.max() >= self.added):
            raise ValueError(f"the buffer holds ids {oldest} to {self.added - 1} only")
        return ids

    def _hold_back(self, ids: Any, td_errors: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """At every `update_every`-th call, the slots and errors of all that was held back."""
        self._held_back.append((checks.ids(ids), checks.vector("td_errors", td_errors)))
        if len(self._held_back) < self._update_every:
            return None
        ids, td_errors = map(np.concatenate, zip(*self._held_back, strict=True))
        self._held_back = []
        return self._resolve(ids, td_errors, self.added)

    def _resolve(self, ids: Any, td_errors: Any, added: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots and absolute errors of those ids that are still in the buffer."""
        if type(ids) is not np.ndarray or ids.dtype is not _INT64 or ids.ndim != 1:
            ids = checks.ids(ids)
        if (
            type(td_errors) is not np.ndarray
            or td_errors.dtype is not _FLOAT32
            or td_errors.ndim != 1
        ):
            td_errors = checks.vector("td_errors", td_errors)
        if len(td_errors) != (count := len(ids)):
            raise ValueError(f"got {count} ids but {len(td_errors)} TD errors")
        slots, errors = np.empty(count, _INT64), np.empty(count)
        live = keep_live(ids, td_errors, added, self.capacity, slots, errors)
        if live == count:
            return slots, errors
        if live == _BAD_ERROR:
            bad = td_errors[~np.isfinite(td_errors)][0]
            raise ValueError(f"TD errors must be finite, got {bad}; no priority was changed")
        if live == _BAD_ID:
            bad = ids[(ids < 0) | (ids >= added)][0]
            raise ValueError(f"id {bad} was never issued; no priority was changed")
        return slots[:live], errors[:live]


@kernel
def keep_live(
    ids: np.ndarray,
    td_errors: np.ndarray,
    added: int,
    capacity: int,
    slots: np.ndarray,
    errors: np.ndarray,
) -> int:
    """Fill in the slots and absolute errors of the ids that are still held, and count them."""
    live, lap_start = 0, added - added % capacity
    for i, item in enumerate(ids):
        if not math.isfinite(td_errors[i]):
            return _BAD_ERROR
        if not 0 <= item < added:
            return _BAD_ID
        if item >= added - capacity:
            slots[live] = item - lap_start + (capacity if item < lap_start else 0)
            errors[live] = abs(td_errors[i])
            live += 1
    return live
