"""What a run on a log alone sets aside, and the settings that it takes from the log."""

from typing import Any

import numpy as np

from per_dqn.adapt import features, rules
from per_dqn.adapt.decisions import Ruling
from per_dqn.logs.log import Log

FEWEST_EPISODES = 40  # For a verdict.
_HELD_OUT_SHARE = 0.25
_LONGEST_EPISODE, _LONGEST_STRETCH, _SHORTEST_STRETCH = 1000, 200, 50  # Steps.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_GAMMA = 0.99
_CAUTION = 10.0
_FEWEST_UPDATES, _MOST_UPDATES, _UPDATES_PER_STEP = 8000, 60_000, 0.4

_SHARED = {
    "agent.lr": 1e-3,
    "agent.n_step": 1,
    "agent.finite_horizon": False,
    "agent.batch_size": 128,
    "network.hidden": [64, 64],
    "replay.halvings": 0,  # A log's first rows say as much as its last.
    "train.learning_starts": 0,
    "train.every": 1,
    "eval.episodes": 0,
}
_BY_KIND: dict[str, dict[str, Any]] = {
    "discrete": {
        "network.activation": "relu",
        "agent.target_every": 50,
        "agent.advantage_learning": True,
        "agent.remove_luck": False,
        "agent.random_steps": 0,
    },
    "continuous": {"network.activation": "silu", "agent.tau": 0.02, "agent.policy_delay": 1},
}


class Plan:
    """Episodes are held out by their place in the log: the same for any seed, and as more follow.

    Episodes that are long, or few, count as `stretch` steps each.
    """

    def __init__(self, log: Log) -> None:
        self.log, episodes = log, log.episodes
        stretch = int(min(episodes.steps // FEWEST_EPISODES, _LONGEST_STRETCH))
        is_needed = episodes.size < FEWEST_EPISODES or episodes.length.max() > _LONGEST_EPISODE
        self.stretch = stretch if is_needed and stretch >= _SHORTEST_STRETCH else None
        spans = episodes.cut(self.stretch) if self.stretch else episodes
        # Uneven steps miss no cycle, such as that of the weekdays.
        is_held_out = np.arange(spans.size) * _GOLDEN_RATIO % 1 < _HELD_OUT_SHARE
        is_held_out &= spans.size >= FEWEST_EPISODES
        self.spans = spans
        self.learned, self.held_out = spans.take(~is_held_out), spans.take(is_held_out)

    def suggestions(self, kind: str) -> dict[str, Any]:
        """By dotted key, for an agent with this kind of actions."""
        if kind not in self.log.action_spaces:
            return {}
        decided = {ruling.key: ruling.value for ruling in self.rulings(kind)}
        return _SHARED | _BY_KIND[kind] | decided | {"replay.capacity": self.learned.steps}

    def rulings(self, kind: str) -> list[Ruling]:
        count = self.learned.steps
        updates = min(max(count * _UPDATES_PER_STEP, _FEWEST_UPDATES), _MOST_UPDATES)
        size = f"there are {count:,} logged steps to learn from"
        return [
            Ruling("steps", int(round(updates, -3)), size),
            Ruling("agent.conservatism", float(f"{_CAUTION / count**0.5:.2g}"), size),
            self._discount(kind),
        ]

    def _discount(self, kind: str) -> Ruling:
        spans = self.learned
        some = spans.take(np.cumsum(spans.length) - spans.length < features.SAMPLE_SIZE)
        steps = self.log.steps(some, self.log.task(kind))
        going = ~steps.terminal
        recur = going.any() and not features.has_clock(steps.obs[going], steps.next_obs[going])
        longest = int(spans.length.max()) if spans.terminates.all() else np.inf
        return rules.discount(_GAMMA, longest, bool(recur), 0)

    def notes(self) -> list[str]:
        unit = f"stretches of up to {self.stretch} steps" if self.stretch else "episodes"
        split = f"Held out for the verdict: {self.held_out.size:,} of {self.spans.size:,} {unit}"
        return [*self.log.notes, split]
