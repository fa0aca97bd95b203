"""The schemes from their formulas, with lists and sorting."""

from dataclasses import dataclass, field

import numpy as np

from per_dqn.replay import LossAdjusted, Mixed, Proportional, Rank, Recency, Smoothed, Uniform

# name: the scheme, and its twin's settings
SCHEMES = {
    "smoothed": (Smoothed(eps=0), {"alpha": 1.0, "smoothed": True, "fading": 1 / 16}),
    "mixed_smoothed": (
        Mixed(Smoothed(0.5, 0.01, clip=2, halvings=2), 0.2),
        {"alpha": 0.5, "eps": 0.01, "clip": 2, "mix": 0.2, "smoothed": True, "fading": 1 / 2},
    ),
    "proportional": (Proportional(0.6, 0.01), {"alpha": 0.6, "eps": 0.01}),
    "clipped": (Proportional(0.8, 0.01, clip=0.5), {"alpha": 0.8, "eps": 0.01, "clip": 0.5}),
    "lap": (LossAdjusted(0.4, 2.0), {"alpha": 0.4, "floor": 2.0}),
    "rank": (Rank(0.7), {"alpha": 0.7, "ranked": True}),
    "rank_eps": (Rank(1.0, eps=0.1), {"alpha": 1.0, "eps": 0.1, "ranked": True}),
    "uniform": (Uniform(), {"alpha": 0.0}),
    "mixed": (Mixed(Proportional(1.0, 0.01), 0.2), {"alpha": 1.0, "eps": 0.01, "mix": 0.2}),
    "mixed_rank": (Mixed(Rank(0.7), 0.5), {"alpha": 0.7, "ranked": True, "mix": 0.5}),
    "recency": (Recency(0.1), {"alpha": 0.0, "recent": 1.0, "halvings": 2}),
    "mixed_recency": (
        Mixed(Proportional(1.0, 0.01), 0.2, recent=0.3),
        {"alpha": 1.0, "eps": 0.01, "mix": 0.2, "recent": 0.3},
    ),
}


@dataclass
class NaiveBuffer:
    capacity: int
    alpha: float
    eps: float = 0.0
    clip: float = np.inf
    floor: float = 0.0
    ranked: bool = False
    mix: float = 0.0
    recent: float = 0.0
    halvings: float = 10  # From the newest item to the oldest.
    smoothed: bool = False
    fading: float = 1.0  # The weight of an item that is a whole buffer older than another.
    mean_error: float = 0.0
    added: int = 0
    priorities: dict = field(default_factory=dict)  # By id, before alpha.

    def add(self):
        first = 1.0 if self.ranked else min(max(1.0, self.floor), self.clip + self.eps)
        largest = max(self.priorities.values(), default=first)
        self.priorities[self.added] = 2.0 if self.smoothed else largest
        self.priorities.pop(self.added - self.capacity, None)
        self.added += 1

    def update(self, ids, errors):
        if self.smoothed:
            return self.smooth(ids, errors)
        for item, error in zip(ids, errors, strict=True):
            if item in self.priorities:
                bounded = min(max(abs(error), self.floor), self.clip) + self.eps
                self.priorities[item] = abs(error) if self.ranked else bounded

    def smooth(self, ids, errors):
        pairs = zip(ids, np.minimum(np.abs(errors), self.clip) + self.eps, strict=True)
        pairs = [(item, error) for item, error in pairs if item in self.priorities]
        if mean := sum(error for _, error in pairs) / max(len(pairs), 1):
            self.mean_error = 0.99 * self.mean_error + 0.01 * mean if self.mean_error else mean
        for item, error in pairs:
            old, new = self.priorities[item], min(error / (self.mean_error or 1), 4) + 0.25
            mass = 0.6 * old**self.alpha + 0.4 * new**self.alpha
            self.priorities[item] = mass ** (1 / self.alpha)

    def probabilities(self):
        """Oldest first."""
        priorities = self.priorities
        if self.ranked:
            order = sorted(priorities, key=lambda item: (-priorities[item], -item))
            priorities = {item: 1 / rank + self.eps for rank, item in enumerate(order, 1)}
        masses = np.array([priorities[item] for item in sorted(priorities)]) ** self.alpha
        size, rest = len(masses), 1 - self.mix - self.recent
        recency = 0.5 ** (self.halvings * np.arange(size)[::-1] / size)
        return self.mix / size + self.recent * recency / sum(recency) + rest * masses / sum(masses)
