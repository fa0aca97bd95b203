"""Forward and backward through a whole stack, as recorded calls."""

import math
from collections.abc import Iterator

import numpy as np

from per_dqn.fused import algebra
from per_dqn.fused.layers import Convolution, Dense
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.stack import Stack, is_convolution


class Passes:
    """`backward` follows the latest `forward`, whose hidden activations it reads.

    Networks that share a `scratch` share all other memory, which keeps a step in the cache.
    """

    def __init__(
        self, stack: Stack, shape: tuple[int, ...], samples: int, scratch: algebra.Scratch
    ) -> None:
        self.stack, self._shape, self._scratch = stack, shape, scratch
        self._layers: list[Dense | Convolution] = []
        for layer, following in zip(stack.layers, [*stack.layers[1:], None], strict=True):
            if following and is_convolution(layer) and len(shape) == 3:
                made = Convolution(layer, shape, flattened=not is_convolution(following))
                self._layers.append(made)
                shape = made.shape
            elif layer[0][0].weight.shape[1:] == (math.prod(shape) // len(layer),):
                self._layers.append(Dense(layer, relu=following is not None))
                shape = (self._layers[-1].outputs,)
            else:
                raise NotFusable("the network reshapes its features")
        self.outputs = shape[0]
        self._hidden = [algebra.staggered(layer.outputs, samples) for layer in self._layers[:-1]]

    def load(self, x: np.ndarray, rows: np.ndarray) -> Iterator[Call]:
        """Turn observations, one a row, into the input."""
        planes = self._shape[0] if is_convolution(self.stack.layers[0]) else 1
        for plane, source in enumerate(np.split(rows, planes, 1)):
            yield algebra.transpose(x[plane::planes], source, self.stack.gain)

    def forward(self, weights: Weights, x: np.ndarray, out: np.ndarray) -> Iterator[Call]:
        activations = [x, *self._hidden, out]
        for index, layer in enumerate(self._layers):
            yield from layer.forward(weights, activations[index], activations[index + 1])

    def forward_one(self, weights: Weights, x: np.ndarray, out: np.ndarray) -> Iterator[Call]:
        """For one flat observation."""
        activations = [x, *(algebra.zeros(len(hidden)) for hidden in self._hidden), out]
        for index, layer in enumerate(self._layers):
            yield from layer.forward_one(weights, activations[index], activations[index + 1])

    def backward(
        self, weights: Weights, gradients: Weights, x: np.ndarray, d_out: np.ndarray
    ) -> Iterator[Call]:
        """From the outputs' gradient to the weights'."""
        activations, deltas = [x, *self._hidden], self._deltas(d_out)
        for index, layer in reversed(list(enumerate(self._layers))):
            yield from layer.weight_gradients(
                gradients, activations[index], deltas[index], self._scratch
            )
            if index:
                yield from layer.input_gradient(
                    weights, activations[index], deltas[index - 1], deltas[index]
                )

    def backward_to_input(
        self, weights: Weights, d_out: np.ndarray, d_last: np.ndarray, plus: np.ndarray
    ) -> Iterator[Call]:
        """From the outputs' gradient to that of the last inputs, where a critic has its action."""
        deltas = self._deltas(d_out)
        for index in range(len(self._hidden), 0, -1):
            yield from self._layers[index].input_gradient(
                weights, self._hidden[index - 1], deltas[index - 1], deltas[index]
            )
        matrix, _ = weights(self.stack.groups[0])
        yield algebra.product(d_last, matrix.T[-len(d_last) :], deltas[0], plus)

    def _deltas(self, d_out: np.ndarray) -> list[np.ndarray]:
        """The gradient at each layer's output."""
        hidden = enumerate(self._hidden)
        return [*(self._scratch(f"delta {i}", *values.shape) for i, values in hidden), d_out]
