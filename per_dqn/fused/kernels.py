"""Forward, loss, backward and Adam for a ReLU MLP. `agents/dqn.py` is their specification.

Activations lie as [feature, sample], with the samples padded to whole tiles, so that every
product runs along the batch, whatever the widths. A dueling head is one layer whose last output
is the value.
"""

import math

import numpy as np
from numba import uint64

from per_dqn.agents.adam import BETA1, BETA2, CLIP_EPS
from per_dqn.fused.tiles import (
    BLOCK,
    TILE_COLUMNS,
    TILE_ROWS,
    bias_tile,
    gate_tile,
    plain_tile,
    relu_tile,
    row_dot,
    transpose_block,
)
from per_dqn.jit import kernel, subroutine, vectorized

ONLINE, TARGET, MEANS, SQUARES, GRADIENTS = range(5)  # Rows of `state`.
# Columns of `layers`: sizes, offsets into a row of `state`, and offsets into a row of `scratch`.
INPUTS, OUTPUTS, WEIGHTS, BIASES, INPUT_AT, OUTPUT_AT = range(6)
ACTIVATIONS, DELTAS, TRANSPOSED, PADDED, ONES = range(5)  # Rows of `scratch`.
DOUBLE, DUELING, HUBER_DELTA, LOSS_SCALE, MAX_NORM, ADAM_EPS = range(6)  # Fields of `options`.

_NARROW = 4  # A layer this thin would leave most of each tile empty.
_TINY = np.float32(1e-30)


@kernel
def gradients(
    state: np.ndarray,
    layers: np.ndarray,
    scratch: np.ndarray,
    options: np.ndarray,
    obs: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    next_obs: np.ndarray,
    discount: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
) -> tuple[float, float]:
    """Fill `errors` and the gradients, and return the weighted loss and the mean value."""
    size, dueling = len(action), options[DUELING] > 0
    stride, actions = _padded(size), layers[-1, OUTPUTS] - dueling
    activations = scratch[ACTIVATIONS]
    q, q_deltas = activations[layers[-1, OUTPUT_AT] :], scratch[DELTAS, layers[-1, OUTPUT_AT] :]
    for i in range(size):
        if not 0 <= action[i] < actions:
            return math.nan, math.nan

    # Until the last pass, `errors` holds the next action, and then the target.
    _load(activations, next_obs, stride)
    if options[DOUBLE]:
        _forward(state[ONLINE], layers, activations, stride, dueling)
        _best_actions(errors, q, actions, stride)
    _forward(state[TARGET], layers, activations, stride, dueling)
    if not options[DOUBLE]:
        _best_actions(errors, q, actions, stride)
    for i in range(size):
        errors[i] = reward[i] + discount[i] * q[int(errors[i]) * stride + i]

    _load(activations, obs, stride)
    _forward(state[ONLINE], layers, activations, stride, dueling)
    for i in range(layers[-1, OUTPUTS] * stride):
        q_deltas[i] = 0.0
    loss = values = 0.0
    delta, scale = options[HUBER_DELTA], options[LOSS_SCALE] / size
    for i in range(size):
        value = q[action[i] * stride + i]
        error = value - errors[i]
        clipped = min(max(error, -delta), delta)
        loss += weights[i] * np.float32(clipped * (error - 0.5 * clipped)) * scale
        values += value
        errors[i] = abs(error)
        slope = weights[i] * clipped * scale
        if dueling:
            for other in range(actions):
                q_deltas[other * stride + i] = -slope / actions
            q_deltas[actions * stride + i] = slope
        q_deltas[action[i] * stride + i] += slope
    _backward(state, layers, scratch, stride)
    return loss, values / size


@kernel
def adam(state: np.ndarray, options: np.ndarray, lr: float, count: int) -> None:
    gradient, mean, square, weight = state[GRADIENTS], state[MEANS], state[SQUARES], state[ONLINE]
    norm = math.sqrt(_dot(gradient, gradient, len(gradient)))
    clip = np.float32(min(1.0, options[MAX_NORM] / (norm + CLIP_EPS)))
    step_size = np.float32(lr / (1 - BETA1 ** float(count)))
    unbias = np.float32(1 / math.sqrt(1 - BETA2 ** float(count)))
    eps, zero = np.float32(options[ADAM_EPS]), np.float32(0)
    for i in range(len(weight)):
        g = gradient[i] * clip
        m = mean[i] + np.float32(1 - BETA1) * (g - mean[i])
        v = np.float32(BETA2) * square[i] + np.float32(1 - BETA2) * g * g
        # Behind a dead unit the moments decay into denormals, which are very slow on some CPUs.
        mean[i], square[i] = zero if abs(m) < _TINY else m, zero if v < _TINY else v
        weight[i] -= step_size * m / (np.sqrt(v) * unbias + eps)


@kernel
def follow(state: np.ndarray, tau: float) -> None:
    online, target, share = state[ONLINE], state[TARGET], np.float32(tau)
    for i in range(len(target)):
        target[i] = online[i] if tau == 1.0 else target[i] + share * (online[i] - target[i])


@kernel
def best_action(
    parameters: np.ndarray, layers: np.ndarray, rows: np.ndarray, obs: np.ndarray, actions: int
) -> int:
    """For one observation. A dueling head's advantages rank actions as its Q-values do."""
    for i in range(min(len(obs), layers[0, INPUTS])):
        rows[0, i] = obs[i]
    last = len(layers) - 1
    for index in range(last + 1):
        inputs, x, y = layers[index, INPUTS], rows[index], rows[index + 1]
        weights, biases = parameters[layers[index, WEIGHTS] :], parameters[layers[index, BIASES] :]
        for j in range(layers[index, OUTPUTS]):
            value = biases[j] + _dot(weights[j * inputs :], x, inputs)
            y[j] = value if index == last else max(value, np.float32(0))
    best = 0
    for j in range(1, actions):
        best = j if rows[last + 1, j] > rows[last + 1, best] else best
    return best


@kernel
def scale_observations(
    scaled: np.ndarray, obs: np.ndarray, centre: np.ndarray, gain: np.ndarray, limit: np.ndarray
) -> None:
    for i in range(len(obs)):
        for j in range(len(centre)):
            scaled[i, j] = min(max((obs[i, j] - centre[j]) * gain[j], -limit[j]), limit[j])


@kernel
def scale_rewards(
    reward: np.ndarray, discount: np.ndarray, span: np.ndarray, value: np.ndarray
) -> None:
    shift, gain, step_offset = value
    for i in range(len(reward)):
        leak = np.float32(1) - discount[i]
        reward[i] = (reward[i] - step_offset * span[i] - shift * leak) * gain


@subroutine
def _forward(
    parameters: np.ndarray, layers: np.ndarray, activations: np.ndarray, stride: int, dueling: bool
) -> None:
    for index in range(len(layers)):
        inputs, outputs, weights, biases, input_at, output_at = layers[index]
        y = activations[output_at:]
        arrays = y, parameters[weights:], activations[input_at:], parameters[biases:]
        for column in range(0, stride, TILE_COLUMNS):
            for row in range(0, outputs, TILE_ROWS):
                numbers = row, outputs - 1, column, inputs, inputs, 1, stride
                if index < len(layers) - 1:
                    relu_tile(arrays, numbers)
                else:
                    bias_tile(arrays, numbers)
    if dueling:
        actions = outputs - 1
        for i in range(stride):
            total = np.float32(0)
            for j in range(actions):
                total += y[j * stride + i]
            offset = y[actions * stride + i] - total / np.float32(actions)
            for j in range(actions):
                y[j * stride + i] += offset


@subroutine
def _backward(state: np.ndarray, layers: np.ndarray, scratch: np.ndarray, stride: int) -> None:
    for index in range(len(layers) - 1, -1, -1):
        inputs, outputs, weights, biases, input_at, output_at = layers[index]
        x, dy = scratch[ACTIVATIONS, input_at:], scratch[DELTAS, output_at:]
        for j in range(outputs):
            state[GRADIENTS, biases + j] = row_dot(dy, j * stride, scratch[ONES], 0, stride)
        _weight_gradients(state[GRADIENTS, weights:], dy, x, scratch, inputs, outputs, stride)
        if index > 0:  # dx = W.T @ dy, where the ReLU was open
            arrays = scratch[DELTAS, input_at:], state[ONLINE, weights:], dy, x
            for column in range(0, stride, TILE_COLUMNS):
                for row in range(0, inputs, TILE_ROWS):
                    gate_tile(arrays, (row, inputs - 1, column, outputs, 1, inputs, stride))


@subroutine
def _weight_gradients(
    dw: np.ndarray,
    dy: np.ndarray,
    x: np.ndarray,
    scratch: np.ndarray,
    inputs: int,
    outputs: int,
    stride: int,
) -> None:
    """dw = dy @ x.T"""
    if min(inputs, outputs) <= _NARROW:
        for j in range(outputs):
            for k in range(inputs):
                dw[uint64(j * inputs + k)] = row_dot(dy, j * stride, x, k * stride, stride)
        return
    transposed, padded, width = scratch[TRANSPOSED], scratch[PADDED], _padded(inputs)
    for feature in range(0, inputs, BLOCK):
        for sample in range(0, stride, BLOCK):
            numbers = sample * width + feature, width, feature * stride + sample, stride
            transpose_block(transposed, x, numbers)
    arrays = dw if width == inputs else padded, dy, transposed, x
    for column in range(0, width, TILE_COLUMNS):
        for row in range(0, outputs, TILE_ROWS):
            plain_tile(arrays, (row, outputs - 1, column, stride, stride, 1, width))
    if width != inputs:
        for j in range(outputs):
            for k in range(inputs):
                dw[uint64(j * inputs + k)] = padded[uint64(j * width + k)]


@subroutine
def _load(activations: np.ndarray, obs: np.ndarray, stride: int) -> None:
    for feature in range(obs.shape[1]):
        for i in range(len(obs)):
            activations[uint64(feature * stride + i)] = obs[i, feature]


@subroutine
def _best_actions(best: np.ndarray, q: np.ndarray, actions: int, stride: int) -> None:
    for i in range(len(best)):
        choice, highest = 0, q[i]
        for j in range(1, actions):
            value = q[uint64(j * stride + i)]
            choice += (j - choice) * (value > highest)
            highest = max(highest, value)
        best[i] = choice


@subroutine
def _padded(count: int) -> int:
    return -(-count // TILE_COLUMNS) * TILE_COLUMNS


@vectorized
def _dot(a: np.ndarray, b: np.ndarray, count: int) -> float:
    total = np.float32(0)
    for i in range(count):
        total += a[i] * b[i]
    return total  # type: ignore[return-value]
