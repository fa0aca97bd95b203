"""Which policy ships: the last one, unless an earlier one wins on fresh episodes.

The highest of many evaluations is mostly the luckiest, so it only names the challenger.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from per_dqn.agents.learner import load_weights
from per_dqn.guest.modes import own_torch
from per_dqn.secrets import may_be_equal
from per_dqn.training.evaluation import EvaluationEpisode, Watch
from per_dqn.training.evaluator import Evaluator
from per_dqn.training.intervals import mean_interval
from per_dqn.training.loop import Trainer
from per_dqn.training.recorder import score_of

Policy = dict[str, Any]  # Its `step`, `weights` and `scaling`.

# The keys under `eval` that a score depends on.
_SCORING = "episodes", "max_steps", "env", "env_kwargs", "env_factory"
_FEWEST_FRESH_EPISODES = 10


class Selection:
    """The `leader` has the highest evaluation so far, and stands for the best until the end."""

    def __init__(self, trainer: Trainer, evaluator: Evaluator) -> None:
        self._trainer, self._evaluator = trainer, evaluator
        self._scoring = trainer.settings.as_dict()["eval"]
        self.leader: Policy | None = None
        self.winner: Policy | None = None  # With its `score`.
        self.limit_changed_at: int | None = None  # The first evaluation with another `max_steps`.

    def changed_scoring(self) -> list[str]:
        """The keys under which the leader's score would not be what it was."""
        then = self.leader["eval"] if self.leader else self._scoring
        return [k for k in _SCORING if not may_be_equal(then.get(k) or 0, self._scoring[k] or 0)]

    def offer(self, score: float) -> bool:
        """Whether the present policy now leads. A tie goes to it, since it has seen more."""
        changed = self.changed_scoring()
        if self.leader and not changed and score < self.leader["return"]:
            return False
        if "max_steps" in changed:
            self.limit_changed_at = self._trainer.step
        self.leader = self._present() | {"return": score, "eval": self._scoring}
        return True

    def decide(self, last_score: dict[str, Any], watch: Watch) -> None:
        """The leader stays what it was, so that a longer run can go on from here."""
        assert self.leader
        last, leader = self._present(), self.leader
        winner, score = last, last_score
        if leader["step"] < last["step"]:
            pairs = zip(self._play(leader, 1, watch), self._play(last, 1, watch), strict=True)
            gain = mean_interval([earlier.score - later.score for earlier, later in pairs])
            if gain and gain[0] > 0:  # The episodes that it won on would flatter it.
                winner, score = leader, score_of(self._play(leader, 2, watch))
        self.winner = winner | {"return": score["mean"], "score": score}

    def policies(self) -> dict[str, Policy | None]:
        return {"best": self.winner or self.leader, "last": self._present()}

    def state_dict(self) -> dict[str, Any]:
        return {"leader": self.leader, "limit_changed_at": self.limit_changed_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.leader, self.limit_changed_at = state["leader"], state["limit_changed_at"]

    def _play(self, policy: Policy, trial: int, watch: Watch) -> list[EvaluationEpisode]:
        count = max(2 * self._trainer.settings.eval.episodes, _FEWEST_FRESH_EPISODES)
        seeds = self._evaluator.fresh_seeds(count, self._trainer.step, trial)
        with self._acting_as(policy):
            return self._evaluator.play(watch, seeds)

    @contextlib.contextmanager
    def _acting_as(self, policy: Policy) -> Iterator[None]:
        present = self._present()
        try:
            self._load(policy)
            yield
        finally:
            self._load(present)

    def _present(self) -> Policy:
        learner, policy = self._trainer.learner, {}
        with own_torch():
            for name, module in ("weights", learner.policy), ("scaling", learner.scaling):
                tensors = module.state_dict().items()
                policy[name] = {key: each.to("cpu", copy=True).numpy() for key, each in tensors}
        return {"step": self._trainer.step, **policy}

    def _load(self, policy: Policy) -> None:
        with own_torch():
            load_weights(self._trainer.learner.policy, policy["weights"])
            load_weights(self._trainer.learner.scaling, policy["scaling"])
