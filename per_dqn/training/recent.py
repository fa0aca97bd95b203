"""What the last few updates drew and found, for the curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from per_dqn.jit import Call, kernel
from per_dqn.replay import Batch, checks

_KEPT = 32


class RecentUpdates:
    """A ring, with columns of ids, weights, errors, items added, losses and mean values."""

    def __init__(self, batch_size: int) -> None:
        rows = [np.zeros((_KEPT, batch_size), kind) for kind in (np.int64, np.float32, np.float32)]
        self._columns: Any = *rows, np.zeros(_KEPT, np.int64), *np.zeros((2, _KEPT))
        self._count = np.zeros(1, np.int64)

    def note(self, batch: Batch, errors: Any, added: int, report: np.ndarray) -> None:
        errors = errors if type(errors) is np.ndarray else checks.vector("td_errors", errors)
        found: Any = batch.ids, batch.weights, errors, added, report
        _note(self._count, *self._columns, *found)

    def noting(self, batch: Batch, report: np.ndarray, added: np.ndarray) -> Call:
        """`report` is what `Learner.learn` gives. The call fails on a loss that is not finite."""
        found = batch.ids, batch.weights, report[:-2], added, report[-2:]
        return Call(_note, self._count, *self._columns, *found)

    def columns(self) -> list[np.ndarray]:
        """Oldest first. There are none before the first update."""
        count = self._count.item()
        rows = np.arange(max(count - _KEPT, 0), count) % _KEPT
        return [column[rows] for column in self._columns] if count else []

    def restore(self, columns: Sequence[np.ndarray]) -> None:
        for own, stored in zip(self._columns, columns, strict=False):
            own[: len(stored)], self._count[0] = stored, len(stored)


@kernel
def _note(
    count: np.ndarray,
    all_ids: np.ndarray,
    all_weights: np.ndarray,
    all_errors: np.ndarray,
    all_added: np.ndarray,
    losses: np.ndarray,
    values: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    added: int,
    report: np.ndarray,
) -> bool:
    row, count[0] = count[0] % _KEPT, count[0] + 1
    for i in range(min(len(ids), all_ids.shape[1])):
        all_ids[row, i], all_weights[row, i], all_errors[row, i] = ids[i], weights[i], errors[i]
    all_added[row], losses[row], values[row] = added, report[0], report[1]
    return np.isfinite(report[0])
