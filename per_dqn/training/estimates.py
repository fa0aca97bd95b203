"""Statistics of all the transitions so far, from which the scaling is fitted.

Each estimate moves with the units of its data, which is what makes learning independent of them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from per_dqn.networks.scaling import LIMIT

_ROUNDING = 2e-7  # Relative differences below this are float32's doing.
_FENCE = 2.0  # An outlier lies this many times the bulk's width beyond the bulk.
_LONGEST_HORIZON = 1000  # In transitions, for returns that are neither discounted nor ended.


@dataclass
class Sensors:
    """Each column's centre and spread. Outliers count as if they lay on a fence around the bulk."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # Of the distances from the mean.
    low: Any = np.inf
    high: Any = -np.inf

    def add(self, rows: np.ndarray) -> None:
        rows = rows.astype(float)
        tail = len(rows) // 20
        low, high = np.sort(rows, 0)[[tail, -1 - tail]]
        width = np.maximum(high - low, self.spread)
        reach = np.where(width > 0, _FENCE * width, np.inf)  # A rare signal is no outlier.
        rows = rows.clip(low - reach, high + reach)

        before, self.count = self.count, self.count + len(rows)
        gap, share = rows.mean(0) - self.mean, len(rows) / self.count
        self.squares = self.squares + len(rows) * rows.var(0) + before * share * gap**2
        self.mean = self.mean + share * gap
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))

    @property
    def spread(self) -> np.ndarray:
        """The deviation, or as much more as keeps all but outliers within the limit."""
        farthest = np.maximum(self.high - self.mean, self.mean - self.low)
        spread = np.maximum(np.sqrt(self.squares / max(self.count, 1)), farthest / LIMIT)
        return np.where(spread > _ROUNDING * np.abs(self.mean), spread, 0.0)


@dataclass
class Returns:
    """The level and the spread of returns, from each transition's reward, discount and span."""

    # The sums of the products of (reward, 1 - discount, span, 1) with each other.
    sums: np.ndarray = field(default_factory=lambda: np.zeros((4, 4)))
    ends: int = 0  # Terminal states.

    def add(self, reward: np.ndarray, discount: np.ndarray, span: np.ndarray) -> None:
        columns = np.array([reward, 1 - discount.astype(float), span, np.ones(len(span))])
        self.sums = self.sums + columns @ columns.T
        self.ends += int(np.count_nonzero((discount == 0) & (span == 1)))

    @property
    def count(self) -> int:
        return int(self.sums[3, 3])

    def fit(self, with_step_offset: bool) -> tuple[float, float, float]:
        """The shift, the spread and the step offset.

        Without an offset, the shift is the one value for all states whose TD errors average 0.
        The spread is that of a discounted sum of such errors, were they independent.
        """
        means = self.sums / self.count
        reward, leak = means[3, :2]
        shift, step_offset = reward / leak if leak else 0.0, 0.0
        if with_step_offset:
            shift, step_offset = np.linalg.lstsq(means[1:3, 1:3], means[0, 1:3], rcond=1e-10)[0]
        error = np.array([1, -shift, -step_offset, 0])
        variance = error @ means @ error
        if variance <= _ROUNDING**2 * (shift**2 + means[0, 0]):
            variance = 0.0
        fading = max(2 * leak - means[1, 1], 1 / _LONGEST_HORIZON)  # The mean of 1 - discount^2.
        return shift, (variance / fading) ** 0.5, step_offset


def read_clock(obs: np.ndarray, next_obs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Weights on the columns whose sum best counts down the `steps` from `obs` to `next_obs`."""
    changes = obs.astype(float) - next_obs
    sizes = np.linalg.norm(changes, axis=0)
    sizes[sizes == 0] = 1
    return np.linalg.lstsq(changes / sizes, steps, rcond=1e-4)[0] / sizes
