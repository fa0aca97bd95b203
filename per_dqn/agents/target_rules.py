"""Target rules: what a prediction is moved toward. Each works with any head."""

from collections.abc import Callable

from torch import Tensor

from per_dqn.agents.heads import Head
from per_dqn.agents.transfer import NEXT_LEGAL, Tensors
from per_dqn.networks.greedy import best_legal

Network = Callable[[Tensor], Tensor]


class TargetRule:
    """Q-learning's: the target network picks the next action, and values it."""

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        next_outputs = target(batch.next_obs)
        preferences = head(self.picker(batch, online, next_outputs))
        next_action = best_legal(preferences, batch.extras.get(NEXT_LEGAL))
        return head.targets(batch.reward, batch.discount, head.pick(next_outputs, next_action))

    def picker(self, batch: Tensors, online: Network, next_outputs: Tensor) -> Tensor:
        """The outputs by which the next action is chosen."""
        return next_outputs


class Double(TargetRule):
    """Double Q: the online network picks the action, and the target network values it."""

    def picker(self, batch: Tensors, online: Network, next_outputs: Tensor) -> Tensor:
        return online(batch.next_obs)
