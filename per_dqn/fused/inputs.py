"""The fixed places from which recorded calls read a batch, or one observation."""

import math
from collections.abc import Iterator

import numpy as np

from per_dqn.agents.dqn import DQN
from per_dqn.agents.learner import Learner
from per_dqn.fused import algebra
from per_dqn.fused.network import Passes
from per_dqn.fused.program import Call, call, numbers
from per_dqn.fused.tiles import BLOCK
from per_dqn.jit import recorded
from per_dqn.networks.scaling import GAIN, SHIFT, STEP_OFFSET, Scaling
from per_dqn.replay.batch import FIELDS, Batch


class FixedBatch:
    """A batch's fields, and what an update reports of it."""

    def __init__(self, learner: Learner) -> None:
        observations, actions = learner.task.observations, learner.task.actions
        self.size = size = learner.settings.batch_size
        self._scaling = learner.scaling
        rows = algebra.round_up(size, BLOCK), *observations.shape
        self.obs, self.next_obs = (
            algebra.zeros(*rows, dtype=observations.dtype)[:size] for _ in range(2)
        )
        self.action = algebra.zeros(size, *actions.blank.shape, dtype=actions.blank.dtype)
        self.reward, self.discount, self.weights, self.span = algebra.zeros(4, size)
        self.mask, self.next_mask = np.ones((2, size, actions.size), bool)
        self.demo = np.zeros(size, bool)
        # The networks' inputs. A critic's action follows the observation.
        features = math.prod(observations.shape)
        features += 0 if actions.kind == "discrete" else actions.size
        self.x, self.next_x = (algebra.matrix(features, size) for _ in range(2))
        self.errors = np.zeros(size)
        self.report = numbers(loss=0, mean_value=0)
        names = [*FIELDS, *["span"] * learner.scaling.scales_values]
        if isinstance(learner, DQN):
            imitates, masked = bool(learner.imitation), learner.task.masked
            names += ["demo"] * imitates + ["next_mask"] * masked
            names += ["mask"] * (masked and (imitates or learner.settings.munchausen))
        self.fields: dict[str, np.ndarray] = {name: getattr(self, name) for name in names}

    def fill(self, batch: Batch) -> None:
        for name, place in (*self.fields.items(), ("weights", self.weights)):
            column = getattr(batch, name)
            if place.shape != column.shape:
                raise ValueError(f"expected {name} of shape {place.shape}, got {column.shape}")
            place[:] = column

    def prepare(self, passes: Passes) -> Iterator[Call]:
        """The twin of `Learner.prepare`."""
        rows = [obs.reshape(self.size, -1) for obs in (self.obs, self.next_obs)]
        if passes.reads_bytes:
            self.x, self.next_x = rows
        else:
            for x, obs in zip((self.x, self.next_x), rows, strict=True):
                yield from passes.load(x[: obs.shape[1]], obs)
                yield from _scaled(x[: obs.shape[1]], self._scaling)
        if self._scaling.scales_values:
            value = self._scaling.value.numpy()
            yield call(_scale_rewards, self.reward, self.discount, self.span, value)


class FixedObservation:
    def __init__(self, learner: Learner) -> None:
        self.obs = algebra.zeros(*learner.task.observations.shape)
        self.x = self.obs.reshape(-1)
        self._scaling = learner.scaling

    def prepare(self, gain: float) -> Iterator[Call]:
        column = self.x.reshape(-1, 1)
        yield from _scaled(column, self._scaling)
        if gain != 1.0:
            only_gain = np.array([[0], [gain], [math.inf]], np.float32)
            yield call(_scale, self.x.reshape(1, -1), *only_gain)


def _scaled(x: np.ndarray, scaling: Scaling) -> Iterator[Call]:
    if scaling.scales_observations:
        assert len(scaling.centre) == len(x)
        yield call(_scale, x, scaling.centre.numpy(), scaling.gain.numpy(), scaling.limit.numpy())


@recorded
def _scale(x: np.ndarray, centres: np.ndarray, gains: np.ndarray, limits: np.ndarray) -> None:
    for feature in range(len(x)):
        centre, gain, limit = centres[feature], gains[feature], limits[feature]
        for i in range(x.shape[1]):
            value = (x[feature, i] - centre) * gain
            x[feature, i] = limit if value > limit else -limit if value < -limit else value


@recorded
def _scale_rewards(
    reward: np.ndarray, discount: np.ndarray, span: np.ndarray, value: np.ndarray
) -> None:
    shift, gain, step_offset, one = value[SHIFT], value[GAIN], value[STEP_OFFSET], np.float32(1)
    for i in range(len(reward)):
        reward[i] = (reward[i] - step_offset * span[i] - shift * (one - discount[i])) * gain
