"""The twin of `agents/dqn.py`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from per_dqn.agents.dqn import DQN
from per_dqn.agents.exploration import Masks
from per_dqn.agents.heads import Categorical
from per_dqn.fused import algebra, target_rules
from per_dqn.fused.heads import CategoricalHead, ScalarHead, pick
from per_dqn.fused.network import Passes
from per_dqn.fused.noise import Noise
from per_dqn.fused.optimizer import GRADIENTS, ONLINE, TARGET
from per_dqn.fused.program import Call, Giving, Program, call, numbers
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.tiles import TILE_COLUMNS
from per_dqn.fused.twin import FusedTwin
from per_dqn.jit import recorded


class FusedDQN(FusedTwin):
    """Outputs lie as [action, atom, sample]. A dueling head's value follows the last action."""

    learner: DQN

    def __init__(self, learner: DQN, threads: int) -> None:
        super().__init__(learner, threads)
        self._flat, (stack,) = self._adopt("policy", [learner.online], [learner.target])
        categorical = type(learner.head) is Categorical
        self._head = CategoricalHead(learner.head) if categorical else ScalarHead(learner.settings)
        self._actions, self._dueling = learner.task.actions.size, stack.dueling
        self._noisy = stack.noisy
        size, observations = self.batch.size, learner.task.observations
        self._passes = Passes(stack, observations.shape, size, self._space, observations.binary)
        self._samples = algebra.round_up(size, TILE_COLUMNS)
        self._noises: list[Noise] = []  # Of the update's passes, in order.
        self._parts = [list(self._update()), [self._flat.follow(learner.settings.tau)]]
        self._programs = self.programs()

        self._acting_noise = Noise(self._flat, ONLINE, learner.online, learner.online)
        self._add_noise = Program(self._acting_noise.add())
        self._legal, self._choice = np.ones((1, self._actions), bool), np.zeros(1, np.int64)
        self._choose, self._was_masked = Program(self._act()), False

    def act(self, observations: Sequence[np.ndarray], masks: Masks) -> list[Any]:
        if self._noisy:
            self._acting_noise.draw()
            self._add_noise.run()
        if self._was_masked and masks is None:
            self._legal.fill(True)
        self._was_masked, actions = masks is not None, []
        for index, obs in enumerate(observations):
            self._seen.obs[:] = obs
            if masks is not None:
                self._legal[0] = masks[index]
            self._choose.run()
            actions.append(self._choice.item())
        return actions

    def _prepare_step(self, lr: float) -> int:
        if self._noisy:
            for noise in self._noises:
                noise.draw()
        self._flat.prepare_step(lr)
        return self.learner.updates % self.learner.settings.target_every == 0

    def _update(self) -> Iterator[Call]:
        batch, flat, rule = self.batch, self._flat, self.learner.rule
        online, target = partial(self._forward, ONLINE), partial(self._forward, TARGET)
        yield from batch.prepare(self._passes)
        nexts = yield from target_rules.TWINS[type(rule)](rule, batch, self._head, online, target)

        outputs = yield from online(batch.x)
        predictions = yield from pick(outputs, batch.action)
        slopes, d_outputs = np.zeros(predictions.shape), self._outputs(self._samples)
        yield from self._head.loss(slopes, predictions, nexts, batch)
        yield call(_unpick, d_outputs, slopes, batch.action, self._actions)
        if imitation := self.learner.imitation:
            if self._head.size > 1:
                raise NotFusable("the fused categorical head has no margin loss")
            fields = batch.action, batch.mask, batch.demo, batch.weights, batch.report
            given = numbers(margin=imitation.margin, weight=imitation.weight)
            yield call(_add_margin_loss, d_outputs, outputs, *fields, given)

        noise, d_out = self._noises[-1], d_outputs.reshape(-1, self._samples)
        yield from self._passes.backward(noise.weights, flat.weights(GRADIENTS), batch.x, d_out)
        yield from noise.std_gradients()
        yield flat.step()

    def _act(self) -> Iterator[Call]:
        outputs, weights = self._outputs(1), self._acting_noise.weights
        yield from self._seen.prepare(self._passes.stack.gain)
        yield from self._passes.forward_one(weights, self._seen.x, outputs.reshape(-1))
        if self._head.size > 1:  # Scalar advantages rank actions as their Q-values do.
            yield from self._combine(outputs)
        chances = yield from self._head.chances(outputs[: self._actions])
        yield from target_rules.best_legal(self._choice, self._head, chances, self._legal)

    def _forward(self, row: int, x: np.ndarray) -> Giving:
        online, outputs = self.learner.online, self._outputs(self._samples)
        noise = Noise(self._flat, row, self.learner.target if row == TARGET else online, online)
        self._noises.append(noise)
        yield from noise.add()
        yield from self._passes.forward(noise.weights, x, outputs.reshape(-1, self._samples))
        yield from self._combine(outputs)
        return outputs[: self._actions]

    def _combine(self, outputs: np.ndarray) -> Iterator[Call]:
        if self._dueling:
            yield call(_duel, outputs.reshape(len(outputs), -1), algebra.zeros(outputs[0].size))

    def _outputs(self, samples: int) -> np.ndarray:
        outputs = algebra.zeros(self._actions + self._dueling, self._head.size, samples)
        if self._passes.outputs != len(outputs) * self._head.size:
            raise NotFusable("the network's outputs do not fit the head")
        return outputs


@recorded
def _duel(outputs: np.ndarray, offsets: np.ndarray) -> None:
    actions = len(outputs) - 1
    for i in range(len(offsets)):
        offsets[i] = 0
    for action in range(actions):
        for i in range(len(offsets)):
            offsets[i] += outputs[action, i]
    for i in range(len(offsets)):
        offsets[i] = outputs[actions, i] - offsets[i] / np.float32(actions)
    for action in range(actions):
        for i in range(len(offsets)):
            outputs[action, i] += offsets[i]


@recorded
def _unpick(d_outputs: np.ndarray, slopes: np.ndarray, actions: np.ndarray, count: int) -> None:
    """Back through `pick`, and through `_duel` if there is a row after the `count` actions."""
    dueling = len(d_outputs) > count
    for row in range(len(d_outputs)):
        for atom in range(len(slopes)):
            for i in range(len(actions)):
                slope = slopes[atom, i]
                shared = np.float32(-slope / count if dueling else 0.0)
                own = shared + slope if actions[i] == row else shared
                d_outputs[row, atom, i] = slope if row == count else own


@recorded
def _add_margin_loss(
    d_outputs: np.ndarray,
    outputs: np.ndarray,
    action: np.ndarray,
    legal: np.ndarray,
    demo: np.ndarray,
    weights: np.ndarray,
    report: np.void,
    given: np.void,
) -> None:
    """Its slopes sum to zero over the actions, and so pass through `_duel` unchanged."""
    for i in range(len(action)):
        taken = rival = action[i]
        largest, share = 0.0, demo[i] * given["weight"] * weights[i] / len(action)
        for other in range(len(outputs)):
            shortfall = outputs[other, 0, i] + given["margin"] - outputs[taken, 0, i]
            if other != taken and legal[i, other] and shortfall > largest:
                rival, largest = other, shortfall
        if rival != taken:
            report["loss"] += share * largest
            d_outputs[rival, 0, i] += share
            d_outputs[taken, 0, i] -= share
