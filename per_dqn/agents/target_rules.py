"""Target rules: what a prediction is moved toward. Each works with any head."""

from collections.abc import Callable

from torch import Tensor

from per_dqn.agents.heads import Head
from per_dqn.agents.transfer import LEGAL, NEXT_LEGAL, Tensors
from per_dqn.config import Settings
from per_dqn.envs.task import Task
from per_dqn.networks.greedy import widening

Network = Callable[[Tensor], Tensor]


class TargetRule:
    """Q-learning's: the target network picks the next action, and values it."""

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        next_outputs = target(batch.next_obs)
        preferences = head(self.picker(batch, online, next_outputs))
        next_action = head.best(preferences, batch.extras.get(NEXT_LEGAL))
        return head.targets(batch.reward, batch.discount, head.pick(next_outputs, next_action))

    def picker(self, batch: Tensors, online: Network, next_outputs: Tensor) -> Tensor:
        """The outputs by which the next action is chosen."""
        return next_outputs


class Double(TargetRule):
    """Double Q: the online network picks the action, and the target network values it."""

    def picker(self, batch: Tensors, online: Network, next_outputs: Tensor) -> Tensor:
        return online(batch.next_obs)


class AdvantageLearning(TargetRule):
    """Widens the gaps between actions (Bellemare et al., 2016); the best one and its value stay.

    Near a gamma of 1, a wasted step costs less than the network's error, so play may loop.
    `widened` is a flag of the policy's. It is raised here, since an agent may never use its rule.
    """

    def __init__(self, within: TargetRule, widened: Tensor, is_on: bool) -> None:
        self._within, self._widened, self.is_on = within, widened, is_on

    @staticmethod
    def obstacle(settings: Settings, task: Task) -> str | None:
        """Why it is not used unless asked for."""
        # Munchausen widens gaps itself. Twice over, a better action could stay suppressed.
        if settings.agent.rule not in ("double", "max"):
            return "the chosen target rule is left as it is"
        reasons = {
            "the head is left as it is": settings.agent.support,
            "it has not been shown to help a memory": settings.memory,
            "q_values would need the mask to undo it": task.masked,
        }
        found = next((reason for reason, holds in reasons.items() if holds), None)
        return None if settings.explore == "deep" else found

    def targets(self, batch: Tensors, head: Head, online: Network, target: Network) -> Tensor:
        if self.is_on:
            self._widened.fill_(1.0)
            lowered = self.lowering(batch, head, head(target(batch.obs)))
            batch = batch._replace(reward=batch.reward - lowered)
        return self._within.targets(batch, head, online, target)

    @staticmethod
    def lowering(batch: Tensors, head: Head, values: Tensor) -> Tensor:
        """Of each row's action."""
        return head.value_of(widening(values, batch.extras.get(LEGAL), head.branches), batch.action)
