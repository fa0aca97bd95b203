"""What a linear layer does to a batch, and to a single observation.

A batch lies as [feature, sample], with the samples padded to whole tiles, so that every product
runs along the batch, whatever the widths.
"""

from collections.abc import Iterator

import numpy as np

from per_dqn.fused import algebra, sparse
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.stack import Group, Layer, width

_NARROW = 4  # A layer this thin would leave most of each tile empty.
_FITS_THE_CACHE = 1 << 18  # Weights.
_BAND = 32
_REPAYS_TURNING = 64  # Samples. A sparse forward pass has to transpose the weights first.


class Dense:
    def __init__(self, layer: Layer, relu: bool) -> None:
        self._layer, self._relu = layer, relu
        self.shape = (sum(width(*group) for group in layer),)

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            matrix, biases = weights(group)
            yield algebra.product(y[writes], matrix, x[reads], biases[:, None], self._relu)

    def forward_one(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            yield algebra.apply(y[writes], *weights(group), x[reads], self._relu)

    def weight_gradients(
        self, gradients: Weights, x: np.ndarray, dy: np.ndarray, scratch: algebra.Scratch
    ) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            d_matrix, d_biases = gradients(group)
            yield algebra.row_sums(d_biases, dy[writes])
            if min(d_matrix.shape) <= _NARROW:
                yield algebra.row_dots(d_matrix, dy[writes], x[reads])
            else:
                inputs = d_matrix.shape[1]
                transposed = scratch("transposed", x.shape[1], inputs)
                yield algebra.transpose(transposed, x[reads])
                for band in _bands(d_matrix):
                    yield algebra.product(d_matrix[band], dy[writes][band], transposed[:, :inputs])

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        """Back through the ReLU that made `x` as well."""
        for group, reads, writes in self._shares():
            matrix, out = weights(group)[0], dx[reads]
            for band in _bands(matrix):
                so_far = out if band.start else algebra.ZERO
                yield algebra.product(out, matrix[band].T, dy[writes][band], so_far, gate=x[reads])

    def _shares(self) -> Iterator[tuple[Group, slice, slice]]:
        start = 0
        for index, group in enumerate(self._layer):
            inputs, outputs = group[0].weight.shape[1], width(*group)
            yield group, slice(index * inputs, (index + 1) * inputs), slice(start, start + outputs)
            start += outputs


class SparseDense(Dense):
    """A wide layer behind a ReLU. Going back, the zeros are those that its own ReLU leaves."""

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        if x.shape[1] < _REPAYS_TURNING:
            yield from super().forward(weights, x, y)
            return
        for group, reads, writes in self._shares():
            matrix, biases = weights(group)
            yield sparse.product(y[writes].T, x[reads].T, matrix.T, biases, relu=True)

    def weight_gradients(
        self, gradients: Weights, x: np.ndarray, dy: np.ndarray, scratch: algebra.Scratch
    ) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            d_matrix, d_biases = gradients(group)
            yield algebra.row_sums(d_biases, dy[writes])
            yield sparse.product(d_matrix, dy[writes], x[reads].T)

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            yield sparse.product(dx[reads].T, dy[writes].T, weights(group)[0], gate=x[reads].T)


def _bands(matrix: np.ndarray) -> list[slice]:
    """Walking down a large matrix's columns is slow, so it is taken a few rows at a time."""
    rows = len(matrix) if matrix.size <= _FITS_THE_CACHE else _BAND
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]
