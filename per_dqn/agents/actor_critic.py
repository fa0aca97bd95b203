"""TD3 and SAC. They share the critics' update, and so the priorities. DDPG is a setting of TD3."""

import abc
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents import architecture, losses
from per_dqn.agents.exploration import Explorer, RandomThenNoisy
from per_dqn.agents.learner import Learner
from per_dqn.agents.transfer import Tensors
from per_dqn.config import Settings
from per_dqn.config.settings import SACSettings, TD3Settings
from per_dqn.envs.task import Task
from per_dqn.networks.greedy import GreedyActor

LOG_STD_RANGE = -20.0, 2.0


class ActorCritic(Learner):
    policy: GreedyActor
    settings: TD3Settings | SACSettings
    _OUTPUTS_PER_ACTION = 1

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        super().__init__(settings, task, device)
        critics = [architecture.critic(settings, task) for _ in range(self.settings.critics)]
        self.critics = self._train("critics", nn.ModuleList(critics))
        self.target_critics = self._target_of("critics", self.critics)

    @classmethod
    def build_policy(cls, settings: Settings, task: Task) -> GreedyActor:
        size = task.actions.size
        network = architecture.reader(settings, task.observations, cls._OUTPUTS_PER_ACTION * size)
        return GreedyActor(network, size)

    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        # A policy that has been taken over knows better than random actions do.
        random_steps = 0 if settings.init_from else settings.train.learning_starts
        return RandomThenNoisy(self.explore, self.policy.size, random_steps, seed)

    def step(self, batch: Tensors, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            targets = torch.addcmul(batch.reward, batch.discount, self._value(batch.next_obs))
        values, sample_losses = self._judge(self.critics, batch, targets)  # [critics, batch]
        loss = losses.weighted_mean(sample_losses.sum(0), batch.weights)
        with torch.no_grad():
            if self.settings.priority == "reducible":
                _, lagging_losses = self._judge(self.target_critics, batch, targets)
                errors = losses.reducible_loss(sample_losses, lagging_losses)
            else:
                errors = (targets - values).abs()
        self.optimizers["critics"].minimize(loss, lr)
        actor_loss = self._improve_actor(batch.obs, lr)
        # The reported loss is the critics', but it turns NaN if the actor's is not finite.
        return errors.amax(0), loss if actor_loss is None else loss + 0 * actor_loss, values

    def explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A noisy action for each observation."""
        return self.twin.explore(observations) if self.twin else self._explore(observations)

    @abc.abstractmethod
    def _explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same, on torch."""

    @abc.abstractmethod
    def _value(self, obs: Tensor) -> Tensor:
        """What the target networks expect from these observations on."""

    @abc.abstractmethod
    def _improve_actor(self, obs: Tensor, lr: float) -> Tensor | None:
        """Update the actor and the targets, if they are due, and return the actor's loss."""

    def _judge(
        self, critics: nn.ModuleList, batch: Tensors, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        values = torch.stack([self._run(critic, batch.obs, batch.action) for critic in critics])
        loss, delta = self.settings.loss, self.settings.huber_delta
        return values, losses.td_losses(values, targets.expand_as(values), loss, delta)

    def _lowest(self, critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
        return reduce(torch.minimum, [self._run(critic, obs, action) for critic in critics])


class TD3(ActorCritic):
    kind = "td3"
    settings: TD3Settings

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        super().__init__(settings, task, device)
        self.target_policy = self._target_of("policy", self.policy)

    @torch.inference_mode()
    def _explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        action = self.policy(self.inputs(observations))
        noisy = action.add_(torch.randn_like(action), alpha=self.settings.exploration_noise)
        return list(noisy.clamp_(-1, 1).cpu().numpy())

    def _value(self, obs: Tensor) -> Tensor:
        action = self._run(self.target_policy, obs)
        bound = self.settings.target_noise_clip
        noise = (self.settings.target_noise * torch.randn_like(action)).clamp(-bound, bound)
        return self._lowest(self.target_critics, obs, (action + noise).clamp(-1, 1))

    def _improve_actor(self, obs: Tensor, lr: float) -> Tensor | None:
        if self.updates % self.settings.policy_delay:
            return None
        loss = -self._run(self.critics[0], obs, self._run(self.policy, obs)).mean()
        self.optimizers["policy"].minimize(loss, lr)
        if self.optimizers["policy"].count % self.settings.target_every == 0:
            self._followers["critics"].follow()
            self._followers["policy"].follow()
        return loss


class SAC(ActorCritic):
    kind = "sac"
    settings: SACSettings
    _OUTPUTS_PER_ACTION = 2  # The mean, and the log of the deviation.

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        super().__init__(settings, task, device)
        holder = nn.ParameterList([torch.tensor(math.log(self.settings.temperature))])
        self.log_temperature: Tensor = self._train("temperature", holder)[0]
        entropy = self.settings.target_entropy
        self.target_entropy = -self.policy.size if entropy is None else entropy

    @torch.inference_mode()
    def _explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        mean, log_std = self._gaussian(self.inputs(observations))
        return list(mean.addcmul(log_std.exp(), torch.randn_like(mean)).tanh().cpu().numpy())

    def _value(self, obs: Tensor) -> Tensor:
        action, log_density = self._sample(obs)
        value = self._lowest(self.target_critics, obs, action)
        return value - self.log_temperature.exp() * log_density

    def _improve_actor(self, obs: Tensor, lr: float) -> Tensor:
        action, log_density = self._sample(obs)
        temperature = self.log_temperature.detach().exp()
        loss = (temperature * log_density - self._lowest(self.critics, obs, action)).mean()
        self.optimizers["policy"].minimize(loss, lr)
        # The temperature's loss is its log times the surplus entropy, so that is the gradient.
        self.log_temperature.grad = -self.target_entropy - log_density.detach().mean()
        self.optimizers["temperature"].step(lr)
        if self.updates % self.settings.target_every == 0:
            self._followers["critics"].follow()
        return loss

    def _gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._run(self.policy.network, obs).chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def _sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._gaussian(obs)
        return losses.squashed_gaussian(mean, log_std, torch.randn_like(mean))
