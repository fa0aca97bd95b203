"""A buffer that stores single steps, and draws sequences of them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from per_dqn.jit import kernel
from per_dqn.replay.batch import Batch
from per_dqn.replay.buffer import PrioritizedReplayBuffer
from per_dqn.replay.fields import Field

_NONE = -1
# What a row is: a step that is learned from, one that only builds the state, or no step.
_SCORED, _UNSCORED, _TAIL = range(3)


class First(Field):
    """Whether this is its episode's first step."""

    name, dtype = "first", np.bool_

    def read(self, env: Any) -> Any:
        return env.length == 1


class EnvIndex(Field):
    """The number of the environment that made the step. The explorer notes it."""

    name, dtype = "source", np.int32

    def read(self, env: Any) -> Any:
        return None


class State(Field):
    """The recurrent state once the step's observation was read. The explorer notes it."""

    name, dtype = "state", np.float32

    def __init__(self, size: int) -> None:
        self.shape = (size,)

    def read(self, env: Any) -> Any:
        return None


class SequenceBuffer(PrioritizedReplayBuffer):
    """Each environment's steps form a tape, and a sequence is `length` rows of it.

    A tape runs across episodes, so short ones need no padding. Where a step's `next_obs` has a
    value but no step begins there, as at a time limit, a row of its own shows it: a tail.

    The first `burn_in` rows and the last are only read, and have weight 0. The others are scored.
    A draw picks a step by its priority, and puts it at any scored place. So a sequence's
    probability is the mean of its scored steps', and its weight follows from that.
    """

    def __init__(self, *arguments: Any, length: int, burn_in: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._length, self._burn_in = length, burn_in
        self._links = np.full((self.capacity, 2), _NONE)  # The ids before and after each step.
        self._latest: dict[int, int] = {}  # The last id of each environment.
        self._drawn: tuple[Batch, np.ndarray] | None = None

    def add(self, *usual: Any, **extras: Any) -> int:
        item = super().add(*usual, **extras)
        self._link(item, int(extras[EnvIndex.name]))
        return item

    def extend(self, *usual: Any, **others: Any) -> np.ndarray:  # type: ignore[override]
        raise ValueError("a buffer of sequences takes its steps one at a time, through add")

    def sample(self, batch_size: int, beta: float = 0.4, out: Batch | None = None) -> Batch:
        """`batch_size` rows in all, time-major: each sequence's first, then each one's second."""
        if not self.added:
            raise ValueError("cannot sample: the buffer is empty")
        count, size = batch_size // self._length, len(self)
        points, places = self._strata.points(count), self._strata.rng.random(count)
        out, slots, kinds = self._around(self.scheme.draw(points, size), places, out)
        probabilities = self.scheme.probabilities(slots, size)
        _weigh(slots, kinds, probabilities, count, float(beta), out.first, self._draws, out.weights)
        self._favor_recent(out.ids, out.weights)
        self._drawn = out, kinds
        return out

    def survey(self, count: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        sequences, size = count // self._length, len(self)
        batch, slots, kinds = self._around(
            rng.integers(size, size=sequences), rng.random(sequences)
        )
        scored = (kinds == _SCORED).reshape(-1, sequences)
        chances = size * self.scheme.probabilities(slots, size).reshape(scored.shape)
        means = (chances * scored).sum(0) / scored.sum(0).clip(1)
        batch.weights[:] = scored.ravel()
        return batch, np.tile(means, self._length)

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """For the batch just drawn, only scored rows count, and its `state` is stored back.

        The learner has put the states that it computed there, so stored ones never grow old.
        """
        if self._drawn is None or ids is not self._drawn[0].ids:
            return super().update_priorities(ids, td_errors)
        (batch, kinds), self._drawn = self._drawn, None
        steps = (kinds != _TAIL) & (batch.ids >= self.added - len(self))
        self._storage.columns()[State.name][batch.ids[steps] % self.capacity] = batch.state[steps]
        scored = kinds == _SCORED
        return super().update_priorities(batch.ids[scored], np.asarray(td_errors)[scored])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._latest, self._drawn, ids = {}, None, self.ids_since()
        if len(ids):
            for item, source in np.stack([ids, self.column(EnvIndex.name, ids)], 1).tolist():
                self._link(item, source)

    def _around(
        self, drawn: np.ndarray, places: np.ndarray, out: Batch | None = None
    ) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The sequences around these slots, with each row's slot and kind."""
        ids, kinds = np.empty((2, self._length, len(drawn)), np.int64)
        storage, columns = self._storage, self._storage.columns()
        tape = self._links, columns[First.name], columns["discount"], self.added
        _lay_out(tape, drawn, places, self._burn_in, ids, kinds)

        ids, kinds = ids.ravel(), kinds.ravel()
        slots = ids % self.capacity
        if out is None:
            out = storage.get(slots, np.empty(len(ids), np.float32), ids)
        else:
            storage.refiller(out, len(ids))(slots).ids[:] = ids
        tails = (kinds == _TAIL).nonzero()[0]
        out.obs[tails], out.first[tails] = out.next_obs[tails], False
        return out, slots, kinds

    def _link(self, item: int, source: int) -> None:
        before, self._latest[source] = self._latest.get(source, _NONE), item
        self._links[item % self.capacity] = before, _NONE
        if before > max(item - self.capacity, _NONE):
            self._links[before % self.capacity, 1] = item


@kernel
def _lay_out(
    tape: Any,
    slots: np.ndarray,
    places: np.ndarray,
    burn_in: int,
    ids: np.ndarray,
    kinds: np.ndarray,
) -> None:
    """Fill a column of `ids` and `kinds` with the rows around each drawn slot."""
    links, first, discount, added = tape
    capacity, length = len(links), len(ids)
    oldest = max(added - capacity, 0)

    def has_tail(item: int) -> bool:
        after = links[item % capacity, 1]
        return discount[item % capacity] > 0 and (after == _NONE or first[after % capacity])

    for column, slot in enumerate(slots):
        item, tail = oldest + (slot - oldest) % capacity, False
        # The tape may begin later than the sequence would. Then `place` is left above 0.
        place = burn_in + int(places[column] * (length - burn_in - 1))
        while place and (tail or links[item % capacity, 0] >= oldest):
            if tail:
                tail = False
            else:
                item = links[item % capacity, 0]
                tail = has_tail(item)
            place -= 1
        for row in range(length):
            scored = burn_in <= place + row < length - 1
            ids[row, column] = item
            kinds[row, column] = _TAIL if tail else _SCORED if scored else _UNSCORED
            after = links[item % capacity, 1]
            if after == _NONE or (not tail and has_tail(item)):
                tail = True
            else:
                item, tail = after, False


@kernel
def _weigh(
    slots: np.ndarray,
    kinds: np.ndarray,
    probabilities: np.ndarray,
    count: int,
    beta: float,
    first: np.ndarray,
    draws: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Give scored rows their sequence's weight, over the largest in the batch, and count them."""
    rarest = np.inf
    for column in range(count):
        total = 0.0
        for row in range(column, len(slots), count):
            total += probabilities[row] * (kinds[row] == _SCORED)
        probabilities[column], rarest = total, min(rarest, total)
    for column in range(count):
        weight = (rarest / probabilities[column]) ** beta
        for row in range(column, len(slots), count):
            # The action and the reward before a tape's oldest step are gone.
            scored = kinds[row] == _SCORED and (row >= count or first[row])
            weights[row] = weight * scored
            draws[slots[row]] += scored
