"""TD3 and SAC. They share the critics' loss, and so the priorities. DDPG is a setting of TD3."""

import abc
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents import architecture, losses
from per_dqn.agents.conservative import ConservativeActor
from per_dqn.agents.exploration import Explorer, RandomThenNoisy
from per_dqn.agents.learner import Learner, Objective
from per_dqn.agents.transfer import Tensors
from per_dqn.config import Settings
from per_dqn.config.settings import AUTO, SACSettings, TD3Settings
from per_dqn.envs.task import Task
from per_dqn.networks.greedy import GreedyActor

LOG_STD_RANGE = -20.0, 2.0


class ActorCritic(Learner):
    policy: GreedyActor
    settings: TD3Settings | SACSettings
    outputs_per_action = 1
    policy_delay = 1

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, task, device)
        critics = [architecture.critic(settings, task) for _ in range(self.settings.critics)]
        self.critics = self.add_network("critics", nn.ModuleList(critics))
        self.target_critics = self.add_target("critics", self.critics, self.policy_delay)

    def assess(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            targets = self.head.targets(batch.reward, batch.discount, self.value(batch.next_obs))
        values, sample_losses = self._judge(self.critics, batch, targets)  # [critics, batch]
        loss = losses.weighted_mean(sample_losses.sum(0), batch.weights)
        with torch.no_grad():
            if self.settings.priority == "reducible":
                _, lagging_losses = self._judge(self.target_critics, batch, targets)
                errors = losses.reducible_loss(sample_losses, lagging_losses)
            else:
                errors = self.head.errors(values, targets, sample_losses)
            return errors.amax(0), loss, values

    @abc.abstractmethod
    def value(self, obs: Tensor) -> Tensor:
        """What the target networks expect from these observations on."""

    @abc.abstractmethod
    def actor_loss(self, batch: Tensors) -> Tensor:
        """It is not weighted."""

    @abc.abstractmethod
    def choose_noisily(self, obs: Tensor) -> Tensor:
        """An exploring action for each stored observation."""

    def explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.runner.each(self.choose_noisily, observations)

    @classmethod
    def build_policy(cls, settings: Settings, task: Task) -> GreedyActor:
        size = task.actions.size
        network = architecture.reader(settings, task.observations, cls.outputs_per_action * size)
        return GreedyActor(network, size)

    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        # A policy that has been taken over knows better than random actions do.
        random_steps = 0 if settings.init_from else settings.train.learning_starts
        return RandomThenNoisy(self.explore, self.policy.size, random_steps, seed)

    def _judge(
        self, critics: nn.ModuleList, batch: Tensors, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        values = torch.stack([self.run(critic, batch.obs, batch.action) for critic in critics])
        return values, self.head.losses(values, targets.expand_as(values))

    def _lowest(self, critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
        return reduce(torch.minimum, [self.run(critic, obs, action) for critic in critics])


class TD3(ActorCritic):
    kind = "td3"
    settings: TD3Settings

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        assert isinstance(settings.agent, TD3Settings)
        self.policy_delay = settings.agent.policy_delay
        super().__init__(settings, task, device)
        self.target_policy = self.add_target("policy", self.policy, self.policy_delay)
        self.conservative = ConservativeActor(self) if self.settings.conservatism else None
        self.parts += [self.conservative] if self.conservative else []

    def objectives(self) -> list[Objective]:
        actor = Objective(self.actor_loss, ["policy"], every=self.policy_delay)
        return [Objective(self.assess, ["critics"]), actor]

    def value(self, obs: Tensor) -> Tensor:
        action = self.run(self.target_policy, obs)
        bound = self.settings.target_noise_clip
        noise = (self.settings.target_noise * torch.randn_like(action)).clamp(-bound, bound)
        value = self._lowest(self.target_critics, obs, (action + noise).clamp(-1, 1))
        return self.scaling.bounded(value)

    def actor_loss(self, batch: Tensors) -> Tensor:
        action = self.run(self.policy, batch.obs)
        value = self.run(self.critics[0], batch.obs, action)
        if self.conservative:
            value = self.conservative.objective(batch.obs, action, value)
        return -value.mean()

    def choose_noisily(self, obs: Tensor) -> Tensor:
        action = self.choose(obs)
        noisy = action.add(torch.randn_like(action), alpha=self.settings.exploration_noise)
        return noisy.clamp(-1, 1)


class SAC(ActorCritic):
    kind = "sac"
    settings: SACSettings
    outputs_per_action = 2  # The mean, and the log of the deviation.

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, task, device)
        holder = nn.ParameterList([torch.tensor(math.log(self.settings.temperature))])
        self.log_temperature: Tensor = self.add_network("temperature", holder)[0]
        entropy = self.settings.target_entropy
        self.target_entropy = -self.policy.size if entropy == AUTO else entropy

    def objectives(self) -> list[Objective]:
        actor = Objective(self.actor_loss, ["policy", "temperature"])
        return [Objective(self.assess, ["critics"]), actor]

    def value(self, obs: Tensor) -> Tensor:
        action, log_density = self._sample(obs)
        value = self._lowest(self.target_critics, obs, action)
        bonus = -self.log_temperature.exp() * log_density
        bonuses_to_come = bonus.abs().mean() / max(1 - self.settings.first_gamma, 1e-3)
        return self.scaling.bounded(value, spare=bonuses_to_come) + bonus

    def actor_loss(self, batch: Tensors) -> Tensor:
        """With the temperature's loss, which needs the same sample."""
        action, log_density = self._sample(batch.obs)
        temperature = self.log_temperature.detach().exp()
        loss = (temperature * log_density - self._lowest(self.critics, batch.obs, action)).mean()
        surplus_entropy = -self.target_entropy - log_density.detach().mean()
        return loss + self.log_temperature * surplus_entropy

    def choose_noisily(self, obs: Tensor) -> Tensor:
        mean, log_std = self._gaussian(self.inputs(obs))
        return mean.addcmul(log_std.exp(), torch.randn_like(mean)).tanh()

    def _gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.run(self.policy.network, obs).chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def _sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._gaussian(obs)
        return losses.squashed_gaussian(mean, log_std, torch.randn_like(mean))
