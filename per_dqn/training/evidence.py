"""What a run has seen of its task's returns, and what the judge makes of an evaluation by that."""

from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from per_dqn.judge import Episode, Finding, Seen, all_the_same, judge
from per_dqn.training.evaluation import Watch, cut_note
from per_dqn.training.evaluator import Evaluator
from per_dqn.training.success import success_of, success_rate

_MOST_OUTCOMES = 1000


class Evidence:
    """Episodes that are all the same may be a deterministic task's, or have missed a rare event.

    A task counts as deterministic while the same actions have always given the same return, and
    those of the worst and of the best episode do so again, without a random draw.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.seen = evaluator, Seen()
        self._extremes: dict[str, dict[str, Any]] = {}
        # Recent returns, by a checksum of the actions. None once chance has shown.
        self._outcomes: dict[int, float] | None = {}

    def note(self, score: float, actions: Sequence[Any] | None) -> None:
        """Of a training episode."""
        self.seen = self.seen.including([score])
        if self._outcomes is None or not actions:
            return
        row = np.array(actions)
        if self._outcomes.setdefault(crc32(row.data), score) != score:
            self._outcomes, self._extremes = None, {}
            return
        if len(self._outcomes) > _MOST_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]
        for end, sign in ("low", -1), ("high", 1):
            if end not in self._extremes or sign * score > sign * self._extremes[end]["score"]:
                self._extremes[end] = {"score": score, "actions": row}

    def note_evaluation(self, played: Sequence[Episode], watch: Watch) -> None:
        """Of episodes on the training environment."""
        repeats = bool(self._extremes) and len(played) > 1 and all_the_same(played)
        again = (
            self._evaluator.comes_again(**each, watch=watch) for each in self._extremes.values()
        )
        self.seen = self.seen._replace(deterministic=repeats and all(again))
        self.seen = self.seen.including(episode.score for episode in played)

    def score(self, played: Sequence[Episode]) -> dict[str, Any]:
        """What an evaluation's episodes come to, in JSON's types."""
        found = judge(played, None, self.seen, own=not self._evaluator.holds_out)
        return found._asdict() | {
            "interval": found.interval and list(found.interval),
            "cut": cut_note(played) or None,
            "success_rate": success_rate([success_of(episode.info) for episode in played]),
        }

    def state_dict(self) -> dict[str, Any]:
        outcomes = None if self._outcomes is None else np.array([*self._outcomes.items()], float)
        return {"seen": list(self.seen), "extremes": self._extremes, "outcomes": outcomes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self._extremes = Seen(*state["seen"]), state["extremes"]
        rows = state["outcomes"]
        self._outcomes = None if rows is None else {int(key): x for key, x in rows.tolist()}


def finding_of(score: Mapping[str, Any]) -> Finding:
    return Finding(*map(score.get, Finding._fields))  # type: ignore[arg-type]


def in_words(score: Mapping[str, Any]) -> str:
    return " ".join(filter(None, [str(finding_of(score)), score["cut"]]))
