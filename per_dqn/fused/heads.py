"""The twins of `agents/heads.py`. Outputs are [action, atom, sample]; a scalar has one atom."""

import math
from collections.abc import Iterator

import numpy as np

from per_dqn.agents.heads import Categorical
from per_dqn.config.settings import AgentSettings
from per_dqn.fused import algebra
from per_dqn.fused.inputs import FixedBatch
from per_dqn.fused.program import Call, Giving, call, numbers
from per_dqn.jit import recorded, subroutine

_LOG2_E, _LOG_2 = np.float32(1 / math.log(2)), math.log(2)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding it leaves a float's exponent in the low bits.
_SERIES = tuple(np.float32(_LOG_2**power / math.factorial(power)) for power in range(7, -1, -1))
_LOWEST_POWER = np.float32(-100)


class ScalarHead:
    size = 1

    def __init__(self, settings: AgentSettings) -> None:
        squared = settings.loss == "mse"  # That is twice a Huber loss that never turns linear.
        delta = math.inf if squared else settings.huber_delta
        self._given = numbers(delta=delta, scale=2.0 if squared else 1.0)

    def chances(self, outputs: np.ndarray) -> Giving:
        """The outputs in the form that `values` and `loss`'s `nexts` take."""
        yield from ()
        return outputs

    def values(self, chances: np.ndarray) -> Giving:
        """As [action, sample]."""
        yield from ()
        return chances.reshape(len(chances), -1)

    def loss(
        self, slopes: np.ndarray, predictions: np.ndarray, nexts: np.ndarray, batch: FixedBatch
    ) -> Iterator[Call]:
        """Fill the batch's errors and report, and the loss's gradient at the predictions.

        Each row may be a critic's. The lowest next value counts, and the largest error.
        """
        fields = batch.reward, batch.discount, batch.weights, batch.errors, batch.report
        yield call(_huber, slopes, predictions, nexts, *fields, self._given)


class CategoricalHead:
    def __init__(self, head: Categorical) -> None:
        self.size, self._support = head.size, head.support.numpy()

    def chances(self, outputs: np.ndarray) -> Giving:
        chances, spare = algebra.zeros(*outputs.shape), algebra.zeros(2, outputs.shape[2])
        for out, logits in zip(chances, outputs, strict=True):
            yield call(_softmax, out, spare, logits)
        return chances

    def values(self, chances: np.ndarray) -> Giving:
        values = algebra.zeros(*chances[:, 0].shape)
        for value, own in zip(values, chances, strict=True):
            yield algebra.product(value[None], self._support[None], own)
        return values

    def loss(
        self, slopes: np.ndarray, predictions: np.ndarray, nexts: np.ndarray, batch: FixedBatch
    ) -> Iterator[Call]:
        chances, targets = algebra.zeros(2, *predictions.shape)
        spare = algebra.zeros(2, predictions.shape[1])
        yield call(_project, targets, nexts, self._support, batch.reward, batch.discount)
        yield call(_softmax, chances, spare, predictions)
        fields = batch.weights, batch.errors, batch.report
        yield call(_kl, slopes, predictions, chances, spare, targets, self._support, *fields)


FusedHead = ScalarHead | CategoricalHead


def pick(outputs: np.ndarray, actions: np.ndarray) -> Giving:
    """Each sample's prediction for its action."""
    predictions = algebra.zeros(*outputs.shape[1:])
    yield call(_pick, predictions, outputs, actions)
    return predictions


@recorded
def _pick(predictions: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> bool:
    for i in range(len(actions)):
        action = actions[i]
        if not 0 <= action < len(outputs):
            return False
        for atom in range(len(predictions)):
            predictions[atom, i] = outputs[action, atom, i]
    return True


@recorded
def _huber(
    slopes: np.ndarray,
    predictions: np.ndarray,
    nexts: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    report: np.void,
    given: np.void,
) -> bool:
    delta, scale = given["delta"], given["scale"] / len(errors)
    loss = values = 0.0
    for i in range(len(errors)):
        lowest, largest = nexts[0, i], 0.0
        for row in range(1, len(nexts)):
            lowest = np.minimum(lowest, nexts[row, i])
        target = np.float64(reward[i] + discount[i] * lowest)
        for row in range(len(predictions)):
            error = predictions[row, i] - target
            clipped = min(max(error, -delta), delta)
            loss += weights[i] * np.float32(clipped * (error - 0.5 * clipped)) * scale
            values += predictions[row, i]
            largest = max(largest, abs(error))
            slopes[row, i] = weights[i] * clipped * scale
        errors[i] = largest
    report["loss"], report["mean_value"] = loss, values / (len(errors) * len(predictions))
    return math.isfinite(loss)


@recorded
def _softmax(chances: np.ndarray, spare: np.ndarray, logits: np.ndarray) -> None:
    """Over the atoms. Leaves each sample's highest logit, and its sum of powers, in `spare`."""
    atoms, samples = logits.shape
    for i in range(samples):
        spare[0, i], spare[1, i] = logits[0, i], 0
    for atom in range(1, atoms):
        for i in range(samples):
            spare[0, i] = max(spare[0, i], logits[atom, i])
    for atom in range(atoms):
        for i in range(samples):
            power = exp(logits[atom, i] - spare[0, i])
            chances[atom, i] = power
            spare[1, i] += power
    for atom in range(atoms):
        for i in range(samples):
            chances[atom, i] /= spare[1, i]


@subroutine
def exp(x: np.float32) -> np.float32:
    """For x <= 0. Unlike the C library's, it runs in vector lanes."""
    power = x * _LOG2_E
    power = _LOWEST_POWER if power < _LOWEST_POWER else power
    rounded = np.float32(power + _ROUNDER)
    rest, series = power - (rounded - _ROUNDER), np.float32(0)
    for coefficient in _SERIES:
        series = series * rest + coefficient
    return series * np.int32(rounded.view(np.int32) << 23).view(np.float32)


@recorded
def _project(
    targets: np.ndarray,
    chances: np.ndarray,
    support: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
) -> None:
    last = len(support) - 1
    lowest, per_unit = support[0], np.float32(last / (support[last] - support[0]))
    for atom in range(last + 1):
        for i in range(len(reward)):
            targets[atom, i] = 0
    for atom in range(last + 1):
        for i in range(len(reward)):
            position = (reward[i] + discount[i] * support[atom] - lowest) * per_unit
            position = min(max(position, np.float32(0)), np.float32(last))
            lower = max(min(int(position), last - 1), 0)  # Even a NaN must stay inside.
            upper_share = chances[atom, i] * (position - np.float32(lower))
            targets[lower, i] += chances[atom, i] - upper_share
            targets[lower + 1, i] += upper_share


@recorded
def _kl(
    slopes: np.ndarray,
    logits: np.ndarray,
    chances: np.ndarray,
    spare: np.ndarray,
    targets: np.ndarray,
    support: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    report: np.void,
) -> bool:
    loss = values = 0.0
    for i in range(len(errors)):
        divergence, share = 0.0, weights[i] / len(errors)
        normaliser = spare[0, i] + np.log(np.float64(spare[1, i]))
        for atom in range(len(support)):
            target = targets[atom, i]
            log_target = np.log(target) if target > 0 else np.float32(0)
            divergence += target * (log_target - (logits[atom, i] - normaliser))
            values += chances[atom, i] * support[atom]
            slopes[atom, i] = share * (chances[atom, i] - target)
        loss += share * divergence
        errors[i] = max(divergence, 0.0)  # Rounding can take a KL just below 0.
    report["loss"], report["mean_value"] = loss, values / len(errors)
    return math.isfinite(loss)
