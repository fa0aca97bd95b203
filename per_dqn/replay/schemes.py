"""Priority schemes: each turns absolute errors into the probabilities of being drawn.

With `adding`, `drawing` and `updating`, a built-in one hands the kernels of its methods to the
native step.
"""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from per_dqn.jit import Call, Leading, kernel
from per_dqn.replay import checks
from per_dqn.replay.fields import Field
from per_dqn.replay.sampling import BELOW_ONE
from per_dqn.replay.sum_tree import SumTree

_MEAN_ERROR_RATE = 0.01  # How far each update moves LAP's running mean.
_HALVINGS = 20  # Of a priority under `Recency`, from the newest item to the oldest.


@runtime_checkable
class Scheme(Protocol):
    """What the buffer asks of a scheme. Slots are int64 arrays, and the first `size` are filled.

    A scheme that needs more than errors lists `Field`s as `fields`. `add` then gets their columns.
    """

    def allocate(self, capacity: int) -> None:
        """Start empty, with room for `capacity` items."""

    def add(self, slots: np.ndarray) -> None:
        """New items, whose errors are unknown, took these slots. Slots fill in ring order.

        The buffer gathers its new items, and reports them before it next uses the scheme.
        """

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Take finite absolute errors (float64). Where a slot repeats, its last error counts."""

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        """Map each point in [0, 1) to a slot, by the inverse of the cumulative distribution."""

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        """The probability that one draw picks each of these slots."""

    def state_dict(self) -> dict[str, Any]:
        """Arrays, numbers and strings from which `load_state_dict` restores the scheme."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheme, right after `allocate`."""


class Uniform:
    """Every item is equally likely, so every weight is 1."""

    def allocate(self, capacity: int) -> None:
        pass

    def add(self, slots: np.ndarray) -> None:
        pass

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        pass

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        slots = np.empty(len(points), np.int64)
        _draw_evenly(points, size, slots, np.empty(len(points)))
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return np.full(len(slots), 1.0 / size)

    def adding(self, slots: Leading) -> list[Call]:
        return []

    def drawing(self, *arrays: np.ndarray) -> list[Call]:
        """From points and a size, to slots and their probabilities."""
        return [Call(_draw_evenly, *arrays)]

    def updating(self, slots: np.ndarray, errors: np.ndarray) -> list[Call]:
        return []

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Proportional:
    """An item's mass is `(min(|error|, clip) + eps) ** alpha`. A new item gets the largest."""

    def __init__(self, alpha: float = 0.6, eps: float = 1e-5, clip: float | None = None) -> None:
        self.alpha = checks.share("alpha", alpha)
        self.eps = checks.non_negative("eps", eps)
        self.clip = None if clip is None else checks.positive("clip", clip)
        self._floor = np.zeros(1)

    def allocate(self, capacity: int) -> None:
        self._tree = SumTree(capacity)
        # Priority 1, as far as the bounds allow: new items inherit it, so it must obey them.
        first = min(max(1.0, self._floor.item()), (self.clip or math.inf) + self.eps)
        self._first_mass = first**self.alpha

    def add(self, slots: np.ndarray) -> None:
        self._tree.set_to_largest(slots, self._first_mass)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._tree.set(slots, errors, (self._floor.item(), *self._formula()))

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        return self._tree.find(points, size)

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        return self._tree.shares(slots, size)

    def adding(self, slots: Leading) -> list[Call]:
        return [self._tree.setting_to_largest(slots, self._first_mass)]

    def drawing(self, *arrays: np.ndarray) -> list[Call]:
        return self._tree.finding(*arrays)

    def updating(self, slots: np.ndarray, errors: np.ndarray) -> list[Call]:
        return [self._tree.setting(slots, errors, (self._floor[0, ...], *self._formula()))]

    def state_dict(self) -> dict[str, Any]:
        return {"masses": self._tree.masses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree.set(np.arange(len(state["masses"])), state["masses"])

    def _formula(self) -> tuple[float, float, float]:
        return self.clip or math.inf, self.eps, self.alpha


class LossAdjusted(Proportional):
    """LAP: the mass is `max(|error|, floor) ** alpha`.

    The floor is `kappa`, or if `relative`, `kappa` times the running mean of the errors. Pair it
    with a Huber loss whose threshold is `floor`, and sample with `beta=0`.
    """

    def __init__(self, alpha: float = 0.4, kappa: float = 1.0, relative: bool = False) -> None:
        super().__init__(alpha, eps=0.0)
        self.kappa, self.relative = checks.positive("kappa", kappa), relative

    @property
    def floor(self) -> float:
        return self._floor.item()

    def allocate(self, capacity: int) -> None:
        self._floor, self._updates = np.array([self.kappa]), np.zeros(1, np.int64)
        super().allocate(capacity)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        if self.relative:
            _follow_errors(errors, self.kappa, self._floor, self._updates)
        super().update(slots, errors)

    def updating(self, slots: np.ndarray, errors: np.ndarray) -> list[Call]:
        follow = Call(_follow_errors, errors, self.kappa, self._floor, self._updates)
        return [follow] * bool(self.relative) + super().updating(slots, errors)

    def state_dict(self) -> dict[str, Any]:
        mean = {"floor": self.floor, "updates": self._updates.item()}
        return super().state_dict() | (mean if self.relative else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.relative:
            self._floor[0], self._updates[0] = state["floor"], state["updates"]


class Recency(Uniform):
    """Errors play no part: a priority halves for each twentieth of the items that is newer.

    The mass is `priority ** alpha`. Sample with `beta=0`, since weights would undo the preference.
    """

    def __init__(self, alpha: float = 0.5) -> None:
        self.alpha = checks.share("alpha", alpha)
        # The log of the newest mass over the oldest. At 0 the formulas below would be 0/0.
        self._decay = max(self.alpha * _HALVINGS * math.log(2), 1e-100)

    def allocate(self, capacity: int) -> None:
        self._capacity, self._newest = capacity, np.zeros(1, np.int64)

    def add(self, slots: np.ndarray) -> None:
        _note_newest(slots, self._newest)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        slots = np.empty(len(points), np.int64)
        _draw_recent(self._newest, self._capacity, self._decay, size, points, slots)
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        chances = np.empty(len(slots))
        _chances_by_age(self._newest, self._capacity, self._decay, size, slots, chances)
        return chances

    def adding(self, slots: Leading) -> list[Call]:
        return [Call(_note_newest, slots, self._newest)]

    def drawing(self, *arrays: np.ndarray) -> list[Call]:
        points, size, slots, chances = arrays
        ring = self._newest, self._capacity, self._decay, size
        return [
            Call(_draw_recent, *ring, points, slots),
            Call(_chances_by_age, *ring, slots, chances),
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"newest": self._newest.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._newest[0] = state["newest"]


class Mixed:
    """A share of the draws is `uniform`, a share follows `Recency`, and the rest `scheme`."""

    def __init__(self, scheme: Scheme, uniform: float = 0.2, recent: float = 0.0) -> None:
        self.scheme = checked_scheme(scheme)
        self.uniform, self.recent = checks.share("uniform", uniform), checks.share("recent", recent)
        checks.share("uniform + recent", uniform + recent)
        self.fields = fields_of(scheme)
        self._recency = Recency()

    def allocate(self, capacity: int) -> None:
        self.scheme.allocate(capacity)
        self._recency.allocate(capacity)

    def add(self, slots: np.ndarray, **columns: np.ndarray) -> None:
        self.scheme.add(slots, **columns)
        self._recency.add(slots)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self.scheme.update(slots, errors)

    def draw(self, points: np.ndarray, size: int) -> np.ndarray:
        slots = np.empty(len(points), np.int64)
        for scheme, low, high in self._parts():
            own = (low <= points) & (points < high)
            if own.any():
                stretched = np.minimum((points[own] - low) / (high - low), BELOW_ONE)
                slots[own] = scheme.draw(stretched, size)
        return slots

    def probabilities(self, slots: np.ndarray, size: int) -> np.ndarray:
        probabilities = np.zeros(len(slots))
        for scheme, low, high in self._parts():
            probabilities += (high - low) * scheme.probabilities(slots, size)
        return probabilities

    def state_dict(self) -> dict[str, Any]:
        recency = {"recency": self._recency.state_dict()} if self.recent else {}
        return self.scheme.state_dict() | recency

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = dict(state)
        if self.recent:
            self._recency.load_state_dict(own.pop("recency"))
        self.scheme.load_state_dict(own)

    def _parts(self) -> list[tuple[Scheme, float, float]]:
        """Each scheme that has a share, with the stretch of [0, 1) that is its own."""
        edges = 0.0, self.uniform, self.uniform + self.recent, 1.0
        parts = zip((Uniform(), self._recency, self.scheme), edges, edges[1:], strict=False)
        return [(scheme, low, high) for scheme, low, high in parts if low < high]


@kernel
def _draw_evenly(points: np.ndarray, size: int, slots: np.ndarray, chances: np.ndarray) -> None:
    for i, point in enumerate(points):
        slots[i], chances[i] = int(point * size), 1.0 / size


@kernel
def _follow_errors(
    errors: np.ndarray, kappa: float, floor: np.ndarray, updates: np.ndarray
) -> None:
    total = 0.0
    for error in errors:
        total += error
    if total:  # Zeros alone have no scale.
        updates[0] += 1
        rate = max(1 / updates[0], _MEAN_ERROR_RATE)
        wanted = min(kappa * total / len(errors), checks.FLOAT32_MAX)
        floor[0] = (1 - rate) * floor[0] + rate * wanted


@kernel
def _note_newest(slots: np.ndarray, newest: np.ndarray) -> None:
    if len(slots):
        newest[0] = slots[-1]


@kernel
def _draw_recent(
    newest: np.ndarray,
    capacity: int,
    decay: float,
    size: int,
    points: np.ndarray,
    slots: np.ndarray,
) -> None:
    for i, point in enumerate(points):
        age = int(math.log1p(point * math.expm1(-decay)) * (-size / decay))
        slots[i] = (newest[0] - min(age, size - 1)) % capacity


@kernel
def _chances_by_age(
    newest: np.ndarray, capacity: int, decay: float, size: int, slots: np.ndarray, out: np.ndarray
) -> None:
    rate = -decay / size
    of_the_newest = math.expm1(rate) / math.expm1(-decay)
    for i, slot in enumerate(slots):
        out[i] = math.exp(rate * ((newest[0] - slot) % capacity)) * of_the_newest


def fields_of(scheme: Any) -> tuple[Field, ...]:
    return tuple(getattr(scheme, "fields", ()))


def checked_scheme(scheme: Any) -> Scheme:
    if isinstance(scheme, type) or not isinstance(scheme, Scheme):
        raise TypeError(f"expected a priority scheme such as Proportional(), got {scheme!r}")
    return scheme
