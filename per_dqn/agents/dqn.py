"""DQN, put together from a torso, a head, a target rule, an explorer and further parts.

Rainbow is the same agent with the categorical head, over a noisy dueling network.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from per_dqn.agents import losses
from per_dqn.agents.conservative import ConservativeQ
from per_dqn.agents.control_variate import ControlVariate
from per_dqn.agents.exploration import Act, EpsilonGreedy, EpsilonGreedyByPart, Explorer
from per_dqn.agents.guide import Guide
from per_dqn.agents.heads import Categorical, Head
from per_dqn.agents.learner import Learner
from per_dqn.agents.munchausen import Munchausen
from per_dqn.agents.recurrent import RecurrentTorso
from per_dqn.agents.schedules import Linear
from per_dqn.agents.seeking import Seeking
from per_dqn.agents.target_rules import AdvantageLearning, Double, TargetRule
from per_dqn.agents.torso import Torso
from per_dqn.agents.transfer import LEGAL, Tensors
from per_dqn.config import Settings, targets
from per_dqn.config.settings import AUTO, DQNSettings
from per_dqn.envs.actions import MOST_COMBINATIONS, BranchedActions, how_many
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.networks.greedy import Branches, GreedyQ
from per_dqn.networks.layers import NoisyLinear
from per_dqn.replay import Field
from per_dqn.replay.fields import Mask, NextMask


class DQN(Learner):
    kind = "dqn"
    has_optional_parts = True
    policy: GreedyQ
    settings: DQNSettings

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, task, device)
        agent = self.settings
        self.online = self.policy.network
        self.target = self.add_target("q", self.online)
        self.head = cast(Head, self.policy.head)
        self.torso = _torso(settings)(self, settings)
        self.rule = _target_rule(agent)
        self.advantage_learning = None
        if _may_widen_gaps(settings, task):
            is_on = agent.advantage_learning is True or settings.explore != "deep"
            self.advantage_learning = AdvantageLearning(self.rule, self.scaling.widened, is_on)
            self.rule = self.advantage_learning
        self.imitation = settings.imitation if settings.demos else None
        if self.imitation:  # Filled in place as it fades, so that nothing is compiled again.
            self.imitation_weight = torch.tensor(self.imitation.weight, device=device)
        self.control_variate = None
        if agent.remove_luck and not ControlVariate.obstacle(settings, task):
            self.control_variate = ControlVariate(self, self._target_values)
        self.guide = Guide(self, settings) if settings.explore == "deep" else None
        self.parts += [part for part in (self.torso, self.control_variate, self.guide) if part]
        self.parts += [ConservativeQ(self)] if agent.conservatism else []
        # Up to this step the values are only the network's noise, and do not guide play.
        self.random_steps: float = 0 if agent.random_steps == AUTO else agent.random_steps

    def assess(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        head, networks = self.head, (partial(self.run, self.online), partial(self.run, self.target))
        outputs, wanted, target_outputs = self.torso.predict(batch, self.rule, *networks)
        predictions = head.pick(outputs, batch.action)
        sample_losses = head.losses(predictions, wanted)
        loss = losses.weighted_mean(sample_losses, batch.weights)
        if imitation := self.imitation:
            legal = batch.extras.get(LEGAL)
            shortfalls = head.margin_losses(head(outputs), batch.action, legal, imitation.margin)
            loss = loss + self.imitation_weight * losses.weighted_mean(
                shortfalls * batch.demo, batch.weights
            )

        with torch.no_grad():
            if self.settings.priority == "reducible":
                lagging = head.pick(target_outputs(), batch.action)
                errors = losses.reducible_loss(sample_losses, head.losses(lagging, wanted))
            else:
                errors = head.errors(predictions, wanted, sample_losses)
            values, widener = head(predictions), self.advantage_learning
        if widener and widener.is_on:  # The task's own values, with the predictions' gradient.
            values = values + widener.lowering(batch, head, head(outputs.detach()))
        return errors, loss, values

    def choose(self, obs: Tensor, *mask: Tensor) -> Tensor:
        return self.torso.choose(obs, *mask)

    def player(self, env: Episodes) -> Act:
        return self.torso.player(env)

    @classmethod
    def fields(cls, settings: Settings, task: Task) -> list[Field]:
        masks: list[Field] = []
        if task.masked:
            compares = settings.agent.rule == "munchausen" or settings.demos
            needs_both = compares or settings.explore == "deep" or _may_widen_gaps(settings, task)
            masks = [NextMask(task.actions.size), *[Mask(task.actions.size)] * bool(needs_both)]
        return [*masks, *_torso(settings).fields(settings)]

    @classmethod
    def build_policy(cls, settings: Settings, task: Task) -> GreedyQ:
        agent = settings.agent
        assert isinstance(agent, DQNSettings)
        head = cls.build_head(agent)
        if isinstance(task.actions, BranchedActions):
            _check_branches(settings, task.actions, head)
            head.branches = Branches(task.actions.counts)
        policy = _torso(settings).build_policy(settings, task, head)
        if agent.noisy and not any(isinstance(layer, NoisyLinear) for layer in policy.modules()):
            raise SettingsError(
                f"agent.noisy=true, but {settings.network.target} has no noisy layers; "
                "set agent.noisy=false"
            )
        return policy

    @staticmethod
    def build_head(agent: DQNSettings) -> Head:
        if agent.head:
            return targets.constructor("agent.head", agent.head, Head)(agent)
        return Categorical(agent) if agent.categorical else Head(agent)

    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        agent, guide, horizon = self.settings, self.guide, settings.horizon
        scheduled = epsilon or Linear(*agent.epsilons(horizon)).at

        def explorer_over(greedy: Act) -> Explorer:
            if guide:
                outlook = partial(guide.outlook, remembered=self.torso.remembered)
                return Seeking(guide, outlook, scheduled, self._is_blind, settings, seed)
            actions: Any = self.task.actions
            return (EpsilonGreedyByPart if self.head.branches else EpsilonGreedy)(
                greedy,
                actions if self.head.branches else actions.size,
                lambda step: 1.0 if self._is_blind(step) else scheduled(step),
                agent.hold_zipf,
                settings.num_envs,
                seed,
                agent.cut_returns,
                math.inf if agent.hold_fraction is None else agent.hold_fraction * horizon,
            )

        return self.torso.collecting(explorer_over)

    def _is_blind(self, step: int) -> bool:
        return 0 < step <= self.random_steps

    def _target_values(self, obs: Tensor) -> Tensor:
        return self.head(self.run(self.target, obs))


def _torso(settings: Settings) -> type[Torso]:
    return RecurrentTorso if settings.memory else Torso


def _check_branches(settings: Settings, actions: BranchedActions, head: Head) -> None:
    agent: Any = settings.agent
    count = f"{how_many(actions.combinations)} combinations"
    fewer = "" if actions.combinations > MOST_COMBINATIONS else ", or agent.branches=false"
    distribution = f"agent.head={agent.head.target}" if agent.head else "agent.categorical=true"
    conflicts = {
        "memory=true": (settings.memory, "preprocess.frame_stack=4"),
        "explore=deep": (settings.explore == "deep", "explore=epsilon"),
        distribution: (head.size > 1, "a scalar head" if agent.head else "agent.categorical=false"),
    }
    for key, (is_on, remedy) in conflicts.items():
        if is_on:
            raise SettingsError(
                f"{key} needs an output for each action, and this run has a branch for each part "
                f"of its {count}; use {remedy} in its place{fewer}"
            )


def _target_rule(agent: DQNSettings) -> TargetRule:
    if agent.target_rule:
        return targets.constructor("agent.target_rule", agent.target_rule, TargetRule)()
    if agent.rule == "munchausen":
        return Munchausen(agent.munchausen_tau, agent.munchausen_alpha)
    return Double() if agent.rule == "double" else TargetRule()


def _may_widen_gaps(settings: Settings, task: Task) -> bool:
    asked = getattr(settings.agent, "advantage_learning", False)
    return not AdvantageLearning.obstacle(settings, task) if asked == AUTO else asked
