"""DQN. Rainbow is its categorical form, over a noisy dueling network."""

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents import losses
from per_dqn.agents.learner import Learner
from per_dqn.agents.transfer import Tensors, upload
from per_dqn.config import DQNSettings
from per_dqn.networks.greedy import GreedyQ
from per_dqn.replay import Batch


class DQN(Learner):
    policy: GreedyQ

    def __init__(
        self, policy: GreedyQ, settings: DQNSettings, device: torch.device, bfloat16: bool = False
    ) -> None:
        super().__init__(policy, settings, device, bfloat16)
        self.settings = settings
        self.online = policy.network
        self.target = self._target_of("q", self.online)

    def step(self, batch: Tensors, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        errors, loss, values = self.assess(batch)
        self.optimizers["policy"].minimize(loss, lr)
        if self.updates % self.settings.target_every == 0:
            self._followers["q"].follow()
        return errors, loss, values

    def assess(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The errors, the weighted loss and the values, with nothing changed."""
        with torch.no_grad():
            next_outputs = self._run(self.target, batch.next_obs)
            # Double Q: the online network picks the action, and the target network values it.
            picker = (
                self._run(self.online, batch.next_obs) if self.settings.double else next_outputs
            )
            next_action = self.policy.values(picker).argmax(1)
            targets = self._targets(batch, self._pick(next_outputs, next_action))

        predictions = self._pick(self._run(self.online, batch.obs), batch.action)
        sample_losses = self._losses(predictions, targets)
        loss = losses.weighted_mean(sample_losses, batch.weights)

        with torch.no_grad():
            if self.settings.priority == "reducible":
                lagging = self._pick(self._run(self.target, batch.obs), batch.action)
                errors = losses.reducible_loss(sample_losses, self._losses(lagging, targets))
            else:
                errors = self._errors(predictions, targets, sample_losses)
            return errors, loss, self.policy.values(predictions)

    @torch.no_grad()
    def errors(self, batch: Batch) -> np.ndarray:
        """First priorities, for transitions that are not in a buffer yet."""
        return self.assess(upload(batch, self.device))[0].cpu().numpy()

    def _pick(self, outputs: Tensor, action: Tensor) -> Tensor:
        return outputs.gather(1, action.unsqueeze(1)).squeeze(1)  # [batch]

    def _targets(self, batch: Tensors, next_predictions: Tensor) -> Tensor:
        return torch.addcmul(batch.reward, batch.discount, next_predictions)

    def _losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return losses.td_losses(predictions, targets, self.settings.loss, self.settings.huber_delta)

    def _errors(self, predictions: Tensor, targets: Tensor, sample_losses: Tensor) -> Tensor:
        return (targets - predictions).abs()


class CategoricalDQN(DQN):
    """C51: a prediction is a row of logits, and both the loss and the error are the KL."""

    def _pick(self, outputs: Tensor, action: Tensor) -> Tensor:
        atoms = self.settings.atoms
        index = action.view(-1, 1, 1).expand(-1, 1, atoms)
        return outputs.unflatten(1, (-1, atoms)).gather(1, index).squeeze(1)  # [batch, atoms]

    def _targets(self, batch: Tensors, next_predictions: Tensor) -> Tensor:
        assert self.policy.support is not None
        returns = torch.addr(batch.reward.unsqueeze(1), batch.discount, self.policy.support)
        probabilities = next_predictions.softmax(1)
        return losses.project(returns, probabilities, self.settings.v_min, self.settings.v_max)

    def _losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return losses.kl_divergence(targets, predictions)

    def _errors(self, predictions: Tensor, targets: Tensor, sample_losses: Tensor) -> Tensor:
        return sample_losses.clamp(min=0)  # Rounding can take a KL just below 0.
