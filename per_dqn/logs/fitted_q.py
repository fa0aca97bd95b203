"""Fitted Q evaluation: what a fixed policy's actions are worth, by a network that starts afresh.

It predicts the plain sum of the rewards over a given number of steps (De Asis et al., 2020), so
nothing is discounted and no value can feed on itself. docs/logs.md has the method.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from per_dqn.agents.learner import Learner
from per_dqn.agents.transfer import Tensors
from per_dqn.config import Settings
from per_dqn.envs.actions import Actions
from per_dqn.envs.task import Task
from per_dqn.networks import Network
from per_dqn.replay import Batch, Field

BATCH_SIZE, _HIDDEN, _LR = 128, (64, 64), 3e-3
_BATCHES_AT_A_TIME, _ROWS_AT_A_TIME = 100, 20_000
_HORIZON_FEATURES = 2


class Sample(NamedTuple):
    """Logged steps beside the new policy's choices. Observations are scaled.

    `left` counts the steps to the end of the horizon, this one included. `agreement` says how
    nearly the logged action is the new policy's, from 0 to 1.
    """

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    goes_on: np.ndarray
    left: np.ndarray
    choice: np.ndarray
    next_choice: np.ndarray
    agreement: np.ndarray


class Predictions(NamedTuple):
    """For each step, in the rewards' units. Values are those of going on with the new policy."""

    taken: np.ndarray  # The value of the logged action.
    chosen: np.ndarray  # That of the new policy's.
    after: np.ndarray  # That of the next state.
    rules: np.ndarray  # What the logged rule gets from here.
    agreement: np.ndarray  # The mean agreement in such a state.


class _Column(Field):
    def __init__(self, name: str, like: np.ndarray) -> None:
        self.name, self.shape, self.dtype = name, like.shape[1:], like.dtype


class FittedQ(Learner):
    """It is a learner so that it compiles. Its values are `unit * output + pace * steps left`."""

    def __init__(self, sample: Sample, actions: Actions, horizon: int) -> None:
        size, self._is_discrete = actions.size, actions.kind == "discrete"
        coded = spaces.Discrete(size) if self._is_discrete else spaces.Box(-1, 1, (size,))
        inputs = spaces.Box(-np.inf, np.inf, (sample.obs.shape[1] + _HORIZON_FEATURES,))
        off = {"observations": False, "values": False}
        settings: Any = {"agent": {"kind": "td3", "batch_size": BATCH_SIZE}, "normalize": off}
        super().__init__(Settings(**settings), Task(inputs, coded))
        self._sample, self._horizon = sample, horizon
        self.extras = [
            _Column(name, getattr(sample, name)) for name in ("next_choice", "agreement")
        ]
        # Where episodes end at will, a reward for each step would only add to what must be learned.
        ends_early = (~sample.goes_on & (sample.left > 1)).sum() * horizon > len(sample.left) / 2
        self._pace = 0.0 if ends_early else float(sample.reward.mean())
        excess = sample.reward - self._pace
        steps = min(horizon, len(excess) / max((~sample.goes_on).sum(), 1))
        self._unit = float(np.sqrt(np.mean(excess**2) * steps) * 2) or 1.0

    @classmethod
    def build_policy(cls, settings: Settings, task: Task) -> Any:
        (width,), actions = task.observations.shape, task.actions.size
        options: Any = {"hidden": _HIDDEN, "layer_norm": True, "activation": "silu"}
        if task.actions.kind == "discrete":
            values = Network((width,), actions, dueling=True, **options)
        else:
            values = Network((width + actions,), 1, **options)
        return torch.nn.ModuleList([values, Network((width,), 2, **options)])

    def build_explorer(self, *_: Any) -> Any:
        raise NotImplementedError("it never acts")

    def choose(self, obs: Tensor, *mask: Tensor) -> Tensor:
        return obs  # The compiler asks every learner how it acts.

    def assess(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            target = batch.reward + batch.discount * self._value(batch.next_obs, batch.next_choice)
            rules_target = batch.reward + batch.discount * self._of_rule(batch.next_obs)[0]
        value, (rules, logit) = self._value(batch.obs, batch.action), self._of_rule(batch.obs)
        errors = value - target
        cross_entropy = torch.logaddexp(logit, torch.zeros_like(logit)) - batch.agreement * logit
        loss = errors.square() + (rules - rules_target).square() + 0.02 * cross_entropy
        return errors.detach(), loss.mean(), value.detach()

    def fit(self, updates: int, rng: np.random.Generator, any_horizon: bool) -> None:
        """With `any_horizon`, a step stands for every number of steps left, and not just its own.

        That holds unless the observation tells the time.
        """
        sample, batch = self._sample, None
        for done in range(0, updates, _BATCHES_AT_A_TIME):
            rows = rng.integers(len(sample.obs), size=_BATCHES_AT_A_TIME * BATCH_SIZE)
            drawn = Sample(*(column[rows] for column in sample))
            if any_horizon:
                left = rng.integers(1, self._horizon + 1, len(rows))
                times_out = ~drawn.goes_on & (drawn.left == 1)  # No state has caused this ending.
                drawn = drawn._replace(left=np.where(times_out, 1, left))
            columns = self._columns(drawn)
            if batch is None:  # It is refilled, since compiled code reads it where it lies.
                own = [column[:BATCH_SIZE].copy() for column in columns]
                weights, ids = np.ones(BATCH_SIZE, np.float32), np.arange(BATCH_SIZE)
                extras = {field.name: x for field, x in zip(self.extras, own[5:], strict=True)}
                batch = Batch._make([*own[:5], weights, ids]).with_extras(extras)
            for index in range(_BATCHES_AT_A_TIME):
                for mine, column in zip(own, columns, strict=True):
                    mine[:] = column[index * BATCH_SIZE : (index + 1) * BATCH_SIZE]
                self.update(batch, _LR * (1 - (done + index) / updates))

    @torch.no_grad()
    def predict(self, sample: Sample) -> Predictions:
        found = []
        for start in range(0, len(sample.obs), _ROWS_AT_A_TIME):
            part = Sample(*(column[start : start + _ROWS_AT_A_TIME] for column in sample))
            columns = map(torch.from_numpy, [*self._columns(part), part.choice])
            obs, action, _, next_obs, _, next_choice, _, choice = columns
            pairs = (obs, action), (obs, choice), (next_obs, next_choice)
            values, (rules, logit) = [self._value(*pair) for pair in pairs], self._of_rule(obs)
            found.append(torch.stack([*values, rules, logit.sigmoid()]).numpy().astype(float))
        *outputs, agreement = np.concatenate(found, 1)
        taken, chosen, after, rules = (self._unit * x + self._pace * sample.left for x in outputs)
        after = (after - self._pace) * (sample.goes_on & (sample.left > 1))
        return Predictions(taken, chosen, after, rules, agreement)

    def _columns(self, sample: Sample) -> list[np.ndarray]:
        """An ending forgoes the pace of all the steps that were left."""
        discount = (sample.goes_on & (sample.left > 1)).astype(np.float32)
        paced = self._pace * np.where(sample.goes_on, 1, sample.left)
        reward = ((sample.reward - paced) / self._unit).astype(np.float32)
        obs = self._with_horizon(sample.obs, sample.left)
        next_obs = self._with_horizon(sample.next_obs, sample.left - 1)
        return [
            obs,
            sample.action,
            reward,
            next_obs,
            discount,
            sample.next_choice,
            sample.agreement,
        ]

    def _with_horizon(self, obs: np.ndarray, left: np.ndarray) -> np.ndarray:
        share, soon = left / self._horizon, np.log1p(left) / np.log1p(self._horizon)
        return np.column_stack([obs, 3 * share - 1.5, 4 * soon - 3]).astype(np.float32)

    def _value(self, obs: Tensor, action: Tensor) -> Tensor:
        network: Any = self.policy
        if self._is_discrete:
            return network[0](obs).gather(1, action.unsqueeze(1)).squeeze(1)
        return network[0](torch.cat([obs, action], 1)).squeeze(1)

    def _of_rule(self, obs: Tensor) -> tuple[Tensor, ...]:
        network: Any = self.policy
        return network[1](obs).unbind(1)
