"""Two remedies for play that goes round in loops.

Near a gamma of 1, a wasted step costs less than the network's error, and greedy play walks in
circles. Wider gaps are always safe. A lower gamma is so only while it can't change the best ending.
"""

from typing import Any

from torch import Tensor

from per_dqn.agents.heads import Head
from per_dqn.agents.target_rules import Network, TargetRule
from per_dqn.agents.transfer import Tensors
from per_dqn.networks.greedy import best_legal

_WIDENING = 0.75  # Gaps grow by 1 / (1 - this).
_SHORTEST_HORIZON, _USUAL_HORIZON = 5, 20  # Of 1 / (1 - gamma).


class WiderGaps(TargetRule):
    """Advantage learning (Bellemare et al., 2016): the best action and its value stay."""

    def __init__(self, within: TargetRule) -> None:
        self._within = within

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        values = head(target(batch.obs))
        best = best_legal(values, batch.extras.get("mask"))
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
        self._endings: dict[int, float] = {}  # What the episodes of each length have paid.
        self._shortest = 0

    @property
    def way(self) -> int:
        """The fewest steps in which the goal was reached, or 0 while haste does not apply."""
        return self._shortest if self._applies and self.loops else 0

    @property
    def gamma(self) -> float:
        """The most that gamma should be. A step counts most where the horizon is about the way."""
        way = self.way
        horizon = max(_SHORTEST_HORIZON, min(1.5 * way, _USUAL_HORIZON), way / 3)
        return 1 - 1 / horizon if way else 1.0

    def note(self, env_index: int, reward: float) -> None:
        self._applies &= reward >= 0 and not self._rewards[env_index]
        self._lengths[env_index] += 1
        self._rewards[env_index] = reward

    def episode_ended(self, env_index: int) -> None:
        length, reward = self._lengths[env_index], self._rewards[env_index]
        self._lengths[env_index], self._rewards[env_index] = 0, 0.0
        if not self._applies or self._endings.get(length) == reward:
            return
        # The goal may be reached in the very last step that the time limit allows.
        at_the_limit = not (reward and self._endings.get(length))
        self._applies = length not in self._endings or at_the_limit
        self._endings[length] = min(reward, self._endings.get(length, reward))
        paid = [self._endings[steps] for steps in sorted(self._endings)]
        self._applies &= paid == sorted(paid, reverse=True) and paid.count(0) <= 1
        if paid[0]:
            self._shortest = min(self._endings)

    def state_dict(self) -> dict[str, Any]:
        return {
            "switches": [self._applies, self.loops],
            "open": [self._lengths, self._rewards],
            "endings": [list(self._endings), list(self._endings.values())],
            "shortest": self._shortest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._applies, self.loops = state["switches"]
        self._lengths, self._rewards = map(list, state["open"])
        self._endings, self._shortest = dict(zip(*state["endings"], strict=True)), state["shortest"]
