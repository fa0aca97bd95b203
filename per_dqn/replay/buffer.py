"""The three calls of prioritized replay (Schaul et al., 2016): add, sample, update priorities."""

import numpy as np
from numpy.typing import ArrayLike

from per_dqn.replay import checks
from per_dqn.replay.batch import Batch
from per_dqn.replay.ring import Ring
from per_dqn.replay.sampling import weigh


class PrioritizedReplayBuffer(Ring):
    """A ring of transitions that are drawn by priority.

    The storage holds a transition in each slot, and the scheme gives each slot its probability.
    The n-th transition ever added has id n, so an update that arrives after its item was
    overwritten is recognised and dropped.
    """

    def add(
        self,
        obs: ArrayLike,
        action: ArrayLike,
        reward: float,
        next_obs: ArrayLike,
        discount: float,
        **extras: ArrayLike,
    ) -> int:
        """Copy one transition in and return its id. `discount` is 0 after a terminal state.

        Further keywords are fields of your own, which batches then have as attributes.
        """
        reward, discount = checks.reward_and_discount(reward, discount)
        if self._for_scheme:
            checks.given(self._for_scheme, extras)
        item = self._counts.item(0)
        slot = item % self.capacity
        if not slot:  # The scheme must hear of this lap's items before any is overwritten.
            self._report_new_items()
        self._storage.put(slot, obs, action, reward, next_obs, discount, extras)
        self._draws[slot] = 0
        self._counts[0] = item + 1
        self._unreported += 1
        return item

    def sample(self, batch_size: int, beta: float = 0.4, out: Batch | None = None) -> Batch:
        """Draw once from each of `batch_size` equal slices of the total priority.

        `out` is an earlier batch of this size, whose arrays are then filled in place of new ones.
        """
        added, scheme = self._counts.item(0), self._scheme
        size = added if added < self.capacity else self.capacity
        batch_size = checks.sampling(size, batch_size, beta)
        if out is None:
            weights, ids = np.empty(batch_size, np.float32), np.empty(batch_size, np.int64)
        else:
            refill = self._storage.refiller(out, batch_size)
            weights, ids = out.weights, out.ids
        self._report_new_items()

        slots = scheme.draw(self._strata.points(batch_size), size)
        probabilities = scheme.probabilities(slots, size)
        if not weigh(slots, probabilities, float(beta), added, self._draws, weights, ids):
            raise ValueError(
                f"{type(scheme).__name__} must draw one filled slot for each point, "
                "with a probability above 0"
            )
        self._favor_recent(ids, weights)
        return self._storage.get(slots, weights, ids) if out is None else refill(slots)

    def update_priorities(self, ids: ArrayLike, td_errors: ArrayLike) -> None:
        """Give sampled items their new TD errors: signed or absolute, never squared or weighted."""
        slots, errors = self._resolve(ids, td_errors, self._counts.item(0))
        if self._update_every > 1:
            if not (due := self._hold_back(ids, td_errors)):
                return
            slots, errors = due
        self._report_new_items()
        self._scheme.update(slots, errors)
