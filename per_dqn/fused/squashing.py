"""From an actor's outputs to its actions, and the gradient back.

Outputs and actions lie as [component, sample]. Noise lies as torch draws it, [sample, component].
"""

import math

import numpy as np

from per_dqn.agents import actor_critic
from per_dqn.fused.program import Call, call, numbers
from per_dqn.jit import recorded, subroutine

_LOG_NORMALISER = math.log(4 * math.sqrt(2 * math.pi))


def tanh(action: np.ndarray, outputs: np.ndarray, samples: int) -> Call:
    return noisy_tanh(action, outputs, np.zeros((samples, len(action)), np.float32), 0.0, 0.0)


def noisy_tanh(
    action: np.ndarray, outputs: np.ndarray, noise: np.ndarray, std: float, bound: float
) -> Call:
    return call(_noisy_tanh, action, outputs, noise, numbers(std=std, bound=bound))


def tanh_gradient(d_outputs: np.ndarray, d_action: np.ndarray, action: np.ndarray) -> Call:
    return call(_tanh_gradient, d_outputs, d_action, action)


def gaussian(
    action: np.ndarray, log_density: np.ndarray, outputs: np.ndarray, noise: np.ndarray
) -> Call:
    """The twin of `losses.squashed_gaussian`. The log deviations follow the means."""
    return call(_gaussian, action, log_density, outputs, noise, _log_std_range())


def gaussian_gradient(
    d_outputs: np.ndarray,
    d_action: np.ndarray,
    action: np.ndarray,
    outputs: np.ndarray,
    noise: np.ndarray,
    log_temperature: np.ndarray,
) -> Call:
    """For a loss that also holds the temperature times the mean log density."""
    arrays = d_outputs, d_action, action, outputs, noise, log_temperature
    return call(_gaussian_gradient, *arrays, _log_std_range())


def _log_std_range() -> np.ndarray:
    return np.array(actor_critic.LOG_STD_RANGE, float)


@recorded
def _noisy_tanh(action: np.ndarray, outputs: np.ndarray, noise: np.ndarray, given: np.void) -> None:
    for part in range(len(action)):
        for i in range(len(noise)):
            push = _clamp(given["std"] * noise[i, part], -given["bound"], given["bound"])
            action[part, i] = _clamp(np.tanh(outputs[part, i]) + push, -1.0, 1.0)


@recorded
def _tanh_gradient(d_outputs: np.ndarray, d_action: np.ndarray, action: np.ndarray) -> None:
    for part in range(len(action)):
        for i in range(action.shape[1]):
            d_outputs[part, i] = d_action[part, i] * (1 - action[part, i] * action[part, i])


@recorded
def _gaussian(
    action: np.ndarray,
    log_density: np.ndarray,
    outputs: np.ndarray,
    noise: np.ndarray,
    bounds: np.ndarray,
) -> None:
    parts = len(action)
    for i in range(len(noise)):
        total = 0.0
        for part in range(parts):
            log_std = _clamp(np.float64(outputs[parts + part, i]), bounds[0], bounds[1])
            raw = outputs[part, i] + math.exp(log_std) * noise[i, part]
            tail = math.exp(-2 * abs(raw))  # Serves both tanh and the log of its slope.
            action[part, i] = math.copysign((1 - tail) / (1 + tail), raw)
            total += 2 * (abs(raw) + math.log(1 + tail)) - log_std - 0.5 * noise[i, part] ** 2
        log_density[i] = total - parts * _LOG_NORMALISER


@recorded
def _gaussian_gradient(
    d_outputs: np.ndarray,
    d_action: np.ndarray,
    action: np.ndarray,
    outputs: np.ndarray,
    noise: np.ndarray,
    log_temperature: np.ndarray,
    bounds: np.ndarray,
) -> None:
    parts, d_log_density = len(action), np.exp(log_temperature[0]) / len(noise)
    for part in range(parts):
        for i in range(len(noise)):
            squashed, log_std = action[part, i], outputs[parts + part, i]
            d_raw = d_action[part, i] * (1 - squashed * squashed) + d_log_density * 2 * squashed
            d_log_std = d_raw * np.exp(log_std) * noise[i, part] - d_log_density
            d_outputs[part, i] = d_raw
            d_outputs[parts + part, i] = d_log_std if bounds[0] <= log_std <= bounds[1] else 0.0


@subroutine
def _clamp(value: float, low: float, high: float) -> float:
    """A NaN passes through."""
    return low if value < low else high if value > high else value
