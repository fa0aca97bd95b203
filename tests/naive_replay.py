"""The schemes from their formulas, with lists and sorting."""

from dataclasses import dataclass, field

import numpy as np

from per_dqn.replay import LossAdjusted, Mixed, Proportional, Rank, Recency, Uniform

# name: the scheme, and its twin's settings
SCHEMES = {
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
    added: int = 0
    priorities: dict = field(default_factory=dict)  # By id, before alpha.

    def add(self):
        first = 1.0 if self.ranked else min(max(1.0, self.floor), self.clip + self.eps)
        self.priorities[self.added] = max(self.priorities.values(), default=first)
        self.priorities.pop(self.added - self.capacity, None)
        self.added += 1

    def update(self, ids, errors):
        for item, error in zip(ids, errors, strict=True):
            if item in self.priorities:
                bounded = min(max(abs(error), self.floor), self.clip) + self.eps
                self.priorities[item] = abs(error) if self.ranked else bounded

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
