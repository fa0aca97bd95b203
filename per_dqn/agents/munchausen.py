"""The Munchausen target rule (Vieillard et al., 2020)."""

import math

from torch import Tensor

from per_dqn.agents.heads import Head
from per_dqn.agents.target_rules import Network, TargetRule
from per_dqn.agents.transfer import Tensors
from per_dqn.config.settings import LOWEST_BONUS


class Munchausen(TargetRule):
    """The target network's softmax policy adds its log to the reward, and picks the next action.

    The bonus widens the gap between the best action and the others. `tau` and the bonus are in the
    units that the network learns, so with value scaling they suit rewards of any size.
    """

    def __init__(self, tau: float, alpha: float) -> None:
        self.tau, self.alpha = tau, alpha

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        next_outputs = target(batch.next_obs)
        next_policy = self._log_policy(head(next_outputs), batch.extras.get("next_mask")).exp()
        entropy = -next_policy.xlogy(next_policy).sum(1)

        log_policy = self._log_policy(head(target(batch.obs)), batch.extras.get("mask"))
        taken = log_policy.gather(1, batch.action.unsqueeze(1)).squeeze(1)
        bonus = self.alpha * (self.tau * taken).clamp(min=LOWEST_BONUS)
        reward = batch.reward + bonus + batch.discount * self.tau * entropy

        # The head's target for each next action, and then their mean under the policy.
        rows, actions = next_policy.shape
        each = head.targets(
            reward.repeat_interleave(actions),
            batch.discount.repeat_interleave(actions),
            next_outputs.reshape(rows * actions, head.size).squeeze(1),
        )
        return (next_policy.unsqueeze(1) @ each.view(rows, actions, -1)).flatten(1).squeeze(1)

    def _log_policy(self, values: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:  # A terminal state has no legal action, and any policy will do there.
            values = values.masked_fill(~mask & mask.any(1, keepdim=True), -math.inf)
        return ((values - values.amax(1, keepdim=True)) / self.tau).log_softmax(1)
