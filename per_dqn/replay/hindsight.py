"""Hindsight replay (Andrychowicz et al., 2017): a step again, as if aimed at what came of it.

Each copy is an item of its own in the buffer, so its priority belongs to its own goal.
"""

from typing import Any, NamedTuple

import numpy as np

from per_dqn.envs.goals import Goals, Outcome
from per_dqn.replay.n_step import NStepWindow
from per_dqn.replay.stages import Stage

_LONGEST = 1000  # Steps. A longer episode is relabelled in pieces, so that none waits for ever.


class _Step(NamedTuple):
    obs: np.ndarray
    action: Any
    reward: float
    extras: dict[str, Any]
    outcome: Outcome


class Hindsight(Stage):
    """Adds `copies` of each step, whose goals were achieved by that step or by later ones."""

    def __init__(
        self, following: Stage, window: NStepWindow, goals: Goals, copies: int, seed: Any
    ) -> None:
        super().__init__(following)
        self._window, self._goals, self._copies = window, goals, copies
        self._rng = np.random.default_rng(seed)
        self._steps: list[_Step] = []
        self._cuts: set[int] = set()  # No return reaches into these steps from an earlier one.
        # Without `compute_terminated`, a goal ends the episode until one is seen not to.
        self._goal_ends = True

    def push(
        self, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, **extras: Any
    ) -> None:
        self._steps.append(_Step(obs, action, reward, extras, self._goals.outcome()))
        super().push(obs, action, reward, next_obs, **extras)
        if len(self._steps) == _LONGEST:
            self._relabel(next_obs, terminal=False)

    def finish(
        self,
        obs: np.ndarray,
        action: Any,
        reward: float,
        next_obs: np.ndarray,
        terminal: bool,
        **extras: Any,
    ) -> None:
        self._steps.append(_Step(obs, action, reward, extras, self._goals.outcome()))
        self._goals.check(reward)
        super().finish(obs, action, reward, next_obs, terminal, **extras)
        self._relabel(next_obs, terminal)

    def flush(self, next_obs: np.ndarray, terminal: bool) -> None:
        super().flush(next_obs, terminal)
        self._relabel(next_obs, terminal)

    def cut(self, obs: np.ndarray) -> None:
        self._cuts.add(len(self._steps))
        super().cut(obs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "following": super().state_dict(),
            "rng": self._rng.bit_generator.state,
            "steps": [[*step[:-1], step.outcome._asdict()] for step in self._steps],
            "cuts": sorted(self._cuts),
            "goal_ends": self._goal_ends,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["following"])
        self._rng.bit_generator.state = state["rng"]
        self._steps = [
            _Step._make([*rest, self._goals.restored(**outcome)])
            for *rest, outcome in state["steps"]
        ]
        self._cuts, self._goal_ends = set(state["cuts"]), state["goal_ends"]

    def _relabel(self, last_obs: np.ndarray, terminal: bool) -> None:
        steps, count = self._steps, len(self._steps)
        firsts = np.arange(count).repeat(self._copies)
        sources = self._rng.integers(firsts, count).tolist()  # The steps that achieved the goals.
        spans = [self._span(first) for first in firsts.tolist()]
        pairs = {(t, source) for span, source in zip(spans, sources, strict=True) for t in span}
        verdicts = self._judge(pairs, terminal)
        rows = [*(step.obs for step in steps), last_obs]
        for span, source in zip(spans, sources, strict=True):
            last = next((t for t in span if verdicts[t, source][1]), span[-1])
            taken, goal = range(span[0], last + 1), steps[source].outcome
            obs, next_obs = (self._goals.aimed(rows[t], goal) for t in (span[0], last + 1))
            relabelled = [(obs, steps[t].action, verdicts[t, source][0]) for t in taken]
            extras = {name: [steps[t].extras[name] for t in taken] for name in steps[0].extras}
            self._window.store(relabelled, extras, next_obs, verdicts[last, source][1])
        self._steps, self._cuts = [], set()

    def _span(self, first: int) -> range:
        """The steps of the n-step return from `first`, unless its goal ends it sooner."""
        stop = min(first + self._window.n, len(self._steps))
        return range(first, next((t for t in range(first + 1, stop) if t in self._cuts), stop))

    def _judge(
        self, pairs: set[tuple[int, int]], terminal: bool
    ) -> dict[tuple[int, int], tuple[float, bool]]:
        """For each step and another's goal: the reward, and whether the return ends there."""
        steps, final = self._steps, len(self._steps) - 1 if terminal else None
        asked = sorted(pairs | {(t, t) for t in range(len(steps))})
        found = self._goals.judge([(steps[t].outcome, steps[goal].outcome) for t, goal in asked])
        answers = dict(zip(asked, found, strict=True))
        on_success = [answers[t, t][0] for t in range(len(steps))]
        if any(step.reward == on_success[t] for t, step in enumerate(steps) if t != final):
            self._goal_ends = False
        verdicts = {}
        for (t, goal), (reward, ends) in answers.items():
            if ends is None:
                ends = self._goal_ends and reward == on_success[t]
            # A real end stands. Had the real goal caused it, every new goal is reached by then.
            verdicts[t, goal] = reward, ends or t == final
        return verdicts
