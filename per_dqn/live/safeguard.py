"""Whether the learning policy may act, or the one that the run started from.

Both play trials on the real system, in random order, so that a change in the system hits both.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from per_dqn.judge import Episode, Finding, Seen, judge
from per_dqn.live.journal import Step
from per_dqn.training.selection import Policy

TRIAL_STEPS = 1000  # A trial is an episode, or this much of a longer one.
# The learning policy's trials for each of the starting policy's.
_RESTING, _ON_TRIAL, _BETTER = 0, 1, 9
_WINDOWS = [4 << doublings for doublings in range(9)]  # The latest trials of each that are judged.
# The chance of a false verdict, per trial in a window. A short window is renewed more often.
_RISK_PER_TRIAL, _MOST_RISK = 0.00025, 0.01
_STEPS_BETWEEN_LOOKS = 50
# A rest lasts until both have passed. Each further one is twice as long, up to a limit.
_REST_TRIALS, _REST_STEPS, _LONGEST_REST = 20, 1000, 16
_AVERAGED_STEPS, _AVERAGED_SHARE = 1000, 0.05  # The smaller counts. The share is of `steps`.


class Safeguard:
    def __init__(self, tell: Callable[[int, str, bool], None]) -> None:
        """`tell` takes the step, the news, and whether that is a warning."""
        self._tell = tell
        self.starting_policy: Policy | None = None
        self.learning_policy: Policy | None = None
        self.turns = _ON_TRIAL
        self._rest = 0  # The latest one's factor, until the learning policy is found better.
        self._rest_left = 0  # Trials.
        self._next_look = 0
        self._scores: list[deque[float]] = [deque(maxlen=_WINDOWS[-1]) for _ in range(2)]
        # By slot: who plays, or None if both have, and the score.
        self._open: dict[int, list[Any]] = {}

    @property
    def has_gone_back(self) -> bool:
        return self._rest > 0

    def follow(self, present: Policy, parameters: Iterable[str], steps: int) -> Policy:
        """The learning policy is a moving average, since a single update can make a policy fail."""
        if before := self.learning_policy:
            memory = min(_AVERAGED_STEPS, _AVERAGED_SHARE * steps)
            share = -math.expm1((before["step"] - present["step"]) / memory)
            old, new = before["weights"], present["weights"]
            moved = {key: np.array(old[key] + share * (new[key] - old[key])) for key in parameters}
            present = present | {"weights": new | moved}
        self.learning_policy = present
        return present

    def note(self, step: int, made: Step) -> None:
        if made.length % TRIAL_STEPS == 1:
            if made.slot in self._open:  # Its episode was forgotten, or its stream dropped.
                self._end_trial(step, *self._open[made.slot])
            self._open[made.slot] = [made.by_starting_policy, 0.0]
        trial = self._open.setdefault(made.slot, [None, 0.0])
        trial[:] = trial[0] if trial[0] == made.by_starting_policy else None, trial[1] + made.reward
        if made.over or made.length % TRIAL_STEPS == 0:
            self._end_trial(step, *self._open.pop(made.slot))

    def drop_open_trials(self) -> None:
        """What a stop of the program has cut short says nothing about either policy."""
        self._open.clear()

    def rest(self, step: int, news: str) -> None:
        """The starting policy acts alone for a while."""
        self.turns, self._rest = _RESTING, min(2 * self._rest or 1, _LONGEST_REST)
        self._rest_left = self._rest * _REST_TRIALS
        self._next_look = step + self._rest * _REST_STEPS
        for scores in self._scores:
            scores.clear()
        self._tell(step, news, True)

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in vars(self).items() if name != "_tell"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name.lstrip("_")] for name in vars(self) if name != "_tell"})

    def _end_trial(self, step: int, by_starting_policy: bool | None, score: float) -> None:
        if self.turns == _RESTING:
            self._rest_left -= 1
            if self._rest_left <= 0 and step >= self._next_look:
                self.turns = _ON_TRIAL
                self._tell(
                    step, "the learning policy is on trial again, in every other episode", False
                )
        elif by_starting_policy is not None:
            self._scores[by_starting_policy].append(score)
            if step >= self._next_look:
                self._next_look = step + _STEPS_BETWEEN_LOOKS
                self._look(step)

    def _look(self, step: int) -> None:
        """The shortest window that settles something counts, since the policy keeps changing."""
        learning, starting = map(np.array, self._scores)
        for count in filter(min(len(learning), len(starting)).__ge__, _WINDOWS):
            leads = learning[-count:] - starting[-count:]
            could_change = leads.mean() < 0 or self.turns == _ON_TRIAL
            stands_out = abs(leads.mean()) * count**0.5 > 2 * leads.std()
            if could_change and stands_out:  # Judging is slow.
                sides = [[*map(Episode, side[-count:].tolist())] for side in (learning, starting)]
                seen = Seen().including(each.score for side in sides for each in side)
                level = 1 - min(count * _RISK_PER_TRIAL, _MOST_RISK)
                if (lead := judge(sides[0], sides[1], seen, level=level)).sign:
                    return self._decide(step, lead, count, level)
        return None

    def _decide(self, step: int, lead: Finding, count: int, level: float) -> None:
        low, high = map(lead.number, lead.interval or ())
        found = f"{lead.number(lead.mean)} ({level:.1%} interval {low} to {high})"
        found = f"its lead over the last {count:,} trials of each is {found}"
        if lead.sign > 0:
            self.turns, self._rest = _BETTER, 0
            self._tell(
                step, f"the learning policy is better, and acts 9 times in 10: {found}", False
            )
        else:
            news = "going back to the starting policy, as the learning one is worse"
            self.rest(step, f"{news}: {found}")
