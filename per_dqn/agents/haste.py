"""A steeper discount, for a task whose only question is how to reach the goal soonest.

Near a gamma of 1, a wasted step costs less than the network's error, and greedy play walks in
circles. A lower gamma is safe only while it can't change which ending is best.
"""

from typing import Any

_LOWEST_GAMMA = 0.95


class Haste:
    """It applies once play has gone round in a loop, and for as long as all of this holds.

    Only an episode's last step is paid. A longer episode never pays more than a shorter one. The
    episodes that pay nothing are all of one length, the time limit, so no short cut has a risk.
    """

    def __init__(self, applies: bool, num_envs: int) -> None:
        self._applies, self.loops = applies, False
        self._lengths, self._rewards = [0] * num_envs, [0.0] * num_envs
        self._endings: dict[int, float] = {}  # What the episodes of each length have paid.
        self._gamma = 1.0

    @property
    def gamma(self) -> float:
        """The most that gamma should be."""
        return self._gamma if self._applies and self.loops else 1.0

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
            self._gamma = max(_LOWEST_GAMMA, 1 - 2 / min(self._endings))

    def state_dict(self) -> dict[str, Any]:
        return {
            "switches": [self._applies, self.loops],
            "open": [self._lengths, self._rewards],
            "endings": [list(self._endings), list(self._endings.values())],
            "gamma": self._gamma,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._applies, self.loops = state["switches"]
        self._lengths, self._rewards = map(list, state["open"])
        self._endings, self._gamma = dict(zip(*state["endings"], strict=True)), state["gamma"]
