"""Two remedies for play that goes round in loops.

Near a gamma of 1, a wasted step costs less than the network's error, and greedy play walks in
circles. Wider gaps suit any task. A lower gamma does only while it can't change the best ending.
"""

from typing import Any

from torch import Tensor

from per_dqn.agents.heads import Head
from per_dqn.agents.target_rules import Network, TargetRule
from per_dqn.agents.transfer import LEGAL, Tensors
from per_dqn.networks.greedy import best_legal

_WIDENING = 0.75  # Gaps grow by 1 / (1 - this).
_LOWEST_GAMMA = 0.95  # The shortest way may be that of a lucky start, and others far longer.


class WiderGaps(TargetRule):
    """Advantage learning (Bellemare et al., 2016): the best action and its value stay."""

    def __init__(self, within: TargetRule) -> None:
        self._within = within

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        values = head(target(batch.obs))
        best = best_legal(values, batch.extras.get(LEGAL))
        gaps = values.gather(1, best.unsqueeze(1)) - values.gather(1, batch.action.unsqueeze(1))
        widened = batch._replace(reward=batch.reward - _WIDENING * gaps.squeeze(1))
        return self._within.targets(widened, head, online, target)


class Haste:
    """For a task whose only question is how to reach the goal soonest.

    It applies once play has gone round in a loop, and for as long as all of this holds.
    Only an episode's last step is paid. A longer episode never pays more than a shorter one. The
    episodes that pay nothing are all of one length, the time limit, so no short cut has a risk.
    """

    def __init__(self, applies: bool, num_envs: int) -> None:
        self._applies, self.loops = applies, False
        self._lengths, self._rewards = [0] * num_envs, [0.0] * num_envs
        self._endings: list[tuple[int, float]] = []  # Each length and pay that has occurred.
        self._shortest = 0

    @property
    def way(self) -> int:
        """The fewest steps in which the goal was reached, or 0 while haste does not apply."""
        return self._shortest if self._applies and self.loops else 0

    @property
    def gamma(self) -> float:
        """The most that gamma should be."""
        return max(_LOWEST_GAMMA, 1 - 3 / self.way) if self.way else 1.0

    def note(self, env_index: int, reward: float) -> None:
        self._applies &= reward >= 0 and not self._rewards[env_index]
        self._lengths[env_index] += 1
        self._rewards[env_index] = reward

    def episode_ended(self, env_index: int) -> None:
        length, reward = self._lengths[env_index], self._rewards[env_index]
        self._lengths[env_index], self._rewards[env_index] = 0, 0.0
        if not self._applies or (length, reward) in self._endings:
            return
        self._endings = sorted([*self._endings, (length, reward)], key=lambda x: (x[0], -x[1]))
        paid = [pay for _, pay in self._endings]
        goals = [steps for steps, pay in self._endings if pay]
        limits = [steps for steps, pay in self._endings if not pay]
        self._applies = paid == sorted(paid, reverse=True) and len(limits) <= 1
        self._applies &= len(set(goals)) == len(goals)
        # Where all episodes take the whole time, none is the quicker.
        self._shortest = goals[0] if goals and goals[0] not in limits else 0

    def inherit(self, state: dict[str, Any]) -> None:
        """Another run's findings, without the episodes that it had under way."""
        applies = self._applies
        self.load_state_dict(state | {"open": [self._lengths, self._rewards]})
        self._applies &= applies

    def state_dict(self) -> dict[str, Any]:
        return {
            "switches": [self._applies, self.loops],
            "open": [self._lengths, self._rewards],
            "endings": [list(ending) for ending in self._endings],
            "shortest": self._shortest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._applies, self.loops = state["switches"]
        self._lengths, self._rewards = map(list, state["open"])
        self._endings, self._shortest = list(map(tuple, state["endings"])), state["shortest"]
