"""Value heads: what a Q-network's outputs mean, and how they are judged."""

import torch
from torch import Tensor, nn

from per_dqn.agents import losses
from per_dqn.config.settings import DQNSettings


class Head(nn.Module):
    """One number for each action. A subclass may predict `size` numbers, such as a distribution."""

    size = 1

    def __init__(self, settings: DQNSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, outputs: Tensor) -> Tensor:
        """The values, as [batch, actions]."""
        return outputs

    def pick(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Each row's prediction for its action: [batch], or [batch, size]."""
        if self.size == 1:
            return outputs.gather(1, action.unsqueeze(1)).squeeze(1)
        index = action.view(-1, 1, 1).expand(-1, 1, self.size)
        return outputs.unflatten(1, (-1, self.size)).gather(1, index).squeeze(1)

    def targets(self, reward: Tensor, discount: Tensor, next_predictions: Tensor) -> Tensor:
        return torch.addcmul(reward, discount, next_predictions)

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return losses.td_losses(predictions, targets, self.settings.loss, self.settings.huber_delta)

    def errors(self, predictions: Tensor, targets: Tensor, sample_losses: Tensor) -> Tensor:
        """What the priorities are made of: absolute and unweighted."""
        return (targets - predictions).abs()


class Categorical(Head):
    """C51: a prediction is a row of logits, and both the loss and the error are the KL."""

    support: Tensor

    def __init__(self, settings: DQNSettings) -> None:
        super().__init__(settings)
        self.size = settings.atoms
        support = torch.linspace(*settings.support, settings.atoms)
        self.register_buffer("support", support, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, self.size)).softmax(2) @ self.support

    def targets(self, reward: Tensor, discount: Tensor, next_predictions: Tensor) -> Tensor:
        returns = torch.addr(reward.unsqueeze(1), discount, self.support)
        return losses.project(returns, next_predictions.softmax(1), *self.settings.support)

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return losses.kl_divergence(targets, predictions)

    def errors(self, predictions: Tensor, targets: Tensor, sample_losses: Tensor) -> Tensor:
        return sample_losses.clamp(min=0)  # Rounding can take a KL just below 0.
