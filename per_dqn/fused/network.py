"""Forward and backward through a whole stack, as recorded calls."""

import math
from collections.abc import Iterator

import numpy as np

from per_dqn.fused import algebra, sparse
from per_dqn.fused.convolutions import BinaryConvolution, Convolution
from per_dqn.fused.layers import Dense, SparseDense
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.stack import Stack, is_convolution, width
from per_dqn.fused.workspace import Workspace


class Passes:
    """`backward` follows the latest `forward`, whose hidden activations it reads.

    With `binary`, the inputs are images of switches.
    """

    def __init__(
        self,
        stack: Stack,
        shape: tuple[int, ...],
        samples: int,
        space: Workspace,
        binary: bool = False,
    ) -> None:
        self.stack, self._shape, self._space = stack, shape, space
        self.reads_bytes = binary and stack.gain == 1 and BinaryConvolution.suits(stack.layers[0])
        self._layers: list[Dense | Convolution] = []
        for layer, following in zip(stack.layers, [*stack.layers[1:], ()], strict=True):
            first, inputs = not self._layers, math.prod(shape) // len(layer)
            if is_convolution(layer) and len(shape) == 3:
                given = layer, shape, not is_convolution(following), space
                on_bytes = first and self.reads_bytes
                made = BinaryConvolution(*given, samples) if on_bytes else Convolution(*given)
                self._layers.append(made)
            elif layer[0][0].weight.shape[1:] == (inputs,):
                wide = following and not first and sparse.pays(inputs, width(*layer[0]))
                self._layers.append((SparseDense if wide else Dense)(layer, bool(following), space))
            else:
                raise NotFusable("the network reshapes its features")
            shape = self._layers[-1].shape
        self.outputs = shape[0]
        sizes = [math.prod(layer.shape) for layer in self._layers[:-1]]
        self._hidden = [algebra.staggered(size, samples) for size in sizes]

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
            yield from layer.weight_gradients(gradients, activations[index], deltas[index])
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
        return [*(self._space.scratch(f"delta {i}", *values.shape) for i, values in hidden), d_out]
