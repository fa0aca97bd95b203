"""The twins of `agents/actor_critic.py`."""

import abc
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from per_dqn.agents.actor_critic import SAC, TD3, ActorCritic
from per_dqn.agents.exploration import Masks
from per_dqn.fused import algebra, squashing
from per_dqn.fused.heads import ScalarHead
from per_dqn.fused.network import Passes
from per_dqn.fused.optimizer import GRADIENTS, ONLINE, TARGET, FlatAdam
from per_dqn.fused.program import Call, Program, call, numbers
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.stack import critic_head
from per_dqn.fused.twin import FusedTwin
from per_dqn.jit import recorded


class FusedActorCritic(FusedTwin):
    """A critic's input is the observation's rows, and then the action's."""

    learner: ActorCritic

    def __init__(
        self, learner: ActorCritic, threads: int, target_actors: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__(learner, threads)
        features, size, actions = self._seen.x.size, self.batch.size, learner.policy.size
        heads = ([*map(critic_head, group)] for group in (learner.critics, learner.target_critics))
        self._critics_adam, stacks = self._adopt("critics", *heads)
        self._actor_adam, (actor,) = self._adopt("policy", [learner.policy.network], target_actors)
        if any(stack.dueling or stack.noisy or stack.gain != 1 for stack in (actor, *stacks)):
            raise NotFusable("an actor or a critic has noisy or dueling layers")
        self._actor = Passes(actor, (features,), size, self._space)
        self._critics = [Passes(s, (features + actions,), size, self._space) for s in stacks]

        self._x, self._next_x = self.batch.x, self.batch.next_x
        self._obs, self._action = np.split(self._x, [features])
        self._next_obs, self._next_action = np.split(self._next_x, [features])
        self._outputs, self._d_outputs = (
            algebra.matrix(self._actor.outputs, size) for _ in range(2)
        )
        self._q, self._next_q, self._d_q = (algebra.matrix(len(stacks), size) for _ in range(3))
        self._d_action = algebra.matrix(actions, size)
        self._next_noise = torch.zeros(size, actions)

        self._one_output = algebra.zeros(self._actor.outputs, 1)
        self._one_action, self._one_noise = algebra.zeros(actions, 1), algebra.zeros(1, actions)
        self._draws = torch.zeros(0)  # The noise for a round of actions, and its rows.
        self._noises: list[np.ndarray] = []
        self._greedy = self._acting(squashing.tanh(self._one_action, self._one_output, 1))
        self._noisy = self._acting(self._explore())

    def act(self, observations: Sequence[np.ndarray], masks: Masks) -> list[Any]:
        return [self._answer(self._greedy, obs) for obs in observations]

    def explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(observations) != len(self._noises):
            self._draws = torch.zeros(len(observations), len(self._one_action))
            self._noises = list(self._draws.numpy())
        self._draws.normal_()
        actions = []
        for obs, noise in zip(observations, self._noises, strict=True):
            self._one_noise[0] = noise
            actions.append(self._answer(self._noisy, obs))
        return actions

    @abc.abstractmethod
    def _explore(self) -> Call:
        """From `_one_output` and `_one_noise` to `_one_action`."""

    def _acting(self, last: Call) -> Program:
        weights, outputs = self._actor_adam.weights(ONLINE), self._one_output.reshape(-1)
        forward = self._actor.forward_one(weights, self._seen.x, outputs)
        return Program([*self._seen.prepare(1.0), *forward, last])

    def _answer(self, program: Program, obs: np.ndarray) -> np.ndarray:
        self._seen.obs[:] = obs
        program.run()
        return self._one_action.flatten()

    def _improve_critics(self, next_values: Iterable[Call]) -> Iterator[Call]:
        """`next_values` go from `_next_obs` to `_next_q`."""
        batch, adam = self.batch, self._critics_adam
        yield from batch.prepare(self._actor)
        yield algebra.transpose(self._action, batch.action)
        yield from next_values
        yield from self._judge(self._q, ONLINE, self._x)
        yield from ScalarHead(self.learner.settings).loss(self._d_q, self._q, self._next_q, batch)
        for critic, d_q in zip(self._critics, self._d_q, strict=True):
            yield from critic.backward(
                adam.weights(ONLINE), adam.weights(GRADIENTS), self._x, d_q[None]
            )
        yield adam.step()

    def _improve_actor(self, judges: int, squash: Call, unsquash: Call) -> Iterator[Call]:
        """Raise the lowest of the first `judges` critics' values.

        `squash` goes from `_outputs` to `_action`, and `unsquash` takes the gradient back.
        """
        adam, q, d_q = self._actor_adam, self._q[:judges], self._d_q[:judges]
        yield from self._actor.forward(adam.weights(ONLINE), self._obs, self._outputs)
        yield squash
        yield from self._judge(q, ONLINE, self._x)
        yield call(_raise_lowest, d_q, q, self.batch.size, self.batch.report)
        weights, so_far = self._critics_adam.weights(ONLINE), algebra.ZERO
        for critic, slopes in zip(self._critics, d_q, strict=False):
            yield from critic.backward_to_input(weights, slopes[None], self._d_action, so_far)
            so_far = self._d_action
        yield unsquash
        yield from self._actor.backward(
            adam.weights(ONLINE), adam.weights(GRADIENTS), self._obs, self._d_outputs
        )
        yield adam.step()

    def _judge(self, q: np.ndarray, row: int, x: np.ndarray) -> Iterator[Call]:
        for critic, values in zip(self._critics, q, strict=False):
            yield from critic.forward(self._critics_adam.weights(row), x, values[None])


class FusedTD3(FusedActorCritic):
    learner: TD3

    def __init__(self, learner: TD3, threads: int) -> None:
        super().__init__(learner, threads, [learner.target_policy.network])
        squash = squashing.tanh(self._action, self._outputs, self.batch.size)
        unsquash = squashing.tanh_gradient(self._d_outputs, self._d_action, self._action)
        self._parts = [
            list(self._improve_critics(self._next_values())),
            list(self._improve_actor(1, squash, unsquash)),
            [adam.follow(learner.settings.tau) for adam in (self._critics_adam, self._actor_adam)],
        ]
        self._programs = self.programs()

    def _prepare_step(self, lr: float) -> int:
        learner = self.learner
        self._next_noise.normal_()
        self._critics_adam.prepare_step(lr)
        if learner.updates % learner.settings.policy_delay:
            return 0
        self._actor_adam.prepare_step(lr)
        return 1 if learner.optimizers["policy"].count % learner.settings.target_every else 2

    def _explore(self) -> Call:
        std = self.learner.settings.exploration_noise
        return squashing.noisy_tanh(
            self._one_action, self._one_output, self._one_noise, std, math.inf
        )

    def _next_values(self) -> Iterator[Call]:
        settings, weights = self.learner.settings, self._actor_adam.weights(TARGET)
        noise = self._next_noise.numpy(), settings.target_noise, settings.target_noise_clip
        yield from self._actor.forward(weights, self._next_obs, self._outputs)
        yield squashing.noisy_tanh(self._next_action, self._outputs, *noise)
        yield from self._judge(self._next_q, TARGET, self._next_x)


class FusedSAC(FusedActorCritic):
    learner: SAC

    def __init__(self, learner: SAC, threads: int) -> None:
        super().__init__(learner, threads)
        adam = FlatAdam(learner.optimizers["temperature"], [learner.log_temperature])
        self._adams = self._critics_adam, self._actor_adam, adam
        self._log_temperature = adam.rows[ONLINE]
        self._noise = torch.zeros_like(self._next_noise)
        self._log_density = algebra.zeros(self.batch.size)

        drawn = self._outputs, self._noise.numpy()
        squash = squashing.gaussian(self._action, self._log_density, *drawn)
        unsquash = squashing.gaussian_gradient(
            self._d_outputs, self._d_action, self._action, *drawn, self._log_temperature
        )
        given = numbers(target_entropy=learner.target_entropy)
        update = [
            *self._improve_critics(self._next_values()),
            *self._improve_actor(len(self._critics), squash, unsquash),
            call(
                _surplus_entropy, adam.rows[GRADIENTS], self._log_density, given, self.batch.report
            ),
            adam.step(),
        ]
        self._parts = [update, [self._critics_adam.follow(learner.settings.tau)]]
        self._programs = self.programs()

    def _prepare_step(self, lr: float) -> int:
        self._next_noise.normal_()
        self._noise.normal_()
        for adam in self._adams:
            adam.prepare_step(lr)
        return self.learner.updates % self.learner.settings.target_every == 0

    def _explore(self) -> Call:
        return squashing.gaussian(
            self._one_action, algebra.zeros(1), self._one_output, self._one_noise
        )

    def _next_values(self) -> Iterator[Call]:
        noise, weights = self._next_noise.numpy(), self._actor_adam.weights(ONLINE)
        yield from self._actor.forward(weights, self._next_obs, self._outputs)
        yield squashing.gaussian(self._next_action, self._log_density, self._outputs, noise)
        yield from self._judge(self._next_q, TARGET, self._next_x)
        yield call(_add_entropy, self._next_q, self._log_density, self._log_temperature)


@recorded
def _raise_lowest(d_q: np.ndarray, q: np.ndarray, size: int, report: np.void) -> None:
    total = 0.0
    for i in range(size):
        lowest = 0
        for critic in range(len(q)):
            d_q[critic, i] = 0
            total += q[critic, i]
            lowest += (critic - lowest) * (q[critic, i] < q[lowest, i])
        d_q[lowest, i] = -1 / size
    report["loss"] += 0 * total  # The critics' loss turns NaN if the actor's is not finite.


@recorded
def _add_entropy(q: np.ndarray, log_density: np.ndarray, log_temperature: np.ndarray) -> None:
    temperature = np.exp(log_temperature[0])
    for critic in range(len(q)):
        for i in range(len(log_density)):
            q[critic, i] -= temperature * log_density[i]


@recorded
def _surplus_entropy(
    surplus: np.ndarray, log_density: np.ndarray, given: np.void, report: np.void
) -> None:
    total = 0.0
    for i in range(len(log_density)):
        total += log_density[i]
    surplus[0] = -given["target_entropy"] - total / len(log_density)
    report["loss"] += 0 * total
